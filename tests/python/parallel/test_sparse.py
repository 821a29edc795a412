"""The sparse modes under every scheme, against float64 on the routes that one device chooses."""

import math

import pytest
import torch

import fovea

from ..support import sparse_reference
from ..support.modes import MODES, Random, assert_same_bits
from ..support.sharded import KINDS, MESHES, check_sparse, lopsided, meshes, scheme_of, sharded
from ..support.sparse_methods import (
    RING_METHODS,
    Clustered,
    Pattern,
    Sol,
    Vsa,
    block_means,
    clustered,
    make_inputs,
    make_method,
    random_pattern,
)

#: 18 tiles, most of them partial; or 7 blocks of 64 and one of 2.
GRID, TOKENS = (5, 9, 10), 450


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


@meshes(*KINDS)
@pytest.mark.parametrize("name", RING_METHODS)
def test_every_method(mesh, random, basic_quant, name):
    q, k, v = make_inputs(name, random, 2, TOKENS, 4, 32)
    method = make_method(name, random, q, k, v, GRID)
    result = check_sparse(mesh, method, q, k, v, basic_quant, split=lopsided)
    gathers = name.startswith(("skip", "pattern")) and list(MESHES[mesh]) != ["ulysses"]
    expected = "ulysses+" * ("ulysses" in MESHES[mesh]) + "all_gather"
    assert result.scheme == (expected if gathers else scheme_of(mesh))
    assert result.plans[0].fallback == gathers


@meshes("u2a2x2")
@pytest.mark.parametrize("name", RING_METHODS)
def test_grouped_heads_first(mesh, random, name):
    q, k, v = make_inputs(name, random, 1, TOKENS, 6, 32, kv_heads=3)
    method = make_method(name, random, q, k, v, GRID)
    check_sparse(mesh, method, q, k, v, layout="HND", callables=True)


@meshes()
@pytest.mark.parametrize("name", RING_METHODS)
@pytest.mark.parametrize("mode", ["int8-pv8", "fp8-pv16"])
def test_other_recipes(mesh, random, name, mode):
    q, k, v = make_inputs(name, random, 1, TOKENS, 3, 64)
    check_sparse(mesh, make_method(name, random, q, k, v, GRID), q, k, v, MODES[mode], given=False)


@meshes("u3")
@pytest.mark.parametrize("name", ["vsa-gated", "sol-hilbert", "skip"])
def test_all_gather(mesh, random, name):
    q, k, v = make_inputs(name, random, 1, TOKENS, 2, 32)
    method = make_method(name, random, q, k, v, GRID)
    assert check_sparse(mesh, method, q, k, v, scheme="all_gather").scheme == "all_gather"


@meshes("u4", among=["u2", "u3", "u4", "u8"])
@pytest.mark.parametrize("name", ["vsa-gated", "sol-hilbert"])
def test_ulysses_gives_the_bits_of_one_device(mesh, random, basic_quant, name):
    q, k, v = random.qkv(1, TOKENS, 6, 32)
    options = make_method(name, random, q, k, v, GRID).arguments() | {"quant": basic_quant}
    assert_same_bits(sharded(mesh, q, k, v, **options).out, fovea.attention(q, k, v, **options))


@meshes("u3", among=["u2", "u3"])
def test_clustered_under_ulysses(mesh, random, basic_quant):
    q, k, v = random.qkv(2, TOKENS, 6, 32, kv_heads=3)
    method, lengths = Clustered(0.3, ((10, 80),)), random.lengths(TOKENS, 300)
    result = check_sparse(mesh, method, q, k, v, basic_quant, split=lopsided, kv_lengths=lengths)
    alone = fovea.attention(q, k, v, quant=basic_quant, kv_lengths=lengths, **method.arguments())
    assert_same_bits(result.out, alone)


@meshes("u3", among=["u3"])
def test_clustered_sinks_count_from_the_first_replicated_key(mesh, random):
    q, k, v = random.qkv(1, TOKENS, 3, 32, keys=70 + TOKENS)
    text = {"replicated_k": k[:, :70], "replicated_v": v[:, :70]}
    sparse = fovea.Clustered(0.3, (0, 70))
    out = sharded(mesh, q, k[:, 70:], v[:, 70:], sparse=sparse, **text).out
    assert_same_bits(out, fovea.attention(q, k, v, sparse=sparse))


@meshes("r3")
@pytest.mark.parametrize("gates", [["gate"], ["fine_gate"]], ids=str)
@pytest.mark.parametrize("grid", [(4, 8, 8), (2, 3, 7)], ids=str)
def test_vsa_on_whole_tiles_and_on_few(mesh, random, gates, grid):
    q, k, v = random.qkv(2, math.prod(grid), 3, 32)
    check_sparse(mesh, Vsa(grid, **{name: random.normal(*q.shape) for name in gates}), q, k, v)


@meshes("r2", "a1x2")
@pytest.mark.parametrize("order", ["native", "morton"])
@pytest.mark.parametrize("padding", ["lengths", "mask"])
def test_sol_with_padded_text(mesh, random, basic_quant, order, padding):
    """A proxy weighs as much as its block's keys that are present."""
    q, k, v = random.qkv(2, 70 + TOKENS, 4, 32, kv_heads=2)
    method = Sol(1.0, sink=(0, 70), token_order=order, grid=GRID)
    k = clustered(random, k, method.blocks(q))
    lengths = random.lengths(520, 333)
    k[1, 333:] = v[1, 333:] = math.nan
    options = {"kv_lengths": lengths, "scale": 0.2}
    if padding == "mask":
        options["mask"] = random.keep(2, 1, 1, 520, share=0.3)
    check_sparse(mesh, method, q, k, v, basic_quant, **options)


@meshes("r2")
@pytest.mark.parametrize("order", ["native", "hilbert"])
def test_sol_length_out_of_range_gives_nan(mesh, random, order):
    q, k, v = random.qkv(2, TOKENS, 2, 32)
    options = Sol(token_order=order, grid=GRID).arguments()
    out = sharded(mesh, q, k, v, kv_lengths=random.lengths(TOKENS + 1, 9), **options).out
    assert out[0].isnan().all() and out[1].isfinite().all()


@meshes("u2r2")
@pytest.mark.parametrize("form", ["mask", "bsr", "bits"])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_cross_attention_under_a_pattern(mesh, random, form, heads):
    q, k, v = random.qkv(2, 200, 4, 32, keys=300, kv_heads=2)
    blocks = random_pattern(random, q, k)[:, :heads]
    method = Pattern(blocks, form=form, summaries=block_means(k, v))
    check_sparse(mesh, method, q, k, v, kv_lengths=random.lengths(300, 111))


@meshes("r2", among=["u2", "r2", "a2x2", "u2r2"])
def test_sol_keeps_constant_values(mesh, random):
    q, k, _ = random.qkv(1, 8200, 2, 128)
    blocks = sparse_reference.runs(8200, q.device)
    q, k = (clustered(random, x, blocks) for x in (q, k))
    assert (sharded(mesh, q, k, torch.ones_like(k), sparse=fovea.Sol(2.0)).out == 1).all()
