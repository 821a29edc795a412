"""The blocks that a sparse call computes exactly, and the tokens in them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fovea import _launch, _ops
from fovea._call import Call, describe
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
        q=q, k=k, sparse=to_method("sparse", sparse, ""), grid=grid, layout=layout, scale=scale,
        causal=causal, mask=mask, kv_lengths=kv_lengths, quant=quant,
    )  # fmt: skip
    if _ops.can_bypass(*call.tensors.values()):
        return _launch.route(call)
    routes: Tensor = _route(*call.flatten())
    return routes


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
        keys. Block n of `route` is the 64 slots from 64 n, or as many as a `BlockSparse` has. There
        is a slot for each token, but `Vsa` fills up its tiles with -1.
    """
    call = describe(
        q=q, k=k, sparse=to_method("sparse", sparse, ""), grid=grid, layout=layout, scale=scale,
        causal=causal, mask=mask, kv_lengths=kv_lengths, quant=quant,
    )  # fmt: skip
    if _ops.can_bypass(*call.tensors.values()):
        return _launch.order(call)
    queries, keys = _order(*call.flatten())
    return queries, keys


def _empty_routes(call: Call) -> Tensor:
    """Bad arguments get some shape, and are refused when run."""
    q, k, options = call.q, call.tensors["k"], call.options
    if q.dim() != 4 or k.dim() != 4:
        return q.new_empty(0, 0, 0, 0, dtype=torch.bool)
    heads, tokens = (1, 2) if options["layout"] == "HND" else (2, 1)
    blocks = (options["sparse"]._count_blocks(x.shape[tokens], options.get("grid")) for x in (q, k))
    return q.new_empty(q.shape[0], q.shape[heads], *blocks, dtype=torch.bool)


def _empty_orders(call: Call) -> tuple[Tensor, ...]:
    """Likewise."""

    def empty(x: Tensor) -> Tensor:
        if x.dim() != 4:
            return x.new_empty(0, 0, 0, dtype=torch.int32)
        batch, heads, tokens, _ = (x if options["layout"] == "HND" else x.transpose(1, 2)).shape
        slots = options["sparse"]._count_slots(tokens, options.get("grid"))
        return x.new_empty(batch, heads, slots, dtype=torch.int32)

    options = call.options
    return empty(call.q), empty(call.tensors["k"])


_route = _ops.define("route(Call call) -> Tensor", _launch.route, _empty_routes)
_order = _ops.define("order(Call call) -> (Tensor, Tensor)", _launch.order, _empty_orders)
