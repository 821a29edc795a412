"""SageAttention's functions (github.com/thu-ml/SageAttention, version 2.2)."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fovea._attention import attention
from fovea._checks import MASKS, check_layout, check_tensor
from fovea._packed import varlen_attention
from fovea._sage import Sage
from fovea.compat._kernels import has_kernel
from fovea.compat._shared import ANY_LENGTH, fold_learned_scale, to_host, to_int32, top_left_causal

# They choose among SageAttention's kernels, or ask for what is always on.
_HINTS = ("qk_quant_gran", "pv_accum_dtype", "quantization_backend", "smooth_v", "enable_gqa")


def _read_keywords(q: Tensor, sm_scale: Any, /, scale: Any = None, **others: Any) -> Any:
    """Q and the scale. The originals drop extra keywords, though code for SDPA relies on them."""
    if sm_scale is None:
        sm_scale = scale
    elif to_host(scale) != to_host(sm_scale):
        others["scale"] = scale
    for name, value in others.items():
        unused = value is None or (name == "dropout_p" and value == 0)
        # A warning would break the compiler's graph.
        if name not in _HINTS and not unused and not torch.compiler.is_compiling():
            warnings.warn(f"{name} has no effect here, as in SageAttention", stacklevel=1)
    q, sm_scale = fold_learned_scale(q, sm_scale)
    return q, to_host(sm_scale)


def _recipe(q: Tensor, pv: str, smooth_k: object) -> Sage | None:
    """None, which is exact, for heads that are too wide for the 8-bit kernels."""
    check_tensor("q", q)
    if q.dim() > 0 and not has_kernel(q.device, q.dtype, q.shape[-1], quantized=True):
        return None
    return Sage(pv=pv, smooth=bool(smooth_k))


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pv: str,
    layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    /,
    smooth_k: bool = True,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    check_tensor("k", k)
    check_tensor("v", v)
    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask, MASKS)
    check_layout("tensor_layout", layout)
    quant = _recipe(q, pv, smooth_k)
    q, scale = _read_keywords(q, sm_scale, **kwargs)
    run = top_left_causal if is_causal else attention
    options = {"quant": quant, "scale": scale, "return_lse": bool(return_lse)}
    return run(q, k, v, layout=layout, mask=attn_mask, **options)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """8-bit attention with the backend's fastest values. `is_causal` aligns to the top left."""
    return _dense(q, k, v, "auto", tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn` with 16-bit values."""
    settings = (tensor_layout, is_causal, sm_scale, return_lse, smooth_k, attn_mask)
    return _dense(q, k, v, "16bit", *settings, **kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn` with 16-bit values."""
    settings = (tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    return _dense(q, k, v, "16bit", *settings, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn` with FP8 values."""
    settings = (tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    return _dense(q, k, v, "fp8", *settings, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn` with FP8 values, on any backend that has them."""
    settings = (tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    return _dense(q, k, v, "fp8", *settings, **kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """8-bit attention over packed [tokens, H, D] sequences, with 16-bit values.

    `is_causal` aligns to the top left. A causal sequence with more queries than keys gives NaN.
    """
    q_offsets = to_int32("cu_seqlens_q", cu_seqlens_q)
    q, scale = _read_keywords(q, sm_scale, **kwargs)
    out: Tensor = varlen_attention(
        q,
        k,
        v,
        q_offsets,
        to_int32("cu_seqlens_k", cu_seqlens_k),
        max_q_len=to_host(max_seqlen_q),
        max_kv_len=ANY_LENGTH,
        quant=_recipe(q, "16bit", smooth_k),
        scale=scale,
        causal=bool(is_causal),
        # With as many keys as queries, the two alignments agree.
        kv_lengths=q_offsets.diff() if is_causal else None,
    )
    return out
