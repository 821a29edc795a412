"""The `fovea` command."""

import os
import warnings
from collections.abc import Sequence

import torch

from fovea import _display
from fovea.cli.app import app

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. A failure is one line on standard error."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _display.note(str(message))
            return app(args, prog_name="fovea", standalone_mode=False) or 0
    except Exception as error:
        if os.environ.get("FOVEA_TRACEBACK") == "1":
            raise
        # Usage errors come from click or from typer's own copy of it, by typer's version.
        if hasattr(error, "format_message"):
            _display.note(f"error: {error.format_message()} (see --help)")
            return 2
        _display.note(f"error: {_describe(error)}")
        return 1


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    # PyTorch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text:
        return "out of memory; use a smaller input, or another --device"
    # Some older pipelines hand their result to NumPy as it is.
    if "unsupported ScalarType BFloat16" in text:
        return "this pipeline cannot give its result in bfloat16; use --dtype fp16 or fp32"
    if isinstance(error, ValueError | TypeError | RuntimeError | OSError):
        return text
    return f"{type(error).__name__}: {text} (FOVEA_TRACEBACK=1 shows where)"
