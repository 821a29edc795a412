"""The conventions of SageAttention's and FlashAttention's functions."""

import math

import numpy as np
import pytest
import torch

import fovea
from fovea import Sage, compat

from ..support import reference
from ..support.modes import assert_matches, assert_result, assert_same_bits, mild
from ..support.packed import Requests, assert_same_result

SAGE_VALUES = {
    "sageattn": "auto",
    "sageattn_qk_int8_pv_fp16_triton": "16bit",
    "sageattn_qk_int8_pv_fp16_cuda": "16bit",
    "sageattn_qk_int8_pv_fp8_cuda": "fp8",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "fp8",
}
each_sage = pytest.mark.parametrize("name", SAGE_VALUES)


def _heads_first(random, queries=70, keys=150):
    return [x.transpose(1, 2) for x in mild(*random.qkv(2, queries, 4, 64, keys=keys, kv_heads=2))]


def _packed(requests):
    given = requests.varlen()
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_q_len", "max_kv_len")
    return [given[name] for name in names]


@each_sage
def test_sage_is_hnd_with_a_natural_lse(random, name):
    function, pv, inputs = getattr(compat, name), SAGE_VALUES[name], _heads_first(random)
    result = function(*inputs, return_lse=True)
    assert_result(result, reference.attention(*inputs, layout="HND"), Sage())
    assert_same_bits(function(*inputs), fovea.attention(*inputs, layout="HND", quant=Sage(pv=pv)))

    inputs = [x.transpose(1, 2) for x in inputs]
    out = function(*inputs, "NHD", sm_scale=0.05, smooth_k=False)
    assert_same_bits(out, fovea.attention(*inputs, scale=0.05, quant=Sage(pv=pv, smooth=False)))


@each_sage
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (70, 150), (150, 70)])
def test_sage_causal_is_top_left(device, random, name, queries, keys):
    inputs = _heads_first(random, queries, keys)
    result = getattr(compat, name)(*inputs, is_causal=True, return_lse=True)
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    assert_result(result, reference.attention(*inputs, layout="HND", mask=seen), Sage())


@each_sage
def test_sage_honours_the_keywords_of_sdpa(random, name):
    inputs, mask = _heads_first(random), random.normal(70, 150)
    out = getattr(compat, name)(*inputs, attn_mask=mask, scale=0.03, dropout_p=0.0, enable_gqa=True)
    expected = reference.attention(*inputs, layout="HND", mask=mask, scale=0.03)[0]
    assert_matches(out, expected, Sage())


@each_sage
def test_sage_hints_change_nothing(random, name):
    function, inputs = getattr(compat, name), _heads_first(random)
    hints = {"qk_quant_gran": "per_warp", "pv_accum_dtype": "fp16", "smooth_v": True}
    assert_same_bits(function(*inputs, quantization_backend="cuda", **hints), function(*inputs))


@pytest.mark.cpu
@each_sage
def test_sage_refusals(random, name):
    function, inputs = getattr(compat, name), _heads_first(random)
    with pytest.raises(ValueError, match="tensor_layout is 'BHSD'"):
        function(*inputs, tensor_layout="BHSD")
    with pytest.raises(NotImplementedError, match="head size 513"):
        function(*random.qkv(1, 2, 2, 513))


@pytest.mark.cpu
@each_sage
def test_sage_drops_other_keywords_like_the_original(random, name):
    function, inputs = getattr(compat, name), _heads_first(random)
    expected = function(*inputs, sm_scale=0.2)
    for keyword, value in {"dropout_p": 0.1, "causal": True, "layout": "NHD", "scale": 0.1}.items():
        with pytest.warns(UserWarning, match=f"{keyword} has no effect"):
            assert_same_bits(function(*inputs, sm_scale=0.2, **{keyword: value}), expected)


@pytest.mark.filterwarnings("error")
def test_sage_takes_loose_types(random):
    inputs = _heads_first(random)
    loose = compat.sageattn(*inputs, "HND", 1, torch.tensor(0.25), None, smooth_k=0, window=None)
    assert_same_bits(loose, compat.sageattn(*inputs, "HND", True, 0.25, smooth_k=False))


