"""Pages, their tables, and E4M3 queries, caches and output."""

import math

import pytest
import torch

import fovea

from ..support.modes import assert_lse_matches, assert_result
from ..support.packed import (
    E4M3,
    Requests,
    assert_rounded_to_e4m3,
    assert_same_result,
    filled,
    run,
)

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize("page_size", [1, 5, 8, 16, 32, 48, 64, 96, 100, 128, 256, 512, 1024, 2000])
def test_page_sizes(random, basic_quant, page_size):
    keys = [page_size - 1, page_size, page_size + 1, 1100]
    requests = Requests(random, [9, 1, 17, 140], keys, 4, 128)
    expected = requests.expected(causal=True)
    for layout, separate in [("NHD", False), ("HND", True), ("HND", False), ("NHD", True)]:
        result = run(requests.paged(page_size, layout=layout, separate=separate), quant=basic_quant)
        assert_result(result, expected, basic_quant, f"{layout}, {separate=}:")


@pytest.mark.parametrize("page_size", [5, 16, 48, 64])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_unused_slots_have_no_effect(random, quant, dtype, page_size):
    requests = Requests(random, [16] * 4, [1, 33, 64, 200], 2, 128)
    requests.k, requests.v = requests.k.to(dtype), requests.v.to(dtype)
    expected = requests.check(requests.paged(page_size, fill=0.0, spare=9), quant, causal=False)
    for fill in (math.nan, math.inf, 1e30) if dtype == BF16 else (math.nan, 448.0):
        arguments = requests.paged(page_size, fill=fill, spare=9)
        assert_same_result(run(arguments, quant=quant, causal=False), expected)


def test_unused_table_entries_have_no_effect(random, basic_quant):
    requests = Requests(random, [16] * 4, [0, 16, 33, 200])
    arguments = requests.paged()
    expected = requests.check(arguments, basic_quant)
    table = arguments["block_table"]
    for entry in (0, -1, -(2**31)):
        changed = table.where(table < len(arguments["k_cache"]), entry)
        assert_same_result(run(arguments, quant=basic_quant, block_table=changed), expected)


def test_requests_share_pages(random, basic_quant):
    """Each has a prefix of the same keys, and the table is one row, expanded."""
    whole = Requests(random, [1], [300])
    requests = Requests(random, [20, 70, 1], [300, 100, 16])
    requests.k, requests.v = (torch.cat([x[:n] for n in requests.keys]) for x in (whole.k, whole.v))
    shared = {name: whole.paged()[name] for name in ("k_cache", "v_cache", "block_table")}
    shared["block_table"] = shared["block_table"].expand(3, -1)
    requests.check(requests.paged() | shared, basic_quant)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_caches_with_strides_of_their_own(random, basic_quant, layout):
    requests = Requests(random, [20, 70], [300, 100])
    arguments = requests.paged(32, layout=layout)
    k, v = arguments["k_cache"], arguments["v_cache"]
    arguments["k_cache"] = torch.stack([v, k], 1)[:, 1]
    arguments["v_cache"] = v.transpose(1, 2).contiguous().transpose(1, 2)
    requests.check(arguments, basic_quant)


@pytest.mark.gpu
def test_page_offsets_past_31_bits(random, basic_quant, returns_memory):
    requests = Requests(random, [20, 70], [100, 30])
    arguments = requests.paged(spare=1)
    pool = requests.q.new_empty(9 * 2**27 + 4096)
    for name, start in [("k_cache", 0), ("v_cache", 2048)]:
        spread = pool.as_strided((10, 16, 2, 64), (2**27, 128, 64, 1), start)
        arguments[name] = spread.copy_(arguments[name])
    requests.check(arguments, basic_quant)


