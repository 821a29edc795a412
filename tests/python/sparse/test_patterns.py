"""BlockSparse: the caller's own pattern, as a mask, as BSR or as bits."""

import contextlib
import math

import pytest
import torch

import fovea

from ..support import reference, sparse_reference
from ..support.modes import Random, additive, assert_result, assert_same_bits
from ..support.sparse_methods import (
    Pattern,
    assert_same_routes,
    block_means,
    check,
    clustered,
    random_pattern,
    to_bits,
    to_bsr,
)

FORMS = ["mask", "bsr", "bits"]


def _refused_if_additive_in_8_bits(mask, quant):
    if quant is None or mask is None or mask.dtype == torch.bool:
        return contextlib.nullcontext()
    return pytest.raises(NotImplementedError, match="additive")


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gauss(random, quant, dtype, head_dim):
    q, k, v = random.qkv(2, 330, 2, head_dim, keys=700, dtype=dtype)
    check(Pattern(random_pattern(random, q, k)), q, k, v, quant)


@pytest.mark.parametrize("summaries", [False, True])
def test_every_recipe(random, any_quant, summaries):
    q, k, v = random.qkv(1, 200, 2, 128, keys=600)
    means = block_means(k, v) if summaries else None
    check(Pattern(random_pattern(random, q, k), summaries=means), q, k, v, any_quant)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_size", [64, 128, 192])
def test_forms_and_block_sizes(random, basic_quant, form, block_size):
    q, k, v = random.qkv(2, 450, 4, 64, keys=790, kv_heads=2)
    pattern = Pattern(random_pattern(random, q, k, block_size), block_size, form)
    check(pattern, q, k, v, basic_quant, layout="HND" if block_size == 128 else "NHD")


def test_forms_give_the_same_bits(random, basic_quant):
    q, k, v = random.qkv(2, 130, 2, 64, keys=2200)
    block_mask = random_pattern(random, q, k)
    expected = check(Pattern(block_mask), q, k, v, basic_quant)[0]
    indptr, indices = to_bsr(block_mask)
    bits = to_bits(block_mask)

    def strided(x):
        return torch.stack([~x, x], -1)[..., 1]

    patterns = [
        fovea.BlockSparse(block_mask.mT.contiguous().mT),
        fovea.BlockSparse(strided(block_mask)),
        fovea.BlockSparse.from_bsr(indptr, indices),
        fovea.BlockSparse.from_bsr(strided(indptr), strided(indices)),
        # Entries that no row refers to are not part of the pattern.
        fovea.BlockSparse.from_bsr(indptr + 3, torch.cat([~indices[:3], indices, ~indices[:3]])),
        fovea.BlockSparse.from_bits(bits),
        fovea.BlockSparse.from_bits(bits.view(torch.uint32)),
        fovea.BlockSparse.from_bits(strided(bits)),
    ]
    for number, sparse in enumerate(patterns):
        assert_same_routes(fovea.route(q, k, sparse), block_mask, f"pattern {number}:")
        assert_same_bits(fovea.attention(q, k, v, sparse=sparse, quant=basic_quant), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("batch", "heads"), [(1, 6), (2, 1), (1, 1), (2, 2), (1, 2)])
def test_pattern_shared_by_entries_or_heads(random, form, batch, heads):
    q, k, v = random.qkv(2, 130, 6, 64, keys=300, kv_heads=2)
    check(Pattern(random.keep(batch, heads, 3, 5), form=form), q, k, v, None)


@pytest.mark.parametrize("shape", [(3, 5), (4, 3, 5), (2, 4, 1, 5), (2, 1, 3, 1), (5,)], ids=str)
def test_mask_broadcasts(random, shape):
    q, k, v = random.qkv(2, 130, 4, 64, keys=300)
    block_mask = random.keep(*shape, share=0.6)
    check(Pattern(block_mask), q, k, v, None)
    check(Pattern(block_mask.expand(2, 4, 3, 5)), q, k, v, None, label="expanded:")


def test_every_number_of_blocks(device, random, quant):
    """Query block i keeps i key blocks: none, odd and even counts, and all."""
    q, k, v = random.qkv(1, 12 * 64, 2, 128, keys=11 * 64 - 5)
    rank = random.normal(1, 2, 12, 11, dtype=torch.float32).argsort(-1)
    check(Pattern(rank < torch.arange(12, device=device)[:, None]), q, k, v, quant)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key_blocks", [32, 33, 64, 65, 130])
def test_many_key_blocks(random, basic_quant, form, key_blocks):
    q, k, v = random.qkv(1, 200, 2, 64, keys=64 * key_blocks - 7)
    block_mask = random_pattern(random, q, k, share=0.2)
    block_mask[0, 0, 0], block_mask[0, 0, 1, :-1], block_mask[0, 0, 1, -1] = True, False, True
    check(Pattern(block_mask, form=form), q, k, v, basic_quant)


def test_full_pattern_is_dense(device, random, basic_quant):
    q, k, v = random.qkv(1, 200, 2, 128, keys=333)
    sparse = fovea.BlockSparse(torch.ones(4, 6, dtype=torch.bool, device=device))
    result = fovea.attention(q, k, v, sparse=sparse, quant=basic_quant, return_lse=True)
    assert_result(result, reference.attention(q, k, v), basic_quant)


