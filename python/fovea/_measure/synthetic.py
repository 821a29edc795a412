"""Synthetic attention inputs, each made to show a fault that plain noise hides."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

NAMES = ("gauss", "peaked", "video-flat", "video", "self-and-background")

_COARSE_GRID = (3, 5, 7)


def field(grid: Sequence[int], channels: int, generator: torch.Generator) -> Tensor:
    """Noise that varies smoothly over a (T, Y, X) grid: fp32 [tokens, channels], unit variance."""
    coarse = torch.randn(1, channels, *_COARSE_GRID, generator=generator, device=generator.device)
    smooth = interpolate(coarse, size=tuple(grid), mode="trilinear", align_corners=True)
    tokens: Tensor = smooth.reshape(channels, -1).T
    return tokens / tokens.std()


def _head(
    name: str, grid: Sequence[int], head_dim: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    def noise() -> Tensor:
        return torch.randn(math.prod(grid), head_dim, generator=generator, device=generator.device)

    if name in ("gauss", "peaked"):
        return (2 if name == "peaked" else 1) * noise(), noise(), noise()
    if name == "self-and-background":
        rows = noise()
        rows *= 1.03 * math.sqrt(head_dim) / rows.norm(dim=1, keepdim=True)
        return rows, rows, field(grid, head_dim, generator) + noise()
    shared = (0.8 if name == "video" else 0.5) * field(grid, head_dim, generator)
    values = field(grid, head_dim, generator)
    return shared + 0.7 * noise(), shared + 0.7 * noise(), values + 0.7 * noise()


def make(
    name: str,
    grid: Sequence[int],
    heads: int,
    head_dim: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str,
    seed: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of shape [1, T*Y*X, heads, head_dim], drawn afresh for each head.

    With N for standard normal noise, and f and g for two fields:

    ===================  ====================================  ==========
    name                 Q, K                                  V
    ===================  ====================================  ==========
    gauss                N, N                                  N
    peaked               2 N, N                                N
    video-flat           0.5 f + 0.7 N each                    g + 0.7 N
    video                0.8 f + 0.7 N each                    g + 0.7 N
    self-and-background  one N, rows of length 1.03 sqrt(D)    g + N
    ===================  ====================================  ==========
    """
    if name not in NAMES:
        raise ValueError(f"name is {name!r}; use one of {', '.join(NAMES)}")
    generator = torch.Generator(device).manual_seed(seed)
    shape = (1, math.prod(grid), heads, head_dim)
    q, k, v = (torch.empty(shape, dtype=dtype, device=device) for _ in range(3))
    # One head at a time, so that the fp32 temporaries stay small beside the result.
    for head in range(heads):
        q[0, :, head], k[0, :, head], v[0, :, head] = _head(name, grid, head_dim, generator)
    return q, k, v
