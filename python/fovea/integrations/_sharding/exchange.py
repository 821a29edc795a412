"""A call site whose sequence is sharded over ranks.

It runs fovea's kernels. The ranks add up their times and their errors, so they choose alike.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fovea import parallel, tuning
from fovea._attention import explain
from fovea.config._policy import Setting
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime import guard, race
from fovea.integrations._runtime.choice import Choice, Gates, label
from fovea.integrations._runtime.guarded import Caller, Work
from fovea.integrations._runtime.log import Entry
from fovea.tuning import Candidate

#: Each rank's share of the queries, and of the keys.
Shares = tuple[tuple[int, ...], tuple[int, ...]]
#: Q, K or V, or what computes it while the one before it is sent.
Source = Tensor | Callable[[], Tensor]


@dataclass
class Ranks:
    """What a sharded call must know before its Q, K and V are computed."""

    mesh: parallel.Mesh
    is_async: bool
    batch: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)


class Sharded(Work):
    def __init__(
        self,
        ranks: Ranks,
        shares: Shares,
        layout: TokenLayout | None,
        sources: Sequence[Source],
        mask: Tensor | None,
        gates: Gates,
    ) -> None:
        self.mesh, self.device, self.queries = ranks.mesh, ranks.device, sum(shares[0])
        self.shares, self.layout = shares, layout or TokenLayout(self.queries)
        self.mask, self.gates = mask, gates
        self.sources: list[Any] = [functools.cache(x) if callable(x) else x for x in sources]
        self.kind = (ranks.batch, shares, layout, callable(sources[0]))

    def _tensors(self) -> list[Tensor]:
        return [x() if callable(x) else x for x in self.sources]

    def entry(self, caller: Caller, setting: Setting, *, must_be_exact: bool) -> Entry:
        q, k, v = self._tensors()
        backend, sparse, why = explain(q, k, v).backend, setting.sparse, ""
        if sparse is not None:
            sparse, why = sparse._fit(self.layout.grid, self.layout.sink)
        choice = Choice(Candidate(backend, setting.quant), why, sparse)
        if setting.kernel == "auto":
            choice = self._fastest(choice, may_be_dense=bool(caller.limits.sparse))
        plan = self._call(parallel.explain, choice)
        shape = (len(q), self.queries, sum(self.shares[1]), q.shape[2], q.shape[3])
        scheme = plan.scheme + (f" ({plan.form})" if plan.form else "")
        about = (caller.place.role, caller.log.phase, shape, choice.because(plan.reason))
        return Entry(*about, caller.limits, scheme, plan.bytes_sent)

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
        ms = self.add_ranks(torch.tensor(race.times(calls, self.device), device=self.device))
        return choices[race.winner(ms.tolist())].because("fastest, timed here")

    def _call(self, function: Callable[..., Any], choice: Choice) -> Any:
        (q_shards, kv_shards), (gate, fine_gate) = self.shares, self.gates
        given: dict[str, Any] = {"q_shards": q_shards, "kv_shards": kv_shards, "mask": self.mask}
        given |= {"gate": gate, "fine_gate": fine_gate, "grid": choice.sparse and self.layout.grid}
        chosen = {"quant": choice.candidate.quant, "sparse": choice.sparse}
        return function(*self.sources, self.mesh, **given, **chosen)

    def run(self, choice: Choice) -> Tensor:
        out: Tensor = self._call(parallel.attention, choice)
        return out

    def sample(self, turn: int) -> tuple[slice, Callable[..., Tensor]]:
        (q, k, v), (lengths, kv_shards) = self._tensors(), self.shares
        samples = [guard.sample(n, turn, -(-guard.ROWS // len(lengths))) for n in lengths]
        starts = itertools.accumulate(lengths, initial=0)
        picks = [
            range(start, start + length)[rows]
            for start, length, rows in zip(starts, lengths, samples, strict=False)
        ]
        every = torch.tensor([*itertools.chain(*picks)], device=q.device)
        own = samples[self.mesh.sequence_rank]
        return own, functools.partial(
            parallel.attention,
            *(q[:, own].contiguous(), k, v, self.mesh),
            q_shards=list(map(len, picks)),
            kv_shards=kv_shards,
            mask=guard.mask_rows(self.mask, every),
            scheme="mesh",
        )

    def add_ranks(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.mesh.group("sequence"))
        return x
