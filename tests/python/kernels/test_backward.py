"""The gradients of dense attention, against float64 autograd."""

import math

import pytest
import torch

import fovea

from ..support import gradients
from ..support.gradients import check, check_dense, deterministic, leaves
from ..support.modes import additive, assert_same_bits, error


@pytest.fixture(autouse=True)
def _trains(device):
    gradients.skip_without_backward(device)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 2), (3, 65), (64, 64), (128, 128), (129, 63), (191, 257), (400, 385)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_lengths(random, queries, keys, causal):
    check_dense(random, *random.qkv(2, queries, 2, 128, keys=keys), causal=causal)


@pytest.mark.ragged
@pytest.mark.parametrize("head_dim", [8, 17, 32, 40, 64, 72, 96, 127, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_head_sizes(random, head_dim, dtype):
    check_dense(random, *random.qkv(1, 150, 2, head_dim, keys=200, dtype=dtype))


@pytest.mark.parametrize("kv_heads", [1, 2, 3])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_grouped_heads(random, kv_heads, head_dim):
    check_dense(random, *random.qkv(2, 140, 6, head_dim, keys=150, kv_heads=kv_heads), causal=True)


@pytest.mark.parametrize("window", [(3, 0), (70, -1), (-1, 5), (40, 130), (0, 2)])
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (90, 400), (330, 140)])
def test_windows(random, window, queries, keys):
    check_dense(random, *random.qkv(1, queries, 2, 64, keys=keys), window=window)


@pytest.mark.parametrize("scale", [0.3, -0.2, 1e-6, 0.0])
def test_scales(random, scale):
    options = {"scale": scale, "kv_lengths": random.lengths(150), "causal": True}
    check_dense(random, *random.qkv(1, 100, 2, 64, keys=170), **options)


@pytest.mark.ragged
@pytest.mark.parametrize("kind", ["boolean", "additive", "padding"])
@pytest.mark.parametrize("causal", [False, True])
def test_key_masks_and_lengths(random, kind, causal):
    q, k, v = random.qkv(4, 150, 4, 64, keys=330, kv_heads=2)
    keep, lengths = random.keep(4, 1, 1, 330, share=0.7), random.lengths(330, 201, 0, 64)
    keep[0, ..., 128:256] = False
    hidden = ~keep[:, 0, 0] | (torch.arange(330, device=q.device) >= lengths[:, None])
    mask = {
        "boolean": keep,
        "additive": additive(keep) + random.normal(4, 1, 1, 330),
        "padding": additive(keep, drop=torch.finfo(torch.bfloat16).min),
    }[kind]
    if kind == "padding":  # Every query that sees a key then sees one that is kept.
        mask[..., 0], hidden[:, 0] = 0, lengths == 0
    else:
        k[hidden], v[hidden] = math.nan, math.inf
    found = check_dense(random, q, k, v, mask=mask, kv_lengths=lengths, causal=causal)
    assert not found["k"][hidden].any()
    assert not found["v"][hidden].any()
    assert not found["q"][2].any()


@pytest.mark.parametrize("bias", [-1e4, -6e4, 5e4, -1e9, torch.finfo(torch.float32).min])
def test_an_entry_that_is_all_padding(random, bias):
    q, k, v = random.qkv(2, 70, 2, 64, keys=100)
    mask, lengths = torch.zeros(2, 1, 1, 100, device=q.device), random.lengths(100, 90)
    mask[1, ..., :90] = bias
    # In fp32 a huge bias swallows the scores, with or without a backward pass.
    absorbs = torch.tensor([False, abs(bias) > 1e8], device=q.device)[:, None, None, None]
    options = {"mask": mask, "kv_lengths": lengths, "return_lse": True}
    check(
        lambda **x: fovea.attention(**x, **options),
        lambda q, k, v: gradients.attention(q * ~absorbs, k, v, kv_lengths=lengths),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape),),
    )
    out, lse = fovea.attention(*leaves(q, k, v), **options)
    expected_out, expected_lse = fovea.attention(q, k, v, **options)
    assert error(out, expected_out) < 0.01
    torch.testing.assert_close(lse[0], expected_lse[0])
    torch.testing.assert_close(lse[1], torch.full_like(lse[1], bias), atol=10, rtol=1e-6)


@pytest.mark.parametrize("bias", [-1e4, -6e4, -1e6, -1e7, -1e9, torch.finfo(torch.float32).min])
def test_queries_that_see_only_padding(random, bias):
    q, k, v = random.qkv(1, 150, 2, 64)
    keep = torch.arange(150, device=q.device) >= 70
    counts = (keep | (abs(bias) < 1e8))[:, None, None]
    check(
        lambda **x: fovea.attention(**x, mask=additive(keep, torch.float32, bias), causal=True),
        lambda q, k, v: gradients.attention(
            q, k * counts, v, mask=additive(keep, drop=-1024), causal=True
        ),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape),),
    )


