"""Counting and finding tokens, in the ways that several models share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fovea.integrations._layout import Ranges


def grid_of(sides: Sequence[int], patch: Sequence[int]) -> tuple[int, int, int]:
    """The frames, rows and columns of whole patches."""
    frames, rows, columns = (side // size for side, size in zip(sides, patch, strict=True))
    return frames, rows, columns


def marked(flags: Tensor, width: int = 1, start: int = 0) -> Ranges:
    """The tokens that are marked for any item of the batch. It waits for the device.

    `flags` is [B,N]. Each stands for `width` tokens, such as a frame's, counted from `start`.
    """
    padded = torch.nn.functional.pad(flags.any(0).cpu(), (1, 1))
    edges = start + width * padded.diff().nonzero().view(-1, 2)
    return tuple((first, stop) for first, stop in edges.tolist())


def held_clean(timestep: Tensor) -> Ranges:
    """The tokens that have less noise than the rest, if each has a timestep of its own."""
    if timestep.dim() != 2:
        return ()
    return marked(timestep < timestep.amax(1, keepdim=True))
