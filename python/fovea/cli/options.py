"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from fovea.cli import modes

Modes = Annotated[
    list[str] | None,
    typer.Option(
        "--mode",
        "-m",
        metavar="NAMES",
        help=f"Modes to compare, repeated or with commas: {modes.NAMES}. "
        "The default is exact,8bit for bench, and exact,8bit,sparse elsewhere.",
    ),
]
Device = Annotated[
    str, typer.Option("--device", "-d", metavar="NAME", help="auto, cpu, cuda or cuda:N.")
]
Layers = Annotated[
    str | None,
    typer.Option("--layers", metavar="LIST", help="Layers, such as 0,3-5. The default is all."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]

Sparsity = Annotated[
    float, typer.Option(metavar="X", help="VSA: the share of tiles left out, from 0 to 1.")
]
Tau = Annotated[
    float,
    typer.Option(metavar="X", help="SOL: the threshold, in deviations. Larger is sparser."),
]
ThreshType = Annotated[str, typer.Option(metavar="NAME", help="SOL: diag or exact.")]
TokenOrder = Annotated[
    str, typer.Option(metavar="NAME", help="SOL: native, or morton or hilbert with a grid.")
]
SkipFactor = Annotated[
    float,
    typer.Option(metavar="X", help="Skip-softmax: the threshold scale factor. Larger is sparser."),
]
Routes = Annotated[
    Path | None,
    typer.Option(metavar="PICTURE", help="Draw the first layer's routes as .png, .svg or .pdf."),
]
