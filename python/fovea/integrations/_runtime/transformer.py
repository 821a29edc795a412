"""One accelerated model: its call sites, and the hook that sets them before each forward."""

import inspect
import math
import threading
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fovea import tuning
from fovea._sparse import Sol, Vsa
from fovea.config import Config
from fovea.config._policy import Limits, Place, Policy, Traits
from fovea.config._sections import PHASES
from fovea.integrations._adapter import Adapter, Inputs, Shards, diffusers_name
from fovea.integrations._models import wan_gates
from fovea.integrations._models.flux import Flux
from fovea.integrations._models.ltx2 import Ltx2
from fovea.integrations._models.wan import Wan
from fovea.integrations._processor import Processor
from fovea.integrations._runtime import forward, guard
from fovea.integrations._runtime.log import Log
from fovea.integrations._runtime.site import Layout, Site
from fovea.integrations._runtime.swap import Swap
from fovea.integrations._sharding.guidance import GuidanceSplit
from fovea.integrations._sharding.sequence import (
    EXCHANGED,
    SequenceSplit,
    check_same_input,
    collective_device,
)
from fovea.integrations._sharding.tensor import split_weights
from fovea.parallel import Mesh

_ADAPTERS = {name: kind for kind in (Wan, Flux, Ltx2) for name in kind.models}
_ATTRIBUTE = "_fovea_transformer"


