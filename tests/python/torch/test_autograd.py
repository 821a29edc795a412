"""Autograd around the operators: a gradient is right, or its backward pass raises."""

import dataclasses

import pytest
import torch
import torch._dynamo.testing
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fovea
from fovea import BlockSparse, Clustered, SkipSoftmax, Sol, Vsa, _backward
from fovea._attention import describe_attention

from ..support.gradients import deterministic, leaves, skip_without_backward
from ..support.modes import assert_same_bits, check, error, fovea_operator_calls

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture
def trains(device):
    """Equal calls then have equal gradients."""
    skip_without_backward(device)
    with deterministic():
        yield


def _staged(q, k, v, mask):
    return fovea.attend(q, fovea.prepare(k, v, mask=mask))


STAGES = {
    "attend": lambda *inputs: _staged(*inputs)[0],
    "merge": lambda *inputs: fovea.merge(*zip(_staged(*inputs), strict=True))[0],
}


@pytest.mark.oldest
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("trained", range(4), ids=["q", "k", "v", "mask"])
def test_backward_of_a_stage_raises(random, stage, trained):
    inputs = [*random.qkv(1, 20, 2, 64), random.normal(20)]
    expected = STAGES[stage](*inputs)
    inputs[trained].requires_grad_()
    result = STAGES[stage](*inputs)
    assert_same_bits(result.detach(), expected)
    # With another path to the input, a dropped gradient would pass unnoticed.
    with pytest.raises(NotImplementedError, match=f"no backward pass for {stage}"):
        (result.sum() + inputs[trained].sum()).backward()


def _summarized(random):
    summary = random.normal(1, 2, 2, 64)
    return {"sparse": BlockSparse(random.keep(2, 2), k_summary=summary, v_summary=summary)}


REFUSED = {
    "mask.* varies by head or query": lambda random: {"mask": random.keep(70, 70)},
    "softcap is": lambda random: {"softcap": 5.0},
    "sparse is Sol": lambda random: {"sparse": Sol()},
    "sparse is Clustered": lambda random: {"sparse": Clustered()},
    "sparse is SkipSoftmax": lambda random: {"sparse": SkipSoftmax(1.0)},
    "k_summary is given": _summarized,
    "head size 136": lambda random: {"quant": fovea.Sage()},
}


@pytest.mark.oldest
@pytest.mark.parametrize("cause", REFUSED)
def test_forward_runs_and_backward_names_its_refusal(random, cause):
    q, k, v = random.qkv(1, 70, 2, 136 if "136" in cause else 64)
    options = REFUSED[cause](random)
    expected = fovea.attention(q, k, v, **options)
    out = fovea.attention(q, k.requires_grad_(), v, **options)
    assert_same_bits(out.detach(), expected)
    message = f"{cause}.*no backward pass"
    with pytest.raises(NotImplementedError, match=message):
        (out.sum() + k.sum()).backward()
    with pytest.raises(NotImplementedError, match=message):
        raise NotImplementedError(
            _backward.why_no_backward(describe_attention(q, k, v, options)[0])
        )


@pytest.mark.gpu
def test_sm80_has_no_backward(random):
    q, k, v = leaves(*random.qkv(1, 70, 2, 64))
    out = fovea.attention(q, k, v, backend="sm80")
    with pytest.raises(NotImplementedError, match="sm80"):
        out.sum().backward()
    assert "sm80" in _backward.why_no_kernel(q.device, q.dtype, 64, "sm80")


@pytest.mark.oldest
@pytest.mark.usefixtures("trains")
def test_a_mask_gets_no_gradient(random):
    q, mask = leaves(random.normal(1, 20, 2, 64), random.normal(20))
    with pytest.raises(NotImplementedError, match="mask requires a gradient"):
        (fovea.attention(q, q, q, mask=mask).sum() + mask.sum()).backward()
    assert "mask" in _backward.why_no_backward(describe_attention(q, q, q, {"mask": mask})[0])


