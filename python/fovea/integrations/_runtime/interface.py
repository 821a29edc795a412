"""Taking the calls of transformers' attention interface. Outside a scope a wrapper does nothing.

The "sdpa" function runs as it is, and its call of PyTorch is caught. It has by then folded position
biases into the mask and trimmed a static cache, so fovea computes just what the model would have.
An "eager" function, which is all that models with sinks or a softcap have, is replaced whole.
"""

import functools
import inspect
import itertools
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fovea import _torch
from fovea.integrations import _transformers
from fovea.integrations._diffusers import SDPA
from fovea.integrations._runtime import scope
from fovea.integrations._runtime.local import Host
from fovea.integrations._runtime.scope import Scope
from fovea.integrations._runtime.site import Site
from fovea.integrations._transformers import EAGER, Attention

#: The most queries of a step of decoding, speculative or not.
_FEW_QUERIES = 32
_MASK, _SINKS = "attention_mask", "module.sinks"
_POSITIONAL = ("module", "query", "key", "value", _MASK)
#: What an eager function may read besides Q, K and V. Its mask holds any sliding window.
_KNOWN = {_MASK, _SINKS, "scaling", "dropout", "softcap", "position_bias"}


def wrap(model: nn.Module, attention_modules: Iterable[nn.Module]) -> None:
    """The functions that these modules call, once in each process."""
    if kinds := set(filter(_transformers.uses_interface, map(type, attention_modules))):
        _transformers.wrap_sdpa(_wrap_sdpa)
        if _transformers.can_do_without_weights(model):
            _transformers.wrap_eager(kinds, _wrap_eager)


def _leaves_decoding(inside: Scope, host: str, q: Tensor, k: Tensor) -> bool:
    """Each step has another length, and choosing a kernel for it would cost more than the call."""
    batch, heads, queries, size = q.shape
    site = inside.site(queries, k.shape[2])
    if site.is_required or queries > _FEW_QUERIES or queries >= k.shape[2]:
        return False
    site.leave((batch, queries, 0, heads, size), host, "it has few queries, as in decoding")
    return True


def _wrap_sdpa(stock: Attention) -> Attention:
    @functools.wraps(stock)
    def sdpa(module: Any, query: Tensor, key: Tensor, *args: Any, **given: Any) -> Any:
        inside, args = scope.current(), (module, query, key, *args)
        if inside is None:
            return stock(*args, **given)
        if query.dim() == 4 and _leaves_decoding(inside, SDPA, query, key):
            return inside.run_outside(stock, args, given)
        return inside.run(stock, args, given, calls_pytorch=True)

    return sdpa


def _read_by(stock: Any) -> frozenset[str] | None:
    """The keywords that an eager function reads, with `_SINKS` if it reads those of its module.

    None if it computes something that fovea cannot. Models copy the function and sometimes change
    it, so each is tried on a small input.
    """
    code = inspect.unwrap(stock).__code__
    texts = (each for each in code.co_consts if isinstance(each, str))  # As in kwargs.get("name").
    reads = frozenset((*code.co_varnames[5 : code.co_argcount + code.co_kwonlyargcount], *texts))
    with _torch.untraced(), torch.autocast("cpu", enabled=False):
        noise: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
        q, k, v, mask, bias = torch.randn(5, 1, 2, 4, 4, dtype=torch.float32, **noise)
        sinks, scale, cap = v[0, :, 0, 0], 0.7, 1.5
        module = SimpleNamespace(num_key_value_groups=1, head_dim=4, training=False, sinks=sinks)
        try:
            out, _ = stock(module, q, k, v, mask, scaling=scale, softcap=cap, position_bias=bias)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            return None
        scores = q @ k.mT * scale
        scores = (scores / cap).tanh() * cap if "softcap" in reads else scores
        scores = scores + bias if "position_bias" in reads else scores
        for has_mask, has_sinks in itertools.product((True, False), repeat=2):
            weights = (scores + mask * has_mask).exp()
            total = weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None] * has_sinks
            expected = (weights @ v / total).transpose(1, 2)
            if out.shape == expected.shape and torch.allclose(out, expected, atol=1e-4):
                return reads.union([_MASK] * has_mask, [_SINKS] * has_sinks)
    return None


def _why_left(
    site: Site, module: nn.Module, reads: frozenset[str] | None, given: Mapping[str, Any]
) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses eager attention itself"
    if reads is None or any(given.get(name) is not None for name in reads - _KNOWN):
        return "the model's eager attention has terms of its own"
    if given.get("output_attentions") or _transformers.may_read_weights(module):
        return "its attention weights may be read"
    if torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()):
        return "it needs gradients"
    return "kernel is sdpa" if site.caller.setting.kernel == "sdpa" else None


def _wrap_eager(stock: Attention) -> Attention:
    reads = _read_by(stock)

    @functools.wraps(stock)
    def eager(*args: Any, **keywords: Any) -> Any:
        if (inside := scope.current()) is None:
            return stock(*args, **keywords)
        given = dict(zip(_POSITIONAL, args, strict=False)) | keywords
        module, q, k, v = (given[name] for name in _POSITIONAL[:4])
        own = functools.partial(inside.run_outside, stock, args, keywords)
        if q.dim() != 4 or len(args) > len(_POSITIONAL) or _leaves_decoding(inside, EAGER, q, k):
            return own()
        site = inside.site(q.shape[2], k.shape[2])
        if why := _why_left(site, module, reads, given):
            site.leave((q.shape[0], q.shape[2], k.shape[2], q.shape[1], q.shape[3]), EAGER, why)
            return own()
        assert reads is not None
        read = {name: given.get(name) for name in reads}
        host = Host(EAGER, lambda: own()[0], is_fused=False, modifiers=_modifiers(module, read))
        options = {
            "attn_mask": _sum(read.get(_MASK), read.get("position_bias")),
            "scale": read.get("scaling"),
            "dropout_p": module.training and read.get("dropout"),
        }
        inside.has_attended = True
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scope.attend(inside, host, q, k, v, options)
        return own() if out is None else (out.contiguous(), None)

    return eager


def _modifiers(module: Any, read: Mapping[str, Any]) -> dict[str, Any]:
    sinks = module.sinks if _SINKS in read else None
    found = {"softcap": read.get("softcap"), "sinks": None if sinks is None else sinks.float()}
    return {name: value for name, value in found.items() if value is not None}


def _sum(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """An eager function adds its mask to the scores, even a boolean one."""
    if mask is not None and not mask.is_floating_point():
        mask = mask.float()
    return bias if mask is None else mask if bias is None else mask + bias
