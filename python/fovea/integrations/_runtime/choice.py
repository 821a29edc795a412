"""Choosing the kernel for a setting and a shape."""

import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fovea import _launch, tuning
from fovea._attention import attention, explain
from fovea._checks import FLOATS, MASKS
from fovea._measure.problem import Grid, Problem, Span
from fovea._route import route
from fovea._sparse import Method, Sol, Vsa
from fovea.config._policy import Setting
from fovea.integrations._runtime import race
from fovea.tuning._candidates import Candidate

Gates = tuple[Tensor | None, Tensor | None]
NO_GATES: Gates = (None, None)
#: The name of the host of a call that PyTorch's own kernel would have run.
SDPA = "sdpa"


class Host(NamedTuple):
    """What would have run a call without fovea, where that is not PyTorch's own kernel."""

    name: str
    #: Makes this very call, and returns [B,S,H,D].
    run: Callable[[], Tensor]


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    why: str
    sparse: Method | None = None
    #: If it is named, the host runs the call in the place of `candidate`.
    host: str | None = None

    @property
    def name(self) -> str:
        method = "" if self.sparse is None else f"{type(self.sparse).__name__} + "
        return self.host or method + self.candidate.name

    def __call__(
        self, problem: Problem, gates: Gates = NO_GATES, host: Host | None = None
    ) -> Tensor:
        if self.host is not None:
            assert host is not None
            return host.run()
        if self.sparse is None:
            return self.candidate(**problem.arguments)
        out: Tensor = attention(**self._arguments(problem), gate=gates[0], fine_gate=gates[1])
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


def fit(sparse: Method, grid: Grid | None, sink: Span | None) -> tuple[Method, str]:
    """`sparse` for these tokens, and the reason to report."""
    if isinstance(sparse, Vsa):
        return sparse, f"sparsity {sparse.sparsity:g}"
    if not isinstance(sparse, Sol):
        return sparse, "as configured"
    why = f"tau {sparse.tau:g}"
    if grid is None and sparse.token_order != "native":
        why += ", in native order, since the tokens are not one grid"
        return replace(sparse, sink=sink, token_order="native"), why
    return replace(sparse, sink=sink), why


def choose(
    setting: Setting,
    problem: Problem,
    gates: Gates = NO_GATES,
    host: Host | None = None,
    *,
    may_be_dense: bool = False,
) -> Choice:
    """It may time the candidates. `may_be_dense` says that nobody asked for this sparse method."""
    if setting.sparse is None:
        return _dense(setting, problem, host)
    sparse, why = fit(setting.sparse, problem.grid, problem.sink)
    # Dense attention would lose VSA's coarse term, which the weights rely on.
    is_required = setting.kernel == "fovea" or isinstance(sparse, Vsa)
    options: dict[str, Any] = {"quant": setting.quant, "sparse": sparse, "grid": problem.grid}
    if not is_required and (refusal := _refusal(problem, **options)):
        warnings.warn(f"{type(sparse).__name__} is not used: {refusal}", stacklevel=2)
        dense = _dense(setting, problem, host)
        return replace(dense, why=f"dense: {refusal}; {dense.why}")
    backend = explain(**problem.arguments, **options).backend
    choices = [Choice(Candidate(backend, setting.quant), why, sparse)]
    if setting.kernel == "fovea":
        return choices[0]
    # On some GPUs 8 bits are the slower, and PyTorch's dense kernel beats fovea's sparse one.
    if setting.quant is not None:
        choices.append(Choice(Candidate(backend), why, sparse))
    if may_be_dense:
        dense = _dense(setting, problem, host)
        choices.append(replace(dense, why=f"dense: {type(sparse).__name__} is no faster"))
    return _fastest(choices, problem, gates, host)


