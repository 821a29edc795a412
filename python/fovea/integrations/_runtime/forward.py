"""Knowing whether this thread is inside a model's call."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from fovea import _torch


class _Current(threading.local):
    owner: object = None
    #: Ctrl-C skips the hook that ends a call, but it does take this frame off the stack.
    frame: FrameType | None = None


_current = _Current()


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def begin(owner: object) -> None:
    """For a module's forward pre-hook."""
    calls = (frame for frame in _stack() if _torch.is_module_call(frame))
    _current.owner, _current.frame = owner, next(calls, None)


def end() -> None:
    _current.owner = _current.frame = None


def is_inside(owner: object) -> bool:
    return _current.owner is owner and (_current.frame is None or _current.frame in _stack())
