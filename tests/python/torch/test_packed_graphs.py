"""Packed and paged calls, and the score modifiers, under torch.compile and in CUDA graphs."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fovea

from ..support.modes import assert_result, fovea_operator_calls
from ..support.packed import E4M3, Requests, assert_same_result, run

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.usefixtures("fresh_compiler"),
]
each_form = pytest.mark.parametrize("form", ["varlen", "paged"])


def _every_entry_point(varlen, paged, sinks, quant):
    options = {"window": (40, 3), "softcap": 2.0, "sinks": sinks}
    q, k, v = (varlen[name][None] for name in "qkv")
    scales = {"k_scale": sinks[:1], "v_scale": 0.5, "out_dtype": torch.float16}
    return [
        fovea.attention(q, k, v, quant=quant, return_lse=True, **options),
        fovea.attend(q, fovea.prepare(k, v), **options),
        fovea.varlen_attention(**varlen, quant=quant, return_lse=True, **options),
        fovea.paged_attention(**paged, quant=quant, return_lse=True, **options, **scales),
    ]


def _inputs(random):
    requests = Requests(random, [20, 70], [100, 33])
    varlen = requests.varlen() | {"q": requests.q.transpose(0, 1).contiguous().transpose(0, 1)}
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    paged = requests.paged(layout="HND", fill=0.0)
    return varlen, paged, random.normal(4, dtype=torch.float32), fovea.Sage()


def test_every_entry_point_with_generated_code(random):
    inputs = _inputs(random)
    results = torch.compile(_every_entry_point, fullgraph=True)(*inputs)
    for result, expected in zip(results, _every_entry_point(*inputs), strict=True):
        assert_same_result(result, expected)


@pytest.mark.cpu
def test_operator_registrations(random):
    varlen, paged, *rest = _inputs(random)
    # PyTorch's check for changed inputs cannot compare E4M3.
    paged |= {name: paged[name].bfloat16() for name in ("k_cache", "v_cache")}
    calls = fovea_operator_calls(_every_entry_point, varlen, paged, *rest)
    assert len(calls) == 5
    for operator, args in calls:
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        torch.library.opcheck(operator, args, test_utils=checks)


@pytest.mark.cpu
@each_form
def test_one_graph_serves_every_batch(random, form):
    def call(arguments, out):
        return run(arguments, out=out, sparse=fovea.SkipSoftmax(1e-30))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    # No two sizes of the first batch are equal, or the compiler would assume that they stay so.
    for queries, keys in [([20, 70, 5], [100, 33, 7]), ([9, 1, 130, 4, 8], [9, 300, 140, 0, 50])]:
        requests = Requests(random, queries, keys, 6)
        out = torch.full_like(requests.q, math.nan)
        _, lse = compiled(requests.arguments(form), out)
        assert_result((out, lse), requests.expected(causal=True), None)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("splits", ["1", "3"])
@each_form
def test_replay_reads_new_tables_and_lengths(random, monkeypatch, form, basic_quant, splits):
    monkeypatch.setenv("FOVEA_SPLITS", splits)
    monkeypatch.setenv("FOVEA_CHECK", "1")  # which must not synchronise during capture

    def draw(queries, keys):
        requests = Requests(random, queries, keys)
        arguments = requests.arguments(form) | {"max_q_len": 200, "max_kv_len": 640}
        arguments["sinks"] = random.normal(4, mean=3, dtype=torch.float32)
        if form == "paged":
            arguments["k_scale"], arguments["v_scale"] = random.normal(2, 1, dtype=torch.float32)
        return arguments

    # The same tokens and pages in all, divided in other ways.
    captured = draw([100, 50, 50], [640, 160, 160])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(captured, quant=basic_quant)
    for queries, keys in [([0, 199, 1], [16, 304, 640]), ([7, 63, 130], [320, 640, 0])]:
        fresh = draw(queries, keys)
        for name, tensor in fresh.items():
            if torch.is_tensor(tensor):
                captured[name].copy_(tensor)
        result[0].fill_(math.nan)
        graph.replay()
        assert result[0].isfinite().all()
        assert_same_result(result, run(fresh, quant=basic_quant))


@pytest.mark.gpu
def test_calls_do_not_wait_for_the_gpu(random):
    inputs = _inputs(random)
    for delay in (1, 200_000_000):  # the first round loads the kernels
        torch.cuda._sleep(delay)
        _every_entry_point(*inputs)
    assert not torch.cuda.current_stream().query()
