"""Runs a schedule: the Ulysses exchange, the context stage, and the inverse exchange."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fovea import _core, _ops
from fovea._attention import empty_results
from fovea._call import Call
from fovea._checks import check_reach
from fovea.parallel import _gradient, _ulysses, _wire
from fovea.parallel._blocks import attend_blocks
from fovea.parallel._context import Stage
from fovea.parallel._mesh import MESHES
from fovea.parallel._narrow import for_heads, for_queries
from fovea.parallel._shard import GATES, REPLICATED, Schedule, Shard
from fovea.parallel._ulysses import Scatter

#: Exchanges under way, by the name of their tensor. The gates go with "q".
Started = dict[str, Scatter]


def start(shard: Shard, core: _core.Schedule, names: Iterable[str], started: Started) -> None:
    """Starts those of the named exchanges that are not yet under way."""
    group, call = shard.mesh._groups["ulysses"], shard.call
    for name in names:
        if name in started:
            continue
        if name == "q":
            queries = list(call.given("q", *GATES).values())
            started[name] = Scatter(group, queries, core.heads.q, core.q_tokens)
        else:
            started[name] = Scatter(group, [call.tensors[name]], core.heads.kv, core.kv_tokens)


def _exchange(shard: Shard, core: _core.Schedule, started: Started) -> dict[str, Tensor]:
    """Q, the gates, K and V, with this rank's heads."""
    own = shard.call.given("q", *GATES, "k", "v")
    if not core.ulysses:
        return own
    if core.fused and not started:
        group = shard.mesh._groups["ulysses"]
        arrived = Scatter(group, list(own.values()), core.heads.q, core.q_tokens).wait()
    else:
        start(shard, core, "qkv", started)
        arrived = [x for name in "qkv" for x in started.pop(name).wait()]
    return dict(zip(own, arrived, strict=True))


def _attend(shard: Shard, schedule: Schedule, started: Started) -> list[Tensor]:
    """The results for this rank's heads. What the exchange brought is freed when it returns."""
    core = schedule.core
    exchanged = _exchange(shard, core, started)
    heads, kv_heads = core.heads.q[core.member], core.heads.kv[core.member]
    call = for_heads(shard.call, heads, kv_heads).replace(**exchanged, **dict.fromkeys(REPLICATED))
    if len(core.q_spans) > 1:
        # The schedule allows only a window that hides nothing, and a part would misplace it.
        call = call.replace(window=None)
    q, k, v = call.given("q", "k", "v").values()
    both = shard.call.given(*REPLICATED).values()
    replicated = [x[:, :, kv_heads.start : kv_heads.stop] for x in both]
    stage = Stage(shard.mesh, schedule, replicated, shard.return_lse)
    if q.shape[2] == 0:
        # Nor has any other member of this rank's context stage a head.
        lse = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
        return [q.new_empty(q.shape), lse][: 1 + shard.return_lse]
    if core.resharded:
        return attend_blocks(stage, call)
    if core.context == "none":
        return stage.local(q, k, v, for_queries(call, core.rows))
    return stage.across(q, k, v, lambda _: for_queries(call, core.rows), schedule.keys)


def run(given: Shard, started: Started) -> tuple[Tensor, Tensor | None]:
    """The output and the LSE, on their tokens' rank and contiguous in the caller's layout."""
    shard = given.in_nhd()
    schedule = shard.schedule()
    core, results = schedule.core, _attend(shard, schedule, started)
    out, lse = empty_results(given.call, None, given.return_lse)
    targets = [out if given.call.options["layout"] == "NHD" else out.transpose(1, 2)]
    if lse is not None:
        targets.append(lse.transpose(1, 2)[..., None])
    for result, target in zip(results, targets, strict=True):
        if core.ulysses:
            group = given.mesh._groups["ulysses"]
            _ulysses.restore(group, result, core.heads.q, core.q_tokens, target)
        elif target is out and result.is_contiguous():
            out = result
        else:
            _wire.copy(target, result)
    return out, lse


def _compute(
    call: Call, return_lse: bool, mesh: str, q_shards: Any, kv_shards: Any, scheme: str
) -> tuple[Tensor, Tensor | None]:
    for name, x in call.tensors.items():
        check_reach(name, x)
    queries, keys = (None if each is None else tuple(each) for each in (q_shards, kv_shards))
    return run(Shard(call, MESHES[mesh], queries, keys, scheme, return_lse), {})


_operator = _ops.define_ordered(
    "parallel_attention(Call call, bool return_lse, str mesh, SymInt[]? q_shards,"
    " SymInt[]? kv_shards, str scheme) -> (Tensor, Tensor)",
    _compute,
    lambda call, return_lse, *_: empty_results(call, None, return_lse),
    "fovea has no backward pass for the schemes ring, attn2d and all_gather, nor for compiled "
    "Ulysses without q_shards and kv_shards; train on a mesh whose sequence axis is ulysses alone",
)


def dispatch(shard: Shard, started: Started) -> Any:
    """`run`, through operators if the compiler, autograd or anything else is tracing."""
    if _ops.can_bypass(*shard.call.tensors.values()):
        return run(shard, started)
    for exchange in started.values():
        exchange.wait()
    if _gradient.applies(shard):
        return _gradient.run(shard)
    where = (shard.mesh._name, shard.q_shards, shard.kv_shards, shard.scheme)
    return _operator(*shard.call.flatten(), shard.return_lse, *where)