@pytest.mark.parametrize("form", FORMS)
def test_empty_pattern_gives_zeros(random, basic_quant, form):
    q, k, v = random.qkv(2, 130, 2, 64, keys=200)
    pattern = Pattern(random_pattern(random, q, k, share=0), form=form)
    out, _ = check(pattern, q, k, v + 3, basic_quant, out=torch.full_like(q, math.nan))
    assert (out == 0).all()


def test_no_keys_at_all(random, basic_quant):
    q, k, v = random.qkv(1, 130, 2, 64, keys=0)
    sparse = fovea.BlockSparse(random.keep(1, 2, 3, 0))
    out, lse = fovea.attention(q, k, v, sparse=sparse, quant=basic_quant, return_lse=True)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("block_size", [64, 192])
@pytest.mark.parametrize(("queries", "keys"), [(400, 400), (70, 450), (450, 170), (1, 129)])
def test_causal(random, basic_quant, queries, keys, block_size):
    q, k, v = random.qkv(2, queries, 4, 128, keys=keys, kv_heads=1)
    pattern = Pattern(random_pattern(random, q, k, block_size, 0.7), block_size)
    check(pattern, q, k, v, basic_quant, causal=True, gauss=queries > 1)


@pytest.mark.parametrize("causal", [False, True])
def test_lengths(random, quant, causal):
    q, k, v = random.qkv(7, 140, 2, 64, keys=300)
    lengths = random.lengths(300, 0, 1, 64, 128, 129, 299)
    pattern = Pattern(random_pattern(random, q, k, share=0.7), form="bsr")
    check(pattern, q, k, v, quant, kv_lengths=lengths, causal=causal)


@pytest.mark.parametrize("kind", ["boolean", "additive", "bias", "with causal and lengths"])
def test_key_mask(random, basic_quant, kind):
    q, k, v = random.qkv(2, 200, 2, 128, keys=450)
    keep = random.keep(2, 450)
    keep[0, :130] = keep[1, 192:256] = False
    k[~keep], v[~keep] = 300, -1000
    mask, options = keep, {}
    if kind in ("additive", "bias"):
        mask = additive(keep) + (random.normal(2, 450, mean=-20) if kind == "bias" else 0)
    if kind == "with causal and lengths":
        options = {"causal": True, "kv_lengths": random.lengths(440, 230)}
    pattern = Pattern(random_pattern(random, q, k))
    with _refused_if_additive_in_8_bits(mask, basic_quant):
        check(pattern, q, k, v, basic_quant, mask=mask[:, None, None], gauss=False, **options)


@pytest.mark.parametrize(
    ("form", "block_size", "layout", "dtype", "head_dim"),
    [
        ("mask", 64, "NHD", torch.bfloat16, 128),
        ("bsr", 128, "HND", torch.float16, 64),
        ("bits", 192, "NHD", torch.float16, 128),
        ("bsr", 64, "HND", torch.bfloat16, 72),
    ],
    ids=str,
)
def test_summaries(device, random, quant, form, block_size, layout, dtype, head_dim):
    q, k, v = random.qkv(2, 400, 4, head_dim, keys=777, kv_heads=2, dtype=dtype)
    k, v = (clustered(random, x, sparse_reference.runs(777, device, block_size)) for x in (k, v))
    block_mask = random_pattern(random, q, k, block_size, 0.4)
    block_mask[0, 0, 0], block_mask[0, 0, 1] = False, True  # only proxies, and none
    pattern = Pattern(block_mask, block_size, form, block_means(k, v, block_size))
    check(pattern, 0.7 * q, k, v, quant, layout=layout, gauss=False)


@pytest.mark.parametrize("key_blocks", [64, 65, 130])
def test_many_summaries(device, random, basic_quant, key_blocks):
    keys = 64 * key_blocks - 50
    q, k, v = random.qkv(1, 130, 2, 128, keys=keys)
    k, v = (clustered(random, x, sparse_reference.runs(keys, device)) for x in (k, v))
    block_mask = random_pattern(random, q, k, share=0.2)
    block_mask[0, 0, 0, :64] = True  # a whole step of proxies is hidden
    check(Pattern(block_mask, summaries=block_means(k, v)), q, k, v, basic_quant, gauss=False)


@pytest.mark.parametrize("by", ["lengths", "boolean", "bias"])
def test_masks_leave_summaries_and_their_weights_alone(device, random, basic_quant, by):
    q, k, v = random.qkv(2, 200, 2, 64, keys=450)
    lengths = random.lengths(100, 333)
    keep = (torch.arange(450, device=device) < lengths[:, None])[:, None, None]
    options = {
        "lengths": {"kv_lengths": lengths},
        "boolean": {"mask": keep},
        "bias": {"mask": additive(keep) + 2},
    }[by]
    summaries = tuple(random.normal(2, 8, 2, 64, std=0.5) for _ in range(2))
    pattern = Pattern(random_pattern(random, q, k), summaries=summaries)
    with _refused_if_additive_in_8_bits(options.get("mask"), basic_quant):
        check(pattern, q, k, v, basic_quant, gauss=False, **options)


