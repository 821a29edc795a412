"""One call at a site: choosing its kernel, running it under the guard, and recording it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fovea import _torch
from fovea.config._algorithms import Router
from fovea.config._policy import Limits, Place, Setting
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime import guard
from fovea.integrations._runtime.choice import Choice, label
from fovea.integrations._runtime.guard import Errors, Watch
from fovea.integrations._runtime.log import Entry, Log
from fovea.integrations._runtime.race import Timer, timed

_UNCHECKED = "not checked, since it first ran in graph capture"


@dataclass(frozen=True)
class Caller:
    """A site as it is set for one forward."""

    log: Log
    place: Place
    #: What the guard knows it by.
    identity: Hashable
    #: Equal for sites of one role that are set alike.
    key: str
    setting: Setting
    limits: Limits
    #: Whether the setting depends on what the model's hook reads.
    is_scheduled: bool
    notes: tuple[str, ...] = ()
    layout: TokenLayout | None = None
    router: Router | None = None
    #: The time that its router has taken, which counts as the call's.
    routing: Timer = lambda: 0.0

    def noting(self, note: str) -> "Caller":
        return replace(self, notes=(*self.notes, note))

    def dense(self, why: str) -> "Caller":
        return replace(self, setting=replace(self.setting, sparse=None)).noting(f"dense: {why}")


class Work(ABC):
    """The tensors of a local or a sharded call, and the ways to run them."""

    #: Equal for calls that share a choice, if they share a setting.
    kind: Hashable
    device: torch.device
    queries: int

    @abstractmethod
    def entry(self, caller: Caller, setting: Setting, *, must_be_exact: bool) -> Entry:
        """A new one, with its choice. `must_be_exact` says that 8 bits have failed."""

    @abstractmethod
    def run(self, choice: Choice) -> Tensor: ...

    @abstractmethod
    def sample(self, turn: int) -> tuple[slice, Callable[..., Tensor]]:
        """Some of this rank's rows, and their dense attention, which takes a `quant`."""

    def density(self, choice: Choice) -> float | None:
        return None

    def add_ranks(self, x: Tensor) -> Tensor:
        return x

    def errors(self, choice: Choice, out: Tensor, turn: int) -> Errors:
        """Those of `out`, which `choice` gave. Under sparsity, 8 bits are also measured alone."""
        (rows, dense), quant = self.sample(turn), choice.candidate.quant
        outs = [dense(quant=quant), out[:, rows]] if quant and choice.sparse else [out[:, rows]]
        worst = guard.worst_heads(outs, dense(quant=None), self.queries, self.add_ranks)
        return Errors(worst[0] if quant else 0.0, worst[-1] if choice.sparse else 0.0)


def attend(caller: Caller, work: Work) -> Tensor:
    log, limits, kind = caller.log, caller.limits, work.kind
    watch, is_live = log.watches[caller.identity, log.phase], _torch.can_wait()
    while True:
        setting, notes = watch.remedy(caller.setting), caller.notes
        if not (is_live or watch.knows(kind)) and setting != guard.safe(setting, limits):
            setting, notes = guard.safe(setting, limits), (*notes, _UNCHECKED)
        key = (log.phase, caller.key, setting, kind)
        if (entry := log.entries.get(key)) is None:
            entry = work.entry(caller, setting, must_be_exact=bool(watch.excess.quant))
            log.entries[key] = entry
        choice, timer = entry.choice, None
        if is_live and entry.is_sampled:
            out, timer = timed(partial(work.run, choice), work.device)
        else:
            out = work.run(choice)
        if not is_live or _is_accepted(work, entry, out, watch):
            break
        del out
    entry.count(caller.place, *notes)
    if any(watch.excess):
        entry.excess = Errors(*map(max, entry.excess, watch.excess))
        entry.eased = label(caller.setting.sparse).upper() if caller.setting.sparse else ""
    if timer is not None:
        entry.timers.append(lambda: caller.routing() + timer())
        if (density := work.density(choice)) is not None:
            entry.densities.append(density)
    return out


def _is_accepted(work: Work, entry: Entry, out: Tensor, watch: Watch) -> bool:
    choice, limits = entry.choice, entry.limits
    is_measured = limits.sparse or limits.reports_sparse
    if not ((limits.quant and choice.candidate.quant) or (is_measured and choice.sparse)):
        # Graph capture may make this choice too, but another shape may get one that needs a check.
        watch.trust(work.kind)
        return True
    if not watch.is_due(work.kind):
        return True
    errors = work.errors(choice, out, watch.checks)
    if not watch.passes(errors, limits, work.kind):
        return False
    entry.error = max(entry.error or 0.0, *errors)
    return True
