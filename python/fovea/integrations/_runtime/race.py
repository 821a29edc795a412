"""Timing what the tuner cannot, on a model's own tensors: sparse, sharded and foreign kernels."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
#: Gives a call's milliseconds, and waits for the device if it must.
Timer = Callable[[], float]

#: The same on every rank, since a sharded call is a collective.
_TIMED_CALLS = 2
#: A later call must be this much faster to win, or chance would choose between equals.
_MARGIN = 0.97


def timed(call: Callable[[], _Result], device: torch.device) -> tuple[_Result, Timer]:
    if device.type != "cuda":
        began = time.perf_counter()
        out = call()
        elapsed = (time.perf_counter() - began) * 1e3
        return out, lambda: elapsed
    stream = torch.cuda.current_stream(device)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    out = call()
    stop.record(stream)

    def wait() -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop))

    return out, wait


def times(calls: Sequence[Callable[[], Tensor]], device: torch.device) -> list[float]:
    """Each call's best milliseconds. The first round also loads the kernels, and does not count."""
    best = [math.inf] * len(calls)
    for call in calls:
        call()
    for _ in range(_TIMED_CALLS):
        timers = [timed(call, device)[1] for call in calls]
        best = [min(ms, timer()) for ms, timer in zip(best, timers, strict=True)]
    return best


def winner(ms: Sequence[float]) -> int:
    return next(index for index, each in enumerate(ms) if _MARGIN * each <= min(ms))
