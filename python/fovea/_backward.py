"""The gradients of attention: its two passes as operators, and which calls have them."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fovea import _launch, _ops, _torch
from fovea._call import Call
from fovea._key_bias import Leveled, is_key_mask, key_mask_of
from fovea._sparse import BlockSparse

#: The tensors of a call that can get a gradient.
DIFFERENTIABLE = ("q", "k", "v", "gate", "fine_gate", "sinks")

#: The tokens in a tile of the GPU's backward pass, and the heads whose tiles take 50 MB or more.
_TILE, _MANY_HEADS = 128, 512

#: The output, the LSE, the routes as bits, and the output before the gates.
Saved = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def _has_gates(call: Call) -> bool:
    return "gate" in call.tensors or "fine_gate" in call.tensors


def _keeps_routes(call: Call) -> bool:
    return "sparse" in call.options and call.options["sparse"]._has_backward


def forward(call: Call, dtype: torch.dtype | None) -> Saved:
    """Attention on real tensors, with all that `backward` needs of it."""
    quant = call.options.get("quant")
    # dQ is a difference from the output, which amplifies the error of 8-bit values several times.
    if quant is not None and quant.pv == "auto" and why_no_backward(call) is None:
        call = call.replace(quant=dataclasses.replace(quant, pv="16bit"))
    return _launch.forward(call, dtype, _keeps_routes(call), _has_gates(call))


def backward(
    call: Call,
    out: Tensor,
    lse: Tensor,
    routes: Tensor | None,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    """Gradients of Q, K, V and the other `wanted` tensors. `out` is taken before any gates."""
    if torch.are_deterministic_algorithms_enabled():
        call = call.replace(deterministic=True)
    gradients = _launch.backward(call, out, lse, routes, d_out, d_lse, wanted)
    if "sinks" in wanted:
        gradients["sinks"] = _sink_gradient(call, out, lse, d_out, d_lse)
    return gradients


def _sink_gradient(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Tensor:
    """A sink is a score whose value is zero, so its gradient is its weight times -delta."""
    delta = (out.float() * d_out).sum(-1)
    if call.options.get("layout") != "HND":
        delta = delta.mT
    if d_lse is not None:
        delta = delta - d_lse
    weights = (call.tensors["sinks"][:, None] - lse).exp()
    by_head = torch.where(lse == -torch.inf, 0, -weights * delta).sum(-1)
    return by_head if by_head.dim() == 1 else by_head.sum(0)


def _forward(call: Call, dtype: torch.dtype | None, return_lse: bool) -> Saved:
    saved = forward(call, dtype)  # It refuses first whatever else is wrong with the gates.
    if return_lse:
        check_has_lse(call)
    return saved


def check_has_lse(call: Call) -> None:
    """C++ refuses this only when it sees an LSE that is not for a backward pass."""
    for name in call.given("gate", "fine_gate"):
        raise ValueError(
            f"{name} is given with return_lse, but a gated output is no softmax and has no "
            "LSE; leave out one of the two"
        )


def _empty_saved(call: Call, dtype: torch.dtype | None, return_lse: bool) -> Saved:
    q, routes = call.q, None
    lse = _launch.empty_call_lse(call)
    if _keeps_routes(call):
        method, grid = call.options["sparse"], call.options.get("grid")
        axis = 2 if call.options.get("layout") == "HND" else 1
        # A wrong rank is refused when the operator runs.
        queries, keys = (
            method._count_slots(x.shape[axis] if x.dim() == 4 else 0, grid)
            for x in (q, call.tensors.get("k", q))
        )
        rows, words = (queries + 63) // 64, (keys + 64 * 32 - 1) // (64 * 32)
        routes = q.new_empty((*lse.shape[:2], rows, words), dtype=torch.int32)
    ungated = _launch.empty_output(q, None) if _has_gates(call) else None
    return _launch.empty_output(q, dtype), lse, routes, ungated


def _save(ctx: Any, inputs: Sequence[Any], output: Saved) -> None:
    tensors, *ctx.description = inputs[:4]
    out, lse, routes, ungated = output
    ctx.save_for_backward(out if ungated is None else ungated, lse, routes, *tensors)
    ctx.mark_non_differentiable(*(x for x in (routes, ungated) if x is not None))
    ctx.set_materialize_grads(False)
    ctx.needs = [x.requires_grad for x in tensors]


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None
) -> tuple[object, ...]:
    out, lse, routes, *tensors = ctx.saved_tensors
    names = list(Call.unflatten(tensors, *ctx.description).tensors)
    wanted = [name for name, needs in zip(names, ctx.needs, strict=True) if needs]
    if d_out is None:
        d_out = out.new_zeros(()).expand(out.shape)
    arguments = (out, lse, routes, d_out, d_lse, " ".join(wanted))
    found = _backward_operator(tensors, *ctx.description, *arguments)
    gradients = dict(zip(DIFFERENTIABLE, found, strict=True))

    def gradient(name: str, x: Tensor) -> Tensor:
        given: Tensor | None = gradients.get(name)
        return _ops.refuse([found[0]], x.shape, _lacks(name)) if given is None else given

    by_tensor = [
        gradient(name, x) if name in wanted else None
        for name, x in zip(names, tensors, strict=True)
    ]
    return by_tensor, None, None, None, None, None


def _lacks(name: str) -> str:
    return f"{name} requires a gradient, for which fovea has no backward pass; detach it"


def _backward(call: Call, *arguments: Any) -> tuple[Tensor | None, ...]:
    out, lse, routes, d_out, d_lse, wanted = arguments
    gradients = backward(call, out, lse, routes, d_out, d_lse, wanted.split())
    return tuple(map(gradients.get, DIFFERENTIABLE))


def _empty_gradients(call: Call, *arguments: Any) -> tuple[Tensor | None, ...]:
    given = call.given("q", "k", "v", *arguments[-1].split())
    return tuple(
        _launch.empty_output(given[name], None) if name in given else None
        for name in DIFFERENTIABLE
    )


# A result that the call lacks is None, an undefined tensor.
_backward_operator = _ops.define(
    "attention_backward(Call call, Tensor out, Tensor lse, Tensor? routes, Tensor d_out, "
    "Tensor? d_lse, str wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
    gradient="fovea has no second derivative of attention; use PyTorch's math kernel for one",
)
_forward_operator = _ops.define(
    "attention_forward(Call call, ScalarType? dtype, bool return_lse) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _empty_saved,
    gradient=_ops.Gradient(_save, _differentiate),
)


def record(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """The operator `attention`, where autograd records it."""
    *flat, dtype, return_lse = arguments
    call, leveled = Call.unflatten(*flat), None
    mask = key_mask_of(call) if "sparse" not in call.options or _keeps_routes(call) else None
    if mask is not None and not mask.is_floating_point():
        # A copy, as in PyTorch, so that the caller may reuse a mask, or make it in inference mode.
        # It is not expanded, since hooks that offload what is saved would fill those axes.
        call = call.replace(mask=mask.clone()[:, None, None])
    elif mask is not None and not mask.requires_grad:
        leveled = Leveled(call, mask)
        call = leveled.call
    out, lse, _, _ = _forward_operator(*call.flatten(), dtype, return_lse)
    if not return_lse:
        return out, None
    return out, lse if leveled is None else leveled.restore(lse)


def why_no_backward(call: Call) -> str | None:
    """What a backward pass would refuse in a valid call, if anything. It can be compiled."""
    tensors, options, q = call.tensors, call.options, call.q
    for name, x in tensors.items():
        if x.requires_grad and name not in DIFFERENTIABLE:
            return _lacks(name)
    routed = _keeps_routes(call)
    if "block_table" in tensors:
        cause = "the keys lie in pages"
    elif "k_summary" in tensors:
        cause = "k_summary is given"
    elif "sparse" in options and not routed:
        cause = f"sparse is {type(options['sparse']).__name__}"
    elif "mask" in tensors and not is_key_mask(tensors["mask"]):
        cause = "mask varies by head or query"
    elif "softcap" in options:
        cause = "softcap is given"
    else:
        return why_no_kernel(q.device, q.dtype, q.shape[-1], options.get("backend", "auto"), routed)
    return f"{cause}, for which fovea has no backward pass"


def is_wasteful(device: torch.device, heads: int, queries: int, keys: int) -> bool:
    """Whether a backward pass over so many `heads` in all is better left to PyTorch.

    A GPU's workspace has whole tiles for each head's queries and keys. For short sequences, as in
    attention over the frames at each pixel, it is mostly padding.
    """
    return device.type == "cuda" and queries + keys < _TILE and heads >= _MANY_HEADS


def why_no_kernel(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    backend: str = "auto",
    routed: bool = False,
) -> str | None:
    """The part of `why_no_backward` that depends on the device and the build."""
    # `index` fixes a size that the compiler has made symbolic.
    return _uncached(device, dtype, operator.index(head_dim), backend, routed) or None


@_torch.constant_result
def _uncached(*traits: Hashable) -> str:
    return _refusal(*traits)  # The compiler would trace through a cache.


@functools.cache
def _refusal(
    device: torch.device, dtype: torch.dtype, head_dim: int, backend: str, routed: bool
) -> str:
    with _torch.untraced():
        x = torch.empty(1, 1, 1, head_dim, dtype=dtype, device=device)
        call = Call({"q": x, "k": x, "v": x}, {"backend": backend})
        if routed:
            blocks = x.new_empty(1, 1, dtype=torch.bool)
            sparse = BlockSparse._restore({"_block_size": 64, "_masked_summaries": False})
            call = call.replace(sparse=sparse, block_mask=blocks)
        try:
            _launch.plan_backward(call)
        except (NotImplementedError, TypeError, ValueError) as refusal:
            return str(refusal)
    return ""
