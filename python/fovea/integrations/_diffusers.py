"""What fovea must ask diffusers, and the offloading hooks that it uses, by a private name.

A guard reads its name with no default, so that a renamed one raises. diffusers is imported inside
the functions: ComfyUI and plain PyTorch models do without it.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from fovea._measure.problem import Problem

#: The name of the host of a call that PyTorch's own kernel would have run.
SDPA = "sdpa"
#: The arguments of PyTorch's attention in their order, which diffusers' backends name alike.
ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
#: The key of config.json that says how VSA's gates were trained. With its underscore, diffusers
#: keeps it and does not warn.
RECORD = "_fovea_sparse"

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


def refuse_to_be_made_anew(processor: object) -> None:
    """diffusers' IP-Adapter loaders call each processor's class, which would give it no site."""
    raise RuntimeError(
        f"fovea's {type(processor).__name__} cannot be made anew, as when an IP-Adapter is loaded "
        "or unloaded; call the handle's remove first, and accelerate again afterwards"
    )


def has_processor(module: nn.Module) -> bool:
    return callable(getattr(module, "processor", None))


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


def run_backend(name: str, problem: Problem) -> Tensor:
    """As the dispatcher would, but without fovea's wrapper."""
    from diffusers.models.attention_dispatch import AttentionBackendName

    registry, key = _registry(), AttentionBackendName(name)
    backend, taken = registry._backends[key], registry._supported_arg_names[key]
    backend = _STOCK.get(backend, backend)
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    if mask is not None and "attn_mask" not in taken:
        raise NotImplementedError("it takes no mask")
    if mask is not None and "varlen" in name and mask.shape[1:3] == (1, 1):
        mask = mask[:, 0, 0]
    values = (q, k, v, mask, 0.0, problem.causal, problem.scale, q.shape[2] != k.shape[2])
    out: Tensor = backend(**{n: x for n, x in zip(ARGUMENTS, values, strict=True) if n in taken})
    return out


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


def _is_a(model: object, name: str) -> bool:
    return _is_imported() and isinstance(model, getattr(sys.modules["diffusers"], name))


def has_context_parallelism(model: Any) -> bool:
    parallel = model._parallel_config if _is_a(model, "ModelMixin") else None
    return parallel is not None and parallel.context_parallel_config is not None


def has_cache(model: Any) -> bool:
    return _is_a(model, "CacheMixin") and model.is_cache_enabled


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
