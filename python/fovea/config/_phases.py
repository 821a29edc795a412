"""The early phase of a generation, which is dense, and the late one."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Moment(NamedTuple):
    """Where a generation is. What is not known is None."""

    #: From 0, among the steps that it runs, which may be a part of its schedule.
    step: int | None = None
    #: Their number. Without it, `step` is only a count of how often the timestep fell.
    steps: int | None = None
    #: From 1, which is noise, to 0.
    timestep: float | None = None


@dataclass(frozen=True)
class Phases:
    """The early phase lasts until both of these have passed, and while it cannot be told."""

    #: A count, or below 1 a share.
    dense_steps: float = 0
    cutoff: float | None = None

    def needs_timestep(self, moment: Moment) -> bool:
        return self._cutoff(knows_steps=moment.steps is not None) is not None

    def at(self, moment: Moment) -> str:
        step, steps, timestep = moment
        cutoff = self._cutoff(knows_steps=steps is not None)
        if cutoff is not None and (timestep is None or timestep >= cutoff):
            return "early"
        if steps is None and cutoff is not None:
            return "late"
        return "early" if (step or 0) < self._count(steps or 0) else "late"

    def why_early(self, *, knows_steps: bool, knows_timestep: bool) -> str:
        cutoff, amount = self._cutoff(knows_steps=knows_steps), self.dense_steps
        by_timestep = f"the timestep is not below {cutoff}"
        if self.cutoff is not None and not (knows_steps and amount):
            return by_timestep
        if not knows_steps and cutoff is not None:
            return "no pipeline counts the steps" + f", and {by_timestep}" * knows_timestep
        steps = f"{100 * amount:g}% of the steps" if amount < 1 else f"{amount} step(s)"
        return f"the first {steps}" + f", or {by_timestep}" * (cutoff is not None)

    def _count(self, steps: int) -> float:
        is_share = 0 < self.dense_steps < 1
        return max(math.floor(self.dense_steps * steps + 0.5), 1) if is_share else self.dense_steps

    def _cutoff(self, *, knows_steps: bool) -> float | None:
        """A share of the timesteps holds at least that share of a flow's steps, at any shift."""
        if self.cutoff is None and not knows_steps and 0 < self.dense_steps < 1:
            return round(1 - self.dense_steps, 12)
        return self.cutoff
