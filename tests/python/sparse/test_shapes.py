"""Every sparse method on odd shapes and strides, and what it does to the memory around it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fovea

from ..support.modes import MODES, Random, additive, assert_same_bits, modes_on, sample_rows
from ..support.properties import seeded
from ..support.sparse_methods import (
    METHODS,
    Clustered,
    Pattern,
    Skip,
    Sol,
    Vsa,
    block_means,
    check,
    make_inputs,
    make_method,
    random_pattern,
)

every_method = pytest.mark.parametrize("name", METHODS)
GRID = (5, 9, 10)
# Of 1, 9, 63, 65, 127, 129 and 257 tokens.
SMALL_GRIDS = [(1, 1, 1), (1, 3, 3), (3, 3, 7), (1, 5, 13), (1, 127, 1), (3, 1, 43), (257, 1, 1)]
UNEQUAL_LENGTHS = [(1, 257), (9, 129), (63, 65), (65, 1), (129, 63), (257, 9), (1001, 503)]


@every_method
@pytest.mark.parametrize(("head_dim", "layout"), [(40, "NHD"), (72, "HND"), (128, "HND")])
def test_grouped_heads_and_head_sizes(random, basic_quant, name, head_dim, layout):
    q, k, v = make_inputs(name, random, 2, 450, 6, head_dim, kv_heads=2)
    method, rows = make_method(name, random, q, k, v, GRID), sample_rows(450, 150)
    check(method, q, k, v, basic_quant, layout=layout, rows=rows, gauss=name != "skip")


@every_method
@pytest.mark.parametrize("head_dim", [64, 128])
def test_packed_qkv(random, basic_quant, name, head_dim):
    copies = make_inputs(name, random, 2, 450, 2, head_dim)
    method = make_method(name, random, *copies, GRID)
    expected, _ = check(method, *copies, basic_quant, gauss=name != "skip")
    for axis in (2, 3):
        q, k, v = torch.stack(copies, axis).unbind(axis)
        out = fovea.attention(q, k, v, quant=basic_quant, **method.arguments())
        assert_same_bits(out, expected)


@every_method
def test_misaligned_start_and_fp32_output(random, basic_quant, name):
    copies = make_inputs(name, random, 2, 450, 2, 64, dtype=torch.float16)
    shape, size = copies[0].shape, copies[0].numel()
    flat = copies[0].new_zeros(4, size + 8)
    *inputs, out = (flat[i, i + 1 : i + 1 + size].view(shape) for i in range(4))
    q, k, v = (view.copy_(x) for view, x in zip(inputs, copies, strict=True))
    method = make_method(name, random, q, k, v, GRID)
    for given_out in (out, torch.empty_like(out, dtype=torch.float32)):
        check(method, q, k, v, basic_quant, out=given_out, gauss=False, label=f"{given_out.dtype}:")


@every_method
def test_fp32_inputs_on_the_cpu(name):
    random = Random(torch.device("cpu"))
    q, k, v = make_inputs(name, random, 1, 450, 2, 160, dtype=torch.float32)
    check(make_method(name, random, q, k, v, GRID), q, k, v, None)


def _amid_nan(x):
    """A copy of x that is a slice, along every axis, of a buffer of NaN; and that buffer."""
    batch, tokens, heads, head_dim = x.shape
    buffer = x.new_full((batch + 1, tokens + 2, heads + 1, head_dim + 16), math.nan)
    return buffer[:-1, 1:-1, :-1, 8:-8].copy_(x), buffer


def _dirty_the_workspace(inputs, quant, given):
    """Leaves NaN in the memory that the allocator will hand out next."""
    fovea.attention(*(torch.full_like(x, math.nan) for x in inputs), quant=quant, **given)


@every_method
@pytest.mark.parametrize("head_dim", [64, 128])
def test_partial_tiles(random, basic_quant, name, head_dim):
    sizes = [(math.prod(grid), math.prod(grid), grid) for grid in SMALL_GRIDS]
    if name.startswith(("skip", "pattern", "clustered", "sla")):
        sizes += [(queries, keys, None) for queries, keys in UNEQUAL_LENGTHS]
    for queries, keys, grid in sizes:
        inputs = make_inputs(name, random, 2, queries, 3, head_dim, keys=keys)
        q, k, v = (_amid_nan(x)[0] for x in inputs)
        method, label = make_method(name, random, q, k, v, grid), f"{queries} x {keys}:"
        _dirty_the_workspace(inputs, basic_quant, method.arguments())
        out, buffer = _amid_nan(torch.full_like(q, math.nan))
        check(method, q, k, v, basic_quant, out=out, gauss=False, close_calls=True, label=label)
        written = (~buffer.isnan()).sum().item()
        assert written == out.numel(), f"{label} {written - out.numel()} values around the output"


@every_method
def test_equal_inputs_give_equal_bits(device, random, basic_quant, name):
    """On a GPU there is more work than fits at once, so that its order can vary."""
    grid, heads = ((9, 22, 29), 8) if device.type == "cuda" else (GRID, 2)
    q, k, v = inputs = make_inputs(name, random, 1, math.prod(grid), heads, 128)
    method = make_method(name, random, q, k, v, grid)
    rows, given = sample_rows(q.shape[1], 128), method.arguments()
    first, _ = check(method, q, k, v, basic_quant, rows=rows, gauss=name != "skip")
    for _ in range(3):
        _dirty_the_workspace(inputs, basic_quant, given)
        assert_same_bits(fovea.attention(q, k, v, quant=basic_quant, **given), first)


@pytest.mark.parametrize("name", ["vsa", "sol", "skip", "pattern", "clustered"])
def test_workspace_is_linear_in_the_length_but_for_the_routes(device, random, basic_quant, name):
    def workspace(grid):
        x = torch.empty(1, math.prod(grid), 8, 128, dtype=torch.bfloat16, device=device)
        given = make_method(name, random, x, x, x, grid).arguments()
        return fovea.explain(x, x, x, quant=basic_quant, **given).workspace_bytes

    short, long = workspace((16, 32, 32)), workspace((16, 64, 64))
    routes = 8 * 1024**2 * 8  # a score and an index for each pair of blocks in each head
    assert long <= 4.1 * short + routes, f"{short:,} bytes grew to {long:,}"


def _draw_method(draw, random, name, q, k, v, grid):
    if name == "vsa":
        gates = (random.normal(*q.shape, std=0.3, mean=1, dtype=q.dtype) for _ in range(2))
        return Vsa(
            grid, draw(st.floats(0, 1)), *(x if draw(st.booleans()) else None for x in gates)
        )
    if name == "sol":
        text = q.shape[1] - math.prod(grid)
        start = draw(st.integers(0, math.prod(grid)))
        return Sol(
            draw(st.sampled_from([-1.0, 0.25, 0.7, 1.5, 3.0])),
            draw(st.sampled_from(["diag", "exact"])),
            (start, start + text) if text else None,
            draw(st.sampled_from(["native", "morton", "hilbert"])),
            grid,
        )
    if name == "clustered":
        ends = st.tuples(*[st.integers(0, k.shape[1])] * 2).map(sorted).map(tuple)
        return Clustered(
            draw(st.sampled_from([0.05, 0.3, 1])), (*draw(st.lists(ends, max_size=2)),)
        )
    if name == "skip":
        return Skip(k.shape[1] * draw(st.sampled_from([0, 0.1, 0.6, 2])))
    block_size = draw(st.sampled_from([64, 64, 128, 192]))
    block_mask = random_pattern(random, q, k, block_size, draw(st.sampled_from([0.2, 0.5, 0.9])))
    summaries = block_means(k, v, block_size) if name == "proxies" else None
    return Pattern(
        block_mask, block_size, draw(st.sampled_from(["mask", "bsr", "bits"])), summaries
    )


def _draw_options(draw, random, name, quant, batch, keys):
    options = {}
    if name in ("skip", "pattern"):
        options["causal"] = draw(st.booleans())
    # Summaries of keys that the lengths hide have a test of their own.
    shortest = keys // 2 if name == "proxies" else 0
    if name != "vsa" and draw(st.booleans()):
        lengths = (draw(st.integers(shortest, keys)) for _ in range(batch))
        options["kv_lengths"] = random.lengths(*lengths)
    if name != "vsa" and draw(st.booleans()):
        keep = random.keep(batch, 1, 1, keys, share=draw(st.sampled_from([0.3, 0.95])))
        takes_bias = quant is None or (name == "skip" and not options["causal"])
        takes_bias &= name not in ("sol", "clustered")
        boolean = not takes_bias or draw(st.booleans())
        options["mask"] = keep if boolean else additive(keep) + random.normal(keys, std=0.5)
    return options


@pytest.mark.parametrize("name", ["vsa", "sol", "skip", "pattern", "proxies", "clustered"])
@seeded(25)
@given(data=st.data())
def test_any_call_matches(device, name, data):
    draw = data.draw
    random = Random(device, seed=draw(st.integers(0, 1000)))
    quant = MODES[draw(st.just("exact") | st.sampled_from(modes_on(device)))]
    batch, kv_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    grid = (draw(st.integers(1, 6)), draw(st.integers(3, 11)), draw(st.integers(5, 13)))
    keys = math.prod(grid) + (draw(st.sampled_from([0, 1, 77])) if name == "sol" else 0)
    queries = keys if name in ("vsa", "sol") else draw(st.integers(1, 400))
    if name == "clustered" and draw(st.booleans()):
        queries = keys
    head_dim = draw(st.sampled_from([64, 128]) | st.integers(24, 128))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    shape = (batch, queries, kv_heads * group, head_dim)
    q, k, v = make_inputs(name, random, *shape, keys=keys, kv_heads=kv_heads, dtype=dtype)
    # The bounds are on averages, and a call may have just one row. These leave room for chance.
    q *= 0.7
    v += 0.25

    method = _draw_method(draw, random, name, q, k, v, grid)
    options = _draw_options(draw, random, name, quant, batch, keys)
    if draw(st.booleans()):
        options["scale"] = draw(st.sampled_from([-1, 0.3, 0.8])) * head_dim**-0.5
    layout = draw(st.sampled_from(["NHD", "HND"]))
    check(method, q, k, v, quant, layout=layout, gauss=False, close_calls=True, **options)
