"""Sparse attention across the context axis, with the routes that one device would choose.

Tokens are first moved so that each member holds whole blocks, in the method's order: a slot is a
place in that order. A method that routes by means then has them pooled, gathered and selected from,
and what remains is a call under a pattern.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fovea._attention import attention
from fovea._call import Call
from fovea._routing import pool, select
from fovea._sparse import BlockSparse, Method
from fovea.parallel import _wire
from fovea.parallel._context import Stage
from fovea.parallel._narrow import for_queries
from fovea.parallel._shard import Schedule

_BLOCK = Method._block_size


def attend_blocks(stage: Stage, call: Call) -> list[Tensor]:
    """The results of `Stage.across`, for the tokens of the call's Q."""
    schedule = stage.schedule
    if schedule.core.routed:
        return _attend_routed(stage, call)
    q, k, v = call.given("q", "k", "v").values()
    q = _to_slots(stage, _wire.to_rows(q)).transpose(0, 1)
    own = for_queries(call, schedule.core.rows)
    return _to_tokens(stage, stage.across(q, k, v, lambda _: own, schedule.keys))


def _attend_routed(stage: Stage, given: Call) -> list[Tensor]:
    schedule, core = stage.schedule, stage.schedule.core
    method: Method = given.options["sparse"]
    heads = [x.shape[2] for x in given.given("q", "k", "v").values()]
    rows = _to_slots(stage, _wire.join(*given.given("q", "k", "v").values()))
    q, k, v = _wire.split(rows, heads)

    call, present = _in_slots(schedule, given.replace(gate=None, fine_gate=None))
    own = counts = None
    if present is not None:
        own = present[:, _own_slots(stage)]
        counts = pad(present, (0, -present.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
        counts = counts.sum(2, dtype=torch.int32)
        if given.given("mask", "kv_lengths"):
            # Keys at the end may hold NaN, and the method's order may put them among the others.
            rows[:, :, heads[0] :].masked_fill_(~own.T[..., None, None], 0)
    # The coarse term that goes with gates takes every block's mean query as well.
    pooled = heads if method._takes_gates else heads[1:]
    means = _gather_means(stage, rows[:, :, -sum(pooled) :], own)
    *all_queries, k_means, v_means = _wire.split(means, pooled)

    def routed(q: Tensor) -> Call:
        first, stop = _count_blocks(core.rows.start), _count_blocks(core.rows.stop)
        q_means = all_queries[0][:, first:stop] if all_queries else pool(q, dtype=torch.float32)[0]
        scale = call.options.get("scale")
        routes = select(q_means, k_means, method, counts=counts, first_block=first, scale=scale)
        pattern = (
            BlockSparse(routes, k_summary=k_means, v_summary=v_means, masked_summaries=True)
            if method._has_proxies
            else BlockSparse(routes)
        )
        return call.replace(sparse=pattern, **pattern._tensors())

    out, *lse = _to_tokens(stage, stage.across(q, k, v, routed, core.q_spans[-1].stop))
    if (fine_gate := given.tensors.get("fine_gate")) is not None:
        out.mul_(fine_gate)
    if (gate := given.tensors.get("gate")) is not None:
        coarse = attention(all_queries[0], k_means, v_means, backend=call.options["backend"])
        out.addcmul_(gate, coarse.index_select(1, schedule.table("token_blocks", out.device)))
    return [out, *lse]


def _in_slots(schedule: Schedule, call: Call) -> tuple[Call, Tensor | None]:
    """The call with its keys in slots; and [B or 1, slots], true for a key, unless all are."""
    keys, core, device = schedule.keys, schedule.core, call.q.device
    mask, lengths = call.tensors.get("mask"), call.tensors.get("kv_lengths")
    if mask is None and lengths is None and core.q_spans[-1].stop == keys:
        return call, None
    present = torch.ones(1, keys, dtype=torch.bool, device=device)
    if mask is not None:
        present = present & mask[:, 0, 0]
    if lengths is not None:
        present = present & (torch.arange(keys, device=device) < lengths[:, None])
    if not core.reordered:
        return call, present
    tokens = schedule.table("slot_tokens", device)
    present = present[:, tokens] & (tokens >= 0)
    # All that is left for the lengths to say is whether they are in range.
    if lengths is not None:
        lengths = lengths.masked_fill(lengths == lengths.clamp(0, keys), len(tokens))
    return call.replace(mask=present[:, None, None], kv_lengths=lengths), present


def _gather_means(stage: Stage, rows: Tensor, present: Tensor | None) -> Tensor:
    """Every member's block means, as rows. `present` is [B or 1, this member's slots]."""
    means, _ = pool(rows.transpose(0, 1), mask=None if present is None else present[:, None, None])
    lengths = [_count_blocks(span.stop - span.start) for span in stage.schedule.core.q_spans]
    return stage.group.all_gather(_wire.to_rows(means), lengths).wait()


def _count_blocks(slots: int) -> int:
    return -(-slots // _BLOCK)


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
