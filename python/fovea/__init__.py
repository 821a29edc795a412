"""Exact, 8-bit and sparse attention for video and image diffusion."""

import importlib as _importlib
import typing as _typing

# Before the extension, so that both use PyTorch's OpenMP runtime and its thread count.
import torch as _pytorch  # noqa: F401

from fovea._attention import Plan, attention, explain
from fovea._core import VERSION as __version__
from fovea._info import BuildInfo, build_info
from fovea._norm_rope import norm_rope
from fovea._packed import paged_attention, varlen_attention
from fovea._routing import order, pool, route, select
from fovea._sage import Sage
from fovea._sparse import BlockSparse, Clustered, SkipSoftmax, Sla, Sol, Vsa
from fovea._stages import PreparedKV, attend, merge, prepare

if _typing.TYPE_CHECKING:
    from fovea import compat, parallel
    from fovea.config import Config
    from fovea.integrations import accelerate
else:
    # `attention` does without these, and without all that they import.
    _LAZY_PACKAGES = ("compat", "config", "parallel")
    _LAZY_NAMES = {"Config": "config", "accelerate": "integrations"}

    def __getattr__(name: str) -> object:
        if name in _LAZY_PACKAGES:
            return _importlib.import_module(f"fovea.{name}")
        if name in _LAZY_NAMES:
            return getattr(_importlib.import_module(f"fovea.{_LAZY_NAMES[name]}"), name)
        raise AttributeError(f"module 'fovea' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), *_LAZY_PACKAGES, *_LAZY_NAMES})


__all__ = [
    "BlockSparse",
    "BuildInfo",
    "Clustered",
    "Config",
    "Plan",
    "PreparedKV",
    "Sage",
    "SkipSoftmax",
    "Sla",
    "Sol",
    "Vsa",
    "__version__",
    "accelerate",
    "attend",
    "attention",
    "build_info",
    "compat",
    "explain",
    "merge",
    "norm_rope",
    "order",
    "paged_attention",
    "parallel",
    "pool",
    "prepare",
    "route",
    "select",
    "varlen_attention",
]
