"""The operators under torch.compile, and under PyTorch's other tracers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import fovea
from fovea import Sage

from ..support.every_call import EVERY_CALL
from ..support.modes import assert_matches, assert_same_bits, fovea_operator_calls

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.usefixtures("fresh_compiler"),
]


def _traced(function, **options):
    """Everything but code generation, which is slow and never looks inside an operator."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_projection_attention_projection(random, basic_quant, mode):
    into, back = random.normal(256, 768, std=1 / 16), random.normal(256, 256, std=1 / 16)

    def block(x):
        q, k, v = (x @ into).unflatten(-1, (3, 2, 128)).unbind(2)
        return fovea.attention(q, k, v, quant=basic_quant).flatten(2) @ back

    compiled = torch.compile(block, fullgraph=True, mode=mode)
    for tokens in (256, 1000, 257):
        for _ in range(3):  # reduce-overhead warms up, records, then replays
            x = random.normal(1, tokens, 256)
            assert_matches(compiled(x), block(x), None, f"{tokens} tokens:")


def test_every_option_with_generated_code(random):
    def call(q, k, v, mask, lengths, out):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"quant": Sage(qk="fp8", rotate=False), "layout": "HND", "return_lse": True}
        first = fovea.attention(q, k, v, mask=mask, kv_lengths=lengths, out=out, **options)
        second = fovea.attention(q, v, k, scale=q.shape[-1] ** -0.75, causal=True, **options)
        return fovea.merge([first[0], second[0]], [first[1], second[1]], layout="HND")

    q, k, v = random.qkv(2, 70, 4, 64, keys=90, kv_heads=2)
    arguments = (q, k, v, random.keep(70, 90), random.lengths(90, 40))
    outs = torch.zeros(2, 2, 4, 70, 64, device=q.device)
    results = torch.compile(call, fullgraph=True)(*arguments, outs[0])
    for result, expected in zip(results, call(*arguments, outs[1]), strict=True):
        assert_same_bits(result, expected)
    assert_same_bits(outs[0], outs[1])


@pytest.mark.oldest
def test_one_graph_serves_every_length(random, basic_quant):
    def call(q, k, v, mask):
        options = {"quant": basic_quant, "mask": mask, "scale": q.shape[-1] ** -0.5}
        out, lse = fovea.attention(q, k, v, return_lse=True, **options)
        return fovea.merge([out, out], [lse, lse])[1]

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    for batch, queries, keys in [(2, 30, 50), (3, 129, 70), (5, 9, 200)]:
        inputs = (*random.qkv(batch, queries, 4, 64, keys=keys), random.keep(keys))
        assert_same_bits(compiled(*inputs), call(*inputs))
    assert counter.frame_count == 1


def test_recipe_and_scale_as_arguments(random):
    def call(q, k_block, quant, scale):
        inner = fovea.attention(q, q, q, quant=Sage(k_block=k_block), scale=scale)
        return fovea.attention(inner, q, q, quant=quant)

    q, compiled = random.normal(1, 70, 2, 64), _traced(call)
    for arguments in [(4, Sage(k_block=1), 0.1), (16, Sage(k_block=4), 0.05), (1, None, 0.02)]:
        assert_same_bits(compiled(q, *arguments), call(q, *arguments))
    with pytest.raises(ValueError, match="k_block"):
        compiled(q, 3, None, 0.1)