@pytest.mark.parametrize("head_dim", [64, 72, 128, 256])
@pytest.mark.parametrize(("queries", "cache"), [(BF16, E4M3), (FP16, E4M3), (E4M3, E4M3)], ids=str)
def test_e4m3_inputs_are_read_exactly(random, basic_quant, queries, cache, head_dim):
    requests = Requests(random, [1, 70, 131], [300, 0, 131], 2, head_dim, kv_heads=1)
    requests.q, requests.k = requests.q.to(queries), requests.k.to(cache)
    requests.v = requests.v.to(cache)
    result = run(requests.paged(), quant=basic_quant, out_dtype=BF16)
    assert result[0].dtype == BF16
    assert_result(result, requests.expected(causal=True), basic_quant)


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3], ids=str)
def test_every_e4m3_value(device, random, dtype):
    """A row with one key is that key's value: subnormal, largest or NaN."""
    requests = Requests(random, [1] * 4, [1] * 4, 1, kv_heads=1)
    requests.q, requests.k = requests.q.to(dtype), requests.k.to(E4M3)
    requests.v = torch.arange(256, device=device).to(torch.uint8).view(E4M3).view(4, 1, 64)
    out, _ = run(requests.paged())
    assert out.dtype == dtype
    torch.testing.assert_close(out.float(), requests.v.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("cache", [BF16, E4M3], ids=str)
def test_scales(device, random, quant, cache, on_device):
    """`k_scale` multiplies the scores before the cap, and neither scale touches a sink."""
    requests = Requests(random, [1, 70, 131], [300, 0, 131])
    requests.k, requests.v = (requests.k * 20).to(cache), (requests.v * 20).to(cache)
    sinks = random.normal(4, mean=4, dtype=torch.float32)
    for k_scale, v_scale, options in [(0.05, 0.03, {}), (-0.04, -3.0, {"softcap": 1.0})]:
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        if on_device:
            scales = {name: torch.tensor([x], device=device) for name, x in scales.items()}
        result = run(requests.paged(), quant=quant, scale=0.1, sinks=sinks, **scales, **options)
        out, lse = requests.expected(causal=True, scale=0.1 * k_scale, sinks=sinks, **options)
        assert_result(result, (out * v_scale, lse), quant, f"{k_scale=}:")


def test_scale_of_zero_on_the_device(device, random, quant):
    """A hidden score must not come back as 0 * -inf."""
    requests = Requests(random, [70, 131], [300, 100])
    result = run(requests.paged(), quant=quant, k_scale=torch.zeros((), device=device))
    assert_result(result, requests.expected(causal=True, scale=0), quant)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, FP16), (FP16, BF16)], ids=str)
def test_other_16_bit_output(random, basic_quant, dtype, out_dtype):
    requests = Requests(random, [1, 70], [300, 131], dtype=dtype)
    buffer = filled(requests.q.shape, math.nan, requests.q.to(out_dtype))
    for how in ({"out_dtype": out_dtype}, {"out": buffer}):
        result = run(requests.paged(), quant=basic_quant, **how)
        assert result[0].dtype == out_dtype
        assert_result(result, requests.expected(causal=True), basic_quant)


@pytest.mark.parametrize("head_dim", [33, 64, 128, 256, 512])
@pytest.mark.parametrize("v_scale", [0.02, 1000.0])
def test_e4m3_output(random, head_dim, v_scale):
    """One scale gives subnormal outputs, and the other saturates."""
    requests = Requests(random, [1, 70, 9], [300, 131, 0], 2, head_dim)
    out, lse = run(requests.paged(), out_dtype=E4M3, v_scale=v_scale)
    expected = requests.expected(causal=True)
    assert_rounded_to_e4m3(out, expected[0] * v_scale)
    assert_lse_matches(lse, expected[1], None)


def test_e4m3_output_is_the_wide_result_rounded(random, quant):
    requests = Requests(random, [1, 70, 9], [300, 131, 0])
    buffer = filled((80, 5, 67), math.nan, requests.q.to(E4M3))
    out, _ = run(requests.paged(), quant=quant, out=buffer[:, 1:, 3:])
    assert_rounded_to_e4m3(out, run(requests.paged(), quant=quant)[0].double())
    assert (~buffer.float().isnan()).sum() == out.numel()


@pytest.mark.cpu
def test_skip_softmax_takes_any_head_size_on_the_cpu(random):
    for head_dim in (256, 512):
        requests = Requests(random, [70], [300], 2, head_dim)
        result = run(requests.paged(), sparse=fovea.SkipSoftmax(1e-30))
        assert_result(result, requests.expected(causal=True), None)


def test_varlen_keys_past_their_length_have_no_effect(random, quant):
    """Keys are packed with room to grow, and causal rows align to the used length."""
    spans, used = Requests(random, [20, 70, 9], [100, 64, 300]), [33, 0, 300]
    requests = Requests(random, spans.queries, used)
    arguments = spans.varlen() | {"q": requests.q, "kv_lengths": random.lengths(*used)}
    for name in ("k", "v"):
        arguments[name].fill_(math.nan)
        for request, length in enumerate(used):
            own = getattr(requests, name)[requests.own_keys(request)]
            arguments[name][spans.own_keys(request)][:length] = own
    requests.check(arguments, quant)
