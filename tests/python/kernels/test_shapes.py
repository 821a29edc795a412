"""Lengths, heads, head sizes, dtypes, layouts and strides."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import assert_matches, assert_same_bits, check, sample_rows


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_every_mode(random, any_quant, head_dim, dtype):
    check(*random.qkv(2, 200, 2, head_dim, keys=333, dtype=dtype), any_quant)


@pytest.mark.parametrize("head_dim", [8, 33, 40, 64, 72, 80, 96, 128, 160, 256])
def test_head_sizes(random, quant, head_dim):
    q, k, v = random.qkv(2, 130, 3, head_dim, keys=197)
    if head_dim == 8:
        v += 0.25  # or some row of eight zero-mean values is so short that any error is large
    check(q, k, v, quant)


@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (700, 1), (126, 3000), (1000, 257)])
def test_cross_attention(random, quant, queries, keys):
    heads = 32 if queries == 1 else 4  # The bound is on an average, which needs enough rows.
    check(*random.qkv(2, queries, heads, 64, keys=keys), quant)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 1), (6, 2), (6, 3)])
def test_grouped_heads(random, quant, heads, kv_heads):
    check(*random.qkv(2, 100, heads, 64, keys=150, kv_heads=kv_heads), quant)


@pytest.mark.unsplit
@pytest.mark.parametrize("keys", [2047, 2048, 2049, 2177, 4097, 6200])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_lengths_around_the_accumulator_flush(random, quant, head_dim, keys):
    """The GPU moves its 8-bit accumulators into fp32 every 2,048 keys."""
    q, k, v = random.qkv(1, 200, 1, head_dim, keys=keys)
    # Scores are 0.5 N on a ramp from -2 to 2, so that each window rescales those before it.
    q *= 0.5
    q[..., 0] = head_dim**0.25
    k[0, :, 0, 0] = torch.linspace(-2, 2, keys, device=k.device) * head_dim**0.25
    check(q, k, v, quant)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_more_tiles_than_processors(device, random, quant, head_dim, causal):
    """A persistent block runs several tiles, of different lengths and some of them empty."""
    heads, keys = (24, 2300) if device.type == "cuda" else (2, 700)
    q, k, v = random.qkv(4, 600, heads, head_dim, keys=keys, kv_heads=heads // 2)
    check(q, k, v, quant, causal=causal, kv_lengths=random.lengths(keys, 0, 130, keys - 99))


def test_layouts_agree(random, quant):
    q, k, v = random.qkv(2, 100, 4, 64, keys=170, kv_heads=2)
    expected = check(q, k, v, quant).transpose(1, 2)
    views = [x.transpose(1, 2) for x in (q, k, v)]
    assert_same_bits(check(*views, quant, layout="HND"), expected)
    assert_same_bits(check(*(x.contiguous() for x in views), quant, layout="HND"), expected)


# Each gives [2, 150, 4, 64].
VIEWS = {
    "fused": lambda normal: normal(2, 150, 3, 4, 64)[:, :, 1],
    "every other token": lambda normal: normal(2, 300, 4, 64)[:, ::2],
    "every other channel": lambda normal: normal(2, 150, 4, 128)[..., ::2],
    "odd strides": lambda normal: normal(2, 150, 5, 67)[:, :, 1:, 2:66],
    "tokens first": lambda normal: normal(150, 2, 4, 64).transpose(0, 1),
    "channels first": lambda normal: normal(64, 4, 150, 2).permute(3, 2, 1, 0),
    "expanded batch": lambda normal: normal(1, 150, 4, 64).expand(2, -1, -1, -1),
    "expanded heads": lambda normal: normal(2, 150, 1, 64).expand(-1, -1, 4, -1),
    "overlapping": lambda normal: normal(2, 150, 88).unfold(2, 64, 8),
    "negated": lambda normal: torch._neg_view(normal(2, 150, 4, 64)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(random, basic_quant, view):
    dense = random.qkv(2, 150, 4, 64)
    views = [VIEWS[view](random.normal) for _ in dense]
    check(*views, basic_quant, label="all:")
    for i, name in enumerate("qkv"):
        check(*dense[:i], views[i], *dense[i + 1 :], basic_quant, label=f"{name}:")


def test_expanded_tokens(random, basic_quant):
    q, k, v = random.qkv(2, 150, 4, 64)
    check(q[:, :1].expand_as(q), k, v[:, :1].expand_as(v), basic_quant)


@pytest.mark.parametrize("shape", [(0, 5, 2, 64), (2, 0, 2, 64), (2, 5, 0, 64)], ids=str)
def test_empty_output(random, basic_quant, shape):
    batch, queries, heads, _ = shape
    q, k, v = random.qkv(*shape, keys=7)
    out, lse = fovea.attention(q, k, v, quant=basic_quant, return_lse=True)
    assert (out.shape, lse.shape) == (shape, (batch, heads, queries))
    assert fovea.merge([out, out], [lse, lse])[0].shape == shape


@pytest.mark.parametrize("scale", [0, 0.03, -0.08, 1e-30])
def test_scale(random, quant, scale):
    q, k, v = random.qkv(2, 100, 2, 64, keys=150)
    check(q, k, v, quant, scale=scale)
    # A masked score must not come back as 0 * -inf, or as the largest.
    check(q, k, v, quant, scale=scale, causal=True, kv_lengths=random.lengths(150, 70))
    check(q, k, v, quant, scale=scale, mask=random.keep(2, 1, 1, 150))


def test_equal_inputs_give_equal_bits(random, quant):
    q, k, v = random.qkv(2, 700, 3, 128, keys=2200)
    first = fovea.attention(q, k, v, quant=quant, return_lse=True)
    for _ in range(2):
        again = fovea.attention(q.clone(), k.clone(), v.clone(), quant=quant, return_lse=True)
        assert_same_bits(again[0], first[0])
        assert_same_bits(again[1], first[1])
    assert_same_bits(fovea.attention(q, k, v, quant=quant), first[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("view", ["fused", "every other channel", "odd strides", "channels first"])
def test_out(random, basic_quant, view, dtype):
    q, k, v = random.qkv(2, 150, 4, 64)
    out = VIEWS[view](lambda *shape: q.new_full(shape, math.nan, dtype=dtype))
    assert check(q, k, v, basic_quant, out=out) is out
    assert (~out._base.isnan()).sum() == out.numel()


def test_many_batch_entries_and_heads(random, basic_quant):
    """More than the 65,535 that two of a CUDA grid's three dimensions can hold."""
    for shape in [(66000, 1, 1, 16), (1, 1, 66000, 16)]:
        q, k, v = random.qkv(*shape, keys=2)
        v += 2
        out = fovea.attention(q, k, v, quant=basic_quant)
        some = sample_rows(66000)
        out, q, k, v = (x[some] if shape[0] > 1 else x[:, :, some] for x in (out, q, k, v))
        assert_matches(out, reference.attention(q, k, v)[0], basic_quant, f"{shape}:")
