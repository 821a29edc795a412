"""Operators that hold collectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from fovea import _ops


def define_ordered(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> Any:
    """Each rank compiles for its own shapes, so the compiler may neither drop nor reorder these."""
    # Nor may it capture them, since a replay would skip what they do on the host.
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    operator = _ops._define(schema, real, fake, *tags)
    _register_effectful_op(operator, _EffectType.ORDERED)
    return operator
