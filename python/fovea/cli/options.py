"""Options that several commands share."""

import re
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from fovea._measure.modes import GROUPS, MODES, Mode

_MAX_SIDE = 8192


class Dtype(str, Enum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"

    def as_torch(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[self.value]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE):
        raise ValueError(
            f"--size is {text!r}; use a side or WIDTHxHEIGHT of 1 to {_MAX_SIDE} pixels, "
            "such as 896 or 1280x720"
        )
    return width, height


def parse_names(
    option: str, given: Sequence[str], known: Collection[str], groups: Mapping[str, list[str]]
) -> list[str]:
    """The names in an option that is repeated or has commas, each once and in the order given."""
    chosen = []
    for name in map(str.strip, ",".join(given).split(",")):
        if name not in known and name not in groups:
            raise ValueError(f"{option} is {name!r:.40}; use any of {', '.join([*known, *groups])}")
        chosen += groups.get(name, [name])
    return list(dict.fromkeys(chosen))


def parse_modes(given: Sequence[str]) -> list[Mode]:
    return [MODES[name] for name in parse_names("--mode", given, MODES, GROUPS)]


Modes = Annotated[
    list[str] | None,
    typer.Option(
        "--mode",
        "-m",
        metavar="NAMES",
        help=f"Modes to compare, repeated or with commas: {', '.join([*MODES, *GROUPS])}. "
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
Heads = Annotated[
    str | None,
    typer.Option("--heads", metavar="LIST", help="Heads, such as 0,3-5. The default is all."),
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

Image = Annotated[
    Path | None, typer.Option(metavar="PICTURE", help="For a pipeline that starts from a picture.")
]
Label = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="The class, for a pipeline that takes one, such as DiT."),
]
Size = Annotated[
    str | None,
    typer.Option(metavar="WxH", help="Pixels, such as 1280x720. The default is the pipeline's."),
]
Frames = Annotated[
    int | None, typer.Option(min=1, max=10_000, metavar="N", help="The video's frames.")
]
Steps = Annotated[
    int | None, typer.Option(min=1, max=1000, metavar="N", help="The denoising steps.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**62, metavar="N", help="Of the noise.")]
Offload = Annotated[
    bool, typer.Option("--offload", help="Keep the pipeline's idle parts in host memory.")
]
