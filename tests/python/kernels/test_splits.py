"""Splitting the keys among thread blocks when the queries cannot fill a GPU."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import additive, assert_matches, assert_result, check, mild
from ..support.packed import E4M3, Requests, assert_rounded_to_e4m3, assert_same_result, run

pytestmark = pytest.mark.gpu


@pytest.fixture
def split(monkeypatch):
    return lambda count: monkeypatch.setenv("FOVEA_SPLITS", str(count))


def test_few_queries_split_by_themselves(random, split, basic_quant):
    """LTX-2's attention from video to audio."""
    inputs = random.qkv(1, 126, 32, 64, keys=32640)
    out = check(*inputs, basic_quant)
    assert fovea.attention(*inputs, quant=basic_quant).equal(out)
    # The partial results are in the workspace.
    workspace = fovea.explain(*inputs, quant=basic_quant).workspace_bytes
    split(1)
    assert workspace > fovea.explain(*inputs, quant=basic_quant).workspace_bytes


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_any_number_of_splits(random, split, quant, head_dim):
    """With 64, most splits have no keys."""
    inputs = mild(*random.qkv(2, 197, 4, head_dim, keys=1001, kv_heads=2))
    expected, workspaces = reference.attention(*inputs), []
    for count in (1, 2, 3, 64):
        split(count)
        result = fovea.attention(*inputs, quant=quant, return_lse=True)
        assert_result(result, expected, quant, f"{count} splits:")
        workspaces.append(fovea.explain(*inputs, quant=quant).workspace_bytes)
    assert workspaces[0] < workspaces[1] < workspaces[2]


def test_options(random, split, quant):
    q, k, v = mild(*random.qkv(3, 197, 2, 64, keys=1001))
    lengths, sinks = random.lengths(1001, 0, 130), random.normal(2, mean=6, dtype=torch.float32)
    dense = random.keep(197, 1001)
    dense[5], dense[6, :900], dense[7, 100:] = False, False, False
    cases = {
        "causal": {"causal": True, "kv_lengths": lengths},
        "window": {"window": (300, 20), "kv_lengths": lengths},
        "sinks, counted once": {"sinks": sinks, "kv_lengths": lengths, "causal": True},
        "key mask": {"mask": torch.arange(1001, device=q.device) > 800},
        "key bias": {"mask": random.normal(3, 1, 1, 1001, std=0.5)},
        "dense mask": {"mask": dense, "sinks": sinks},
        "dense bias": {"mask": additive(dense), "softcap": 0.5},
    }
    split(3)
    for name, options in cases.items():
        check(q, k, v + 1, quant, label=f"{name}:", **options)


def test_offsets_that_smoothing_removes(random, split, quant):
    q, k, v = random.qkv(1, 70, 2, 128, keys=1001)
    split(4)
    check(q, k + random.normal(128, std=30), v + 5, quant)


def test_splits_of_very_different_weight(random, split, basic_quant):
    q, k, v = mild(*random.qkv(1, 70, 2, 64, keys=1024))
    split(4)
    for step in (-200, 200):
        levels = (torch.arange(1024, device=q.device) // 256 * step).float()
        check(q, k, v, basic_quant, mask=levels)


@pytest.mark.parametrize("head_dim", [33, 320, 512])
def test_out_and_head_sizes(random, split, head_dim):
    q, k, v = random.qkv(2, 70, 2, head_dim, keys=700, dtype=torch.float16)
    split(3)
    for dtype in (torch.float16, torch.float32):
        buffer = q.new_full((2, 3, 71, head_dim + 1), math.nan, dtype=dtype)
        out = buffer[:, 1:, 1:, 1:].transpose(1, 2)
        check(q, k, v, None, out=out, causal=True)
        assert (~buffer.isnan()).sum() == out.numel()


def test_attend(random, split, basic_quant):
    q, k, v = mild(*random.qkv(1, 70, 2, 64, keys=1001))
    prepared = fovea.prepare(k, v, quant=basic_quant)
    split(5)
    assert_result(fovea.attend(q, prepared), reference.attention(q, k, v), basic_quant)


def test_nan_is_not_lost_in_the_merge(random, split, basic_quant):
    q, k, v = mild(*random.qkv(3, 70, 2, 64, keys=1001))
    expected = reference.attention(q[2:], k[2:], v[2:])[0]
    k[1, 600] = math.nan
    split(3)
    out = fovea.attention(q, k, v, quant=basic_quant, kv_lengths=random.lengths(1002, 1001, 1001))
    assert out[:2].isnan().all()
    assert_matches(out[2:], expected, basic_quant)


@pytest.mark.parametrize("form", ["varlen", "paged"])
def test_packed(random, split, quant, form):
    requests = Requests(random, [1, 131, 0, 9, 70], [2200, 700, 30, 0, 20])
    arguments, sinks = requests.arguments(form), random.normal(4, mean=5, dtype=torch.float32)
    split(3)
    requests.check(arguments, quant, causal=False, window=(600, 5), sinks=sinks)
    first = requests.check(arguments, quant)
    padded = torch.cat([requests.q, torch.full_like(requests.q[:5], math.nan)])
    out, lse = run(arguments, q=padded, quant=quant)
    assert_same_result((out[:-5], lse[:, :-5]), first)
    assert (out[-5:] == 0).all()
    assert (lse[:, -5:] == -math.inf).all()


def test_decoding_with_e4m3_and_device_scales(device, random, split):
    requests = Requests(random, [1, 1, 2], [5000, 17, 3000], 8, 128)
    requests.q, requests.k, requests.v = (x.to(E4M3) for x in (requests.q, requests.k, requests.v))
    scales = torch.tensor([1.5, 20.0], device=device)
    expected = requests.expected(causal=True, scale=1.5 * 128**-0.5)[0] * 20
    arguments = requests.paged() | {"k_scale": scales[:1], "v_scale": scales[1:]}
    assert_rounded_to_e4m3(run(arguments)[0], expected)
    split(7)
    assert_rounded_to_e4m3(run(arguments)[0], expected)


@pytest.mark.parametrize("value", [0, 65, "many"])
def test_bad_count_is_refused(random, split, value):
    split(value)
    with pytest.raises(ValueError, match=f"FOVEA_SPLITS.*{value}.*64"):
        fovea.attention(*random.qkv(1, 16, 2, 64))
