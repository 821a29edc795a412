"""The sparse modes across the context axis, with the routes that one device would choose.

Tokens are first moved so that each member holds whole blocks, in the mode's order. VSA and SOL then
gather the blocks' means and route with them, and what remains is a `BlockSparse` call.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fovea._attention import attention
from fovea._call import Call
from fovea._route import route
from fovea._sparse import BlockSparse, Sol, Vsa
from fovea.parallel import _wire
from fovea.parallel._context import Stage
from fovea.parallel._narrow import for_queries
from fovea.parallel._shard import GATES

_BLOCK = 64
_TILE_SIDE = 4
_SOL_EPSILON = 1e-6


def attend_blocks(stage: Stage, call: Call) -> list[Tensor]:
    """The results of `Stage.across`, for the tokens of the call's Q."""
    schedule, sparse = stage.schedule, call.options["sparse"]
    q, k, v = call.given("q", "k", "v").values()
    if not schedule.core.routed:
        q = _to_slots(stage, _wire.to_rows(q)).transpose(0, 1)
        call = for_queries(call, schedule.core.rows)
        return _to_tokens(stage, stage.across(q, k, v, lambda _: call, schedule.keys))
    heads = [x.shape[2] for x in (q, k, v)]
    rows = _to_slots(stage, _wire.join(q, k, v))
    if isinstance(sparse, Vsa):
        return _vsa(stage, rows, heads, sparse, call, **call.given(*GATES))
    assert isinstance(sparse, Sol)
    return _sol(stage, rows, heads, sparse, call)


def _own_slots(stage: Stage) -> slice:
    core = stage.schedule.core
    span = core.q_spans[core.place]
    return slice(span.start, span.stop)


def _to_slots(stage: Stage, rows: Tensor) -> Tensor:
    """Trades this member's tokens for its blocks. Padding is zero."""
    schedule, core = stage.schedule, stage.schedule.core
    if not core.reordered:
        return stage.group.all_to_all(rows, core.sent, core.received).wait() if core.sent else rows
    picked = rows.index_select(0, schedule.table("picks", rows.device))
    transfer = stage.group.all_to_all(picked, core.sent, core.received)
    own = _own_slots(stage)
    slots = rows.new_zeros(own.stop - own.start, *rows.shape[1:])
    return slots.index_copy_(0, schedule.table("places", rows.device), transfer.wait())


