"""Recording what a model passes to PyTorch's attention."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fovea._captures.selection import ALL, Selection, take_heads
from fovea._measure.problem import Problem

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Finished(Exception):
    """Stops the model once no later layer is wanted."""


class _Recorder(TorchFunctionMode):
    def __init__(self, selection: Selection, heads: Selection, dtype: torch.dtype) -> None:
        super().__init__()
        self.selection = selection
        self.heads = heads
        self.dtype = dtype
        self.calls = 0
        self.layers: dict[int, Problem] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            layer = self.calls
            self.calls += 1
            if layer in self.selection:
                self.layers[layer] = self._copy(dict(zip(_POSITIONAL, args, strict=False)) | kwargs)
            if self.selection.ends_at(layer):
                raise Finished
        return func(*args, **kwargs)

    def _copy(self, call: dict[str, Any]) -> Problem:
        q, k, v = (self._nhd(call[name]) for name in ("query", "key", "value"))
        mask, causal = call.get("attn_mask"), bool(call.get("is_causal"))
        if causal and q.shape[1] != k.shape[1]:
            # PyTorch's flag is aligned to the top left, and fovea's to the bottom right.
            mask, causal = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(), False
        problem = Problem(q, k, v, mask_to_host(mask), call.get("scale"), causal)
        return take_heads(problem, self.heads)[0]

    def _nhd(self, tensor: Tensor) -> Tensor:
        layer = self.calls - 1
        if tensor.dim() != 4:
            raise NotImplementedError(
                f"layer {layer} attends over shape {list(tensor.shape)}; "
                "only (batch, heads, tokens, head size) can be recorded"
            )
        return to_host(tensor.transpose(1, 2), self.dtype, layer)


def to_host(tensor: Tensor, dtype: torch.dtype, layer: int) -> Tensor:
    copy = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if not copy.isfinite().all():
        raise ValueError(f"layer {layer} is not finite in {dtype}; try --dtype fp32")
    return copy


def mask_to_host(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.dim())]
    # An axis that was only broadcast is stored once.
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    return mask.to("cpu", copy=True)


def record(
    forward: Callable[[], object], selection: Selection, dtype: torch.dtype, heads: Selection = ALL
) -> dict[int, Problem]:
    """The selected attention calls of `forward`, numbered in the order that it makes them."""
    recorder = _Recorder(selection, heads, dtype)
    with torch.no_grad(), suppress(Finished), recorder:
        forward()
    if recorder.calls == 0:
        raise NotImplementedError(
            "the model never calls PyTorch's scaled_dot_product_attention; "
            "use a vision transformer such as facebook/dinov2-small"
        )
    selection.check(range(recorder.calls))
    return recorder.layers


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
