"""With `shares_gpu`, Hopper gives a short call's first queries to a second launch, the tail."""

import math

import pytest
import torch

import fovea
from fovea import _launch
from fovea._call import describe

from ..support import reference
from ..support.modes import assert_result, assert_same_bits, mild

#: Queries and heads that nearly fill one, two and three rounds of 132 tiles of 192 queries.
ROUNDS = [(2100, 11), (4100, 12), (4100, 18), (1153, 36)]


def _hold(multiprocessors):
    for _ in range(multiprocessors):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)


def _check(q, k, v, quant, **options):
    """Through the call that an exact ring makes, and into an output that starts as NaN."""
    call = describe({"q": q, "k": k, "v": v}, layout="NHD", quant=quant, shares_gpu=True, **options)
    plan, out = _launch.plan(call), torch.full_like(q, math.nan)
    if plan.backend == "sm90" and torch.cuda.get_device_properties().multi_processor_count == 132:
        assert "for the first queries" in plan.reason
    result = _launch.attention(call, None, True, out)
    assert_result(result, reference.attention(q, k, v, **options), quant)


def test_attend_takes_it_on_any_backend(random, basic_quant):
    q, k, v = mild(*random.qkv(2, 300, 2, 64, keys=400))
    result = fovea.attend(q, fovea.prepare(k, v, quant=basic_quant), shares_gpu=True)
    assert_result(result, reference.attention(q, k, v), basic_quant)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "heads"), ROUNDS)
def test_rounds(random, basic_quant, queries, heads):
    _check(*mild(*random.qkv(1, queries, heads, 128, keys=4200)), basic_quant)


@pytest.mark.gpu
def test_lengths_masks_and_sinks(random, quant):
    """Whether a tile has 128 queries or 192, these nearly fill their rounds."""
    q, k, v = mild(*random.qkv(3, 4100, 4, 64, keys=3100, kv_heads=2))
    options = {"kv_lengths": random.lengths(3100, 0, 700), "mask": random.keep(3, 1, 1, 3100)}
    _check(q, k, v, quant, sinks=random.normal(4, mean=6, dtype=torch.float32), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 256])
def test_a_dense_mask(random, basic_quant, head_dim):
    q, k, v = mild(*random.qkv(1, 1990, 8, head_dim, keys=2100))
    mask = random.keep(1, 1, 1990, 2100)
    mask[..., :1100, 1024:] = False
    _check(q, k, v, basic_quant, mask=mask)


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True])
def test_bits_do_not_depend_on_what_is_held(random, basic_quant, graphed):
    """The copy that follows the call must wait for both of its launches."""
    q, k, v = random.qkv(1, 4100, 12, 128, keys=9000)
    prepared, graph = fovea.prepare(k, v, quant=basic_quant), torch.cuda.CUDAGraph()

    def run():
        return fovea.attend(q, prepared, shares_gpu=True)[0].clone()

    run()
    with torch.cuda.graph(graph):
        replayed = run()
    for held in (0, 1, 5):
        q.copy_(random.normal(*q.shape))
        _hold(held)
        graph.replay()
        found = replayed if graphed else run()
        torch.cuda.synchronize()
        assert_same_bits(found, run())
