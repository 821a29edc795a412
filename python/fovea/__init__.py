"""Exact and 8-bit attention for video and image diffusion."""

# Before the extension, so that both use PyTorch's OpenMP runtime and its thread count.
import torch as _torch  # noqa: F401

from fovea._attention import Plan, attention, explain
from fovea._core import __version__
from fovea._info import BuildInfo, build_info
from fovea._options import Sage
from fovea._stages import PreparedKV, attend, merge, prepare

__all__ = [
    "BuildInfo",
    "Plan",
    "PreparedKV",
    "Sage",
    "__version__",
    "attend",
    "attention",
    "build_info",
    "explain",
    "merge",
    "prepare",
]
