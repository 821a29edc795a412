"""The shape of a call, the class of shapes that share a choice, and inputs to time it on."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from fovea import _checks
from fovea._measure.problem import Problem

_SIZES = ("batch", "queries", "keys", "heads", "kv_heads", "head_dim")
_MASKS = (None, "boolean", "additive", "boolean matrix", "additive matrix")


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What the speed of a dense call depends on.

    Attributes:
        mask: None, or the kind of a [B,1,1,Sk] key mask: "boolean" or "additive". Any other is a
            "boolean matrix" or an "additive matrix".
    """

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    mask: str | None = None

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = _checks.to_int(name, getattr(self, name))
            if size < 1:
                raise ValueError(f"{name} is {size}; it must be at least 1")
            object.__setattr__(self, name, size)  # JSON takes no NumPy integer.
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads is {self.kv_heads}; it must divide heads, {self.heads}")
        _checks.check_dtype("dtype", self.dtype, _checks.FLOATS)
        _checks.check_type("causal", self.causal, bool)
        if self.mask not in _MASKS:
            raise ValueError(f"mask is {self.mask!r:.40}; use {' or '.join(map(repr, _MASKS))}")

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layout: str = "NHD",
        causal: bool = False,
        mask: Tensor | None = None,
    ) -> "Shape":
        """The shape of `fovea.attention` with these arguments. It reads no tensor's data."""
        _checks.check_tensor("q", q)
        _checks.check_tensor("k", k)
        _checks.check_tensor("v", v)
        kind = None
        if mask is not None:
            _checks.check_tensor("mask", mask, _checks.MASKS)
            kind = "boolean" if mask.dtype == torch.bool else "additive"
            kind = kind if is_key_mask(mask) else f"{kind} matrix"
        if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
            raise ValueError(
                f"q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; "
                "they need 4 axes, one batch size and one head size, and v must be like k"
            )
        batch, queries, heads, head_dim = as_nhd(q, layout).shape
        keys, kv_heads = as_nhd(k, layout).shape[1:3]
        return cls(
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=q.dtype,
            causal=causal,
            mask=kind,
        )


def as_nhd(tensor: Tensor, layout: str) -> Tensor:
    """A view in the NHD layout. Applied to that view, it gives `layout` back."""
    _checks.check_layout("layout", layout)
    return tensor if layout == "NHD" else tensor.transpose(1, 2)


def is_key_mask(mask: Tensor) -> bool:
    """By its shape and strides alone."""
    heads_and_queries = zip(mask.shape[-3:-1], mask.stride()[-3:-1], strict=True)
    return not any(size > 1 and stride != 0 for size, stride in heads_and_queries)


def describe(shape: Shape) -> dict[str, Any]:
    return {**asdict(shape), "dtype": str(shape.dtype).removeprefix("torch.")}


def shape_class(shape: Shape) -> dict[str, Any]:
    """Equal for shapes that differ only a little in their lengths."""
    return {
        **describe(shape),
        "queries": _round_up(shape.queries),
        "keys": _round_up(shape.keys),
        # PyTorch needs a whole mask, and so another kernel, for this.
        "offset_causal": shape.causal and shape.queries != shape.keys,
    }


def _round_up(length: int) -> int:
    """To one of four steps in each doubling: 1024, 1280, 1536, 1792, 2048, 2560 and so on."""
    step = 1 << max(length.bit_length() - 3, 0)
    return -(-length // step) * step


def make_problem(shape: Shape, device: torch.device) -> Problem:
    """N(0,1) inputs, for which the error bounds hold. The global generator is left alone."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(tokens: int, heads: int) -> Tensor:
        size = (shape.batch, tokens, heads, shape.head_dim)
        return torch.randn(size, dtype=shape.dtype, device=device, generator=generator)

    q = noise(shape.queries, shape.heads)
    k, v = noise(shape.keys, shape.kv_heads), noise(shape.keys, shape.kv_heads)
    mask = None
    if shape.mask is not None:
        rows = shape.queries if shape.mask.endswith("matrix") else 1
        mask = torch.ones(shape.batch, 1, rows, shape.keys, dtype=torch.bool, device=device)
        # Few enough to save little time, and enough that ignoring the mask fails the check.
        mask[..., shape.keys - shape.keys // 32 :] = False
        if shape.mask.startswith("additive"):
            mask = torch.zeros_like(mask, dtype=shape.dtype).masked_fill_(~mask, -math.inf)
    return Problem(q, k, v, mask, causal=shape.causal)