@pytest.mark.oldest
@pytest.mark.usefixtures("trains")
def test_second_derivative_raises(random):
    (q,) = leaves(random.normal(1, 20, 2, 64))
    (first,) = torch.autograd.grad(fovea.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (first.sum() + q.sum()).backward()


def test_gates_have_no_lse(random):
    (q,) = leaves(random.normal(1, 64, 2, 64))
    with pytest.raises(ValueError, match="gate is given with return_lse"):
        fovea.attention(q, q, q, sparse=Vsa(), grid=(4, 4, 4), gate=q, return_lse=True)


def _dense(q, k, v):
    mask, sinks = k[:, None, None, :, 0, 0].detach(), v[0, 0, :, 0].float()
    out, lse = fovea.attention(q, k, v, mask=mask, causal=True, return_lse=True)
    return out * lse.mT[..., None] + fovea.attention(q, k, v, sinks=sinks)


def _gated(q, k, v):
    grid = (q.shape[1] // 42, 6, 7)
    return fovea.attention(q, k, v, sparse=Vsa(0.5), grid=grid, gate=k, fine_gate=v)


def _patterned(q, k, v):
    sparse = BlockSparse(q[:, ::128, :1, 0].mT[..., None] > -1, 128)
    return fovea.attention(q, k, v, sparse=sparse, quant=fovea.Sage())


def _packed(q, k, v):
    offsets = torch.arange(3, dtype=torch.int32, device=q.device) * 40
    longest = {"max_q_len": q.shape[1], "max_kv_len": q.shape[1]}
    return fovea.varlen_attention(q[0], k[0], v[0], offsets, offsets, **longest)


TRAINED = {"dense": _dense, "gated": _gated, "patterned": _patterned, "packed": _packed}


def _gradients(function, inputs):
    inputs = leaves(*inputs)
    return torch.autograd.grad(function(*inputs).float().square().sum(), inputs)


def _assert_same_gradients(function, like, inputs):
    for found, expected in zip(_gradients(function, inputs), _gradients(like, inputs), strict=True):
        assert expected.any()
        assert_same_bits(found, expected)


@pytest.mark.oldest
@pytest.mark.usefixtures("trains", "fresh_compiler")
@pytest.mark.parametrize("name", TRAINED)
def test_one_compiled_graph_trains_at_every_length(random, name):
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(TRAINED[name], fullgraph=True, dynamic=True, backend=counter)
    for tokens in (210, 378):
        inputs = random.qkv(1, tokens, 2, 16)
        pairs = zip(_gradients(compiled, inputs), _gradients(TRAINED[name], inputs), strict=True)
        # The compiler may add up an input's gradients in another order.
        assert all(error(found, expected) < 0.005 for found, expected in pairs)
    assert counter.frame_count == 1


@pytest.mark.exhaustive
@pytest.mark.usefixtures("trains", "fresh_compiler")
def test_training_with_generated_code(random):
    def call(q, k, v, gate):
        return fovea.attention(q, k, v, sparse=Vsa(0.5), grid=(5, 6, 7), gate=gate)

    inputs = (*random.qkv(1, 210, 2, 16), random.normal(1, 210, 2, 16))
    _assert_same_gradients(torch.compile(call, fullgraph=True), call, inputs)


@pytest.mark.oldest
@pytest.mark.usefixtures("trains")
@pytest.mark.parametrize("name", ["gated", "packed"])
def test_operator_registrations(random, name):
    calls = fovea_operator_calls(_gradients, TRAINED[name], random.qkv(1, 210, 2, 16))
    forward, backward = torch.ops.fovea.attention_forward, torch.ops.fovea.attention_backward
    assert [operator for operator, _ in calls] == [forward.default, backward.default]
    tensors, *rest = calls[0][1]
    learned = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    torch.library.opcheck(forward.default, (learned, *rest))
    torch.library.opcheck(torch.ops.fovea.attention.default, (learned, *rest))
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, calls[1][1])
    torch.library.opcheck(backward.default, detached)


@pytest.mark.usefixtures("trains")
@pytest.mark.parametrize(
    ("sparse", "tokens"),
    [(fovea.Sla(0.5), 2100), (Vsa(0.5, tile=(4, 4, 8), prefix=(70, (1, 5, 9))), 325)],
    ids=["sla", "prefix"],
)
def test_the_compiler_knows_the_shape_of_the_routes(random, sparse, tokens):
    q, k, v = leaves(*random.qkv(1, tokens, 1, 8))
    calls = fovea_operator_calls(lambda: fovea.attention(q, k, v, sparse=sparse, grid=(5, 6, 7)))
    ((operator, arguments),) = calls
    torch.library.opcheck(operator, arguments, test_utils=["test_faketensor"])


@pytest.mark.usefixtures("trains")
@pytest.mark.parametrize("name", ["dense", "gated"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(random, name, reentrant):
    inputs = random.qkv(1, 210, 2, 16)
    learned = leaves(*inputs)
    out = checkpoint(TRAINED[name], *learned, use_reentrant=reentrant)
    out.float().square().sum().backward()
    for x, expected in zip(learned, _gradients(TRAINED[name], inputs), strict=True):
        assert_same_bits(x.grad, expected)


@pytest.mark.usefixtures("trains")
def test_autocast_leaves_both_passes_alone(device, random):
    inputs = random.qkv(1, 70, 2, 16)
    expected = _gradients(_dense, inputs)
    with torch.autocast(device.type, torch.float16):
        for found, plain in zip(_gradients(_dense, inputs), expected, strict=True):
            assert_same_bits(found, plain)


@pytest.mark.usefixtures("trains")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradient_through_out(random, dtype):
    def into(q, k, v):
        return fovea.attention(q, k, v, out=torch.empty_like(q, dtype=dtype)).to(q.dtype)

    _assert_same_gradients(into, fovea.attention, random.qkv(1, 70, 2, 16))


@pytest.mark.usefixtures("trains")
@pytest.mark.parametrize("tracer", ["vmap", "make_fx"])
def test_a_traced_call_trains(random, tracer):
    def mapped(*inputs):
        return torch.vmap(fovea.attention)(*(x[None] for x in inputs))[0]

    inputs = random.qkv(1, 70, 2, 16)
    if tracer == "make_fx":  # With no gradient in sight.
        trace = torch.fx.experimental.proxy_tensor.make_fx(lambda *qkv: fovea.attention(*qkv))
    _assert_same_gradients(mapped if tracer == "vmap" else trace(*inputs), fovea.attention, inputs)


@pytest.mark.usefixtures("trains")
def test_the_default_recipe_trains_with_16_bit_values(random):
    q, k, v = random.qkv(1, 70, 2, 64)
    for given, used in [("auto", "16bit"), ("fp8", "fp8")]:
        out = fovea.attention(*leaves(q, k, v), quant=fovea.Sage(pv=given))
        assert_same_bits(out.detach(), fovea.attention(q, k, v, quant=fovea.Sage(pv=used)))


def test_backward_beside_fovea_works(random):
    q, k, v = random.qkv(1, 20, 2, 64)
    weight = torch.ones_like(q, requires_grad=True)
    out = fovea.attention(q, k, v)
    (out * weight).sum().backward()
    assert_same_bits(weight.grad, out)


def test_writing_to_out_is_seen_by_autograd(random):
    q, k, v = random.qkv(1, 20, 2, 64)
    saved = torch.ones_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * saved).sum()
    fovea.attention(q, k, v, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_forward_gradient_raises():
    x = torch.ones(1, 4, 1, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward gradient"):
        fovea.attention(x, forward_ad.make_dual(x, x), x)


FUNCTIONS = {
    "attention": lambda x: fovea.attention(x, x, x),
    "norm_rope": lambda x: fovea.norm_rope(x, weight=x.new_ones(8)),
}


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_hidden_tangents_raise(name):
    """That of an outer `jvp`, and that of the output's gradient."""
    x, function = torch.ones(1, 4, 1, 8), FUNCTIONS[name]

    def inner(given):
        return torch.func.jvp(lambda factor: factor * function(given), (x,), (x,))[1]

    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.jvp(inner, (x,), (x,))
    (learned,) = leaves(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward gradient"):
        torch.autograd.grad(function(learned), learned, forward_ad.make_dual(x, x))


@pytest.mark.oldest
@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_func_raises_only_if_it_differentiates_the_call(name):
    x, function = torch.ones(1, 4, 1, 8), FUNCTIONS[name]
    for call in (function, lambda x: torch.vmap(function)(x[None])):
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            torch.func.grad(lambda x, call=call: call(x).sum())(x)
    found = torch.func.grad(lambda y: (y * function(y.detach())).sum())(x)
    assert_same_bits(found, function(x))


@pytest.mark.usefixtures("trains")
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_a_key_mask_is_saved_as_one_row_of_its_own(random, dtype):
    """So it may be offloaded, changed before the backward pass, or made in inference mode."""

    def attend(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.detach().contiguous(), lambda x: x
        ):
            out = fovea.attention(*inputs, mask=reused.expand(2, 2, 70, 70))
        with torch.inference_mode():
            reused.zero_()
        return out

    mask = random.keep(2, 1, 1, 70).to(dtype)
    with torch.inference_mode():
        reused = mask.clone()
    inputs = random.qkv(2, 70, 2, 16)
    _assert_same_gradients(attend, lambda *qkv: fovea.attention(*qkv, mask=mask), inputs)


@pytest.mark.parametrize("shape", [(3, 1, 1, 70), (2, 3, 1, 70), (2, 1, 69, 70), (2, 1, 1, 69)])
def test_an_expanded_mask_of_the_wrong_shape_is_refused(random, shape):
    q, k, v = leaves(*random.qkv(2, 70, 2, 16))
    with pytest.raises(ValueError, match="mask"):
        fovea.attention(q, k, v, mask=random.normal(shape[-1]).expand(shape))


@pytest.mark.parametrize("context", ["no_grad", "inference_mode", "autocast"])
def test_contexts(device, random, basic_quant, context):
    q, k, v = random.qkv(1, 100, 2, 64)
    quant = basic_quant and dataclasses.replace(basic_quant, pv="16bit")
    expected = check(q, k, v, quant)
    arguments = (device.type, torch.float16) if context == "autocast" else ()
    with getattr(torch, context)(*arguments):
        for query in (q.clone(), torch.nn.Parameter(q)):
            for out in (None, torch.empty_like(q)):
                result = fovea.attention(query, k, v, quant=quant, out=out)
                assert_same_bits(result.detach(), expected)
