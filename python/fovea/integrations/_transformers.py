"""What fovea must ask transformers, including by a private name.

Its attention modules look up a function in its attention interface, by the name in the model's
config, which also decides the form of their masks. fovea wraps those functions and changes no
config, so the masks are the model's own. transformers is imported inside the functions.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fovea import _torch

#: Takes the module, Q, K and V as [B,H,S,D], and a mask. Returns [B,S,H,D], and perhaps weights.
Attention = Callable[..., tuple[Tensor, Tensor | None]]

EAGER = "eager"
_INTERFACE, _RECORDER = "ALL_ATTENTION_FUNCTIONS", "transformers.utils.output_capturing"
#: The wrappers that fovea has made.
_OURS: set[Attention] = set()


def _is_model(kind: type) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and issubclass(kind, library.PreTrainedModel)


def _callers(kind: type) -> Iterator[FunctionType]:
    """Its methods that look in the interface. A whole model does so only to check a name."""
    for base in () if _is_model(kind) else kind.__mro__:
        for member in filter(inspect.isfunction, vars(base).values()):
            if _INTERFACE in (method := inspect.unwrap(member)).__code__.co_names:
                yield method


def uses_interface(kind: type) -> bool:
    return any(_callers(kind))


def wrap_sdpa(wrap: Callable[[Attention], Attention]) -> None:
    """Unless it is wrapped already."""
    from transformers import AttentionInterface

    if (stock := AttentionInterface()["sdpa"]) not in _OURS:
        AttentionInterface.register("sdpa", wrapper := wrap(stock))
        _OURS.add(wrapper)


def wrap_eager(kinds: Iterable[type], wrap: Callable[[Attention], Attention]) -> None:
    """The interface has no entry for it: each model's file has a function of its own."""
    for method in (method for kind in kinds for method in _callers(kind)):
        for name in method.__code__.co_names:
            stock = method.__globals__.get(name)
            if "eager_attention" in name and inspect.isfunction(stock) and stock not in _OURS:
                method.__globals__[name] = wrapper = wrap(stock)
                _OURS.add(wrapper)


def can_do_without_weights(model: nn.Module) -> bool:
    """Whether all of its parts allow some function that, unlike the eager one, returns none."""
    parts: list[Any] = [each for each in model.modules() if _is_model(type(each))]
    return all(p._supports_sdpa or p._supports_flash_attn or p._supports_flex_attn for p in parts)


def may_read_weights(module: nn.Module) -> bool:
    """Whether anything may want the attention weights of this call, as `output_attentions` does."""
    recorder = sys.modules.get(_RECORDER)  # Early versions have none, and so no way to tell.
    if recorder is None or (recorded := recorder._active_collector.get()) is None:
        return True
    hooks = _torch.forward_hooks(module)
    is_hooked = any(getattr(hook, "__module__", None) != _RECORDER for hook in hooks)
    return is_hooked or any("attentions" in name for name in recorded)
