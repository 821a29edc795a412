"""Bad input gets an error that names the argument."""

import math

import pytest
import torch

import fovea
from fovea import Sage
from support import assert_same_bits

RESERVED = ["window", "softcap", "sinks"]


def _each(change):
    return lambda x: {name: change(x) for name in "qkv"}


# The error, what its message holds, and the arguments that differ from q = k = v = x: [2,16,4,64].
CASES = {
    "list": (TypeError, "q must be a torch.Tensor, not list", lambda x: {"q": [1.0]}),
    "none": (TypeError, "v must be a torch.Tensor", lambda x: {"v": None}),
    "float64": (TypeError, "q.*float64.*bfloat16", _each(torch.Tensor.double)),
    "integers": (TypeError, "q.*int32", _each(torch.Tensor.int)),
    "float8": (TypeError, "k.*float8", lambda x: {"k": x.to(torch.float8_e4m3fn)}),
    "conjugate": (TypeError, "q.*complex64", _each(lambda x: x.cfloat().conj())),
    "mixed dtypes": (TypeError, "v.*float16", lambda x: {"v": x.half()}),
    "sparse tensor": (TypeError, "k.*sparse", lambda x: {"k": x.cpu().to_sparse()}),
    "meta": (ValueError, "k.*meta", lambda x: {"k": x.to("meta")}),
    "rank 0": (ValueError, "q.*4 dimensions", _each(lambda x: x[0, 0, 0, 0])),
    "rank 3": (ValueError, "q.*4 dimensions", _each(lambda x: x[0])),
    "rank 5": (ValueError, "q has 5 dimensions", _each(lambda x: x[None])),
    "batch": (ValueError, "q.*batch", lambda x: {"q": x[:1]}),
    "heads": (ValueError, "3 heads", lambda x: {"q": x[:, :, :3]}),
    "head size": (ValueError, "q.*32", lambda x: {"q": x[..., :32]}),
    "value length": (ValueError, "v.*15", lambda x: {"v": x[:, :15]}),
    "value size": (NotImplementedError, "v.*32", lambda x: {"v": x[..., :32]}),
    "no channels": (ValueError, "head size 0", _each(lambda x: x[..., :0])),
    "wide heads": (NotImplementedError, "257.*256", _each(lambda x: x.new_zeros(1, 1, 1, 257))),
    "too long": (
        ValueError,
        "q.*tokens.*limit",
        lambda x: {"q": x[:, :1].expand(-1, 2**40, -1, -1)},
    ),
    "quant": (TypeError, "quant.*Sage.*'int8'", lambda x: {"quant": "int8"}),
    "quant class": (TypeError, "quant.*Sage", lambda x: {"quant": Sage}),
    "layout": (ValueError, "layout is 'BSHD'.*NHD.*HND", lambda x: {"layout": "BSHD"}),
    "layout type": (TypeError, "layout", lambda x: {"layout": None}),
    "backend": (ValueError, "backend is 'cuda'.*auto", lambda x: {"backend": "cuda"}),
    "backend type": (TypeError, "backend", lambda x: {"backend": 90}),
    "scale nan": (ValueError, "scale", lambda x: {"scale": math.nan}),
    "scale inf": (ValueError, "scale", lambda x: {"scale": -math.inf}),
    "scale huge": (ValueError, "scale", lambda x: {"scale": 1e39}),
    "scale text": (TypeError, "scale", lambda x: {"scale": "0.1"}),
    "scale tensor": (TypeError, "scale", lambda x: {"scale": x[0, 0, 0, 0]}),
    "causal": (TypeError, "causal", lambda x: {"causal": "no"}),
    "mask shape": (ValueError, "mask.*15", lambda x: {"mask": x.new_zeros(16, 15)}),
    "mask rank": (ValueError, "mask has 5", lambda x: {"mask": x.new_zeros(1, 1, 1, 1, 16)}),
    "mask dtype": (TypeError, "mask.*int64.*bool", lambda x: {"mask": x.new_zeros(16).long()}),
    "lengths list": (TypeError, "kv_lengths", lambda x: {"kv_lengths": [3, 4]}),
    "lengths dtype": (TypeError, "kv_lengths.*int32", lambda x: {"kv_lengths": x.new_ones(2)}),
    "lengths shape": (ValueError, "kv_lengths", lambda x: {"kv_lengths": x.new_ones(3).int()}),
    "unknown": (TypeError, "is_causal", lambda x: {"is_causal": True}),
    **{name: (NotImplementedError, name, lambda x, name=name: {name: 0}) for name in RESERVED},
}


