"""Which calls this build has a kernel for, in a form that the compiler can follow."""

import functools
import operator
from collections.abc import Hashable

import torch

from fovea import _launch, _torch
from fovea._call import Call
from fovea._sage import Sage
from fovea._sparse import SkipSoftmax


def has_kernel(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    *,
    quantized: bool = False,
    skips: bool = False,
) -> bool:
    """For attention that is exact or in 8 bits, and dense or with skip-softmax."""
    # `index` fixes a size that the compiler has made symbolic.
    return _uncached(device, dtype, operator.index(head_dim), quantized, skips)


@_torch.constant_result
def _uncached(*traits: Hashable) -> bool:
    return _can_plan(*traits)  # The compiler would trace through a cache.


@functools.cache
def _can_plan(
    device: torch.device, dtype: torch.dtype, head_dim: int, quantized: bool, skips: bool
) -> bool:
    quant, sparse = Sage() if quantized else None, SkipSoftmax(1.0) if skips else None
    with _torch.untraced():
        x = torch.empty(1, 1, 1, head_dim, dtype=dtype, device=device)
        try:
            _launch.plan(Call({}, {}).replace(q=x, k=x, v=x, quant=quant, sparse=sparse))
        except (NotImplementedError, TypeError, ValueError):  # The core's refusals.
            return False
    return True
