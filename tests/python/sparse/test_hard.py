"""Every sparse method on the values that break attention kernels."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import assert_matches, assert_same_bits, error, sample_rows
from ..support.sparse_methods import (
    MASKED_METHODS,
    METHODS,
    Pattern,
    Skip,
    block_means,
    check,
    check_routes,
    make_inputs,
    make_method,
)

every_method = pytest.mark.parametrize("name", METHODS)
CUBE = (8, 8, 8)
ODD = {"gauss": False, "close_calls": True}


@every_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_accumulator_does_not_overflow(random, basic_quant, name, dtype):
    """The sum of one block of these values is already past fp16's range."""
    shape = (1, 4096, 1, 128)
    q, k = random.normal(*shape, std=0.01, dtype=dtype), random.normal(*shape, dtype=dtype)
    v = random.normal(*shape, mean=2000, std=100, dtype=dtype)
    method = make_method(name, random, q, k, v, (16, 16, 16))
    assert check(method, q, k, v, basic_quant, rows=sample_rows(4096), **ODD)[0].isfinite().all()


@every_method
def test_bf16_is_not_narrowed_to_fp16(random, basic_quant, name):
    q, k, v = make_inputs(name, random, 1, 512, 2, 128)
    for label, inputs in {"V:": (q, k, v * 2**17), "Q, K:": (q * 2**17, k / 2**17, v)}.items():
        method = make_method(name, random, *inputs, CUBE)
        check(method, *inputs, basic_quant, gauss=False, label=label)


@every_method
@pytest.mark.parametrize("zero", ["q", "k", "v", "tokens", "channel", "nearly"])
def test_zero_scale(random, basic_quant, name, zero):
    q, k, v = random.qkv(1, 512, 1, 128)
    if zero == "nearly":
        k, v = k * 1e-20, v * 1e-20
    else:
        tokens = [x[:, 128:384] for x in (q, k, v)]
        for view in {"q": [q], "k": [k], "v": [v], "tokens": tokens, "channel": [v[..., 5]]}[zero]:
            view.zero_()
    out, _ = check(make_method(name, random, q, k, v, CUBE), q, k, v, basic_quant, **ODD)
    if zero in ("v", "channel"):
        assert (out[..., 5] == 0).all(), f"zeros became {out[..., 5].abs().max().item():.4g}"


@every_method
@pytest.mark.parametrize("first", [20, 0])
def test_constant_keys(random, basic_quant, name, first):
    q, k, v = random.qkv(1, 512, 2, 128)
    k[:, first:], v[:, first:] = k[:, -1:].clone(), v[:, -1:].clone()
    out, _ = check(make_method(name, random, q, k, v, CUBE), q, k, v, basic_quant, **ODD)
    if first == 0 and name != "vsa-gated":
        assert_matches(out, v[:, :1].expand_as(out), None)


@every_method
def test_offset_shared_by_all_keys(random, basic_quant, name):
    q, k, v = make_inputs(name, random, 1, 2048, 1, 128)
    k += random.normal(128, std=30)
    method = make_method(name, random, q, k, v, (8, 16, 16))
    check(method, q, k, v, basic_quant, rows=sample_rows(2048, 256), **ODD)


@every_method
@pytest.mark.parametrize(("std", "dtype"), [(500, torch.float16), (5000, torch.bfloat16)], ids=str)
def test_huge_scores_stay_in_range_and_inputs_unchanged(random, basic_quant, name, std, dtype):
    q, k, _ = random.qkv(1, 700, 2, 128, std=std, dtype=dtype)
    v = random.normal(1, 700, 2, 128, dtype=dtype)
    method = make_method(name, random, q, k, v, (7, 10, 10))
    copies = [x.clone() for x in (q, k, v)]
    check_routes(method, q, k, basic_quant, close_calls=name == "skip")
    out = fovea.attention(q, k, v, quant=basic_quant, **method.arguments())
    assert out.isfinite().all(), f"{(~out.isfinite()).sum().item()} values are not finite"
    if name != "vsa-gated":
        assert v.min().item() <= out.min().item()
        assert out.max().item() <= v.max().item()
        # Each row copies about one row of V. Zeros, or a mean, would also lie in range.
        assert out.float().std().item() == pytest.approx(1, abs=0.1)
    for tensor, copy in zip((q, k, v), copies, strict=True):
        assert_same_bits(tensor, copy)


@pytest.mark.parametrize("name", ["pattern", "proxies", "skip"])
@pytest.mark.parametrize("peak", [0, -1])
def test_small_probabilities_are_not_lost(device, quant, name, peak):
    q = torch.zeros(1, 128, 1, 64, dtype=torch.bfloat16, device=device)
    k, v = q.new_zeros(1, 32768, 1, 64), q.new_ones(1, 32768, 1, 64)
    q[..., 0], k[:, peak, :, 0], v[:, peak] = 8, 8, 0
    block_mask = torch.full((512,), name == "pattern", device=device)
    block_mask[peak] = True
    summaries = block_means(k, v) if name == "proxies" else None
    method = Skip(1.0) if name == "skip" else Pattern(block_mask, summaries=summaries)
    out = fovea.attention(q, k, v, quant=quant, **method.arguments())
    assert [out.min().item(), out.max().item()] == pytest.approx([0.9166, 0.9166], rel=0.05)


