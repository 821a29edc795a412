"""A call site whose sequence is sharded over ranks.

It runs fovea's kernels as configured. The tuner has no say, so the ranks cannot disagree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fovea import _launch, parallel
from fovea._attention import explain
from fovea.integrations._choice import Choice, fit
from fovea.integrations._log import Entry
from fovea.integrations._site import SPECS, Gates, Site, active_log, credit, to_tokens
from fovea.parallel._ordered import define_ordered
from fovea.tuning import Candidate

Maker = Callable[[], Tensor]


def attend(site: Site, makers: Sequence[Maker], mask: Tensor | None, gates: Gates) -> Tensor:
    """`makers` compute this rank's Q, K and V."""
    assert site.shards is not None
    rest = (mask, *gates, site.key, site.grid, site.sink, *site.shards)
    if torch.compiler.is_compiling():
        out: Tensor = _attend(*(make() for make in makers), *rest)
        return out
    return _run(makers, *rest, site)


def _run(
    makers: Sequence[Maker],
    mask: Tensor | None,
    gate: Tensor | None,
    fine_gate: Tensor | None,
    key: str,
    grid: Sequence[int] | None,
    sink: Sequence[int] | None,
    q_shards: Sequence[int],
    kv_shards: Sequence[int],
    site: Site | None = None,
) -> Tensor:
    log, spec = active_log(key), SPECS[key]
    assert log.mesh is not None
    sides, span = to_tokens(grid, sink)
    quant, sparse = spec.setting.quant, spec.setting.sparse
    options: dict[str, Any] = {
        "q_shards": q_shards,
        "kv_shards": kv_shards,
        "quant": quant,
        "sparse": sparse and fit(sparse, sides, span)[0],
        "grid": sides,
        "mask": mask,
        "gate": gate,
        "fine_gate": fine_gate,
    }
    sources: list[Any] = list(map(functools.cache, makers))
    is_async = log.is_async and site is not None
    kind = (log.phase, key, log.batch, *q_shards, *kv_shards, sides, span, is_async)
    given = sources if is_async else [make() for make in sources]
    if (entry := log.entries.get(kind)) is None:
        plan = parallel.explain(given[0], given[1], given[2], log.mesh, **options)
        q, k, v = (make() for make in sources)
        choice = Choice(Candidate(explain(q, k, v).backend, quant), plan.reason, sparse)
        shape = (len(q), sum(q_shards), sum(kv_shards), q.shape[2], q.shape[3])
        scheme = plan.scheme + (f" ({plan.form})" if plan.form else "")
        entry = Entry(spec.role, log.phase, shape, q.device, choice, scheme, plan.bytes_sent)
        log.entries[kind] = entry
    credit(entry, log, key, site)
    call = functools.partial(parallel.attention, given[0], given[1], given[2], log.mesh, **options)
    return entry.measure(call)


_attend = define_ordered(
    "model_exchange(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate, Tensor? fine_gate,"
    " str key, SymInt[]? grid, SymInt[]? sink, SymInt[] q_shards, SymInt[] kv_shards) -> Tensor",
    lambda q, k, v, *rest: _run((lambda: q, lambda: k, lambda: v), *rest),
    lambda q, *rest: _launch.empty_output(q, None),
)