def _fastest(choices: list[Choice], problem: Problem, gates: Gates, host: Host | None) -> Choice:
    """The last of `choices` is the most like stock."""
    if len(choices) == 1:
        return choices[0]
    if not tuning.can_tune():
        return replace(choices[-1], why="not timed, since it first ran in graph capture")
    calls = [partial(each, problem, gates, host) for each in choices]
    try:
        best = choices[race.winner(race.times(calls, problem.q.device))]
    except torch.OutOfMemoryError:
        return replace(choices[-1], why="not timed, for want of memory")
    return replace(best, why="; ".join(filter(None, (best.why, "fastest, timed here"))))


def _dense(setting: Setting, problem: Problem, host: Host | None) -> Choice:
    if setting.kernel == "sdpa":
        return Choice(Candidate(), "kernel is sdpa")
    if setting.kernel == "fovea":
        backend = explain(**problem.arguments, quant=setting.quant).backend
        return Choice(Candidate(backend, setting.quant), "kernel is fovea")
    tuned = _tuned(setting, problem)
    if host is None:
        return tuned
    if tuning.can_tune() and (failure := _failure(host)):
        return replace(tuned, why=f"{host.name} cannot run it: {failure}; {tuned.why}")
    if tuned.candidate.backend is None:
        why = "fovea is no faster than PyTorch" if tuned.why.startswith("fastest") else tuned.why
        return Choice(Candidate(), why, host=host.name)
    choices = [replace(tuned, why=""), Choice(Candidate(), "", host=host.name)]
    return _fastest(choices, problem, NO_GATES, host)


def _tuned(setting: Setting, problem: Problem) -> Choice:
    """What cannot be timed stays with PyTorch."""
    if refusal := _refusal(problem, quant=setting.quant):
        if setting.quant is None:
            return Choice(Candidate(), refusal)
        exact = _tuned(replace(setting, quant=None), problem)
        is_new = refusal not in exact.why
        return replace(exact, why=f"not 8-bit: {refusal}; {exact.why}") if is_new else exact
    q, k, v = problem.q, problem.k, problem.v
    shape = tuning.Shape.of(q, k, v, causal=problem.causal, mask=problem.mask)
    allow: list[Any] = ["sdpa", "exact", *([setting.quant] if setting.quant else [])]
    if winner := tuning.lookup(shape, q.device, allow):
        return Choice(winner, "fastest, by the tuning cache")
    if not tuning.can_tune():
        return Choice(Candidate(), "not timed, since it first ran in graph capture")
    try:
        winner = tuning.tune(shape, q.device, allow, quick=True).winner
    except torch.OutOfMemoryError:
        return Choice(Candidate(), "not timed, for want of memory")
    if winner is None:
        return Choice(Candidate(), "no candidate passed the tuner's check")
    return Choice(winner, "fastest, timed here")


def _refusal(problem: Problem, **options: Any) -> str | None:
    """Why fovea cannot take the call. A fault in fovea's own Python is raised."""
    q, k, mask = problem.q, problem.k, problem.mask
    if not (q.is_cuda or q.is_cpu):
        return f"fovea has no kernel for the {q.device.type} device"
    if q.dtype not in FLOATS:
        return f"fovea has no kernel for {q.dtype}"
    if mask is not None and mask.dtype not in MASKS:
        return f"fovea takes no mask of {mask.dtype}"
    if not (q.numel() and k.numel()):
        return "the call is empty"
    try:
        explain(**problem.arguments, **options)
    except NotImplementedError as refusal:
        return str(refusal)
    except (TypeError, ValueError) as error:
        # The C++ planner has no frame of its own. Nor has its binding, which rejects a wrong call.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_code is not _launch.plan.__code__ or "incompatible function" in str(error):
            raise
        return str(error)
    return None


def _failure(host: Host) -> str | None:
    """diffusers' sage and flash backends raise on any mask, for one."""
    try:
        host.run()
    except (ValueError, NotImplementedError) as refusal:
        return " ".join(str(refusal).split())
    return None
