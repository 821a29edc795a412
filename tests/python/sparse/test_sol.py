"""SOL: thresholds, the band, sinks, proxies and token orders."""

import functools
import math

import pytest
import torch

import fovea
from fovea._measure import synthetic

from ..support import reference, sparse_reference
from ..support.modes import Random, assert_matches, assert_result, sample_rows
from ..support.sparse_methods import (
    Sol,
    assert_same_routes,
    check,
    check_routes,
    clustered,
    density,
)

THRESHOLDS = ["diag", "exact"]
CURVES = ["morton", "hilbert"]
# The mean signed error of a channel, against dense attention, that docs/sparse.md promises.
BIAS_BOUND = 0.02


def _clustered_qkv(random, method, *shape, **options):
    """On plain noise the proxies add little to the output, which would hide their faults."""
    inputs = random.qkv(*shape, **options)
    return [clustered(random, x, method.blocks(x)) for x in inputs]


def _band(blocks, device):
    index = torch.arange(blocks, device=device)
    return (index[:, None] - index).abs() <= 1


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gauss(random, quant, dtype, head_dim):
    check(Sol(1.0), *random.qkv(1, 850, 2, head_dim, dtype=dtype), quant)


def test_every_recipe(random, any_quant):
    check(Sol(), *random.qkv(1, 650, 2, 128), any_quant)


@pytest.mark.parametrize("tokens", [577, 640, 703])
@pytest.mark.parametrize("tau", [-0.5, 0, 2])
def test_proxies(random, basic_quant, tau, tokens):
    """The last block holds 1, 64 or 63 keys."""
    method = Sol(tau)
    inputs = _clustered_qkv(random, method, 2, tokens, 2, 64, kv_heads=1)
    check(method, *inputs, basic_quant, gauss=False)


@pytest.mark.parametrize("blocks", [64, 65, 130])
def test_many_blocks(random, basic_quant, blocks):
    method, tokens = Sol(1.0), 64 * blocks - 30
    inputs = _clustered_qkv(random, method, 1, tokens, 2, 128)
    check(method, *inputs, basic_quant, rows=sample_rows(tokens, 200), gauss=False)


