"""`fovea capture`."""

import json
from functools import partial
from pathlib import Path

from fovea import _display, _files
from fovea._captures import recorder
from fovea._captures.selection import Selection
from fovea._captures.tensor_file import TensorFile, save_capture
from fovea._measure import devices
from fovea._measure.problem import Problem, shape_label
from fovea._pretrained import needing_extra
from fovea._pretrained.kinds import is_pipeline
from fovea._pretrained.pipeline import Pipeline, Request, libraries
from fovea.cli import options
from fovea.cli.outputs import Outputs
from fovea.config._values import spell_layers


def capture(
    model: str,
    inputs: list[Path] | None = None,
    *,
    output: Path = Path("capture.safetensors"),
    size: str | None = None,
    tokens: int | None = None,
    layers: str | None = None,
    heads: str | None = None,
    frames: int | None = None,
    prompt: str | None = None,
    label: int | None = None,
    steps: int | None = None,
    step: int | None = None,
    seed: int = 0,
    offload: bool = False,
    dtype: options.Dtype = options.Dtype.BF16,
    device: str = "auto",
) -> None:
    """Record Q, K and V from a pretrained model run on your pictures, video or prompt.

    Args:
        model: The hub name or folder of a Hugging Face image or video model, such as
            facebook/dinov2-small, or of a diffusers pipeline. Or a capture, to copy a part.
        inputs: Pictures, folders of pictures, or videos. A pipeline takes one picture or none.
        output: Where to write the capture.
        size: Scale and crop to this many pixels, such as 896 or 1280x720. The default is the
            model's own size.
        tokens: Or choose the size that gives each picture or clip at least this many tokens.
        frames: How many to take from each video or folder: by default 4, or a clip model's own.
            For a pipeline, the video's frames.
        prompt: For a diffusers pipeline that takes one.
        step: The step to record. The default is the middle one.
        dtype: The type to store.
    """
    if size is not None and tokens is not None:
        raise ValueError("--size and --tokens both set the size; give one of them")
    wanted, inputs = options.parse_size(size), inputs or []
    selection, kept = Selection(layers), Selection(heads, "head")
    target, stored = devices.choose(device, needs_kernel=False), dtype.as_torch()
    for path in inputs:  # Before the slow loading.
        if not path.is_dir():
            _files.check_readable(path)
    about = {"model": _display.printable(model)}
    is_capture = Path(model).is_file()
    with needing_extra("capture", "capture"):
        from fovea._pretrained.media import pictures_in

        # All of a folder's pictures, not only those that are taken.
        pictures = [each for path in inputs if path.is_dir() for each in pictures_in(path)]
        Outputs([Path(model), *inputs, *pictures], None if is_capture else model).claim(output)
    if is_capture:
        if any((inputs, size, tokens, frames, prompt, steps, seed, offload)) or step is not None:
            raise ValueError(
                f"MODEL is {model}, which is no folder; give a model's folder or hub name, "
                "or a capture with only --layers and --heads"
            )
        source = TensorFile(Path(model))
        selection.check(set(source.layers))
        recorded = {n: source.load_heads(n, kept)[0] for n in source.layers if n in selection}
        about = source.about
    elif prompt is not None or is_pipeline(model):
        if tokens or len(inputs) > 1:
            raise ValueError("for a pipeline, give at most one picture, and --size for --tokens")
        picture = next(iter(inputs), None)
        request = Request(
            model, target, stored, offload, prompt, picture, wanted, frames, steps, seed, label
        )
        with libraries("capture"):
            pipeline = Pipeline(request)
            recorded, step = recorder.record_step(pipeline, selection, kept, step, stored)
        about["step"] = f"{step} of {pipeline.steps}"
        if prompt is not None:
            about["prompt"] = _display.printable(prompt)
    elif steps or seed or offload or step is not None or label is not None:
        raise ValueError(
            f"--steps, --step, --label, --seed and --offload are for a diffusers pipeline, "
            f"and none was found at {model}"
        )
    elif inputs:
        with needing_extra("capture", "capture"), _display.progress(1) as begin:
            from fovea._pretrained.encoders import load, place

            begin(f"loading {model}")
            encoder = load(model, target)
            batch, files = encoder.read(inputs, wanted, tokens, frames)
        runs = []
        with _display.progress(len(batch)) as begin:
            for pixels in batch:
                begin("recording")
                calls = recorder.record(partial(encoder, pixels), selection, kept, stored)
                runs.append({layer: place(call, encoder, pixels) for layer, call in calls.items()})
        recorded = recorder.concatenate(runs)
        about["inputs"] = json.dumps([path.name for path in files])
        about["size"] = f"{batch[0].shape[-1]}x{batch[0].shape[-2]}"
    else:
        raise ValueError(
            f"no diffusers pipeline was found at {model}; for another model, give INPUT pictures "
            "or videos"
        )
    if heads is not None:
        about["heads"] = spell_layers(kept.numbers())
    save_capture(output, recorded, about)
    _print(output, recorded, about)


def _print(output: Path, recorded: dict[int, Problem], about: dict[str, str]) -> None:
    if "model" in about:
        step, size = about.get("step"), about.get("size")
        where = f" at step {step}" if step else f" at {size} pixels" if size else ""
        _display.say(f"Model   {about['model']}{where}")
    _display.say(f"Layers  {spell_layers(recorded)}")
    if "heads" in about:
        _display.say(f"Heads   {about['heads']}")
    for shape in dict.fromkeys(shape_label(problem.describe()) for problem in recorded.values()):
        _display.say(f"Shape   {shape}")
    _display.say(f"Wrote   {output} ({output.stat().st_size / 2**20:,.1f} MiB), for 'fovea run'")
