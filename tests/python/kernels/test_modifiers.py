"""Windows, soft caps and sinks in dense attention."""

import math

import pytest
import torch

import fovea
from fovea import Sage

from ..support import reference
from ..support.modes import additive, assert_matches, assert_result, assert_same_bits, check, mild

# Around the edges of tiles, one-sided, and wider than any input.
WINDOWS = [
    (0, 0),
    (1, 2),
    (63, 0),
    (64, 65),
    (128, 127),
    (300, 5),
    (-1, 70),
    (70, -1),
    (0, 2**31 - 1),
]


def _sinks(random, *values):
    return torch.tensor(values, dtype=torch.float32, device=random.device)


@pytest.mark.parametrize(("queries", "keys"), [(333, 333), (70, 601), (401, 150)])
def test_window_holds_exactly_its_keys(device, quant, queries, keys):
    """With equal weights and one-hot values, a row counts the keys that it saw."""
    q = torch.zeros(1, queries, 1, 128, dtype=torch.bfloat16, device=device)
    one_hot = torch.eye(128, device=device)[torch.arange(keys, device=device) % 128]
    v = one_hot.bfloat16()[None, :, None]
    for window, causal in [*((w, False) for w in WINDOWS), ((0, -1), True), ((129, 40), True)]:
        seen = reference.visible(
            torch.arange(queries, device=device), queries, keys, causal, window
        )
        out = fovea.attention(q, v, v, quant=quant, causal=causal, window=window)
        wrong = (out[0, :, 0] * seen.sum(1, keepdim=True) - seen.float() @ one_hot).abs().amax(1)
        assert (wrong < 0.4).all(), f"{window}, {causal=}: rows {(wrong >= 0.4).nonzero().T}"


