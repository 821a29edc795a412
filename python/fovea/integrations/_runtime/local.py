"""A call whose queries and keys are all on this rank, and the choice of its kernel."""

import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fovea import _launch, _torch, tuning
from fovea._attention import attention, explain
from fovea._measure.problem import Problem
from fovea._routing import route
from fovea._sparse import BlockSparse
from fovea.config._policy import Setting
from fovea.integrations._diffusers import SDPA, run_backend
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime import guard, masks
from fovea.integrations._runtime.choice import IN_CAPTURE, NO_GATES, Choice, Gates, Work, label
from fovea.integrations._runtime.guarded import Caller, attend
from fovea.tuning import Candidate


class Host(NamedTuple):
    """What would have run a call without fovea, where that is not PyTorch's own kernel."""

    name: str
    #: Makes this very call, and returns [B,S,H,D].
    run: Callable[[], Tensor]
    #: If not, it writes out every score, and any kernel of fovea's is faster.
    is_fused: bool = True
    #: The options of `attention` that it applies too, such as `softcap`. PyTorch's kernel has none.
    modifiers: Mapping[str, Any] = {}


@dataclass
class Local(Work):
    problem: Problem
    gates: Gates = NO_GATES
    host: Host | None = None
    #: What its router returned.
    pattern: BlockSparse | None = None
    layout: TokenLayout | None = None

    def __post_init__(self) -> None:
        problem = self.problem
        q, k, mask = problem.q, problem.k, problem.mask
        self.device, self.queries = q.device, q.shape[1]
        form = None if mask is None else (mask.shape, mask.stride(), mask.dtype)
        self.grid, self.sink = (self.layout.grid, self.layout.sink) if self.layout else (None, None)
        self.videos = self.layout.videos if self.layout else ()
        tokens = (problem.causal, self.grid, self.sink, self.videos)
        self.modifiers = self.host.modifiers if self.host else {}
        others = (
            *self.modifiers,
            self.host and self.host.name,
            self.pattern and self.pattern.block_size,
        )
        self.kind = (q.shape, k.shape, q.dtype, q.device, form, tokens, others)

    def shape(self) -> tuple[int, ...]:
        batch, queries, heads, size = self.problem.q.shape
        return batch, queries, self.problem.k.shape[1], heads, size

    def _options(self, choice: Choice) -> dict[str, Any]:
        sparse = self.pattern or choice.sparse
        options = {"quant": choice.candidate.quant, "sparse": sparse, "grid": self.grid}
        return {**options, **self.modifiers}

    def run(self, choice: Choice) -> Tensor:
        if self.host is not None and choice.host is not None:
            return self.host.run()
        arguments, (gate, fine_gate) = self.problem.arguments, self.gates
        if (backend := choice.candidate.backend) is None:
            return choice.candidate(**arguments)
        if choice.sparse is None:
            options = {"quant": choice.candidate.quant, "backend": backend, **self.modifiers}
        else:
            options = self._options(choice) | {"gate": gate, "fine_gate": fine_gate}
        out: Tensor = attention(**arguments, **options)
        if choice.sparse is not None and (rows := self._sink_rows()) is not None:
            part = guard.part(self.problem, rows).arguments
            out[:, rows] = attention(**part, quant=choice.candidate.quant, **self.modifiers)
        return out

    def _sink_rows(self) -> Tensor | None:
        """The sink's queries, after a prefix that makes none. A method then keeps only its keys."""
        prefix = self.problem.k.shape[1] - self.queries
        rows = [
            torch.arange(max(start - prefix, 0), stop - prefix, device=self.device)
            for start, stop in (self.layout.sink_ranges if self.layout and prefix > 0 else ())
            if stop > prefix
        ]
        return torch.cat(rows) if rows else None

    def density(self, choice: Choice) -> float:
        """The share of blocks that are computed exactly. It waits for the device."""
        if choice.sparse is None:
            return 1.0
        arguments = self.problem.arguments | self._options(choice)
        del arguments["v"]
        routes = route(**arguments)
        return int(routes.count_nonzero()) / routes.numel()

    def sample(self, turn: int) -> tuple[slice, Callable[..., Tensor]]:
        rows = guard.sample(self.queries, turn)
        part = guard.part(self.problem, rows).arguments
        return rows, partial(attention, **part, **self.modifiers)

    def choose(
        self, setting: Setting, *, may_be_dense: bool = False, must_be_exact: bool = False
    ) -> Choice:
        problem, host = self.problem, self.host
        if must_be_exact and host and "sage" in host.name:  # Its scores are 8-bit too.
            host = None
        if setting.sparse is None:
            return self._dense(setting, host)
        sparse, why = setting.sparse._fit(self.grid, self.sink, self.videos)
        options = self._options(Choice(Candidate("auto", setting.quant), why, sparse))
        # A router's pattern that does not fit is a mistake in it, which its author must see.
        is_required = setting.insists or self.pattern is not None
        if not is_required and (refusal := _refusal(problem, **options)):
            warnings.warn(f"{label(sparse)} is not used: {refusal}", stacklevel=2)
            dense = self._dense(setting, host)
            return replace(dense, why=f"dense: {refusal}; {dense.why}")
        backend = explain(**problem.arguments, **options).backend
        choice = Choice(Candidate(backend, setting.quant), why, sparse)
        if setting.kernel == "fovea":
            return choice
        choices = choice.precisions()
        if may_be_dense:  # On some GPUs PyTorch's dense kernel beats fovea's sparse one.
            dense = self._dense(setting, host)
            choices.append(replace(dense, why=f"dense: {label(sparse)} is no faster"))
        return self.fastest(choices)

    def _dense(self, setting: Setting, host: Host | None) -> Choice:
        if setting.kernel == "sdpa":
            return Choice(Candidate(), "kernel is sdpa")
        if setting.kernel == "fovea":
            backend = explain(**self.problem.arguments, quant=setting.quant).backend
            return Choice(Candidate(backend, setting.quant), "kernel is fovea")
        rivals = ["sdpa"] if host is None or host.is_fused else []
        tuned = _tuned(setting, self.problem, rivals, self.modifiers)
        if host is None:
            return tuned
        if not host.is_fused:
            return tuned if tuned.candidate.backend else replace(tuned, host=host.name)
        try:
            if _torch.can_wait():
                host.run()
        except (ValueError, NotImplementedError) as refusal:
            # diffusers' sage and flash backends raise on any mask, for one.
            failure = " ".join(str(refusal).split())
            return replace(tuned, why=f"{host.name} cannot run it: {failure}; {tuned.why}")
        if tuned.candidate.backend is not None:
            return self.fastest([replace(tuned, why=""), Choice(Candidate(), "", host=host.name)])
        why = "fovea is no faster than PyTorch" if tuned.why.startswith("fastest") else tuned.why
        return Choice(Candidate(), why, host=host.name)

    def fastest(self, choices: list[Choice]) -> Choice:
        try:
            return super().fastest(choices)
        except torch.OutOfMemoryError:
            return replace(choices[-1], why="not timed, for want of memory")


