"""Finding and catching the attention calls of code that fovea has no replacement for.

That code runs as it is, inside a scope that names its sites. Each backend of diffusers' dispatcher
is wrapped, and outside a scope the wrapper does nothing. So a model keeps the backend that it had,
which gets every call that fovea leaves. Older code calls PyTorch directly, and a mode catches that.
"""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes
from torch.overrides import TorchFunctionMode

from fovea._torch import function_modes, is_ordinary, is_tracing_subgraph, stock_sdpa
from fovea.integrations import _diffusers, _transformers
from fovea.integrations._diffusers import ARGUMENTS, SDPA, Backend, has_processor
from fovea.integrations._runtime.choice import NO_GATES
from fovea.integrations._runtime.local import Host
from fovea.integrations._runtime.site import Site
from fovea.integrations._transformers import EAGER

_PYTORCH, _DISPATCHER = "scaled_dot_product_attention", "dispatch_attention_fn"
#: A length that depends on data cannot be compared in compiled code. It is new in PyTorch 2.8.
_may_hold: Callable[[bool], bool] = getattr(symbolic_shapes, "guard_or_true", lambda x: x)


@functools.cache
def _mentions(kind: type) -> frozenset[str]:
    """The names in its methods' code, apart from the checks in `__init__`."""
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


def is_layer(module: nn.Module) -> bool:
    """Whether it attends through a processor of diffusers or the interface of transformers."""
    return has_processor(module) or _transformers.uses_interface(type(module))


def attends(module: nn.Module) -> bool:
    """As a layer does, or by itself, as many autoencoders' blocks do."""
    kind: type = type(module)
    if is_layer(module) or not _mentions(kind).isdisjoint((_PYTORCH, _DISPATCHER)):
        return True
    if not re.search(r"(Attention|Attn)(Block|Pool|Pooling|[1-3][dD])?$", kind.__name__):
        return False
    return not any(attends(each) for each in module.modules() if each is not module)


def may_call_pytorch(kind: type, *, is_layer: bool) -> bool:
    """The mode that catches it slows every operation a little, so others do without."""
    dispatches = _diffusers.takes_backend(kind) or _DISPATCHER in _mentions(kind)
    dispatches = dispatches or _transformers.uses_interface(kind)
    # A layer is known to attend, if only through a function. Any other module is a guess.
    return _PYTORCH in _mentions(kind) or (is_layer and not dispatches)


