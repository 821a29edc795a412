"""With `compat.scaled_dot_product_attention` patched in, every call that ran still runs."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import fovea
from fovea import _core
from fovea._measure.problem import Problem

from ..support import reference
from ..support.modes import assert_matches, assert_same_bits

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


@pytest.fixture
def patch(monkeypatch):
    """Makes the documented patch, and returns a list that grows when fovea's kernel runs."""
    runs = []

    def count(name):
        kernel = getattr(_core, name)
        monkeypatch.setattr(_core, name, lambda *call: runs.append(kernel(*call) or name))

    def apply():
        ours = fovea.compat.scaled_dot_product_attention
        monkeypatch.setattr(functional, "scaled_dot_product_attention", ours)
        for name in ("attention", "forward", "backward"):
            count(name)
        return runs

    return apply


def _sdpa(*arguments, **options):
    """As a model calls it."""
    return functional.scaled_dot_product_attention(*arguments, **options)


def _widened(times, *tensors):
    return [x.repeat(1, 1, 1, times) for x in tensors]


def _gradient(x, call):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(call(x).square().sum(), x)[0]


def _tangent(q, k, v):
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(_sdpa(forward_ad.make_dual(q, k), k, v)).tangent


def _nested(q, k, v):
    parts = [q[0].transpose(0, 1), k[1, :, :5].transpose(0, 1)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with sdpa_kernel(SDPBackend.MATH):
        return _sdpa(x, x, x).values()


def _with_bias(corner):
    return lambda q, k, v: _sdpa(q[:, :, :9], k, v, corner(9, 16), dropout_p=0.5)


def _under_autocast(q, k, v):
    with torch.autocast(q.device.type, torch.bfloat16):
        return _sdpa(q.double(), k.double(), v.double())


# Each takes q, k and v of [2,4,16,64].
PYTORCHS = {
    "head of 640": lambda *qkv: _sdpa(*_widened(10, *qkv)),
    "head of 1024": lambda *qkv: _sdpa(*_widened(16, *qkv), is_causal=True, scale=0.01),
    "values of 640": lambda q, k, v: _sdpa(q, k, *_widened(10, v)),
    "head of 0": lambda *qkv: _sdpa(*(x[..., :0] for x in qkv)),
    "no keys": lambda q, k, v: _sdpa(q[0], k[:, :, :0], v[:, :, :0]),
    "float64": lambda *qkv: _sdpa(*(x.double() for x in qkv)),
    "float64 under autocast": _under_autocast,
    "dropout": lambda *qkv: _sdpa(*qkv, None, 0.3),
    "grouped dropout": lambda q, k, v: _sdpa(q, k[:, :2], v[:, :2], None, 0.3, enable_gqa=True),
    "upper left bias": _with_bias(bias.causal_upper_left),
    "lower right bias": _with_bias(bias.causal_lower_right),
    "gradient of wide q": lambda q, k, v: _gradient(q, lambda q: _sdpa(*_widened(3, q, k, v))),
    "gradient of k, masked": lambda q, k, v: _gradient(k, lambda k: _sdpa(q, k, v, q[..., :16])),
    "gradient of wide v": lambda q, k, v: _gradient(v, lambda v: _sdpa(q, k, *_widened(3, v))),
    "gradient of mask": lambda q, k, v: _gradient(q[..., :16], lambda x: _sdpa(q, k, v, x)),
    "gradient through vmap": lambda q, k, v: _gradient(q, lambda q: torch.vmap(_sdpa)(q, k, v)),
    "func.grad": lambda q, k, v: torch.func.grad(lambda q: _sdpa(q, k, v).sum())(q),
    "tangent": _tangent,
    "nested": _nested,
    "scale as a tensor": lambda *qkv: _sdpa(*qkv, scale=torch.tensor(0.1)),
    "infinite scale": lambda *qkv: _sdpa(*qkv, scale=math.inf),
    "symbolic_trace": lambda *qkv: torch.fx.symbolic_trace(lambda q, k, v: _sdpa(q, k, v))(*qkv),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", PYTORCHS)
def test_pytorch_runs_what_fovea_has_no_kernel_for(random, patch, case):
    def run():
        torch.manual_seed(0)
        return PYTORCHS[case](*inputs)

    if case == "gradient of mask" and random.device.type == "cuda":
        pytest.skip("PyTorch's own GPU kernel fails if only the mask needs a gradient")
    inputs = random.normal(3, 2, 4, 16, 64).unbind()
    expected, runs = run(), patch()
    torch.testing.assert_close(run(), expected, rtol=0, atol=0, equal_nan=True)
    assert not runs


def test_fp32_is_pytorchs_on_a_gpu_alone(device, random, patch):
    inputs = random.qkv(2, 16, 4, 64, dtype=torch.float32)
    runs, on_cpu = patch(), device.type == "cpu"
    expected = fovea.attention(*inputs, layout="HND") if on_cpu else torch_sdpa(*inputs)
    runs.clear()
    assert_same_bits(_sdpa(*inputs), expected)
    assert len(runs) == on_cpu
    with torch.autocast(device.type, torch.bfloat16):
        _sdpa(*inputs)
    assert len(runs) == on_cpu + 1


def test_fovea_runs_the_rest(random, patch):
    q, k, v = random.qkv(2, 16, 4, 512)
    runs = patch()
    with torch.no_grad():
        out = _sdpa(torch.nn.Parameter(q), k, v, None, False, scale=1 / 32)
    assert len(runs) == 1
    assert_matches(out, reference.attention(q, k, v, layout="HND", scale=1 / 32)[0], None)


def test_other_devices(patch):
    x = torch.empty(2, 4, 16, 64, device="meta")
    patch()
    assert _sdpa(x, x, x[..., :8]).shape == (2, 4, 16, 8)


@pytest.mark.parametrize("boolean", [False, True])
def test_mask_and_causal_combine_in_pytorch_too(random, patch, boolean):
    q, k, v = (x.double().transpose(1, 2) for x in random.qkv(2, 9, 4, 64, keys=16))
    keep = random.keep(2, 1, 1, 16).index_fill(3, random.lengths(0).long(), True)
    expected = torch_sdpa(q, k, v, keep & keep.new_ones(9, 16).tril())
    patch()
    out = _sdpa(q, k, v, keep if boolean else keep.double().log(), is_causal=True)
    torch.testing.assert_close(out, expected)


@pytest.mark.cpu
def test_pytorch_refuses_what_neither_takes(random, patch):
    x = random.normal(2, 4, 16, 64)
    patch()
    with pytest.raises(RuntimeError, match="dtype"):
        _sdpa(x, x, x, x[..., :16].int())
    with pytest.raises(TypeError, match="key"):
        _sdpa(x, None, x)


def test_a_layer_trains_with_dropout_and_then_infers(device, random, patch):
    def train():
        torch.manual_seed(0)
        layer = torch.nn.TransformerDecoderLayer(64, 2, 64, device=device, dtype=x.dtype)
        layer(x, x).square().sum().backward()
        return layer

    x = random.normal(16, 2, 64)
    expected, runs = train(), patch()
    layer = train()
    assert_same_bits(layer.self_attn.in_proj_weight.grad, expected.self_attn.in_proj_weight.grad)
    assert not runs
    with torch.no_grad():
        layer.eval()(x, x)
    assert len(runs) == 2


def test_compiled_calls_choose_alike(random, patch, fresh_compiler):
    def call(q, k, v):
        plain, wide = _sdpa(k, k, v, scale=k.shape[-1] ** -0.5), _sdpa(*_widened(10, k, k, v))
        return plain, wide, _sdpa(q, k, v)

    runs = patch()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    q, k, v = (random.normal(2, 4, 16, 64) for _ in range(3))
    results = compiled(q.requires_grad_(), k, v)
    assert sorted(runs) == ["attention", "forward"]
    expected = call(q, k, v)
    torch.testing.assert_close(results, expected)
    gradients = [torch.autograd.grad(out[2].sum(), q) for out in (results, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.cpu
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript(random, patch):
    def call(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)

    inputs = random.qkv(2, 16, 4, 64)
    expected = call(*inputs)
    patch()
    assert_same_bits(torch.jit.script(call)(*inputs), expected)


def test_the_tuners_baseline_is_still_pytorch(random, patch):
    runs = patch()
    Problem(*random.qkv(2, 16, 4, 64)).sdpa()()
    assert not runs
