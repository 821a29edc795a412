"""Sparse attention under torch.compile, in CUDA graphs and on side streams."""

import math

import pytest
import torch

import fovea

from ..support.modes import assert_same_bits
from ..support.sparse_methods import (
    METHODS,
    Pattern,
    assert_same_routes,
    block_means,
    check,
    make_inputs,
    make_method,
    random_pattern,
    tiered,
    to_bits,
    to_bsr,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.usefixtures("fresh_compiler"),
]

every_method = pytest.mark.parametrize("name", METHODS)
GRID = (7, 11, 13)


def _traced(function, **options):
    """Everything but code generation, which is slow and never looks inside an operator."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@every_method
def test_compiled_call_with_settings_from_outside(random, name):
    def call(q, k, v, given):
        return fovea.attention(q, k, v, quant=fovea.Sage(), **given)

    compiled = _traced(call)
    for grid in [(3, 9, 10), (5, 7, 9)]:  # the second makes the changed sizes dynamic
        inputs = make_inputs(name, random, 1, math.prod(grid), 2, 64)
        given = make_method(name, random, *inputs, grid).arguments()
        assert_same_bits(compiled(*inputs, given), call(*inputs, given))


def _every_method_in_one_graph(q, k, v, gate, block_mask, bsr, bits, means):
    grid = (5, 9, q.shape[1] // 45)
    summaries = {"k_summary": means[0], "v_summary": means[1]}
    calls = [
        {"sparse": fovea.Vsa(0.7), "grid": grid, "gate": gate, "fine_gate": v},
        {"sparse": fovea.Sol(0.5, "exact", token_order="morton"), "grid": grid},
        {"sparse": fovea.Sol(sink=(0, 77)), "quant": fovea.Sage()},
        {"sparse": fovea.Clustered(0.3, [(0, 77), (400, 410)]), "quant": fovea.Sage()},
        {"sparse": fovea.SkipSoftmax(200.0), "causal": True},
        {"sparse": fovea.BlockSparse(block_mask, 128), "quant": fovea.Sage()},
        {"sparse": fovea.BlockSparse.from_bsr(*bsr, 128, **summaries)},
    ]
    outs = [fovea.attention(q, k, v, **options) for options in calls]
    sparse = fovea.BlockSparse.from_bits(bits, 128)
    return [*outs, *fovea.attention(q, k, v, sparse=sparse, return_lse=True)]


@pytest.mark.parametrize("how", ["inductor", "dynamic"])
def test_settings_made_inside_one_graph(random, how):
    if how == "inductor":
        compiled, lengths = torch.compile(_every_method_in_one_graph, fullgraph=True), [450, 450]
    else:
        compiled, lengths = _traced(_every_method_in_one_graph, dynamic=True), [450, 585]
    for tokens in lengths:
        q, k, v = tiered(random, 1, tokens, 2, 64)
        block_mask = random_pattern(random, q, k, 128)
        patterns = (block_mask, to_bsr(block_mask), to_bits(block_mask), block_means(k, v, 128))
        inputs = (q, k, v, random.normal(*q.shape), *patterns)
        results = compiled(*inputs)
        for result, expected in zip(results, _every_method_in_one_graph(*inputs), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.gpu
def test_reduce_overhead(random, basic_quant):
    def call(q, k, v):
        tiled = fovea.attention(q, k, v, sparse=fovea.Vsa(0.7), grid=GRID, quant=basic_quant)
        return fovea.attention(q, k, tiled, sparse=fovea.Sol(), quant=basic_quant)

    compiled = torch.compile(call, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, then replays
        inputs = random.qkv(1, 1001, 2, 128)
        assert_same_bits(compiled(*inputs), call(*inputs))


def _capture(inputs, quant, given):
    """A graph, and the output and routes that it fills."""
    routing = {name: x for name, x in given.items() if "gate" not in name}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fovea.attention(*inputs, quant=quant, **given)
        routes = fovea.route(*inputs[:2], quant=quant, **routing)
    return graph, out, routes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vsa", "vsa-gated", "sol", "sol-hilbert", "skip", "clustered"])
def test_graph_replay_finds_fresh_routes(random, basic_quant, name):
    inputs = make_inputs(name, random, 1, 1001, 2, 128)
    method = make_method(name, random, *inputs, GRID)
    options = {} if name.startswith("vsa") else {"kv_lengths": random.lengths(1001)}
    graph, out, routes = _capture(inputs, basic_quant, method.arguments() | options)
    seen = []
    for replay in range(3):
        q, k, v = make_inputs(name, random, 1, 1001, 2, 128)
        for tensor, fresh in zip(
            inputs, (q * 8**replay, k / 8**replay, v * 8**replay), strict=True
        ):
            tensor.copy_(fresh)
        if options:
            options["kv_lengths"].fill_(1001 - 150 * replay)
        out.fill_(math.nan)
        graph.replay()
        expected, expected_routes = check(method, *inputs, basic_quant, gauss=False, **options)
        assert_same_routes(routes, expected_routes, f"replay {replay}:")
        assert_same_bits(out, expected)
        assert not any(torch.equal(routes, earlier) for earlier in seen)
        seen.append(routes.clone())


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["mask", "bsr", "bits"])
def test_graph_replay_reads_the_current_pattern(random, basic_quant, monkeypatch, form):
    monkeypatch.setenv("FOVEA_CHECK", "1")  # which must not synchronise during capture
    q, k, v = inputs = random.qkv(1, 300, 2, 128, keys=1001)
    make, convert = {
        "mask": (fovea.BlockSparse, lambda block_mask: [block_mask]),
        "bsr": (fovea.BlockSparse.from_bsr, to_bsr),
        "bits": (fovea.BlockSparse.from_bits, lambda block_mask: [to_bits(block_mask)]),
    }[form]
    tensors = convert(random_pattern(random, q, k, share=1))
    graph, out, routes = _capture(inputs, basic_quant, {"sparse": make(*tensors)})
    for share in (0.2, 0.8, 0.5):
        block_mask = random_pattern(random, q, k, share=share)
        for tensor, fresh in zip(tensors, convert(block_mask), strict=True):
            tensor[: len(fresh)] = fresh
        out.fill_(math.nan)
        graph.replay()
        assert_same_routes(routes, block_mask)
        assert_same_bits(out, check(Pattern(block_mask, form=form), q, k, v, basic_quant)[0])


@pytest.mark.gpu
@every_method
def test_side_stream(random, basic_quant, name):
    fresh = make_inputs(name, random, 1, 1001, 2, 128)
    given = make_method(name, random, *fresh, GRID).arguments()
    inputs, stream = [torch.zeros_like(x) for x in fresh], torch.cuda.Stream()
    # Loading a kernel or growing the allocator can synchronise, which would hide a wrong stream.
    for delay, sources in [(1, inputs), (50_000_000, fresh)]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(delay)
            for tensor, source in zip(inputs, sources, strict=True):
                tensor.copy_(source)
            out = fovea.attention(*inputs, quant=basic_quant, **given).cpu()
    assert_same_bits(out, fovea.attention(*fresh, quant=basic_quant, **given).cpu())


@pytest.mark.gpu
@every_method
def test_call_does_not_wait_for_the_gpu(random, basic_quant, name):
    inputs = make_inputs(name, random, 1, 1001, 2, 64)
    given = make_method(name, random, *inputs, GRID).arguments()
    for delay in (1, 200_000_000):  # the first round loads the kernels
        torch.cuda._sleep(delay)
        fovea.attention(*inputs, quant=basic_quant, **given)
    assert not torch.cuda.current_stream().query()
