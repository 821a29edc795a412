"""The routes of trained checkpoints: VSA with a prefix or other tiles, and SLA."""

import math
from dataclasses import replace

import pytest
import torch

import fovea
from fovea.config import Config

from ..support import reference, sparse_reference
from ..support.modes import assert_matches, assert_same_bits, sample_rows
from ..support.sparse_methods import Sla, Vsa, assert_same_routes, check, check_routes, clustered

GRID = (5, 9, 10)
#: Text, no conditions, and audio; then with two reference videos among them.
PREFIX, REFERENCES = (77, 0, 130), (77, (2, 5, 9), 64, (5, 4, 9), 3)


def _tokens(method):
    return len(method.blocks(torch.empty(0)))


def _inputs(random, method, heads=2, head_dim=64, **options):
    """On plain noise the coarse softmax is flat and its output small, which would hide faults."""
    inputs = random.qkv(2, _tokens(method), heads, head_dim, **options)
    return [clustered(random, x, method.blocks(x)) for x in inputs]


@pytest.mark.parametrize(
    "method",
    [
        Vsa(GRID, prefix=PREFIX),
        Vsa(GRID, tile=(1, 8, 8)),
        Vsa(GRID, tile=(4, 4, 8), prefix=REFERENCES, reference_sparsity=0.9),
        Vsa(GRID, tile=(4, 8, 8), prefix=(300, (2, 9, 9))),
        Vsa(GRID, tile=(3, 8, 8)),
    ],
    ids=lambda method: f"{method.tile}-{method.prefix}",
)
def test_gated_vsa(random, basic_quant, method):
    q, k, v = _inputs(random, method, 4, kv_heads=2)
    gates = {name: random.normal(*q.shape) for name in ("gate", "fine_gate")}
    check(replace(method, **gates), q, k, v, basic_quant, gauss=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [40, 128])
def test_coarse_term_of_wide_tiles(random, dtype, head_dim):
    method = Vsa(GRID, tile=(4, 4, 8), prefix=PREFIX)
    q, k, v = _inputs(random, method, 2, head_dim, dtype=dtype)
    alone = replace(method, gate=torch.ones_like(q), fine_gate=torch.zeros_like(q))
    check(alone, q, k, v, None, gauss=False)


def test_order_of_a_prefix(device):
    sparse = fovea.Vsa(tile=(2, 8, 8), prefix=(130, (1, 2, 9), 0, 3))
    x = torch.zeros(1, 130 + 18 + 3 + 6, 1, 64, dtype=torch.bfloat16, device=device)
    tiles = [
        range(128),
        [128, 129],
        [148, 149, 150],
        [*range(130, 138), *range(139, 147)],
        [138, 147],
        range(151, 155),
        [155, 156],
    ]
    expected = [token for tile in tiles for token in [*tile, *[-1] * (128 - len(tile))]]
    for order in fovea.order(x, x, sparse, grid=(3, 1, 2)):
        assert order.flatten().tolist() == expected
    assert fovea.pool(x, sparse, grid=(3, 1, 2))[1].tolist() == [[*map(len, tiles)]]


def test_each_video_has_its_own_budget(device):
    """Scores ascend, so one budget for all would go to the last tiles alone."""
    method = Vsa((4, 4, 20), 0.5, prefix=((4, 4, 16), 70), reference_sparsity=0.9)
    q = torch.ones(1, _tokens(method), 1, 64, dtype=torch.bfloat16, device=device)
    routes = check_routes(method, q, q * method.blocks(q)[:, None, None])[0, 0]
    assert routes[:2].all()
    assert routes[2:].int().unique(dim=0).tolist() == [[1, 1, 0, 0, 0, 1, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("value", [0, -math.inf, math.nan], ids=str)
def test_equal_scores_go_to_the_first_of_each_video(device, value):
    sparse = fovea.Vsa(0.5, prefix=(1, (1, 1, 16)))
    q = torch.ones(1, 33, 1, 64, dtype=torch.bfloat16, device=device)
    routes = fovea.route(q, torch.full_like(q, value), sparse, grid=(1, 1, 16))[0, 0]
    assert routes[1:].int().unique(dim=0).tolist() == [[1, 1, 1, 0, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("grid", "tile"), [((37, 24, 42), (4, 4, 8)), ((1, 160, 164), (4, 4, 4))], ids=str
)
def test_long_rows(random, grid, tile):
    """H3's own grid at 768p; and more tiles than a GPU's router holds in registers."""
    method = Vsa(grid, 0.9, tile=tile, prefix=(500, (3, 24, 42), 414), reference_sparsity=0.7)
    q, k, v = random.qkv(1, _tokens(method), 1, 16)
    routes = check_routes(method, q, k)
    means = [fovea.pool(x, **method.arguments())[0] for x in (q, k)]
    part = fovea.select(means[0][:, 5:40], means[1], method.arguments()["sparse"], first_block=5)
    assert_same_routes(part, routes[:, :, 5:40])
    if random.device.type == "cuda":
        check(method, q, k, v, None, rows=sample_rows(q.shape[1]), gauss=False)


def test_prefix_alone_is_dense(random):
    q, k, v = random.qkv(1, 207, 2, 64)
    out = fovea.attention(q, k, v, sparse=fovea.Vsa(1.0, (4, 4, 8), PREFIX), grid=(0, 4, 4))
    assert_matches(out, reference.attention(q, k, v)[0], None)


def test_empty_segments_change_nothing(random):
    q, k, v = random.qkv(1, 450, 2, 64)
    outs = (
        fovea.attention(q, k, v, sparse=fovea.Vsa(0.6, prefix=prefix), grid=GRID, gate=q)
        for prefix in ((), (0, (0, 3, 3)))
    )
    assert_same_bits(*outs)


@pytest.mark.parametrize("block", [(128, 64), (64, 64), (64, 128), (128, 128), (256, 192)], ids=str)
def test_sla_blocks(random, basic_quant, block):
    check(Sla(0.6, block), *random.qkv(2, 401, 4, 64, keys=1050, kv_heads=2), basic_quant)


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 500), (0.8, 99), (0.85, 75), (0.9, 49), (1, 1)])
def test_sla_rounds_its_count_down(random, sparsity, kept):
    q, k = random.normal(1, 129, 1, 16), random.normal(1, 500 * 64 - 9, 1, 16)
    routes = check_routes(Sla(sparsity), q, k)
    assert routes.sum(-1).tolist() == [[[kept, kept]]]