@pytest.mark.parametrize("bias", [-200, -1e4, torch.finfo(torch.float16).min])
@pytest.mark.parametrize("side", ["right", "left"])
def test_huge_values_under_padding_cost_no_precision(random, bias, side):
    """On the left, the first queries see only padding, and no loss counts them."""
    causal = side == "left"
    queries, keys = (3000, 3000) if causal else (200, 20_000)
    q, k, v = random.qkv(1, queries, 1, 128, keys=keys, dtype=torch.float16)
    tokens, d_out = torch.arange(keys, device=q.device), random.normal(*q.shape)
    keep = tokens >= 70 if causal else tokens < keys - 70
    v[:, ~keep] = 60_000 * v[:, ~keep].sign()
    if causal:
        d_out[:, ~keep] = 0
    options = {"mask": additive(keep, torch.float16, bias), "causal": causal}
    check(
        lambda **x: fovea.attention(**x, **options),
        lambda **x: gradients.attention(**x, **options),
        {"q": q, "k": k, "v": v},
        (d_out,),
    )


def test_huge_keys_and_values_under_padding(random):
    """Keys this long might have outweighed the bias, so their values do count."""
    q, k, v = random.qkv(1, 200, 1, 128, keys=10_000, dtype=torch.float16)
    keep = torch.arange(10_000, device=q.device) >= 70
    k[:, ~keep], v[:, ~keep] = 1000 * k[:, ~keep].sign(), 60_000 * v[:, ~keep].sign()
    check_dense(random, q, k, v, mask=additive(keep, torch.float16, -60_000))


def test_the_largest_gradient_of_a_score_fits_fp16(random):
    """Two keys with opposite values share the weight, and dO points along them."""
    q, k, v = (x / 64 for x in random.qkv(1, 64, 1, 64, keys=2, dtype=torch.float16))
    v[:, 0], v[:, 1] = 0.99, -0.99
    check(fovea.attention, gradients.attention, {"q": q, "k": k, "v": v}, (torch.ones_like(q),))


@pytest.mark.parametrize("bias", [-12, -20, -30])
def test_huge_values_that_keep_some_weight_do_not_overflow(random, bias):
    q, k, v = random.qkv(1, 100, 2, 64, keys=300, dtype=torch.float16)
    keep = torch.arange(300, device=q.device) < 290
    k[:, -1], v[:, ~keep] = 2 * q[:, 0], 60_000 * v[:, ~keep].sign()
    mask = additive(keep, torch.float32, bias)
    check(
        lambda **x: fovea.attention(**x, mask=mask),
        lambda **x: gradients.attention(**x, mask=mask),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape) / 64,),
    )


@pytest.mark.parametrize("walk", ["causal", "window", "blocks", "sinks", "heads first"])
def test_recording_changes_no_result_beside_huge_biases(random, walk):
    """Some queries see only one level of padding, and some see two."""
    q, k, v = random.qkv(3, 200, 2, 64)
    mask = random.normal(3, 1, 1, 200, dtype=torch.float32)
    mask[0, ..., :70], mask[0, ..., 70:130], mask[1, ..., :64] = -3e30, -1e9, -math.inf
    mask[1, ..., 64:140], mask[2, ..., 100:120] = -1e9, 1e12
    options = {"mask": mask, "return_lse": True} | {
        "causal": {"causal": True, "kv_lengths": random.lengths(200, 130, 110)},
        "window": {"window": (20, 9)},
        "blocks": {"sparse": fovea.BlockSparse(torch.eye(4, dtype=torch.bool, device=q.device))},
        "sinks": {"causal": True, "sinks": torch.tensor([1, -math.inf], device=q.device)},
        "heads first": {"causal": True, "layout": "HND"},
    }[walk]
    if walk == "heads first":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    inputs = leaves(q, k, v)
    out, lse = fovea.attention(*inputs, **options)
    expected_out, expected_lse = fovea.attention(q, k, v, **options)
    torch.testing.assert_close(out, expected_out, atol=0.02, rtol=0.02)
    torch.testing.assert_close(lse, expected_lse, atol=0.01, rtol=1e-6)
    # The output is linear in V, so this holds only if the backward pass finds the same weights.
    (dv,) = torch.autograd.grad(out, inputs[2], out.detach())
    assert (dv.double() * v).sum().item() == pytest.approx(out.double().square().sum().item(), 0.01)