@pytest.mark.oldest
@pytest.mark.parametrize("dynamic", [False, True])
def test_stages(random, basic_quant, dynamic):
    def keep(k, v, lengths):
        return fovea.prepare(k, v, quant=basic_quant, kv_lengths=lengths)

    def call(q, k, v, lengths, kept):
        parts = [fovea.attend(q, keep(v, k, lengths), causal=True), fovea.attend(q, kept)]
        return fovea.merge([p[0] for p in parts], [p[1] for p in parts], dtype=q.dtype)[0]

    for keys in (90, 200):
        q, *rest = (*random.qkv(2, 70, 4, 64, keys=keys), random.lengths(90, 40))
        kept = _traced(keep, dynamic=dynamic)(*rest)
        result = _traced(call, dynamic=dynamic)(q, *rest, kept)
        assert_same_bits(result, call(q, *rest, keep(*rest)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_forward_works_and_backward_raises(random, backend):
    def call(q, k, v):
        first = fovea.attention(q, k, v, return_lse=True, out=torch.empty_like(q))
        second = fovea.attend(q, fovea.prepare(v, k))
        return fovea.merge([first[0], second[0]], [first[1], second[1]])[0]

    q, k, v = random.qkv(1, 70, 2, 64)
    expected = call(q, k, v)
    out = torch.compile(call, fullgraph=True, backend=backend)(q, k.requires_grad_(), v)
    assert_same_bits(out.detach(), expected)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_operator_registrations(random, basic_quant):
    q, k, v = (x.transpose(1, 2) for x in random.qkv(2, 70, 4, 64, keys=90, kv_heads=2))
    options = {"quant": basic_quant, "layout": "HND", "mask": random.keep(90)}

    def call(q, k, v):
        fovea.attention(q, k, v, **options)
        first = fovea.attention(q, k, v, return_lse=True, **options)
        second = fovea.attend(q, fovea.prepare(k, v, **options), layout="HND")
        return fovea.merge([first[0], second[0]], [first[1], second[1]], layout="HND")

    calls = fovea_operator_calls(call, q, k, v)
    assert len(calls) == 5
    for operator, args in calls:
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        if operator is not torch.ops.fovea.prepare.default:  # its padding bytes are undefined
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(operator, args, test_utils=checks)


class _Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return fovea.attention(q, k, v) + fovea.attend(q, fovea.prepare(k, v, quant=Sage()))[0]


@pytest.mark.oldest
@pytest.mark.parametrize("tracer", ["export", "make_fx", "pre_dispatch", "vmap", "jit"])
def test_other_tracers_see_the_call(random, tracer):
    module, example, inputs = _Attention(), random.qkv(1, 70, 2, 64), random.qkv(1, 70, 2, 64)
    if tracer == "vmap":
        result = torch.vmap(module)(*map(torch.stack, zip(example, inputs, strict=True)))[1]
    elif tracer == "jit":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this PyTorch has no torch.jit.trace")
        result = torch.jit.trace(lambda *qkv: fovea.attention(*qkv, scale=0.125), example)(*inputs)
        module = fovea.attention
    elif tracer == "export":
        result = torch.export.export(module, example).module()(*inputs)
    else:
        result = make_fx(module, pre_dispatch=tracer == "pre_dispatch")(*example)(*inputs)
    assert_same_bits(result, module(*inputs))


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["sparse", "route", "select", "pool", "varlen", "merge"])
def test_vmap_over_one_argument(random, name):
    call, (q, k, v) = EVERY_CALL[name], random.qkv(1, 70, 2, 64)
    results = torch.vmap(call, in_dims=(None, 2, None))(q, torch.stack([k, -k], 2), v)
    for result, keys in zip(results, (k, -k), strict=True):
        assert_same_bits(result, call(q, keys, v))


def test_any_text_crosses_an_operator_whole(random):
    q = random.normal(1, 8, 1, 64).requires_grad_()
    with pytest.raises(ValueError, match=r"""layout is '0, "1\.5"\]é'"""):
        fovea.attention(q, q, q, layout='0, "1.5"]é', window=(1, 2))


@pytest.mark.oldest
@pytest.mark.parametrize("name", EVERY_CALL)
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_tracing_before_dispatch_records_every_call(random, name, mode):
    call, example, inputs = EVERY_CALL[name], random.qkv(1, 70, 2, 64), random.qkv(1, 70, 2, 64)
    graph = make_fx(call, pre_dispatch=True, tracing_mode=mode)(*example)
    assert "torch.ops.fovea" in graph.code
    assert_same_bits(graph(*inputs), call(*inputs))
