"""The gradients of packed requests, against float64 autograd on each request."""

import math

import pytest
import torch

import fovea

from ..support import gradients
from ..support.gradients import deterministic, leaves
from ..support.packed import offsets_of


@pytest.fixture(autouse=True)
def _trains(device):
    gradients.skip_without_backward(device)


def _check(
    random, queries, keys, head_dim=64, *, lengths=None, margin=0, longest=0, quant=None, **options
):
    """`margin` rows of NaN lie before and after the requests."""
    rows, columns = ([margin + at for at in offsets_of(sizes)] for sizes in (queries, keys))
    shape = (1, rows[-1] + margin, 4, head_dim)
    q, k, v = (x[0] for x in random.qkv(*shape, keys=columns[-1] + margin, kv_heads=2))
    owned, seen = (torch.zeros(len(x), dtype=torch.bool, device=q.device) for x in (q, k))
    owned[rows[0] : rows[-1]] = True
    for start, length in zip(columns, lengths or keys, strict=False):
        seen[start : start + length] = True
    q[~owned], k[~seen], v[~seen] = math.nan, math.nan, math.nan
    inputs = {"q": q, "k": k, "v": v} | (
        {"sinks": options.pop("sinks")} if "sinks" in options else {}
    )

    def call(**learned):
        return fovea.varlen_attention(
            **learned, cu_seqlens_q=random.lengths(*rows), cu_seqlens_k=random.lengths(*columns),
            max_q_len=max(queries), max_kv_len=max(*keys, longest), return_lse=True, quant=quant,
            kv_lengths=lengths and random.lengths(*lengths), **options,
        )  # fmt: skip

    def expected(**learned):
        return gradients.packed(**learned, rows=rows, columns=columns, lengths=lengths, **options)

    d_outputs = random.normal(*q.shape), random.normal(4, len(q), dtype=torch.float32)
    bound = gradients.EXACT if quant is None else gradients.EIGHT_BIT
    found = gradients.check(call, expected, inputs, d_outputs, bound)
    assert not found["q"][~owned].any()
    assert not found["k"][~seen].any()
    assert not found["v"][~seen].any()


@pytest.mark.ragged
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (50, 7)}], ids=str)
@pytest.mark.parametrize("head_dim", [40, 128])
def test_requests(random, head_dim, options):
    _check(random, [70, 0, 1, 200, 33, 128], [130, 20, 300, 65, 0, 128], head_dim, **options)


@pytest.mark.ragged
def test_rows_outside_the_requests_and_keys_past_their_lengths(random, basic_quant):
    lengths = [100, 0, 129]
    _check(random, [70, 9, 150], [130, 20, 300], lengths=lengths, margin=5, quant=basic_quant)


@pytest.mark.cpu
def test_a_loose_bound_on_many_requests(random):
    """Room for all 65,000 keys in each request would take over 100 GB."""
    count = 1000
    q, k, v = leaves(*(x[0] for x in random.qkv(1, count, 2, 128, keys=65 * count)))
    offsets = random.lengths(*range(count + 1)), random.lengths(*range(0, len(k) + 1, 65))

    def results(longest):
        out = fovea.varlen_attention(q, k, v, *offsets, max_q_len=1, max_kv_len=longest)
        return out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))

    for loose, tight in zip(results(len(k)), results(65), strict=True):
        assert loose.equal(tight)


def test_a_loose_bound(random):
    _check(random, [70, 1, 0, 5], [1, 65, 129, 193], longest=2**30)


def test_sinks(random):
    sinks = random.normal(4, mean=3, dtype=torch.float32)
    _check(random, [70, 9, 150], [130, 0, 100], margin=3, sinks=sinks, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_large(random, causal):
    _check(random, [3000, 5, 1111, *[40] * 30], [2500, 4000, 1111, *[77] * 30], 128, causal=causal)


@pytest.mark.parametrize(
    ("rows", "columns", "longest"),
    [
        ([0, 60, 40, 100], [0, 30, 60, 100], 100),
        ([0, 30, 60, 101], [0, 30, 60, 100], 100),
        ([0, 30, 60, 100], [0, 60, 40, 100], 100),
        ([0, 30, 60, 100], [0, 30, 60, 2**30], 100),
        ([0, 10, 90, 100], [0, 30, 60, 100], 50),
        ([0, 30, 60, 100], [0, 10, 90, 100], 50),
    ],
)
def test_bad_offsets_give_nan(random, rows, columns, longest):
    inputs = leaves(*(x[0] for x in random.qkv(1, 100, 2, 64)))
    offsets = random.lengths(*rows), random.lengths(*columns)
    out = fovea.varlen_attention(*inputs, *offsets, max_q_len=longest, max_kv_len=longest)
    dq, _, _ = torch.autograd.grad(out, inputs, torch.ones_like(out))
    assert out.isnan().any()
    assert dq[out.isnan()].isnan().all()


@pytest.mark.parametrize(("offsets", "longest"), [([0], 10), ([4, 4], 0)])
def test_no_request_has_a_token(random, offsets, longest):
    inputs, offsets = leaves(*(x[0] for x in random.qkv(1, 10, 2, 64))), random.lengths(*offsets)
    out = fovea.varlen_attention(*inputs, offsets, offsets, max_q_len=longest, max_kv_len=longest)
    with deterministic():
        assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), inputs))
