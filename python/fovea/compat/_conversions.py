"""`paged_attention`'s dtypes and output scale, around the functions that do not have them."""

import torch
from torch import Tensor

from fovea._checks import FP8, check_tensor, to_number
from fovea._packed import output_dtype


def widen(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3 becomes the other operand's dtype, or fp16 if both are E4M3."""
    if k.dtype != v.dtype:
        raise TypeError(f"K has dtype {k.dtype} and V has {v.dtype}; they need the same")
    dtype = q.dtype if q.dtype != FP8 else k.dtype if k.dtype != FP8 else torch.float16
    q, k, v = (x.to(dtype) if x.dtype == FP8 else x for x in (q, k, v))
    return q, k, v


class Output:
    """What the caller asked for: `width` channels for each row of `q`, times `scale`."""

    def __init__(
        self,
        q: Tensor,
        width: int,
        scale: float | Tensor | None,
        out: Tensor | None,
        dtype: torch.dtype | None,
    ) -> None:
        self._width, self._out, self._dtype = width, out, output_dtype(q, out, dtype)
        shape = [*q.shape[:2], width]
        if out is not None and (list(out.shape) != shape or out.device != q.device):
            raise ValueError(
                f"out is {list(out.shape)} on {out.device}; it must be {shape} on {q.device}"
            )
        self._scale: float | Tensor | None = None
        if isinstance(scale, Tensor):
            check_tensor("v_scale", scale, (torch.float32,))
            if scale.numel() != 1:
                raise ValueError(f"v_scale is {list(scale.shape)}; expected one element")
            self._scale = scale.reshape(())
        elif scale is not None and to_number("v_scale", scale) != 1:
            self._scale = scale

    def _is_plain(self, q: Tensor) -> bool:
        return self._scale is None and self._dtype == q.dtype != FP8

    def empty_result(self, q: Tensor) -> Tensor:
        """To attend into. Its dtype lets the output be rounded only once."""
        return q.new_empty(q.shape, dtype=q.dtype if self._is_plain(q) else torch.float32)

    def target(self, q: Tensor) -> Tensor:
        """`empty_result`, or the caller's own tensor if nothing will remain to be done."""
        if self._out is not None and self._is_plain(q) and self._width == q.shape[2]:
            return self._out
        return self.empty_result(q)

    def finish(self, result: Tensor) -> Tensor:
        if result is self._out:
            return result
        if result.shape[2] != self._width:
            result = result[..., : self._width]
        if self._scale is not None:
            result = result * self._scale
        if self._dtype == FP8:
            result = result.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
        return result.to(self._dtype).contiguous() if self._out is None else self._out.copy_(result)
