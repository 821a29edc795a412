"""What fovea must ask diffusers, and the offloading hooks that it uses, by a private name.

A guard reads its name with no default, so that a renamed one raises. diffusers is imported inside
the functions: ComfyUI and plain PyTorch models do without it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

#: The name of the host of a call that PyTorch's own kernel would have run.
SDPA = "sdpa"

Backend = Callable[..., Any]

#: The backend inside each of fovea's wrappers.
_STOCK: dict[Backend, Backend] = {}


def _is_imported() -> bool:
    """If not, no model is diffusers' or calls it."""
    return "diffusers" in sys.modules


def _registry() -> Any:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry


class StandIn:
    """Takes the place of the processor `stock`, which still gets `set_attention_backend`."""

    stock: Any

    @property
    def _attention_backend(self) -> Any:
        return self.stock._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.stock._attention_backend = backend


def takes_backend(processor: object) -> bool:
    """Whether it, or its class, attends through the dispatcher. This is diffusers' own test."""
    return hasattr(processor, "_attention_backend")


def backend_of(processor: Any) -> str:
    """The name of what runs its attention."""
    if not takes_backend(processor):
        return SDPA
    backend = processor._attention_backend
    return _backend_name(_registry()._active_backend if backend is None else backend)


def _backend_name(backend: Any) -> str:
    name: str = getattr(backend, "value", backend)
    return SDPA if name == "native" else name


def wrap_backends(wrap: Callable[[str, Backend], Backend]) -> None:
    """Each of the dispatcher's backends, by name, unless it is wrapped already."""
    backends = _registry()._backends if _is_imported() else {}
    for name, stock in backends.items():
        if stock not in _STOCK:
            backends[name] = wrapper = wrap(_backend_name(name), stock)
            _STOCK[wrapper] = stock


def stock_backend(name: str) -> tuple[Backend, Sequence[str]]:
    """Without fovea's wrapper, and the names of the arguments that it takes."""
    from diffusers.models.attention_dispatch import AttentionBackendName

    registry, backend = _registry(), AttentionBackendName(name)
    function = registry._backends[backend]
    return _STOCK.get(function, function), registry._supported_arg_names[backend]


def perturbs_attention(mode: object) -> bool:
    """Perturbed-attention guidance works by catching PyTorch's call with a function mode."""
    if not _is_imported():
        return False
    from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode

    return isinstance(mode, AttentionScoreSkipFunctionMode)


def introduce_to_guiders(subclass: type, stock: type) -> None:
    """Guiders look up a processor by its exact class, and know only a few."""
    if _is_imported():
        from diffusers.hooks._helpers import AttentionProcessorRegistry

        with suppress(ValueError):
            AttentionProcessorRegistry.register(subclass, AttentionProcessorRegistry.get(stock))


def has_context_parallelism(model: Any) -> bool:
    if not _is_imported():
        return False
    from diffusers.models.modeling_utils import ModelMixin

    parallel = model._parallel_config if isinstance(model, ModelMixin) else None
    return parallel is not None and parallel.context_parallel_config is not None


def has_cache(model: Any) -> bool:
    if not _is_imported():
        return False
    from diffusers.models.cache_utils import CacheMixin

    return isinstance(model, CacheMixin) and model.is_cache_enabled


def is_its_config(settings: Mapping[str, object]) -> bool:
    """Whether diffusers wrote this config.json."""
    return "_diffusers_version" in settings


def source_of(model: Any) -> str:
    """The folder or hub name that it was loaded from, or "" if it was built in memory."""
    return str(model.config.get("_name_or_path") or "")


def weight_of(model: nn.Module, name: str) -> Tensor:
    """One of the model's own. Sequential offloading moves it into the map of one of its hooks."""
    weight: Tensor = getattr(model, name)
    hook = vars(model).get("_hf_hook")
    for each in getattr(hook, "hooks", [hook]):
        if weight.is_meta and getattr(each, "weights_map", None) is not None:
            weight = each.weights_map[name]
    return weight


def rebind_offloading(module: Any, stock: Any, undo: ExitStack) -> None:
    """An offloading hook calls the `forward` that it found, of the module's former class."""
    if getattr(found := vars(module).get("_old_forward"), "__func__", None) is stock.forward:
        module._old_forward = type(module).forward.__get__(module)
        undo.callback(setattr, module, "_old_forward", found)
