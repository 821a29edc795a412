"""Timing one model under each config, against stock."""

import argparse
import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor

from _models.catalog import MODELS
from _models.guard import timing_guard
from _models.model import Arguments, Model
from _models.setups import STOCK, Setup
from fovea import _torch
from fovea._display import Json
from fovea._measure import timing
from fovea.integrations import Handle

MODES = ("eager", "compiled")


def _once(call: Callable[[], Any], device: torch.device) -> tuple[Any, float, int | None]:
    """The result, the seconds, and on a GPU the peak of all allocated bytes."""
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    result = call()
    if is_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return result, seconds, torch.cuda.max_memory_allocated() if is_gpu else None


def _time_forward(module: Any, given: Arguments, budget: float) -> tuple[Tensor, Json]:
    """The first forward tunes and compiles, and the second gives the peak."""
    device = module.device

    def call() -> Tensor:
        out: Tensor = _torch.flatten(module(**given, return_dict=False))[0][0]
        return out

    first_seconds, first_peak = _once(call, device)[1:]
    out, seconds, peak = _once(call, device)
    out, calls = out.cpu(), 1
    if seconds < budget:
        method = timing.Budget(budget / 2, budget / 2)
        seconds, calls = timing.median_time(call, device, method, warmed_seconds=seconds)
    figures = {"ms": 1e3 * seconds, "calls": calls, "peak_bytes": peak}
    return out, figures | {"first_ms": 1e3 * first_seconds, "first_peak_bytes": first_peak}


def _at_step(handle: Handle | None, step: int, steps: int) -> AbstractContextManager[None]:
    return handle.at_step(step, steps) if handle else nullcontext()


def _early_steps(handle: Handle, steps: int) -> int:
    early = 0
    for step in range(steps):
        with handle.at_step(step, steps):
            early += handle.phase(1 - step / steps) == "early"
    return early


def _time_phases(
    module: Any, given: Arguments, handle: Handle | None, args: argparse.Namespace
) -> tuple[Tensor, Json]:
    """A forward of the last step. With `--sum`, also one of the first, if that is different."""
    steps = args.sum or 50
    with _at_step(handle, steps - 1, steps):
        out, result = _time_forward(module, given, args.seconds)
    if not args.sum:
        return out, result
    early, early_ms = _early_steps(handle, steps) if handle else 0, None
    if early:
        with _at_step(handle, 0, steps):
            first = _time_forward(module, given, args.seconds)[1]
        early_ms = first["ms"]
        result["peak_bytes"] = result["peak_bytes"] and max(
            result["peak_bytes"], first["peak_bytes"]
        )
    ms = early * (early_ms or 0) + (steps - early) * result["ms"]
    return out, result | {"sum": {"steps": steps, "early": early, "early_ms": early_ms, "ms": ms}}


def _pipeline(module: Any) -> Any:
    """Wan's own, with no text encoder or VAE."""
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    pipe = diffusers.WanPipeline(None, None, None, scheduler, module)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _time_denoising(
    pipe: Any, given: Arguments, handle: Handle | None, args: argparse.Namespace
) -> tuple[Tensor, Json]:
    """With guidance. The pipeline's scheduler says which steps are dense."""
    module, steps = pipe.transformer, args.denoise
    latents, text = given["hidden_states"], given["encoder_hidden_states"]
    frames, height, width = latents.shape[2:]
    size = {"num_frames": 4 * frames - 3, "height": 8 * height, "width": 8 * width}
    prompts = {"prompt_embeds": text, "negative_prompt_embeds": -text}
    for step in {0, steps - 1} if handle else {0}:  # Tunes and compiles each phase.
        with _at_step(handle, step, steps):
            module(latents, torch.tensor([500], device=module.device), text)
    call = partial(pipe, **prompts, **size, latents=latents.float(), num_inference_steps=steps)
    with timing_guard(module, handle) if handle and args.guard else nullcontext({}) as guard:
        result, seconds, peak = _once(partial(call, output_type="latent"), module.device)
    return result.frames.cpu(), {"ms": 1e3 * seconds, "calls": 1, "peak_bytes": peak, **guard}


def _run(
    model: Model, mode: str, setup: Setup, args: argparse.Namespace, device: torch.device
) -> tuple[Tensor, Json]:
    """On a model of its own, since neither FP8 nor compiling can be taken back."""
    torch.compiler.reset()  # Or the configs together would pass the limit on compilations.
    gc.collect()  # The last model must not count in this one's memory.
    module, given = model.build(device)
    weights = sum(x.nbytes for x in module.parameters())
    gate_bytes = setup.prepare(module)
    if mode == "compiled":
        module.compile_repeated_blocks(fullgraph=True, backend=args.backend)
    target = _pipeline(module) if args.denoise else module
    with setup.applied(target, to_any_length=args.tiny) as handle:
        time_it = _time_denoising if args.denoise else _time_phases
        out, result = time_it(target, given, handle, args)
    result |= {"weight_bytes": weights, "gate_bytes": gate_bytes}
    result["attention"] = [asdict(row) for row in handle.report()] if handle else []
    return out.double().flatten(), result


def _about(name: str, args: argparse.Namespace) -> tuple[Model, Json]:
    model = MODELS[name].shrunk(args.layers, tiny=args.tiny)
    about = {"model": name, "label": model.label, "steps": args.denoise}
    return model, about | {"layers": model.layers, "all_layers": MODELS[name].layers}


def measure(name: str, args: argparse.Namespace, device: torch.device) -> Iterator[Json]:
    model, about = _about(name, args)
    wanted = {each.name: each for each in (Setup(STOCK), *args.configs) if each.fits(model)}
    for mode in (mode for mode in MODES if mode in args.modes):
        for setup in wanted.values():
            out, result = _run(model, mode, setup, args, device)
            if setup.name == STOCK:
                expected, stock = out, result
            cosine, peak = torch.cosine_similarity(out, expected, 0).item(), result["peak_bytes"]
            if "sum" in result:
                result["sum"]["speedup"] = stock["sum"]["ms"] / result["sum"]["ms"]
            yield {
                **about,
                "mode": mode,
                "config": setup.name,
                **result,
                "speedup": stock["ms"] / result["ms"],
                "memory_ratio": peak and (peak - result["gate_bytes"]) / stock["peak_bytes"],
                "cosine": cosine if math.isfinite(cosine) else None,
                # Over many steps, a random model magnifies any difference.
                "passed": cosine > (-1 if args.denoise else setup.least_cosine),
            }


def measure_guard(name: str, args: argparse.Namespace, device: torch.device) -> Iterator[Json]:
    """One eager denoising loop for each config, and none of stock."""
    model, about = _about(name, args)
    for setup in (each for each in args.configs if each.config is not None):
        result = _run(model, "eager", setup, args, device)[1]
        share = result["guard_ms"] / result["ms"]
        yield about | {"config": setup.name, "guard_share": share} | result
