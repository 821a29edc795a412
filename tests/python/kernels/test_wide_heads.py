"""Head sizes above 256, which are exact only."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import assert_result, assert_same_bits, check, mild
from ..support.packed import E4M3, Requests


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [257, 320, 384, 500, 512])
def test_head_sizes(random, head_dim, dtype):
    check(*random.qkv(2, 197, 2, head_dim, keys=333, kv_heads=1, dtype=dtype), None)


@pytest.mark.parametrize("head_dim", [320, 512])
def test_options(random, head_dim):
    inputs = mild(*random.qkv(2, 131, 2, head_dim, keys=261))
    cases = {
        "lengths": {"causal": True, "kv_lengths": random.lengths(0, 100)},
        "key mask": {"mask": random.keep(2, 1, 1, 261)},
        "dense bias": {"mask": random.normal(2, 2, 131, 261)},
        "window": {"window": (70, 9)},
        "softcap": {"softcap": 0.5},
        "sinks": {"sinks": random.normal(2, mean=5, dtype=torch.float32)},
    }
    for name, options in cases.items():
        check(*inputs, None, label=f"{name}:", **options)


@pytest.mark.parametrize("head_dim", [320, 512])
def test_views_of_buffers_full_of_nan(random, head_dim):
    inputs = random.qkv(1, 65, 2, head_dim)
    buffers = inputs[0].new_full((4, 1, 70, 3, head_dim + 8), math.nan)
    *views, out = buffers[:, :, :65, :2, :head_dim]
    for view, x in zip(views, inputs, strict=True):
        view.copy_(x)
    assert_same_bits(check(*views, None, out=out), fovea.attention(*inputs))
    assert (~buffers[3].isnan()).sum() == out.numel()


def test_more_tiles_than_processors(device, random):
    heads = 16 if device.type == "cuda" else 1
    inputs = random.qkv(3, 400, heads, 512, keys=700)
    check(*inputs, None, causal=True, kv_lengths=random.lengths(700, 0, 130))


def test_stages(random):
    q, k, v = random.qkv(1, 70, 2, 512, keys=300)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    parts = [fovea.attend(q, fovea.prepare(*half)) for half in halves]
    assert_result(fovea.merge(*zip(*parts, strict=True)), reference.attention(q, k, v), None)


@pytest.mark.parametrize("head_dim", [320, 512])
def test_packed(random, head_dim):
    requests = Requests(random, [70, 1, 0, 131], [200, 17, 5, 131], 2, head_dim, kv_heads=1)
    requests.check(requests.varlen(), None, label="varlen:")
    for page_size in (16, 128):
        requests.check(requests.paged(page_size), None, label=f"pages of {page_size}:")
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    requests.check(requests.paged(), None, label="E4M3:")


def test_8_bits_are_refused(random):
    with pytest.raises(NotImplementedError, match=r"257.*256"):
        fovea.attention(*random.qkv(1, 4, 1, 257), quant=fovea.Sage())
