"""QK-norm and RoPE in one pass."""

from typing import Any

import torch
from torch import Tensor

from fovea import _launch, _ops
from fovea._checks import check_copy, check_tensor, check_type, to_number


def norm_rope(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    pairs: str = "interleaved",
    layout: str = "NHD",
    out: Tensor | None = None,
) -> Tensor:
    """Applies an RMS norm and then a rotary embedding to Q or K, in fp32, and rounds once.

    Every tensor has a gradient.

    Args:
        x: [B,S,H,D], or [B,H,S,D] with layout "HND". D is even.
        weight: [D] normalises each head alone, [H*D] a token's heads together, and None nothing.
        eps: Added to the mean square.
        cos, sin: Both or neither. They broadcast to the shape of `x`, with R in place of D, and
            turn a head's first 2R channels. R is from 1 to D/2.
        pairs: Angle i turns the channels (2i, 2i+1) if "interleaved", and (i, i+R) if "split".
        layout: "NHD" or "HND".
        out: Receives the result. It may be a slice of a longer sequence, but not overlap `x`.
    """
    check_tensor("x", x)
    for name, tensor in (("weight", weight), ("cos", cos), ("sin", sin), ("out", out)):
        if tensor is not None:
            check_tensor(name, tensor)
    check_type("pairs", pairs, str)
    check_type("layout", layout, str)
    dtype = None if out is None else out.dtype
    arguments = (x, weight, cos, sin, to_number("eps", eps), pairs, layout, dtype)
    if _ops.can_bypass(x, weight, cos, sin, out):
        result = _launch.norm_rope(*arguments, out=out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result
    traced: Tensor = _operator(*arguments)
    if out is None:
        return traced
    check_copy(out, x, "x")
    return out.copy_(traced)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, cos, sin, *ctx.options, _ = inputs
    ctx.dtype = x.dtype
    # The gradient of a rotation by fixed tables does not depend on what was rotated.
    reads_x = weight is not None or any(ctx.needs_input_grad[2:4])
    ctx.save_for_backward(x if reads_x else None, weight, cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, cos, sin = ctx.saved_tensors
    eps, pairs, layout = ctx.options
    wants_x, wants_weight, wants_cos, wants_sin = ctx.needs_input_grad[:4]
    inputs = tables = None, None
    if wants_x or wants_weight:
        arguments = grad if x is None else x, weight, cos, sin, eps, pairs, layout
        inputs = _backward_operator(grad, *arguments, ctx.dtype, wants_weight)
    if wants_cos or wants_sin:
        normed = _operator(x, weight, None, None, eps, pairs, layout, torch.float32)
        tables = _table_gradients(normed, grad, cos, sin, pairs)
    return *inputs, *tables, None, None, None, None


def _table_gradients(normed: Tensor, grad: Tensor, cos: Tensor, sin: Tensor, pairs: str) -> Any:
    """Learned tables are rare, so they have no kernel."""
    axis, shape = (-2, (2, -1)) if pairs == "split" else (-1, (-1, 2))
    (a, b), (da, db) = (
        x[..., : 2 * cos.shape[-1]].unflatten(-1, shape).unbind(axis) for x in (normed, grad)
    )
    return (da * a + db * b).sum_to_size(cos.shape), (db * a - da * b).sum_to_size(sin.shape)


def _empty_gradients(
    grad: Tensor, x: Tensor, weight: Any, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    *_, dtype, wants_weight = rest
    weight_grad = _launch.empty_output(weight, None) if wants_weight else None
    return _launch.empty_output(x, dtype), weight_grad


_ARGUMENTS = "Tensor x, Tensor? weight, Tensor? cos, Tensor? sin, float eps, str pairs, str layout"
_operator = _ops.define(
    f"norm_rope({_ARGUMENTS}, ScalarType? dtype) -> Tensor",
    _launch.norm_rope,
    lambda x, weight, cos, sin, eps, pairs, layout, dtype: _launch.empty_output(x, dtype),
    gradient=_ops.Gradient(_save, _backward),
)
_backward_operator = _ops.define(
    f"norm_rope_backward(Tensor grad, {_ARGUMENTS}, ScalarType dtype, bool wants_weight)"
    " -> (Tensor, Tensor?)",
    _launch.norm_rope_backward,
    _empty_gradients,
)
