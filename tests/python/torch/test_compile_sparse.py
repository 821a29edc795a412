"""The sparse operators under torch.compile, and under PyTorch's other tracers."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fovea
from fovea import BlockSparse, Sage, SkipSoftmax, Sol, Vsa

from ..support.modes import assert_same_bits

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.usefixtures("fresh_compiler"),
]

# The grid, and how many tokens follow it.
SHAPES = [((5, 6, 7), 9), ((3, 9, 13), 70), ((6, 10, 5), 33)]


def _assert_same(results, expected):
    for result, value in zip(results, expected, strict=True):
        assert_same_bits(result, value)


def _assert_one_graph(call, cases):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for arguments in cases:
            _assert_same(compiled(*arguments), call(*arguments))


def _pattern(random, form, tokens):
    """The constructor, and its tensors for two heads."""
    blocks = math.ceil(tokens / 64)
    mask = random.keep(1, 2, blocks, blocks)
    if form == "mask":
        return BlockSparse, (mask,)
    if form == "bits":
        bits = (mask * 2 ** torch.arange(blocks, device=mask.device)).sum(-1, keepdim=True)
        return BlockSparse.from_bits, (bits.int().view(torch.uint32),)
    offsets = torch.nn.functional.pad(mask.sum(-1).flatten().cumsum(0), (1, 0)).int()
    indptr = offsets.unfold(0, blocks + 1, blocks)[None].clone()
    return BlockSparse.from_bsr, (indptr, mask.nonzero()[:, -1].int())


def test_one_graph_serves_every_grid(random):
    def call(video, gate, text):
        q, grid = video.flatten(1, 3), video.shape[1:4]
        joint = torch.cat([q, text], 1)
        sol = Sol(0.5, sink=(q.shape[1], joint.shape[1]), token_order="hilbert")
        return (
            fovea.attention(q, q, q, sparse=Vsa(0.5), grid=grid, gate=gate.flatten(1, 3)),
            fovea.attention(joint, joint, joint, sparse=sol, grid=grid, quant=Sage()),
            fovea.attention(q, joint, joint, sparse=SkipSoftmax(100), causal=True),
            # Code that follows a route sees its symbolic shape.
            fovea.route(q, q, Vsa(0.5), grid=grid).flatten(),
            fovea.route(joint, joint, sol, grid=grid).flatten(),
            fovea.route(q, joint, SkipSoftmax(100)).flatten(),
        )

    cases = [
        [random.normal(1, *size, 2, 64) for size in (grid, grid, (text,))] for grid, text in SHAPES
    ]
    _assert_one_graph(call, cases)


@pytest.mark.parametrize("sparse", [Vsa(0.5), Sol(0.5, "exact", (0, 0), "morton"), SkipSoftmax(90)])
def test_mode_and_grid_as_arguments(random, sparse):
    def call(q, sparse, grid):
        out = fovea.attention(q, q, q, sparse=sparse, grid=grid, return_lse=True)
        return *out, fovea.route(q, q, sparse, grid=grid)

    cases = [(random.normal(1, math.prod(grid), 2, 64), sparse, grid) for grid, _ in SHAPES]
    _assert_one_graph(call, cases)


@pytest.mark.parametrize("built", ["inside", "outside"])
@pytest.mark.parametrize("form", ["mask", "bsr", "bits"])
def test_one_graph_serves_every_pattern(random, form, built):
    def outside(q, sparse):
        return fovea.attention(q, q, q, sparse=sparse), fovea.route(q, q, sparse).flatten()

    def inside(q, tensors, summary):
        return outside(q, make(*tensors, k_summary=summary, v_summary=summary))

    cases = []
    for tokens in (300, 400, 500):
        make, tensors = _pattern(random, form, tokens)
        q, summary = (random.normal(1, n, 2, 64) for n in (tokens, math.ceil(tokens / 64)))
        sparse = make(*tensors, k_summary=summary, v_summary=summary)
        cases.append((q, tensors, summary) if built == "inside" else (q, sparse))
    _assert_one_graph(inside if built == "inside" else outside, cases)


def test_settings_that_change_between_calls(random):
    def call(q, mask, sparsity, tau, size):
        modes = (Vsa(sparsity), Sol(tau), BlockSparse(mask, size))
        return [fovea.route(q, q, sparse, grid=(5, 6, 7)) for sparse in modes]

    q, mask = random.normal(1, 210, 2, 64), random.keep(2, 1, 1)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for settings in [(0.5, 1.0, 64), (0.75, -1.0, 128), (0.25, 0.0, 192)]:
        _assert_same(compiled(q, mask, *settings), call(q, mask, *settings))
    with pytest.raises(ValueError, match=r"sparsity is 1\.5"):
        compiled(q, mask, 1.5, 1.0, 64)
    with pytest.raises(ValueError, match="block_size is 0"):
        compiled(q, mask, 0.5, 1.0, 0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("mode", "values"), [(Vsa, (0.5, 0.25, 0.75)), (Sol, (2, -2, -0.5))])
def test_another_mode_from_outside_is_noticed(random, mode, values, dynamic):
    def call(q, sparse):
        return fovea.route(q, q, sparse, grid=(8, 8, 8))

    q = random.normal(1, 512, 2, 64)
    compiled = torch.compile(call, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for value in values:
        assert_same_bits(compiled(q, mode(value)), call(q, mode(value)))


def test_generated_code(random):
    def call(q, gate, bits):
        sparse = BlockSparse.from_bits(bits)
        return (
            fovea.attention(q, q, q, sparse=Vsa(0.5), grid=(5, 6, 7), gate=gate, fine_gate=q),
            fovea.attention(q, q, q, sparse=sparse, quant=Sage()),
            fovea.route(q, q, Sol(sink=(0, 10))),
        )

    arguments = (*random.qkv(1, 210, 2, 64)[:2], *_pattern(random, "bits", 210)[1])
    _assert_same(torch.compile(call, fullgraph=True)(*arguments), call(*arguments))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("learned", ["q", "summary"])
def test_forward_works_and_backward_raises(random, learned, compiled):
    def call(q, gate, summary):
        first = fovea.attention(q, q, q, sparse=Vsa(0.5), grid=(5, 6, 7), gate=gate)
        sparse = BlockSparse(fovea.route(q, q, Sol()), k_summary=summary, v_summary=summary)
        return first + fovea.attention(q, q, q, sparse=sparse)

    q, gate, summary = (random.normal(1, tokens, 2, 64) for tokens in (210, 210, 4))
    expected = call(q, gate, summary)
    {"q": q, "summary": summary}[learned].requires_grad_()
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    out = run(q, gate, summary)
    assert_same_bits(out.detach(), expected)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_operator_registrations(random, layout):
    calls = []

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, args))
            return operator(*args, **kwargs or {})

    q = random.normal(1, 210, 2, 64)
    q = q if layout == "NHD" else q.transpose(1, 2)
    modes = [Vsa(), Sol(sink=(3, 9)), SkipSoftmax(9), BlockSparse(random.keep(2, 2), 128)]
    with Record():
        for sparse in modes:
            fovea.attention(q, q, q, sparse=sparse, grid=(5, 6, 7), layout=layout)
            fovea.route(q, q, sparse, grid=(5, 6, 7), layout=layout)
    calls = [(operator, args) for operator, args in calls if operator.namespace == "fovea"]
    assert len(calls) == 8
    for operator, args in calls:
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        torch.library.opcheck(operator, args, test_utils=checks)


class _Attention(torch.nn.Module):
    def forward(self, video):
        q, options = video.flatten(1, 3), {"sparse": Vsa(0.5), "grid": video.shape[1:4]}
        return fovea.attention(q, q, q, **options), fovea.route(q, q, **options)


@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_other_tracers_keep_the_grid_symbolic(random, tracer):
    module = _Attention()
    example, video = (random.normal(1, *grid, 2, 64) for grid, _ in SHAPES[:2])
    if tracer == "export":
        sizes = [dict.fromkeys((1, 2, 3), torch.export.Dim.AUTO)]
        traced = torch.export.export(module, (example,), dynamic_shapes=sizes).module()
    else:
        traced = make_fx(module, tracing_mode="symbolic")(example)
    _assert_same(traced(video), module(video))
