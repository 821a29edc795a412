"""VSA: tiles, the choice of the best ones, the coarse term and the gates."""

import math

import pytest
import torch

import fovea
from fovea import Sage
from fovea._measure import synthetic

from ..support import reference, sparse_reference
from ..support.modes import assert_lse_matches, assert_matches, assert_result, sample_rows
from ..support.sparse_methods import Vsa, assert_same_routes, check, check_routes, clustered

# 450 tokens in 18 tiles, of which only four are full.
GRID = (5, 9, 10)


def _clustered_qkv(random, grid, batch, heads, head_dim, **options):
    """On plain noise the coarse softmax is flat and its output small, which would hide faults."""
    tiles = sparse_reference.tiles(grid, random.device)
    inputs = random.qkv(batch, math.prod(grid), heads, head_dim, **options)
    return [clustered(random, x, tiles) for x in inputs]


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gauss(random, quant, dtype, head_dim):
    check(Vsa(GRID), *random.qkv(2, 450, 2, head_dim, dtype=dtype), quant)


def test_every_recipe(random, any_quant):
    q, k, v = random.qkv(1, 450, 2, 128)
    check(Vsa(GRID, 0.5, gate=random.normal(*q.shape)), q, k, v, any_quant)


@pytest.mark.parametrize(
    "grid",
    [(8, 8, 8), (5, 6, 7), (7, 5, 6), (6, 7, 5), (1, 18, 23), (3, 1, 70), (41, 2, 3), (2, 3, 3)],
    ids=str,
)
def test_grids(random, basic_quant, grid):
    q, k, v = random.qkv(2, math.prod(grid), 2, 64)
    check(Vsa(grid), q, k, v, basic_quant)
    check(Vsa(grid, gate=random.normal(*q.shape)), q, k, v, basic_quant, label="gated:")


@pytest.mark.parametrize(
    ("grid", "sparsity"), [((4, 32, 32), 0.5), ((2, 20, 50), 0.9), ((9, 22, 29), 0.3)], ids=str
)
def test_many_tiles(random, basic_quant, grid, sparsity):
    """64, 65 and 144 of them."""
    q, k, v = _clustered_qkv(random, grid, 1, 2, 128)
    method, rows = Vsa(grid, sparsity, gate=random.normal(*q.shape)), sample_rows(q.shape[1], 200)
    check(method, q, k, v, basic_quant, rows=rows, gauss=False)


def test_video(device, basic_quant):
    grid = (6, 18, 26)
    q, k, v = synthetic.make("video", grid, 2, device=device)
    check(Vsa(grid, 0.9), q, k, v, basic_quant, rows=sample_rows(2808, 200), gauss=False)


def test_tiles_of_a_5_by_6_by_7_grid(device, basic_quant):
    tiles, sizes = sparse_reference.tiles((5, 6, 7), device), [64, 48, 32, 24, 16, 12, 8, 6]
    assert tiles.bincount().tolist() == sizes
    token = (1 * 6 + 5) * 7 + 6
    assert 64 * tiles[token] + (tiles[:token] == tiles[token]).sum() == 203

    # Each tile points its own way, and so picks itself. With no scores, the LSE counts its keys.
    x = torch.eye(64, dtype=torch.bfloat16, device=device)[tiles][None, :, None]
    options = {"sparse": fovea.Vsa(1.0), "grid": (5, 6, 7), "scale": 0.0, "quant": basic_quant}
    itself = torch.eye(8, dtype=torch.bool, device=device)[None, None]
    assert_same_routes(fovea.route(x, x, **options), itself)
    out, lse = fovea.attention(x, x, x, return_lse=True, **options)
    assert_matches(out, x, basic_quant)
    expected = torch.tensor(sizes, device=device).log()[tiles][None, None]
    assert_lse_matches(lse, expected, basic_quant)


@pytest.mark.parametrize(
    ("grid", "tiles", "kept"),
    [
        ((21, 45, 80), 1440, {0.9: 144, 0.85: 217, 0.95: 73, 0.7: 433}),
        ((3, 45, 80), 240, {0.875: 30}),
        ((21, 30, 52), 624, {0.8: 125, 0.9: 63}),
    ],
    ids=["720p", "720p-short", "480p"],
)
def test_tiles_kept_in_wan(random, grid, tiles, kept):
    q, k = (random.normal(1, math.prod(grid), 1, 64) for _ in range(2))
    check_routes(Vsa(grid, next(iter(kept))), q, k)
    for sparsity, count in kept.items():
        routes = fovea.route(q, k, fovea.Vsa(sparsity), grid=grid)
        assert routes.shape == (1, 1, tiles, tiles)
        assert routes.sum(-1).unique().tolist() == [count], f"sparsity {sparsity}"


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 18), (0.5, 9), (1, 1)])
def test_budget_with_partial_tiles(random, quant, sparsity, kept):
    q, k, v = random.qkv(1, 450, 2, 128)
    # Padding, which is zero, would outscore every real key, and shrink the means.
    q, k = 0.5 * q + 0.5, 0.5 * k - 0.5
    out, routes = check(Vsa(GRID, sparsity), q, k, v, quant, gauss=False, close_calls=True)
    assert routes.sum(-1).unique().tolist() == [kept]
    if sparsity == 0:
        assert_matches(out, reference.attention(q, k, v)[0], quant)


