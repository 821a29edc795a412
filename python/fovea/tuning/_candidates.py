"""The ways of computing dense attention that compete, and the trial of one."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fovea._attention import attention, explain
from fovea._checks import wrong_type
from fovea._measure import timing
from fovea._measure.problem import Problem, checked_error, error_bound
from fovea._sage import Sage
from fovea.tuning._shape import as_nhd

#: "sdpa", "exact" or an 8-bit recipe.
Allowed = str | Sage

EXACT_METHODS = ("sdpa", "exact")

_BACKENDS = {"cpu": ("cpu",), "cuda": ("sm90", "sm80", "sm86")}


@dataclass(frozen=True)
class Candidate:
    """One way to compute attention. Call it to do so.

    Attributes:
        backend: One of fovea's, or None for PyTorch's `scaled_dot_product_attention`.
        quant: The 8-bit recipe, or None for exact attention.
    """

    backend: str | None = None
    quant: Sage | None = None

    @property
    def name(self) -> str:
        """Such as "sdpa", "exact on cpu" or "Sage(k_block=4) on sm90"."""
        if self.backend is None:
            return "sdpa"
        if self.quant is None:
            return f"exact on {self.backend}"
        values = {field: getattr(self.quant, field.name) for field in fields(Sage)}
        changed = (f"{f.name}={value!r}" for f, value in values.items() if value != f.default)
        return f"Sage({', '.join(changed)}) on {self.backend}"

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layout: str = "NHD",
        scale: float | None = None,
        causal: bool = False,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The arguments mean what they do in `fovea.attention`, for PyTorch's kernel too."""
        if self.backend is None:
            q, k, v = as_nhd(q, layout), as_nhd(k, layout), as_nhd(v, layout)
            return as_nhd(Problem(q, k, v, mask, scale, causal).sdpa()(), layout)
        options: dict[str, Any] = {"layout": layout, "scale": scale, "causal": causal, "mask": mask}
        out: Tensor = attention(q, k, v, quant=self.quant, backend=self.backend, **options)
        return out


def to_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in _BACKENDS:
        raise ValueError(f"device is {device}; use cpu or cuda")
    return device


def candidates(allow: Iterable[Allowed], device: torch.device) -> list[Candidate]:
    """Each allowed method once, in the order given, on each backend for this kind of device."""
    if isinstance(allow, str) or not isinstance(allow, Iterable):
        raise wrong_type("allow", allow, "a list of 'sdpa', 'exact' and fovea.Sage recipes")
    found = []
    for method in allow:
        if method == "sdpa":
            found.append(Candidate())
        elif method == "exact" or isinstance(method, Sage):
            quant = method if isinstance(method, Sage) else None
            found += [Candidate(backend, quant) for backend in _BACKENDS[device.type]]
        else:
            raise ValueError(f"allow holds {method!r:.40}; use 'sdpa', 'exact' or a fovea.Sage")
    if not found:
        raise ValueError("allow is empty; give 'sdpa', 'exact' or a fovea.Sage")
    return list(dict.fromkeys(found))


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
