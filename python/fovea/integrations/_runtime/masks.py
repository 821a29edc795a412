"""Finding the key mask in a mask that a model has spelt out for every head or query."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fovea._measure.problem import Problem
from fovea.tuning._shape import is_key_mask

#: Reading a mask waits for a GPU, which only a call of this many operations makes up for.
_MIN_GPU_OPERATIONS = 2e11
_MAX_ODD_SHARE = 0.25
_VOTERS = 9
#: The most comparisons that are held at once.
_CHUNK = 2**28


class Split(NamedTuple):
    #: Every query under the key mask, which is right for all but the `odd` ones.
    most: Problem
    #: Such as padding, whose own rows a model may hide or show whole.
    odd: Tensor


def may_split(problem: Problem) -> bool:
    mask = problem.mask
    return (
        mask is not None
        and not (is_key_mask(mask) or problem.causal)
        and (problem.q.is_cpu or problem.operations >= _MIN_GPU_OPERATIONS)
        and mask.numel() > 0
    )


def split(problem: Problem) -> Split | None:
    """None unless most queries have one mask, in all heads. It waits for the device."""
    assert problem.mask is not None
    mask = problem.mask[(None,) * (4 - problem.mask.dim())]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    rows = mask.shape[2]
    voters = mask[:, :1, :: max(rows // _VOTERS, 1)]
    keys = voters.float().median(2, keepdim=True).values.to(mask.dtype)
    parts = mask.split(max(_CHUNK * rows // mask.numel(), 1), 2)
    differs = torch.cat([(part != keys).any(3) for part in parts], 2).flatten(0, 1).any(0)
    odd = differs.nonzero()[:, 0]
    return None if len(odd) > _MAX_ODD_SHARE * rows else Split(replace(problem, mask=keys), odd)
