"""Attention for a batch of requests of different lengths, with keys packed end to end or paged."""

from typing import Any

import torch
from torch import Tensor

from fovea._attention import run
from fovea._call import describe
from fovea._checks import FLOATS_OR_FP8, FP8, check_dtype, check_tensor, to_view
from fovea._sage import Sage
from fovea._sparse import SkipSoftmax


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
    call = describe(
        {
            "q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k,
            "max_q_len": max_q_len, "max_kv_len": max_kv_len, "causal": causal, "backend": backend,
        },
        quant=quant, sparse=sparse, scale=scale, window=window, softcap=softcap, sinks=sinks,
        kv_lengths=kv_lengths,
    )  # fmt: skip
    if out is not None:
        check_tensor("out", out)
    return run(call, return_lse, out)


def output_dtype(q: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """That of `paged_attention` for these arguments."""
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS_OR_FP8)
    if out is not None:
        check_tensor("out", out, FLOATS_OR_FP8)
        if out_dtype is not None and out.dtype != out_dtype:
            raise TypeError(
                f"out has dtype {out.dtype} but out_dtype is {out_dtype}; "
                "make them equal, or leave out_dtype as None"
            )
    return (out_dtype or q.dtype) if out is None else out.dtype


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
    total_kv_len: int | None = None,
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
            or E4M3. N is at least 1.
        block_table: int32 [B,M], or [B,2,M] with K's pages and then V's. Key j of a request is
            slot j % N of the page in column j // N.
        kv_lengths: int32 [B]: each request's keys, those of its queries included. Table entries
            and slots past them never affect the result.
        total_kv_len: No less than the sum of `kv_lengths`. A GPU call that copies its keys, as
            in 8 bits, then has room for so many, and not for `max_kv_len` in every request.
        causal: As in `attention`, but true by default.
        k_scale, v_scale: They multiply the scores and the output. Each is a number, or an fp32
            tensor of one element, which is read only on the device.
        out_dtype: bf16, fp16, fp32, or E4M3, which saturates. The default is that of `out`, or
            else of `q`.

    The other arguments are those of `varlen_attention`.
    """
    to_view("q", q, FLOATS_OR_FP8)  # `describe` would refuse E4M3.
    dtype = output_dtype(q, out, out_dtype)
    call = describe(
        {
            "k_cache": k_cache, "v_cache": v_cache, "block_table": block_table,
            "kv_lengths": kv_lengths, "cu_seqlens_q": cu_seqlens_q, "max_q_len": max_q_len,
            "max_kv_len": max_kv_len, "causal": causal, "layout": layout, "backend": backend,
        },
        k_scale=k_scale, v_scale=v_scale, quant=quant, sparse=sparse, scale=scale, window=window,
        softcap=softcap, sinks=sinks, fp8_output=dtype == FP8, total_kv_len=total_kv_len,
    )  # fmt: skip
    return run(call.replace(q=q), return_lse, out, dtype)
