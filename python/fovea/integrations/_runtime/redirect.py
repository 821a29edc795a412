"""Subclasses of a model's own processors and modules, which run their code inside a scope."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from types import CodeType
from typing import Any

from diffusers.hooks._helpers import AttentionProcessorRegistry
from torch import Tensor, nn

from fovea.integrations._runtime import scope as _backend
from fovea.integrations._runtime.site import Site

_SDPA, _DISPATCH = "scaled_dot_product_attention", "dispatch_attention_fn"
_CONTEXT = "encoder_hidden_states"


def refuse_to_be_made_anew(processor: object) -> None:
    """diffusers' IP-Adapter loaders call each processor's class, which would give it no site."""
    raise RuntimeError(
        f"fovea's {type(processor).__name__} cannot be made anew, as when an IP-Adapter is loaded "
        "or unloaded; call the handle's remove first, and accelerate again afterwards"
    )


@functools.cache
def _names(kind: type) -> frozenset[str]:
    """Those that its methods' code mentions, apart from the checks in `__init__`."""
    codes = [
        inspect.unwrap(member).__code__
        for base in kind.__mro__
        if base is not nn.Module
        for name, member in vars(base).items()
        if inspect.isfunction(member) and name != "__init__"
    ]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(name for code in codes for name in code.co_names)


def attention_modules(model: nn.Module) -> Iterator[tuple[nn.Module, str, int | None]]:
    """Each with its name and its layer, which is None if it has no processor.

    Layers are the blocks in their order, so FLUX's single blocks follow its double ones.
    """
    blocks: dict[str, int] = {}
    for path, module in model.named_modules():
        name = path.replace("._orig_mod", "")
        if hasattr(module, "_orig_mod"):
            continue  # torch.compile's wrapper has its module's attributes.
        if _has_processor(module):
            block = re.sub(r"(\.[0-9]+)(\.[^.0-9][^.]*)+$", r"\1", name)
            yield module, name, blocks.setdefault(block, len(blocks))
        elif _attends_by_itself(module):
            yield module, name, None


def _has_processor(module: nn.Module) -> bool:
    return callable(getattr(module, "processor", None))


def _attends_by_itself(module: nn.Module) -> bool:
    """Whether it computes attention with no processor, as many autoencoders' blocks do."""
    kind: type = type(module)
    if not _names(kind).isdisjoint((_SDPA, _DISPATCH)):
        return True
    if not re.search(r"(Attention|Attn)(Block|Pool|Pooling|[1-3][dD])?$", kind.__name__):
        return False
    inner = (each for each in module.modules() if each is not module)
    return not any(_has_processor(each) or _attends_by_itself(each) for each in inner)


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
        return _backend.run(sites, context, calls_pytorch, call, (self, *args), kwargs)

    return scoped


@functools.cache
def _processor_class(stock: type) -> type:
    # The mode slows every operation a little, so code that has the dispatcher does without it.
    names = _names(stock)
    dispatches = hasattr(stock, "_attention_backend") or _DISPATCH in names
    call = _scoped(stock, "__call__", calls_pytorch=_SDPA in names or not dispatches)
    members = {"__call__": call, "__init__": refuse_to_be_made_anew, "is_redirected": True}
    kind = type(stock.__name__, (stock,), members)
    # Guiders look up a processor by its exact class, and know only a few.
    with suppress(ValueError):
        AttentionProcessorRegistry.register(kind, AttentionProcessorRegistry.get(stock))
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
def _module_class(stock: type) -> type:
    forward = _scoped(stock, "forward", calls_pytorch=_SDPA in _names(stock))
    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


def redirect_module(module: Any, sites: Sequence[Site], undo: ExitStack) -> None:
    """For one that has no processor."""
    stock: Any = type(module)
    module.__class__, module.fovea_sites = _module_class(stock), tuple(sites)
    undo.callback(setattr, module, "__class__", stock)
    undo.callback(delattr, module, "fovea_sites")
    # An offloading hook that came first calls the method that it found.
    if getattr(found := vars(module).get("_old_forward"), "__func__", None) is stock.forward:
        module._old_forward = type(module).forward.__get__(module)
        undo.callback(setattr, module, "_old_forward", found)
