"""The context stage, in which a rank attends to keys that other ranks hold.

A stage returns its results as NHD tensors: the output, and if asked for the LSE, with one channel.
It takes Q, K and V as they now are, and every other argument from a `Call`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fovea import _core, _launch
from fovea._call import Call
from fovea._stages import merge
from fovea.parallel import _wire
from fovea.parallel._group import Group
from fovea.parallel._mesh import Mesh
from fovea.parallel._narrow import for_keys, mask_for
from fovea.parallel._shard import Schedule, stand_in

#: The call for the queries that a rank attends with, given those queries.
ForQueries = Callable[[Tensor], Call]
Part = tuple[Tensor, Tensor]

#: Partial results kept before they are merged. More cost memory, and fewer cost passes over it.
_MAX_PARTS = 4


def _size(span: _core.Range) -> int:
    return span.stop - span.start


def _results(out: Tensor, lse: Tensor | None) -> list[Tensor]:
    return [out] if lse is None else [out, lse.transpose(1, 2)[..., None]]


@dataclass(frozen=True)
class Stage:
    """What stays the same from the Ulysses exchange to its inverse."""

    mesh: Mesh
    schedule: Schedule
    #: The replicated keys and values of this rank's heads, or nothing.
    replicated: Sequence[Tensor]
    return_lse: bool

    @property
    def group(self) -> Group:
        """All the members of the stage."""
        return self.mesh._groups["context" if self.schedule.core.ulysses else "sequence"]

    def local(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> list[Tensor]:
        """Attention over the keys at hand, into a tensor that is ready to send."""
        core = self.schedule.core
        if self.replicated:
            own = [x[:, core.replicated.start : core.replicated.stop] for x in self.replicated]
            k, v = (
                (torch.cat(pair, 1) for pair in zip(own, (k, v), strict=True))
                if k.shape[1]
                else own
            )
        wants_lse = self.return_lse or len(core.q_sources) > 1
        out = _wire.empty(q) if core.ulysses or core.context != "none" else q.new_empty(q.shape)
        return _results(*_launch.attention(call.replace(q=q, k=k, v=v), None, wants_lse, out))

    def across(self, q: Tensor, k: Tensor, v: Tensor, fit: ForQueries, keys: int) -> list[Tensor]:
        """Attention over every member's keys, of which there are `keys` with the replicated."""
        if self.schedule.core.context == "ring":
            return self._ring(q, k, v, fit(q), keys)
        return self._grid(q, k, v, fit, keys)

    def _grid(self, q: Tensor, k: Tensor, v: Tensor, fit: ForQueries, keys: int) -> list[Tensor]:
        """Attention2D (arXiv 2503.15758). With one column it is an all-gather of K and V."""
        core, groups = self.schedule.core, self.mesh._groups
        row, column = groups["row"], groups["column"] if core.context == "attn2d" else self.group
        q_spans, kv_spans = core.q_spans, core.kv_spans
        queries = [_size(q_spans[member]) for member in core.q_sources]
        spans = [kv_spans[member] for member in core.kv_sources]
        q_transfer = row.all_gather(_wire.to_rows(q), queries) if len(queries) > 1 else None
        gathers_keys = len(spans) > 1 or core.context == "all_gather"
        kv = _wire.join(k, v) if gathers_keys else None
        # Two process groups may not have work in flight at once.
        if q_transfer:
            q = q_transfer.wait().transpose(0, 1)
        kv_transfer = None if kv is None else column.all_gather(kv, [_size(s) for s in spans])
        first = core.q_sources[0] == core.place
        call = for_keys(fit(q), [core.replicated, *spans], keys, sinks=first)
        if kv_transfer:
            k, v = _wire.split(kv_transfer.wait(), [k.shape[2]] * 2)
        results = self.local(q, k, v, call)
        if len(queries) == 1:
            return results
        own = [queries[row.index]] * len(queries)
        transfers = [row.all_to_all(_wire.to_rows(x), queries, own) for x in results]
        outs, lses = (transfer.wait().split_with_sizes(own) for transfer in transfers)
        parts = [
            (a.transpose(0, 1), b[..., 0].permute(1, 2, 0)) for a, b in zip(outs, lses, strict=True)
        ]
        return self._finish(parts, q.dtype)

    def _ring(self, q: Tensor, k: Tensor, v: Tensor, call: Call, keys: int) -> list[Tensor]:
        """Ring attention (arXiv 2310.01889). Each block moves on while it is attended to."""
        core = self.schedule.core
        spans = [core.kv_spans[member] for member in core.kv_sources]
        steps = [for_keys(call, [span], keys, sinks=i == 0) for i, span in enumerate(spans)]
        steps[:-1] = [step.replace(shares_gpu=True) for step in steps[:-1]]
        if core.prepared:
            headers = ring_headers(self.schedule, k, call)
            sizes = [_launch.read_header(header).nbytes for header in headers]
            block = _launch.prepare(steps[0].replace(k=k, v=v), headers[0])
        else:
            sizes, block = [_size(span) for span in spans], _wire.join(k, v)
        parts: list[Part] = []
        for step, own in enumerate(steps):
            transfer = self.group.pass_on(block, sizes[step + 1]) if step + 1 < len(steps) else None
            if len(parts) >= _MAX_PARTS:
                parts = [merge(*zip(*parts, strict=True))]
            if core.prepared:
                # The block has the keys' mask and lengths in it.
                rest = own.replace(q=q, k=None, v=None, mask=None, kv_lengths=None, quant=None)
                parts.append(_launch.attend(rest, block, headers[step]))
            else:
                parts.append(_partial(q, _wire.split(block, [k.shape[2]] * 2), own))
            if step == 0 and self.replicated:
                text = for_keys(call, [core.replicated], keys, sinks=False)
                parts.append(_partial(q, self.replicated, text.replace(shares_gpu=True)))
            if transfer:
                block = transfer.wait()
        return self._finish(parts, q.dtype)

    def _finish(self, parts: Sequence[Part], dtype: torch.dtype) -> list[Tensor]:
        out, lse = merge(*zip(*parts, strict=True), dtype=dtype)
        return _results(out, lse if self.return_lse else None)


def _partial(q: Tensor, kv: Sequence[Tensor], call: Call) -> Part:
    k, v = kv
    out, lse = _launch.attention(call.replace(q=q, k=k, v=v), torch.float32, return_lse=True)
    assert lse is not None
    return out, lse


def ring_headers(schedule: Schedule, k: Tensor, call: Call) -> list[str]:
    """The header of the prepared keys at each step, so that none is read from the device."""
    core = schedule.core
    headers = []
    for member in core.kv_sources:
        span = core.kv_spans[member]
        keys = stand_in(k, _size(span), _size(core.heads.kv[core.member]))
        step = call.replace(k=keys, v=keys, mask=mask_for(call, 3, [span]))
        headers.append(_launch.plan_prepare(step))
    return headers
