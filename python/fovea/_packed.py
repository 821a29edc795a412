"""Attention for a batch of requests of different lengths, with keys packed end to end or paged."""

from typing import Any

import torch
from torch import Tensor

from fovea import _ops
from fovea._checks import (
    FLOATS,
    FLOATS_OR_FP8,
    check_copy,
    check_dtype,
    check_options,
    check_tensor,
    check_type,
    to_int,
    to_modifiers,
    to_number,
    to_scale,
)
from fovea._options import Sage, to_mode, to_recipe
from fovea._sparse import SkipSoftmax

_INDICES = (torch.int32,)


def _to_factor(name: str, scale: object) -> tuple[Tensor | None, float]:
    """A scale as a tensor on the device, or as a number on the host."""
    if isinstance(scale, Tensor):
        check_tensor(name, scale, (torch.float32,))
        return scale, 1.0
    return None, 1.0 if scale is None else to_number(name, scale, "a number, a tensor or None")


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor | None,
    cu_seqlens_q: Tensor,
    *,
    max_q_len: int,
    max_kv_len: int,
    quant: Sage | None,
    sparse: SkipSoftmax | None,
    scale: float | None,
    causal: bool,
    window: tuple[int, int] | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    out: Tensor | None,
    backend: str,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "NHD",
) -> Any:
    """Checks what the two calls share, and runs either."""
    check_tensor("cu_seqlens_q", cu_seqlens_q, _INDICES)
    check_options(layout, causal, backend)
    check_type("return_lse", return_lse, bool)
    k_factor, k_number = _to_factor("k_scale", k_scale)
    v_factor, v_number = _to_factor("v_scale", v_scale)
    requests = (cu_seqlens_q, cu_seqlens_k, block_table, k_factor, v_factor)
    tensors = (q, k, v, kv_lengths, sinks, *requests)
    arguments = (
        *tensors,
        to_int("max_q_len", max_q_len),
        to_int("max_kv_len", max_kv_len),
        k_number,
        v_number,
        *to_mode(sparse, None),
        *to_modifiers(window, softcap, sinks),
        to_recipe(quant),
        to_scale(scale),
        causal,
        backend,
        layout,
        (out_dtype or q.dtype) if out is None else out.dtype,
        return_lse,
    )
    if _ops.can_bypass(*tensors, out):
        result, lse = _ops.run_packed(*arguments, out=out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
    else:
        result, lse = _ops.packed_attention(*arguments)
        if out is not None:
            check_copy(out, q)
            result = out.copy_(result)
    return (result, lse) if return_lse else result


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_q_len: int,
    max_kv_len: int,
    quant: Sage | None = None,
    sparse: SkipSoftmax | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """Computes `attention` for each of B requests, whose tokens are packed end to end.

    Args:
        q: [T,H,D]. Rows outside every request give zeros, and an LSE of -inf.
        k, v: [Tk,Hkv,D].
        cu_seqlens_q, cu_seqlens_k: int32 [B+1] on the tensors' device. Request b has the tokens
            from entry b up to entry b + 1.
        max_q_len, max_kv_len: No request has more queries, or more keys. One that has gives NaN.
        sparse: None, or a `SkipSoftmax`.
        kv_lengths: int32 [B]: how many leading keys of each request count.
        return_lse: Also return fp32 [H,T].

    The other arguments are those of `attention`, and apply to each request by itself.
    """
    check_tensor("q", q)
    check_tensor("k", k)
    check_tensor("v", v)
    check_tensor("cu_seqlens_k", cu_seqlens_k, _INDICES)
    if kv_lengths is not None:
        check_tensor("kv_lengths", kv_lengths, _INDICES)
    if out is not None:
        check_tensor("out", out, FLOATS)
    return _run(
        q, k, v, kv_lengths, cu_seqlens_q,
        max_q_len=max_q_len, max_kv_len=max_kv_len, quant=quant, sparse=sparse, scale=scale,
        causal=causal, window=window, softcap=softcap, sinks=sinks, return_lse=return_lse, out=out,
        backend=backend, cu_seqlens_k=cu_seqlens_k,
    )  # fmt: skip


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    cu_seqlens_q: Tensor,
    *,
    max_q_len: int,
    max_kv_len: int,
    causal: bool = True,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Sage | None = None,
    sparse: SkipSoftmax | None = None,
    layout: str = "NHD",
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """Computes `attention` for each of B requests, whose keys and values lie in pages.

    Args:
        q: [T,H,D], packed as for `varlen_attention`; bf16, fp16 or E4M3, and fp32 on the CPU.
        k_cache, v_cache: [pages,N,Hkv,D], or [pages,Hkv,N,D] in layout "HND"; in the dtype of `q`
            or E4M3. N is a power of two from 16 to 1024.
        block_table: int32 [B,M], or [B,2,M] with K's pages and then V's. Key j of a request is
            slot j % N of the page in column j // N.
        kv_lengths: int32 [B]: each request's keys, those of its queries included. Table entries
            and slots past them never affect the result.
        causal: As in `attention`, but true by default.
        k_scale, v_scale: They multiply the scores and the output. Each is a number, or an fp32
            tensor of one element, which is read only on the device.
        out_dtype: bf16, fp16, fp32, or E4M3, which saturates. The default is that of `out`, or
            else of `q`.

    The other arguments are those of `varlen_attention`.
    """
    check_tensor("q", q, FLOATS_OR_FP8)
    check_tensor("k_cache", k_cache, FLOATS_OR_FP8)
    check_tensor("v_cache", v_cache, FLOATS_OR_FP8)
    check_tensor("block_table", block_table, _INDICES)
    check_tensor("kv_lengths", kv_lengths, _INDICES)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS_OR_FP8)
    if out is not None:
        check_tensor("out", out, FLOATS_OR_FP8)
        if out_dtype is not None and out.dtype != out_dtype:
            raise TypeError(
                f"out has dtype {out.dtype} but out_dtype is {out_dtype}; "
                "make them equal, or leave out_dtype as None"
            )
    return _run(
        q, k_cache, v_cache, kv_lengths, cu_seqlens_q,
        max_q_len=max_q_len, max_kv_len=max_kv_len, quant=quant, sparse=sparse, scale=scale,
        causal=causal, window=window, softcap=softcap, sinks=sinks, return_lse=return_lse, out=out,
        backend=backend, block_table=block_table, k_scale=k_scale, v_scale=v_scale,
        out_dtype=out_dtype, layout=layout,
    )  # fmt: skip