def test_sla_centres_keys_before_it_rounds_their_means(random):
    """The keys are whole numbers, so the offset is added exactly. Their means are not."""
    q, k = random.normal(1, 1024, 2, 64), random.normal(1, 4096, 2, 64, std=4).round()
    routes = check_routes(Sla(0.85), q, k + 200)
    assert_same_routes(routes, fovea.route(q, k, fovea.Sla(0.85)))


def test_sla_keeps_a_block_with_a_nan_key(random):
    q, k, v = random.qkv(1, 256, 1, 64, keys=640)
    k[0, 500, 0, 3] = math.nan
    assert fovea.attention(q, k, v, sparse=fovea.Sla(0.9)).isnan().all()


@pytest.mark.parametrize(("queries", "keys"), [(0, 70), (70, 0)])
def test_sla_without_queries_or_keys(random, basic_quant, queries, keys):
    q, k, v = random.qkv(1, queries, 2, 64, keys=keys)
    out = fovea.attention(q, k, v, sparse=fovea.Sla(), quant=basic_quant)
    assert torch.equal(out, torch.zeros_like(q))
    blocks = sparse_reference.count_blocks(queries, 128), sparse_reference.count_blocks(keys)
    assert fovea.route(q, k, fovea.Sla()).shape == (1, 2, *blocks)


@pytest.mark.parametrize(
    ("method", "settings", "error", "message"),
    [
        (fovea.Vsa, {"tile": (4, 4, 5)}, ValueError, r"tile is \(4, 4, 5\); .* multiple of 64"),
        (fovea.Vsa, {"tile": (-4, -4, 4)}, ValueError, "tile is"),
        (fovea.Vsa, {"tile": (0, 4, 4)}, ValueError, "tile is"),
        (fovea.Vsa, {"tile": (2**30,) * 3}, ValueError, "to 1024"),
        (fovea.Vsa, {"tile": 128}, TypeError, "tile must be a tuple"),
        (fovea.Vsa, {"prefix": 77}, TypeError, "prefix must be a tuple"),
        (fovea.Vsa, {"prefix": (1.5,)}, TypeError, r"prefix\[0\] must be an int"),
        (fovea.Vsa, {"prefix": (3, (0, 77))}, ValueError, r"prefix\[1\] has 2 entries"),
        (fovea.Vsa, {"prefix": (-1,)}, ValueError, "prefix has -1"),
        (fovea.Vsa, {"prefix": ((2**21,) * 3,)}, ValueError, "must hold 0 to 4194304"),
        (fovea.Vsa, {"prefix": (1,) * 33}, ValueError, "33 segments; the limit is 32"),
        (fovea.Vsa, {"reference_sparsity": 2}, ValueError, "reference_sparsity is 2"),
        (fovea.Sla, {"sparsity": math.nan}, ValueError, "sparsity is nan"),
        (fovea.Sla, {"block": (128, 32)}, ValueError, "a block has 32 tokens"),
        (fovea.Sla, {"block": (2048, 64)}, ValueError, "a block has 2048 tokens"),
    ],
)
def test_bad_settings(method, settings, error, message):
    with pytest.raises(error, match=message):
        method(**settings)


