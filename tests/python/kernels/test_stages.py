"""prepare, attend and merge, one by one."""

import dataclasses
import io
import math

import pytest
import torch

import fovea
from fovea import PreparedKV, Sage

from ..support import reference
from ..support.modes import additive, assert_matches, assert_result, assert_same_bits


@pytest.mark.parametrize("head_dim", [40, 128])
def test_prepare_then_attend(random, any_quant, head_dim):
    q, k, v = random.qkv(2, 100, 4, head_dim, keys=333, kv_heads=2)
    expected = reference.attention(q, k, v)
    prepared = fovea.prepare(k, v, quant=any_quant)
    k.fill_(math.nan)  # the buffer stands alone
    v.fill_(math.nan)
    result = fovea.attend(q, prepared)
    assert result[0].dtype == torch.float32
    assert_result(result, expected, any_quant)


@pytest.mark.parametrize("rows", [0, 1, 100], ids=["no mask", "key mask", "dense mask"])
def test_options_of_both_stages(random, quant, rows):
    q, k, v = random.qkv(2, 100, 2, 64, keys=333)
    keys, lengths = random.keep(2, 1, 1, 333), random.lengths(300, 170)
    mask = random.keep(2, 1, rows, 333) if rows else None
    if rows and quant is not None:
        quant = dataclasses.replace(quant, smooth=False)
    k_hnd, v_hnd = k.transpose(1, 2), v.transpose(1, 2)
    prepared = fovea.prepare(k_hnd, v_hnd, quant=quant, layout="HND", mask=keys, kv_lengths=lengths)
    options = {"scale": 0.1, "causal": True}
    both = keys & mask if rows else keys
    expected = reference.attention(q, k, v, mask=both, kv_lengths=lengths, **options)
    assert_result(fovea.attend(q, prepared, mask=mask, **options), expected, quant)


def test_mask_on_smoothed_values_is_refused(random):
    q, k, v = random.qkv(1, 100, 2, 64)
    with pytest.raises(ValueError, match="smooth"):
        fovea.attend(q, fovea.prepare(k, v, quant=Sage()), mask=random.keep(100, 100))


@pytest.mark.parametrize("hidden_by", ["causal", "mask"])
def test_part_of_8_bit_keys_with_an_additive_mask_is_refused(device, random, hidden_by):
    q, k, v = random.qkv(1, 100, 2, 64)
    keep, seen = torch.arange(100, device=device) >= 40, q.new_ones(100, 100).tril().bool()
    bias, quant = additive(keep, drop=-9984), Sage(smooth=False)
    options = {"causal": True} if hidden_by == "causal" else {"mask": seen}
    with pytest.raises(NotImplementedError, match=f"{hidden_by} is .*a boolean mask works"):
        fovea.attend(q, fovea.prepare(k, v, quant=quant, mask=bias), **options)
    for recipe, mask in [(quant, keep), (None, bias)]:
        result = fovea.attend(q, fovea.prepare(k, v, quant=recipe, mask=mask), **options)
        assert_result(result, reference.attention(q, k, v, mask=mask, causal=True), recipe)


def test_buffer_describes_itself(device, random, quant):
    q, k, v = random.qkv(2, 100, 4, 64, keys=150, kv_heads=2, dtype=torch.float16)
    prepared = fovea.prepare(k, v, quant=quant, kv_lengths=random.lengths(150, 70))
    expected = fovea.attend(q, prepared)[0]
    file = io.BytesIO()
    torch.save(prepared.buffer.cpu(), file)
    prepared.buffer.zero_()
    file.seek(0)
    copy = PreparedKV.from_buffer(torch.load(file).to(device))

    assert_same_bits(fovea.attend(q, copy)[0], expected)
    assert (copy.shape, copy.dtype) == (k.shape, torch.float16)
    assert copy.backend == fovea.explain(q, k, v).backend
    assert "[2, 150, 2, 64]" in repr(copy)
    if quant is None:
        assert copy.quant is None
    else:
        k_block = quant.k_block or {"int8": 16, "fp8": 4}[quant.qk]
        assert copy.quant == dataclasses.replace(quant, k_block=k_block, pv=copy.quant.pv)
        assert copy.quant.pv != "auto"


def test_buffer_of_another_format(random, monkeypatch):
    q, k, v = random.qkv(1, 100, 2, 64)
    prepared = fovea.prepare(k, v, quant=Sage())
    prepared.buffer.copy_(fovea.prepare(k, v, quant=Sage(rotate=False)).buffer)
    out, lse = fovea.attend(q, prepared)
    assert out.isnan().all()
    assert lse.isnan().all()
    monkeypatch.setenv("FOVEA_CHECK", "1")
    with pytest.raises(ValueError, match="prepared"):
        fovea.attend(q, prepared)


