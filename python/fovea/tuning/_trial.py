"""Checking and timing one candidate."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fovea._attention import explain
from fovea._measure import timing
from fovea._measure.problem import Problem, checked_error, error_bound
from fovea.tuning._candidates import Candidate


@dataclass(frozen=True)
class Trial:
    """How a candidate did.

    Attributes:
        status: "ok"; "wrong" if it failed the check; or "unavailable" if it could not run.
        ms: The median time of a whole call. Only a candidate that is "ok" is timed.
        error: The relative error against float64, if the output was finite.
        reason: Why it is not "ok".
    """

    candidate: Candidate
    status: Literal["ok", "wrong", "unavailable"]
    ms: float | None = None
    error: float | None = None
    reason: str | None = None

    def describe(self) -> dict[str, Any]:
        return {**vars(self), "candidate": self.candidate.name}


def fastest(trials: Iterable[Trial]) -> Candidate | None:
    """Among those that passed the check."""
    times = {trial.candidate: trial.ms for trial in trials if trial.ms is not None}
    return min(times, key=times.__getitem__, default=None)


def run_trial(
    candidate: Candidate, problem: Problem, rows: Tensor, reference: Tensor, budget: timing.Budget
) -> Trial:
    """`reference` is the float64 answer for the queries in `rows`."""
    if reason := _refusal(candidate, problem):
        return Trial(candidate, "unavailable", reason=reason)
    call = partial(candidate, **problem.arguments)
    try:
        if (error := checked_error(call(), reference, rows)) is None:
            return Trial(candidate, "wrong", reason="the output holds NaN or infinity")
        bound = error_bound(exact=candidate.quant is None)
        if error > bound:
            reason = f"the error against float64 is {error:.4f}, above {bound}"
            return Trial(candidate, "wrong", error=error, reason=reason)
        seconds, _ = timing.median_time(call, problem.q.device, budget)
    except torch.OutOfMemoryError:
        return Trial(candidate, "unavailable", reason="out of memory")
    except RuntimeError as failure:
        # PyTorch refuses a call with a plain RuntimeError. From fovea, that is a CUDA failure.
        if candidate.backend is not None and not isinstance(failure, NotImplementedError):
            raise
        return Trial(candidate, "unavailable", reason=" ".join(str(failure).split()))
    return Trial(candidate, "ok", ms=seconds * 1e3, error=error)


def _refusal(candidate: Candidate, problem: Problem) -> str | None:
    if candidate.backend is not None:
        try:
            explain(**problem.arguments, quant=candidate.quant, backend=candidate.backend)
        # The shape is valid, so these too are limits of fovea's, such as float32 on a GPU.
        except (NotImplementedError, TypeError, ValueError) as refusal:
            return str(refusal)
    return None
