"""FlashAttention-2's functions (github.com/Dao-AILab/flash-attention, version 2.8)."""

from typing import Any

from torch import Tensor

from fovea._attention import attention
from fovea._checks import check_type, to_ints, to_number
from fovea._packed import paged_attention, varlen_attention
from fovea.compat._shared import refuse, refuse_dropout, to_int32, to_limit


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> dict[str, Any]:
    refuse_dropout(dropout_p)
    refuse("has no ALiBi", alibi_slopes=alibi_slopes)
    check_type("return_attn_probs", return_attn_probs, bool)
    left, right = to_ints("window_size", window_size, "left", "right")
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": None if to_number("softcap", softcap) <= 0 else softcap,
        "return_lse": return_attn_probs,
    }


def _with_probabilities(result: Any) -> Any:
    """Without dropout, the original's third result is empty too."""
    return result if isinstance(result, Tensor) else (*result, result[0].new_empty(0))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Exact attention over [B,S,H,D]. `causal` and `window_size` align to the bottom right.

    Returns:
        The output, or with `return_attn_probs` (output, LSE [B,H,Sq], an empty tensor).
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    return _with_probabilities(attention(q, k, v, **options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over packed [tokens, H, D] sequences; the LSE is [H, tokens].

    With `block_table`, `k` and `v` are [pages, page size, Hkv, D].
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    options.update(max_q_len=to_limit(max_seqlen_q), max_kv_len=to_limit(max_seqlen_k))
    q_offsets = to_int32("cu_seqlens_q", cu_seqlens_q)
    k_offsets = to_int32("cu_seqlens_k", cu_seqlens_k)
    if block_table is None:
        return _with_probabilities(varlen_attention(q, k, v, q_offsets, k_offsets, **options))
    table, lengths = to_int32("block_table", block_table), k_offsets.diff()
    return _with_probabilities(paged_attention(q, k, v, table, lengths, q_offsets, **options))
