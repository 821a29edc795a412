"""Partial tiles, misaligned starts, 64-bit offsets, and how much memory a call takes."""

import itertools
import math

import pytest
import torch

import fovea

from ..support.modes import MODES, assert_matches, assert_same_bits, check, sample_rows

LENGTHS = (1, 9, 63, 65, 127, 129, 257)


def _amid_nan(x):
    """A copy of x that is a slice, along every axis, of a buffer of NaN; and that buffer."""
    batch, tokens, heads, head_dim = x.shape
    buffer = x.new_full((batch + 1, tokens + 2, heads + 1, head_dim + 16), math.nan)
    return buffer[:-1, 1:-1, :-1, 8:-8].copy_(x), buffer


@pytest.mark.parametrize("head_dim", [64, 128])
def test_partial_tiles(random, quant, head_dim):
    source = random.qkv(2, 1001, 4, head_dim, keys=503)
    for queries, keys in [*itertools.product(LENGTHS, LENGTHS), (1001, 503)]:
        sizes = (queries, keys, keys)
        q, k, v = (_amid_nan(x[:, :size])[0] for x, size in zip(source, sizes, strict=True))
        # Leaves NaN in the memory that the allocator will hand out as the next workspace.
        fovea.attention(*(torch.full_like(x, math.nan) for x in (q, k, v)), quant=quant)
        out, buffer = _amid_nan(torch.full_like(q, math.nan))
        check(q, k, v, quant, out=out, label=f"{queries} x {keys}:")
        assert (~buffer.isnan()).sum() == out.numel(), f"{queries} x {keys} wrote around the output"


def test_misaligned_start(random, quant):
    shape = (2, 128, 4, 64)
    size = math.prod(shape)
    flat = random.normal(4, size + 8, dtype=torch.float16)
    q, k, v, out = (flat[i, i + 1 : i + 1 + size].view(shape) for i in range(4))
    check(q, k, v, quant)
    check(q, k, v, quant, out=out)


@pytest.mark.usefixtures("large_memory")
def test_offsets_past_32_bits(device, random, quant):
    # 8.8 GB, of which only the pages in use are ever touched.
    buffer = torch.empty(1, 4200, 2**20, dtype=torch.bfloat16, device=device)
    *views, out = buffer[..., : 4 * 256].unflatten(-1, (4, 2, 128)).unbind(2)
    copies = random.qkv(1, 4200, 2, 128)
    for view, copy in zip(views, copies, strict=True):
        view.copy_(copy)
    fovea.attention(*views, quant=quant, out=out)
    assert_same_bits(out, check(*copies, quant, rows=sample_rows(4200, 256)))


@pytest.mark.gpu
@pytest.mark.usefixtures("large_memory")
def test_offsets_in_a_fused_tensor_at_full_scale(random, basic_quant):
    q, k, v = random.normal(1, 200064, 3, 56, 128).unbind(2)
    out = check(q, k, v, basic_quant, rows=sample_rows(200064, 16))
    copies = (x[:, :, -1:].contiguous() for x in (q, k, v))
    assert_matches(out[:, :, -1:], fovea.attention(*copies, quant=basic_quant), None)


@pytest.mark.gpu
@pytest.mark.usefixtures("large_memory")
def test_mask_offsets_past_32_bits(device, random, basic_quant):
    generator = torch.Generator(device).manual_seed(0)
    mask = torch.empty(65600, 65600, dtype=torch.bool, device=device).random_(generator=generator)
    rows = torch.tensor([0, 32768, 65535, 65536, 65599])
    check(*random.qkv(1, 65600, 1, 64), basic_quant, mask=mask, rows=rows)


def _workspace(device, quant, tokens, heads, **options):
    x = torch.empty(1, tokens, heads, 128, dtype=torch.bfloat16, device=device)
    return fovea.explain(x, x, x, quant=quant, **options).workspace_bytes, 3 * x.nbytes


def test_workspace_is_linear_in_the_length(device, any_quant):
    short, long = (_workspace(device, any_quant, tokens, 8)[0] for tokens in (16384, 65536))
    assert long <= 4.1 * short


@pytest.mark.parametrize("mode", ["int8", "int8-k1", "int8-pv8", "int8-pv16", "fp8"])
def test_8_bit_workspace_at_wan_720p(device, mode):
    workspace, inputs = _workspace(device, MODES[mode], 75600, 40)
    assert workspace / inputs <= 0.4


@pytest.mark.parametrize("sparse", [fovea.Vsa(0.9), fovea.Sol()], ids=repr)
def test_sparse_8_bit_workspace_at_wan_720p(device, sparse):
    workspace, inputs = _workspace(
        device, fovea.Sage(), 75600, 40, sparse=sparse, grid=(21, 45, 80)
    )
    assert workspace / inputs <= 0.5


@pytest.mark.parametrize("masked", [False, True])
def test_two_passes_over_the_heads(random, masked):
    """Each half equals a call of its own, which is small enough for one pass."""
    keys, quant = 720_000, MODES["int8-pv16"]
    q = random.normal(1, 3, 4, 128)
    # One long row of noise, seen through overlapping windows, is quick to draw.
    k, v = (
        random.normal(8 * keys + 256).as_strided((1, keys, 2, 128), (0, 8, 128, 1)) for _ in "kv"
    )
    sinks = torch.arange(10.0, 14.0, device=q.device)
    mask = random.keep(1, 4, 3, keys) if masked else None

    def call(heads, kv_heads):
        options = {
            "quant": quant,
            "sinks": sinks[heads],
            "mask": mask[:, heads] if masked else None,
        }
        tensors = q[:, :, heads], k[:, :, kv_heads], v[:, :, kv_heads]
        reason = fovea.explain(*tensors, **options).reason
        return *fovea.attention(*tensors, **options, return_lse=True), "two passes" in reason

    out, lse, in_passes = call(slice(4), slice(2))
    assert in_passes
    for half in range(2):
        heads = slice(2 * half, 2 * half + 2)
        own, own_lse, in_passes = call(heads, slice(half, half + 1))
        assert not in_passes
        assert_same_bits(out[:, :, heads], own)
        assert_same_bits(lse[:, heads], own_lse)


@pytest.mark.parametrize("sparse", [fovea.Vsa(0.5), fovea.Sol(), fovea.SkipSoftmax(1.0)], ids=repr)
def test_two_passes_of_a_sparse_call(random, returns_memory, sparse):
    """Each entry of the batch takes a whole block, so a small output needs a large workspace."""
    tensors = dict(
        zip("qkv", (random.normal(1, 4, heads, 128) for heads in (4, 2, 2)), strict=True)
    )
    options = {"quant": fovea.Sage(), "sparse": sparse}
    if isinstance(sparse, fovea.Vsa):
        tensors |= {name: random.normal(1, 4, 4, 128) for name in ("gate", "fine_gate")}
        options["grid"] = (1, 2, 2)
    repeated = {name: x.expand(17_000, -1, -1, -1) for name, x in tensors.items()}
    assert "two passes" in fovea.explain(**repeated, **options).reason
    assert "two passes" not in fovea.explain(**tensors, **options).reason
    out = fovea.attention(**repeated, **options)
    assert_same_bits(out, fovea.attention(**tensors, **options).expand_as(out))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16384, 65536])
def test_peak_memory_is_the_declared_workspace(random, basic_quant, tokens):
    q, k, v = random.qkv(1, tokens, 8, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = fovea.attention(q, k, v, quant=basic_quant)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes
    assert extra <= fovea.explain(q, k, v, quant=basic_quant).workspace_bytes
