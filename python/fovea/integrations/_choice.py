"""Choosing the kernel for a setting and a shape."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fovea import tuning
from fovea._attention import attention, explain
from fovea._problem import Grid, Problem, Span
from fovea._route import route
from fovea._sparse import Sol, Sparse, Vsa
from fovea.config._policy import Setting
from fovea.tuning._candidates import Candidate, Method

_REFUSALS = (NotImplementedError, TypeError, ValueError)


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    why: str
    sparse: Sparse | None = None

    @property
    def name(self) -> str:
        method = "" if self.sparse is None else f"{type(self.sparse).__name__} + "
        return method + self.candidate.name

    def __call__(self, problem: Problem, gates: tuple[Tensor | None, ...] = ()) -> Tensor:
        if self.sparse is None:
            return self.candidate(**problem.arguments)
        named: dict[str, Any] = dict(zip(("gate", "fine_gate"), gates, strict=False))
        out: Tensor = attention(**self._arguments(problem), **named)
        return out

    def density(self, problem: Problem) -> float:
        """The share of blocks that are computed exactly. It waits for the device."""
        if self.sparse is None:
            return 1.0
        arguments = self._arguments(problem)
        del arguments["v"]
        routes = route(**arguments)
        return int(routes.count_nonzero()) / routes.numel()

    def _arguments(self, problem: Problem) -> dict[str, Any]:
        options = {"quant": self.candidate.quant, "sparse": self.sparse, "grid": problem.grid}
        return problem.arguments | options


def fit(sparse: Sparse, grid: Grid | None, sink: Span | None) -> tuple[Sparse, str]:
    """`sparse` for these tokens, and the reason to report."""
    if not isinstance(sparse, Sol):
        return sparse, "as configured"
    if grid is None and sparse.token_order != "native":
        why = "in native order, since the tokens are not one grid"
        return replace(sparse, sink=sink, token_order="native"), why
    return replace(sparse, sink=sink), "as configured"


def choose(setting: Setting, problem: Problem) -> Choice:
    """It may run the autotuner. It reads no tensor's data."""
    if setting.sparse is None:
        return _dense(setting, problem)
    sparse, why = fit(setting.sparse, problem.grid, problem.sink)
    try:
        plan = explain(**problem.arguments, quant=setting.quant, sparse=sparse, grid=problem.grid)
    except _REFUSALS as refusal:
        # Dense attention would lose VSA's coarse term, which the weights rely on.
        if setting.kernel == "fovea" or isinstance(sparse, Vsa):
            raise
        warnings.warn(f"{type(sparse).__name__} is not used: {refusal}", stacklevel=2)
        dense = _dense(setting, problem)
        return replace(dense, why=f"dense: {refusal}; {dense.why}")
    return Choice(Candidate(plan.backend, setting.quant), why, sparse)


def _dense(setting: Setting, problem: Problem) -> Choice:
    if setting.kernel == "sdpa":
        return Choice(Candidate(), "kernel is sdpa")
    if setting.kernel == "fovea":
        return Choice(_own(setting, problem), "kernel is fovea")
    try:
        own = _own(setting, problem)
    except _REFUSALS as refusal:
        if setting.quant is None:
            return Choice(Candidate(), str(refusal))
        exact = _dense(replace(setting, quant=None), problem)
        return replace(exact, why=f"not 8-bit: {refusal}; {exact.why}")
    try:
        q, k, v = problem.q, problem.k, problem.v
        shape = tuning.Shape.of(q, k, v, causal=problem.causal, mask=problem.mask)
    except _REFUSALS as refusal:
        return Choice(Candidate(), str(refusal))
    allow: list[Method] = ["sdpa", "exact", *([setting.quant] if setting.quant else [])]
    if winner := tuning.lookup(shape, q.device, allow):
        return Choice(winner, "fastest, by the tuning cache")
    if not tuning.can_tune():
        return Choice(own, "not tuned, since it first ran in graph capture")
    try:
        winner = tuning.tune(shape, q.device, allow, quick=True).winner
    except torch.OutOfMemoryError:
        return Choice(own, "not tuned, for want of memory")
    if winner is None:
        return Choice(Candidate(), "no candidate passed the tuner's check")
    return Choice(winner, "fastest, timed here")


def _own(setting: Setting, problem: Problem) -> Candidate:
    return Candidate(explain(**problem.arguments, quant=setting.quant).backend, setting.quant)
