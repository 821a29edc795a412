"""Skip-softmax: which tiles the threshold leaves out, and what remains."""

import math

import pytest
import torch

import fovea

from ..support import reference, sparse_reference
from ..support.modes import additive, assert_result, error
from ..support.sparse_methods import Skip, assert_same_routes, check, density, tiered


def _staircase(random, levels, *, queries=64, batch=1):
    """Inputs in which every score of key tile j is levels[j]."""
    q, k, v = random.qkv(batch, queries, 1, 64, keys=128 * len(levels))
    q.zero_()[..., 0] = 8
    k.zero_()[..., 0] = torch.tensor(levels, device=k.device).repeat_interleave(128)[:, None]
    # Equal weights round alike, so their errors do not average out. This leaves room for that.
    return q, k, v + 0.25


def _assert_kept(routes, tiles):
    """`tiles` says which key tiles are kept, and broadcasts to [B,H,Nq,tiles]."""
    blocks = torch.as_tensor(tiles, device=routes.device).bool().repeat_interleave(2, -1)
    assert_same_routes(routes, blocks.expand_as(routes))


def _assert_some_skipped(routes, visible=1.0):
    assert 0.1 * visible < density(routes) < 0.95 * visible, f"density {density(routes):.3f}"


def test_gauss(random, basic_quant):
    """Only a long row of noise has tiles in which no query finds a new maximum."""
    q, k, v = random.qkv(1, 130, 2, 128, keys=12000)
    _, routes = check(Skip(12000), q, k, v, basic_quant, close_calls=basic_quant is not None)
    _assert_some_skipped(routes)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_tiles_of_different_levels(random, quant, dtype, head_dim):
    q, k, v = tiered(random, 2, 450, 2, head_dim, keys=1100, dtype=dtype)
    out, routes = check(Skip(550), q, k, v, quant, gauss=False)
    _assert_some_skipped(routes)
    if quant is None:
        assert error(out, reference.attention(q, k, v)[0]) > 0.01


def test_every_recipe(random, any_quant):
    q, k, v = tiered(random, 1, 400, 2, 128, keys=1000)
    _assert_some_skipped(check(Skip(500), q, k, v, any_quant, gauss=False)[1])


def test_larger_factor_skips_more(random, basic_quant):
    q, k, v = tiered(random, 1, 400, 2, 64, keys=1500)
    routes = [check(Skip(f), q, k, v, basic_quant, gauss=False)[1] for f in (1e-3, 100, 1000)]
    assert density(routes[0]) == 1
    assert density(routes[0]) > density(routes[1]) > density(routes[2])
    assert not (routes[2] & ~routes[1]).any()


def test_other_tile_sizes_would_give_other_routes(random):
    q, k, v = tiered(random, 1, 512, 2, 64, keys=1536)
    _, routes = check(Skip(768), q, k, v, None, gauss=False)
    for rows, keys in [(128, 128), (64, 256), (64, 64)]:
        other = sparse_reference.skip_routes(q, k, 768, tile_rows=rows, tile_keys=keys)
        assert (routes != other.exact).any(), f"tiles of {rows} x {keys}"


@pytest.mark.parametrize("factor", [0, -1])
def test_factor_of_zero_or_less_is_dense(random, basic_quant, factor):
    q, k, v = tiered(random, 1, 200, 2, 128, keys=700)
    options = {"sparse": fovea.SkipSoftmax(factor), "quant": basic_quant}
    assert fovea.route(q, k, **options).all()
    result = fovea.attention(q, k, v, return_lse=True, **options)
    assert_result(result, reference.attention(q, k, v), basic_quant)


def test_threshold_is_against_the_running_maximum(random, quant):
    """The threshold is e^-2. Each tile lies 1.75 or 2.25 below the best before it, or above."""
    levels = [0, -1.75, -2.25, 0.5, -1.75, -1.25, 1, -1.25, -0.75, -1.25]
    inputs = _staircase(random, levels)
    _, routes = check(Skip(1280 * math.exp(-2)), *inputs, quant, gauss=False, close_calls=True)
    _assert_kept(routes, [1, 1, 0, 1, 0, 1, 1, 0, 1, 0])


@pytest.mark.parametrize("factor", [768, 1e4, 1e30])
def test_threshold_is_clamped_to_1(random, basic_quant, factor):
    """Above 1 it would skip tiles that hold a new maximum."""
    inputs = _staircase(random, [0, 0.25, 0.5, 0.25, 0.75, 0.5])
    _, routes = check(Skip(factor), *inputs, basic_quant, gauss=False)
    _assert_kept(routes, [1, 1, 1, 0, 1, 0])


def test_tile_that_equals_the_threshold_is_kept(random):
    _, routes = check(Skip(1e9), *_staircase(random, [0, 0, 0]), None, gauss=False)
    _assert_kept(routes, [1, 1, 1])


@pytest.mark.parametrize("hidden", [0, 2])
def test_first_visible_tile_is_never_skipped(device, random, basic_quant, hidden):
    inputs = _staircase(random, [5] * hidden + [-8, -9, 0, -1])
    mask = torch.arange(128 * (hidden + 4), device=device) >= 128 * hidden if hidden else None
    _, routes = check(Skip(1e9), *inputs, basic_quant, mask=mask, gauss=False)
    _assert_kept(routes, [0] * hidden + [1, 0, 1, 0])