@pytest.mark.parametrize("name", ["pattern", "pattern-summaries", "skip"])
def test_error_does_not_drift_with_length(device, random, basic_quant, name):
    q, rows, errors = random.normal(1, 70, 1, 64, std=0.1), sample_rows(70, 8), []
    for keys in (4096, 262144 if device.type == "cuda" else 32768):
        k, v = random.normal(1, keys, 1, 64), random.normal(1, keys, 1, 64, mean=1, std=0.1)
        method = make_method(name, random, q, k, v)
        out, routes = check(method, q, k, v, basic_quant, rows=rows, **ODD)
        errors.append(error(out[:, rows], method.attention(q, k, v, routes, rows=rows)[0]))
    assert errors[1] <= 1.25 * errors[0], f"errors by length: {errors}"


@pytest.mark.parametrize("name", MASKED_METHODS)
@pytest.mark.parametrize("by", ["lengths", "mask"])
def test_trailing_padding_has_no_effect(device, random, basic_quant, name, by):
    q, k, v = make_inputs(name, random, 4, 450, 1, 128)
    lengths = random.lengths(1, 33, 256, 400)
    keep = torch.arange(450, device=device) < lengths[:, None]
    options = {"kv_lengths": lengths} if by == "lengths" else {"mask": keep[:, None, None]}
    v += 1  # or summaries near zero would be rounded relative to one key's value
    method = make_method(name, random, q, k, v, (5, 9, 10))
    k[~keep] = v[~keep] = 0
    expected, _ = check(method, q, k, v, basic_quant, **options, **ODD)
    for filler in (math.nan, math.inf, 1e30):
        k[~keep] = v[~keep] = filler
        out = fovea.attention(q, k, v, quant=basic_quant, **method.arguments(), **options)
        assert_same_bits(out, expected)


@pytest.mark.parametrize("name", MASKED_METHODS)
@pytest.mark.parametrize("length", [-1, 451])
def test_bad_length_gives_nan_rows(random, basic_quant, name, length):
    q, k, v = make_inputs(name, random, 2, 450, 1, 64)
    method = make_method(name, random, q, k, v, (5, 9, 10))
    expected, _ = check(method, q, k, v, basic_quant, kv_lengths=random.lengths(450, 400), **ODD)
    options = {"kv_lengths": random.lengths(length, 400), **method.arguments()}
    out, lse = fovea.attention(q, k, v, quant=basic_quant, return_lse=True, **options)
    assert out[0].isnan().all(), f"{out[0].isnan().sum().item()} of {out[0].numel()} are NaN"
    assert lse[0].isnan().all(), f"{lse[0].isnan().sum().item()} of {lse[0].numel()} are NaN"
    assert_same_bits(out[1], expected[1])


@every_method
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_nan_input_gives_nan_and_spares_other_heads(random, basic_quant, name, where):
    q, k, v = make_inputs(name, random, 2, 450, 2, 64)
    given = make_method(name, random, q, k, v, (5, 9, 10)).arguments()
    expected = fovea.attention(q, k, v, quant=basic_quant, **given)
    # Whatever the routes, a row meets its own query, and one of the keys and values.
    tokens = 70 if where == "q" else slice(None)
    {"q": q, "k": k, "v": v}[where][0, tokens, 1, 3] = math.nan
    out = fovea.attention(q, k, v, quant=basic_quant, **given)
    reached = out[0, tokens, 1, 3]
    assert reached.isnan().all(), f"{reached.isnan().sum().item()} of {reached.numel()} are NaN"
    assert_same_bits(out[1], expected[1])
    assert_same_bits(out[0, :, 0], expected[0, :, 0])


def test_no_tile_with_a_nan_key_is_skipped(device):
    q = torch.zeros(1, 64, 1, 64, dtype=torch.bfloat16, device=device)
    k = torch.zeros(1, 256, 1, 64, dtype=torch.bfloat16, device=device)
    q[..., 0], k[0, :128, 0, 0] = 8, 20
    skip, v = fovea.SkipSoftmax(10), torch.ones_like(k)
    assert fovea.route(q, k, skip).flatten().tolist() == [True, True, False, False]
    k[0, 200, 0, 1] = math.nan
    for quant in (None, fovea.Sage(), fovea.Sage(smooth=False), fovea.Sage(qk="fp8", smooth=False)):
        assert fovea.attention(q, k, v, sparse=skip, quant=quant).isnan().all(), quant


@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
def test_nan_in_padding_queries_makes_their_block_dense(random, thresh_type):
    q, k, v = random.qkv(1, 1024, 2, 64)
    q[:, 1000:] = math.nan
    sol, lengths = fovea.Sol(thresh_type=thresh_type), random.lengths(1000)
    assert fovea.route(q, k, sol, kv_lengths=lengths)[..., -1, :].all()
    out = fovea.attention(q, k, v, sparse=sol, kv_lengths=lengths)
    expected = reference.attention(q[:, 960:1000], k[:, :1000], v[:, :1000])[0]
    assert error(out[:, 960:1000], expected) <= 0.004


@every_method
def test_kernel_runs_for_many_small_heads(random, basic_quant, name):
    q, k, _ = random.qkv(4, 64, 32, 128)
    v = random.normal(4, 64, 32, 128, mean=5, std=0.1)
    method, out = make_method(name, random, q, k, v, (4, 4, 4)), torch.zeros_like(q)
    check(method, q, k, v, basic_quant, out=out, gauss=False)
