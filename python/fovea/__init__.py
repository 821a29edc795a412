"""Exact, 8-bit and sparse attention for video and image diffusion."""

# Before the extension, so that both use PyTorch's OpenMP runtime and its thread count.
import torch as _torch  # noqa: F401

from fovea import compat, parallel
from fovea._attention import Plan, attention, explain
from fovea._core import __version__
from fovea._info import BuildInfo, build_info
from fovea._norm_rope import norm_rope
from fovea._options import Sage
from fovea._packed import paged_attention, varlen_attention
from fovea._route import route
from fovea._sparse import BlockSparse, SkipSoftmax, Sol, Vsa
from fovea._stages import PreparedKV, attend, merge, prepare
from fovea.config import Config
from fovea.integrations import accelerate

__all__ = [
    "BlockSparse",
    "BuildInfo",
    "Config",
    "Plan",
    "PreparedKV",
    "Sage",
    "SkipSoftmax",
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
    "paged_attention",
    "parallel",
    "prepare",
    "route",
    "varlen_attention",
]
