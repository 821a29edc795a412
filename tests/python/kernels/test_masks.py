"""Causal attention, key lengths, key masks and dense masks."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import additive, assert_result, assert_same_bits, check

MASK_DTYPES = [torch.bool, torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(400, 400), (70, 450), (450, 70), (1, 129)])
def test_causal(random, quant, queries, keys, head_dim):
    heads = 32 if queries == 1 else 2  # The bound is on an average, which needs enough rows.
    check(*random.qkv(2, queries, heads, head_dim, keys=keys), quant, causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_lengths(random, any_quant, causal):
    q, k, v = random.qkv(7, 140, 2, 64, keys=300)
    lengths = random.lengths(300, 0, 1, 64, 128, 129, 299)
    check(q, k, v, any_quant, kv_lengths=lengths, causal=causal)


def test_strided_lengths(random, basic_quant):
    q, k, v = random.qkv(2, 70, 2, 64, keys=100)
    check(q, k, v, basic_quant, kv_lengths=random.lengths(30, -1, 90, -1)[::2])
    check(q, k, v, basic_quant, kv_lengths=random.lengths(30).expand(2))


@pytest.mark.parametrize("filler", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("by", ["lengths", "mask"])
def test_trailing_padding_has_no_effect(device, random, quant, by, filler):
    q, k, v = random.qkv(4, 70, 2, 128, keys=300)
    lengths = random.lengths(1, 33, 128, 200)
    keep = torch.arange(300, device=device) < lengths[:, None]
    options = {"kv_lengths": lengths} if by == "lengths" else {"mask": keep[:, None, None]}
    k[~keep] = v[~keep] = 0
    expected = check(q, k, v, quant, **options)
    k[~keep] = v[~keep] = filler
    assert_same_bits(fovea.attention(q, k, v, quant=quant, **options), expected)


@pytest.mark.parametrize("length", [-1, 201, 2**31 - 1, -(2**31)])
def test_bad_length_gives_nan_rows(random, quant, length):
    q, k, v = random.qkv(2, 70, 2, 64, keys=200)
    lengths = random.lengths(length, 90)
    out, lse = fovea.attention(q, k, v, quant=quant, kv_lengths=lengths, return_lse=True)
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    expected = reference.attention(q[1:], k[1:], v[1:], kv_lengths=lengths[1:])
    assert_result((out[1:], lse[1:]), expected, quant)


def test_fovea_check_names_a_bad_length(random, basic_quant, monkeypatch):
    monkeypatch.setenv("FOVEA_CHECK", "1")
    q, k, v = random.qkv(2, 70, 2, 64, keys=200)
    with pytest.raises(ValueError, match=r"kv_lengths.*201"):
        fovea.attention(q, k, v, quant=basic_quant, kv_lengths=random.lengths(90, 201))
    check(q, k, v, basic_quant, kv_lengths=random.lengths(0, 200))


def _key_pattern(random, pattern):
    """Which of 450 keys each of two batch entries keeps."""
    position = torch.arange(450, device=random.device).expand(2, -1)
    cut = random.lengths(77, 300)[:, None]
    return {
        "prefix": position < cut,
        "suffix": position >= cut,
        "hole": (position < 20) | (position > cut + 130),
        "scattered": random.keep(2, 450),
        "one key": position == cut,
        "all or none": (cut > 100).expand(-1, 450),
    }[pattern]


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize(
    "pattern", ["prefix", "suffix", "hole", "scattered", "one key", "all or none"]
)
def test_key_mask(random, quant, pattern, boolean):
    q, k, v = random.qkv(2, 200, 2, 128, keys=450)
    keep = _key_pattern(random, pattern)
    # Dropped keys must enter no mean and no scale.
    k[~keep], v[~keep] = 300, -1000
    check(q, k, v, quant, mask=(keep if boolean else additive(keep))[:, None, None])


@pytest.mark.parametrize("dtype", MASK_DTYPES[1:], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 1, 333), (333,)], ids=str)
def test_key_bias(random, quant, shape, dtype):
    q, k, v = random.qkv(2, 100, 2, 64, keys=333)
    check(q, k, v, quant, mask=random.normal(*shape, mean=-20, dtype=dtype))


def test_a_large_bias_on_every_key_is_an_ordinary_softmax(random, quant):
    q, k, v = random.qkv(1, 100, 2, 64, keys=150)
    for rows in (1, 100):
        check(q, k, v, quant, mask=q.new_full((rows, 150), -9984), label=f"{rows} mask rows:")


@pytest.mark.parametrize("dtype", MASK_DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 130, 201), (2, 4, 1, 201), (2, 1, 130, 201), (4, 130, 201), (130, 201), (130, 1), ()],
    ids=str,
)
def test_dense_mask(random, quant, shape, dtype):
    q, k, v = random.qkv(2, 130, 4, 64, keys=201, kv_heads=2)
    mask = random.keep(*shape, share=0.7)
    if dtype != torch.bool:
        mask = additive(mask, dtype) + random.normal(*shape, dtype=dtype)
    check(q, k, v, quant, mask=mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_strided_masks(random, basic_quant, dtype):
    q, k, v = random.qkv(2, 130, 2, 128, keys=201)
    draw = random.keep if dtype == torch.bool else random.normal
    masks = {
        "transposed": draw(201, 130).T,
        "sliced": draw(2, 2, 131, 405)[:, :, 1:, 3::2],
        "expanded key mask": draw(2, 1, 1, 201).expand(2, 2, 130, 201),
        "sliced key mask": draw(2, 1, 1, 403)[..., 1::2],
    }
    for name, mask in masks.items():
        check(q, k, v, basic_quant, mask=mask, label=f"{name}:")


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("rows", [1, 210])
def test_mask_with_causal_and_lengths(random, quant, rows, head_dim):
    q, k, v = (x.transpose(1, 2) for x in random.qkv(2, 210, 2, head_dim, keys=400))
    mask, lengths = random.keep(2, 1, rows, 400), random.lengths(390, 150)
    check(q, k, v, quant, layout="HND", mask=mask, causal=True, kv_lengths=lengths)


@pytest.mark.parametrize("drop", [-9984, -math.inf])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_causal_rows_that_see_only_padding(device, random, quant, drop, with_lengths):
    """Under left padding, the first rows are an ordinary softmax over the padded keys."""
    q, k, v = random.qkv(2, 200, 2, 64)
    keep = torch.arange(200, device=device) >= random.lengths(70, 128)[:, None]
    v[~keep] += 8
    mask = additive(keep, drop=drop)[:, None, None]
    lengths = random.lengths(200, 150) if with_lengths else None
    out = check(q, k, v, quant, mask=mask, causal=True, kv_lengths=lengths)
    assert out[0, :70].float().mean().item() == pytest.approx(
        0 if drop == -math.inf else 8, abs=0.2
    )
