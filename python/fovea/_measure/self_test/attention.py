"""The inputs of `fovea info --check`, and their answers in float64.

Both are made on the host, so that every device sees the same inputs and none marks its own work.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import fovea
from fovea import Sage
from fovea._measure import sparse_check
from fovea._measure.jobs import Job
from fovea._measure.modes import EXACT, Mode, Settings
from fovea._measure.problem import Problem

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_HEAD_DIMS = (64, 128, 256)
#: Only exact, dense attention goes this far.
_WIDEST_HEAD = 512
_VARIANTS: dict[str, str | None] = {
    "plain": None,
    "causal with key lengths": None,
    "paged": None,
    "small pages": None,
    "dense mask": None,
    "VSA": "vsa",
    "SLA": "sla",
    "SOL": "sol",
    "clustered": "clustered",
    "skip-softmax": "skip",
}

_BATCH, _HEADS, _KV_HEADS = 2, 2, 1
#: More than one tile of queries, and keys enough to wrap the deepest pipeline. Both end ragged.
_QUERIES, _KEYS = 203, 901
#: The second leaves the first causal rows with no key.
_LENGTHS = (838, 131)
_GRID = (5, 9, 13)
_SINK = (500, 570)
#: The second are looked up key by key.
_PAGE_SIZES = {"paged": 16, "small pages": 5}
#: At 1, FP8 scores with FP8 values come so close to the 8-bit bound that chance could pass it.
_QUERY_SPREAD = 0.5

_BLOCK, _SKIP_TILE = 64, 128
#: How far every other tile of keys scores below the rest. With the threshold halfway, noise cannot
#: change which are skipped, and yet they weigh enough for an exact kernel that keeps them to fail.
_SKIP_GAP = 4.0


@dataclass(frozen=True)
class Case:
    dtype: str
    head_dim: int
    variant: str

    def __str__(self) -> str:
        return f"{self.dtype}, head size {self.head_dim}, {self.variant}"

    def modes(self) -> list[Mode]:
        """Every arithmetic. The dtypes split the two ends of `k_block` between them."""
        if self.head_dim == _WIDEST_HEAD or self.variant == "small pages":
            return [EXACT]
        k_block = None if self.dtype == "bf16" else 1
        return [EXACT] + [
            Mode(f"{qk} Q and K, {pv} V", Sage(qk=qk, pv=pv, k_block=k_block))
            for qk in ("int8", "fp8")
            for pv in ("fp8", "16bit")
        ]

    def make(self) -> "Sample":
        generator = torch.Generator().manual_seed(0)

        def noise(tokens: int, heads: int) -> Tensor:
            shape = (_BATCH, tokens, heads, self.head_dim)
            return torch.randn(shape, generator=generator).to(DTYPES[self.dtype])

        mode = Mode(self.variant, None, _VARIANTS[self.variant])
        is_square = (method := mode.method()) and method._reads_tokens
        queries, keys = [math.prod(_GRID)] * 2 if is_square else (_QUERIES, _KEYS)
        q = _QUERY_SPREAD * noise(queries, _HEADS)
        k, v = noise(keys, _KV_HEADS), noise(keys, _KV_HEADS)
        problem, settings, lengths, routes = Problem(q, k, v), Settings(), None, None
        match self.variant:
            case "causal with key lengths" | "paged" | "small pages":
                problem, lengths = replace(problem, causal=True), _LENGTHS
                for item, length in enumerate(lengths):
                    k[item, length:] = v[item, length:] = math.nan
            case "dense mask":
                mask = torch.rand(_BATCH, _HEADS, queries, keys, generator=generator) < 0.7
                problem = replace(problem, mask=mask)
            case "VSA":
                gates = {name: noise(queries, _HEADS) for name in ("gate", "fine_gate")}
                problem, settings = replace(problem, grid=_GRID), Settings(0.6, gates=gates)
            case "SLA":
                settings = Settings(0.6)
            case "clustered":
                problem, settings = replace(problem, sink=_SINK), Settings(density=0.4)
            case "skip-softmax":
                q[..., 0] = size = self.head_dim**0.25
                k[..., 0] = -_SKIP_GAP * size * _is_low(torch.arange(keys))[:, None]
                settings = Settings(skip_factor=keys * math.exp(-_SKIP_GAP / 2))
                kept = ~_is_low(torch.arange(0, keys, _BLOCK))
                routes = kept.expand(_BATCH, _HEADS, math.ceil(queries / _BLOCK), -1)
        return Sample(Job(problem, mode, settings), lengths, _PAGE_SIZES.get(self.variant), routes)


CASES = [Case(*each) for each in itertools.product(DTYPES, _HEAD_DIMS, _VARIANTS)]
CASES += [Case(dtype, _WIDEST_HEAD, kind) for dtype in DTYPES for kind in ("plain", "small pages")]


def _is_low(keys: Tensor) -> Tensor:
    return keys // _SKIP_TILE % 2 == 1


def _attend_paged(
    page: int, out: Tensor, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, **options: Any
) -> None:
    """`fovea.attention`, with the keys and values in pages that run backwards."""
    padding = (0, 0, 0, 0, 0, -_KEYS % page)
    k, v = (pad(x.cpu(), padding).flatten(0, 1).unflatten(0, (-1, page)).flip(0) for x in (k, v))
    table = torch.arange(len(k), dtype=torch.int32).flip(0).view(_BATCH, -1)
    offsets = _QUERIES * torch.arange(_BATCH + 1, dtype=torch.int32)
    k, v, table, offsets = (x.to(q.device) for x in (k, v, table, offsets))
    options |= {"max_q_len": _QUERIES, "max_kv_len": _KEYS, "out": out.flatten(0, 1)}
    fovea.paged_attention(q.flatten(0, 1), k, v, table, kv_lengths, offsets, **options)


@dataclass
class Sample:
    """A case's exact call, on the host."""

    job: Job
    lengths: tuple[int, ...] | None
    page_size: int | None
    #: Those that a sparse mode must choose, where the input decides them.
    routes: Tensor | None
    _answer: Tensor | None = field(default=None, init=False)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Those of `fovea.attention`."""
        arguments = dict(self.job.arguments)
        if self.lengths:
            arguments["kv_lengths"] = torch.tensor(self.lengths, dtype=torch.int32)
        return {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
        }

    def attend(self, out: Tensor, **arguments: Any) -> None:
        if self.page_size:
            _attend_paged(self.page_size, out, **arguments)
        else:
            fovea.attention(**arguments, out=out)

    def answer(self, device: torch.device) -> Tensor:
        """The float64 result. A sparse one follows the blocks that `device` first chose."""
        if self._answer is None:
            self._answer = self._compute(device)
        return self._answer

    def _compute(self, device: torch.device) -> Tensor:
        problem = self.job.problem
        q, k, v = problem.q, problem.k, problem.v
        rows = problem.sample_rows(0)
        if self.lengths:
            items = [
                replace(problem, q=q[None, b], k=k[None, b, :length], v=v[None, b, :length])
                for b, length in enumerate(self.lengths)
            ]
            return torch.cat([item.reference(rows) for item in items])
        if self.job.sparse is None:
            return problem.reference(rows)
        there = {"q": q.to(device), "k": k.to(device)}
        routes = self.job.routes(**there).cpu() if self.routes is None else self.routes
        return sparse_check.reference(self.job, routes, rows, **there)