@each_sage
@pytest.mark.parametrize("head_dim", [257, 384, 512])
def test_sage_is_exact_where_heads_are_too_wide(random, name, head_dim):
    inputs = random.qkv(1, 70, 2, head_dim)
    result = getattr(compat, name)(*inputs, "NHD", is_causal=True, return_lse=True)
    assert_result(result, reference.attention(*inputs, causal=True), None)


def test_sage_varlen_is_exact_where_heads_are_too_wide(random):
    q, k, v = random.qkv(2, 40, 2, 384)
    offsets = random.lengths(0, 40, 80)
    out = compat.sageattn_varlen(*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, 40, 40)
    assert_matches(out.view_as(q), reference.attention(q, k, v)[0], None)


def test_sage_is_in_8_bits_up_to_its_widest_head(random):
    inputs = random.qkv(1, 70, 2, 256)
    assert_same_bits(compat.sageattn(*inputs, "NHD"), fovea.attention(*inputs, quant=Sage()))


def test_sage_varlen(random):
    requests = Requests(random, [20, 70, 9], [20, 100, 5])
    packed = _packed(requests)
    out = compat.sageattn_varlen(*packed, False, 0.05)
    assert_matches(out, requests.expected(scale=0.05)[0], Sage())

    out = compat.sageattn_varlen(*packed, True)
    for request in (0, 1):
        shape = (requests.queries[request], requests.keys[request])
        top_left = torch.ones(shape, dtype=torch.bool, device=out.device).tril()
        expected = requests.expected_of(request, mask=top_left)[0]
        assert_matches(out[requests.rows(request)], expected, Sage())
    assert out[requests.rows(2)].isnan().all()
    with pytest.warns(UserWarning, match="attn_mask has no effect"):
        compat.sageattn_varlen(*packed, attn_mask=out)


def test_flash_is_nhd_and_bottom_right(random):
    inputs = random.qkv(2, 150, 4, 64, keys=70, kv_heads=2)
    assert_same_bits(compat.flash_attn_func(*inputs), fovea.attention(*inputs))
    *result, probabilities = compat.flash_attn_func(
        *inputs, 0.0, 0.2, True, (30, -5), 2.0, None, True, True
    )
    expected = reference.attention(*inputs, scale=0.2, causal=True, window=(30, -1), softcap=2.0)
    assert_result(result, expected, None)
    assert (result[1][..., :80] == -math.inf).all()
    assert probabilities.numel() == 0


def test_flash_varlen(random):
    requests = Requests(random, [20, 70, 9], [20, 100, 5])
    packed = _packed(requests)
    assert_matches(compat.flash_attn_varlen_func(*packed), requests.expected()[0], None)

    options = {"window_size": (9, 30), "softcap": 2.0, "return_attn_probs": True}
    result = compat.flash_attn_varlen_func(*packed, **options)
    assert_result(result, requests.expected(window=(9, 30), softcap=2.0), None)

    # As models make them: with `cumsum`, and with `max`.
    loose = [*packed[:3], *(x.long() for x in packed[3:5]), *map(torch.tensor, packed[5:])]
    assert_same_result(compat.flash_attn_varlen_func(*loose, **options), result)


@pytest.mark.parametrize("max_seqlen_k", [0, 30])
def test_too_small_a_max_seqlen_k_changes_nothing(random, max_seqlen_k):
    requests = Requests(random, [20, 70, 9], [20, 300, 5])
    q, k, v, *rest = (*_packed(requests)[:-1], max_seqlen_k)
    expected, paged = requests.expected()[0], requests.paged(16)
    assert_matches(compat.flash_attn_varlen_func(q, k, v, *rest), expected, None)
    assert_matches(compat.sageattn_varlen(q, k, v, *rest), expected, Sage())
    caches, table = (paged["k_cache"], paged["v_cache"]), paged["block_table"]
    out = compat.flash_attn_varlen_func(q, *caches, *rest, block_table=table)
    assert_matches(out, expected, None)