def _to_tokens(stage: Stage, results: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `_to_slots`, for NHD tensors."""
    schedule, core = stage.schedule, stage.schedule.core
    if not core.sent:
        return list(results)
    restored = []
    for x in results:
        rows = _wire.to_rows(x)
        if core.reordered:
            rows = rows.index_select(0, schedule.table("places", x.device))
        rows = stage.group.all_to_all(rows, core.received, core.sent).wait()
        if core.reordered:
            rows = torch.empty_like(rows).index_copy_(0, schedule.table("picks", x.device), rows)
        restored.append(rows.transpose(0, 1))
    return restored


def _block_sums(rows: Tensor) -> Tensor:
    """In fp32, along the first axis. The last block may be short."""
    whole = len(rows) // _BLOCK
    blocks: Tensor = (
        rows[: whole * _BLOCK].unflatten(0, (whole, _BLOCK)).sum(1, dtype=torch.float32)
    )
    if len(rows) % _BLOCK == 0:
        return blocks
    return torch.cat([blocks, rows[whole * _BLOCK :].sum(0, keepdim=True, dtype=torch.float32)])


def _gather_means(stage: Stage, rows: Tensor, present: Tensor) -> Tensor:
    """Every member's block means. `rows` is zero unless `present`, which is [slots, B or 1]."""
    counts = _block_sums(present[_own_slots(stage)]).clamp(min=1)
    means = (_block_sums(rows) / counts[..., None, None]).to(rows.dtype).contiguous()
    lengths = [-((span.start - span.stop) // _BLOCK) for span in stage.schedule.core.q_spans]
    return stage.group.all_gather(means, lengths).wait()


def _vsa(
    stage: Stage,
    rows: Tensor,
    heads: Sequence[int],
    vsa: Vsa,
    call: Call,
    gate: Tensor | None = None,
    fine_gate: Tensor | None = None,
) -> list[Tensor]:
    schedule, core = stage.schedule, stage.schedule.core
    present = schedule.table("slot_tokens", rows.device) >= 0
    q_means, k_means, v_means = _wire.split(_gather_means(stage, rows, present[:, None]), heads)
    # On a grid of one row, a tile is four tokens. Four copies of a mean have that mean, so the
    # router sees the scores that it would on one device.
    copies = [x.repeat_interleave(_TILE_SIDE, 1) for x in (q_means, k_means)]
    routes = route(copies[0], copies[1], vsa, grid=(1, 1, copies[0].shape[1]))
    mask = present if len(present) > schedule.keys else None
    fine = call.replace(sparse=BlockSparse(routes), block_mask=routes, mask=mask)
    fine = for_queries(fine.replace(gate=None, fine_gate=None), core.rows)
    q, k, v = _wire.split(rows, heads)
    out, *lse = _to_tokens(stage, stage.across(q, k, v, lambda _: fine, len(present)))
    if fine_gate is not None:
        out.mul_(fine_gate)
    if gate is not None:
        coarse = attention(q_means, k_means, v_means, backend=call.options["backend"])
        out.addcmul_(gate, coarse.index_select(1, schedule.table("token_blocks", out.device)))
    return [out, *lse]


def _sol(stage: Stage, rows: Tensor, heads: Sequence[int], sol: Sol, call: Call) -> list[Tensor]:
    schedule, device = stage.schedule, rows.device
    keys, lengths, mask = schedule.keys, call.tensors.get("kv_lengths"), call.tensors.get("mask")
    masked = mask is not None or lengths is not None
    present = torch.ones(1, keys, dtype=torch.bool, device=device)
    if mask is not None:
        present = present & mask[:, 0, 0]
    if lengths is not None:
        present = present & (torch.arange(keys, device=device) < lengths[:, None])
    if masked and schedule.core.reordered:
        present = present.index_select(1, schedule.table("slot_tokens", device))
        mask = present[:, None, None]
        # All that is left for the lengths to say is whether they are in range.
        if lengths is not None:
            lengths = lengths.masked_fill(lengths == lengths.clamp(0, keys), keys)
    keys_and_values = rows[:, :, heads[0] :]
    if masked:
        keys_and_values.masked_fill_(~present.T[_own_slots(stage), :, None, None], 0)
    k_means, v_means = _wire.split(_gather_means(stage, keys_and_values, present.T), heads[1:])
    filled = _block_sums(present.T).T > 0

    def select(q: Tensor) -> Call:
        always = schedule.table("always_exact", device, torch.bool)
        scale = call.options.get("scale", 1 / math.sqrt(q.shape[3]))
        routes = sol_routes(q, k_means, filled, always, sol, scale)
        pattern = BlockSparse(routes, k_summary=k_means, v_summary=v_means)
        pattern._masked_summaries = True
        return call.replace(sparse=pattern, **pattern._tensors(), mask=mask, kv_lengths=lengths)

    q, k, v = _wire.split(rows, heads)
    return _to_tokens(stage, stage.across(q, k, v, select, keys))


def sol_routes(
    q: Tensor, k_means: Tensor, filled: Tensor, always: Tensor, sol: Sol, scale: float
) -> Tensor:
    """SOL's [B,H,Nq,Nk] routes for some whole blocks of queries, from all the key blocks' means.

    The products are in float64, which neither TF32 nor autocast can change.

    Args:
        filled: [B or 1, Nk], true for the blocks that have a key.
        always: Nq * Nk flags for the pairs that are exact whatever they score.
    """
    counts = _block_sums(q.new_ones(q.shape[1], 1, 1, 1))
    queries = (_block_sums(q.transpose(0, 1)) / counts).permute(1, 2, 0, 3).double()
    queries *= scale * math.log2(math.e)
    keys = k_means.transpose(1, 2).repeat_interleave(q.shape[2] // k_means.shape[2], 1).double()
    filled = filled[:, None, None]
    shares = filled.double() / filled.sum(-1, keepdim=True).clamp(min=1)
    keys -= shares @ keys
    # With the keys centred, so are the scores.
    scores = queries @ keys.mT
    if sol.thresh_type == "exact":
        variance = scores.square() @ shares.mT
    else:
        variance = queries.square() @ (shares @ keys.square()).mT
    # A NaN keeps its block.
    proxy = scores <= sol.tau * (variance + _SOL_EPSILON).sqrt()
    return (~proxy | always.view(scores.shape[2:])) & filled
