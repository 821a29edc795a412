"""The gradients of sparse attention, against float64 autograd along the routes that it chose."""

import math

import pytest
import torch

import fovea
from fovea import BlockSparse, Sla, Vsa

from ..support import gradients, sparse_reference
from ..support.gradients import EIGHT_BIT, EXACT, GATED, deterministic, leaves
from ..support.modes import additive, assert_same_bits
from ..support.sparse_methods import to_bits, to_bsr


@pytest.fixture(autouse=True)
def _trains(device):
    gradients.skip_without_backward(device)


def _check_pattern(random, q, k, v, pattern, size=64, sparse=None, quant=None, **options):
    routes = sparse_reference.pattern_routes(q, k, pattern, size).exact
    blocks = [sparse_reference.runs(x.shape[1], x.device, size) for x in (q, k)]
    sparse = sparse or BlockSparse(pattern, size)
    d_lse = random.normal(len(q), q.shape[2], q.shape[1], dtype=torch.float32)
    return gradients.check(
        lambda **x: fovea.attention(**x, sparse=sparse, quant=quant, return_lse=True, **options),
        lambda **x: gradients.attention(**x, routes=(routes, *blocks), **options),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape, dtype=q.dtype), d_lse),
        EXACT if quant is None else EIGHT_BIT,
    )


def _pattern(random, q, k, size=64, share=0.5):
    counts = (sparse_reference.count_blocks(x.shape[1], size) for x in (q, k))
    return random.keep(len(q), q.shape[2], *counts, share=share)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(70, 130, 64), (333, 460, 64), (400, 530, 128), (450, 390, 192)]
)
@pytest.mark.parametrize("head_dim", [24, 64, 128])
def test_patterns(random, queries, keys, size, head_dim):
    q, k, v = random.qkv(2, queries, 2, head_dim, keys=keys, kv_heads=1)
    _check_pattern(random, q, k, v, _pattern(random, q, k, size), size)


def test_more_blocks_than_a_word_has_bits(random):
    q, k, v = random.qkv(1, 130, 2, 16, keys=64 * 35 + 9, dtype=torch.float16)
    _check_pattern(random, q, k, v, _pattern(random, q, k))


@pytest.mark.parametrize("form", ["bsr", "bits", "key heads", "shared"])
def test_forms(random, form):
    q, k, v = random.qkv(2, 200, 4, 64, keys=260, kv_heads=2)
    pattern = _pattern(random, q, k)
    pattern = {"key heads": pattern[:, :2], "shared": pattern[0, 0]}.get(form, pattern)
    sparse = None
    if form in ("bsr", "bits"):
        sparse = (
            BlockSparse.from_bsr(*to_bsr(pattern))
            if form == "bsr"
            else BlockSparse.from_bits(to_bits(pattern))
        )
    _check_pattern(random, q, k, v, pattern, sparse=sparse)


@pytest.mark.ragged
def test_rows_with_no_keys_and_blocks_that_no_query_visits(random, basic_quant):
    q, k, v = random.qkv(1, 330, 2, 128, keys=400)
    pattern = _pattern(random, q, k, share=0.7)
    pattern[..., [1, 5], :] = pattern[..., [0, 2, 3, 6]] = False
    found = _check_pattern(random, q, k, v, pattern, quant=basic_quant)
    queries, keys = (sparse_reference.runs(x.shape[1], x.device) for x in (q, k))
    assert not found["q"][:, (queries == 1) | (queries == 5)].any()
    for name in "kv":
        assert not found[name][:, ~pattern.any(2).any(1)[0, keys]].any()


