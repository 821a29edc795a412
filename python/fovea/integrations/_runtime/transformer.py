"""One accelerated model: what is put in it, and the hooks round each forward."""

import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fovea import _torch
from fovea.integrations import _diffusers, _registry
from fovea.integrations._adapter import Inputs
from fovea.integrations._runtime import scope
from fovea.integrations._runtime.schedule import Schedule
from fovea.integrations._runtime.site import forward
from fovea.integrations._runtime.swap import Swap
from fovea.integrations._sharding.spread import Spread
from fovea.parallel import Mesh

_ATTRIBUTE = "fovea_transformer"


def is_accelerated(model: nn.Module) -> bool:
    return _ATTRIBUTE in vars(model)


def _refuse_to_be_copied(protocol: int) -> NoReturn:
    """A copy would share the hooks, which set the original's sites and not its own."""
    raise TypeError(
        "an accelerated model cannot be copied or pickled; call the handle's remove first, "
        "and accelerate each copy"
    )


def _attach(values: Mapping[tuple[nn.Module, str], object], undo: ExitStack) -> None:
    for (owner, name), value in values.items():
        if getattr(owner, name, None) is not value:
            setattr(owner, name, value)
            undo.callback(delattr, owner, name)


def _parameters(kind: type[nn.Module]) -> list[str]:
    """Those of `forward`, or of the one that a subclass passes its `*args` on to."""
    for each in kind.__mro__:
        if "forward" in vars(each):
            found = list(inspect.signature(vars(each)["forward"]).parameters.values())[1:]
            if not found or found[0].kind is not inspect.Parameter.VAR_POSITIONAL:
                return [parameter.name for parameter in found]
    return []


class Transformer:
    """Making one checks the config and changes nothing. `install` does the rest."""

    def __init__(self, schedule: Schedule, mesh: Mesh | None) -> None:
        self.schedule, self.name, self.model = schedule, schedule.name, schedule.model
        adapter, policy = schedule.adapter, schedule.policy
        self._check_not_split()
        cutoff = policy.phases and policy.phases.cutoff
        for name, value in (("disabled_until_timestep", cutoff), ("mesh", mesh)):
            if value is not None and not adapter.models:
                raise NotImplementedError(
                    f"{name} needs {_registry.adapted_models()}, not a {type(self.model).__name__};"
                    " leave it out, or register a fovea.integrations.Adapter"
                )
        self._spread = None if mesh is None else Spread(mesh, schedule)
        self._gates = adapter.load_gates() if policy.gated else {}
        if policy.gated and not self._gates:
            name = policy.gated._name
            warnings.warn(
                f"sparse is {name}, but no {name.upper()} gates were found for {self.name}. "
                "Weights that were not trained with it give poor results; sol needs no training",
                stacklevel=3,
            )
        if len(policy.methods) > 1:  # Blocks that are set differently have their own graphs.
            _torch.allow_compilations(8 * len(policy.methods))
        self._parameters = _parameters(type(self.model))
        self._device: torch.device | None = None
        self.undo = ExitStack()
        #: The part of it that takes away the gates, until a backward pass makes them the model's.
        self._undo_gates = ExitStack()
        #: By their ids, those that share the model and were accelerated since its last `remove`.
        self.pipelines: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: Called after each forward in the last phase.
        self.on_last_phase: Callable[[], None] | None = None

    @property
    def is_installed(self) -> bool:
        return vars(self.model).get(_ATTRIBUTE) is self

    def _check_not_split(self) -> None:
        """Each rank would silently attend to its own tokens alone."""
        if _diffusers.has_context_parallelism(self.model):
            raise NotImplementedError(
                f"{self.name} has diffusers' context parallelism; use accelerate(mesh=...) instead"
            )

    def install(self, undo: ExitStack) -> None:
        """Pushes the reverse of each step onto `undo`."""
        for module in list(self.model.modules()):
            if (earlier := vars(module).get(_ATTRIBUTE)) is not None:
                self.pipelines.update(earlier.pipelines)
                earlier.undo.close()
        undo.push(self.undo)
        marks = {
            (self.model, _ATTRIBUTE): self,
            (self.model, "__reduce_ex__"): _refuse_to_be_copied,
        }
        _attach(self._gates, self.undo.enter_context(self._undo_gates))
        _attach(marks, self.undo)
        self._gates = {}  # A handle that is kept must not keep them on the device.
        self._swap = Swap(self.schedule.adapter, self.schedule.sites, self.undo)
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
        tensors = [x for x in _torch.flatten((args, kwargs))[0] if isinstance(x, Tensor)]
        if tensors and _torch.can_wait():
            self._move(max(tensors, key=Tensor.numel).device)
        everything = itertools.chain(tensors, model.parameters())
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in everything)
        own, shards = (inputs, {}) if self._spread is None else self._spread.begin(inputs)
        self.schedule.begin(inputs, shards, trains=trains)
        forward.begin(self.schedule.log)
        return None if own is inputs else ((), own)

    def _after(self, model: nn.Module, args: object, out: object) -> None:
        forward.end()
        if out is None:
            return
        self.schedule.end()
        if self.schedule.state.trains:
            for x in _torch.flatten(out)[0]:
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(self._before_backward)
        elif self._spread is not None:
            self._spread.end()
        if self.on_last_phase is not None and self.schedule.log.phase != "early":
            self.on_last_phase()

    def _before_backward(self, grad: Tensor) -> None:
        """A compiled block picks its graph by how the sites are set, before they could recall."""
        self.schedule.recall()
        if not self.is_installed:
            self._check_no_checkpoint_is_sparse()
            return
        method = self.schedule.policy.gated
        if method is not None and any(x.requires_grad for x in self.model.parameters()):
            self.schedule.adapter.note_training(method)
            self._undo_gates.pop_all()

    def _check_no_checkpoint_is_sparse(self) -> None:
        """A reentrant one would silently give the gradient of another attention."""
        is_sparse = any(site.training.sparse is not None for site in self.schedule.every_site)
        if is_sparse and getattr(self.model, "is_gradient_checkpointing", False):
            raise RuntimeError(
                f"the sparse attention of {self.name} was removed or replaced since this forward, "
                "so its checkpoints cannot repeat it; call backward before remove or accelerate"
            )

    def _move(self, device: torch.device) -> None:
        # Tensors on the meta device have no address.
        device = device if device.type == "cuda" else torch.device("cpu")
        if device != self._device:
            self._device = device
            for site in self.schedule.every_site:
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
