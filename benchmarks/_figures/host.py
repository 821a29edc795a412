"""Measuring how long a small eager call takes to return, without waiting for the GPU."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fovea
from _figures.plan import CHECKED_ROWS, Scale
from _figures.store import Measured, cell
from fovea._measure import modes
from fovea._measure.problem import accuracy
from fovea._measure.workloads import Workload

WORKLOAD = Workload(heads=8, queries=1024, keys=1024)
#: A launch waits once about a thousand are queued, and an 8-bit call makes several.
_CALLS_TO_A_BURST = 20
_BURSTS = 200


def measure(scale: Scale, device: torch.device) -> Iterator[Measured]:
    problem = scale.fit(WORKLOAD).make("gauss", device)
    rows = problem.sample_rows(CHECKED_ROWS)
    reference = problem.reference(rows)
    cells = {}
    for mode in (modes.EXACT, modes.EIGHT_BIT):
        call = partial(fovea.attention, problem.q, problem.k, problem.v, quant=mode.quant)
        error, _ = accuracy(call()[:, rows], reference)
        seconds = time_to_return(call, device, bursts=1 if scale.tiny else _BURSTS)
        cells[mode.name] = cell(error, mode.bound, us=1e6 * seconds)
    yield "host", "attention", cells


def time_to_return(call: Callable[[], object], device: torch.device, *, bursts: int) -> float:
    """The median seconds. The GPU's queue is emptied before each burst, off the clock."""
    seconds = []
    for _ in range(bursts):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        for _ in range(_CALLS_TO_A_BURST):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
