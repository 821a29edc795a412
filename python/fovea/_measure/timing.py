"""Timing a call."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

Work = Callable[[], object]

_MAX_QUEUED_CALLS = 512


@dataclass(frozen=True)
class Budget:
    warm_up_seconds: float
    min_seconds: float
    min_calls: int = 3


#: Long enough for a GPU to fall to the clock that it can hold under load, and then to span one
#: swing of its power controller about that clock.
SUSTAINED = Budget(warm_up_seconds=1.0, min_seconds=1.0)
#: For files of many layers, where the error matters more than the last few percent of the time.
BRIEF = Budget(warm_up_seconds=0.1, min_seconds=0.1)


def median_time(
    call: Work, device: torch.device, budget: Budget, *, warmed_seconds: float = 0.0
) -> tuple[float, int]:
    """The median seconds of a call, and how many calls it is the median of."""
    times = _gpu_times if device.type == "cuda" else _cpu_times
    _repeat(times, call, budget.warm_up_seconds - warmed_seconds, 0)
    seconds = _repeat(times, call, budget.min_seconds, budget.min_calls)
    return statistics.median(seconds), len(seconds)


def _repeat(
    times: Callable[[Work, int], list[float]], call: Work, duration: float, calls: int
) -> list[float]:
    seconds = times(call, calls) if calls else []
    while (left := duration - sum(seconds)) > 0:
        wanted = math.ceil(left / max(seconds[-1], 1e-6)) if seconds else 1
        seconds += times(call, min(wanted, _MAX_QUEUED_CALLS))
    return seconds


def _cpu_times(call: Work, count: int) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(count):
        call()
        marks.append(time.perf_counter())
    return [stop - start for start, stop in itertools.pairwise(marks)]


def _gpu_times(call: Work, count: int) -> list[float]:
    # The calls are queued back to back: a wait after each would let the card rest between them.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    marks[0].record()
    for mark in marks[1:]:
        call()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(stop) / 1e3 for start, stop in itertools.pairwise(marks)]