def test_no_block_at_all(random):
    q, k, v = random.qkv(1, 130, 2, 64)
    found = _check_pattern(random, q, k, v, _pattern(random, q, k, share=0))
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("kind", ["boolean", "additive"])
@pytest.mark.parametrize("causal", [False, True])
def test_key_masks_lengths_and_causality(random, kind, causal):
    q, k, v = random.qkv(2, 260, 2, 64, keys=330)
    keep, lengths = random.keep(2, 1, 1, 330, share=0.8), random.lengths(330, 200)
    mask = keep if kind == "boolean" else additive(keep) + random.normal(2, 1, 1, 330)
    k[1, 200:], v[1, 200:] = math.nan, math.nan
    options = {"mask": mask, "kv_lengths": lengths, "causal": causal, "scale": 0.2}
    _check_pattern(random, q, k, v, _pattern(random, q, k, share=0.7), **options)


def test_a_malformed_row_gives_nan(random):
    inputs = leaves(*random.qkv(1, 128, 1, 64))
    sparse = BlockSparse.from_bsr(random.lengths(0, 2, 4)[None, None], random.lengths(0, 1, 1, 0))
    dq, _, _ = torch.autograd.grad(fovea.attention(*inputs, sparse=sparse).sum(), inputs)
    assert dq[:, :64].isfinite().all()
    assert dq[:, 64:].isnan().all()


def test_backward_follows_the_routes_of_the_forward_pass(random):
    inputs = leaves(*random.qkv(1, 200, 2, 64))
    pattern = _pattern(random, *inputs[:2])
    loss = fovea.attention(*inputs, sparse=BlockSparse(pattern)).sum()
    with deterministic():
        expected = torch.autograd.grad(loss, inputs, retain_graph=True)
        pattern.data.logical_not_()
        for found, before in zip(torch.autograd.grad(loss, inputs), expected, strict=True):
            assert_same_bits(found, before)


def _check_routed(random, q, k, v, sparse, blocks, gates=(), quant=None, grid=None, scale=None):
    """For a method with a router. `blocks` has the block of each query, and of each key."""
    routes = (fovea.route(q, k, sparse, grid=grid, scale=scale), *blocks)
    inputs = {"q": q, "k": k, "v": v} | {
        name: random.normal(*q.shape, dtype=q.dtype) for name in gates
    }
    return gradients.check(
        lambda **x: fovea.attention(**x, sparse=sparse, grid=grid, quant=quant, scale=scale),
        lambda **x: gradients.gated(**x, routes=routes, scale=scale),
        inputs,
        (random.normal(*q.shape, dtype=q.dtype),),
        EIGHT_BIT if quant else GATED if gates else EXACT,
    )


def _check_vsa(
    random, grid, sparsity, shape=(1, 2, 64), *, sizes=None, tile=(4, 4, 4), prefix=(), **options
):
    """Each tile has a mean of its own, so that the coarse term is no mere average."""
    batch, heads, head_dim = shape
    tiles = sparse_reference.tiles(grid, random.device, tile, prefix)
    tensors = random.qkv(batch, len(tiles), heads, head_dim, **(sizes or {}))
    q, k, v = (x + x[:, tiles] / 2 for x in tensors)
    return _check_routed(
        random, q, k, v, Vsa(sparsity, tile, prefix), (tiles, tiles), grid=grid, **options
    )


BOTH = ("gate", "fine_gate")


@pytest.mark.ragged
@pytest.mark.parametrize("gates", [(), ("gate",), ("fine_gate",), BOTH], ids="+".join)
@pytest.mark.parametrize("grid", [(4, 8, 8), (5, 6, 7), (1, 9, 13)])
def test_vsa(random, grid, gates):
    _check_vsa(random, grid, 0.6, (2, 2, 128), gates=gates)


@pytest.mark.parametrize("head_dim", [8, 40, 64, 96])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_vsa_with_grouped_heads(random, head_dim, dtype):
    sizes = {"kv_heads": 2, "dtype": dtype}
    _check_vsa(random, (5, 6, 9), 0.75, (1, 4, head_dim), sizes=sizes, gates=BOTH, scale=0.11)


