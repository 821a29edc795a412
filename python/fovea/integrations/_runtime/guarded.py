"""One call at a site: choosing its kernel, running it under the guard, and recording it."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from fovea import _torch
from fovea._sparse import BlockSparse
from fovea.config._algorithms import Router
from fovea.config._policy import Limits, Place, Routed, Setting
from fovea.integrations._layout import RouterContext, TokenLayout
from fovea.integrations._runtime import guard
from fovea.integrations._runtime.choice import IN_CAPTURE, Timer, Work, label, timed
from fovea.integrations._runtime.guard import Errors, Watch
from fovea.integrations._runtime.log import Entry, Log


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
    notes: tuple[str, ...] = ()
    layout: TokenLayout | None = None
    router: Router | None = None
    #: A call with fewer queries is dense.
    min_tokens: int = 0
    #: The time that its router has taken, which counts as the call's.
    routing: Timer = lambda: 0.0

    def noting(self, note: str) -> "Caller":
        return replace(self, notes=(*self.notes, note))

    def dense(self, why: str) -> "Caller":
        return replace(self, setting=replace(self.setting, sparse=None)).noting(f"dense: {why}")

    def fit(self, q: Tensor, k: Tensor) -> tuple["Caller", BlockSparse | None]:
        """As it is for a local call, with its router's pattern if it has one."""
        layout, sparse = self.layout, self.setting.sparse
        if q.shape[1] < self.min_tokens:
            return self.dense(f"under {self.min_tokens:,} tokens"), None
        if layout is None or sparse is None:
            return self, None
        if layout._is_prefix(k.shape[1]):
            return self.dense("all of its keys stay exact"), None
        if (cut := layout._cut_to(k.shape[1])) is not layout:
            return replace(self, layout=cut).fit(q, k)
        if k.shape[1] == layout.tokens and (q.shape[1] == k.shape[1] or not sparse._reads_tokens):
            return self._route(sparse, layout, q, k) if isinstance(sparse, Routed) else (self, None)
        # The grid and the sink would fall on the wrong tokens.
        why = (
            f"the adapter's layout has {layout.tokens:,} tokens, but the call has "
            f"{q.shape[1]:,} queries and {k.shape[1]:,} keys"
        )
        if self.setting.insists:
            raise ValueError(f"{label(sparse)} cannot run in {self.place.module}: {why}")
        warnings.warn(f"{label(sparse)} is not used: {why}", stacklevel=1)
        return self.dense(why), None

    def _route(
        self, routed: Routed, layout: TokenLayout, q: Tensor, k: Tensor
    ) -> tuple["Caller", BlockSparse | None]:
        now, which = self.log.moment, f"{routed.key} is the function {routed.name}"
        assert now.step is not None and now.timestep is not None and self.router is not None
        if not (_torch.can_wait() or self.log.is_moment_given):
            raise RuntimeError(
                f"{which}, which a CUDA graph's replays would not call; compile without CUDA "
                "graphs, or capture inside `with handle.at_timestep(t):`"
            )
        context = RouterContext(self.log.name, self.place.layer, now.step, now.timestep, layout)
        ask = partial(self.router, q, k, context)
        pattern, routing = timed(ask, q.device) if _torch.can_wait() else (ask(), self.routing)
        if not isinstance(pattern, BlockSparse | None):
            raise TypeError(
                f"{which}, which returned a {type(pattern).__name__} for {self.place.module}; "
                "it must return a fovea.BlockSparse or None"
            )
        caller = replace(self, routing=routing)
        return (caller if pattern else caller.dense(f"{routed.name} returned None")), pattern


def attend(caller: Caller, work: Work) -> Tensor:
    log, limits, kind = caller.log, caller.limits, work.kind
    watch, is_live = log.watches[caller.identity, log.phase], _torch.can_wait()
    while True:
        setting, notes = watch.remedy(caller.setting), caller.notes
        if not (is_live or kind in watch.trusted) and setting != guard.safe(setting, limits):
            setting, notes = guard.safe(setting, limits), (*notes, f"not checked, {IN_CAPTURE}")
        key = (log.phase, caller.key, setting, kind)
        if (entry := log.entries.get(key)) is None:
            may_be_dense, must_be_exact = bool(limits.sparse), bool(watch.excess.quant)
            choice = work.choose(setting, may_be_dense=may_be_dense, must_be_exact=must_be_exact)
            entry = Entry(caller.place.role, log.phase, work.shape(), choice, limits)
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
        entry.eased = label(caller.setting.sparse) if caller.setting.sparse else ""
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
        watch.trusted.add(work.kind)
        return True
    if not watch.is_due(work.kind):
        return True
    errors = work.errors(choice, out, watch.checks)
    if not watch.passes(errors, limits, work.kind):
        return False
    entry.error = max(entry.error or 0.0, *errors)
    return True
