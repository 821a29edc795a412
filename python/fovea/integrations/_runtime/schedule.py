"""A model's call sites, which are set before each forward from its step and its tokens."""

import threading
import warnings
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from fovea import _torch
from fovea.config import Config
from fovea.config._phases import Moment
from fovea.config._policy import Place, Policy, Traits
from fovea.config._sections import ROLES
from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout
from fovea.integrations._processor import Processor
from fovea.integrations._runtime.clock import Clock
from fovea.integrations._runtime.log import Log
from fovea.integrations._runtime.site import RoleShards, Site, forward
from fovea.parallel import Mesh

#: How many forwards may await their backward pass, and still be recalled by a checkpoint.
_REMEMBERED = 1024


class State(NamedTuple):
    """All that the sites' settings depend on."""

    phase: str | None
    knows_steps: bool
    layout: TokenLayout | None
    shards: RoleShards
    trains: bool


class Schedule:
    def __init__(
        self,
        adapter: Adapter,
        config: Config,
        clock: Clock,
        beside: Collection["Schedule"] = (),
        mesh: Mesh | None = None,
    ) -> None:
        """A companion, such as a ControlNet, is `beside` the models whose modules it may share."""
        self.adapter, self.clock = adapter, clock
        self.name, self.model = adapter.name, adapter.model
        checkpoint = getattr(self.model, "config", None)
        traits = Traits(
            name=self.name,
            adapted=bool(adapter.models),
            trained_method=lambda: (
                adapter.trained_method() if adapter.is_trained_sparse() else None
            ),
            checkpoint=checkpoint if isinstance(checkpoint, Mapping) else {},
            kind=type(self.model).__name__,
            is_companion=bool(beside),
            splits_queries=mesh is not None and mesh.sequence_size > mesh.ulysses,
        )
        self.policy = policy = Policy(config, traits)
        self.log = Log(
            self.name, is_scheduled=bool(policy.phases or (policy.methods and adapter.models))
        )
        taken = {module for each in beside for module in each.sites}
        self.sites: dict[Any, list[Site]] = self._find_sites(taken)
        self.every_site = [site for sites in self.sites.values() for site in sites]
        self.places = [site.place for site in self.every_site]
        clock.counts_steps |= bool(policy.routers or (policy.phases and policy.phases.dense_steps))
        #: Whether the layout must have its grid, even at the price of waiting for the device.
        self.needs_grid = any(method._needs_grid for method in policy.methods)
        #: Likewise its conditions.
        self.needs_conditions = bool(policy.routers) or any(
            method._takes_sink and not method._reads_tokens for method in policy.methods
        )
        self.state = State(policy.phase(Moment()), False, None, {}, False)
        #: The last forwards that needed gradients: the numbers of their autograd nodes, and more.
        self._recorded: deque[tuple[range, State]] = deque(maxlen=_REMEMBERED)
        #: The adapter's last layout, and the same with what was read from the device.
        self._completed: tuple[TokenLayout | None, TokenLayout | None] = (None, None)
        #: How often the sites have been set, and what that was when each thread's forward began.
        self._changes, self._seen = 0, threading.local()
        self.lock, self.log.phase = threading.Lock(), self.state.phase

    def _find_sites(self, taken: Collection[nn.Module]) -> dict[Any, list[Site]]:
        names = {module: name for name, module in _torch.named_modules(self.model)}
        sites, owner = {}, type(self.adapter).__name__
        for each in self.adapter.attention_modules():
            if (module := _torch.uncompiled(each.module)) not in names:
                raise ValueError(f"{owner} lists a {type(module).__name__} that {self.name} lacks")
            if not each.roles or not set(each.roles) <= set(ROLES):
                raise ValueError(
                    f"{owner} gives {names[module]} the roles {each.roles!r}; "
                    f"use a tuple of {', '.join(ROLES)}"
                )
            if module not in taken:
                places = (Place(role, each.layer, names[module]) for role in each.roles)
                sites[module] = [Site(place, self.log, self.recall) for place in places]
        return sites

    def begin(self, inputs: Inputs, shards: RoleShards, *, trains: bool) -> None:
        """Sets the sites for the forward that has these arguments."""
        log, policy = self.log, self.policy
        is_timed = policy.phases or (self.clock.counts_steps and self.adapter.models)
        moment = Moment()
        if is_timed and not trains:
            moment = self.clock.read(self.adapter, inputs, self._needs_timestep)
        # Training has no early steps.
        phase = "late" if trains and policy.phases else policy.phase(moment)
        state = State(phase, moment.steps is not None, self._read_layout(inputs), shards, trains)
        with self.lock:
            self._set(state)
            if policy.routers and moment != log.moment:
                log.moment, self._changes = moment, self._changes + 1
            log.is_moment_given = self.clock.is_given
            self._seen.changes = self._changes
        self._seen.state, self._seen.first_node = state, _torch.next_node_number()

    def _set(self, state: State) -> bool:
        """Returns whether that changed anything."""
        if state == self.state:
            return False
        self.state, self.log.phase = state, state.phase
        self.assign()
        return True

    def recall(self) -> bool:
        """In a backward pass, sets the sites as they were in the forward that it has reached.

        Returns whether they were set otherwise, as by a forward of another size in between.
        """
        if not self._recorded or forward.log is self.log:
            return False
        if (node := _torch.running_node_number()) is None:
            return False
        with self.lock:
            state = next((each for nodes, each in reversed(self._recorded) if node in nodes), None)
            return state is not None and self._set(state)

    def _needs_timestep(self, moment: Moment) -> bool:
        phases = self.policy.phases
        return bool(self.policy.routers or (phases and phases.needs_timestep(moment)))

    def end(self) -> None:
        """A lock over the whole forward would never be released after Ctrl-C, hence this check."""
        if self.log.is_scheduled and self._seen.changes != self._changes:
            raise RuntimeError(
                f"another thread called {self.log.name} with another timestep or size during this "
                "forward, which changed its attention; run one forward at a time, as under a lock"
            )
        if self._seen.state.trains:
            with self.lock:
                nodes = range(self._seen.first_node, _torch.next_node_number())
                self._recorded.append((nodes, self._seen.state))

    def assign(self) -> None:
        self._changes += 1
        policy, state = self.policy, self.state
        for module, sites in self.sites.items():
            processor = getattr(module, "processor", module)
            is_known = isinstance(processor, Processor) or not self.adapter.processors
            if (trained := policy.trained) and not is_known and sites[0].place.role == "self":
                where = f"where the processor is a {type(processor).__name__}"
                warnings.warn(f"{type(trained).__name__} is not used {where}", stacklevel=1)
            tokens = state.layout.tokens if state.layout and is_known else None
            for site in sites:
                setting, note = policy.setting(
                    site.place, state.phase, tokens, knows_steps=state.knows_steps
                )
                site.shares, site.trains = state.shards.get(site.place.role), state.trains
                site.assign(policy, setting, note, state.layout)

    def _read_layout(self, inputs: Inputs) -> TokenLayout | None:
        if not (self.policy.methods or self.needs_grid):
            return None
        layout = self.adapter.layout(inputs)
        if not isinstance(layout, TokenLayout | None):
            raise TypeError(
                f"{type(self.adapter).__name__}.layout returned a {type(layout).__name__}; "
                "it must return a fovea.integrations.TokenLayout or None"
            )
        if layout is None:
            return None
        if _torch.can_wait():
            self._completed = layout, (completed := self._complete(layout, inputs))
            return completed
        # In graph capture the device cannot be read, and holds what it did in the warm-up.
        return self._completed[1] if self._completed[0] == layout else layout

    def _complete(self, layout: TokenLayout, inputs: Inputs) -> TokenLayout:
        """With what only the device knows, if a method would use it."""
        if self.needs_grid and layout.grid is None:
            layout = replace(layout, grid=self.adapter.read_grid(inputs))
        if self.needs_conditions and layout.tokens >= self.policy.min_tokens:
            more = self.adapter.read_conditions(inputs)
            layout = replace(layout, conditions=(*layout.conditions, *more))
        return layout
