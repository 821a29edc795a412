"""Clustered attention: orders, routes, summaries, padding, sinks, and what the order is worth."""

import math

import pytest
import torch

import fovea
from fovea._measure import synthetic

from ..support import reference, sparse_reference, trained_inputs
from ..support.modes import assert_matches, assert_result, assert_same_bits, error, sample_rows
from ..support.sparse_methods import Clustered, Sol, Vsa, check, density

SINKS = ((5, 40), (30, 77), (300, 300), (440, 450), (200, 201))


def _kinds(random, *shape, kinds=12, **options):
    """Each token is of one of a few kinds, and all the queries lean one way.

    On plain noise the summaries add little to the output and their keys weigh alike, which would
    hide their faults.
    """

    def mix(x):
        centres = random.normal(kinds, *x.shape[2:], dtype=x.dtype)
        kind = random.normal(*x.shape[:2], kinds, dtype=torch.float32).argmax(-1)
        return 0.7 * (x + centres[kind])

    q, k, v = map(mix, random.qkv(*shape, **options))
    return 0.7 * (q + random.normal(q.shape[-1], dtype=q.dtype)), k, v + 0.25


def _check(method, q, k, v, quant, **options):
    rows = sample_rows(q.shape[1], 256)
    return check(method, q, k, v, quant, gauss=False, rows=rows, **options)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_summaries(random, quant, dtype, head_dim):
    check(Clustered(0.2), *_kinds(random, 1, 850, 2, head_dim, dtype=dtype), quant, gauss=False)


def test_every_recipe(random, any_quant):
    _check(Clustered(0.3, SINKS), *_kinds(random, 1, 650, 2, 128), any_quant)


@pytest.mark.parametrize(
    "tokens", [1, 17, 63, 64, 65, 191, 192, 193, 3071, 3072, 3073, 6143, 6144, 6145, 15400]
)
def test_any_length(random, basic_quant, tokens):
    _check(Clustered(0.1), *_kinds(random, 1, tokens, 1, 64), basic_quant)


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 70), (70, 0)])
def test_no_queries_or_no_keys(random, basic_quant, queries, keys):
    q, k, v = random.qkv(2, queries, 2, 64, keys=keys, kv_heads=1)
    sparse = fovea.Clustered()
    out, lse = fovea.attention(q, k, v, sparse=sparse, quant=basic_quant, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, lse.new_full((2, 2, queries), -math.inf))
    assert fovea.route(q, k, sparse).numel() == 0
    expected = [[[list(range(queries))] * 2] * 2, [[list(range(keys))]] * 2]
    assert [x.tolist() for x in fovea.order(q, k, sparse)] == expected