class Scope:
    """One call of an attention module."""

    def __init__(self, sites: Sequence[Site], context: int | None) -> None:
        self.sites = sites
        #: How many tokens the module was given besides its own, if any.
        self.context = context
        self.has_attended = False

    def site(self, queries: int, keys: int) -> Site:
        """Joint attention has both kinds of token as keys, and a cache adds earlier ones."""
        first = self.sites[0]
        if len(self.sites) == 1 or first.place.role != "self":
            return first
        is_joint = self.context is None or _may_hold(keys > self.context)
        return first if is_joint and _may_hold(keys >= queries) else self.sites[1]

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, calls_pytorch: bool) -> Any:
        """Calls `function`, whose attention goes to the sites."""
        if torch.compiler.is_compiling() and self.sites[0].trains and is_tracing_subgraph():
            why = "its checkpoint is compiled; compile the blocks, and not the whole model"
            self.site(0, 0).leave((0, 0, 0, 0, 0), "the model's own", why)
            return function(*args, **kwargs)
        outer, _thread.scope = _thread.scope, self
        try:
            if calls_pytorch:
                with _Catcher():
                    out = function(*args, **kwargs)
            else:
                out = function(*args, **kwargs)
        finally:
            _thread.scope = outer
        if not self.has_attended:
            why = "it calls neither diffusers' dispatcher nor PyTorch's attention"
            self.site(0, 0).leave((0, 0, 0, 0, 0), "the model's own", why)
        return out

    def run_outside(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function`, whose attention is the module's and is left as it is."""
        self.has_attended, outer, _thread.scope = True, _thread.scope, None
        try:
            return function(*args, **kwargs)
        finally:
            _thread.scope = outer


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None


_thread = _Thread()


def current() -> Scope | None:
    return _thread.scope


def as_mask(mask: Any, batch: int, keys: int) -> Any:
    """diffusers reads [B,Sk] as a mask of keys, where PyTorch would read [Sq,Sk]."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape == (batch, keys):
        return mask[:, None, None]
    return mask


def _why_left(
    site: Site, host: str, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]
) -> str | None:
    """The tensors are [B,S,H,D]."""
    mask = given.get("attn_mask")
    is_plain_mask = mask is None or isinstance(mask, Tensor)
    tensors = (q, k, v, mask) if isinstance(mask, Tensor) else (q, k, v)
    if site.is_training(*tensors):
        if host == EAGER or not is_plain_mask:
            return "it needs gradients"
        if why := site.training.why_left(host):
            return why
    if not all(is_ordinary(x) for x in tensors):
        return "it has a tensor subclass, or runs under a transform such as jvp or vmap"
    if isinstance(given.get("scale"), Tensor):
        return "its scale is a tensor"
    if site.is_required and not is_plain_mask:
        raise NotImplementedError(
            "kernel is fovea, but this attention has a mask for flex attention, which fovea does "
            "not take; use auto, which leaves such calls as they are"
        )
    # Flex attention is fast only when the compiler sees it, so it cannot be timed.
    if not is_plain_mask or (host == "flex" and not site.is_required):
        return "it is flex attention"
    if given.get("dropout_p"):
        return "it has dropout"
    if given.get("return_lse") or given.get("window_size", (-1, -1)) not in (None, (-1, -1)):
        return "it has options of its backend's"
    if any(_diffusers.perturbs_attention(mode) for mode in function_modes()):
        return "a guider perturbs it"
    is_one_batch = q.shape[0] == k.shape[0] == v.shape[0]
    if not is_one_batch or k.shape[2:] != v.shape[2:] or q.shape[2] % k.shape[2]:
        return "fovea has no kernel for these shapes of Q, K and V"
    if given.get("is_causal") and q.shape[1] != k.shape[1]:
        return "its causal mask is aligned to the top left"
    return None


def attend(
    scope: Scope, host: str | Host, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]
) -> Tensor | None:
    """Takes and returns [B,S,H,D]. None leaves the call to its host."""
    name = host if isinstance(host, str) else host.name
    if q.is_nested or k.is_nested:
        scope.site(0, 0).leave((0, 0, 0, 0, 0), name, "its tensors are nested")
        return None
    site = scope.site(q.shape[1], k.shape[1])
    if (why := _why_left(site, name, q, k, v, given)) is not None:
        site.leave((q.shape[0], q.shape[1], k.shape[1], q.shape[2], q.shape[3]), name, why)
        return None
    kind = q.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and v.dtype != torch.float64:
        v = v.to(torch.get_autocast_dtype(kind))
    options = (given.get("scale"), bool(given.get("is_causal")), host)
    return site(q, k, v, given.get("attn_mask"), NO_GATES, *options)


def _catch(scope: Scope, given: dict[str, Any]) -> Tensor | None:
    """PyTorch's `scaled_dot_product_attention`."""
    q, k, v = given["query"], given["key"], given["value"]
    if q.is_nested or k.is_nested:
        return attend(scope, SDPA, q, k, v, given)
    if q.dim() == k.dim() == v.dim() == 4:
        out = attend(scope, SDPA, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), given)
        if out is None:
            return None
        # PyTorch lays its result out like Q, and a model may go on to `view` it.
        return out.transpose(1, 2).contiguous() if q.is_contiguous() else out.transpose(1, 2)
    shape = (q.shape[0], q.shape[-2], k.shape[-2], 1, q.shape[-1])
    scope.site(shape[1], shape[2]).leave(shape, SDPA, "its tensors do not have four axes")
    return None


class _Catcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under a mode, older versions of the compiler cannot trace these two methods.
        if func is Tensor.unflatten:
            return torch.unflatten(*args, **kwargs)
        if func is Tensor.split and len(args) > 1:
            return torch.split(*args, **kwargs)
        if func is not stock_sdpa() or (scope := _thread.scope) is None:
            return func(*args, **kwargs)
        scope.has_attended, _thread.scope = True, None
        given = {ARGUMENTS[index]: value for index, value in enumerate(args)}
        out = _catch(scope, {**given, **kwargs})
        out = func(*args, **kwargs) if out is None else out
        _thread.scope = scope
        return out


def wrap_backend(host: str, stock: Backend) -> Backend:
    def backend(*args: Any, **given: Any) -> Any:
        scope = _thread.scope
        if scope is None or args:
            return stock(*args, **given)
        scope.has_attended, _thread.scope = True, None
        q, k, v = given["query"], given["key"], given["value"]
        mask = as_mask(given.get("attn_mask"), q.shape[0], k.shape[1])
        out = attend(scope, host, q, k, v, {**given, "attn_mask": mask})
        out = stock(**given) if out is None else out
        _thread.scope = scope
        return out

    return functools.update_wrapper(backend, stock, assigned=("__doc__",))