def test_threshold_divides_by_the_entrys_length(device, random, basic_quant):
    """It is 1/16 at 1024 keys, and 1/4 at 256. A key mask does not change the length."""
    inputs, lengths = _staircase(random, [0] + [-2] * 7, batch=2), random.lengths(1024, 256)
    _, routes = check(Skip(64), *inputs, basic_quant, kv_lengths=lengths, gauss=False)
    _assert_kept(routes, [[[[1] * 8]], [[[1] + [0] * 7]]])
    mask = (torch.arange(1024, device=device) < lengths[:, None])[:, None, None]
    _, routes = check(Skip(64), *inputs, basic_quant, mask=mask, gauss=False)
    _assert_kept(routes, [[[[1] * 8]], [[[1, 1] + [0] * 6]]])


def test_any_one_row_keeps_a_tile(device, random, basic_quant):
    """Query block 2i has one row, its i-th, that wants the second tile."""
    q, k, v = _staircase(random, [0, -2, -0.25], queries=128 * 64)
    q[:, torch.arange(64, device=device) * 129] *= -1
    _, routes = check(Skip(192), q, k, v, basic_quant, gauss=False)
    _assert_kept(routes, [[1, 1, 1], [1, 0, 1]] * 64)


def test_any_one_key_keeps_a_tile(device, random, basic_quant):
    """Key tile 2i has one key, its i-th, as good as the best."""
    q, k, v = _staircase(random, [-2] * 256)
    k[:, torch.arange(128, device=device) * 257] = 0
    _, routes = check(Skip(16384), q, k, v, basic_quant, gauss=False)
    _assert_kept(routes, [1, 0] * 128)


@pytest.mark.parametrize("queries", [1, 65, 127, 129, 200])
def test_padding_rows_do_not_vote(random, basic_quant, queries):
    inputs = _staircase(random, [2, -2, 2, -2], queries=queries)
    _, routes = check(Skip(256), *inputs, basic_quant, gauss=False)
    _assert_kept(routes, [1, 0, 1, 0])


def test_padding_keys_do_not_vote(random, basic_quant):
    """They are zeros, which would score above every real key."""
    q, k, v = _staircase(random, [-1, -3])
    _, routes = check(Skip(100), q, k[:, :200], v[:, :200], basic_quant, gauss=False)
    _assert_kept(routes, [1, 0])


def test_rows_that_see_nothing_in_a_tile_vote_to_skip(random, basic_quant):
    """Row i sees keys up to i - 32. So some rows of a block stop short of its last tile."""
    inputs = _staircase(random, [0, -2], queries=288)
    _, routes = check(Skip(128), *inputs, basic_quant, causal=True, gauss=False)
    assert routes[0, 0].int().tolist() == [[1, 0, 0, 0]] + [[1, 1, 0, 0]] * 4


@pytest.mark.parametrize(("queries", "keys"), [(900, 900), (200, 1100), (900, 650), (1, 1100)])
def test_causal(random, quant, queries, keys):
    q, k, v = tiered(random, 2, queries, 4, 64, keys=keys, kv_heads=2)
    options = {"causal": True, "layout": "HND", "gauss": False}
    _, routes = check(Skip(0.5 * keys), q, k, v, quant, **options)
    _assert_some_skipped(routes, density(sparse_reference.skip_routes(q, k, 0, causal=True).exact))


@pytest.mark.parametrize("causal", [False, True])
def test_lengths(random, basic_quant, causal):
    q, k, v = tiered(random, 7, 200, 2, 64, keys=800)
    lengths = random.lengths(800, 0, 1, 64, 449, 512, 577)
    check(Skip(300), q, k, v, basic_quant, kv_lengths=lengths, causal=causal, gauss=False)


@pytest.mark.parametrize("kind", ["boolean", "additive", "bias", "with causal and lengths"])
def test_key_mask(random, basic_quant, kind):
    q, k, v = tiered(random, 2, 300, 2, 128, keys=1000)
    keep = random.keep(2, 1000)
    keep[0, :150] = keep[1, 192:256] = keep[1, 384:512] = False
    k[~keep], v[~keep] = 300, -1000
    mask, options = keep, {}
    if kind in ("additive", "bias"):
        mask = additive(keep) + (random.normal(2, 1000, mean=-20) if kind == "bias" else 0)
    if kind == "with causal and lengths":
        options = {"causal": True, "kv_lengths": random.lengths(400, 930)}
    _, routes = check(
        Skip(500), q, k, v, basic_quant, mask=mask[:, None, None], gauss=False, **options
    )
    assert not routes[0, :, :, :2].any()
    assert not routes[1, :, :, [3, 6, 7]].any()


def test_bias_counts_in_the_decision(device, random, basic_quant):
    inputs = _staircase(random, [0, 0, -3, 0])
    bias = torch.tensor([0.0, -3, 3, -0.25], device=device).repeat_interleave(128)
    _, routes = check(Skip(256), *inputs, basic_quant, mask=bias, gauss=False)
    _assert_kept(routes, [1, 0, 1, 1])


@pytest.mark.parametrize("scale", [0.08, -0.125])
def test_scale(random, basic_quant, scale):
    q, k, v = tiered(random, 1, 400, 2, 64, keys=1200)
    _assert_some_skipped(check(Skip(800), q, k, v, basic_quant, scale=scale, gauss=False)[1])
