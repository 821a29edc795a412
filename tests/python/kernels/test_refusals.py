"""Bad input gets an error that names the argument."""

import math

import pytest
import torch

import fovea
from fovea import BlockSparse, Sage, SkipSoftmax, Sol, Vsa

from ..support.modes import assert_same_bits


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
    "wide heads": (NotImplementedError, "513.*512", _each(lambda x: x.new_zeros(1, 1, 1, 513))),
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
    "window": (ValueError, "window.*-2", lambda x: {"window": (3, -2)}),
    "window type": (TypeError, "window must be a tuple", lambda x: {"window": 128}),
    "window of one": (ValueError, "window has 1 entries", lambda x: {"window": (128,)}),
    "window float": (TypeError, r"window\[0\]", lambda x: {"window": (1.5, 0)}),
    "softcap zero": (ValueError, "softcap is 0", lambda x: {"softcap": 0}),
    "softcap sign": (ValueError, "softcap is -1", lambda x: {"softcap": -1.0}),
    "softcap nan": (ValueError, "softcap", lambda x: {"softcap": math.nan}),
    "softcap inf": (ValueError, "softcap", lambda x: {"softcap": math.inf}),
    "softcap type": (TypeError, "softcap", lambda x: {"softcap": "50"}),
    "sinks list": (TypeError, "sinks", lambda x: {"sinks": [0.0] * 4}),
    "sinks dtype": (TypeError, "sinks.*float32", lambda x: {"sinks": x.new_ones(4)}),
    "sinks shape": (ValueError, r"sinks.*\b4\b", lambda x: {"sinks": x.new_ones(3).float()}),
}


def _sparse(mode, **changes):
    """A call in `mode` on a grid that fits. The mode and the changes may be functions of x."""
    arguments = {"sparse": mode, "grid": (1, 4, 4)} | changes
    return lambda x: {name: new(x) if callable(new) else new for name, new in arguments.items()}


def _ones(*shape, dtype=torch.bool):
    return lambda x: x.new_ones(shape, dtype=dtype)


def _full(x, **options):
    return BlockSparse(_ones(1, 1)(x), **options)


def _summarised(x):
    return _full(x, k_summary=x[:, :1], v_summary=x[:, :1])


_LENGTHS, _BIAS = _ones(2, dtype=torch.int32), _ones(16, dtype=torch.float32)
_CURVE = Sol(token_order="morton")