@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (700, 1), (130, 3300), (3300, 450)])
def test_two_lengths_and_grouped_heads(random, basic_quant, queries, keys):
    inputs = _kinds(random, 2, queries, 3, 64, keys=keys, kv_heads=1)
    _check(Clustered(), *inputs, basic_quant)
    method = Clustered(0.2, ((keys // 2, keys // 2 + 1),))
    _check(method, *inputs, basic_quant, kv_lengths=random.lengths(keys, keys // 3))


@pytest.mark.parametrize("head_dim", [1, 2, 7, 16, 17, 33, 65, 127])
def test_head_sizes(random, head_dim):
    q, k, v = _kinds(random, 1, 450, 4, head_dim, kv_heads=2)
    _check(Clustered(), q, k, v / 4 + 1, None)


@pytest.mark.parametrize("scale", [-0.1, 0.0, 0.2])
def test_scale(random, basic_quant, scale):
    _check(Clustered(), *_kinds(random, 1, 450, 2, 64), basic_quant, scale=scale)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_odd_strides(random, basic_quant, layout):
    def spaced(x):
        return x.new_full((*x.shape, 3), math.nan)[..., 1].copy_(x)

    method, inputs = Clustered(0.3, SINKS), _kinds(random, 2, 450, 4, 40, kv_heads=2)
    out, _ = _check(method, *inputs, basic_quant, layout=layout, put=spaced)
    assert_same_bits(out, fovea.attention(*inputs, quant=basic_quant, **method.arguments()))


@pytest.mark.parametrize(("share", "kept"), [(1e-9, 1), (0.1, 3), (0.11, 4), (0.7, 21), (1, 30)])
def test_rows_keep_the_stated_number_of_blocks(random, share, kept):
    q, k, _ = random.qkv(1, 30 * 64, 2, 32)
    assert fovea.route(q, k, fovea.Clustered(share)).sum(-1).unique().tolist() == [kept]


def test_routes_keep_the_blocks_of_most_worth(random):
    """Twelve channels fit into the features, so the ranking can be predicted."""
    q, k, _ = _kinds(random, 2, 2048, 4, 12, kv_heads=2)
    k *= 1 + random.keep(2, 2048, 2, 1, share=0.3)
    sparse = fovea.Clustered(0.25)
    routes, parts = fovea.route(q, k, sparse), sparse_reference.cluster_parts(q, k, ())
    worths = sparse_reference.cluster_worths(q, k, fovea.order(q, k, sparse), parts, 12**-0.5)
    worst_kept = worths.masked_fill(~routes, math.inf).amin(-1)
    best_left = worths.masked_fill(routes, -math.inf).amax(-1)
    assert (best_left - worst_kept).max().item() < 0.05


def _padding(random, by, tokens):
    """Which tokens of four batch entries are present, and the options that say so."""
    lengths = random.lengths(0, 33, tokens - 200, tokens - 1)
    keep = torch.arange(tokens, device=lengths.device) < lengths[:, None]
    if by == "lengths":
        return keep, {"kv_lengths": lengths}
    holes = random.keep(4, tokens, share=0.6)
    if by == "mask":
        return keep & holes, {"mask": (keep & holes)[:, None, None]}
    return keep & holes, {"mask": holes[:, None, None], "kv_lengths": lengths}


@pytest.mark.parametrize("by", ["lengths", "mask", "both"])
@pytest.mark.parametrize("sinks", [(), SINKS], ids=["", "sinks"])
def test_padding_has_no_effect(random, quant, by, sinks):
    method, (q, k, v) = Clustered(0.3, sinks), _kinds(random, 4, 707, 2, 64, kv_heads=1)
    keep, options = _padding(random, by, 707)
    expected, _ = _check(method, q, k, v, quant, **options)
    for filler in (math.nan, -math.inf, 1e30):
        k[~keep] = v[~keep] = filler
        given = {"quant": quant, **method.arguments(), **options}
        assert_same_bits(fovea.attention(q, k, v, **given), expected)
        # With E4M3 values, the queries of a block round their weights together.
        out = fovea.attention(q.masked_fill(~keep[..., None, None], filler), k, v, **given)
        assert_matches(out[keep], expected[keep].double(), quant, f"queries of {filler}:")


def test_parts_longer_than_a_chunk(random, basic_quant):
    method = Clustered(0.1, ((100, 300), (9000, 9100)))
    mask = random.keep(2, 1, 1, 9500, share=0.9)
    options = {"mask": mask, "kv_lengths": random.lengths(9500, 4000)}
    _check(method, *_kinds(random, 2, 9500, 1, 32), basic_quant, **options)


@pytest.mark.parametrize("masked", [False, True])
def test_sinks_are_exact_as_queries(random, quant, masked):
    q, k, v = _kinds(random, 2, 707, 2, 64)
    options = {"mask": random.keep(707, share=0.7)} if masked else {}
    out, _ = _check(Clustered(0.1, SINKS), q, k, v, quant, **options)
    part = sparse_reference.cluster_parts(q, k, SINKS, **options)[0][0]
    rows = (part == sparse_reference.SINK).nonzero()[:, 0]
    assert_matches(out[:, rows], reference.attention(q, k, v, rows=rows, **options)[0], quant)


def test_a_sink_of_every_token_is_dense(random, basic_quant):
    q, k, v = _kinds(random, 1, 450, 2, 64)
    out, routes = _check(Clustered(0.1, ((0, 450),)), q, k, v, basic_quant)
    assert routes.all()
    assert_matches(out, reference.attention(q, k, v)[0], basic_quant)


def test_density_1_is_dense(random, quant):
    q, k, v = _kinds(random, 2, 707, 2, 64, kv_heads=1)
    options = {"kv_lengths": random.lengths(707, 300)}
    given = {"sparse": fovea.Clustered(1), "quant": quant, "return_lse": True, **options}
    expected = reference.attention(q, k, v, **options)
    assert_result(fovea.attention(q, k, v, **given), expected, quant)


@pytest.mark.parametrize("same", ["keys", "queries"])
def test_summaries_are_exact_if_scores_are_equal(random, basic_quant, same):
    q, k, v = _kinds(random, 1, 3300, 1, 64)
    q, k = (q, k[:, :1].expand_as(k)) if same == "keys" else (torch.zeros_like(q), k)
    out, _ = _check(Clustered(0.1), q, k, v, basic_quant)
    assert_matches(out, v.double().mean(1, keepdim=True).expand_as(out), basic_quant)


@pytest.mark.parametrize("where", ["q", "k", "v"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_nan_stays_in_its_head(random, basic_quant, where, bad):
    inputs = dict(zip("qkv", _kinds(random, 2, 450, 4, 64, kv_heads=2), strict=True))
    given = {"sparse": fovea.Clustered(0.2), "quant": basic_quant}
    expected = fovea.attention(**inputs, **given)
    inputs[where][0, 70, -1, 3] = bad
    out = fovea.attention(**inputs, **given)
    assert_same_bits(out[1], expected[1])
    assert_same_bits(out[0, :, :2], expected[0, :, :2])
    spoilt = ~out[0, :, 2:].isfinite().all(-1)
    if where == "q":
        assert spoilt.nonzero().tolist() == [[70, 1]]
    else:
        # A query that scores an infinite key -inf rightly ignores it.
        expected_spoilt = ~reference.attention(**inputs)[0][0, :, 2:].isfinite().all(-1)
        assert expected_spoilt.any() and spoilt[expected_spoilt].all()


def test_a_head_depends_on_no_other(random, basic_quant):
    q, k, v = _kinds(random, 2, 3300, 4, 32, kv_heads=2)
    given = {"sparse": fovea.Clustered(0.1), "quant": basic_quant}
    alone = fovea.attention(q[1:, :, 2:], k[1:, :, 1:], v[1:, :, 1:], **given)
    assert_same_bits(fovea.attention(q, k, v, **given)[1:, :, 2:], alone)


def test_an_undeclared_sink_is_found(device, basic_quant):
    """In the caller's order, unwanted neighbours hide the sink in their block's mean."""
    torch.manual_seed(0)
    inputs = trained_inputs.sink(4096, 10, slice(1000, 1001), queries=4096, heads=1, head_dim=64)
    q, k, v = (x.to(device, torch.bfloat16) for x in inputs)
    k[:, 960:1000, :, 0] = -2
    sparse, rows = fovea.Clustered(0.1), sample_rows(4096, 128)
    block = fovea.order(q, k, sparse)[1].flatten().argsort()[1000] // 64
    assert fovea.route(q, k, sparse)[..., block].all()
    expected = reference.attention(q, k, v, rows=rows)[0]
    ours, sols = (
        error(fovea.attention(q, k, v, sparse=method, quant=basic_quant)[:, rows], expected)
        for method in (sparse, fovea.Sol())
    )
    assert ours < min(0.4, sols / 4), (ours, sols)


def test_error_on_video_whatever_the_callers_order(device):
    """This input is smooth in raster order, where SOL does better. Shuffled, it defeats SOL."""
    inputs = synthetic.make("video", (8, 20, 30), 4, 64, device="cpu")
    rows, shuffle = sample_rows(4800, 256), torch.randperm(4800, generator=torch.manual_seed(0))
    expected = reference.attention(*inputs, rows=rows)[0]

    def error_of(sparse, order):
        out = fovea.attention(*(x[:, order].to(device) for x in inputs), sparse=sparse)
        return error(out.cpu()[:, order.argsort()[rows]], expected)

    sol, sparse = fovea.Sol(0.7), fovea.Clustered(0.2)
    assert density(fovea.route(*(x[:, shuffle].to(device) for x in inputs[:2]), sol)) >= 0.2
    shuffled = error_of(sparse, shuffle)
    assert shuffled == pytest.approx(error_of(sparse, torch.arange(4800)), rel=0.25)
    assert shuffled < 0.75 * error_of(sol, shuffle)


def test_the_order_of_the_other_methods(device, random):
    grid = (5, 9, 10)
    q, k, _ = random.qkv(2, 450, 4, 32, kv_heads=2)
    curve = Sol(token_order="hilbert", grid=grid)
    native = sparse_reference.runs(450, device)
    for given, blocks, slots in [
        (Vsa(grid).arguments(), sparse_reference.tiles(grid, device), 18 * 64),
        (curve.arguments(), curve.blocks(q), 450),
        ({"sparse": fovea.SkipSoftmax(1.0)}, native, 450),
        ({"sparse": fovea.BlockSparse(random.keep(8, 8))}, native, 450),
    ]:
        for order, heads in zip(fovea.order(q, k, **given), (4, 2), strict=True):
            first = order[0, 0]
            assert torch.equal(order, first.expand(2, heads, slots))
            assert first.sort().values.tolist() == [-1] * (slots - 450) + list(range(450))
            assert torch.equal(blocks[first[first >= 0]], (first >= 0).nonzero()[:, 0] // 64)


@pytest.mark.gpu
@pytest.mark.usefixtures("large_memory")
def test_two_passes(random):
    q, k, v = _kinds(random, 1, 75600, 32, 128)
    method, quant = Clustered(0.1, SINKS), fovea.Sage()
    given = {"quant": quant, **method.arguments()}
    assert "two passes" in fovea.explain(q, k, v, **given).reason
    out = fovea.attention(q, k, v, **given)
    for head in (0, 31):
        alone, _ = _check(method, *(x[:, :, head : head + 1] for x in (q, k, v)), quant)
        assert_same_bits(out[:, :, head : head + 1], alone)
