"""Recording the attention calls of a diffusers pipeline, or of any model that calls PyTorch's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fovea import Config
from fovea._captures.selection import Selection, take_heads
from fovea._measure.layer_search import observing
from fovea._measure.problem import Problem
from fovea._pretrained.pipeline import Pipeline
from fovea.integrations._runtime.schedule import Schedule

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Finished(Exception):
    """Stops the model once no later layer is wanted."""


def record_step(
    pipeline: Pipeline, selection: Selection, heads: Selection, step: int | None, dtype: torch.dtype
) -> tuple[dict[int, Problem], int]:
    """Self-attention in the first forward of a step, by default the middle one; and that step."""
    step = pipeline.steps // 2 if step is None else step
    if step >= pipeline.steps:
        raise ValueError(f"--step is {step}, but the steps run from 0 to {pipeline.steps - 1}")
    layers: dict[int, Problem] = {}

    def see(_: Schedule, layer: int, call: Problem) -> None:
        if pipeline.steps_done == step and layer in selection and layer not in layers:
            layers[layer] = _to_host(call, layer, heads, dtype)

    def stop(*_: object) -> None:
        if pipeline.steps_done == step:
            raise _Finished

    # PyTorch's kernel, so that what is recorded owes nothing to fovea's.
    with observing(pipeline.pipe, Config(kernel="sdpa"), see) as models:
        for model in models:
            selection.check({place.layer or 0 for place in model.places if place.role == "self"})
            model.model.register_forward_hook(stop)
        with suppress(_Finished):
            pipeline.run("recording", output_type="latent")
    if not layers:
        raise NotImplementedError(f"{pipeline.name} ran no self-attention in step {step}")
    return layers, step


def record(
    forward: Callable[[], object], selection: Selection, heads: Selection, dtype: torch.dtype
) -> dict[int, Problem]:
    """The selected attention calls of `forward`, numbered in the order that it makes them."""
    layers: dict[int, Problem] = {}
    calls = 0

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal calls
            kwargs = kwargs or {}
            if func is scaled_dot_product_attention:
                layer, calls = calls, calls + 1
                if layer in selection:
                    call = _as_problem(dict(zip(_POSITIONAL, args, strict=False)) | kwargs, layer)
                    layers[layer] = _to_host(call, layer, heads, dtype)
                if selection.ends_at(layer):
                    raise _Finished
            return func(*args, **kwargs)

    with torch.no_grad(), suppress(_Finished), Recording():
        forward()
    if calls == 0:
        raise NotImplementedError(
            "the model never calls PyTorch's scaled_dot_product_attention; "
            "use a vision transformer such as facebook/dinov2-small"
        )
    selection.check(range(calls))
    return layers


def _as_problem(call: dict[str, Any], layer: int) -> Problem:
    """From the arguments of PyTorch's attention."""
    tensors = [call[name] for name in ("query", "key", "value")]
    if odd := [list(tensor.shape) for tensor in tensors if tensor.dim() != 4]:
        raise NotImplementedError(
            f"layer {layer} attends over shape {odd[0]}; "
            "only (batch, heads, tokens, head size) can be recorded"
        )
    q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
    mask, causal = call.get("attn_mask"), bool(call.get("is_causal"))
    if causal and q.shape[1] != k.shape[1]:
        # PyTorch's flag is aligned to the top left, and fovea's to the bottom right.
        mask, causal = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(), False
    return Problem(q, k, v, mask, call.get("scale"), causal)


def _to_host(call: Problem, layer: int, heads: Selection, dtype: torch.dtype) -> Problem:
    q, k, v = (
        tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        for tensor in (call.q, call.k, call.v)
    )
    if not all(tensor.isfinite().all() for tensor in (q, k, v)):
        raise ValueError(f"layer {layer} is not finite in {dtype}; try --dtype fp32")
    if (mask := call.mask) is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        # An axis that was only broadcast is stored once.
        mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]
        mask = mask.to("cpu", copy=True)
    return take_heads(replace(call, q=q, k=k, v=v, mask=mask), heads)[0]


def concatenate(runs: list[dict[int, Problem]]) -> dict[int, Problem]:
    """Joins several runs of a model along the batch, emptying them to save memory."""
    layers = {}
    for layer in list(runs[0]):
        parts = [run.pop(layer) for run in runs]
        first = parts[0]
        q, k, v = (torch.cat([part.tensors[name] for part in parts]) for name in "qkv")
        masks = [part.mask for part in parts if part.mask is not None]
        mask = first.mask
        if mask is not None and (len(mask) > 1 or not all(map(mask.equal, masks))):
            mask = torch.cat([each.expand(len(first.q), -1, -1, -1) for each in masks])
        layers[layer] = replace(first, q=q, k=k, v=v, mask=mask)
    return layers
