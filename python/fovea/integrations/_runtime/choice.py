"""Choosing the kernel for a setting and a shape."""

import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fovea import _launch, _torch, tuning
from fovea._attention import attention, explain
from fovea._checks import FLOATS, MASKS
from fovea._measure.problem import Problem
from fovea._routing import route
from fovea._sparse import BlockSparse
from fovea.config._policy import Routed, Setting, Sparsity
from fovea.integrations._runtime import race
from fovea.tuning import Candidate

Gates = tuple[Tensor | None, Tensor | None]
NO_GATES: Gates = (None, None)


class Host(NamedTuple):
    """What would have run a call without fovea, where that is not PyTorch's own kernel."""

    name: str
    #: Makes this very call, and returns [B,S,H,D].
    run: Callable[[], Tensor]


class Extras(NamedTuple):
    """What a call may have besides the arguments of dense attention."""

    gates: Gates = NO_GATES
    host: Host | None = None
    #: What its router returned.
    pattern: BlockSparse | None = None


NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    why: str
    sparse: Sparsity | None = None
    #: If it is named, the host runs the call in the place of `candidate`.
    host: str | None = None

    @property
    def name(self) -> str:
        method = "" if self.sparse is None else f"{label(self.sparse)} + "
        return self.host or method + self.candidate.name

    def because(self, *reasons: str) -> "Choice":
        return replace(self, why="; ".join(filter(None, (self.why, *reasons))))

    def __call__(self, problem: Problem, extras: Extras = NO_EXTRAS) -> Tensor:
        if self.host is not None:
            assert extras.host is not None
            return extras.host.run()
        if self.sparse is None:
            return self.candidate(**problem.arguments)
        options, (gate, fine_gate) = self.options(problem, extras), extras.gates
        out: Tensor = attention(**problem.arguments, **options, gate=gate, fine_gate=fine_gate)
        return out

    def density(self, problem: Problem, extras: Extras = NO_EXTRAS) -> float:
        """The share of blocks that are computed exactly. It waits for the device."""
        if self.sparse is None:
            return 1.0
        arguments = problem.arguments | self.options(problem, extras)
        del arguments["v"]
        routes = route(**arguments)
        return int(routes.count_nonzero()) / routes.numel()

    def options(self, problem: Problem, extras: Extras) -> dict[str, Any]:
        sparse = extras.pattern or self.sparse
        return {"quant": self.candidate.quant, "sparse": sparse, "grid": problem.grid}


def label(sparse: Sparsity) -> str:
    return sparse.name if isinstance(sparse, Routed) else type(sparse).__name__


def choose(
    setting: Setting, problem: Problem, extras: Extras = NO_EXTRAS, *, may_be_dense: bool = False
) -> Choice:
    """It may time the candidates. `may_be_dense` says that nobody asked for this sparse method."""
    if setting.sparse is None:
        return _dense(setting, problem, extras.host)
    sparse, why = setting.sparse._fit(problem.grid, problem.sink)
    wanted = Choice(Candidate("auto", setting.quant), why, sparse)
    options = wanted.options(problem, extras)
    # A router's pattern that does not fit is a mistake in the router, which its author must see.
    is_required = setting.insists or extras.pattern is not None
    if not is_required and (refusal := _refusal(problem, **options)):
        warnings.warn(f"{label(sparse)} is not used: {refusal}", stacklevel=2)
        dense = _dense(setting, problem, extras.host)
        return replace(dense, why=f"dense: {refusal}; {dense.why}")
    backend = explain(**problem.arguments, **options).backend
    choices = [replace(wanted, candidate=Candidate(backend, setting.quant))]
    if setting.kernel == "fovea":
        return choices[0]
    # On some GPUs 8 bits are the slower, and PyTorch's dense kernel beats fovea's sparse one.
    if setting.quant is not None:
        choices.append(replace(wanted, candidate=Candidate(backend)))
    if may_be_dense:
        dense = _dense(setting, problem, extras.host)
        choices.append(replace(dense, why=f"dense: {label(sparse)} is no faster"))
    return _fastest(choices, problem, extras)


def _fastest(choices: list[Choice], problem: Problem, extras: Extras) -> Choice:
    """The last of `choices` is the most like stock."""
    if len(choices) == 1:
        return choices[0]
    if not tuning.can_tune():
        return replace(choices[-1], why="not timed, since it first ran in graph capture")
    calls = [partial(each, problem, extras) for each in choices]
    try:
        best = choices[race.winner(race.times(calls, problem.q.device))]
    except torch.OutOfMemoryError:
        return replace(choices[-1], why="not timed, for want of memory")
    return best.because("fastest, timed here")


def _dense(setting: Setting, problem: Problem, host: Host | None) -> Choice:
    if setting.kernel == "sdpa":
        return Choice(Candidate(), "kernel is sdpa")
    if setting.kernel == "fovea":
        backend = explain(**problem.arguments, quant=setting.quant).backend
        return Choice(Candidate(backend, setting.quant), "kernel is fovea")
    tuned = _tuned(setting, problem)
    if host is None:
        return tuned
    if _torch.can_wait() and (failure := _failure(host)):
        return replace(tuned, why=f"{host.name} cannot run it: {failure}; {tuned.why}")
    if tuned.candidate.backend is None:
        why = "fovea is no faster than PyTorch" if tuned.why.startswith("fastest") else tuned.why
        return Choice(Candidate(), why, host=host.name)
    choices = [replace(tuned, why=""), Choice(Candidate(), "", host=host.name)]
    return _fastest(choices, problem, Extras(host=host))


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
