"""Sparse attention at full scale: long sequences, 64-bit offsets, and the memory that it takes."""

import math
from dataclasses import replace

import pytest
import torch

import fovea

from ..support import sparse_reference
from ..support.modes import assert_matches, assert_same_bits, sample_rows
from ..support.sparse_methods import (
    Pattern,
    Skip,
    Sol,
    Vsa,
    block_means,
    bounds_for,
    check,
    clustered,
    density,
    make_inputs,
    make_method,
    random_pattern,
    tiered,
)

pytestmark = pytest.mark.usefixtures("large_memory")

WAN_720P = (21, 45, 80)


@pytest.mark.parametrize(
    "name", ["vsa-gated", "sol-hilbert", "skip", "pattern-summaries", "clustered"]
)
def test_offsets_past_32_bits(device, random, basic_quant, name):
    # 8.8 GB, of which only the pages in use are ever touched.
    buffer = torch.empty(1, 4200, 2**20, dtype=torch.bfloat16, device=device)
    *views, gate, out = buffer[..., : 5 * 64].unflatten(-1, (5, 1, 64)).unbind(2)
    copies = make_inputs(name, random, 1, 4200, 1, 64)
    for view, copy in zip(views, copies, strict=True):
        view.copy_(copy)
    method = make_method(name, random, *copies, (7, 20, 30))
    expected, _ = check(method, *copies, basic_quant, rows=sample_rows(4200), gauss=False)
    if name == "vsa-gated":
        method = replace(method, gate=gate.copy_(method.gate))
    fovea.attention(*views, quant=basic_quant, out=out, **method.arguments())
    assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vsa", "sol", "sol-morton"])
def test_more_than_2048_blocks(device, random, basic_quant, name):
    grid = (33, 62, 66)  # 2448 tiles, or 2110 blocks
    q, k, v = random.qkv(1, math.prod(grid), 2, 64, kv_heads=1)
    if name == "vsa":
        method = Vsa(grid, 0.9, gate=random.normal(*q.shape))
        blocks = sparse_reference.tiles(grid, device)
    else:
        method = Sol(1.0) if name == "sol" else Sol(1.0, "exact", None, "morton", grid)
        blocks = method.blocks(q)
    q, k, v = (clustered(random, x, blocks) for x in (q, k, v))
    check(method, q, k, v, basic_quant, rows=sample_rows(q.shape[1]), gauss=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "block_size", "summaries"),
    [("mask", 64, True), ("bsr", 64, False), ("bits", 64, False), ("bsr", 192, True)],
)
def test_pattern_of_more_than_2048_blocks(random, basic_quant, form, block_size, summaries):
    q, k, v = random.qkv(1, 400, 2, 128, keys=140001)
    block_mask = random_pattern(random, q, k, block_size, 0.05)
    block_mask[0, 0, 0], block_mask[0, 0, 1, :-1], block_mask[0, 0, 1, -1] = True, False, True
    means = block_means(k, v, block_size) if summaries else None
    check(Pattern(block_mask, block_size, form, means), q, k, v, basic_quant)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vsa", "sol", "pattern"])
def test_half_a_million_tokens(random, basic_quant, name):
    grid = (50, 100, 100)
    q, k, v = random.qkv(1, 500_000, 2, 128, kv_heads=1)
    if name == "pattern":
        method = Pattern(random.keep(1, 1, 7813, 7813, share=0.01), form="bsr")
    else:
        method = Vsa(grid, 0.9, gate=random.normal(*q.shape)) if name == "vsa" else Sol(1.0)
    out, _ = check(method, q, k, v, basic_quant, rows=sample_rows(500_000))
    assert out.isfinite().all()


@pytest.mark.gpu
def test_skip_softmax_over_half_a_million_keys(random, basic_quant):
    q, k, v = tiered(random, 1, 200, 2, 128, keys=500_000, kv_heads=1)
    _, routes = check(Skip(100_000), q, k, v, basic_quant, gauss=False)
    assert 0.1 < density(routes) < 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vsa", "sol"])
def test_wan_720p(random, basic_quant, name, record_property):
    q, k, v = random.qkv(1, math.prod(WAN_720P), 40, 128)
    method = Vsa(WAN_720P, 0.9, gate=random.normal(*q.shape)) if name == "vsa" else Sol(1.0)
    given = {"quant": basic_quant, **method.arguments()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = fovea.attention(q, k, v, **given)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes
    assert out.isfinite().all()

    routes = fovea.route(q, k, given["sparse"], grid=given["grid"])
    heads, rows = [0, 23, 39], sample_rows(q.shape[1])
    if name == "vsa":
        method = replace(method, gate=method.gate[:, :, heads])
    sampled = (x[:, :, heads] for x in (q, k, v))
    expected = method.attention(*sampled, routes[:, heads], rows=rows)[0]
    bounds = bounds_for(basic_quant, gauss=True)
    assert_matches(out[:, rows][:, :, heads], expected, basic_quant, bounds=bounds)

    ratio = extra / (3 * q.nbytes)
    record_property("extra memory over Q, K and V", ratio)
    assert ratio <= 1.5, f"the call took {extra:,} bytes, {ratio:.2f} times Q, K and V"
    assert extra <= fovea.explain(q, k, v, **given).workspace_bytes
