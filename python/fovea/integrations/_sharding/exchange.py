"""A call site whose sequence is sharded over ranks.

It runs fovea's kernels. The ranks add up their times and their errors, so they choose alike.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fovea import parallel
from fovea._attention import explain
from fovea.config._policy import Setting
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime import guard
from fovea.integrations._runtime.choice import Choice, Gates, Work, label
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


@dataclass
class Sharded(Work):
    ranks: Ranks
    shares: Shares
    layout: TokenLayout | None
    sources: Sequence[Source]
    mask: Tensor | None
    gates: Gates

    def __post_init__(self) -> None:
        self.mesh, self.device = self.ranks.mesh, self.ranks.device
        self.queries = sum(self.shares[0])
        self.sources = [functools.cache(x) if callable(x) else x for x in self.sources]
        self.kind = (self.ranks.batch, self.shares, self.layout, callable(self.sources[0]))

    def _tensors(self) -> list[Tensor]:
        return [x() if callable(x) else x for x in self.sources]

    def shape(self) -> tuple[int, ...]:
        batch, _, heads, size = self._tensors()[0].shape
        return batch, self.queries, sum(self.shares[1]), heads, size

    def choose(self, setting: Setting, *, may_be_dense: bool, must_be_exact: bool) -> Choice:
        q, k, v = self._tensors()
        kernel = Candidate(explain(q, k, v).backend, setting.quant)
        sparse, why, layout = setting.sparse, "", self.layout or TokenLayout(self.queries)
        if sparse is not None:
            sparse, why = sparse._fit(layout.grid, layout.sink, layout.videos)
        choices = Choice(kernel, why, sparse).precisions()
        if may_be_dense and sparse is not None:
            choices += Choice(kernel, f"dense: {label(sparse)} is no faster").precisions()
        choice = self.fastest(choices) if setting.kernel == "auto" else choices[0]
        plan = self._call(parallel.explain, choice)
        scheme = plan.scheme + (f" ({plan.form})" if plan.form else "")
        return replace(choice.because(plan.reason), scheme=scheme, bytes_sent=plan.bytes_sent)

    def _call(self, function: Callable[..., Any], choice: Choice) -> Any:
        (q_shards, kv_shards), (gate, fine_gate) = self.shares, self.gates
        grid = self.layout.grid if self.layout and choice.sparse else None
        given: dict[str, Any] = {"q_shards": q_shards, "kv_shards": kv_shards, "mask": self.mask}
        given |= {"gate": gate, "fine_gate": fine_gate, "grid": grid}
        chosen = {"quant": choice.candidate.quant, "sparse": choice.sparse}
        return function(*self.sources, self.mesh, **given, **chosen)

    def run(self, choice: Choice) -> Tensor:
        out: Tensor = self._call(parallel.attention, choice)
        return out

    def sample(self, turn: int) -> tuple[slice, Callable[..., Tensor]]:
        (q, k, v), (lengths, kv_shards) = self._tensors(), self.shares
        samples = [guard.sample(n, turn, -(-guard.ROWS // len(lengths))) for n in lengths]
        runs = torch.arange(self.queries, device=q.device).split_with_sizes(lengths)
        picks = [run[rows] for run, rows in zip(runs, samples, strict=True)]
        own = samples[self.mesh.sequence_rank]
        return own, functools.partial(
            parallel.attention,
            *(q[:, own].contiguous(), k, v, self.mesh),
            q_shards=list(map(len, picks)),
            kv_shards=kv_shards,
            mask=guard.mask_rows(self.mask, torch.cat(picks)),
            scheme="mesh",
        )

    def add_ranks(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.mesh.group("sequence"))
        return x
