"""A call site whose sequence is sharded over ranks.

It runs fovea's kernels. The ranks add up their times and their errors, so they choose alike.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fovea import _launch, _ops, parallel, tuning
from fovea._attention import explain
from fovea.config._policy import Setting
from fovea.integrations._runtime import guard, guarded, race
from fovea.integrations._runtime.choice import Choice, Gates, label
from fovea.integrations._runtime.log import Entry
from fovea.integrations._runtime.site import Ranks, Site, caller, tagged, to_tokens
from fovea.tuning import Candidate

Maker = Callable[[], Tensor]


def attend(site: Site, makers: Sequence[Maker], mask: Tensor | None, gates: Gates) -> Tensor:
    """`makers` compute this rank's Q, K and V."""
    assert site.shards is not None
    rest = (mask, *gates, site.key, site.grid, site.sink, *site.shards)
    if torch.compiler.is_compiling():
        out: Tensor = _attend(site.tag, *(make() for make in makers), *rest)
        return out
    return _run(site, makers, *rest, may_overlap=True)


def _run(
    site: Site | None,
    makers: Sequence[Maker],
    mask: Tensor | None,
    gate: Tensor | None,
    fine_gate: Tensor | None,
    key: str,
    grid: Sequence[int] | None,
    sink: Sequence[int] | None,
    q_shards: Sequence[int],
    kv_shards: Sequence[int],
    *,
    may_overlap: bool = False,
) -> Tensor:
    who = caller(site, key)
    sides, span = to_tokens(grid, sink)
    options = {"q_shards": tuple(q_shards), "kv_shards": tuple(kv_shards), "grid": sides}
    tensors = {"mask": mask, "gate": gate, "fine_gate": fine_gate}
    assert site is not None and site.ranks is not None
    is_async = site.ranks.is_async and may_overlap
    return guarded.attend(
        who, _Sharded(site.ranks, makers, options | tensors, span, is_async=is_async)
    )


class _Sharded:
    def __init__(
        self,
        ranks: Ranks,
        makers: Sequence[Maker],
        options: dict[str, Any],
        sink: tuple[int, int] | None,
        *,
        is_async: bool,
    ) -> None:
        self.mesh, self.device, self.options, self.sink = ranks.mesh, ranks.device, options, sink
        self.makers: list[Any] = list(map(functools.cache, makers))
        q, k, v = self.makers if is_async else (make() for make in self.makers)
        self.arguments = (q, k, v, self.mesh)
        lengths = (options["q_shards"], options["kv_shards"])
        self.kind = (ranks.batch, lengths, options["grid"], sink, is_async)

    def entry(self, caller: guarded.Caller, setting: Setting, *, must_be_exact: bool) -> Entry:
        q, k, v = (make() for make in self.makers)
        backend, sparse, why = explain(q, k, v).backend, setting.sparse, ""
        if sparse is not None:
            sparse, why = sparse._fit(self.options["grid"], self.sink)
        choice = Choice(Candidate(backend, setting.quant), why, sparse)
        if setting.kernel == "auto":
            choice = self._fastest(choice, may_be_dense=bool(caller.spec.limits.sparse))
        plan = parallel.explain(*self.arguments, **self._options(choice))
        queries, keys = (sum(self.options[name]) for name in ("q_shards", "kv_shards"))
        shape = (len(q), queries, keys, q.shape[2], q.shape[3])
        scheme = plan.scheme + (f" ({plan.form})" if plan.form else "")
        about = (caller.spec.role, caller.log.phase, shape, choice.because(plan.reason))
        return Entry(*about, caller.spec.limits, scheme, plan.bytes_sent)

    def _fastest(self, choice: Choice, *, may_be_dense: bool) -> Choice:
        """On some GPUs 8 bits are the slower."""
        kernels = dict.fromkeys((choice.candidate, replace(choice.candidate, quant=None)))
        choices = [replace(choice, candidate=kernel) for kernel in kernels]
        if may_be_dense and choice.sparse is not None:
            why = f"dense: {label(choice.sparse)} is no faster"
            choices += [Choice(kernel, why) for kernel in kernels]
        if len(choices) == 1 or not tuning.can_tune():
            return choices[-1]
        calls = [functools.partial(self.run, each) for each in choices]
        ms = torch.tensor(race.times(calls, self.device), device=self.device)
        self._add_ranks(ms)
        return choices[race.winner(ms.tolist())].because("fastest, timed here")

    def _options(self, choice: Choice) -> dict[str, Any]:
        grid = None if choice.sparse is None else self.options["grid"]
        chosen = {"quant": choice.candidate.quant, "sparse": choice.sparse, "grid": grid}
        return self.options | chosen

    def run(self, choice: Choice) -> Tensor:
        out: Tensor = parallel.attention(*self.arguments, **self._options(choice))
        return out

    def density(self, choice: Choice) -> None:
        return None

    def errors(self, choice: Choice, out: Tensor, turn: int) -> guard.Errors:
        """Each rank gives some of its own rows."""
        (q, k, v), lengths = (make() for make in self.makers), self.options["q_shards"]
        samples = [guard.sample(n, turn, -(-guard.ROWS // len(lengths))) for n in lengths]
        starts = itertools.accumulate(lengths, initial=0)
        picks = [
            range(start, start + length)[rows]
            for start, length, rows in zip(starts, lengths, samples, strict=False)
        ]
        every = torch.tensor([*itertools.chain(*picks)], device=q.device)
        own = samples[self.mesh.sequence_rank]
        attention = functools.partial(
            parallel.attention,
            *(q[:, own].contiguous(), k, v, self.mesh),
            q_shards=list(map(len, picks)),
            kv_shards=self.options["kv_shards"],
            mask=guard.mask_rows(self.options["mask"], every),
            scheme="mesh",
        )
        outs = [out[:, own]]
        if choice.sparse is not None and choice.candidate.quant is not None:
            outs.insert(0, attention(quant=choice.candidate.quant))
        measured = guard.worst_heads(outs, attention(), sum(lengths), self._add_ranks)
        return guarded.to_errors(choice, measured)

    def _add_ranks(self, x: Tensor) -> None:
        dist.all_reduce(x, group=self.mesh.group("sequence"))


_attend = _ops.define_ordered(
    "model_exchange(Tensor? tag, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate,"
    " Tensor? fine_gate, str key, SymInt[]? grid, SymInt[]? sink, SymInt[] q_shards,"
    " SymInt[] kv_shards) -> Tensor",
    lambda tag, q, k, v, *rest: _run(tagged(tag), (lambda: q, lambda: k, lambda: v), *rest),
    lambda tag, q, *rest: _launch.empty_output(q, None),
)