def _tuned(
    setting: Setting, problem: Problem, rivals: list[str], modifiers: Mapping[str, Any]
) -> Choice:
    """What cannot be timed stays with PyTorch."""
    if refusal := _refusal(problem, quant=setting.quant, **modifiers):
        if setting.quant is None:
            return Choice(Candidate(), refusal)
        exact = _tuned(replace(setting, quant=None), problem, rivals, modifiers)
        is_new = refusal not in exact.why
        return replace(exact, why=f"not 8-bit: {refusal}; {exact.why}") if is_new else exact
    q, k, v = problem.q, problem.k, problem.v
    shape = tuning.Shape.of(q, k, v, causal=problem.causal, mask=problem.mask)
    allow: list[Any] = [*rivals, "exact", *([setting.quant] if setting.quant else [])]
    if winner := tuning.lookup(shape, q.device, allow):
        return Choice(winner, "fastest, by the tuning cache")
    if not tuning.can_tune():
        return Choice(Candidate(), f"not timed, {IN_CAPTURE}")
    try:
        winner = tuning.tune(shape, q.device, allow, quick=True).winner
    except torch.OutOfMemoryError:
        return Choice(Candidate(), "not timed, for want of memory")
    if winner is None:
        return Choice(Candidate(), "no candidate passed the tuner's check")
    return Choice(winner, "fastest, timed here")


def _refusal(problem: Problem, **options: Any) -> str | None:
    """Why fovea cannot take the call. A fault in fovea's own Python is raised."""
    if why := problem.why_unplannable():
        return why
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


def attend_locally(caller: Caller, problem: Problem, gates: Gates, host: str | Host) -> Tensor:
    """Under a key mask, if that is what the model's mask spells out for most of the queries."""
    caller, pattern = caller.fit(problem.q, problem.k)
    if isinstance(host, str):
        host = Host(host, partial(run_backend, host, problem))
    work = Local(problem, gates, None if host.name == SDPA else host, pattern, caller.layout)
    setting, kind = caller.setting, (caller.key, work.kind)
    is_sparse = setting.sparse is not None
    is_settled = setting.kernel == "sdpa" or work.modifiers or kind in caller.log.whole_masks
    if is_settled or not masks.is_worth_reading(problem, is_sparse=is_sparse):
        return attend(caller, work)
    if (found := masks.read(problem, is_sparse=is_sparse)) is None:
        caller.log.whole_masks.add(kind)
        return attend(caller, work)
    keys, odd = found
    out = attend(caller.noting("as a key mask"), replace(work, problem=replace(problem, mask=keys)))
    if len(odd):
        exact = Candidate("auto" if setting.kernel == "fovea" else None)
        out[:, odd] = exact(**guard.part(problem, odd).arguments)
    return out
