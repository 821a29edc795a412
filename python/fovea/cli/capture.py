"""`fovea capture`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from fovea._problem import Problem, shape_label
from fovea.cli import capture_pipeline, devices, display, options, paths, recorder
from fovea.cli.layers import Selection, spell
from fovea.cli.pipeline import Pipeline, Request, libraries
from fovea.cli.tensor_file import save_capture

_FRAMES = 4
_MAX_TOKENS = 2**18


def capture(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face image model's hub name or folder, such as facebook/dinov2-small. "
            "With --prompt, a diffusers pipeline's.",
        ),
    ],
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="INPUT...",
            help="Pictures, folders of pictures, or videos. A pipeline takes one picture or none.",
        ),
    ] = None,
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
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"The most to take from each video or folder, by default {_FRAMES}. "
            "For a pipeline, the video's frames.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Run a diffusers pipeline on this prompt.")
    ] = None,
    steps: options.Steps = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The step to record. The default is the middle one."),
    ] = None,
    seed: options.Seed = 0,
    offload: options.Offload = False,
    dtype: Annotated[options.Dtype, typer.Option(help="The type to store.")] = options.Dtype.BF16,
    device: options.Device = "auto",
) -> None:
    """Record Q, K and V from a pretrained model run on your pictures, video or prompt."""
    if size is not None and tokens is not None:
        raise ValueError("--size and --tokens both set the size; give one of them")
    wanted, inputs = options.parse_size(size), inputs or []
    selection, target = Selection(layers), devices.choose(device, needs_kernel=False)
    if prompt is not None:
        if tokens or len(inputs) > 1:
            raise ValueError("with --prompt, give at most one picture, and --size for --tokens")
        request = Request(prompt, None, next(iter(inputs), None), wanted, frames, steps, None, seed)
        paths.check_writable(output, inputs=[path for path in inputs if path.exists()])
        with libraries("capture"):
            pipeline = Pipeline(name, request, target, dtype.as_torch(), offload=offload)
            recorded, step = capture_pipeline.record(pipeline, selection, step, dtype.as_torch())
        about = {"prompt": display.printable(prompt), "step": f"{step} of {pipeline.steps}"}
        where = f"step {about['step']}"
    elif not inputs:
        raise ValueError("give INPUT pictures for an image model, or --prompt for a pipeline")
    elif steps or step is not None or seed or offload:
        raise ValueError("--steps, --step, --seed and --offload are for a pipeline; give --prompt")
    else:
        sizes = (wanted, tokens, frames or _FRAMES)
        recorded, about = _record(name, inputs, output, *sizes, selection, target, dtype.as_torch())
        where = f"{about['size']} pixels"
    save_capture(output, recorded, {"model": display.printable(name), **about})

    display.say(f"Model   {name} at {where}")
    display.say(f"Layers  {spell(recorded)}")
    for shape in dict.fromkeys(shape_label(problem.describe()) for problem in recorded.values()):
        display.say(f"Shape   {shape}")
    display.say(f"Wrote   {output} ({output.stat().st_size / 2**20:,.1f} MiB), for 'fovea run'")


def _record(
    name: str,
    inputs: list[Path],
    output: Path,
    wanted: tuple[int, int] | None,
    tokens: int | None,
    frames: int,
    selection: Selection,
    target: torch.device,
    dtype: torch.dtype,
) -> tuple[dict[int, Problem], dict[str, str]]:
    """An image model's layers, and the metadata that describes its inputs."""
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
            calls = recorder.record(forward, selection, dtype)
            runs.append({layer: model.place(call, pixels) for layer, call in calls.items()})
    about = {
        "inputs": json.dumps([path.name for path in files]),
        "size": f"{batch[0].shape[-1]}x{batch[0].shape[-2]}",
    }
    return recorder.concatenate(runs), about