@pytest.mark.parametrize("case", ["larger than V", "one key", "no keys"])
def test_summaries_need_not_lie_in_the_range_of_the_keys(random, basic_quant, case):
    q, k, v = random.qkv(1, 200, 2, 64, keys=450)
    v_summary = random.normal(1, 8, 2, 64, std=20 if case == "larger than V" else 1)
    lengths = random.lengths({"larger than V": 450, "one key": 1, "no keys": 0}[case])
    block_mask = random_pattern(random, q, k)
    block_mask[..., -1] = False
    pattern = Pattern(block_mask, summaries=(random.normal(1, 8, 2, 64, std=0.3), v_summary))
    check(pattern, q, k, v, basic_quant, kv_lengths=lengths, gauss=False)


def _malformed_bsr(fault, device):
    """Two heads of four rows over five key blocks, with one entry spoilt."""
    block_mask = torch.tensor([[1, 0, 1, 0, 1], [0, 1, 1, 1, 0]], dtype=torch.bool)
    indptr, indices = to_bsr(block_mask.repeat(1, 2, 2, 1))
    tensor, at, value = {
        "index at the limit": (indices, 5, 5),
        "huge index": (indices, 14, 2**31 - 1),
        "negative index": (indices, 6, -1),
        "repeated index": (indices, 4, 1),
        "decreasing indices": (indices, 3, 4),
        "offset past the end": (indptr, (0, 1, 4), 25),
        "huge offset": (indptr, (0, 0, 2), 2**31 - 1),
        "negative offset": (indptr, (0, 0, 0), -1),
        "lowest offset": (indptr, (0, 1, 2), -(2**31)),
        "decreasing offsets": (indptr, (0, 0, 4), 8),
    }[fault]
    tensor[at] = value
    return indptr.to(device), indices.to(device)


FAULTS = [
    *("index at the limit", "huge index", "negative index", "repeated index", "decreasing indices"),
    *("offset past the end", "huge offset", "negative offset", "lowest offset"),
    "decreasing offsets",
]


@pytest.mark.parametrize(
    ("fault", "block_size", "summaries"),
    [
        *(pytest.param(fault, 64, False, marks=pytest.mark.ragged) for fault in FAULTS),
        ("huge index", 64, True),
        ("huge offset", 128, True),
        ("repeated index", 192, False),
    ],
)
def test_malformed_bsr_row_is_nan(device, basic_quant, fault, block_size, summaries):
    host = torch.device("cpu")
    q, k, v = Random(host).qkv(1, 3 * block_size + 9, 2, 64, keys=4 * block_size + 30)
    block_mask, malformed = sparse_reference.read_bsr(*_malformed_bsr(fault, host), 5)
    assert 1 <= malformed.sum() <= 2
    means = block_means(k, v, block_size) if summaries else None
    expected = sparse_reference.pattern_attention(q, k, v, block_mask, block_size, means)
    spoilt = malformed[..., sparse_reference.runs(q.shape[1], host, block_size)]

    q, k, v = (x.to(device) for x in (q, k, v))
    given = {"k_summary": means[0].to(device), "v_summary": means[1].to(device)} if means else {}
    sparse = fovea.BlockSparse.from_bsr(*_malformed_bsr(fault, device), block_size, **given)
    assert_same_routes(fovea.route(q, k, sparse).cpu(), block_mask)
    out, lse = fovea.attention(q, k, v, sparse=sparse, quant=basic_quant, return_lse=True)
    out, lse = out.cpu().transpose(1, 2), lse.cpu()
    for name, values in {"output": out[spoilt], "LSE": lse[spoilt]}.items():
        assert values.isnan().all(), f"{name}: {values.isnan().sum()} of {values.numel()} are NaN"
    others = (expected[0].transpose(1, 2)[~spoilt], expected[1][~spoilt])
    assert_result((out[~spoilt], lse[~spoilt]), others, basic_quant)


@pytest.mark.parametrize("fault", FAULTS)
def test_fovea_check_names_a_malformed_row(device, random, monkeypatch, fault):
    monkeypatch.setenv("FOVEA_CHECK", "1")
    q, k, v = random.qkv(1, 200, 2, 64, keys=300)
    with pytest.raises(ValueError, match=r"indices|indptr|BSR"):
        fovea.attention(q, k, v, sparse=fovea.BlockSparse.from_bsr(*_malformed_bsr(fault, device)))
    check(Pattern(random_pattern(random, q, k), form="bsr"), q, k, v, None)


def test_blocks_that_end_in_dropped_keys(device, random, basic_quant):
    """Block n keeps its first n keys, and the last one all of its 30."""
    keys = 65 * 64 + 30
    q, k, v = random.qkv(2, 70, 4, 64, keys=keys, kv_heads=2)
    place = torch.arange(keys, device=device)
    keep = place % 64 < place // 64
    mask = torch.stack([keep, keep.roll(64)])[:, None, None]
    check(Pattern(random_pattern(random, q, k)), q, k, v, basic_quant, mask=mask)