def test_sparsity_0_is_dense(random, basic_quant):
    q, k, v = random.qkv(1, 450, 2, 64)
    options = {"sparse": fovea.Vsa(0), "grid": GRID, "quant": basic_quant}
    expected = reference.attention(q, k, v)
    assert_result(fovea.attention(q, k, v, return_lse=True, **options), expected, basic_quant)
    gates = {"gate": torch.zeros_like(q), "fine_gate": torch.ones_like(q)}
    assert_matches(fovea.attention(q, k, v, **gates, **options), expected[0], basic_quant)


def test_default_sparsity(random):
    q, k, _ = random.qkv(1, 5120, 1, 64)
    assert fovea.route(q, k, fovea.Vsa(), grid=(4, 32, 40)).sum(-1).unique().tolist() == [8]


@pytest.mark.parametrize("sparsity", [1, 0.9, 0.55, 0.2, 0.01])
@pytest.mark.parametrize("levels", [1, 3])
def test_ties_go_to_the_lowest_index(device, levels, sparsity):
    grid, count = (4, 40, 60), 150
    level = torch.arange(count, device=device) % levels - 1
    q = torch.ones(1, 64 * count, 1, 64, dtype=torch.bfloat16, device=device)
    k = q * level[sparse_reference.tiles(grid, device), None, None]
    best = sorted(range(count), key=lambda tile: (-(tile % levels), tile))
    expected = torch.zeros(1, 1, count, count, dtype=torch.bool, device=device)
    expected[..., best[: sparse_reference.kept_tiles(sparsity, count)]] = True
    assert_same_routes(fovea.route(q, k, fovea.Vsa(sparsity), grid=grid), expected)


def test_scores_are_ranked_in_fp32(device):
    """In 16 bits these scores would all be equal, and the first tiles would win."""
    grid = (4, 8, 16)
    q = torch.ones(1, 512, 1, 64, dtype=torch.bfloat16, device=device)
    k = q.clone()
    k[0, :, 0, 0] = sparse_reference.tiles(grid, device) / 512
    expected = (torch.arange(8, device=device) >= 6).expand(1, 1, 8, 8)
    assert_same_routes(fovea.route(q, k, fovea.Vsa(0.75), grid=grid), expected)


def test_means_are_rounded_before_ranking(device):
    """Tile 1's mean key is 1 + 2^-13, which rounds to tile 0's."""
    q = torch.ones(1, 128, 1, 64, dtype=torch.bfloat16, device=device)
    k = q.clone()
    k[0, 127] = 1 + 2**-7
    expected = torch.tensor([True, False], device=device).expand(1, 1, 2, 2)
    assert_same_routes(fovea.route(q, k, fovea.Vsa(1), grid=(8, 4, 4)), expected)


@pytest.mark.parametrize("gates", ["coarse", "fine", "both", "coarse alone"])
@pytest.mark.parametrize(
    ("layout", "dtype", "head_dim"),
    [("NHD", torch.bfloat16, 128), ("HND", torch.float16, 64), ("NHD", torch.bfloat16, 80)],
    ids=str,
)
def test_gates(random, basic_quant, gates, layout, dtype, head_dim):
    q, k, v = _clustered_qkv(random, GRID, 2, 4, head_dim, kv_heads=2, dtype=dtype)
    gate, fine_gate = (random.normal(*q.shape, dtype=dtype) for _ in range(2))
    method = {
        "coarse": Vsa(GRID, gate=gate),
        "fine": Vsa(GRID, fine_gate=fine_gate),
        "both": Vsa(GRID, gate=gate, fine_gate=fine_gate),
        "coarse alone": Vsa(GRID, gate=gate, fine_gate=0 * fine_gate),
    }[gates]
    check(method, q, k, v, basic_quant, layout=layout, gauss=False)


def test_coarse_term_is_not_quantised(random):
    q, k, v = _clustered_qkv(random, GRID, 1, 2, 128)
    method = Vsa(GRID, gate=torch.ones_like(q), fine_gate=torch.zeros_like(q))
    out, routes = check(method, q, k, v, Sage(), gauss=False)
    assert_matches(out, method.attention(q, k, v, routes)[0], None)


def test_gates_with_any_strides(random, basic_quant):
    q, k, v, gate = random.normal(2, 450, 4, 2, 64).unbind(2)
    fine_gates = {
        "expanded": random.normal(1, 1, 2, 64).expand_as(q),
        "transposed": random.normal(2, 64, 2, 450).permute(0, 3, 2, 1),
        "misaligned": random.normal(2, 450, 2, 67)[..., 3:],
    }
    for name, fine_gate in fine_gates.items():
        check(Vsa(GRID, 0.6, gate, fine_gate), q, k, v, basic_quant, label=f"{name} fine gate:")
        check(Vsa(GRID, 0.6, fine_gate, gate), q, k, v, basic_quant, label=f"{name} gate:")


@pytest.mark.parametrize("scale", [0.03, -0.1])
def test_scale_applies_to_the_fine_stage_only(random, basic_quant, scale):
    q, k, v = _clustered_qkv(random, GRID, 1, 2, 64)
    method = Vsa(GRID, gate=random.normal(*q.shape))
    _, routes = check(method, q, k, v, basic_quant, scale=scale, gauss=False)
    assert_same_routes(routes, check_routes(method, q, k))


def test_routes_do_not_depend_on_the_recipe(random, quant):
    q, k, _ = random.qkv(2, 2000, 2, 128)
    method = Vsa((5, 20, 20))
    assert_same_routes(check_routes(method, q, k, quant), check_routes(method, q, k))
