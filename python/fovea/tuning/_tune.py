"""Running the candidates against each other."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from fovea import _torch
from fovea._checks import check_type
from fovea._measure import timing
from fovea.tuning import _cache, _candidates
from fovea.tuning._candidates import EXACT_METHODS, Allowed, Candidate, Trial, fastest, run_trial
from fovea.tuning._shape import Shape, make_problem

_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Result:
    """The result of `tune`.

    Attributes:
        winner: The fastest candidate that passed the check, or None if none did.
        exact_winner: The same among those that are not 8-bit.
        trials: One for each candidate.
        cache_error: Why the choice could not be saved, or None.
    """

    winner: Candidate | None
    exact_winner: Candidate | None
    trials: tuple[Trial, ...]
    cache_error: str | None


def can_tune() -> bool:
    """False under `torch.compile`, and while the current stream captures a CUDA graph."""
    return _torch.can_wait()


def tune(
    shape: Shape,
    device: torch.device | str,
    allow: Iterable[Allowed] = EXACT_METHODS,
    *,
    quick: bool = False,
) -> Result:
    """Checks and times each candidate on random inputs, and saves the winner for `lookup`.

    Args:
        shape: The call to tune.
        device: The CPU or a GPU. fovea need not have a kernel for it.
        allow: Any of "sdpa", "exact" and `fovea.Sage` recipes. If it mixes exact and 8-bit
            methods, the choice among the exact ones alone is saved too.
        quick: Time each candidate for 0.2 s instead of 1.5 s.
    """
    _check_can_tune()
    check_type("shape", shape, Shape)
    device = _candidates.to_device(device)
    allowed = _candidates.candidates(allow, device)
    budget = timing.BRIEF if quick else timing.SUSTAINED
    # Events are recorded on the current device. Autocast would change PyTorch's arithmetic alone.
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, torch.autocast(device.type, enabled=False):
        _check_can_tune()  # Each device has a current stream of its own.
        problem = make_problem(shape, device)
        rows = problem.sample_rows(_CHECKED_ROWS)
        reference = problem.reference(rows)
        trials = tuple(run_trial(each, problem, rows, reference, budget) for each in allowed)
    exact = tuple(trial for trial in trials if trial.candidate.quant is None)
    cache_error = _cache.save(shape, device, trials)
    if exact and exact != trials:
        cache_error = _cache.save(shape, device, exact) or cache_error
    return Result(fastest(trials), fastest(exact), trials, cache_error)


def _check_can_tune() -> None:
    if not can_tune():
        raise RuntimeError(
            "tune cannot run under torch.compile or in CUDA graph capture; call it beforehand"
        )