def test_a_bias_that_rises_with_the_keys(random):
    """As ALiBi does under `causal`. The first queries see only keys far below the highest."""
    q, k, v = random.qkv(1, 150, 2, 64)
    position = torch.arange(150, device=q.device)
    check_dense(random, q, k, v, mask=position / 8 + 20000.0 * (position >= 70), causal=True)


def test_rows_with_no_keys_ignore_their_gradients(random):
    q, k, v = random.qkv(1, 300, 2, 64, keys=100)
    d_out, d_lse = random.normal(*q.shape), random.normal(1, 2, 300, dtype=torch.float32)
    d_out[:, :200], d_lse[..., :200] = math.nan, math.nan
    found = check_dense(random, q, k, v, causal=True, d_out=d_out, d_lse=d_lse)
    assert not found["q"][:, :200].any()


@pytest.mark.parametrize("through_out", [False, True])
def test_gradient_through_the_lse(random, through_out):
    q, k, v = random.qkv(2, 130, 4, 64, keys=200, kv_heads=2)
    d_lse = random.normal(130, 2, 4, dtype=torch.float32).permute(1, 2, 0) * 4
    check(
        lambda **x: fovea.attention(**x, return_lse=True),
        gradients.attention,
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape) if through_out else None, d_lse),
    )


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_sinks(random, layout):
    def moved(x):
        return x.transpose(1, 2) if layout == "HND" else x

    def call(q, k, v, sinks):
        inputs = map(moved, (q, k, v))
        out, lse = fovea.attention(*inputs, sinks=sinks, layout=layout, return_lse=True, **options)
        return moved(out), lse

    q, k, v = random.qkv(2, 130, 4, 64, keys=100, kv_heads=2)
    sinks, options = torch.tensor([3, -1, 6, -math.inf], device=q.device), {"causal": True}
    d_outputs = random.normal(*q.shape), random.normal(2, 4, 130, dtype=torch.float32)
    inputs = {"q": q, "k": k, "v": v, "sinks": sinks}
    check(call, lambda **x: gradients.attention(**x, **options), inputs, d_outputs)


STRIDED = {
    "fused": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "channels apart": lambda x: torch.stack([x, x], -1)[..., 0],
    "one batch entry": lambda x: x[:1].expand_as(x),
    "one head": lambda x: x[:, :, :1].expand_as(x),
}


@pytest.mark.parametrize("strided", STRIDED)
def test_strides(random, strided):
    tensors = (*random.qkv(2, 100, 2, 64, keys=140), random.normal(2, 100, 2, 64))
    q, k, v, d_out = map(STRIDED[strided], tensors)
    check_dense(random, q, k, v, d_out=d_out)


def test_gradient_of_a_sum(random):
    q, k, v = random.qkv(2, 100, 2, 64)
    d_out, d_lse = q.new_ones(()).expand_as(q), q.new_ones((), dtype=torch.float32)
    check_dense(random, q, k, v, d_out=d_out, d_lse=d_lse.expand(2, 2, 100))


@pytest.mark.parametrize(("size", "values"), [(2.0**12, 1), (2.0**-11, 1), (2.0**-16, 2.0**8)])
def test_large_and_tiny_gradients_in_fp16(random, size, values):
    """Long rows have small weights, whose products with these would leave fp16's range."""
    q, k, v = random.qkv(1, 500, 2, 64, keys=700, dtype=torch.float16)
    d_out = random.normal(*q.shape, dtype=torch.float16) * size
    inputs = {"q": q, "k": k} | ({"v": v} if values == 1 else {})
    check(
        lambda q, k, v=v: fovea.attention(q, k, v * values),
        lambda q, k, v=v: gradients.attention(q, k, v.double() * values),
        inputs,
        (d_out,),
    )


def test_peaked_rows(random):
    q, k, v = random.qkv(1, 200, 2, 128)
    check_dense(random, q * 3, k, v)


def test_after_an_8_bit_forward_pass(random, quant):
    q, k, v = random.qkv(2, 200, 4, 128, keys=300, kv_heads=2)
    check_dense(random, q, k, v, quant=quant, kv_lengths=random.lengths(300, 222))


@pytest.mark.parametrize("shape", [(0, 5, 2, 7), (2, 0, 2, 7), (2, 5, 2, 0), (2, 5, 0, 7)])
def test_empty_sizes(random, shape):
    batch, queries, heads, keys = shape
    inputs = leaves(*random.qkv(batch, queries, heads, 64, keys=keys, kv_heads=2))
    with deterministic():
        found = torch.autograd.grad(fovea.attention(*inputs).sum(), inputs)
    for gradient, x in zip(found, inputs, strict=True):
        assert gradient.equal(torch.zeros_like(x))


