"""One accelerated model: its call sites, and the hooks round each forward."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fovea import _torch
from fovea.config import Config
from fovea.config._policy import Place, Policy, Traits
from fovea.config._sections import ROLES
from fovea.integrations import _diffusers, _registry
from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._runtime import forward, scope
from fovea.integrations._runtime.log import Log
from fovea.integrations._runtime.schedule import Clock, Schedule
from fovea.integrations._runtime.site import Site
from fovea.integrations._runtime.swap import Swap
from fovea.integrations._sharding.spread import Spread
from fovea.parallel import Mesh

_ATTRIBUTE = "fovea_transformer"


def _refuse_to_be_copied(protocol: int) -> NoReturn:
    """A copy would share the hooks, which set the original's sites and not its own."""
    raise TypeError(
        "an accelerated model cannot be copied or pickled; call the handle's remove first, "
        "and accelerate each copy"
    )


class Transformer:
    """Making one checks the config and changes nothing. `install` does the rest."""

    def __init__(
        self,
        name: str,
        model: nn.Module,
        config: Config,
        mesh: Mesh | None,
        clock: Clock,
        *,
        beside: Collection["Transformer"] = (),
    ) -> None:
        """A companion, such as a ControlNet, is `beside` the models whose modules it may share."""
        self.name, self.model, self.log = name, model, Log(name)
        adapter = Adapter(model, name) if beside else _registry.adapter_for(model, name)
        taken = {module for each in beside for module in each.sites}
        self.sites: dict[nn.Module, list[Site]] = self._find_sites(adapter, taken)
        self.every_site = [site for sites in self.sites.values() for site in sites]
        self._check_not_split()
        self.policy = Policy(config, _traits(adapter, is_companion=bool(beside)))
        if not adapter.models:
            self._check_needs_no_adapter(mesh)
        self._spread = (
            None if mesh is None else Spread(mesh, adapter, self.policy, self.sites, self.log)
        )
        self._gates = _load_gates(adapter) if self.policy.trained else {}
        if len(self.policy.methods) > 1:  # Blocks that are set differently have their own graphs.
            _torch.allow_compilations(8 * len(self.policy.methods))
        self._swap = Swap(self.sites, adapter, mesh)
        is_sharded = mesh is not None and mesh.sequence_size > 1
        self.schedule = Schedule(
            adapter, self.policy, self.sites, self.log, clock, is_sharded=is_sharded
        )
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self._device: torch.device | None = None
        self.undo = ExitStack()
        #: Called after each forward in the last phase.
        self.on_last_phase: Callable[[], None] | None = None

    @property
    def places(self) -> list[Place]:
        return [site.place for site in self.every_site]

    @property
    def is_installed(self) -> bool:
        return vars(self.model).get(_ATTRIBUTE) is self

    def _find_sites(
        self, adapter: Adapter, taken: Collection[nn.Module]
    ) -> dict[nn.Module, list[Site]]:
        names = {module: name for name, module in _torch.named_modules(self.model)}
        sites, owner = {}, type(adapter).__name__
        for each in adapter.attention_modules():
            if (module := _torch.uncompiled(each.module)) not in names:
                raise ValueError(f"{owner} lists a {type(module).__name__} that {self.name} lacks")
            if not each.roles or not set(each.roles) <= set(ROLES):
                raise ValueError(
                    f"{owner} gives {names[module]} the roles {each.roles!r}; "
                    f"use a tuple of {', '.join(ROLES)}"
                )
            if module not in taken:
                places = (Place(role, each.layer, names[module]) for role in each.roles)
                sites[module] = [Site(place, self.log) for place in places]
        return sites

    def _check_not_split(self) -> None:
        """Each rank would silently attend to its own tokens alone."""
        if _diffusers.has_context_parallelism(self.model):
            raise NotImplementedError(
                f"{self.name} has diffusers' context parallelism; use accelerate(mesh=...) instead"
            )

    def _check_needs_no_adapter(self, mesh: Mesh | None) -> None:
        for name, value in (("disabled_until_timestep", self.policy.cutoff), ("mesh", mesh)):
            if value is not None:
                raise NotImplementedError(
                    f"{name} needs {_registry.adapted_models()}, not a {type(self.model).__name__};"
                    " leave it out, or register a fovea.integrations.Adapter"
                )

    def install(self, undo: ExitStack) -> None:
        """Pushes the reverse of each step onto `undo`."""
        for module in list(self.model.modules()):
            if (earlier := vars(module).get(_ATTRIBUTE)) is not None:
                earlier.undo.close()
        undo.push(self.undo)
        marks = {
            (self.model, _ATTRIBUTE): self,
            (self.model, "__reduce_ex__"): _refuse_to_be_copied,
        }
        for (owner, name), value in {**self._gates, **marks}.items():
            setattr(owner, name, value)
            self.undo.callback(delattr, owner, name)
        self._gates = {}  # A handle that is kept must not keep them on the device.
        self._swap.install(self.undo)
        _diffusers.wrap_backends(scope.wrap_backend)
        self._move(next(self.model.parameters(), torch.empty(0)).device)
        if self._spread is not None:
            self._spread.install(self._parameters, self.undo)
        self.schedule.assign()
        # The compiler takes a hook as a frame of its own, so these two run outside every graph.
        before, after = (torch.compiler.disable(hook) for hook in (self._before, self._after))
        self.undo.enter_context(self.model.register_forward_pre_hook(before, with_kwargs=True))
        self.undo.enter_context(self.model.register_forward_hook(after, always_call=True))

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        self._check_not_split()
        self._keep_processors()
        _diffusers.wrap_backends(scope.wrap_backend)
        inputs = dict(zip(self._parameters, args, strict=False)) | kwargs
        tensors = [x for x in _torch.flatten(inputs)[0] if isinstance(x, Tensor)]
        if tensors and _torch.can_wait():
            self._move(max(tensors, key=Tensor.numel).device)
        if torch.is_grad_enabled():
            trains = any(x.requires_grad for x in (*tensors, *model.parameters()))
            for site in self.every_site:
                site.trains = trains
        own, shards = (inputs, {}) if self._spread is None else self._spread.begin(inputs)
        self.schedule.begin(inputs, shards)
        forward.begin(self.log)
        return None if own is inputs else ((), own)

    def _after(self, model: nn.Module, args: object, out: object) -> None:
        forward.end()
        if out is None:
            return
        self.schedule.end()
        if self._spread is not None:
            self._spread.end()
        if self.on_last_phase is not None and self.log.phase != "early":
            self.on_last_phase()

    def _move(self, device: torch.device) -> None:
        # Tensors on the meta device have no address.
        device = device if device.type == "cuda" else torch.device("cpu")
        if device != self._device:
            self._device = device
            for site in self.every_site:
                site.move(device)

    def _keep_processors(self) -> None:
        """Treats processors that were set since `install` as if they had been there before it."""
        with self.schedule.lock:
            if self._swap.is_intact():
                return
            if self._spread is not None and self._spread.splits_attention:
                raise RuntimeError(
                    f"{self.name} was given other attention processors, which would see only this "
                    "rank's tokens or heads; call accelerate again"
                )
            self._swap.take_out()
            self._swap.put_in()
            self.schedule.assign()


def _traits(adapter: Adapter, *, is_companion: bool) -> Traits:
    return Traits(
        name=adapter.name,
        adapted=bool(adapter.models),
        trained_method=lambda: adapter.trained_method() if adapter.is_trained_sparse() else None,
        checkpoint=getattr(adapter.model, "config", {}),
        kind=type(adapter.model).__name__,
        is_companion=is_companion,
    )


def _load_gates(adapter: Adapter) -> Mapping[tuple[nn.Module, str], nn.Module]:
    if not (gates := adapter.load_gates()):
        warnings.warn(
            f"sparse is vsa, but no VSA gates were found for {adapter.name}. Weights that were "
            "not trained with VSA give poor results with it; sol needs no training",
            stacklevel=4,
        )
    return gates
