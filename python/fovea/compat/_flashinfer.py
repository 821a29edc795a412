"""FlashInfer's paged prefill function (github.com/flashinfer-ai/flashinfer, version 0.7)."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fovea._checks import (
    FLOATS_OR_FP8,
    check_layout,
    check_tensor,
    check_type,
    to_int,
    to_number,
    wrong_type,
)
from fovea._packed import paged_attention
from fovea._sparse import SkipSoftmax
from fovea.compat._kernels import has_kernel
from fovea.compat._shared import refuse, to_host, to_int32

Cache: TypeAlias = Tensor | tuple[Tensor, Tensor]

LOG2_E = math.log2(math.e)


def split_cache(name: str, cache: Cache) -> tuple[Tensor, Tensor]:
    """K and V from a pair, from [pages, 2, ...], or from [pages, 1, ...] that serves as both."""
    if isinstance(cache, Tensor):
        if cache.dim() != 5 or cache.shape[1] not in (1, 2):
            raise ValueError(
                f"{name} is {list(cache.shape)}; one tensor needs 5 dimensions, the second 1 or 2"
            )
        cache = cache[:, 0], cache[:, -1]
    pair = isinstance(cache, (tuple, list)) and len(cache) == 2
    if not pair or not all(isinstance(x, Tensor) for x in cache):
        raise wrong_type(name, cache, "a tensor or a pair of tensors")
    if cache[0].dtype == torch.uint8:
        raise NotImplementedError(
            f"{name} is uint8, but fovea has no NVFP4; use bfloat16, float16 or float8_e4m3fn"
        )
    return cache[0], cache[1]


def to_sparse(skip_softmax_threshold_scale_factor: float | None, q: Tensor) -> SkipSoftmax | None:
    """The factor only allows skipping, so heads that are too wide for that run dense."""
    factor = skip_softmax_threshold_scale_factor
    if factor is None or to_number("skip_softmax_threshold_scale_factor", factor) == 0:
        return None
    sparse = SkipSoftmax(factor)
    check_tensor("q", q, FLOATS_OR_FP8)
    skips = q.dim() == 3 and has_kernel(q.device, torch.float16, q.shape[2], skips=True)
    return sparse if skips else None


def with_lse(
    attend: Callable[[bool], Any],
    q: Tensor,
    lse: Tensor | None,
    return_lse: bool,
    *,
    lse_factor: float = LOG2_E,
    heads_first: bool = False,
) -> Any:
    """`attend(return_lse)` with FlashInfer's LSE: [T,H] in base 2, and filled if it is given."""
    check_type("return_lse", return_lse, bool)
    if lse is not None:
        check_type("q", q, Tensor)
        check_tensor("lse", lse, (torch.float32,))
        shape = list(q.shape[:2])[:: -1 if heads_first else 1]
        if list(lse.shape) != shape or lse.device != q.device:
            raise ValueError(
                f"lse is {list(lse.shape)} on {lse.device}; it must be {shape} on {q.device}"
            )
    if lse is None and not return_lse:
        return attend(False)
    out, natural = attend(True)
    scaled = (natural if heads_first else natural.T) * lse_factor
    lse = scaled.contiguous() if lse is None else lse.copy_(scaled)
    return (out, lse) if return_lse else out


def _window(causal: bool, window_left: int, window_right: int) -> tuple[int, int]:
    check_type("causal", causal, bool)
    left, right = to_int("window_left", window_left), to_int("window_right", window_right)
    if not causal and left >= 0 and right == -1:
        raise NotImplementedError(
            f"window_left is {left} with causal=False, which FlashInfer refuses; give "
            "window_right too, or call fovea.paged_attention"
        )
    if causal and right > 0:
        raise ValueError(f"window_right is {right} with causal=True; use -1 or 0")
    return left, right


def _first(name: str, indices: Tensor, count: int) -> Tensor:
    """Servers keep buffers for their largest batch."""
    indices = to_int32(name, indices)
    if indices.dim() == 0 or indices.shape[0] < count:
        raise ValueError(f"{name} is {list(indices.shape)}; batch_size needs {count} entries")
    return indices[:count]


def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: Cache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    kv_cache_sf: Cache | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: Tensor | None = None,
    variable_window_token_ends: Tensor | None = None,
) -> Any:
    """Exact attention of packed [T,H,D] queries over a paged cache.

    `bmm1_scale` multiplies the scores and must include 1 / sqrt(D); `bmm2_scale` multiplies the
    output. The LSE is [T,H], in base 2.
    """
    if out_dtype == "nvfp4":
        raise NotImplementedError(
            "out_dtype is 'nvfp4', but fovea has no NVFP4; use bfloat16, float16 or float8_e4m3fn"
        )
    refuse(
        "has no NVFP4", o_sf_scale=o_sf_scale, o_sf_vec_size=o_sf_vec_size, kv_cache_sf=kv_cache_sf
    )
    refuse("drops no single scores", uses_spcompress=uses_spcompress)
    refuse(
        "has only windows of one size",
        variable_window_token_starts=variable_window_token_starts,
        variable_window_token_ends=variable_window_token_ends,
    )
    dtype: Any = out_dtype  # `paged_attention` refuses any other string.
    check_layout("kv_layout", kv_layout)
    batch = to_int("batch_size", batch_size)
    if batch < 0:
        raise ValueError(f"batch_size is {batch}; it cannot be negative")
    table = _first("block_tables", block_tables, batch)
    rank, form = (2, "[B,M]") if uses_shared_paged_kv_idx else (3, "[B,2,M]")
    if table.dim() != rank:
        raise ValueError(
            f"block_tables is {list(block_tables.shape)}; with "
            f"uses_shared_paged_kv_idx={uses_shared_paged_kv_idx} it must be {form}"
        )

    def attend(return_lse: bool) -> Any:
        return paged_attention(
            query,
            *split_cache("kv_cache", kv_cache),
            table,
            _first("seq_lens", seq_lens, batch),
            _first("cum_seq_lens_q", cum_seq_lens_q, batch + 1),
            max_q_len=to_host(max_q_len),
            max_kv_len=to_host(max_kv_len),
            causal=causal,
            window=_window(causal, window_left, window_right),
            scale=1.0,
            k_scale=bmm1_scale,
            v_scale=bmm2_scale,
            sinks=sinks,
            sparse=to_sparse(skip_softmax_threshold_scale_factor, query),
            layout=kv_layout,
            out=out,
            out_dtype=dtype,
            return_lse=return_lse,
        )

    return with_lse(attend, query, lse, return_lse)
