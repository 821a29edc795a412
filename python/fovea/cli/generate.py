"""`fovea generate`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fovea import Config, Sage, _display, accelerate
from fovea._display import Json
from fovea._measure import devices, reports
from fovea._pretrained import arguments, pixels
from fovea._pretrained.pipeline import Pipeline, Request, libraries
from fovea._pretrained.weights import Lora
from fovea.cli import options
from fovea.cli.outputs import Outputs
from fovea.integrations._accelerate import denoisers

_DEFAULT_FPS = 16
# The width of Wan 1.3B, to which TensorRT-LLM gives a finer recipe.
_SMALL_WAN_HEADS = 12


def generate(
    model: str,
    *,
    prompt: str | None = None,
    output: Path | None = None,
    config: str = "8bit",
    sage: bool = False,
    compare: bool = False,
    negative_prompt: str | None = None,
    label: int | None = None,
    image: Path | None = None,
    size: str | None = None,
    frames: int | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int = 0,
    fps: int | None = None,
    assignments: list[str] | None = None,
    loras: list[str] | None = None,
    second_loras: list[str] | None = None,
    dtype: options.Dtype | None = None,
    fp8: bool = False,
    compiles: bool = False,
    vae: bool = False,
    modular: bool = False,
    offload: bool = False,
    device: str = "auto",
    as_json: bool = False,
) -> None:
    """Make a video or a picture with a diffusers pipeline and fovea's attention.

    Args:
        model: A diffusers pipeline's hub name or folder.
        prompt: What to generate, if the pipeline takes text.
        output: By default, output.mp4 or output.png.
        config: exact, 8bit, fast, or a YAML file.
        sage: Use TensorRT-LLM's 8-bit recipe for this model in place of the config's.
        compare: Also run stock attention; report time, PSNR and LPIPS.
        negative_prompt: What to avoid.
        guidance: The guidance scale.
        fps: By default, the pipeline's own, or 16.
        assignments: Any argument of the pipeline: JSON, text, or @FILE for a picture, a video or
            a tensor. It can be repeated.
        loras: A LoRA's file, folder or hub name, to merge into the weights. It can be repeated.
        second_loras: The same for the second transformer, as of Wan 2.2.
        dtype: The model's type. The default is bf16 where the pipeline allows it.
        fp8: Put the blocks' linear layers in FP8 with torchao, on both sides of --compare.
        compiles: Compile the model's blocks.
        vae: Accelerate the VAE's attention too.
        modular: Run the pipeline's modular form, if it has both.
    """
    settings, wanted = Config.load(config), options.parse_size(size)
    if sage:
        replace(settings, quant=Sage())  # Refuses a config that cannot be 8-bit, before loading.
    if guidance is not None and not math.isfinite(guidance):
        raise ValueError(f"--guidance is {guidance}; use a finite number")
    asked = (prompt, image, wanted, frames, steps, seed, label, negative_prompt, guidance)
    extra = arguments.parse(assignments or [])
    merged = [Lora.parse(each) for each in loras or []]
    merged += [Lora.parse(each, is_second=True) for each in second_loras or []]
    read = [each for each in extra.values() if isinstance(each, Path)]
    read += [path for lora in merged for path in lora.files()]
    with (
        libraries("generate"),
        _ranks(settings, device) as (target, is_first),
        Outputs([image, Path(config), *read], model) as files,
    ):
        # Before the slow loading, unless the name waits for the kind of pipeline.
        written = _claim(files, output, compare=compare) if output else []
        request = Request(model, target, dtype.as_torch() if dtype else None, offload, *asked)
        pipeline = Pipeline(
            replace(request, arguments=extra, loras=merged, fp8=fp8, modular=modular)
        )
        output = output or Path("output.mp4" if pipeline.makes_video else "output.png")
        pixels.check_writer(output, is_video=pipeline.makes_video)
        written = written or _claim(files, output, compare=compare)
        if sage:
            settings = replace(settings, quant=_tensorrt_llm_recipe(pipeline.pipe))
        with accelerate(pipeline.pipe, settings, vae=vae) as handle:
            for each in denoisers(pipeline.pipe).values() if compiles else ():
                _compile(each)
            made = _make(pipeline, "fovea", fps, warm=compare)
        calls, (count, height, width, _) = handle.report(), made.frames.shape
        # fovea's kernels are named with their backend, as in "exact on sm90".
        ran_fovea = any(row.calls > 0 and " on " in row.kernel for row in calls)
        report: Json = {
            **reports.header("fovea-generate", target),
            "model": model,
            "config": settings.to_yaml(),
            "output": str(output),
            "fp8": fp8,
            "compiled": compiles,
            "loras": [{"name": lora.name, "scale": lora.scale} for lora in merged],
            "frames": count if pipeline.makes_video else 1,
            "pictures": 0 if pipeline.makes_video else count,
            "size": f"{width}x{height}",
            "seconds": made.seconds,
            "attention": [asdict(row) for row in calls],
            "accelerated": settings.parallel.ranks > 1 or ran_fovea,
            "stock": None,
        }
        if not is_first:
            return
        if frames not in (None, count) or wanted not in (None, (width, height)):
            _display.note(f"the pipeline made {_extent(report)}, which is not what was asked")
        made.write(files.lasting_draft(output))
        if compare:
            stock = _make(pipeline, "stock", fps, warm=True)
            stock.write(files.lasting_draft(written[1]))
            report["stock"] = {
                "output": str(written[1]),
                "seconds": stock.seconds,
                "psnr": pixels.psnr(made.frames, stock.frames),
                "lpips": pixels.lpips(made.frames, stock.frames, target),
            }
    lines = [*str(calls).splitlines(), "", *_summary(report)]
    _display.show(report, lambda _: _display.say(*lines), as_json=as_json)


def _claim(files: Outputs, output: Path, *, compare: bool) -> list[Path]:
    written = [output, output.with_stem(f"{output.stem}-stock")] if compare else [output]
    for path in written:
        files.claim(path)
    return written


@contextmanager
def _ranks(config: Config, device: str) -> Iterator[tuple[torch.device, bool]]:
    """This process's device, and whether it is the one that writes."""
    wanted, started = config.parallel.ranks, int(os.environ.get("WORLD_SIZE", "1"))
    if wanted != started:
        raise ValueError(
            f"the config's parallel section has {wanted} rank(s), but {started} run(s); "
            f"use torchrun --nproc-per-node {wanted} -m fovea generate"
        )
    if wanted == 1:
        yield devices.choose(device, needs_kernel=False), True
        return
    target = devices.choose_for_rank(device)
    dist.init_process_group("nccl" if target.type == "cuda" else "gloo")
    try:
        yield target, dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def _tensorrt_llm_recipe(pipe: Any) -> Sage:
    model: Any = getattr(pipe, "transformer", None)
    is_wan = type(model).__name__.startswith("Wan")
    is_small = is_wan and model.config.num_attention_heads == _SMALL_WAN_HEADS
    return Sage(k_block=4 if is_small else 16)


