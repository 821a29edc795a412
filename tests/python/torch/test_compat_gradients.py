"""The drop-ins train through fovea's kernels."""

import pytest
import torch
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from fovea import _backward, _launch, compat

from ..support import gradients
from ..support.gradients import leaves

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


@pytest.fixture(autouse=True)
def passes(device, monkeypatch):
    """For each of fovea's backward passes, whether it was deterministic."""
    gradients.skip_without_backward(device)
    seen, real = [], _launch.backward

    def backward(call, *rest):
        seen.append(call.options.get("deterministic", False))
        return real(call, *rest)

    monkeypatch.setattr(_launch, "backward", backward)
    return seen


def _key_mask(k):
    return (k[:, :1, None, :, 0] < 1).expand(-1, 4, 70, -1)


# Each takes a function like SDPA, q of [2,4,70,64], and k and v of [2,4,90,64].
SDPAS = {
    "plain": lambda f, *qkv: f(*qkv),
    "causal": lambda f, *qkv: f(*qkv, is_causal=True, scale=0.1),
    "causal, more queries": lambda f, q, k, v: f(q, k[:, :, :50], v[:, :, :50], is_causal=True),
    "lower right": lambda f, *qkv: f(*qkv, bias.causal_lower_right(70, 90)),
    "expanded key mask": lambda f, q, k, v: f(q, k, v, _key_mask(k)),
    "that, in five axes": lambda f, *qkv: f(
        *(x.expand(2, *x.shape) for x in qkv), _key_mask(qkv[1])
    )[1],
    "grouped": lambda f, q, k, v: f(q, k[:, :2], v[:, :2], enable_gqa=True),
    "broadcast": lambda f, q, k, v: f(q, k[:1], v[:1]),
    "narrow values": lambda f, q, k, v: f(q, k, v[..., :32]).repeat(1, 1, 1, 2),
}


@pytest.mark.parametrize("case", SDPAS)
def test_sdpa(random, passes, case):
    q, k, v = (x.transpose(1, 2) for x in random.qkv(2, 70, 4, 64, keys=90))
    gradients.check(
        lambda q, k, v: SDPAS[case](compat.scaled_dot_product_attention, q, k, v),
        lambda q, k, v: SDPAS[case](torch_sdpa, q, k, v),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape),),
    )
    assert passes == [False, True, True]


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_sdpa_chooses_under_autocast(device, random, passes):
    def both(q, k, v):
        sdpa = compat.scaled_dot_product_attention
        with torch.autocast(device.type, torch.bfloat16):
            return sdpa(q, k, v) + sdpa(q, k, v, mask)

    def expected(q, k, v):
        return torch_sdpa(q, k, v) + torch_sdpa(q, k, v, mask)

    inputs = leaves(*(x.float().transpose(1, 2) for x in random.qkv(2, 64, 2, 64)))
    mask, d_out = random.keep(64, 64), random.normal(2, 2, 64, 64)
    out = torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs)
    wide = leaves(*(x.double() for x in inputs))
    rights = torch.autograd.grad(expected(*wide), wide, d_out.double())
    for found, right in zip(torch.autograd.grad(out, inputs, d_out), rights, strict=True):
        gradients.assert_gradient(found, right, gradients.EXACT)
    assert len(passes) == 1


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_flash_attention(random, passes, deterministic, packed):
    def call(qkv):
        options = {"causal": True, "deterministic": deterministic}
        if not packed:
            return compat.flash_attn_qkvpacked_func(qkv, **options)
        offsets = random.lengths(0, 70, 140)
        out = compat.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 70, **options)
        return out.unflatten(0, (2, 70))

    gradients.check(
        call,
        lambda qkv: gradients.attention(*qkv.unbind(2), causal=True),
        {"qkv": random.normal(2, 70, 3, 2, 64)},
        (random.normal(2, 70, 2, 64),),
    )
    assert passes == [deterministic, True, True]


def test_sageattn(random):
    q, k, v = random.qkv(2, 150, 2, 64)
    gradients.check(
        lambda **x: compat.sageattn(**x, tensor_layout="NHD", is_causal=True),
        lambda **x: gradients.attention(**x, causal=True),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape),),
        gradients.EIGHT_BIT,
    )


def test_sdpa_has_second_derivatives_under_the_math_kernel(random, passes):
    def second(function):
        with sdpa_kernel(SDPBackend.MATH):
            out = function(q, q, q)
        (first,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)[0]

    (q,) = leaves(random.normal(1, 2, 20, 16))
    assert second(compat.scaled_dot_product_attention).equal(second(torch_sdpa))
    assert not passes


def _packed(function, name):
    def call(q, k, v, scale):
        offsets = torch.tensor([0, 70], dtype=torch.int32, device=q.device)
        return function(q[0], k[0], v[0], offsets, offsets, 70, 70, **{name: scale})[None]

    return call


SCALED = {
    "flash": lambda *qkv, scale: compat.flash_attn_func(*qkv, softmax_scale=scale),
    "flash, packed": _packed(compat.flash_attn_varlen_func, "softmax_scale"),
    "sage": lambda *qkv, scale: compat.sageattn(*qkv, "NHD", scale=scale),
    "sage, packed": _packed(compat.sageattn_varlen, "sm_scale"),
}


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("number", [0.125, 0.0])
def test_a_learned_scale_gets_its_gradient(random, name, number):
    q, k, v = random.qkv(1, 70, 2, 64)
    (scale,) = leaves(torch.tensor(number, device=q.device))
    out = gradients.attention(q.double(), k.double(), v.double(), scale=scale)[0]
    # The output's own slope, so that the terms of the sum do not cancel.
    moved = gradients.attention(q.double(), k.double(), v.double(), scale=number + 0.01)[0]
    d_out = (moved - out.detach()).to(q.dtype)
    (expected,) = torch.autograd.grad(out, scale, d_out.double())
    (found,) = torch.autograd.grad(SCALED[name](q, k, v, scale=scale), scale, d_out)
    assert found.item() == pytest.approx(expected.item(), 0.03)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "is_wasteful"),
    [(256, 16, 16, True), (256, 1, 77, True), (8, 16, 16, False), (256, 128, 3, False)],
)
def test_many_short_sequences_on_a_gpu_train_in_pytorch(
    device, random, passes, batch, queries, keys, is_wasteful
):
    inputs = leaves(*(x.transpose(1, 2) for x in random.qkv(batch, queries, 2, 8, keys=keys)))
    compat.scaled_dot_product_attention(*inputs).sum().backward()
    assert len(passes) == (0 if is_wasteful and device.type == "cuda" else 1)
    assert _backward.is_wasteful(torch.device("cuda"), 2 * batch, queries, keys) == is_wasteful
