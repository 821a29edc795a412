"""Operators that hold collectives."""

from collections.abc import Callable
from typing import Any

from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from fovea import _ops


def define_ordered(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> Any:
    """Each rank compiles for its own shapes, so the compiler may neither drop nor reorder these."""
    operator = _ops._define(schema, real, fake)
    _register_effectful_op(operator, _EffectType.ORDERED)
    return operator
