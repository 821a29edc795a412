"""`fovea capture` on a diffusers pipeline."""

from contextlib import suppress
from dataclasses import replace

import torch

from fovea import Config
from fovea._captures import recorder
from fovea._captures.selection import Selection, take_heads
from fovea._measure.layer_search import observing
from fovea._measure.problem import Problem
from fovea._pretrained.pipeline import Pipeline
from fovea.integrations._runtime.transformer import Transformer


def record(
    pipeline: Pipeline, selection: Selection, heads: Selection, step: int | None, dtype: torch.dtype
) -> tuple[dict[int, Problem], int]:
    """Self-attention in the first forward of a step, by default the middle one; and that step."""
    step = pipeline.steps // 2 if step is None else step
    if step >= pipeline.steps:
        raise ValueError(f"--step is {step}, but the steps run from 0 to {pipeline.steps - 1}")
    layers: dict[int, Problem] = {}

    def see(_: Transformer, layer: int, call: Problem) -> None:
        if pipeline.steps_done == step and layer in selection and layer not in layers:
            q, k, v = (recorder.to_host(call.tensors[name], dtype, layer) for name in "qkv")
            copy = replace(call, q=q, k=k, v=v, mask=recorder.mask_to_host(call.mask))
            layers[layer] = take_heads(copy, heads)[0]

    def stop(*_: object) -> None:
        if pipeline.steps_done == step:
            raise recorder.Finished

    # PyTorch's kernel, so that what is recorded owes nothing to fovea's.
    with observing(pipeline.pipe, Config(kernel="sdpa"), see) as models:
        for model in models:
            selection.check({place.layer or 0 for place in model.places if place.role == "self"})
            model.model.register_forward_hook(stop)
        with suppress(recorder.Finished):
            pipeline.run("recording", output_type="latent")
    if not layers:
        raise NotImplementedError(f"{pipeline.name} ran no self-attention in step {step}")
    return layers, step
