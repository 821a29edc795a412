"""Which step of a generation a forward belongs to."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from fovea import _torch
from fovea.config._phases import Moment
from fovea.integrations._adapter import Adapter, Inputs

_Value = TypeVar("_Value")
#: Whether a moment that has its steps also needs its timestep.
_Need = Callable[[Moment], bool]
#: A pipeline may round a timestep to bf16, or to a whole number. As a share of the whole range.
_ROUNDING = 2**-8


class Clock:
    """Where a generation is. A pipeline's transformers share one, since they share its steps."""

    def __init__(self) -> None:
        #: Whether any of them needs the steps, which all must then count.
        self.counts_steps = False
        self._given = ContextVar("given", default=Moment())  # noqa: B039 (it is a tuple)
        #: Outside a pipeline's call, all forwards make one run.
        self._run = ContextVar("run", default=_Run(None))  # noqa: B039 (the threads share it)

    def following(self, pipeline: object) -> AbstractContextManager[None]:
        """A context for one call of a pipeline, whose scheduler knows the steps."""
        return _setting(self._run, _Run(pipeline))

    def given(self, **known: Any) -> AbstractContextManager[None]:
        """A context in which these fields of each `Moment` are not looked for."""
        return _setting(self._given, self._given.get()._replace(**known))

    @property
    def is_given(self) -> bool:
        return self._given.get() != Moment()

    def read(self, adapter: Adapter, inputs: Inputs, needs_timestep: _Need) -> Moment:
        """That of a forward. It waits for the device only if it must read the timestep."""
        given = self._given.get().timestep
        timestep = functools.cache(lambda: _timestep(adapter, inputs) if given is None else given)
        return self._find(self._run.get(), adapter, timestep, needs_timestep)

    def foresee(self, adapter: Adapter, timestep: float) -> Moment:
        """What `read` would give for a forward at this timestep. It counts as none."""
        (run := self._run.get()).follow()  # A replayed forward calls no `read`.
        return self._find(copy.copy(run), adapter, lambda: timestep, lambda _: True)

    def _find(
        self, run: "_Run", adapter: Adapter, timestep: Callable[[], float], needs_timestep: _Need
    ) -> Moment:
        now = self._given.get()
        if now.steps is None:
            now = run.locate(adapter, timestep)
        if not adapter.models:  # Its timestep has no known scale, but it can be seen to fall.
            with suppress(ValueError):
                return Moment(now.step, now.steps) if now.steps else Moment(run.count(timestep()))
            return Moment()
        if now.steps is None:
            return Moment(run.count(timestep()), None, timestep())
        return Moment(now.step, now.steps, timestep() if needs_timestep(now) else None)


@contextmanager
def _setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _timestep(adapter: Adapter, inputs: Inputs) -> float:
    argument = inputs.get(adapter.timestep_argument)
    if not ((isinstance(argument, Tensor) and argument.is_cpu) or _torch.can_wait()):
        raise RuntimeError(
            "the timestep cannot be read in CUDA graph capture; capture each phase inside "
            "`with handle.at_timestep(t):` or `with handle.at_step(step, steps):`"
        )
    return adapter.timestep(inputs)


class _Run:
    """One call of a pipeline. It may go through several schedules, as for chunks of a video."""

    def __init__(self, pipeline: object) -> None:
        self._pipeline = pipeline
        self._start(None, None)
        self._falls, self._last = 0, -math.inf

    def count(self, timestep: float) -> int:
        """Without a schedule, a lower timestep is the next step, and a higher one the first."""
        self._falls = self._falls + (timestep < self._last) if timestep <= self._last else 0
        self._last = timestep
        return self._falls

    def _start(self, timesteps: Any, index: int | None) -> None:
        self._timesteps = timesteps
        #: The scheduler's index at the last forward, and at the first.
        self._index = self._begin = index
        #: The schedule's different timesteps, and the earliest of them that a forward has had.
        self._values: list[float] = []
        self._first: int | None = None

    def follow(self) -> Any:
        """Takes note of where the scheduler is, and returns it. None if it has no schedule."""
        scheduler = getattr(self._pipeline, "scheduler", None)
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None or not len(timesteps):
            return None
        index = getattr(scheduler, "step_index", None)
        went_back = self._index is not None and (index is None or index < self._index)
        if timesteps is not self._timesteps or went_back:
            self._start(timesteps, index)
        self._index = index
        if (begin := getattr(scheduler, "begin_index", None)) is not None:
            self._begin = begin
        elif self._begin is None and index is not None:
            self._begin = max(index - 1, 0)  # Not every pipeline that skips steps says so.
        return scheduler

    def locate(self, adapter: Adapter, timestep: Callable[[], float]) -> Moment:
        """With the step and the steps, or with neither."""
        if (scheduler := self.follow()) is None:
            return Moment()
        index, begin, end = self._index, self._begin or 0, len(self._timesteps)
        if index is None:
            # It has taken no step yet, or does not count them, or copies of it take them.
            unplaced = Moment(0, end) if hasattr(scheduler, "step_index") else Moment()
            return self._look_up(adapter, timestep) or unplaced
        order = getattr(scheduler, "order", 1)  # The entries that a step has in the schedule.
        return Moment((index - begin) // order, math.ceil((end - begin) / order))

    def _look_up(self, adapter: Adapter, timestep: Callable[[], float]) -> Moment | None:
        span = adapter.noisiest - adapter.cleanest
        try:
            value = adapter.cleanest + timestep() * span
        except ValueError:
            return None
        if not self._values:
            timesteps = torch.as_tensor(self._timesteps)
            if not (timesteps.is_cpu or _torch.can_wait()):
                return None
            self._values = list(dict.fromkeys(timesteps.flatten().tolist()))
        distance, place = min((abs(each - value), place) for place, each in enumerate(self._values))
        if distance > _ROUNDING * abs(span):
            return None
        self._first = first = place if self._first is None else min(self._first, place)
        return Moment(place - first, len(self._values) - first)
