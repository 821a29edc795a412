"""Setting a model's call sites before each forward, from its timestep and its tokens."""

import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from fovea import _torch
from fovea.config._policy import Policy
from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout
from fovea.integrations._processor import Processor
from fovea.integrations._runtime.log import Log, Moment
from fovea.integrations._runtime.site import RoleShards, Site


class _Given(threading.local):
    #: If set, it stands in for each forward's own timestep.
    timestep: float | None = None


class _Seen(threading.local):
    #: How often the schedule had changed when this thread's forward began.
    changes = 0


class Clock:
    """Where a generation is. A pipeline's transformers share one, since they share its steps."""

    def __init__(self) -> None:
        self.given = _Given()
        #: Whether a router needs the steps, which every transformer must then count.
        self.counts_steps = False
        self._last: Moment | None = None

    def read(self, adapter: Adapter, inputs: Inputs) -> Moment:
        """It waits for the device, unless the timestep was given."""
        given, last, step = self.given.timestep, self._last, 0
        if given is None and not _torch.can_wait():
            raise RuntimeError(
                "the timestep cannot be read in CUDA graph capture; "
                "capture each phase inside `with handle.at_timestep(t):`"
            )
        timestep = adapter.timestep(inputs) if given is None else given
        if last is not None and timestep <= last.timestep:
            step = last.step + (timestep < last.timestep)
        self._last = now = Moment(step, timestep, is_given=given is not None)
        return now


class Schedule:
    def __init__(
        self,
        adapter: Adapter,
        policy: Policy,
        sites: Mapping[nn.Module, list[Site]],
        log: Log,
        clock: Clock,
        *,
        is_sharded: bool,
    ) -> None:
        self._adapter, self._policy, self._sites = adapter, policy, sites
        self._log, self._clock = log, clock
        clock.counts_steps |= bool(policy.routers)
        #: Whether any site depends on what is read before a forward.
        self._varies = bool(policy.methods) or is_sharded or policy.cutoff is not None
        #: Whether the layout must have its grid, even at the price of waiting for the device.
        self.needs_grid = any(method._needs_grid for method in policy.methods)
        self.layout: TokenLayout | None = None
        self._shards: RoleShards = {}
        self.lock, self._changes, self._seen = threading.Lock(), 0, _Seen()
        log.phase = policy.phase(1)

    def begin(self, inputs: Inputs, shards: RoleShards) -> None:
        """Sets the sites for the forward that has these arguments."""
        log, policy = self._log, self._policy
        is_timed = policy.cutoff is not None or (self._clock.counts_steps and self._adapter.models)
        moment = self._clock.read(self._adapter, inputs) if is_timed else None
        phase, layout = moment and policy.phase(moment.timestep), self._read_layout(inputs)
        with self.lock:
            if (phase, layout, shards) != (log.phase, self.layout, self._shards):
                log.phase, self.layout, self._shards = phase, layout, shards
                self.assign()
            if policy.routers and moment != log.moment:
                log.moment, self._changes = moment, self._changes + 1
            self._seen.changes = self._changes

    def end(self) -> None:
        """A lock over the whole forward would never be released after Ctrl-C, hence this check."""
        if self._varies and self._seen.changes != self._changes:
            raise RuntimeError(
                f"another thread called {self._log.name} with another timestep or size during this "
                "forward, which changed its attention; run one forward at a time, as under a lock"
            )

    def assign(self) -> None:
        self._changes += 1
        policy = self._policy
        for module, sites in self._sites.items():
            processor = getattr(module, "processor", module)
            is_known = isinstance(processor, Processor) or not self._adapter.processors
            if (trained := policy.trained) and not is_known and sites[0].place.role == "self":
                where = f"where the processor is a {type(processor).__name__}"
                warnings.warn(f"{type(trained).__name__} is not used {where}", stacklevel=1)
            tokens = self.layout.tokens if self.layout and is_known else None
            for site in sites:
                setting, note = policy.setting(site.place, self._log.phase, tokens)
                shares = self._shards.get(site.place.role)
                site.assign(policy, setting, note, self.layout, shares, is_scheduled=self._varies)

    def _read_layout(self, inputs: Inputs) -> TokenLayout | None:
        if not (self._policy.methods or self.needs_grid):
            return None
        layout = self._adapter.layout(inputs)
        if not isinstance(layout, TokenLayout | None):
            raise TypeError(
                f"{type(self._adapter).__name__}.layout returned a {type(layout).__name__}; "
                "it must return a fovea.integrations.TokenLayout or None"
            )
        if layout is None or layout.grid is not None or not self.needs_grid:
            return layout
        if _torch.can_wait():
            return replace(layout, grid=self._adapter.read_grid(inputs))
        # In graph capture the grid cannot be read, and is that of the warm-up before it.
        is_same = self.layout is not None and replace(self.layout, grid=None) == layout
        return self.layout if is_same else layout