def test_bad_buffers(random):
    q, k, v = random.qkv(1, 100, 2, 64)
    buffer = fovea.prepare(k, v, quant=Sage()).buffer
    for bad in (buffer[:-1], buffer[:10], buffer[:0], torch.zeros_like(buffer), buffer[None]):
        with pytest.raises(ValueError, match=r"buffer|header"):
            PreparedKV.from_buffer(bad)
    with pytest.raises(TypeError, match="uint8"):
        PreparedKV.from_buffer(q)
    misaligned = torch.cat([buffer[:1], buffer])[1:]
    strided = buffer.repeat_interleave(2)[::2]
    for bad in (misaligned, strided):
        with pytest.raises(ValueError, match="prepared"):
            fovea.attend(q, PreparedKV.from_buffer(bad))


def test_queries_that_do_not_fit(random, basic_quant):
    q, k, v = random.qkv(2, 100, 2, 64)
    prepared = fovea.prepare(k, v, quant=basic_quant)
    for bad in (q[:1], q[..., :32], q[:, :, :1], q[0]):
        with pytest.raises(ValueError, match="q"):
            fovea.attend(bad, prepared)
    with pytest.raises(TypeError, match="q"):
        fovea.attend(q.half(), prepared)
    with pytest.raises(TypeError, match="PreparedKV"):
        fovea.attend(q, prepared.buffer)
    with pytest.raises(ValueError, match="mask"):
        fovea.prepare(k, v, quant=basic_quant, mask=random.keep(100, 100))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_merge_of_key_shards(random, quant, layout):
    q, k, v = random.qkv(2, 100, 2, 72, keys=400)
    # Each shard has its own mean, so the merge is wrong unless the LSE accounts for smoothing.
    k[:, 130:] += random.normal(72, std=0.5)
    axis = 1 if layout == "NHD" else 2
    q, k, v = (x.transpose(1, axis) for x in (q, k, v))
    shards = list(zip(*(x.split([130, 0, 1, 269], axis) for x in (k, v)), strict=True))
    expected = reference.attention(q, k, v, layout=layout)
    options = {"quant": quant, "layout": layout}

    whole = [fovea.attention(q, *shard, return_lse=True, **options) for shard in shards]
    staged = [fovea.attend(q, fovea.prepare(*shard, **options), layout=layout) for shard in shards]
    for parts in (whole, staged):
        merged = fovea.merge(*zip(*parts, strict=True), layout=layout)
        assert merged[0].dtype == parts[0][0].dtype
        assert_result(merged, expected, quant)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("count", [1, 3, 256])
def test_merge_arithmetic(random, count, dtype):
    kinds = (torch.float32, torch.bfloat16, torch.float16)
    values = random.normal(count, 2, 3, 9, 33, dtype=torch.float32).transpose(2, 3)
    outputs = [part.to(kinds[i % 3]) for i, part in enumerate(values)]
    lses = random.normal(2, 3, 9, count, mean=500, std=2, dtype=torch.float32).movedim(3, 0)
    out, lse = fovea.merge(outputs, list(lses), dtype=dtype)

    weights = lses.double().softmax(0).transpose(2, 3)[..., None]
    expected = (weights * torch.stack([part.double() for part in outputs])).sum(0)
    assert out.dtype == dtype
    assert out.is_contiguous()
    assert_result((out, lse), (expected, lses.double().logsumexp(0)), None)


@pytest.mark.parametrize("filler", [0, math.nan])
def test_merging_empty_parts(random, filler):
    real = (random.normal(1, 64, 2, 64), random.normal(1, 2, 64, dtype=torch.float32))
    empty = (torch.full_like(real[0], filler), torch.full_like(real[1], -math.inf))
    nothing = (torch.zeros_like(real[0]), empty[1])
    for parts, expected in [
        ((empty, empty), nothing),
        ((empty, real), real),
        ((real, empty), real),
    ]:
        out, lse = fovea.merge(*zip(*parts, strict=True))
        assert torch.equal(out, expected[0])
        assert torch.equal(lse, expected[1])


def test_merge_passes_nan_on(random):
    out, lse = random.normal(1, 4, 1, 64), random.normal(1, 1, 4, dtype=torch.float32)
    bad = lse.clone()
    bad[..., 0] = math.nan
    for lses in ([lse, bad], [bad, lse]):
        merged, merged_lse = fovea.merge([out, out], lses)
        assert merged[:, 0].isnan().all()
        assert merged_lse[..., 0].isnan().all()
        assert_matches(merged[:, 1:], out[:, 1:], None)


def test_merge_refusals(random):
    out, lse = random.normal(1, 8, 2, 64), random.normal(1, 2, 8, dtype=torch.float32)
    cases = [
        (ValueError, [], []),
        (ValueError, [out, out], [lse]),
        (ValueError, [out] * 257, [lse] * 257),
        (ValueError, [out, out[:, :4]], [lse, lse[..., :4]]),
        (ValueError, [out], [lse.mT]),
        (ValueError, [out[0]], [lse]),
        (TypeError, [out], [lse.bfloat16()]),
        (TypeError, [out, None], [lse, lse]),
        (TypeError, out, lse),
    ]
    for kind, outputs, lses in cases:
        with pytest.raises(kind, match=r"out|lse|part"):
            fovea.merge(outputs, lses)
    with pytest.raises(TypeError, match="dtype"):
        fovea.merge([out], [lse], dtype=torch.int32)
    with pytest.raises(ValueError, match="layout"):
        fovea.merge([out], [lse], layout="BSHD")
