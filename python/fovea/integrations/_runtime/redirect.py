"""Subclasses of a model's own processors and modules, which run their code inside a scope."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from fovea.integrations import _diffusers
from fovea.integrations._runtime import scope
from fovea.integrations._runtime.discovery import DISPATCHER, PYTORCH, mentions
from fovea.integrations._runtime.site import Site

_CONTEXT = "encoder_hidden_states"


def refuse_to_be_made_anew(processor: object) -> None:
    """diffusers' IP-Adapter loaders call each processor's class, which would give it no site."""
    raise RuntimeError(
        f"fovea's {type(processor).__name__} cannot be made anew, as when an IP-Adapter is loaded "
        "or unloaded; call the handle's remove first, and accelerate again afterwards"
    )


def _may_call_pytorch(stock: type) -> bool:
    """The mode that catches it slows every operation a little, so others do without."""
    dispatches = _diffusers.takes_backend(stock) or DISPATCHER in mentions(stock)
    return PYTORCH in mentions(stock) or not dispatches


def _scoped(stock: type, method: str, *, calls_pytorch: bool) -> Callable[..., Any]:
    call = getattr(stock, method)
    names = list(inspect.signature(call).parameters)[1:]
    own = "hidden_states" if "hidden_states" in names else None
    places = [names.index(name) if name in names else len(names) for name in (own, _CONTEXT)]
    own_place, context_place = places

    # Attention modules pass on only the keywords that the signature names.
    @functools.wraps(call)
    def scoped(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A processor may serve many modules, and is given the one that calls it.
        module = self if method == "forward" else args[0] if args else kwargs.get(names[0])
        sites = getattr(module, "fovea_sites", None)
        if sites is None:  # An offloading hook has kept this method past the handle's remove.
            return call(self, *args, **kwargs)
        x = args[own_place] if own_place < len(args) else kwargs.get("hidden_states")
        other: Any = args[context_place] if context_place < len(args) else kwargs.get(_CONTEXT)
        is_other = isinstance(other, Tensor) and other is not x and other.dim() > 2
        context = other.shape[-2] if is_other else None
        return scope.run(sites, context, calls_pytorch, call, (self, *args), kwargs)

    return scoped


@functools.cache
def _processor_class(stock: type) -> type:
    call = _scoped(stock, "__call__", calls_pytorch=_may_call_pytorch(stock))
    members = {"__call__": call, "__init__": refuse_to_be_made_anew, "is_redirected": True}
    kind = type(stock.__name__, (stock,), members)
    _diffusers.introduce_to_guiders(kind, stock)
    return kind


def redirect(stock: Any) -> object:
    """A twin of `stock`, whose attention goes to the `fovea_sites` of the module that calls it.

    They share their attributes, since whoever made `stock` may still set them or read them.
    """
    processor: Any = copy.copy(stock)
    processor.__class__ = _processor_class(stock.__class__)
    processor.__dict__ = vars(stock)
    return processor


@functools.cache
def _module_class(stock: type, *, is_layer: bool) -> type:
    """A layer is known to attend, if only through a function. Any other module is a guess."""
    calls_pytorch = _may_call_pytorch(stock) if is_layer else PYTORCH in mentions(stock)
    forward = _scoped(stock, "forward", calls_pytorch=calls_pytorch)
    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


def redirect_module(module: Any, sites: Sequence[Site], undo: ExitStack) -> None:
    """For one that has no processor."""
    stock: Any = type(module)
    module.__class__ = _module_class(stock, is_layer=sites[0].place.layer is not None)
    module.fovea_sites = tuple(sites)
    undo.callback(setattr, module, "__class__", stock)
    undo.callback(delattr, module, "fovea_sites")
    _diffusers.rebind_offloading(module, stock, undo)
