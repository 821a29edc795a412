"""Values of the kinds that break attention kernels in diffusion pipelines."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import (
    additive,
    assert_matches,
    assert_result,
    assert_same_bits,
    check,
    error,
    sample_rows,
)


@pytest.mark.unsplit
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_accumulator_does_not_overflow(random, quant, dtype):
    shape = (1, 4096, 2, 128)
    q, k = random.normal(*shape, std=0.01, dtype=dtype), random.normal(*shape, dtype=dtype)
    v = random.normal(*shape, mean=2000, std=100, dtype=dtype)
    assert check(q, k, v, quant, rows=sample_rows(4096)).isfinite().all()


def test_bf16_is_not_narrowed_to_fp16(random, quant):
    q, k, v = random.qkv(1, 1024, 2, 128)
    unscaled = check(q, k, v, quant)
    assert_matches(fovea.attention(q, k, v * 2**17, quant=quant), unscaled * 2**17, None, "V:")
    assert_matches(fovea.attention(q * 2**17, k / 2**17, v, quant=quant), unscaled, None, "Q, K:")


@pytest.mark.parametrize("zero", ["q", "k", "v", "tokens", "channel", "nearly"])
def test_zero_scale(random, quant, zero):
    q, k, v = random.qkv(1, 512, 2, 128)
    if zero == "nearly":
        k, v = k * 1e-20, v * 1e-20
    else:
        tokens = [x[:, 128:384] for x in (q, k, v)]
        for view in {"q": [q], "k": [k], "v": [v], "tokens": tokens, "channel": [v[..., 5]]}[zero]:
            view.zero_()
    out = check(q, k, v, quant)
    if zero in ("q", "k"):
        assert_matches(out, v.double().mean(1, keepdim=True).expand_as(out), quant)
    if zero in ("v", "channel"):
        assert (out[..., 5] == 0).all()


@pytest.mark.parametrize("first", [20, 0])
def test_constant_keys(random, quant, first):
    q, k, v = random.qkv(1, 1560, 2, 128, keys=512)
    k[:, first:], v[:, first:] = k[:, -1:].clone(), v[:, -1:].clone()
    out = check(q, k, v, quant)
    if first == 0:
        assert_matches(out, v[:, :1].expand_as(out), None)


@pytest.mark.unsplit
def test_offset_shared_by_all_keys(random, quant):
    q, k, v = random.qkv(1, 8192, 2, 128)
    rows = sample_rows(8192, 256)
    errors = []
    for keys in (k, k + random.normal(128, std=30)):
        out, lse = fovea.attention(q, keys, v, quant=quant, return_lse=True)
        expected = reference.attention(q, keys, v, rows=rows)
        assert_result((out[:, rows], lse[..., rows]), expected, quant)
        errors.append(error(out[:, rows], expected[0]))
    assert errors[1] <= 1.2 * errors[0], f"errors without and with the offset: {errors}"


@pytest.mark.parametrize("std", [500, 5000])
def test_huge_scores_stay_in_range_and_inputs_unchanged(random, any_quant, std):
    q, k, _ = random.qkv(1, 1024, 2, 128, std=std)
    v = random.normal(1, 1024, 2, 128)
    copies = [x.clone() for x in (q, k, v)]
    out, lse = fovea.attention(q, k, v, quant=any_quant, return_lse=True)
    assert lse.isfinite().all()
    assert v.min().item() <= out.min().item()
    assert out.max().item() <= v.max().item()
    # Each row copies about one row of V. Zeros, or a mean, would also lie in range.
    assert out.float().std().item() == pytest.approx(1, abs=0.1)
    for tensor, copy in zip((q, k, v), copies, strict=True):
        assert_same_bits(tensor, copy)


@pytest.mark.unsplit
@pytest.mark.parametrize("peak", [0, -1])
def test_small_probabilities_are_not_lost(device, any_quant, peak):
    q = torch.zeros(1, 128, 1, 64, dtype=torch.bfloat16, device=device)
    k, v = q.new_zeros(1, 32768, 1, 64), q.new_ones(1, 32768, 1, 64)
    q[..., 0], k[:, peak, :, 0], v[:, peak] = 8, 8, 0
    out = fovea.attention(q, k, v, quant=any_quant)
    assert [out.min().item(), out.max().item()] == pytest.approx([0.9166, 0.9166], rel=0.05)


@pytest.mark.unsplit
def test_error_does_not_drift_with_length(random, quant):
    q, rows = random.normal(1, 128, 1, 128, std=0.1), sample_rows(128, 16)
    errors = []
    for keys in (4096, 32768, 262144):
        k, v = random.normal(1, keys, 1, 128), random.normal(1, keys, 1, 128, mean=1, std=0.1)
        out = fovea.attention(q, k, v, quant=quant)[:, rows]
        expected = reference.attention(q, k, v, rows=rows)[0]
        assert_matches(out, expected, quant, f"{keys} keys:")
        errors.append(error(out, expected))
    assert max(errors) <= 1.25 * errors[0], f"errors by length: {errors}"


@pytest.mark.parametrize("drop", [False, -math.inf, -10000], ids=str)
def test_mask_is_not_ignored(device, random, quant, drop):
    q, k, v = random.qkv(2, 512, 2, 64)
    lengths = random.lengths(77, 300)
    keep = torch.arange(512, device=device) < lengths[:, None]
    v[~keep] = 1000
    mask = (keep if drop is False else additive(keep, drop=drop))[:, None, None]
    result = fovea.attention(q, k, v, quant=quant, mask=mask, return_lse=True)
    assert_result(result, reference.attention(q, k, v, kv_lengths=lengths), quant)


def _keep_some_rows(device):
    keep = torch.ones(256, 256, dtype=torch.bool, device=device)
    keep[5] = keep[128:] = False
    return keep


@pytest.mark.parametrize("boolean", [True, False])
def test_rows_with_no_keys(device, random, quant, boolean):
    keep = _keep_some_rows(device)
    out = check(*random.qkv(1, 256, 2, 64), quant, mask=keep if boolean else additive(keep))
    assert (out[:, ~keep[:, 0]] == 0).all()


def test_no_keys_at_all(random, quant):
    q, k, v = random.qkv(1, 256, 2, 64, keys=0)
    out, lse = fovea.attention(q, k, v, quant=quant, return_lse=True)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_lowest_float_mask(device, random, quant, dtype):
    q, k, v = random.qkv(1, 256, 2, 64)
    keep = _keep_some_rows(device)
    mask = additive(keep, dtype, torch.finfo(dtype).min)
    assert check(q, k, v, quant, mask=mask, rows=keep[:, 0].nonzero()[:, 0]).isfinite().all()


def test_lowest_float_key_mask(device, random, quant):
    q, k, v = random.qkv(2, 256, 2, 64)
    keep = torch.arange(256, device=device) < random.lengths(100, 0)[:, None]
    mask = additive(keep, drop=torch.finfo(torch.bfloat16).min)[:, None, None]
    out = fovea.attention(q, k, v, quant=quant, mask=mask)
    assert out.isfinite().all()
    assert_matches(out[:1], reference.attention(q[:1], k[:1, :100], v[:1, :100])[0], quant)


def test_kernel_runs_through_each_entry_point(random, any_quant):
    q, k, _ = random.qkv(4, 64, 32, 128)
    v = random.normal(4, 64, 32, 128, mean=5, std=0.1)
    partial, lse = fovea.attend(q, fovea.prepare(k, v, quant=any_quant))
    results = {
        "attention": fovea.attention(q, k, v, quant=any_quant),
        "out": fovea.attention(q, k, v, quant=any_quant, out=torch.zeros_like(q)),
        "attend": partial,
        "merge": fovea.merge([partial], [lse])[0],
    }
    expected = reference.attention(q, k, v)[0]
    for name, out in results.items():
        assert_matches(out, expected, any_quant, name)


@pytest.mark.parametrize("where", ["q", "k", "v", "key mask", "dense mask"])
def test_nan_input_gives_nan_and_spares_other_batch_entries(random, quant, where):
    q, k, v = random.qkv(2, 150, 2, 64)
    mask = None
    if "mask" in where:
        mask = random.normal(2, 1, 1 if where == "key mask" else 150, 150, std=0.5)
    expected = reference.attention(q, k, v, mask=mask)[0]
    out = torch.zeros_like(q)
    if mask is None:
        {"q": q, "k": k, "v": v}[where][0, 70, 1, 3] = math.nan
        reached = {"q": out[0, 70, 1], "k": out[0, :, 1], "v": out[0, :, 1, 3]}[where]
    else:
        mask[0, :, :, 70] = math.nan
        reached = out[0]
    fovea.attention(q, k, v, quant=quant, mask=mask, out=out)
    assert reached.isnan().all(), f"{reached.isnan().sum().item()} of {reached.numel()} are NaN"
    assert_matches(out[1], expected[1], quant)
