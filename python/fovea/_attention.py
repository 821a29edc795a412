"""Attention as one call, and the explanation of how it would run."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea import _core, _launch, _ops
from fovea._checks import (
    check_copy,
    check_keys,
    check_options,
    check_tensor,
    check_type,
    to_modifiers,
    to_scale,
)
from fovea._options import Sage, core_options, operator_options, to_mode, to_pattern, to_recipe
from fovea._sparse import Sparse


def _sparse_tensors(
    sparse: object, gate: Tensor | None, fine_gate: Tensor | None
) -> tuple[Tensor | None, ...]:
    if gate is not None:
        check_tensor("gate", gate)
    if fine_gate is not None:
        check_tensor("fine_gate", fine_gate)
    return (gate, fine_gate, *to_pattern(sparse))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    quant: Sage | None = None,
    sparse: Sparse | None = None,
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
    """Computes softmax(scale * q kᵀ + mask) v, for inference.

    Args:
        q, k, v: [B,S,H,D] or [B,H,S,D], with any strides; bf16 or fp16, and fp32 on the CPU. K
            and V may have another length than Q, and fewer heads.
        quant: None for exact attention, or a `Sage` for 8-bit.
        sparse: None for dense attention, or a `Vsa`, `Sol`, `SkipSoftmax` or `BlockSparse`.
        layout: "NHD" or "HND".
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        causal: Query i sees keys j <= i + Sk - Sq, with `kv_lengths` in place of Sk if given.
        window: (left, right): how many keys a query sees before and after its own position,
            which is aligned as for `causal`. -1 is no limit.
        mask: Boolean (true keeps) or additive, broadcastable to [B,H,Sq,Sk].
        kv_lengths: int32 [B] on the tensors' device: how many leading keys count.
        softcap: A positive c: a scaled score s becomes c * tanh(s / c), before the mask is added.
        sinks: fp32 [H]: for each head one more score, whose value is zero. It counts in the LSE.
        grid: The (frames, rows, columns) of the tokens, for `Vsa` and for `Sol` on a curve.
        gate, fine_gate: `Vsa`'s gates, like `q`. The output is gate * coarse + fine_gate * fine;
            without `gate` there is no coarse term.
        return_lse: Also return fp32 [B,H,Sq], the natural log of each softmax denominator.
        out: Where to write the output: shaped like `q`, in its dtype or fp32.
        backend: "auto", "cpu", "sm90" or "sm80".

    Returns:
        The output, shaped like `q`, or (output, lse). A row with no keys gives zeros and -inf.
    """
    check_tensor("q", q)
    check_keys(k, v, mask, kv_lengths)
    check_options(layout, causal, backend)
    sides, cap = to_modifiers(window, softcap, sinks)
    check_type("return_lse", return_lse, bool)
    if out is not None:
        check_tensor("out", out)
    recipe, scale = to_recipe(quant), to_scale(scale)
    dense = sparse is None and grid is None and gate is None and fine_gate is None
    extras = () if dense else _sparse_tensors(sparse, gate, fine_gate)

    if _ops.can_bypass(q, k, v, mask, kv_lengths, sinks, out, *extras):
        if dense:
            options = core_options(recipe, layout, scale, causal, backend, sides, cap)
        else:
            mode = to_mode(sparse, grid)
            options = operator_options(recipe, layout, scale, causal, backend, mode, sides, cap)
        plan, inputs = _launch.plan(q, k, v, mask, kv_lengths, options, extras, sinks)
        result = _launch.empty_output(q, None) if out is None else out
        lse = _launch.empty_lse(q, layout) if return_lse else None
        _launch.attention(plan, inputs, q, result, lse)
        if out is not None:
            torch.autograd.graph.increment_version(out)
    else:
        dtype = None if out is None else out.dtype
        tensors = (q, k, v, mask, kv_lengths, sinks)
        settings = (sides, cap, recipe, scale, causal, backend, layout, dtype, return_lse)
        if dense:
            result, lse = _ops.attention(*tensors, *settings)
        else:
            mode = to_mode(sparse, grid)
            result, lse = _ops.sparse_attention(*tensors, *extras, *mode, *settings)
        if out is not None:
            check_copy(out, q)
            result = out.copy_(result)
    return (result, lse) if return_lse else result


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
    plan = plan_call(q, k, v, **options)
    return Plan(plan.backend, plan.kernel, plan.workspace_bytes, plan.reason)


def plan_call(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _core.Plan:
    """The core's plan for the arguments of `attention`."""
    bound = inspect.signature(attention).bind(q, k, v, **options)
    bound.apply_defaults()
    given = bound.arguments
    mask, kv_lengths = given["mask"], given["kv_lengths"]
    layout, causal, backend = given["layout"], given["causal"], given["backend"]
    check_tensor("q", q)
    check_keys(k, v, mask, kv_lengths)
    check_options(layout, causal, backend)
    modifiers = to_modifiers(given["window"], given["softcap"], given["sinks"])
    gate, fine_gate = given["gate"], given["fine_gate"]
    extras = _sparse_tensors(given["sparse"], gate, fine_gate)
    recipe, scale = to_recipe(given["quant"]), to_scale(given["scale"])
    mode = to_mode(given["sparse"], given["grid"])
    settings = operator_options(recipe, layout, scale, causal, backend, mode, *modifiers)
    plan, _ = _launch.plan(q, k, v, mask, kv_lengths, settings, extras, given["sinks"])
    # C++ refuses this when it sees the outputs, which a plan does not.
    if given["return_lse"] and (gate is not None or fine_gate is not None):
        raise ValueError(
            f"{'fine_gate' if gate is None else 'gate'} is given with return_lse, but a gated "
            "output is no softmax and has no LSE; leave out one of the two"
        )
    return plan
