"""Synthetic attention inputs, each made to show a fault that plain noise hides."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

NAMES = ("gauss", "peaked", "video-flat", "video", "self-and-background")

_COARSE_GRID = (3, 5, 7)


def make(
    name: str,
    grid: Sequence[int],
    heads: int,
    head_dim: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of shape [1, T*Y*X, heads, head_dim]. docs/numerics.md describes each name."""
    if name not in NAMES:
        raise ValueError(f"name is {name!r}; use one of {', '.join(NAMES)}")
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    noise = partial(draw, math.prod(grid), head_dim)

    def field() -> Tensor:
        """Noise of unit variance that varies smoothly over the grid."""
        coarse = draw(1, head_dim, *_COARSE_GRID)
        smooth = interpolate(coarse, size=tuple(grid), mode="trilinear", align_corners=True)
        tokens: Tensor = smooth.reshape(head_dim, -1).T
        return tokens / tokens.std()

    def one_head() -> tuple[Tensor, Tensor, Tensor]:
        if name in ("gauss", "peaked"):
            return (2 if name == "peaked" else 1) * noise(), noise(), noise()
        if name == "self-and-background":
            rows = noise()
            rows *= 1.03 * math.sqrt(head_dim) / rows.norm(dim=1, keepdim=True)
            return rows, rows, field() + noise()
        shared, values = (0.8 if name == "video" else 0.5) * field(), field()
        return shared + 0.7 * noise(), shared + 0.7 * noise(), values + 0.7 * noise()

    shape = (1, math.prod(grid), heads, head_dim)
    q, k, v = (torch.empty(shape, dtype=dtype, device=device) for _ in range(3))
    # One head at a time, so that the fp32 temporaries stay small beside the result.
    for head in range(heads):
        q[0, :, head], k[0, :, head], v[0, :, head] = one_head()
    return q, k, v
