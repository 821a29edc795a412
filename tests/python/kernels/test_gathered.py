"""Keys that are looked up one by one: small pages, E4M3 caches, and heads that share a tile."""

import math

import pytest
import torch

import fovea

from ..support.modes import assert_same_bits, check, mild
from ..support.packed import E4M3, Requests, run


@pytest.fixture(params=["auto", "sm80"])
def backend(request, device):
    if request.param != "auto" and device.type == "cpu":
        pytest.skip("the CPU has one backend")
    return request.param


def _check(requests, arguments, backend, **options):
    requests.check(arguments | {"backend": backend}, None, **options)


@pytest.mark.parametrize("head_dim", [48, 128, 256, 512])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("page_size", [1, 5, 48])
def test_pages(random, backend, page_size, fp8, head_dim):
    requests = Requests(random, [1, 40, 0, 3], [900, 129, 5, 3], 4, head_dim, kv_heads=1)
    if fp8:
        requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    _check(requests, requests.paged(page_size, separate=True), backend)


@pytest.mark.parametrize("group", [2, 3, 4, 6, 7, 8, 16])
@pytest.mark.parametrize("options", [{}, {"window": (37, 0)}, {"softcap": 2.0, "causal": False}])
def test_heads_that_share_a_tile(random, backend, group, options):
    queries, keys = [1, 17, 1, 33, 1, 1, 2, 16], [300, 17, 1, 200, 129, 64, 1, 500]
    requests = Requests(random, queries, keys, 2 * group)
    sinks = random.normal(2 * group, mean=2, dtype=torch.float32)
    _check(requests, requests.paged(64), backend, sinks=sinks, **options)


@pytest.mark.unsplit
@pytest.mark.parametrize("queries", [1, 20])
def test_shared_tiles_of_a_batch_with_a_key_mask(device, random, backend, queries):
    q, k, v = mild(*random.qkv(3, queries, 8, 128, keys=2300, kv_heads=2))
    keep = random.keep(3, 2300)
    options = {"mask": keep[:, None, None], "causal": True}
    expected = check(q, k, v, None, **options)
    if device.type == "cuda":
        assert "query heads" in fovea.explain(q, k, v, **options).reason
    k[~keep] = v[~keep] = math.nan
    out = fovea.attention(q, k, v, backend=backend, **options)
    assert torch.allclose(out, expected, atol=0.004)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_e4m3_value_is_read_exactly(device, random, backend, dtype):
    """Each request has one key, so its output is that key's value."""
    values = torch.arange(256, dtype=torch.uint8, device=device).view(4, 1, 1, 64).view(E4M3)
    keys = torch.zeros_like(values.view(torch.uint8)).view(E4M3)
    paged = random.lengths(0, 1, 2, 3)[:, None], random.lengths(1, 1, 1, 1)
    out = fovea.paged_attention(
        random.normal(4, 1, 64, dtype=dtype), keys, values, *paged, random.lengths(*range(5)),
        max_q_len=1, max_kv_len=1, backend=backend,
    )  # fmt: skip
    torch.testing.assert_close(out, values[:, 0].to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("page", [-1, 10**6, 2**31 - 1])
@pytest.mark.parametrize("page_size", [1, 5, 48])
def test_a_bad_page_is_never_followed(random, backend, page_size, page):
    requests = Requests(random, [2, 3], [200, 200], 8)
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    arguments = requests.paged(page_size) | {"backend": backend}
    before = run(arguments)[0]
    arguments["block_table"][0, 199 // page_size] = page
    out = run(arguments)[0]
    assert out[:2].isnan().all()
    assert_same_bits(out[2:], before[2:])


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_many_rounds_of_short_and_empty_requests(random, backend, head_dim):
    """Copies are in flight from one tile to the next."""
    keys = [(37 * i) % 700 if i % 5 else 0 for i in range(200)]
    requests = Requests(random, [1 + i % 3 for i in range(200)], keys, 12, head_dim, kv_heads=3)
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    _check(requests, requests.paged(16), backend)


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6, 1e30])
def test_bf16_queries_keep_their_range_beside_an_e4m3_cache(random, backend, size):
    """Half the rows also have a far larger channel, which no key answers."""
    requests = Requests(random, [1, 70], [300, 129], 4, 128)
    requests.q[::2, :, 0], requests.k[..., 0] = 2**20, 0
    requests.q *= size
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    _check(requests, requests.paged(), backend, scale=0.1 / size)


@pytest.mark.unsplit
@pytest.mark.parametrize("lead", [8, 12, 16, 20])
def test_a_sink_without_a_value_in_an_e4m3_cache(random, backend, lead):
    requests = Requests(random, [4], [2000], 4, 64)
    requests.q[..., 0], requests.k[..., 0] = 2, 0
    requests.k[0], requests.v[0] = 0, 0
    requests.k[0, :, 0] = 4 * lead
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    _check(requests, requests.paged(), backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_left_padding_of_any_finite_bias(device, random, basic_quant, dtype):
    """The first step's reference then rounds coarsely. Each batch entry has a bias of its own."""
    q, k, v = mild(*random.qkv(64, 1, 8, 64, keys=300, kv_heads=1, dtype=dtype))
    mask = torch.zeros(64, 1, 1, 300, device=device)
    mask[..., :140] = -torch.logspace(16, 40, 64, base=2, device=device)[:, None, None, None]
    check(q, k, v, basic_quant, mask=mask)
