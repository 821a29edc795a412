"""Runs a schedule: the Ulysses exchange, the context stage, and the inverse exchange."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fovea import _core, _ops
from fovea._options import to_pattern
from fovea.parallel import _ulysses, _wire
from fovea.parallel._blocks import attend_blocks
from fovea.parallel._call import Call
from fovea.parallel._context import Stage
from fovea.parallel._mesh import MESHES
from fovea.parallel._options import Options, from_mode, from_recipe
from fovea.parallel._ordered import define_ordered
from fovea.parallel._ulysses import Scatter

#: Exchanges under way, by the name of their tensor. The gates go with "q".
Started = dict[str, Scatter]


def start(call: Call, core: _core.Schedule, names: Iterable[str], started: Started) -> None:
    """Starts those of the named exchanges that are not yet under way."""
    group = call.mesh._groups["ulysses"]
    for name in names:
        if name in started:
            continue
        if name == "q":
            queries = [call.q, *call.gates.values()]
            started[name] = Scatter(group, queries, core.heads.q, core.q_tokens)
        else:
            started[name] = Scatter(group, [getattr(call, name)], core.heads.kv, core.kv_tokens)


def _exchange(call: Call, core: _core.Schedule, started: Started) -> list[Tensor]:
    """Q, the gates, K and V, with this rank's heads."""
    if core.fused and not started:
        tensors = [call.q, *call.gates.values(), call.k, call.v]
        return Scatter(call.mesh._groups["ulysses"], tensors, core.heads.q, core.q_tokens).wait()
    start(call, core, "qkv", started)
    return [x for name in "qkv" for x in started.pop(name).wait()]


def run(given: Call, started: Started) -> tuple[Tensor, Tensor]:
    """The output, and the LSE, which is empty unless it was asked for."""
    call = given.in_nhd()
    schedule = call.schedule()
    core = schedule.core
    tensors = [call.q, *call.gates.values(), call.k, call.v]
    q, *gate_values, k, v = _exchange(call, core, started) if core.ulysses else tensors
    gates = dict(zip(call.gates, gate_values, strict=True))

    heads, kv_heads = core.heads.q[core.member], core.heads.kv[core.member]
    options = call.options.for_heads(heads, kv_heads, call.q.shape[2])
    if len(core.q_spans) > 1:
        # The schedule allows only a window that hides nothing, and a part would misplace it.
        options = replace(options, window=None)
    both = (call.replicated_k, call.replicated_v)
    replicated = [x[:, :, kv_heads.start : kv_heads.stop] for x in both if x is not None]
    stage = Stage(call.mesh, schedule, replicated, call.return_lse)
    if q.shape[2] == 0:
        # Nor has any other member of this rank's context stage a head.
        lse = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
        results = [q.new_empty(q.shape), lse][: 1 + call.return_lse]
    elif core.resharded:
        results = attend_blocks(stage, q, k, v, options, **gates)
    elif core.context == "none":
        results = stage.local(q, k, v, options.for_queries(core.rows), **gates)
    else:
        results = stage.across(q, k, v, lambda _: options.for_queries(core.rows), schedule.keys)
    del q, k, v, gates, gate_values
    return _deliver(given, core, results)


def _deliver(call: Call, core: _core.Schedule, results: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Brings the results to their tokens' rank, contiguous in the caller's layout."""
    out, lse = _ops._empty_results(call.q, call.layout, None, call.return_lse)
    targets = [out if call.layout == "NHD" else out.transpose(1, 2)]
    if call.return_lse:
        targets.append(lse.transpose(1, 2)[..., None])
    for result, target in zip(results, targets, strict=True):
        if core.ulysses:
            group = call.mesh._groups["ulysses"]
            _ulysses.restore(group, result, core.heads.q, core.q_tokens, target)
        elif target is out and result.is_contiguous():
            out = result
        else:
            _wire.copy(target, result)
    return out, lse


def _from_schema(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, replicated_k, replicated_v, gate, fine_gate = arguments[:7]
    (mask, kv_lengths, sinks), pattern = arguments[7:10], arguments[10:14]
    mesh, q_shards, kv_shards, layout = arguments[14:18]
    method, amount, sizes, grid = arguments[18:22]
    recipe, scale, causal, window, softcap, backend, return_lse, scheme = arguments[22:]
    quant, sparse = from_recipe(recipe), from_mode(method, amount, sizes, pattern)
    window = window and tuple(window)
    options = Options(
        quant, sparse, scale, causal, window, mask, kv_lengths, softcap, sinks, grid, backend
    )
    shards = (q_shards and tuple(q_shards), kv_shards and tuple(kv_shards))
    tensors = (q, k, v, replicated_k, replicated_v, gate, fine_gate)
    return run(Call(*tensors, MESHES[mesh], *shards, scheme, layout, return_lse, options), {})


_operator = define_ordered(
    "parallel_attention(Tensor q, Tensor k, Tensor v, Tensor? replicated_k, Tensor? replicated_v,"
    " Tensor? gate, Tensor? fine_gate, Tensor? mask, Tensor? kv_lengths, Tensor? sinks,"
    " Tensor? blocks, Tensor? indices, Tensor? k_summary, Tensor? v_summary, str mesh,"
    f" SymInt[]? q_shards, SymInt[]? kv_shards, str layout, {_ops._MODE}, str? recipe,"
    " float? scale, bool causal, SymInt[]? window, float? softcap, str backend, bool return_lse,"
    " str scheme) -> (Tensor, Tensor)",
    _from_schema,
    lambda q, *rest: _ops._empty_results(q, rest[16], None, rest[-2]),
)


def dispatch(call: Call, started: Started) -> tuple[Tensor, Tensor]:
    """`run`, as one operator if the compiler, autograd or anything else is tracing."""
    options = call.options
    tensors = (
        *(call.q, call.k, call.v, call.replicated_k, call.replicated_v, call.gate, call.fine_gate),
        *(options.mask, options.kv_lengths, options.sinks, *to_pattern(options.sparse)),
    )
    if _ops.can_bypass(*tensors):
        return run(call, started)
    for exchange in started.values():
        exchange.wait()
    mode, *settings = call.settings().values()
    where = (call.mesh._name, call.q_shards, call.kv_shards, call.layout)
    out, lse = _operator(*tensors, *where, *mode, *settings)
    return out, lse
