"""The blocks that a sparse call computes exactly: in one step, or as `pool` and `select`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fovea import _launch, _ops
from fovea._call import Call, describe
from fovea._checks import INDICES, check_tensor, to_int
from fovea._sage import Sage
from fovea._sparse import Method, to_method


def route(
    q: Tensor,
    k: Tensor,
    sparse: Method,
    *,
    grid: Sequence[int] | None = None,
    layout: str = "NHD",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    quant: Sage | None = None,
) -> Tensor:
    """Says which blocks `attention` computes exactly with these arguments.

    Returns:
        Boolean [B,H,Nq,Nk], over the query heads. The blocks are the method's own, in its `order`
        of the tokens. Only the routes of `SkipSoftmax` depend on `quant`.
    """
    call = describe(
        {"q": q, "k": k, "layout": layout, "causal": causal},
        sparse=to_method("sparse", sparse, ""), grid=grid, scale=scale, mask=mask,
        kv_lengths=kv_lengths, quant=quant,
    )  # fmt: skip
    return _ops.dispatch(_route, _launch.route, call)


def order(
    q: Tensor,
    k: Tensor,
    sparse: Method,
    *,
    grid: Sequence[int] | None = None,
    layout: str = "NHD",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    quant: Sage | None = None,
) -> tuple[Tensor, Tensor]:
    """Says which tokens `attention` puts into each block with these arguments.

    Returns:
        The token in each slot, as int32: [B,H,slots] for the queries and [B,Hkv,slots] for the
        keys. Block n of `route` is the nth run of as many slots as the method's blocks or tiles
        have. There is a slot for each token, but `Vsa` fills up its tiles with -1.
    """
    call = describe(
        {"q": q, "k": k, "layout": layout, "causal": causal},
        sparse=to_method("sparse", sparse, ""), grid=grid, scale=scale, mask=mask,
        kv_lengths=kv_lengths, quant=quant,
    )  # fmt: skip
    queries, keys = _ops.dispatch(_order, _launch.order, call)
    return queries, keys


def pool(
    x: Tensor,
    sparse: Method | None = None,
    *,
    grid: Sequence[int] | None = None,
    layout: str = "NHD",
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes the mean of each block of Q, K or V, in fp32, and rounds once.

    Args:
        x: [B,S,H,D] or [B,H,S,D], as for `attention`.
        sparse, grid: `Vsa` or `Sol`, for its blocks. Otherwise they are runs of 64.
        mask, kv_lengths: A boolean key mask, and int32 [B] lengths. A token that they hide enters
            no mean, whatever it holds.
        dtype: That of the means: that of `x`, which is the default, or fp32.

    Returns:
        The means, like `x` with a token for each block, and int32 [B,N]: how many tokens each has.
        A block without tokens has a mean of zero.
    """
    call = describe(
        {"x": x, "layout": layout}, sparse=sparse, grid=grid, mask=mask, kv_lengths=kv_lengths
    )
    if dtype not in (None, x.dtype, torch.float32):
        raise TypeError(f"dtype is {dtype}; use that of x, {x.dtype}, or torch.float32")
    return _ops.dispatch(_pool, _launch.pool, call, dtype)


def select(
    q: Tensor,
    k: Tensor,
    sparse: Method,
    *,
    counts: Tensor | None = None,
    first_block: int = 0,
    layout: str = "NHD",
    scale: float | None = None,
) -> Tensor:
    """Chooses routes from block means. After `pool`, it gives the bits of `route`.

    Args:
        q: The means of consecutive query blocks: in fp32, as `route` takes them, or like `k`.
        k: The means of all key blocks, in the dtype of K.
        sparse: `Vsa` or `Sol`.
        counts: Those that `pool` gave with `k`; the batch axis may be 1. Without them, every block
            has keys.
        first_block: Which block of the sequence the first of `q` is.

    Returns:
        Boolean [B,H,Nq,Nk], over the query heads.
    """
    call = describe(
        {"q": q, "k": k, "layout": layout}, sparse=to_method("sparse", sparse, ""), scale=scale
    )
    if counts is not None:
        check_tensor("counts", counts, INDICES)
    return _ops.dispatch(_select, _launch.select, call, counts, to_int("first_block", first_block))


def _sizes(call: Call, name: str) -> list[int]:
    """[B,S,H,D] of a tensor. One of a wrong rank gets some sizes, and is refused when run."""
    x = call.tensors[name]
    if x.dim() != 4:
        return [0, 0, 0, 0]
    return list((x.transpose(1, 2) if call.options["layout"] == "HND" else x).shape)


def _count_blocks(call: Call, tokens: int, axis: int) -> int:
    method: Method = call.options.get("sparse", Method())
    return method._count_blocks(tokens, call.options.get("grid"), axis)


def _empty_routes(call: Call, *, pooled: bool) -> Tensor:
    (batch, queries, heads, _), (_, keys, _, _) = _sizes(call, "q"), _sizes(call, "k")
    if not pooled:
        queries, keys = _count_blocks(call, queries, 0), _count_blocks(call, keys, 1)
    return call.q.new_empty(batch, heads, queries, keys, dtype=torch.bool)


def _empty_orders(call: Call) -> tuple[Tensor, Tensor]:
    def empty(name: str) -> Tensor:
        batch, tokens, heads, _ = _sizes(call, name)
        slots = call.options["sparse"]._count_slots(tokens, call.options.get("grid"))
        return call.q.new_empty(batch, heads, slots, dtype=torch.int32)

    return empty("q"), empty("k")


def _empty_pooled(call: Call, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    x, (batch, tokens, heads, channels) = call.tensors["x"], _sizes(call, "x")
    blocks = _count_blocks(call, tokens, 1)
    middle = (heads, blocks) if call.options["layout"] == "HND" else (blocks, heads)
    means = x.new_empty(batch, *middle, channels, dtype=dtype)
    return means, x.new_empty(batch, blocks, dtype=torch.int32)


_route = _ops.define(
    "route(Call call) -> Tensor", _launch.route, lambda call: _empty_routes(call, pooled=False)
)
_order = _ops.define("order(Call call) -> (Tensor, Tensor)", _launch.order, _empty_orders)
_pool = _ops.define(
    "pool(Call call, ScalarType? dtype) -> (Tensor, Tensor)", _launch.pool, _empty_pooled
)
_select = _ops.define(
    "select(Call call, Tensor? counts, SymInt first_block) -> Tensor",
    _launch.select,
    lambda call, *_: _empty_routes(call, pooled=True),
)
