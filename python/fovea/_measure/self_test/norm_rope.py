"""The cases of `fovea info --check` for `norm_rope`, and their answers in float64."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea._measure.self_test.attention import DTYPES

_BATCH, _TOKENS, _HEADS = 2, 37, 3
#: The first is read a channel at a time, and the second in vectors.
_HEAD_DIMS = (72, 128)
_EPS = 1e-6


@dataclass(frozen=True)
class NormRopeCase:
    dtype: str
    head_dim: int
    pairs: str
    across_heads: bool

    def __str__(self) -> str:
        norm = "across heads" if self.across_heads else "of each head"
        return f"{self.dtype}, head size {self.head_dim}, {self.pairs} pairs, norm {norm}"

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Those of `fovea.norm_rope`."""
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(_BATCH, _TOKENS, _HEADS, self.head_dim, generator=generator)
        # Heads differ in length, so that a norm over the wrong channels shows.
        x *= torch.arange(1, _HEADS + 1)[:, None]
        channels = self.head_dim * (_HEADS if self.across_heads else 1)
        weight = 0.5 + torch.rand(channels, generator=generator)
        angles = 3 * torch.randn(_TOKENS, 1, self.head_dim // 2, generator=generator)
        dtype = DTYPES[self.dtype]
        tensors = {"x": x.to(dtype), "weight": weight.to(dtype)}
        tensors |= {"cos": angles.cos(), "sin": angles.sin()}
        placed = {name: tensor.to(device) for name, tensor in tensors.items()}
        return {**placed, "pairs": self.pairs, "eps": _EPS}

    def answer(self) -> Tensor:
        return reference(**self.arguments(torch.device("cpu")))


def reference(
    x: Tensor, *, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, pairs: str
) -> Tensor:
    """`fovea.norm_rope` in float64, in the NHD layout."""
    x, weight, cos, sin = (tensor.double() for tensor in (x, weight, cos, sin))
    rows = x.reshape(-1, len(weight))
    normed = (weight * rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt()).view(x.shape)
    axis, shape = (-2, (2, -1)) if pairs == "split" else (-1, (-1, 2))
    a, b = normed.unflatten(-1, shape).unbind(axis)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)


NORM_ROPE_CASES = [
    NormRopeCase(*each)
    for each in itertools.product(DTYPES, _HEAD_DIMS, ("interleaved", "split"), (False, True))
]