@pytest.mark.parametrize("head_dim", [40, 64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_thresholds_on_correlated_channels(device, dtype, head_dim):
    q, k, _ = synthetic.make("video", (5, 24, 41), 3, head_dim, dtype=dtype, device=device)
    diag, exact = (check_routes(Sol(1.0, kind), q, k + 0.5) for kind in THRESHOLDS)
    assert density(diag != exact) > 0.005
    assert_same_routes(fovea.route(q, k + 0.5, fovea.Sol()), diag, "defaults:")


@pytest.mark.parametrize("thresh_type", THRESHOLDS)
@pytest.mark.parametrize(("tau", "share", "spread"), [(1, 0.159, 0.01), (2, 0.023, 0.005)])
def test_share_of_gaussian_scores_above_the_threshold(
    device, random, thresh_type, tau, share, spread
):
    q, k, _ = random.qkv(1, 8192, 2, 64)
    routes = check_routes(Sol(tau, thresh_type), q, k)
    assert density(routes[..., ~_band(128, device)]) == pytest.approx(share, abs=spread)


@pytest.mark.parametrize("thresh_type", THRESHOLDS)
def test_epsilon_is_in_log2_units(random, thresh_type):
    """Queries so small that the variance of the block scores is near 1e-6."""
    q, k, _ = random.qkv(1, 4096, 2, 64)
    routes = check_routes(Sol(1.0, thresh_type), q / 16, k)
    assert density(routes) < density(check_routes(Sol(1.0, thresh_type), q, k)) - 0.02


def test_score_must_exceed_the_threshold(device, random):
    q, k, _ = random.qkv(1, 640, 1, 64)
    routes = fovea.route(0 * q, k, fovea.Sol(0.0))
    assert_same_routes(routes, _band(10, device)[None, None])
    assert fovea.route(0 * q, k, fovea.Sol(-0.01)).all()


@pytest.mark.parametrize("thresh_type", THRESHOLDS)
@pytest.mark.parametrize("scale", [0.03, -0.1, 0.0])
def test_scale(random, basic_quant, thresh_type, scale):
    method = Sol(0.5, thresh_type)
    inputs = _clustered_qkv(random, method, 1, 700, 2, 64)
    check(method, *inputs, basic_quant, scale=scale, gauss=False)


@pytest.mark.parametrize(("tau", "tokens"), [(-1e6, 700), (1e6, 128), (1e6, 65), (1e6, 20)])
def test_limits_that_are_dense(random, basic_quant, tau, tokens):
    q, k, v = random.qkv(2, tokens, 2, 128)
    assert fovea.route(q, k, fovea.Sol(tau)).all()
    result = fovea.attention(q, k, v, sparse=fovea.Sol(tau), quant=basic_quant, return_lse=True)
    assert_result(result, reference.attention(q, k, v), basic_quant)


@pytest.mark.parametrize(
    ("sink", "blocks"),
    [
        (None, []),
        ((0, 1), [0]),
        ((256, 320), [4]),
        ((255, 321), [3, 4, 5]),
        ((623, 700), [9, 10]),
        ((0, 700), range(11)),
    ],
    ids=str,
)
def test_huge_tau_leaves_the_band_and_the_sink(device, random, basic_quant, sink, blocks):
    method = Sol(1e6, sink=sink)
    inputs = _clustered_qkv(random, method, 1, 700, 2, 64)
    _, routes = check(method, *inputs, basic_quant, gauss=False)
    expected = _band(11, device)
    for block in blocks:
        expected[block] = expected[:, block] = True
    assert_same_routes(routes, expected.expand_as(routes))


@pytest.mark.parametrize("thresh_type", THRESHOLDS)
def test_sink_rows_are_dense_and_its_keys_stay_in_the_statistics(random, basic_quant, thresh_type):
    q, k, v = random.qkv(1, 1100, 2, 128)
    k[:, 1023:] += random.normal(128, std=0.5)
    out, _ = check(Sol(1.0, thresh_type, (1023, 1100)), q, k, v, basic_quant, gauss=False)
    text = torch.arange(1023, 1100)
    assert_matches(out[:, text], reference.attention(q, k, v, rows=text)[0], basic_quant)


def test_reference_curves():
    morton = sparse_reference.curve((2, 2, 4), "morton", "cpu")
    assert morton.tolist() == [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]
    hilbert = sparse_reference.curve((16, 16, 16), "hilbert", "cpu")
    steps = torch.stack(torch.unravel_index(hilbert, (16, 16, 16))).diff().abs().sum(0)
    assert hilbert[0] == 0
    assert (steps == 1).all()


@pytest.mark.parametrize("token_order", CURVES)
@pytest.mark.parametrize(
    "grid", [(8, 8, 8), (5, 9, 17), (17, 6, 7), (1, 23, 33), (3, 70, 2), (1, 1, 600)], ids=str
)
def test_token_orders(random, basic_quant, token_order, grid):
    method = Sol(token_order=token_order, grid=grid)
    check(method, *random.qkv(1, math.prod(grid), 2, 64), basic_quant)


@pytest.mark.parametrize("token_order", CURVES)
@pytest.mark.parametrize("start", [0, 300, 630])
def test_sink_keeps_its_place_on_a_curve(random, basic_quant, token_order, start):
    method = Sol(sink=(start, start + 77), token_order=token_order, grid=(7, 9, 10))
    inputs = _clustered_qkv(random, method, 2, 707, 2, 128, kv_heads=1)
    check(method, *inputs, basic_quant, layout="HND", gauss=False)


def test_native_order_ignores_the_grid(random):
    check(Sol(grid=(2, 3, 4)), *random.qkv(1, 500, 1, 64), None)


@pytest.mark.parametrize("token_order", ["native", *CURVES])
def test_video(device, basic_quant, token_order):
    grid = (6, 18, 26)
    q, k, v = synthetic.make("video", grid, 2, device=device)
    method = Sol(1.0, token_order=token_order, grid=grid)
    check(method, q, k, v, basic_quant, rows=sample_rows(2808, 200), gauss=False)


@pytest.mark.parametrize("thresh_type", THRESHOLDS)
@pytest.mark.parametrize("token_order", ["native", "morton"])
def test_lengths(random, basic_quant, thresh_type, token_order):
    method = Sol(0.5, thresh_type, token_order=token_order, grid=(7, 9, 10))
    inputs = _clustered_qkv(random, method, 6, 630, 1, 64)
    lengths = random.lengths(630, 0, 1, 320, 321, 500)
    check(method, *inputs, basic_quant, kv_lengths=lengths, gauss=False)


@pytest.mark.parametrize(
    ("thresh_type", "token_order", "with_lengths"),
    [("diag", "native", False), ("exact", "native", True), ("diag", "hilbert", True)],
)
def test_key_mask(random, quant, thresh_type, token_order, with_lengths):
    method = Sol(0.5, thresh_type, (630, 730), token_order, (7, 9, 10))
    q, k, v = _clustered_qkv(random, method, 3, 730, 2, 128, kv_heads=1)
    blocks, keep = method.blocks(q), random.keep(3, 730, share=0.6)
    keep[0] &= (blocks > 1) & (blocks != 5)  # empty blocks, in the band and out of it
    keep[1] = torch.arange(730, device=q.device) < 650  # padded text
    keep[2] &= with_lengths
    k[~keep], v[~keep] = 300, -1000
    options = {"kv_lengths": random.lengths(730, 640, 400)} if with_lengths else {}
    _, routes = check(
        method, 0.7 * q, k, v, quant, mask=keep[:, None, None], gauss=False, **options
    )
    assert not routes[0, :, :, [0, 1, 5]].any()


def test_routes_do_not_depend_on_the_recipe(random, quant):
    q, k, _ = random.qkv(2, 2000, 2, 128)
    assert_same_routes(check_routes(Sol(), q, k, quant), check_routes(Sol(), q, k))


@functools.cache
def _offset_blocks():
    """Each block of Q and K has its own offset. Drawn on the host, so the same on each backend."""
    host = Random(torch.device("cpu"))
    blocks = sparse_reference.runs(8200, host.device)
    q, k = (host.normal(1, 8200, 2, 128) + host.normal(1, 129, 2, 128)[:, blocks] for _ in range(2))
    v, rows = host.normal(1, 8200, 2, 128, mean=1), sample_rows(8200, 257)
    return q, k, v, rows, reference.attention(q, k, v, rows=rows)[0]


@pytest.mark.parametrize("tau", [-1e6, 0, 1, 2, 1e6])
def test_no_bias(device, basic_quant, tau):
    q, k, v, rows, dense = (x.to(device) for x in _offset_blocks())
    options = {"sparse": fovea.Sol(tau), "quant": basic_quant}
    ones = fovea.attention(q, k, torch.ones_like(q), **options)
    worst = (ones.float() - 1).abs().max().item()
    assert worst <= 2**-7, f"values of 1 give an output that is off by {worst:.4g}"

    out = fovea.attention(q, k, v, **options)[:, rows]
    bias = (out - dense).mean(1).abs().max().item()
    assert bias <= BIAS_BOUND, f"a channel's mean signed error is {bias:.4g}"
    if tau == -1e6:
        assert_matches(out, dense, basic_quant)