@pytest.mark.parametrize("sparsity", [0, 1])
def test_vsa_at_the_ends(random, sparsity):
    _check_vsa(random, (5, 6, 7), sparsity, gates=BOTH)


def test_vsa_after_an_8_bit_forward_pass(random, quant):
    _check_vsa(random, (5, 8, 9), 0.5, (1, 2, 128), gates=BOTH, quant=quant)


@pytest.mark.ragged
@pytest.mark.parametrize("prefix", [(), (70, 5), (30, (2, 5, 9))], ids=str)
@pytest.mark.parametrize("tile", [(4, 4, 4), (4, 4, 8), (3, 8, 8), (4, 8, 8)], ids=str)
def test_vsa_with_wide_tiles_and_a_prefix(random, tile, prefix):
    """Some of a wide tile's blocks of 64 then hold no token."""
    sizes = {"kv_heads": 1}
    _check_vsa(random, (5, 9, 10), 0.6, sizes=sizes, tile=tile, prefix=prefix, gates=BOTH)


@pytest.mark.ragged
@pytest.mark.parametrize("block", [(128, 64), (64, 128), (192, 128)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(460, 460), (200, 650)])
def test_sla(random, basic_quant, block, queries, keys):
    q, k, v = random.qkv(1, queries, 2, 128, keys=keys, kv_heads=1)
    blocks = [
        sparse_reference.runs(x.shape[1], x.device, size)
        for x, size in zip((q, k), block, strict=True)
    ]
    _check_routed(random, q, k, v, Sla(0.5, block), blocks, quant=basic_quant)


def test_the_coarse_term_alone(random):
    """With a fine gate of zeros, every gradient passes through the means."""
    grid = (5, 6, 9)
    tiles = sparse_reference.tiles(grid, random.device)
    q, k, v = (x + x[:, tiles] for x in random.qkv(2, len(tiles), 4, 64, kv_heads=2))
    options = {"sparse": Vsa(0.5), "grid": grid, "fine_gate": torch.zeros_like(q)}
    gradients.check(
        lambda **x: fovea.attention(**x, **options),
        lambda q, k, v, gate: gate * gradients.coarse_term(q, k, v, tiles),
        {"q": q, "k": k, "v": v, "gate": random.normal(*q.shape)},
        (random.normal(*q.shape),),
        GATED,
    )


@pytest.mark.parametrize("learned", ["q", "v", *BOTH])
def test_one_gradient_in_the_other_layout(random, learned):
    def differentiate(layout, names):
        moved = {name: x.transpose(1, 2) if layout == "HND" else x for name, x in given.items()}
        inputs = {name: x.detach().requires_grad_(name in names) for name, x in moved.items()}
        out = fovea.attention(**inputs, sparse=Vsa(0.5), grid=(5, 6, 7), layout=layout)
        return torch.autograd.grad(out, inputs[learned], moved["k"])[0]

    given = {name: random.normal(2, 210, 2, 64) for name in ("q", "k", "v", *BOTH)}
    with deterministic():
        assert_same_bits(
            differentiate("HND", [learned]).transpose(1, 2), differentiate("NHD", given)
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("returns_memory")
@pytest.mark.parametrize(("grid", "heads"), [((9, 18, 22), 4), ((13, 30, 26), 2)])
def test_large_vsa(random, grid, heads, basic_quant):
    _check_vsa(random, grid, 0.9, (1, heads, 128), gates=("gate",), quant=basic_quant)


@pytest.mark.gpu
@pytest.mark.usefixtures("returns_memory")
@pytest.mark.parametrize(("queries", "keys"), [(4000, 4100), (12000, 200), (700, 40000)])
def test_large_patterns(random, queries, keys):
    q, k, v = random.qkv(1, queries, 4, 128, keys=keys, kv_heads=2)
    pattern = _pattern(random, q, k, share=0.2)
    pattern[..., 1] = True  # A block that every query visits.
    _check_pattern(random, q, k, v, pattern)