@pytest.mark.parametrize("case", CASES)
def test_bad_arguments(random, case):
    kind, message, change = CASES[case]
    x = random.normal(2, 16, 4, 64)
    # A tensor that requires grad takes the way through the dispatcher.
    for tensor in (x, x.clone().requires_grad_()):
        arguments = {"q": tensor, "k": tensor, "v": tensor} | change(tensor)
        with pytest.raises(kind, match=message):
            fovea.attention(**arguments, return_lse=True)
        with pytest.raises(kind, match=message):
            fovea.explain(**arguments)


def test_nested_tensor():
    x = torch.nested.nested_tensor([torch.ones(3, 2, 8), torch.ones(5, 2, 8)], layout=torch.jagged)
    with pytest.raises(TypeError, match="q is a nested tensor"):
        fovea.attention(x, x, x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_out(random, requires_grad):
    q, k, v = random.qkv(2, 16, 4, 64)
    q.requires_grad_(requires_grad)
    cases = [
        (ValueError, k.new_empty(2, 15, 4, 64)),
        (ValueError, k.new_empty(3, 2, 16, 4, 64)),
        (TypeError, torch.empty_like(k, dtype=torch.float16)),
        (TypeError, torch.empty_like(k, dtype=torch.float64)),
        (TypeError, "out"),
    ]
    for kind, out in cases:
        with pytest.raises(kind, match="out"):
            fovea.attention(q, k, v, out=out)


def test_out_that_overlaps(random):
    q, k, v = inputs = random.qkv(2, 16, 4, 64)
    copies = [x.clone() for x in inputs]
    for out in (q, k, v, q.new_empty(64).expand_as(q)):
        with pytest.raises(ValueError, match="out"):
            fovea.attention(q, k, v, out=out)
    for tensor, copy in zip(inputs, copies, strict=True):
        assert_same_bits(tensor, copy)


def test_backend_of_another_device(device, random):
    q, k, v = random.qkv(1, 16, 2, 64)
    backend = "sm90" if device.type == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"backend.*{backend}"):
        fovea.attention(q, k, v, backend=backend)


@pytest.mark.gpu
def test_what_the_gpu_lacks(random):
    q, k, v = random.qkv(1, 16, 2, 64)
    with pytest.raises(TypeError, match="float32"):
        fovea.attention(q.float(), k.float(), v.float())
    with pytest.raises(NotImplementedError, match="pv"):
        fovea.attention(q, k, v, quant=Sage(pv="16bit"))
    with pytest.raises(NotImplementedError, match="sm80"):
        fovea.attention(q, k, v, backend="sm80")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_missing_architecture():
    built = fovea.build_info().gpu_architectures
    major, minor = torch.cuda.get_device_capability()
    if any(name.startswith(f"sm_{major}{minor}") for name in built):
        pytest.skip("needs a build without kernels for this GPU")
    x = torch.ones(1, 128, 1, 64, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(NotImplementedError) as refusal:
        fovea.attention(x, x, x)
    for name in (torch.cuda.get_device_name(), *(built or ["CPU"])):
        assert name in str(refusal.value)
    assert x.sum().item() == 128 * 64


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (ValueError, {"qk": "int4"}),
        (ValueError, {"pv": "fp16"}),
        (ValueError, {"q_block": 2}),
        (ValueError, {"v_block": 0}),
        (ValueError, {"k_block": 8}),
        (ValueError, {"k_block": 2**32 + 4}),
        (ValueError, {"qk": "fp8", "k_block": 16}),
        (TypeError, {"qk": torch.int8}),
        (TypeError, {"k_block": 4.0}),
        (TypeError, {"q_block": True}),
        (TypeError, {"smooth": "no"}),
        (TypeError, {"rotate": None}),
    ],
    ids=str,
)
def test_bad_recipe(kind, recipe):
    with pytest.raises(kind, match=list(recipe)[-1]):
        Sage(**recipe)
