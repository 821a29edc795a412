"""Options that several commands share."""

from typing import Annotated

import typer

from fovea.cli import modes

Modes = Annotated[
    list[str] | None,
    typer.Option(
        "--mode",
        "-m",
        metavar="NAMES",
        help=f"Modes to compare, repeated or with commas: all, {', '.join(modes.MODES)}. "
        f"The default is {','.join(modes.DEFAULT)}.",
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
