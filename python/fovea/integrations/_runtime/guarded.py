"""One call at a site: choosing its kernel, running it under the guard, and recording it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from fovea import tuning
from fovea._measure.problem import Problem
from fovea.config._policy import Limits, Place, Setting
from fovea.integrations._runtime import guard, masks
from fovea.integrations._runtime.choice import Choice, Gates, Host, choose
from fovea.integrations._runtime.guard import Errors, Watch
from fovea.integrations._runtime.log import Entry, Log
from fovea.integrations._runtime.race import timed
from fovea.tuning import Candidate

_UNCHECKED = "not checked, since it first ran in graph capture"


@dataclass(frozen=True)
class Spec:
    role: str
    setting: Setting
    limits: Limits
    #: Whether the setting depends on what the model's hook reads.
    is_scheduled: bool


@dataclass(frozen=True)
class Caller:
    """Who makes a call."""

    log: Log
    place: Place
    key: str
    spec: Spec
    notes: tuple[str, ...]
    #: What the guard knows it by.
    identity: Hashable


class Call(Protocol):
    """A local call or a sharded one."""

    @property
    def kind(self) -> Hashable:
        """Equal for calls that share a choice, if they share a setting."""

    @property
    def device(self) -> torch.device: ...

    def entry(self, caller: Caller, setting: Setting, *, must_be_exact: bool) -> Entry:
        """A new one, with its choice. `must_be_exact` says that 8 bits have failed."""

    def run(self, choice: Choice) -> Tensor: ...

    def density(self, choice: Choice) -> float | None: ...

    def errors(self, choice: Choice, out: Tensor, turn: int) -> Errors:
        """Those of `out`, which `choice` gave."""


def attend(caller: Caller, call: Call) -> Tensor:
    log, spec, kind = caller.log, caller.spec, call.kind
    watch, is_live = log.watches[caller.identity, log.phase], tuning.can_tune()
    while True:
        setting, notes = watch.remedy(spec.setting), caller.notes
        if not (is_live or watch.knows(kind)) and setting != guard.safe(setting, spec.limits):
            setting, notes = guard.safe(setting, spec.limits), (*notes, _UNCHECKED)
        key = (log.phase, caller.key, setting, kind)
        if (entry := log.entries.get(key)) is None:
            entry = call.entry(caller, setting, must_be_exact=bool(watch.excess.quant))
            log.entries[key] = entry
        choice, timer = entry.choice, None
        if is_live and entry.is_sampled:
            out, timer = timed(partial(call.run, choice), call.device)
        else:
            out = call.run(choice)
        if not is_live or _is_accepted(call, entry, out, watch):
            break
        del out
    entry.count(caller.place, *notes)
    if any(watch.excess):
        entry.excess = Errors(*map(max, entry.excess, watch.excess))
    if timer is not None:
        entry.timers.append(timer)
        if (density := call.density(choice)) is not None:
            entry.densities.append(density)
    return out


def _is_accepted(call: Call, entry: Entry, out: Tensor, watch: Watch) -> bool:
    choice, limits = entry.choice, entry.limits
    if not ((limits.quant and choice.candidate.quant) or (limits.sparse and choice.sparse)):
        # Graph capture may make this choice too, but another shape may get one that needs a check.
        watch.trust(call.kind)
        return True
    if not watch.is_due(call.kind):
        return True
    errors = call.errors(choice, out, watch.checks)
    if not watch.passes(errors, limits, call.kind):
        return False
    entry.error = max(entry.error or 0.0, *errors)
    return True


class Local:
    """A call whose queries and keys are all on this rank."""

    def __init__(self, problem: Problem, gates: Gates, host: Host | None) -> None:
        self.problem, self.gates, self.host = problem, gates, host
        q, k, mask = problem.q, problem.k, problem.mask
        self.device = q.device
        form = None if mask is None else (mask.shape, mask.stride(), mask.dtype)
        tokens = (problem.causal, problem.grid, problem.sink)
        self.kind = (q.shape, k.shape, q.dtype, q.device, form, tokens, host and host.name)

    def entry(self, caller: Caller, setting: Setting, *, must_be_exact: bool) -> Entry:
        q, k, limits, host = self.problem.q, self.problem.k, caller.spec.limits, self.host
        # SageAttention's scores are 8-bit too.
        host = None if must_be_exact and host and "sage" in host.name else host
        choice = choose(setting, self.problem, self.gates, host, may_be_dense=bool(limits.sparse))
        shape = (q.shape[0], q.shape[1], k.shape[1], q.shape[2], q.shape[3])
        return Entry(caller.spec.role, caller.log.phase, shape, choice, limits)

    def run(self, choice: Choice) -> Tensor:
        return choice(self.problem, self.gates, self.host)

    def density(self, choice: Choice) -> float:
        return choice.density(self.problem)

    def errors(self, choice: Choice, out: Tensor, turn: int) -> Errors:
        rows = guard.sample(out.shape[1], turn)
        part = guard.part(self.problem, rows).arguments
        outs = [out[:, rows]]
        if choice.sparse is not None and choice.candidate.quant is not None:
            outs.insert(0, Candidate("auto", choice.candidate.quant)(**part))
        return to_errors(choice, guard.worst_heads(outs, Candidate("auto")(**part), out.shape[1]))


def to_errors(choice: Choice, measured: list[float]) -> Errors:
    """`measured` has the error of dense 8 bits first, and that of the sparse call last."""
    quant = 0.0 if choice.candidate.quant is None else measured[0]
    return Errors(quant, 0.0 if choice.sparse is None else measured[-1])


def attend_locally(caller: Caller, problem: Problem, gates: Gates, host: Host | None) -> Tensor:
    call, setting = Local(problem, gates, host), caller.spec.setting
    if (
        setting.kernel == "sdpa"
        or setting.sparse is not None
        or not (masks.may_split(problem) and tuning.can_tune())
        or (caller.key, call.kind) in caller.log.whole_masks
    ):
        return attend(caller, call)
    if (split := masks.split(problem)) is None:
        caller.log.whole_masks.add((caller.key, call.kind))
        return attend(caller, call)
    caller = replace(caller, notes=(*caller.notes, "as a key mask"))
    out = attend(caller, Local(split.most, gates, host))
    if len(split.odd):
        odd = replace(problem, q=problem.q[:, split.odd])
        odd = replace(odd, mask=guard.mask_rows(problem.mask, split.odd))
        exact = Candidate("auto" if setting.kernel == "fovea" else None)
        out[:, split.odd] = exact(**odd.arguments)
    return out
