"""`fovea capture`."""

import json
import re
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from fovea._problem import shape_label
from fovea.cli import devices, display, options, paths, recorder
from fovea.cli.layers import Selection, spell
from fovea.cli.tensor_file import save_capture

_MAX_SIDE = 8192
_MAX_TOKENS = 2**18


class Precision(str, Enum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


_DTYPES = {
    Precision.BF16: torch.bfloat16,
    Precision.FP16: torch.float16,
    Precision.FP32: torch.float32,
}


def capture(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face image model's hub name or folder, such as facebook/dinov2-small.",
        ),
    ],
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Pictures, folders of pictures, or videos."),
    ],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the capture.")
    ] = Path("capture.safetensors"),
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH",
            help="Scale and crop to this many pixels, such as 896 or 1280x720. "
            "The default is the model's own size.",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MAX_TOKENS,
            metavar="N",
            help="Or choose the size that gives each picture at least this many tokens.",
        ),
    ] = None,
    layers: options.Layers = None,
    frames: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most to take from each video or folder.")
    ] = 4,
    dtype: Annotated[Precision, typer.Option(help="The type to store.")] = Precision.BF16,
    device: options.Device = "auto",
) -> None:
    """Record Q, K and V from a pretrained model run on your pictures or video."""
    if size is not None and tokens is not None:
        raise ValueError("--size and --tokens both set the size; give one of them")
    wanted = None if size is None else _parse_size(size)
    selection, target = Selection(layers), devices.choose(device, needs_kernel=False)
    try:
        # These need the `capture` extra, and transformers takes seconds to import.
        from fovea.cli import media

        files = media.find(inputs, frames)
        model_files = [path for path in Path(name).glob("*") if path.is_file()]
        paths.check_writable(output, inputs=[*files, *model_files])
        pictures = list(media.read(files, frames))

        from fovea.cli.vision_model import VisionModel

        with display.progress(1) as begin:
            begin(f"loading {name}")
            model = VisionModel(name, target)
    except ImportError as error:
        raise RuntimeError(
            f"capture needs more packages ({error}); install fovea-attention[capture]"
        ) from error
    if tokens:
        wanted = model.size_for_tokens(tokens, pictures[0].size)
    elif wanted:
        wanted = model.whole_patches(wanted)
    batch = [model.pixels(picture, wanted) for picture in pictures]
    if len({pixels.shape for pixels in batch}) > 1:
        raise ValueError(f"{name} leaves the pictures in different sizes; choose one with --size")

    runs = []
    with display.progress(len(batch)) as begin:
        for pixels in batch:
            begin("recording")
            forward = partial(model, pixels, resized=wanted is not None)
            calls = recorder.record(forward, selection, _DTYPES[dtype])
            runs.append({layer: model.place(call, pixels) for layer, call in calls.items()})
    recorded = recorder.concatenate(runs)
    about = {
        "model": display.printable(name),
        "inputs": json.dumps([path.name for path in files]),
        "size": f"{batch[0].shape[-1]}x{batch[0].shape[-2]}",
    }
    save_capture(output, recorded, about)

    display.say(f"Model   {name} at {about['size']} pixels")
    display.say(f"Layers  {spell(recorded)}")
    for shape in dict.fromkeys(shape_label(problem.describe()) for problem in recorded.values()):
        display.say(f"Shape   {shape}")
    display.say(f"Wrote   {output} ({output.stat().st_size / 2**20:,.1f} MiB), for 'fovea run'")


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE):
        raise ValueError(
            f"--size is {text!r}; use a side or WIDTHxHEIGHT of 1 to {_MAX_SIDE} pixels, "
            "such as 896 or 1280x720"
        )
    return width, height