# Those that `route` refuses too.
ROUTE_CASES = {
    "mode": (TypeError, "sparse must be .*Vsa.*'vsa'", _sparse("vsa")),
    "mode class": (TypeError, "sparse must be .*Vsa", _sparse(lambda x: Vsa)),
    "no grid": (ValueError, "grid is missing; Vsa", _sparse(Vsa(), grid=None)),
    "curve without grid": (ValueError, "grid is missing.*morton", _sparse(_CURVE, grid=None)),
    "grid size": (ValueError, r"grid is \(2, 4, 4\).* 32 .* 16", _sparse(Vsa(), grid=(2, 4, 4))),
    "grid sign": (ValueError, "grid.*each side", _sparse(_CURVE, grid=(1, -4, -4))),
    "grid of two": (ValueError, "grid has 2 entries.*frames", _sparse(Vsa(), grid=(4, 4))),
    "grid huge": (ValueError, r"grid\[0\] is", _sparse(Vsa(), grid=(2**64, 1, 1))),
    "grid float": (TypeError, r"grid\[2\] must be an int", _sparse(Vsa(), grid=(1, 4, 4.0))),
    "grid tensor": (TypeError, "grid must be a tuple", _sparse(Vsa(), grid=_ones(3))),
    "sink": (ValueError, r"sink is \(0, 17\)", _sparse(Sol(sink=(0, 17)))),
    "vsa across": (ValueError, "q has 8 tokens.*Vsa", _sparse(Vsa(), q=lambda x: x[:, :8])),
    "sol across": (ValueError, "q has 8 tokens.*Sol", _sparse(Sol(), q=lambda x: x[:, :8])),
    "vsa causal": (ValueError, "causal.*Vsa", _sparse(Vsa(), causal=True)),
    "sol causal": (ValueError, "causal.*Sol", _sparse(Sol(), causal=True)),
    "vsa dense mask": (ValueError, "mask.*Vsa", _sparse(Vsa(), mask=_ones(16, 16))),
    "sol dense mask": (ValueError, "mask.*Sol", _sparse(Sol(), mask=_ones(16, 16))),
    "vsa key mask": (NotImplementedError, "mask.*Vsa", _sparse(Vsa(), mask=_ones(16))),
    "vsa lengths": (NotImplementedError, "kv_lengths", _sparse(Vsa(), kv_lengths=_LENGTHS)),
    "sol bias": (NotImplementedError, "boolean mask", _sparse(Sol(), mask=_BIAS)),
    "skip dense mask": (NotImplementedError, "mask", _sparse(SkipSoftmax(1), mask=_ones(16, 16))),
    "skip 8-bit causal bias": (
        NotImplementedError,
        "a boolean mask works",
        _sparse(SkipSoftmax(1), mask=_BIAS, causal=True, quant=Sage()),
    ),
    "pattern dense mask": (NotImplementedError, "mask", _sparse(_full, mask=_ones(16, 16))),
    "block_mask": (
        ValueError,
        r"block_mask.*\[2, 4, 1, 1\]",
        _sparse(lambda x: BlockSparse(_ones(2, 2)(x))),
    ),
    "block_mask rank": (
        ValueError,
        "block_mask has 5",
        _sparse(lambda x: BlockSparse(_ones(*[1] * 5)(x))),
    ),
    "bits": (
        ValueError,
        r"bits has shape \[2\]",
        _sparse(lambda x: BlockSparse.from_bits(_LENGTHS(x))),
    ),
    "too many keys": (
        ValueError,
        "k has 4194305 tokens.*limit",
        lambda x: (
            {"sparse": SkipSoftmax(1)} | dict.fromkeys("kv", x[:, :1].expand(-1, 2**22 + 1, -1, -1))
        ),
    ),
}
_MODIFIERS = {"window": (3, 3), "softcap": 30.0, "sinks": _ones(4, dtype=torch.float32)}
CASES |= {
    f"{name} with {option}": (NotImplementedError, option, _sparse(mode, **{option: value}))
    for name, mode in [("vsa", Vsa()), ("sol", Sol()), ("pattern", _full)]
    for option, value in _MODIFIERS.items()
}
CASES |= ROUTE_CASES | {
    "skip with softcap": (NotImplementedError, "softcap", _sparse(SkipSoftmax(1), softcap=30.0)),
    "gate when dense": (ValueError, "gate is given but.*Vsa", lambda x: {"gate": x}),
    "gate with sol": (ValueError, "fine_gate is given but", _sparse(Sol(), fine_gate=lambda x: x)),
    "gate with lse": (ValueError, "gate.*return_lse", _sparse(Vsa(), gate=lambda x: x)),
    "fine gate with lse": (
        ValueError,
        "fine_gate.*return_lse",
        _sparse(Vsa(), fine_gate=lambda x: x),
    ),
    "gate number": (TypeError, "gate must be a torch.Tensor", _sparse(Vsa(), gate=1.0)),
    "gate shape": (ValueError, "gate has shape", _sparse(Vsa(), gate=lambda x: x[..., :1])),
    "gate dtype": (TypeError, "gate has dtype float32", _sparse(Vsa(), gate=torch.Tensor.float)),
    "one summary": (
        ValueError,
        "without v_summary",
        _sparse(lambda x: _full(x, k_summary=x[:, :1])),
    ),
    "summary shape": (
        ValueError,
        r"k_summary.*\[2, 1, 4, 64\]",
        _sparse(lambda x: _full(x, k_summary=x, v_summary=x)),
    ),
    "summaries causal": (ValueError, "causal.*summary", _sparse(_summarised, causal=True)),
    "pattern 8-bit bias": (
        NotImplementedError,
        "a boolean mask works",
        _sparse(_full, mask=_BIAS, quant=Sage()),
    ),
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
            fovea.explain(**arguments, return_lse=True)
        if case in ROUTE_CASES:
            del arguments["v"]
            with pytest.raises(kind, match=message):
                fovea.route(**arguments)


def test_route_needs_a_mode(random):
    q = random.normal(1, 16, 2, 64)
    with pytest.raises(TypeError, match=r"sparse must be a fovea\.Vsa"):
        fovea.route(q, q, None)


def test_out_that_overlaps_a_gate_or_a_summary(random):
    q, out = random.normal(2, 1, 16, 2, 64)
    with pytest.raises(ValueError, match="out overlaps gate"):
        fovea.attention(q, q, q, sparse=Vsa(), grid=(1, 4, 4), gate=out, out=out)
    with pytest.raises(ValueError, match="out overlaps k_summary"):
        fovea.attention(q, q, q, sparse=_summarised(out), out=out)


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


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_missing_architecture():
    built = fovea.build_info().gpu_architectures
    major, minor = torch.cuda.get_device_capability()
    oldest = min((int(name.split("_")[1].rstrip("a")) for name in built), default=math.inf)
    if oldest <= 10 * major + minor:
        pytest.skip("needs a build without kernels for this GPU")
    x = torch.ones(1, 128, 1, 64, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(NotImplementedError) as refusal:
        fovea.attention(x, x, x)
    for name in (torch.cuda.get_device_name(), "pip install", *(built or ["CPU"])):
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


_BOOLS, _INTS = torch.ones(1, dtype=torch.bool), torch.ones(1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("kind", "message", "make"),
    [
        (ValueError, "sparsity is 90", lambda: Vsa(90)),
        (ValueError, "sparsity is nan", lambda: Vsa(math.nan)),
        (TypeError, "sparsity must be a number", lambda: Vsa("0.9")),
        (TypeError, "sparsity must be a number", lambda: Vsa(True)),
        (ValueError, "tau is inf", lambda: Sol(math.inf)),
        (ValueError, "tau is too large", lambda: Sol(10**400)),
        (ValueError, "thresh_type is 'full'.*diag", lambda: Sol(thresh_type="full")),
        (TypeError, "thresh_type", lambda: Sol(thresh_type=None)),
        (ValueError, "token_order is 'z'.*hilbert", lambda: Sol(token_order="z")),
        (ValueError, r"sink is \(9, 3\)", lambda: Sol(sink=(9, 3))),
        (ValueError, r"sink is \(-9, 3\)", lambda: Sol(sink=(-9, 3))),
        (ValueError, "sink has 1 entries", lambda: Sol(sink=(9,))),
        (TypeError, r"sink must be a tuple \(start, stop\)", lambda: Sol(sink=9)),
        (ValueError, "threshold_scale_factor is nan", lambda: SkipSoftmax(math.nan)),
        (TypeError, "threshold_scale_factor", lambda: SkipSoftmax(None)),
        (ValueError, "block_size is 32.*multiple of 64", lambda: BlockSparse(_BOOLS, 32)),
        (ValueError, "block_size is 4294967360", lambda: BlockSparse(_BOOLS, 2**32 + 64)),
        (TypeError, "block_size must be an int", lambda: BlockSparse(_BOOLS, (64, 64))),
        (TypeError, "block_mask.*int32.*bool", lambda: BlockSparse(_INTS)),
        (TypeError, "block_mask must be a torch.Tensor", lambda: BlockSparse([[True]])),
        (TypeError, "v_summary", lambda: BlockSparse(_BOOLS, v_summary=_INTS)),
        (TypeError, "indptr.*int64.*int32", lambda: BlockSparse.from_bsr(_INTS.long(), _INTS)),
        (TypeError, "indices must be", lambda: BlockSparse.from_bsr(_INTS, None)),
        (TypeError, "bits.*bool.*uint32", lambda: BlockSparse.from_bits(_BOOLS)),
    ],
)
def test_bad_sparse_settings(kind, message, make):
    with pytest.raises(kind, match=message):
        make()
