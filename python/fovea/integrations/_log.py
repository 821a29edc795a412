"""The running record of one model's attention calls, with the kernel chosen for each kind."""

import statistics
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fovea import tuning
from fovea._problem import Problem
from fovea.integrations._choice import Choice
from fovea.integrations._report import Row
from fovea.parallel import Mesh


@dataclass
class Entry:
    role: str
    phase: str | None
    shape: tuple[int, int, int, int, int]
    device: torch.device
    choice: Choice
    scheme: str | None = None
    bytes_sent: int = 0
    layers: set[int] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    calls: int = 0
    #: Each gives a call's milliseconds, waiting for the device if it must.
    timers: list[Callable[[], float]] = field(default_factory=list)
    densities: list[float] = field(default_factory=list)

    def run(self, problem: Problem, gates: tuple[Tensor | None, ...]) -> Tensor:
        out = self.measure(lambda: self.choice(problem, gates))
        if len(self.densities) < len(self.timers):
            self.densities.append(self.choice.density(problem))
        return out

    def measure(self, call: Callable[[], Tensor]) -> Tensor:
        """Times calls 1, 2, 4, 8 and so on, which spreads a few samples over layers and steps."""
        self.calls += 1
        if self.calls & (self.calls - 1) or not tuning.can_tune():
            return call()
        out, timer = timed(call, self.device)
        self.timers.append(timer)
        return out


def timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], float]]:
    """The call's result, and a function that gives its milliseconds."""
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


class Log:
    def __init__(self, name: str) -> None:
        self.name = name
        self.phase: str | None = None
        self.entries: dict[Hashable, Entry] = {}
        #: The layers and notes of each site's key in this forward. Compiled code gives no more.
        self.planned: dict[str, tuple[set[int], set[str]]] = {}
        #: For a sharded sequence, whose Q, K and V may not be computed yet when a call begins.
        self.mesh: Mesh | None = None
        self.is_async = False
        self.batch = 0

    def rows(self) -> list[Row]:
        return [self._row(entry) for entry in self.entries.values()]

    def _row(self, entry: Entry) -> Row:
        # The first call also loads the kernels.
        times = [timer() for timer in entry.timers[1:] or entry.timers]
        return Row(
            transformer=self.name,
            role=entry.role,
            layers=tuple(sorted(entry.layers)),
            phase=entry.phase,
            shape=entry.shape,
            kernel=entry.choice.name,
            why="; ".join([*sorted(entry.notes - {""}), entry.choice.why]),
            calls=entry.calls,
            ms=statistics.median(times) if times else None,
            density=statistics.fmean(entry.densities) if entry.densities else None,
            scheme=entry.scheme,
            bytes_sent=entry.bytes_sent,
        )


class _Current(threading.local):
    #: That of the model whose forward this thread is in.
    log: Log | None = None


current = _Current()