@pytest.mark.parametrize(
    "window",
    [torch.tensor([9, 30]), np.array([9, 30]), [9, 30], (torch.tensor(9), np.int32(30))],
    ids=["tensor", "array", "list", "scalars"],
)
def test_flash_window_in_any_container(random, window):
    inputs = random.qkv(1, 70, 2, 64, keys=90)
    out = compat.flash_attn_func(*inputs, window_size=window)
    assert_matches(out, reference.attention(*inputs, window=(9, 30))[0], None)


def test_flash_takes_loose_types(random):
    inputs = random.qkv(1, 70, 2, 64)
    loose = compat.flash_attn_func(*inputs, False, torch.tensor(0.25), 1, softcap=torch.tensor(2))
    assert_same_bits(loose, compat.flash_attn_func(*inputs, 0.0, 0.25, True, softcap=2.0))


# By position, as each packed form must pass them on.
FLASH_OPTIONS = (0.0, 0.2, True, (30, 5), 2.0, None, True, True)
MEANING = {"scale": 0.2, "causal": True, "window": (30, 5), "softcap": 2.0}


def test_flash_packed_forms(random):
    q, k, v = random.qkv(2, 70, 4, 64)
    result = compat.flash_attn_qkvpacked_func(torch.stack((q, k, v), 2), *FLASH_OPTIONS)
    assert_result(result, reference.attention(q, k, v, **MEANING), None)

    q, k, v = random.qkv(2, 70, 4, 64, keys=90, kv_heads=2)
    result = compat.flash_attn_kvpacked_func(q, torch.stack((k, v), 2), *FLASH_OPTIONS)
    assert_result(result, reference.attention(q, k, v, **MEANING), None)


def test_flash_varlen_packed_forms(random):
    q, k, v = random.qkv(2, 70, 4, 64)
    qkv, offsets = torch.stack((q, k, v), 2).flatten(0, 1), random.lengths(0, 70, 140)
    out, _, _ = compat.flash_attn_varlen_qkvpacked_func(qkv, offsets, 70, *FLASH_OPTIONS)
    assert_matches(out.view_as(q), reference.attention(q, k, v, **MEANING)[0], None)

    requests = Requests(random, [20, 70, 9], [20, 100, 5])
    q, k, v, *rest = _packed(requests)
    kv = torch.stack((k, v), 1)
    result = compat.flash_attn_varlen_kvpacked_func(q, kv, *rest, *FLASH_OPTIONS)
    assert_result(result, requests.expected(**MEANING), None)


@pytest.mark.cpu
def test_flash_packed_forms_name_a_wrong_shape(random):
    x, offsets = random.normal(1, 9, 2, 4, 64), random.lengths(0, 9)
    with pytest.raises(ValueError, match=r"qkv is \[1, 9, 2, 4, 64\].*\[batch, tokens, 3, heads"):
        compat.flash_attn_qkvpacked_func(x)
    with pytest.raises(ValueError, match=r"kv is \[1, 9, 2, 4, 64\].*\[tokens, 2, heads"):
        compat.flash_attn_varlen_kvpacked_func(x[0, :, 0], x, offsets, offsets, 9, 9)


@pytest.mark.parametrize("page_size", [256, 768, 2048])
def test_flash_varlen_over_pages(random, page_size):
    requests = Requests(random, [20, 70], [2100, 100])
    paged, (q, _, _, *rest) = requests.paged(page_size), _packed(requests)
    caches = paged["k_cache"], paged["v_cache"]
    out = compat.flash_attn_varlen_func(q, *caches, *rest, block_table=paged["block_table"])
    assert_matches(out, requests.expected()[0], None)


def _alibi(slopes, queries, keys):
    rows, columns = (torch.arange(count, device=slopes.device) for count in (queries, keys))
    return -slopes[..., None, None] * (rows[:, None] + keys - queries - columns).abs()


