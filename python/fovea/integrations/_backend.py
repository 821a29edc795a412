"""Attention for the processors that fovea has no replacement for.

They keep their own code. Those that use diffusers' dispatcher are given a registered backend. The
older ones call PyTorch directly, and that call is caught.
"""

import copy
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from diffusers.hooks._helpers import AttentionProcessorRegistry
from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from fovea.integrations._processor import as_mask, refuse_to_be_made_anew
from fovea.integrations._site import Site

# A backend is told nothing of its caller, so the processor leaves its site here.
_caller = threading.local()

# The names are a closed enum, with no way to add one.
_NAME: Any = str.__new__(AttentionBackendName, "fovea")
_NAME._name_, _NAME._value_ = "FOVEA", "fovea"
AttentionBackendName._value2member_map_["fovea"] = _NAME


def _is_perturbed() -> bool:
    """Perturbed-attention guidance works by catching PyTorch's call."""
    modes = _get_current_function_mode_stack()
    return any(isinstance(mode, AttentionScoreSkipFunctionMode) for mode in modes)


def _attend(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's `scaled_dot_product_attention`."""
    if (
        dropout_p
        or _is_perturbed()
        or not query.dim() == key.dim() == 4
        or key.shape != value.shape
        or query.shape[0] != key.shape[0]
        # PyTorch aligns this to the top left, and fovea to the bottom right.
        or (is_causal and query.shape[2] != key.shape[2])
    ):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return site(q, k, v, attn_mask, scale=scale, causal=is_causal).transpose(1, 2)


# The dispatcher silently drops any argument that is not named here.
def _backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: object = None,
) -> Tensor:
    if return_lse or getattr(_parallel_config, "context_parallel_config", None) is not None:
        raise NotImplementedError("fovea's backend has no return_lse and no context parallelism")
    mask = as_mask(attn_mask, query.shape[0], key.shape[1])
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = _attend(_caller.site, q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
    return out.transpose(1, 2)


_AttentionBackendRegistry.register(_NAME)(_backend)


class _Catcher(TorchFunctionMode):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is scaled_dot_product_attention:
            return _attend(self.site, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@functools.cache
def _subclass(stock: Any) -> type:
    call = stock.__call__

    # Attention modules pass on only the keywords that the signature names.
    @functools.wraps(call)
    def dispatched(self: Any, *args: Any, **kwargs: Any) -> Any:
        _caller.site = self.fovea_site
        out = call(self, *args, **kwargs)
        _caller.site = None
        return out

    @functools.wraps(call)
    def caught(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _Catcher(self.fovea_site):
            return call(self, *args, **kwargs)

    method = dispatched if hasattr(stock, "_attention_backend") else caught
    kind = type(stock.__name__, (stock,), {"__call__": method, "__init__": refuse_to_be_made_anew})
    # Guiders look up a processor by its exact class, and know only a few.
    with suppress(ValueError):
        AttentionProcessorRegistry.register(kind, AttentionProcessorRegistry.get(stock))
    return kind


def redirect(stock: Any, site: Site) -> object:
    """A copy of `stock`, with the same weights if it has any, whose attention goes to `site`."""
    processor: Any = copy.copy(stock)
    processor.__class__ = _subclass(stock.__class__)
    processor.fovea_site = site
    if hasattr(type(stock), "_attention_backend"):
        processor._attention_backend = _NAME
    return processor
