"""E4M3 weights and values on the attention of trained models, through every entry point."""

import functools

import pytest
import torch

import fovea
from fovea import Sage

from ..support import reference, sparse_reference
from ..support.modes import Bounds, assert_lse_matches, assert_matches, error, skip_without_hub
from ..support.trained_inputs import drifting, every, faint, kinds, sink

FP8 = Sage(pv="fp8")
BOUNDS = Bounds(overall=0.05, worst_row=0.2, lse=0.2)
LONG = 32768
P = functools.partial

INPUTS = {
    "sink-512": P(sink, 512, 11),
    "sink-2048-10": P(sink, 2048, 10),
    "sink-2048-12": P(sink, 2048, 12),
    "sink-long-13": P(sink, LONG, 13),
    "sink-long-16": P(sink, LONG, 16),
    "sink-each-frame": P(sink, LONG, 11, every(1560)),
    "faint": P(faint, LONG, 11, every(1560)),
    "halves-10": P(kinds, LONG, 10, slice(LONG // 2)),
    "halves-50": P(kinds, LONG, 50, slice(LONG // 2)),
    "sink-in-the-middle": P(sink, 4096, 12, slice(1337, 1338)),
    "sink-last": P(sink, 1000, 11, slice(999, None)),
    "four-sinks": P(sink, 2048, 10, slice(4)),
    "text-of-sinks": P(sink, 4096, 9, slice(-77, None)),
    "sink-in-every-thread": P(sink, 2048, 8, every(16, 5)),
    "sink-of-zero": P(sink, 300, 18, size=0),
    "faint-16": P(faint, 4096, 16, every(256)),
    "sink-head-64": P(sink, 2048, 11, head_dim=64),
    "sink-head-72": P(sink, 2048, 11, head_dim=72),
    "sink-head-256": P(sink, 2048, 11, head_dim=256),
    "drifting": P(drifting, 8192, 11, every(1560, 700)),
    "interleaved-kinds": P(kinds, 8192, 5, every(2)),
    "kind-without-offset": P(kinds, 8192, 2, every(3), own_offset=0),
    "late-kind-without-offset": P(kinds, 8192, 2, slice(6000, None), own_offset=0),
}


def _inputs(make, device):
    torch.manual_seed(0)
    return tuple(x.to(device, torch.bfloat16) for x in make())


def _assert_holds(out, expected, label=""):
    for head in range(out.shape[2]):
        assert_matches(out[:, :, head], expected[:, :, head], FP8, f"{label} head {head}", BOUNDS)


def _check(q, k, v, quant=FP8, backend="auto", **options):
    out, lse = fovea.attention(q, k, v, quant=quant, backend=backend, return_lse=True, **options)
    expected, expected_lse = reference.attention(q, k, v, **options)
    _assert_holds(out, expected)
    assert_lse_matches(lse, expected_lse, quant)


@pytest.fixture
def backends(device):
    return ["auto", "sm80", "sm86"] if device.type == "cuda" else ["auto"]


@pytest.mark.unsplit
@pytest.mark.parametrize("name", INPUTS)
def test_dense(device, backends, name):
    for backend in backends:
        _check(*_inputs(INPUTS[name], device), backend=backend)


@pytest.mark.gpu
@pytest.mark.unsplit
@pytest.mark.parametrize("quant", [None, Sage(pv="16bit")], ids=["exact", "pv16"])
@pytest.mark.parametrize("name", INPUTS)
def test_16_bit_values(device, backends, name, quant):
    for backend in backends:
        _check(*_inputs(INPUTS[name], device), quant, backend=backend)


@pytest.mark.unsplit
@pytest.mark.parametrize("size", [0.1, 0.3, 0.4, 1])
@pytest.mark.parametrize("spread", [0.1, 1])
def test_sinks_of_any_size_and_lead(device, backends, size, spread):
    """Among the leads are those that put the whole background just below what the accumulator
    keeps, and just below what the weights do."""
    for lead in (7, 8.5, 9.5, 10.5, 12):
        inputs = _inputs(P(sink, 2048, lead, size=size, spread=spread, queries=32), device)
        for backend in backends:
            _check(*inputs, backend=backend)


@pytest.mark.unsplit
@pytest.mark.parametrize("lead", [8.5, 9.5, 10.5])
def test_peaks_over_a_background_that_the_heads_mean_hides(device, lead):
    q, k, v = _inputs(P(faint, 16384, lead, every(2048), queries=32), device)
    v[:, ::2048] = v[:, 1::2048]
    _check(q, k, v)


@pytest.mark.unsplit
def test_sink_for_one_query_of_one_head(device, backends):
    q, k, v = _inputs(P(sink, 4096, 12, queries=500, heads=3), device)
    q[..., 0] = 0
    q[:, 317, 1, 0] = 4
    expected = reference.attention(q, k, v)[0]
    for backend in backends:
        out = fovea.attention(q, k, v, quant=FP8, backend=backend)
        _assert_holds(out, expected)
        assert error(out[:, 317, 1], expected[:, 317, 1]) <= 0.05


@pytest.mark.parametrize(
    "quant",
    [Sage(), Sage(pv="fp8", k_block=1), Sage(pv="fp8", k_block=4), Sage(pv="fp8", smooth=False)],
    ids=["default", "k1", "k4", "unsmoothed"],
)
def test_other_recipes(device, backends, quant):
    for backend in backends:
        _check(*_inputs(INPUTS["sink-2048-12"], device), quant, backend)


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (300, 300)}, {"softcap": 50.0}], ids=str
)
def test_modifiers(device, backends, options):
    inputs = _inputs(P(sink, 1100, 11, every(400), queries=1100), device)
    for backend in backends:
        _check(*inputs, backend=backend, **options)


@pytest.mark.parametrize("queries", [1, 128], ids=["key-mask", "dense-mask"])
def test_masks(device, backends, random, queries):
    """A dropped key is stored as a copy of its block's first, which here is the sink."""
    inputs = _inputs(INPUTS["sink-512"], device)
    mask = random.keep(1, 1, queries, 512)
    mask[..., 0] = True
    for backend in backends:
        _check(*inputs, backend=backend, mask=mask)


def test_a_row_that_sees_one_small_value(device, backends):
    q, k, v = _inputs(P(sink, 256, 0, queries=256), device)
    for backend in backends:
        out = fovea.attention(q, k, v, quant=FP8, causal=True, backend=backend)
        assert error(out[:, 0], v[:, 0].double()) <= 0.04


@pytest.mark.parametrize("name", ["sink-2048-12", "faint-16", "late-kind-without-offset"])
@pytest.mark.parametrize("parts", [1, 4])
def test_prepared_parts(device, backends, name, parts):
    q, k, v = _inputs(INPUTS[name], device)
    for backend in backends:
        results = [
            fovea.attend(q, fovea.prepare(*kv, quant=FP8, backend=backend))
            for kv in zip(k.chunk(parts, 1), v.chunk(parts, 1), strict=True)
        ]
        _assert_holds(fovea.merge(*zip(*results, strict=True))[0], reference.attention(q, k, v)[0])


def test_packed(device, backends):
    requests = [_inputs(INPUTS[name], device) for name in ("sink-last", "faint-16", "sink-512")]
    q, k, v = (torch.cat(tensors, 1)[0] for tensors in zip(*requests, strict=True))
    offsets = [
        torch.tensor([0, *(x[i].shape[1] for x in requests)], device=device).cumsum(0).int()
        for i in (0, 1)
    ]
    for backend in backends:
        out = fovea.varlen_attention(
            q, k, v, *offsets, max_q_len=128, max_kv_len=4096, quant=FP8, backend=backend
        )
        for part, request in zip(out.split(128), requests, strict=True):
            _assert_holds(part[None], reference.attention(*request)[0])


@pytest.mark.parametrize("name", ["sink-2048-12", "faint-16", "interleaved-kinds"])
def test_block_pattern(device, backends, random, name):
    q, k, v = _inputs(INPUTS[name], device)
    blocks = random.keep(1, 2, 2, k.shape[1] // 64)
    blocks[..., 0] = True
    mask = blocks.repeat_interleave(64, 2).repeat_interleave(64, 3)
    for backend in backends:
        out = fovea.attention(q, k, v, quant=FP8, sparse=fovea.BlockSparse(blocks), backend=backend)
        _assert_holds(out, reference.attention(q, k, v, mask=mask)[0])


@pytest.mark.parametrize(
    "sparse",
    [fovea.Vsa(0.5), fovea.Sol(0.0, sink=(0, 1)), fovea.SkipSoftmax(1e-9)],
    ids=["vsa", "sol", "skip"],
)
def test_routed_methods_match_their_16_bit_results(device, backends, sparse):
    q, k, v = _inputs(P(sink, 2048, 11, every(64 * 5), queries=2048), device)
    for backend in backends:
        run = P(fovea.attention, q, k, v, sparse=sparse, grid=(8, 16, 16), backend=backend)
        _assert_holds(run(quant=FP8), run().double())


def test_large_offsets_keep_the_values_variation(device, backends, random):
    """Where every value of a channel is near its mean, that mean is still subtracted."""
    q, k, v = random.qkv(1, 128, 2, 128, keys=4096, dtype=torch.float16)
    q, v = 3 * q, v + 100
    expected = reference.attention(q, k, v)[0]
    for backend in backends:
        out = fovea.attend(q, fovea.prepare(k, v, quant=FP8, backend=backend))[0]
        assert error(out - 100, expected - 100) <= 0.055


@pytest.mark.unsplit
@pytest.mark.parametrize("offset", [0.1, 0.3, 1, 3])
def test_no_drift_under_an_offset(device, random, offset):
    """Left alone, Hopper's accumulator would lose up to 2.5% of these outputs."""
    q, k, v = random.qkv(1, 64, 1, 128, keys=16384)
    v += offset * random.normal(128)
    out, expected = fovea.attention(q, k, v, quant=FP8), reference.attention(q, k, v)[0]
    assert abs((out * expected).sum() / expected.square().sum() - 1) <= 0.003


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sink-2048-10", "faint-16", "interleaved-kinds"])
def test_cpu_models_hopper(device, monkeypatch, name):
    """The portable kernel rounds Q and K as the GPU does."""
    q, k, v = _inputs(INPUTS[name], "cpu")
    if fovea.explain(*(x.to(device) for x in (q, k, v))).backend != "sm90":
        pytest.skip("needs Hopper")
    monkeypatch.setenv("FOVEA_SPLITS", "1")
    monkeypatch.setenv("FOVEA_CPU_KERNEL", "portable")
    on_cpu, on_gpu = (
        fovea.attend(q.to(where), fovea.prepare(k.to(where), v.to(where), quant=FP8))[0].cpu()
        for where in ("cpu", device)
    )
    assert error(on_cpu, on_gpu) <= error(on_gpu, reference.attention(q, k, v)[0]) / 10


def test_accumulator_truncates(device):
    """The last keys' products lie more than 13 bits below the first's. Hopper drops them, and so
    must its model. They have both signs in the head, so that nothing is added back."""
    q, k, v = (torch.zeros(1, tokens, 1, 64, device=device) for tokens in (16, 256, 256))
    if device.type == "cuda" and fovea.explain(*[k.half()] * 3).backend != "sm90":
        pytest.skip("needs Hopper")
    v[..., 1:] = 1
    v[:, 0, :, 0], v[:, 1:128, :, 0] = 448, 2**-7
    v[:, 128:] = -v[:, :128]
    first_half = torch.arange(256, device=device) < 128
    prepared = fovea.prepare(k.half(), v.half(), quant=Sage(pv="fp8", smooth=False))
    out, _ = fovea.attend(q.half(), prepared, mask=first_half)
    assert out[..., 0].sub(448 / 128).abs().max() <= 1e-5  # The exact mean is 0.0078 more.


@functools.cache
def _gpt2_layers():
    """Each layer's Q, K and V for a text that repeats itself, as text does."""
    transformers = pytest.importorskip("transformers")
    name = "openai-community/gpt2"
    skip_without_hub(name)
    model = transformers.AutoModel.from_pretrained(name)
    text = " ".join((__doc__, reference.__doc__, sparse_reference.__doc__, sink.__doc__) * 8)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    layers = []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(
            lambda _, __, qkv: layers.append(qkv.bfloat16().unflatten(2, (3, 12, 64)).unbind(2))
        )
    with torch.no_grad():
        model(tokens[:, :384])
    return layers


def test_gpt2_has_no_more_bad_rows_than_with_16_bit_values(device):
    bad = dict.fromkeys(("fp8", "16bit"), 0)
    for layer in _gpt2_layers():
        q, k, v = (x.to(device) for x in layer)
        expected = reference.attention(q, k, v, causal=True)[0]
        for pv in bad:
            wrong = fovea.attention(q, k, v, quant=Sage(pv=pv), causal=True) - expected
            errors = wrong.norm(dim=-1) / expected.norm(dim=-1)
            assert errors[:, 0].max() <= 0.06
            bad[pv] += (errors > 0.25).sum().item()
    # Those are rows that INT8 scores spoil. One near the limit may fall on either side of it.
    assert bad["fp8"] <= 1.1 * bad["16bit"] + 1, bad
