"""The ways to run a call, and the race among them, on a model's own tensors."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fovea import _torch
from fovea.config._policy import Routed, Setting, Sparsity
from fovea.integrations._runtime.guard import Errors, worst_heads
from fovea.tuning import Candidate

Gates = tuple[Tensor | None, Tensor | None]
NO_GATES: Gates = (None, None)
IN_CAPTURE = "since it first ran in graph capture"

_Result = TypeVar("_Result")
#: Gives a call's milliseconds, and waits for the device if it must.
Timer = Callable[[], float]

#: The same on every rank, since a sharded call is a collective.
_TIMED_CALLS = 2
#: A later call must be this much faster to win, or chance would choose between equals.
_MARGIN = 0.97


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    why: str
    sparse: Sparsity | None = None
    #: If it is named, the host runs the call in the place of `candidate`.
    host: str | None = None
    #: For a sharded call, as in the report.
    scheme: str | None = None
    bytes_sent: int = 0

    @property
    def name(self) -> str:
        method = "" if self.sparse is None else f"{label(self.sparse)} + "
        return self.host or method + self.candidate.name

    def because(self, *reasons: str) -> "Choice":
        return replace(self, why="; ".join(filter(None, (self.why, *reasons))))

    def precisions(self) -> list["Choice"]:
        """Itself, and itself without 8 bits, which on some GPUs are the slower."""
        exact = replace(self, candidate=Candidate(self.candidate.backend))
        return [self, exact] if self.candidate.quant else [self]


def label(sparse: Sparsity) -> str:
    return sparse.name if isinstance(sparse, Routed) else type(sparse).__name__


class Work(ABC):
    """The tensors of a local or a sharded call, and the ways to run them."""

    #: Equal for calls that share a choice, if they share a setting.
    kind: Hashable
    device: torch.device
    queries: int

    @abstractmethod
    def choose(self, setting: Setting, *, may_be_dense: bool, must_be_exact: bool) -> Choice:
        """It may time the candidates.

        Nobody asked for a method that `may_be_dense`. If it `must_be_exact`, 8 bits have failed.
        """

    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def run(self, choice: Choice) -> Tensor: ...

    @abstractmethod
    def sample(self, turn: int) -> tuple[slice, Callable[..., Tensor]]:
        """Some of this rank's rows, and their dense attention, which takes a `quant`."""

    def density(self, choice: Choice) -> float | None:
        return None

    def add_ranks(self, x: Tensor) -> Tensor:
        return x

    def errors(self, choice: Choice, out: Tensor, turn: int) -> Errors:
        """Those of `out`, which `choice` gave. Under sparsity, 8 bits are also measured alone."""
        (rows, dense), quant = self.sample(turn), choice.candidate.quant
        outs = [dense(quant=quant), out[:, rows]] if quant and choice.sparse else [out[:, rows]]
        worst = worst_heads(outs, dense(quant=None), self.queries, self.add_ranks)
        return Errors(worst[0] if quant else 0.0, worst[-1] if choice.sparse else 0.0)

    def fastest(self, choices: list[Choice]) -> Choice:
        """For what the tuner cannot time. The last of `choices` is the most like stock."""
        if len(choices) == 1:
            return choices[0]
        if not _torch.can_wait():
            return replace(choices[-1], why=f"not timed, {IN_CAPTURE}")
        ms = times([partial(self.run, each) for each in choices], self.device)
        ms = self.add_ranks(torch.tensor(ms, device=self.device)).tolist()
        return choices[winner(ms)].because("fastest, timed here")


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
