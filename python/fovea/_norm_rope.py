"""QK-norm and RoPE in one pass."""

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


_operator = _ops.define(
    "norm_rope(Tensor x, Tensor? weight, Tensor? cos, Tensor? sin, float eps, str pairs,"
    " str layout, ScalarType? dtype) -> Tensor",
    _launch.norm_rope,
    lambda x, weight, cos, sin, eps, pairs, layout, dtype: _launch.empty_output(x, dtype),
)
