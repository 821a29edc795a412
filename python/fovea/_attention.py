"""Attention as one call, and the explanation of how it would run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea import _backward, _core, _launch, _ops
from fovea._call import Call, describe
from fovea._checks import check_copy, check_tensor, check_type
from fovea._sage import Sage
from fovea._sparse import Method


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    quant: Sage | None = None,
    sparse: Method | None = None,
    layout: str = "NHD",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    grid: Sequence[int] | None = None,
    gate: Tensor | None = None,
    fine_gate: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """Computes softmax(scale * q kᵀ + mask) v.

    Q, K, V, the gates and the sinks get gradients. A call that has no backward kernel still runs,
    and its backward pass raises NotImplementedError.

    Args:
        q, k, v: [B,S,H,D] or [B,H,S,D], with any strides; bf16 or fp16, and fp32 on the CPU. K
            and V may have another length than Q, and fewer heads.
        quant: None for exact attention, or a `Sage` for 8-bit.
        sparse: None for dense attention, or a sparse method.
        layout: "NHD" or "HND".
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        causal: Query i sees keys j <= i + Sk - Sq, with `kv_lengths` in place of Sk if given.
        window: (left, right): how many keys a query sees before and after its own position,
            which is aligned as for `causal`. -1 is no limit.
        mask: Boolean (true keeps) or additive, broadcastable to [B,H,Sq,Sk].
        kv_lengths: int32 [B] on the tensors' device: how many leading keys count.
        softcap: A positive c: a scaled score s becomes c * tanh(s / c), before the mask is added.
        sinks: fp32 [H]: for each head one more score, whose value is zero. It counts in the LSE.
        grid: The (frames, rows, columns) of the tokens, for a method that follows it.
        gate, fine_gate: `Vsa`'s gates, like `q`. The output is gate * coarse + fine_gate * fine;
            without `gate` there is no coarse term.
        return_lse: Also return fp32 [B,H,Sq], the natural log of each softmax denominator.
        out: Where to write the output: shaped like `q`, in its dtype or fp32.
        backend: "auto", "cpu", "sm90", "sm80" or "sm86".

    Returns:
        The output, shaped like `q`, or (output, lse). A row with no keys gives zeros and -inf.
    """
    call = describe(
        {"q": q, "k": k, "v": v, "layout": layout, "causal": causal, "backend": backend},
        quant=quant, sparse=sparse, scale=scale, window=window, mask=mask, kv_lengths=kv_lengths,
        softcap=softcap, sinks=sinks, grid=grid, gate=gate, fine_gate=fine_gate,
    )  # fmt: skip
    if out is not None:
        check_tensor("out", out)
    return run(call, return_lse, out)


_DEFAULTS: dict[str, Any] = {**(attention.__kwdefaults__ or {})}


def describe_attention(q: Any, k: Any, v: Any, options: dict[str, Any], **more: Any) -> Any:
    """(call, return_lse, out) from the arguments of `attention`, and `more` for the call."""
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"{name} is no option; use any of {', '.join(_DEFAULTS)}")
    given = {**_DEFAULTS, **options}
    return_lse, out = given.pop("return_lse"), given.pop("out")
    needed = {name: given.pop(name) for name in ("layout", "causal", "backend")}
    return describe({"q": q, "k": k, "v": v, **needed}, **given, **more), return_lse, out


def run(call: Call, return_lse: bool, out: Tensor | None, dtype: torch.dtype | None = None) -> Any:
    """What `attention` returns for this call. `dtype` is the output's, unless there is an `out`."""
    check_type("return_lse", return_lse, bool)
    if _ops.can_bypass(out, *call.tensors.values()):
        result, lse = _launch.attention(call, dtype, return_lse, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
    else:
        result, lse = _operator(*call.flatten(), dtype if out is None else out.dtype, return_lse)
        if out is not None:
            check_copy(out, call.q)
            result = out.copy_(result)
    return (result, lse) if return_lse else result


def empty_results(
    call: Call, dtype: torch.dtype | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    return _launch.empty_output(call.q, dtype), _launch.empty_call_lse(call) if return_lse else None


# An LSE that nobody asked for is None, an undefined tensor. `torch.jit.trace` takes no `Tensor?`.
_operator = _ops.define(
    "attention(Call call, ScalarType? dtype, bool return_lse) -> (Tensor, Tensor)",
    _launch.attention,
    empty_results,
    gradient=_backward.record,
)


@dataclass(frozen=True)
class Plan:
    """The result of `explain`."""

    backend: str
    kernel: str
    #: What the call takes from PyTorch's allocator besides its results.
    workspace_bytes: int
    reason: str

    def __str__(self) -> str:
        return (
            f"backend:   {self.backend}\n"
            f"kernel:    {self.kernel}\n"
            f"workspace: {self.workspace_bytes:,} bytes\n"
            f"reason:    {self.reason}"
        )


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Plan:
    """Says how `attention` would run with these arguments, or raises what it would raise.

    It reads no tensor's data and runs no kernel. `out` and `return_lse` have no effect on the plan.
    """
    call, return_lse, _ = describe_attention(q, k, v, options)
    plan = plan_attention(call, return_lse)
    return Plan(plan.backend, plan.kernel, plan.workspace_bytes, plan.reason)


def plan_attention(call: Call, return_lse: bool) -> _core.Plan:
    plan = _launch.plan(call)
    if return_lse:
        _backward.check_has_lse(call)
    return plan
