"""For the axes of a mesh whose collectives have no gradient, which autograd would not notice."""

from typing import Any

import torch
from torch import Tensor

from fovea import _ops


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor, axis: str) -> Tensor:
        ctx.size, ctx.axis = source.shape, axis
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        reason = f"fovea has no backward pass along a mesh's {ctx.axis} axis; train with ulysses"
        return None, _ops.refuse([grad], ctx.size, reason), None


def without_gradient(result: Tensor, source: Tensor, axis: str) -> Tensor:
    """`result`, which a collective made from `source`. A backward pass through it raises."""
    if torch.is_grad_enabled() and source.requires_grad:
        result = _Refusal.apply(result.detach(), source, axis)
    return result