def test_refused_calls(random):
    x, sla = random.normal(1, 128, 1, 64), fovea.Sla()
    with pytest.raises(ValueError, match="prefix holds 207 tokens but q has 128"):
        fovea.route(x, x, fovea.Vsa(prefix=PREFIX), grid=(1, 1, 1))
    with pytest.raises(ValueError, match="holds 128 tokens, but q has 100 after the prefix"):
        fovea.route(x, x, fovea.Vsa(prefix=(28,)), grid=(2, 8, 8))
    with pytest.raises(ValueError, match="prefix has 5 tiles but k has 4 means"):
        fovea.select(x[:, :4], x[:, :4], fovea.Vsa(prefix=PREFIX))
    with pytest.raises(ValueError, match="only Vsa has gates"):
        fovea.attention(x, x, x, sparse=sla, gate=x)
    with pytest.raises(ValueError, match="causal is true but Sla"):
        fovea.route(x, x, sla, causal=True)
    with pytest.raises(NotImplementedError, match="Sla takes no key padding"):
        fovea.route(x, x, sla, kv_lengths=random.lengths(5))
    with pytest.raises(NotImplementedError, match="pool cannot take it"):
        fovea.pool(x, sla)
    with pytest.raises(NotImplementedError, match="select cannot take it"):
        fovea.select(x, x, sla)


def test_the_most_segments(random):
    method = Vsa((1, 1, 9), prefix=((1, 2, 9),) * 32)
    check(method, *random.qkv(1, _tokens(method), 1, 64), None, gauss=False)


def test_lists_are_tuples():
    given = fovea.Vsa(tile=[4, 4, 8], prefix=[3, [1, 2, 3]]), fovea.Sla(block=[64, 64])
    assert {*given} == {fovea.Vsa(0.9, (4, 4, 8), (3, (1, 2, 3))), fovea.Sla(0.85, (64, 64))}


def test_one_graph_serves_every_prefix(random):
    def call(text, video):
        x = torch.cat([text, video], 1)
        vsa = {"sparse": fovea.Vsa(0.5, (4, 4, 8), (text.shape[1], (1, 9, 10))), "grid": (4, 9, 10)}
        return (
            fovea.attention(x, x, x, gate=x, **vsa),
            *(each + 0 for each in (*fovea.pool(x, **vsa), *fovea.order(x, x, **vsa))),
            ~fovea.route(x, x, **vsa),
            ~fovea.route(x, x, fovea.Sla()),
        )

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    video = random.normal(1, 450, 2, 64)
    for tokens in (77, 300):
        text = random.normal(1, tokens, 2, 64)
        for got, expected in zip(compiled(text, video), call(text, video), strict=True):
            assert torch.equal(got, expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"sparse": fovea.Vsa(0.5, (4, 4, 8), (70, (1, 9, 10), 20)), "grid": (3, 9, 10)},
        {"sparse": fovea.Sla()},
    ],
    ids=["vsa", "sla"],
)
def test_traced_shapes(random, options):
    x = random.normal(1, 450, 2, 64)
    with torch._subclasses.FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
        traced = [fovea.route(fake, fake, **options), *fovea.order(fake, fake, **options)]
    real = [fovea.route(x, x, **options), *fovea.order(x, x, **options)]
    assert [each.shape for each in traced] == [each.shape for each in real]


@pytest.mark.parametrize("tile", ["[4, 4, 8]", "['4', 4.0, 8]", "4x4x8", "4 X 4 X 8", "4, 4, 8"])
def test_config_file(tmp_path, tile):
    path = tmp_path / "config.yaml"
    path.write_text(f"sparse:\n  algorithm: VSA\n  tile: {tile}\n  reference_sparsity: 0.5\n")
    assert Config.load(path).sparse == fovea.Vsa(tile=(4, 4, 8), reference_sparsity=0.5)


@pytest.mark.parametrize("method", [fovea.Sla(0.8, (64, 128)), fovea.Vsa(0.8, (4, 8, 8), (), 0.9)])
def test_config_is_saved_whole(tmp_path, method):
    Config(sparse=method).save(tmp_path / "config.yaml")
    assert Config.load(tmp_path / "config.yaml").sparse == method


def test_config_keys():
    assert Config(sparse={"algorithm": "sla", "sparsity_ratio": "0.8"}).sparse == fovea.Sla(0.8)
    for tile in (128, "4x4", [4, 4, 0], [4, 4, "wide"]):
        with pytest.raises(ValueError, match=r"sparse.tile is .*3 whole numbers"):
            Config(sparse={"algorithm": "vsa", "tile": tile})
    with pytest.raises(ValueError, match="a block has 100 tokens"):
        Config(sparse={"algorithm": "sla", "block": [100, 64]})
    with pytest.raises(ValueError, match=r"sparse.prefix is \(77,\); leave it out"):
        Config(sparse=fovea.Vsa(prefix=(77,)))