@pytest.mark.parametrize("length", [-1, 101])
def test_a_bad_length_gives_nan_to_its_entry(random, length):
    def differentiate(lengths):
        out = fovea.attention(*inputs, kv_lengths=random.lengths(*lengths))
        return torch.autograd.grad(out, inputs, d_out)

    inputs, d_out = leaves(*random.qkv(2, 70, 2, 64, keys=100)), random.normal(2, 70, 2, 64)
    with deterministic():
        for bad, good in zip(differentiate([80, length]), differentiate([80, 9]), strict=True):
            assert_same_bits(bad[0], good[0])
            assert bad[1].isnan().all()


def test_an_overflowed_gradient_shows(random):
    """A loss scaler looks for it."""
    inputs = leaves(*random.qkv(1, 70, 2, 64, dtype=torch.float16))
    d_out = random.normal(1, 70, 2, 64, dtype=torch.float16)
    d_out[0, 5, 1, 3] = math.inf
    for gradient in torch.autograd.grad(fovea.attention(*inputs), inputs, d_out):
        assert gradient[:, :, 0].isfinite().all()
        assert not gradient[:, :, 1].isfinite().all()


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_cpu_kernel(random, monkeypatch, dtype):
    q, k, v = random.qkv(1, 150, 2, 40, keys=170, kv_heads=1, dtype=dtype)
    for kernel in fovea._core.build_info().cpu_kernels:
        monkeypatch.setenv("FOVEA_CPU_KERNEL", kernel)
        check(
            lambda **x: fovea.attention(**x, causal=True),
            lambda **x: gradients.attention(**x, causal=True),
            {"q": q, "k": k, "v": v},
            (random.normal(*q.shape, dtype=dtype),),
            2e-6 if dtype == torch.float32 else gradients.EXACT,
            kernel,
        )


@pytest.mark.cpu
def test_threads_share_a_head_and_change_no_bit(random):
    q, k, v = random.qkv(1, 260, 2, 8, keys=3100, kv_heads=1, dtype=torch.float32)
    d_out, before, found = random.normal(*q.shape), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(check_dense(random, q, k, v, d_out=d_out, window=(2900, 0)))
    finally:
        torch.set_num_threads(before)
    for name in "qkv":
        assert_same_bits(found[0][name], found[1][name])


LARGE = {
    "square": ((2, 3000, 4, 128), {}, {}),
    "causal": ((1, 4099, 4, 128), {"kv_heads": 2}, {"causal": True}),
    "narrow": ((1, 4099, 6, 64), {"dtype": torch.float16}, {}),
    "window": ((1, 5000, 2, 128), {}, {"window": (700, 300)}),
    "few keys": ((1, 20000, 3, 128), {"keys": 77}, {}),
    "text keys": ((2, 9000, 4, 64), {"keys": 512, "kv_heads": 1}, {}),
    "few queries": ((1, 70, 2, 128), {"keys": 20000}, {}),
    "more key tiles than processors": ((1, 1500, 2, 128), {"keys": 133 * 128 + 5}, {}),
    "those, causal": ((1, 2000, 2, 64), {"keys": 300 * 128 + 5, "kv_heads": 1}, {"causal": True}),
    "many heads": ((9, 200, 40, 64), {}, {}),
}


@pytest.mark.gpu
@pytest.mark.usefixtures("returns_memory")
@pytest.mark.parametrize("case", LARGE)
def test_large(random, case):
    shape, sizes, options = LARGE[case]
    check_dense(random, *random.qkv(*shape, **sizes), **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("large_memory")
@pytest.mark.parametrize("sparse", [False, True])
def test_passes_over_the_heads(random, sparse):
    """Its workspace would pass 1 GiB, and that of one head does not."""

    def differentiate(heads):
        inputs = leaves(*(x[:, :, heads] for x in tensors))
        options = {"sparse": fovea.Vsa(0.9), "grid": (16, 32, 32), "gate": inputs[3]}
        out = fovea.attention(*inputs[:3], **(options if sparse else {"window": (200, 200)}))
        return torch.autograd.grad(out, inputs[: 3 + sparse], d_out[:, :, heads])

    *tensors, d_out = (random.normal(2, 16384, 48, 128) for _ in range(5))
    whole = differentiate(slice(None))
    for head in (0, 23, 24, 47):
        for found, expected in zip(whole, differentiate(slice(head, head + 1)), strict=True):
            gradients.assert_gradient(
                found[:, :, head], expected[:, :, 0].double(), gradients.EXACT
            )
