"""ALiBi (arXiv 2108.12409) as an additive mask that takes linear memory."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fovea._attention import attention
from fovea._checks import check_tensor


def _check(q: Tensor, k: Tensor, v: Tensor, ranks: tuple[int, int]) -> None:
    for name, x, rank in (("q", q, ranks[0]), ("k", k, ranks[1]), ("v", v, ranks[1])):
        check_tensor(name, x)
        if x.dim() != rank:
            raise ValueError(f"{name} is {list(x.shape)}; expected {rank} dimensions")


def _by_batch(slopes: Tensor, batch: int, q: Tensor) -> Tensor:
    check_tensor("alibi_slopes", slopes, (torch.float32,))
    heads = q.shape[-2]
    if slopes.shape not in ((heads,), (batch, heads)) or slopes.device != q.device:
        raise ValueError(
            f"alibi_slopes is {list(slopes.shape)} on {slopes.device}; "
            f"expected [{heads}] or [{batch}, {heads}] on {q.device}"
        )
    return slopes.expand(batch, heads)


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    *,
    causal: bool,
    window: tuple[int, int] | None,
    return_lse: bool,
    **options: Any,
) -> Any:
    """`attention`, with -slope * |i + Sk - Sq - j| added to the score of query i and key j."""
    _check(q, k, v, (4, 4))
    queries, keys = q.shape[1], k.shape[1]
    # With the queries reversed, that distance depends only on the sum of the row and the column,
    # so each row of the mask is the one before, moved on by one element.
    behind = keys - 1 - torch.arange(queries + keys, device=q.device)
    line = _by_batch(slopes, q.shape[0], q)[..., None] * -behind.abs()
    left, right = window or (-1, -1)
    if left >= 0:
        line = line.masked_fill(behind > left, -math.inf)
    if causal or right >= 0:
        line = line.masked_fill(-behind > (0 if causal else right), -math.inf)
    mask = line.unfold(2, keys, 1)[:, :, :queries]
    out, lse = attention(q.flip(1), k, v, mask=mask, return_lse=True, **options)
    return (out.flip(1), lse.flip(2)) if return_lse else out.flip(1)


def _spans(name: str, offsets: Tensor, batch: int, most: float) -> list[slice]:
    ends = offsets.tolist()
    if offsets.shape != (batch + 1,) or sorted([0, *ends, most]) != [0, *ends, most]:
        raise ValueError(f"{name} must be {batch + 1} offsets that rise from 0 to at most {most}")
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _from_pages(cache: Tensor, row: Tensor, tokens: int) -> Tensor:
    pages = row[: math.ceil(tokens / cache.shape[1])]
    if len(pages) * cache.shape[1] < tokens or ((pages < 0) | (pages >= len(cache))).any():
        raise ValueError(f"block_table must name pages below {len(cache)} for {tokens} keys")
    return cache[pages].flatten(0, 1)[:tokens]


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    table: Tensor | None,
    *,
    return_lse: bool,
    **options: Any,
) -> Any:
    """`dense` for each request in turn, since the packed kernels take no mask. It synchronises."""
    _check(q, k, v, (3, 3 if table is None else 4))
    batch = q_offsets.numel() - 1
    rows = _spans("cu_seqlens_q", q_offsets, batch, len(q))
    columns = _spans("cu_seqlens_k", k_offsets, batch, len(k) if table is None else math.inf)
    if table is not None and (table.dim() != 2 or len(table) != batch):
        raise ValueError(f"block_table is {list(table.shape)}; expected [{batch}, pages]")
    out, lse = (
        q.new_zeros(q.shape),
        q.new_full((q.shape[1], len(q)), -math.inf, dtype=torch.float32),
    )
    for request, own in enumerate(_by_batch(slopes, batch, q)):
        queries, span = rows[request], columns[request]
        keys, values = (
            x[span] if table is None else _from_pages(x, table[request], span.stop - span.start)
            for x in (k, v)
        )
        part = dense(q[None, queries], keys[None], values[None], own, return_lse=True, **options)
        out[queries], lse[:, queries] = part[0][0], part[1][0]
    return (out, lse) if return_lse else out
