"""Putting fovea's attention in a model, and giving it back its own.

A processor that the adapter has no replacement for, or a module that has no processor, becomes a
subclass of itself, which runs the same code inside a `Scope`.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fovea import _torch
from fovea.integrations import _diffusers
from fovea.integrations._adapter import Adapter
from fovea.integrations._processor import Processor
from fovea.integrations._runtime import interface
from fovea.integrations._runtime.scope import Scope, may_call_pytorch
from fovea.integrations._runtime.site import Site

_OWN = "hidden_states"
#: What cross-attention calls the tokens that it attends to.
_CONTEXTS = ("encoder_hidden_states", "key_value_states")
#: Before 2.8 the compiler tells processors apart by their identity, so it traces every block.
TRACES_EACH_BLOCK = torch.__version__ < "2.8"


class Swap:
    def __init__(self, adapter: Adapter, sites: dict[Any, list[Site]], undo: ExitStack) -> None:
        self._adapter = adapter
        self._sites = {each: own for each, own in sites.items() if _diffusers.has_processor(each)}
        #: Each module's own processor, fovea's, and the attributes that fovea's began with.
        self._swapped: dict[Any, tuple[Any, Any, dict[str, object]]] = {}
        undo.callback(self.take_out)
        self.put_in()
        interface.wrap(adapter.model, sites)
        for module in sites.keys() - self._sites.keys():
            _redirect_module(module, sites[module], undo)
        if TRACES_EACH_BLOCK:
            _torch.allow_compilations(8 * len(sites))

    def put_in(self) -> None:
        twins: dict[int, Any] = {}
        for module, sites in self._sites.items():
            stock = module.processor
            if isinstance(stock, Processor) or hasattr(stock, "is_redirected"):
                raise RuntimeError(
                    f"{sites[0].place.module} has the processor of another accelerated model; "
                    "call that handle's remove first"
                )
            if (kind := self._adapter._replacement(module)) is not None:
                ours = kind(*sites, stock=stock)
            else:
                ours, module.fovea_sites = twins.setdefault(id(stock), _twin(stock)), tuple(sites)
            self._swapped[module] = stock, ours, dict(vars(ours))
            _set(module, ours)

    def is_intact(self) -> bool:
        """Fusing projections, or a pipeline, may have displaced fovea."""
        return len(self._swapped) == len(self._sites) and all(
            module.processor is ours for module, (_, ours, _) in self._swapped.items()
        )

    def take_out(self) -> None:
        while self._swapped:
            module, (stock, ours, attributes) = self._swapped.popitem()
            vars(module).pop("fovea_sites", None)
            # What was set in the meantime stays set.
            for name, value in vars(ours).items():
                if name not in attributes or value is not attributes[name]:
                    vars(stock)[name] = value
            # Whoever kept it to put it back later, as fusing projections does, now has the stock.
            ours.__class__, ours.__dict__ = type(stock), vars(stock)
            if module.processor is ours:
                _set(module, stock)


def _set(module: Any, processor: Any) -> None:
    """Mochi's attention, for one, has a processor but no method to set it."""
    if hasattr(module, "set_processor"):
        module.set_processor(processor)
    else:
        module.processor = processor


def subclass(stock: type, **members: object) -> type:
    """One that keeps the name, by which models are saved and found."""
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, **members})


def _scoped(stock: type, method: str, *, is_layer: bool) -> Callable[..., Any]:
    call, calls_pytorch = getattr(stock, method), may_call_pytorch(stock, is_layer=is_layer)
    names = list(inspect.signature(call).parameters)[1:]
    keyword = next((name for name in _CONTEXTS if name in names), _CONTEXTS[0])
    own, cross = (names.index(name) if name in names else len(names) for name in (_OWN, keyword))

    # Attention modules pass on only the keywords that the signature names.
    @functools.wraps(call)
    def scoped(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A processor may serve many modules, and is given the one that calls it.
        module = self if method == "forward" else args[0] if args else kwargs.get(names[0])
        sites = getattr(module, "fovea_sites", None)
        if sites is None:  # An offloading hook has kept this method past the handle's remove.
            return call(self, *args, **kwargs)
        x = args[own] if own < len(args) else kwargs.get(_OWN)
        other: Any = args[cross] if cross < len(args) else kwargs.get(keyword)
        is_other = isinstance(other, Tensor) and other is not x and other.dim() > 2
        context = other.shape[-2] if is_other else None
        return Scope(sites, context).run(call, (self, *args), kwargs, calls_pytorch)

    return scoped


@functools.cache
def _processor_class(stock: type) -> type:
    call = _scoped(stock, "__call__", is_layer=True)
    refuse = _diffusers.refuse_to_be_made_anew
    kind = subclass(stock, __call__=call, __init__=refuse, is_redirected=True)
    _diffusers.introduce_to_guiders(kind, stock)
    return kind


def _twin(stock: Any) -> object:
    """Its attention goes to the `fovea_sites` of the module that calls it.

    It shares the attributes of `stock`, since whoever made that may still set them or read them.
    """
    processor: Any = copy.copy(stock)
    processor.__class__ = _processor_class(stock.__class__)
    processor.__dict__ = vars(stock)
    return processor


@functools.cache
def _module_class(stock: type, *, is_layer: bool) -> type:
    return subclass(stock, forward=_scoped(stock, "forward", is_layer=is_layer))


def _redirect_module(module: Any, sites: list[Site], undo: ExitStack) -> None:
    """For one that has no processor."""
    stock: Any = type(module)
    module.__class__ = _module_class(stock, is_layer=sites[0].place.layer is not None)
    module.fovea_sites = tuple(sites)
    undo.callback(setattr, module, "__class__", stock)
    undo.callback(delattr, module, "fovea_sites")
    _diffusers.rebind_offloading(module, stock, undo)