@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (150, 70), (1, 9), (9, 0)])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (True, (30, 5)), (False, (0, 9))]
)
def test_flash_alibi(random, queries, keys, causal, window):
    inputs = random.qkv(2, queries, 4, 64, keys=keys, kv_heads=2)
    slopes = random.normal(2, 4, std=0.2, dtype=torch.float32).abs()
    for given in (slopes, slopes[0]):
        result = compat.flash_attn_func(*inputs, 0.0, 0.2, causal, window, 2.0, given, False, True)
        options = {"scale": 0.2, "causal": causal, "window": window, "softcap": 2.0}
        expected = reference.attention(*inputs, mask=_alibi(given, queries, keys), **options)
        assert_result(result, expected, None)


@pytest.mark.parametrize("page_size", [None, 256])
def test_flash_varlen_alibi(random, page_size):
    requests = Requests(random, [20, 70, 9], [300, 100, 5])
    slopes = random.normal(3, 4, std=0.2, dtype=torch.float32).abs()
    q, k, v, q_offsets, *rest = _packed(requests)
    options = {"alibi_slopes": slopes, "causal": True, "return_attn_probs": True}
    if page_size:
        paged = requests.paged(page_size)
        k, v, options["block_table"] = paged["k_cache"], paged["v_cache"], paged["block_table"]
    out, lse, _ = compat.flash_attn_varlen_func(q, k, v, q_offsets, *rest, **options)
    for request, lengths in enumerate(zip(requests.queries, requests.keys, strict=True)):
        expected = requests.expected_of(
            request, mask=_alibi(slopes[request], *lengths), causal=True
        )
        rows = requests.rows(request)
        assert_result((out[rows], lse[:, rows]), expected, None)

    with pytest.raises(ValueError, match="cu_seqlens_q"):
        compat.flash_attn_varlen_func(q, k, v, q_offsets.flip(0), *rest, **options)
    if page_size:
        options["block_table"][0, 1] = -1
        with pytest.raises(ValueError, match="block_table"):
            compat.flash_attn_varlen_func(q, k, v, q_offsets, *rest, **options)


def test_offset_past_32_bits_does_not_wrap(random):
    q, k, v, offsets, *rest = _packed(Requests(random, [20], [30]))
    assert compat.flash_attn_varlen_func(q, k, v, offsets.long() + 2**32, *rest).isnan().all()


@pytest.mark.cpu
def test_flash_refusals(random):
    calls = [
        (compat.flash_attn_func, random.qkv(1, 9, 4, 64)),
        (compat.flash_attn_varlen_func, _packed(Requests(random, [9], [9]))),
    ]
    for function, inputs in calls:
        with pytest.raises(NotImplementedError, match="dropout_p"):
            function(*inputs, dropout_p=0.1)
        with pytest.raises(ValueError, match=r"alibi_slopes is \[3\].*\[4\] or \[1, 4\]"):
            function(*inputs, alibi_slopes=torch.ones(3))


@pytest.mark.cpu
@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compile_without_a_break(random, fresh_compiler):
    def call(dense, packed):
        return [
            compat.sageattn(*dense, "NHD", True, pv_accum_dtype="fp32"),
            compat.flash_attn_func(*dense, window_size=(9, 9), return_attn_probs=True)[1],
            compat.sageattn_varlen(*packed, True),
            compat.flash_attn_varlen_func(*packed, softcap=2.0),
            compat.flash_attn_func(*dense, causal=True, alibi_slopes=torch.full((2,), 0.1)),
            compat.flash_attn_kvpacked_func(dense[0], torch.stack(dense[1:], 2)),
            compat.sageattn(*(x.repeat(1, 1, 1, 6) for x in dense), "NHD"),
        ]

    inputs = random.qkv(1, 30, 2, 64, keys=50), _packed(Requests(random, [9, 20], [9, 33]))
    results = torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs)
    for result, expected in zip(results, call(*inputs), strict=True):
        assert_same_bits(result, expected)
