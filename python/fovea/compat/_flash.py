"""FlashAttention-2's functions (github.com/Dao-AILab/flash-attention, version 2.8)."""

from typing import Any

from torch import Tensor

from fovea._attention import run
from fovea._call import describe
from fovea._checks import check_tensor, to_ints, to_number
from fovea._packed import paged_attention
from fovea.compat import _alibi
from fovea.compat._shared import ANY_LENGTH, fold_learned_scale, to_host, to_int32


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    return_attn_probs: bool,
) -> dict[str, Any]:
    if to_number("dropout_p", _scalar(dropout_p)) != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but fovea has no dropout; pass 0")
    left, right = _sides(window_size)
    cap = to_number("softcap", _scalar(softcap))
    return {
        "scale": to_host(softmax_scale),
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": None if cap <= 0 else cap,
        "return_lse": bool(return_attn_probs),
    }


def _scalar(number: object) -> object:
    """Such as `self.training and p`, which may be False."""
    return int(number) if isinstance(number, bool) else to_host(number)


def _sides(window_size: Any) -> tuple[int, ...]:
    """The original only indexes it, so it may be a tensor or an array, or hold tensors."""
    if isinstance(window_size, (tuple, list)):
        window_size = [to_host(side) for side in window_size]
    elif hasattr(window_size, "tolist"):
        window_size = window_size.tolist()
    return to_ints("window_size", window_size, "left", "right")


def _unpack(name: str, packed: Tensor, parts: int, *leading: str) -> tuple[Tensor, ...]:
    check_tensor(name, packed)
    if packed.dim() != len(leading) + 3 or packed.shape[-3] != parts:
        expected = ", ".join((*leading, str(parts), "heads", "head size"))
        raise ValueError(f"{name} is {list(packed.shape)}; expected [{expected}]")
    return packed.unbind(-3)


def _attend(needed: dict[str, Any], deterministic: object, return_lse: bool, **options: Any) -> Any:
    """`attention` or `varlen_attention`, with a backward pass that is `deterministic` if asked."""
    call = describe(needed, deterministic=bool(deterministic), **options)
    return _with_probabilities(run(call, return_lse, None))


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
    q, softmax_scale = fold_learned_scale(q, softmax_scale)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs)
    if alibi_slopes is not None:
        return _with_probabilities(_alibi.dense(q, k, v, alibi_slopes, **options))
    return _attend({"q": q, "k": k, "v": v, "layout": "NHD"}, deterministic, **options)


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

    With `block_table`, `k` and `v` are [pages, page size, Hkv, D]. `max_seqlen_k` is not needed.
    """
    q, softmax_scale = fold_learned_scale(q, softmax_scale)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs)
    q_offsets = to_int32("cu_seqlens_q", cu_seqlens_q)
    k_offsets = to_int32("cu_seqlens_k", cu_seqlens_k)
    table = None if block_table is None else to_int32("block_table", block_table)
    if alibi_slopes is not None:
        requests = (q_offsets, k_offsets, table)
        return _with_probabilities(_alibi.packed(q, k, v, alibi_slopes, *requests, **options))
    longest = {"max_q_len": to_host(max_seqlen_q), "max_kv_len": ANY_LENGTH}
    if table is None:
        offsets = {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets}
        return _attend({"q": q, "k": k, "v": v, **offsets, **longest}, deterministic, **options)
    options.update(longest)
    lengths = k_offsets.diff()
    return _with_probabilities(paged_attention(q, k, v, table, lengths, q_offsets, **options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for one tensor of [B,S,3,H,D]."""
    q, k, v = _unpack("qkv", qkv, 3, "batch", "tokens")
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with K and V in one tensor of [B,Sk,2,Hkv,D]."""
    k, v = _unpack("kv", kv, 2, "batch", "tokens")
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for one tensor of [tokens,3,H,D]."""
    q, k, v = _unpack("qkv", qkv, 3, "tokens")
    longest = to_host(max_seqlen)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, longest, longest,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Any:
    """`flash_attn_varlen_func` with K and V in one tensor of [tokens,2,Hkv,D]."""
    k, v = _unpack("kv", kv, 2, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