def test_reference_window_is_bottom_right():
    seen = reference.visible(torch.arange(2), 2, 5, window=(1, 1))
    assert seen.int().tolist() == [[0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_window_follows_the_lengths(random, quant, head_dim):
    inputs = mild(*random.qkv(3, 259, 2, head_dim, keys=777, kv_heads=1))
    lengths = random.lengths(777, 0, 190)
    check(*inputs, quant, window=(200, 33), kv_lengths=lengths)
    check(*inputs, quant, window=(77, 33), kv_lengths=lengths, causal=True)


@pytest.mark.unsplit
def test_window_longer_than_the_accumulator_flush(random, quant):
    check(*mild(*random.qkv(1, 200, 1, 128, keys=5000)), quant, window=(2300, 10))


def test_window_that_hides_nothing(random, basic_quant):
    inputs = random.qkv(1, 100, 2, 64, keys=150)
    for window, causal in [((-1, -1), False), ((149, 99), False), ([149, 0], True)]:
        out = fovea.attention(*inputs, quant=basic_quant, causal=causal, window=window)
        assert_same_bits(out, fovea.attention(*inputs, quant=basic_quant, causal=causal))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_softcap(random, quant, head_dim):
    q, k, v = random.qkv(2, 131, 2, head_dim, keys=333, kv_heads=1)
    check(q, k, v + 0.25, quant, softcap=1.0)
    check(q, k, v + 0.25, quant, softcap=2, scale=-0.7 * head_dim**-0.5, causal=True)


@pytest.mark.parametrize(("softcap", "std"), [(50, 4), (30, 30), (1e6, 1), (1e-3, 1), (5, 300)])
def test_softcap_of_any_size(random, softcap, std):
    q, k, v = random.qkv(1, 131, 2, 128, keys=333)
    check(q * std, k, v, None, softcap=softcap)


def test_softcap_sees_an_offset_shared_by_all_keys(random, any_quant):
    """A plain softmax would ignore it, so smoothing K would give another answer."""
    q, k, v = random.qkv(1, 131, 2, 64, keys=333)
    check(q, k + random.normal(64, std=1.5), v + 0.25, any_quant, softcap=1.0)


@pytest.mark.parametrize("rows", [1, 131])
def test_mask_is_added_after_the_softcap(random, quant, rows):
    inputs = mild(*random.qkv(2, 131, 2, 64, keys=333))
    bias = random.normal(2, 1, rows, 333) + additive(random.keep(2, 1, rows, 333))
    check(*inputs, quant, softcap=0.5, mask=bias)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_sinks(random, quant, head_dim):
    """From no share of the softmax to nearly all of it."""
    inputs = mild(*random.qkv(2, 131, 6, head_dim, keys=333, kv_heads=2))
    sinks = _sinks(random, -math.inf, -200, 0, 5, 7, 30)
    check(*inputs, quant, sinks=sinks)
    check(*inputs, quant, sinks=sinks, scale=-0.03, causal=True)


def test_sinks_with_offsets_in_keys_and_values(random, any_quant):
    """K's mean moves the scores against the sink, and the sink gets none of V's mean."""
    q, k, v = mild(*random.qkv(1, 131, 2, 64, keys=333))
    offset = random.normal(64, std=4 if any_quant is None or any_quant.smooth else 1)
    check(q, k + offset, v + 3, any_quant, sinks=_sinks(random, 5, 7))


def test_sink_far_above_every_score(random, quant):
    inputs = random.qkv(1, 70, 2, 64, keys=200)
    sinks = _sinks(random, 300, 1e4)
    out, lse = fovea.attention(*inputs, quant=quant, sinks=sinks, return_lse=True)
    assert (out.abs() < 1e-30).all()
    torch.testing.assert_close(lse, sinks[:, None].expand_as(lse), rtol=1e-6, atol=0)


@pytest.mark.parametrize("why", ["length", "causal", "window", "mask", "no keys"])
def test_row_with_only_its_sink(random, quant, why):
    q, k, v = random.qkv(1, 200, 2, 64, keys=0 if why == "no keys" else 50)
    options = {
        "length": {"kv_lengths": random.lengths(0)},
        "causal": {"causal": True},
        "window": {"window": (3, 3)},
        "mask": {"mask": random.keep(50, share=0)},
    }.get(why, {})
    sinks = _sinks(random, -3, 2)
    out, lse = fovea.attention(q, k, v + 3, quant=quant, sinks=sinks, return_lse=True, **options)
    assert (out[:, :140] == 0).all()
    torch.testing.assert_close(lse[0, :, :140], sinks[:, None].expand(2, 140))


def test_strided_sinks(random, basic_quant):
    inputs = mild(*random.qkv(1, 70, 3, 64))
    check(*inputs, basic_quant, sinks=_sinks(random, 3, 99, 4, 99, 5)[::2])
    check(*inputs, basic_quant, sinks=_sinks(random, 4).expand(3))


@pytest.mark.parametrize("mask", ["none", "keys", "key bias", "dense", "dense bias"])
def test_all_together(random, quant, mask):
    inputs = mild(*random.qkv(2, 197, 6, 72, keys=389, kv_heads=2, dtype=torch.float16))
    masks = {
        "keys": lambda: random.keep(2, 1, 1, 389),
        "key bias": lambda: random.normal(389, std=0.5),
        "dense": lambda: random.keep(197, 389),
        "dense bias": lambda: additive(random.keep(2, 6, 197, 389)),
    }
    options = {
        "layout": "HND",
        "mask": masks[mask]() if mask in masks else None,
        "kv_lengths": random.lengths(389, 150),
        "sinks": random.normal(6, mean=3, dtype=torch.float32),
        "window": (140, 17),
    }
    inputs = [x.transpose(1, 2) for x in inputs]
    check(*inputs, quant, **options)
    check(*inputs, quant, causal=True, softcap=0.75, **options)


def test_stages(random, basic_quant):
    q, k, v = mild(*random.qkv(2, 131, 4, 64, keys=333, kv_heads=2))
    options = {"window": (100, 20), "sinks": random.normal(4, mean=4, dtype=torch.float32)}
    result = fovea.attend(q, fovea.prepare(k, v, quant=basic_quant), **options)
    assert_result(result, reference.attention(q, k, v, **options), basic_quant)

    unsmoothed = basic_quant and Sage(smooth=False)
    result = fovea.attend(q, fovea.prepare(k, v, quant=unsmoothed), softcap=0.5, **options)
    assert_result(result, reference.attention(q, k, v, softcap=0.5, **options), basic_quant)


def test_one_shard_carries_the_sinks(random, basic_quant):
    q, k, v = mild(*random.qkv(1, 70, 2, 64, keys=300))
    sinks = _sinks(random, 5, 6)
    parts = [
        fovea.attend(q, fovea.prepare(k[:, keys], v[:, keys], quant=basic_quant), sinks=given)
        for keys, given in [(slice(0, 100), None), (slice(100, None), sinks)]
    ]
    result = fovea.merge(*zip(*parts, strict=True))
    assert_result(result, reference.attention(q, k, v, sinks=sinks), basic_quant)


def test_softcap_on_smoothed_keys_is_refused(random):
    q, k, v = random.qkv(1, 16, 2, 64)
    with pytest.raises((ValueError, NotImplementedError), match=r"softcap.*smooth"):
        fovea.attend(q, fovea.prepare(k, v, quant=Sage()), softcap=30)


def test_skip_softmax_with_a_window_and_sinks(device, random, basic_quant):
    """The last 128 keys score 4 less, and are skipped; their large values would show."""
    q, k, v = random.qkv(1, 64, 2, 64, keys=640)
    q.zero_()[..., 0] = 8
    k.zero_()[:, 512:, :, 0] = -4
    v = v + 0.25 + 16 * (k[..., :1] < 0)
    options = {"window": (300, -1), "sinks": _sinks(random, 4, 5)}
    sparse = fovea.SkipSoftmax(640 * math.exp(-2))
    out = fovea.attention(q, k, v, quant=basic_quant, sparse=sparse, **options)
    kept = torch.arange(640, device=device) < 512
    assert_matches(out, reference.attention(q, k, v, mask=kept, **options)[0], basic_quant)