def _compile(model: Any) -> None:
    try:
        model.compile_repeated_blocks()
    except (AttributeError, ValueError):  # It does not say which its blocks are.
        model.compile()


def _make(pipeline: Pipeline, label: str, fps: int | None, *, warm: bool) -> pixels.Made:
    rate = next((name for name in ("frame_rate", "fps") if name in pipeline.defaults), None)
    changes: Json = {rate: fps} if rate and fps else {}
    own = pipeline.given(rate) if rate else getattr(pipeline.pipe, "fps", None)
    if warm:
        pipeline.warm_up(label, **changes)
    result, seconds = pipeline.run(label, **changes)
    if pipeline.makes_video and len(result.pixels) > 1:
        _display.note(f"the pipeline made {len(result.pixels)} videos, and only the first is kept")
    sound = None
    if result.audio is not None and result.sampling_rate:
        sound = (result.audio[0].float().cpu(), result.sampling_rate)
    return pixels.Made(pixels.of(result.pixels), fps or round(own or _DEFAULT_FPS), sound, seconds)


def _extent(report: Json) -> str:
    frames, size = report["frames"], report["size"]
    if report["pictures"] > 1:
        return f"{report['pictures']} pictures of {size}"
    return f"{frames} frames of {size}" if frames > 1 else f"{size}"


def _summary(report: Json) -> Iterator[str]:
    yield f"Wrote  {report['output']} ({_extent(report)}) in {report['seconds']:.1f} s"
    if stock := report["stock"]:
        gain = f", a speed-up of {stock['seconds'] / report['seconds']:.2f}x"
        yield f"Stock  {stock['output']} in {stock['seconds']:.1f} s" + gain * report["accelerated"]
        yield "PSNR   " + ("identical" if stock["psnr"] is None else f"{stock['psnr']:.1f} dB")
        if stock["lpips"] is not None:
            yield f"LPIPS  {stock['lpips']:.4f}"
        if report["fp8"]:
            yield "Both sides have FP8 linear layers: stock differs only in its attention."
    if report["fp8"] and not report["compiled"]:
        yield "torchao's FP8 layers are made to be compiled; for speed, add --compile."
    if not report["accelerated"]:
        yield "None of fovea's attention kernels ran."
