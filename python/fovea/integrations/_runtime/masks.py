"""Finding the key mask that a model's mask spells out. It waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from fovea import _torch
from fovea._measure.problem import Problem
from fovea.tuning._shape import is_key_mask

#: Reading a mask waits for a GPU, which only a call of this many operations makes up for.
_MIN_GPU_OPERATIONS = 2e11
_MAX_ODD_SHARE = 0.25
_VOTERS = 9
#: The most comparisons that are held at once.
_CHUNK = 2**28
#: Models hide a key with -10,000, which bf16 rounds to -9,984, or with anything lower.
_HIDDEN = -9000.0


class KeyMask(NamedTuple):
    keys: Tensor
    #: The queries that have another mask in any head, as padding may.
    odd: Tensor


def is_worth_reading(problem: Problem, *, is_sparse: bool) -> bool:
    """A sparse method takes only a boolean key mask, so there it is always worth the wait."""
    mask = problem.mask
    if mask is None or problem.causal or not (mask.numel() and _torch.can_wait()):
        return False
    if is_key_mask(mask):
        return is_sparse and mask.is_floating_point()
    return is_sparse or problem.q.is_cpu or problem.operations >= _MIN_GPU_OPERATIONS


def read(problem: Problem, *, is_sparse: bool) -> KeyMask | None:
    """The commonest key mask, if most of the queries have it."""
    assert problem.mask is not None
    queries, mask = problem.q.shape[1], problem.mask[(None,) * (4 - problem.mask.dim())]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    rows = mask.shape[2]
    voters = mask[:, :1, :: max(rows // _VOTERS, 1)]
    keys = voters.float().median(2, keepdim=True).values.to(mask.dtype)
    parts = mask.split(max(_CHUNK * rows // mask.numel(), 1), 2)
    differs = torch.cat([(part != keys).any(3) for part in parts], 2).flatten(0, 1).any(0)
    # A mask may have one row, which then stands for every query.
    odd = differs.expand(queries).nonzero()[:, 0]
    if len(odd) > _MAX_ODD_SHARE * queries:
        return None
    return KeyMask(_as_boolean(keys) if is_sparse and keys.is_floating_point() else keys, odd)


def _as_boolean(keys: Tensor) -> Tensor:
    """Unless it weighs some keys, or lowers all of a sequence's, which hides none of them."""
    visible = keys == 0
    return visible if (visible | (keys <= _HIDDEN)).all() & visible.any(3).all() else keys
