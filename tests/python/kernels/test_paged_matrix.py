"""A seeded sample of FlashInfer's tests of paged prefill, at their tolerances and fovea's own.

The axes are those of tests/attention/test_trtllm_gen_attention_prefill.py and
test_attention_sink_blackwell.py in FlashInfer 0.6.18, without NVFP4. A GPU runs each case at full
size, and the CPU with fewer and shorter requests.
"""

import math
from random import Random as Chooser
from typing import NamedTuple

import pytest
import torch

from fovea.compat import trtllm_batch_context_with_kv_cache

from ..support.modes import EIGHT_BIT, EXACT, Random
from ..support.packed import E4M3, Requests

BF16, FP16 = torch.bfloat16, torch.float16
BOTH = [False, True]


class Case(NamedTuple):
    family: str
    #: Requests, page size, KV heads, and query heads to each.
    shape: tuple
    longest_query: int
    longest_prefix: int
    head_dim: int = 128
    #: Of the query and cache, and of the output.
    types: tuple = (BF16, BF16)
    layout: str = "HND"
    causal: bool = True
    sinks: bool = False
    strided: bool = False
    skip: bool = False
    shared: bool = True
    #: Whether a buffer is given, and whether it is returned.
    lse: tuple = (False, False)


_VARIANTS = {"layout": ["HND", "NHD"], "skip": BOTH, "shared": BOTH}
MATRIX = {
    "main": {
        "shape": [
            *[(4, 16, 2, 1), (4, 32, 4, 5), (4, 64, 4, 8)],
            *[(128, 16, 2, 5), (128, 32, 4, 1), (128, 64, 2, 8)],
            *[(256, 16, 4, 8), (256, 32, 2, 8), (256, 64, 4, 1), (256, 64, 4, 5)],
        ],
        "longest_query": [511],
        "longest_prefix": [2047],
        "head_dim": [128, 256],
        "types": [(BF16, BF16), (FP16, FP16), (E4M3, BF16), (E4M3, FP16), (E4M3, E4M3)],
        "causal": BOTH,
        "sinks": BOTH,
        "strided": BOTH,
        **_VARIANTS,
    },
    "long": {
        "shape": [(1, 16, 8, 8)],
        "longest_query": [8192],
        "longest_prefix": [8192],
        "head_dim": [128, 256],
        **_VARIANTS,
    },
    "large-pages": {
        "shape": [(4, page_size, 2, 5) for page_size in (128, 256, 512, 1024)],
        "longest_query": [257],
        "longest_prefix": [1024],
        "shared": BOTH,
    },
    "wide": {
        "shape": [(4, 16, 2, 1), (4, 32, 4, 5), (128, 16, 2, 8)],
        "longest_query": [1, 255, 511],
        "longest_prefix": [511, 2047],
        "head_dim": [512],
        "types": [(BF16, BF16), (FP16, FP16), (E4M3, E4M3), (E4M3, BF16)],
        **_VARIANTS,
    },
    "lse": {
        "shape": [(2, 16, 2, 2)],
        "longest_query": [64],
        "longest_prefix": [128],
        "types": [(FP16, FP16)],
        "lse": [(given, returned) for given in BOTH for returned in BOTH],
    },
    # Every request has the longest length, and both scales are 1.
    "sinks": {
        "shape": [(batch, 32, heads, 32 // heads) for batch in (1, 4, 16) for heads in (8, 32)],
        "longest_query": [32, 128, 1024],
        "longest_prefix": [0],
        "head_dim": [64, 128],
        "types": [(FP16, FP16), (BF16, BF16)],
        "sinks": [True],
    },
}


def _gigabytes(case):
    """Roughly, of inputs, output and workspace."""
    batch, _, kv_heads, group = case.shape
    queries = batch * case.longest_query * kv_heads * group * case.head_dim
    keys = 2 * batch * (case.longest_query + case.longest_prefix) * kv_heads * case.head_dim
    share = 1 if batch <= 16 else 0.55  # of the longest, on average
    if case.types[0] == E4M3:  # which is widened into the workspace
        return (share * ((3 + case.strided) * queries + 2 * keys) + 2 * (queries + keys)) / 1e9
    return share * ((4 + 2 * case.strided) * queries + 4 * keys) / 1e9


def _sample(family, axes):
    """As few cases as hold every value, each small enough to share a GPU."""
    chooser, count = Chooser(family), max(map(len, axes.values()))
    while True:
        columns = [chooser.sample((values * count)[:count], count) for values in axes.values()]
        cases = [
            Case(family, **dict(zip(axes, row, strict=True))) for row in zip(*columns, strict=True)
        ]
        if all(_gigabytes(case) < 2.9 for case in cases):
            return cases


SAMPLE = [case for family, axes in MATRIX.items() for case in _sample(family, axes)]


def test_sample_holds_every_value_of_every_axis():
    for family, axes in MATRIX.items():
        for axis, values in axes.items():
            held = {getattr(case, axis) for case in SAMPLE if case.family == family}
            assert held == set(values), (family, axis)


def _lengths(case, device):
    batch, queries, prefix = case.shape[0], case.longest_query, case.longest_prefix
    if device.type == "cpu":
        batch, queries = min(batch, 3), min(queries, 70)
        prefix = min(prefix, max(200, case.shape[1]))
    chooser = Chooser(batch)
    drawn = [(chooser.randint(1, queries), chooser.randint(0, prefix)) for _ in range(batch - 1)]
    pairs = [(queries, 0)] * batch if case.family == "sinks" else [*drawn, (queries, prefix)]
    return [new for new, _ in pairs], [new + old for new, old in pairs]


class _Normal(Requests):
    """N(0,1) values. Real ones are the stored ones times `scales`."""

    def _draw(self, heads, head_dim, kv_heads, dtype):
        self.scales = []
        for lengths, count in [(self.queries, heads), (self.keys, kv_heads), (self.keys, kv_heads)]:
            drawn = BF16 if dtype == E4M3 else dtype
            x = self.random.normal(sum(lengths), count, head_dim, dtype=drawn)
            largest = torch.linalg.vector_norm(x, math.inf).item()
            self.scales.append(largest / 44.8 if dtype == E4M3 else 1.0)
            yield x.div_(self.scales[-1]).to(dtype)


def _tolerances(case):
    """FlashInfer's relative and absolute ones."""
    if case.family == "sinks" and case.types[0] == FP16:
        return 1e-3, 2e-3
    if case.types[0] == E4M3:
        return (5e-2, 7e-2) if case.types[1] == E4M3 else (4e-2, 6e-2)
    return 1e-2, 1e-2


def _name(case):
    types = "-".join(str(dtype).removeprefix("torch.") for dtype in case.types)
    return f"{case.family}-{'x'.join(map(str, case.shape))}-d{case.head_dim}-{types}"


@pytest.mark.parametrize("case", SAMPLE, ids=_name)
def test_case(device, case, returns_memory):
    random = Random(device, seed=SAMPLE.index(case))
    _, page_size, kv_heads, group = case.shape
    dtype, out_dtype = case.types
    heads, lengths = kv_heads * group, _lengths(case, device)
    requests = _Normal(random, *lengths, heads, case.head_dim, kv_heads=kv_heads, dtype=dtype)
    if case.strided:
        doubled = requests.q.view(torch.uint8).repeat(1, 1, 2).view(dtype)
        requests.q = doubled[..., : case.head_dim]
    given = requests.paged(page_size, layout=case.layout, separate=not case.shared)

    q_scale, k_scale, v_scale = requests.scales
    o_scale = Chooser(0).uniform(0.5, 1) if out_dtype == E4M3 else 1.0
    scale = 1.0 if case.family == "sinks" else q_scale * k_scale / math.sqrt(case.head_dim)
    scales = [scale, v_scale / o_scale]
    if dtype == E4M3:
        scales = [torch.tensor([x], device=device) for x in scales]
    sinks = 5 * torch.rand(heads, generator=torch.Generator().manual_seed(0)).to(device)
    options = {"causal": case.causal, "sinks": sinks if case.sinks else None}
    lse_given, lse_returned = case.lse
    lse = torch.full(requests.q.shape[:2], math.nan, device=device) if lse_given else None

    out = trtllm_batch_context_with_kv_cache(
        requests.q,
        (given.pop("k_cache"), given.pop("v_cache")),
        torch.empty(0, device=device),
        given["block_table"],
        given["kv_lengths"],
        given["max_q_len"],
        given["max_kv_len"],
        *scales,
        len(requests.keys),
        given["cu_seqlens_q"],
        random.lengths(*requests.k_offsets),
        out_dtype=out_dtype,
        kv_layout=case.layout,
        skip_softmax_threshold_scale_factor=1e-30 if case.skip else None,
        uses_shared_paged_kv_idx=case.shared,
        lse=lse,
        return_lse=lse_returned,
        **options,
    )
    if lse_returned:
        assert lse is None or out[1] is lse
        out, lse = out
    assert (out.dtype, out.shape) == (out_dtype, requests.q.shape)
    if lse is not None:
        expected = requests.expected(scale=scale, **options)[1].T / math.log(2)
        torch.testing.assert_close(lse.double(), expected, rtol=1e-3, atol=1e-3)

    # Piece by piece, to bound the memory, and with one synchronisation at the end.
    rtol, atol = _tolerances(case)
    totals = torch.zeros(3, dtype=torch.float64, device=device)
    for request, count in enumerate(requests.queries):
        for rows in torch.arange(count, device=device).split(512):
            expected = requests.expected_of(request, rows=rows, scale=scale, **options)[0] * v_scale
            own = out[requests.rows(request)].view(torch.uint8)[rows].view(out_dtype)
            wrong = (own.double() * o_scale - expected).abs()
            failed = ~(wrong <= atol + rtol * expected.abs())
            totals += torch.stack([failed.sum(), wrong.square().sum(), expected.square().sum()])
    failed, squared_error, squared_size = totals.tolist()
    assert failed <= 1e-7 * out.numel()
    # Most outputs are smaller than those tolerances.
    bounds = EIGHT_BIT if out_dtype == E4M3 else EXACT
    assert math.sqrt(squared_error / squared_size) <= bounds.overall