class _Thread(threading.local):
    #: If set, it stands in for each forward's own timestep.
    timestep: float | None = None
    #: How often the sites had been set when this thread's forward began.
    assignments = 0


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
        *,
        beside: Collection["Transformer"] = (),
    ) -> None:
        """A companion, such as a ControlNet, is `beside` the models whose modules it may share."""
        self.name, self.model, self.mesh, self.log = name, model, mesh, Log(name)
        self.log.mesh, self.log.is_async = mesh, config.parallel.async_ulysses
        known = (_ADAPTERS.get(diffusers_name(kind) or "") for kind in type(model).__mro__)
        self.adapter = Adapter() if beside else next(filter(None, known), Adapter)()
        taken = {module for each in beside for module in each.sites}
        self.sites: dict[nn.Module, list[Site]] = self._find_sites(taken)
        with_processors = {m: s for m, s in self.sites.items() if s[0].place.layer is not None}
        self._swap = Swap(with_processors, self.adapter, mesh)
        self._check_not_split()
        methods = (config.sparse, *(each.sparse for each in config.overrides))
        wants_gates = any(method == "auto" or isinstance(method, Vsa) for method in methods)
        is_wan = isinstance(self.adapter, Wan)
        self._gate_index = wan_gates.find(model, name) if wants_gates and is_wan else {}
        checkpoint = getattr(model, "config", {})
        is_adapted, has_gates = bool(self.adapter.models), bool(self._gate_index)
        kind = type(model).__name__
        traits = Traits(name, is_adapted, has_gates, checkpoint, kind, is_companion=bool(beside))
        self.policy = Policy(config, traits)
        self._uses_vsa = any(isinstance(method, Vsa) for method in self.policy.methods)
        self._check_supported()
        #: Whether the layout must have a grid, even at the price of waiting for the device.
        self.needs_grid = any(
            isinstance(method, Sol) and method.token_order != "native"
            for method in self.policy.methods
        )
        self.layout: Layout | None = None
        self.thread = _Thread()
        self._assigning, self._assignments = threading.Lock(), 0
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self._sequence: SequenceSplit | None = None
        self._shards: Shards = {}
        self.undo = ExitStack()
        self._device: torch.device | None = None
        #: Called after each forward in the last phase.
        self.on_last_phase: Callable[[], None] | None = None

    @property
    def places(self) -> list[Place]:
        return [site.place for site in self._every_site]

    @property
    def _every_site(self) -> list[Site]:
        return [site for sites in self.sites.values() for site in sites]

    @property
    def is_installed(self) -> bool:
        return vars(self.model).get(_ATTRIBUTE) is self

    @property
    def _is_scheduled(self) -> bool:
        """Whether any site depends on what is read before a forward."""
        return bool(self.policy.methods or self._sequence) or self.policy.cutoff is not None

    def _find_sites(self, taken: Collection[nn.Module]) -> dict[nn.Module, list[Site]]:
        from fovea.integrations._runtime.redirect import attention_modules  # It imports diffusers.

        return {
            module: [Site(Place(role, layer, name), self.log) for role in roles]
            for module, name, layer in attention_modules(self.model)
            if module not in taken
            for roles in [(Adapter() if layer is None else self.adapter).roles(name, module)]
        }

    def _check_not_split(self) -> None:
        """Each rank would silently attend to its own tokens alone."""
        parallel = getattr(self.model, "_parallel_config", None)
        if getattr(parallel, "context_parallel_config", None) is not None:
            raise NotImplementedError(
                f"{self.name} has diffusers' context parallelism; use accelerate(mesh=...) instead"
            )

    def _check_supported(self) -> None:
        if self.policy.cutoff is not None and not self.adapter.models:
            raise NotImplementedError(
                "disabled_until_timestep needs Wan, FLUX.1, FLUX.2 or LTX-2; leave it out"
            )
        if self.mesh is not None:
            self._check_mesh(self.mesh)
        if self._uses_vsa and isinstance(self.adapter, Flux):
            raise ValueError("sparse is vsa, which has no place for FLUX's text tokens; use sol")
        if self._uses_vsa and not self._gate_index:
            warnings.warn(
                f"sparse is vsa, but no VSA gates were found for {self.name}. Weights that were "
                "not trained with VSA give poor results with it; sol needs no training",
                stacklevel=4,
            )

    def _check_mesh(self, mesh: Mesh) -> None:
        if not self.adapter.models:
            raise NotImplementedError(
                f"mesh needs Wan, FLUX.1, FLUX.2 or LTX-2, not a {type(self.model).__name__}"
            )
        if mesh.sequence_size == mesh.tp == 1:
            return
        for module, (site, *_) in self.sites.items():
            processor = getattr(module, "processor", module)
            if not (isinstance(processor, Processor) or self._swap.replacement(module)):
                raise NotImplementedError(
                    f"{site.place.module} has a {type(processor).__name__}, which cannot be "
                    "split; only the mesh's cfg axis works with it"
                )
            settings = (self.policy.setting(site.place, phase, 0)[0] for phase in PHASES)
            is_sharded = mesh.sequence_size > 1 and site.place.role in EXCHANGED
            if is_sharded and any(setting.kernel == "sdpa" for setting in settings):
                raise NotImplementedError(
                    f"kernel is sdpa for {site.place.module}, but a sharded sequence needs "
                    "fovea's kernels; use auto or fovea"
                )

    def install(self, undo: ExitStack) -> None:
        """Pushes the reverse of each step onto `undo`."""
        from fovea.integrations._runtime import redirect
        from fovea.integrations._runtime import scope as _backend

        gates = wan_gates.load(self.model, self._gate_index) if self._uses_vsa else {}
        for module in list(self.model.modules()):
            if (earlier := vars(module).get(_ATTRIBUTE)) is not None:
                earlier.remove()
        undo.callback(self.remove)
        marks = {
            (self.model, _ATTRIBUTE): self,
            (self.model, "__reduce_ex__"): _refuse_to_be_copied,
        }
        for (owner, name), value in {**gates, **marks}.items():
            setattr(owner, name, value)
            self.undo.callback(delattr, owner, name)
        self.undo.callback(self._swap.take_out)
        self._swap.put_in()
        for module, sites in self.sites.items():
            if sites[0].place.layer is None:
                redirect.redirect_module(module, sites, self.undo)
        self._wrap_backends = _backend.wrap_backends
        self._wrap_backends()
        self._move(next(self.model.parameters(), torch.empty(0)).device)
        if self.mesh is not None:
            self._spread(self.mesh)
        self._assign(None if self.policy.cutoff is None else "early", None)
        # The compiler takes a hook as a frame of its own, so these two run outside every graph.
        before, after = (torch.compiler.disable(hook) for hook in (self._before, self._after))
        self.undo.enter_context(self.model.register_forward_pre_hook(before, with_kwargs=True))
        self.undo.enter_context(self.model.register_forward_hook(after, always_call=True))

    def remove(self) -> None:
        self.undo.close()

    def _spread(self, mesh: Mesh) -> None:
        if mesh.tp > 1:
            split_weights(self.model, mesh, self.undo)
        if mesh.sequence_size > 1:
            self._sequence = SequenceSplit(self.model, self.adapter, mesh, self.undo)
        if mesh.cfg > 1:
            guidance = GuidanceSplit(mesh, doubles_batch=self.adapter.doubles_batch)
            guidance.install(self.model, self._parameters, self.undo)

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        self._check_not_split()
        self._keep_processors()
        self._wrap_backends()
        inputs = dict(zip(self._parameters, args, strict=False)) | kwargs
        tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor)]
        if tensors and tuning.can_tune():
            self._move(max(tensors, key=Tensor.numel).device)
        if torch.is_grad_enabled():
            trains = any(x.requires_grad for x in (*tensors, *model.parameters()))
            for site in self._every_site:
                site.trains = trains
        phase = None if self.policy.cutoff is None else self.policy.phase(self._timestep(inputs))
        layout = self._layout(inputs)
        if self.mesh is not None:
            self._check_ranks_agree(self.mesh, inputs["hidden_states"])
            self.log.batch = len(inputs["hidden_states"])
            self.log.device = collective_device(
                inputs["hidden_states"], self.mesh.group("sequence")
            )
        own = None if self._sequence is None else self._sequence.split(inputs)
        shards = {} if self._sequence is None else self._sequence.shards
        with self._assigning:
            if (phase, layout, shards) != (self.log.phase, self.layout, self._shards):
                self._shards = shards
                self._assign(phase, layout)
            self.thread.assignments = self._assignments
        forward.begin(self.log)
        return None if own is None else ((), own)

    def _move(self, device: torch.device) -> None:
        # Tensors on the meta device have no address.
        device = device if device.type == "cuda" else torch.device("cpu")
        if device != self._device:
            self._device = device
            for site in self._every_site:
                site.move(device)

    def _keep_processors(self) -> None:
        """Treats processors that were set since `install` as if they had been there before it."""
        with self._assigning:
            if self._swap.is_intact():
                return
            if self.mesh is not None and self.mesh.sequence_size * self.mesh.tp > 1:
                raise RuntimeError(
                    f"{self.name} was given other attention processors, which would see only this "
                    "rank's tokens or heads; call accelerate again"
                )
            self._swap.take_out()
            self._swap.put_in()
            self._assign(self.log.phase, self.layout)

    def _check_ranks_agree(self, mesh: Mesh, latents: Tensor) -> None:
        """Each of these can change after `install`, and would give a wrong result and no error."""
        if getattr(self.model, "is_cache_enabled", False):
            raise NotImplementedError(
                f"{self.name} has a diffusers cache, whose state the ranks of a mesh do not "
                "share; call disable_cache, or use one rank"
            )
        for axis in ("sequence", "tp"):
            check_same_input(latents, mesh, axis)

    def _after(self, model: nn.Module, args: object, out: object) -> None:
        forward.end()
        if out is None:
            return
        # A lock over the whole forward would never be released after Ctrl-C, which skips this hook.
        if self._is_scheduled and self.thread.assignments != self._assignments:
            raise RuntimeError(
                f"another thread called {self.name} with another phase or size during this "
                "forward, which changed its attention; run one forward at a time, as under a lock"
            )
        if self.mesh is not None and tuning.can_tune():
            self._share_remedies(self.mesh)
        if self.on_last_phase is not None and self.log.phase != "early":
            self.on_last_phase()

    def _share_remedies(self, mesh: Mesh) -> None:
        """A rank has checked only its own heads, branch of guidance or queries to the text."""
        guarded = [s for s in self._every_site if self.policy.limits(s.setting) != Limits()]
        sizes = {"tp": mesh.tp, "cfg": mesh.cfg}
        if any(site.shards is None for site in guarded):
            sizes["sequence"] = mesh.sequence_size
        groups = [mesh.group(axis) for axis, size in sizes.items() if size > 1]
        if guarded and groups:
            watches = [self.log.watches[site, self.log.phase] for site in guarded]
            guard.agree(watches, groups, self.log.device)

    def _timestep(self, inputs: Inputs) -> float:
        if self.thread.timestep is not None:
            return self.thread.timestep
        timestep = inputs.get("timestep")
        if not isinstance(timestep, Tensor) or timestep.dtype == torch.bool or not timestep.numel():
            raise ValueError(
                f"timestep is {timestep!r:.40}, but disabled_until_timestep needs a tensor"
            )
        if timestep.is_cuda and not tuning.can_tune():
            raise RuntimeError(
                "the timestep cannot be read in CUDA graph capture; "
                "capture each phase inside `with handle.at_timestep(t):`"
            )
        # Conditioning tokens are held at 0, and must not end the dense phase.
        if not math.isfinite(largest := timestep.max().item()):
            raise ValueError(f"timestep holds {largest}; it must be finite")
        return largest / self.adapter.noisiest

    def _layout(self, inputs: Inputs) -> Layout | None:
        may_wait = self.needs_grid and tuning.can_tune()
        layout = self.adapter.layout(self.model, inputs, may_wait=may_wait)
        if self.needs_grid and not may_wait and layout and layout.grid is None:
            # In graph capture the grid cannot be read, and is that of the warm-up before it.
            is_same = self.layout is not None and self.layout._replace(grid=None) == layout
            return self.layout if is_same else layout
        return layout

    def _assign(self, phase: str | None, layout: Layout | None) -> None:
        self._assignments += 1
        self.layout, self.log.phase = layout, phase
        for module, sites in self.sites.items():
            # Another processor may reorder or split the tokens.
            processor = getattr(module, "processor", module)
            is_ours = isinstance(processor, Processor)
            if self._uses_vsa and not is_ours and sites[0].place.role == "self":
                kind = type(processor).__name__
                warnings.warn(f"Vsa is not used where the processor is a {kind}", stacklevel=1)
            for site in sites:
                tokens = layout.tokens if layout and is_ours else None
                setting, note = self.policy.setting(site.place, phase, tokens)
                own = layout if site.place.role == "self" else None
                limits = self.policy.limits(setting)
                site.assign(setting, limits, note, own, is_scheduled=self._is_scheduled)
                site.shards = self._sequence.of_role(site.place.role) if self._sequence else None
