"""Side streams, CUDA graphs and devices other than the current one."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import Random, assert_matches, assert_same_bits, check

pytestmark = pytest.mark.gpu


def _whole(q, k, v, quant, **options):
    return fovea.attention(q, k, v, quant=quant, **options)


def _staged(q, k, v, quant, **options):
    out, lse = fovea.attend(q, fovea.prepare(k, v, quant=quant, **options))
    return fovea.merge([out], [lse], dtype=q.dtype)[0]


@pytest.mark.parametrize("run", [_whole, _staged])
def test_side_stream(random, quant, run):
    fresh = random.qkv(1, 1024, 2, 128)
    inputs = [torch.zeros_like(x) for x in fresh]
    stream = torch.cuda.Stream()
    # Loading a kernel or growing the allocator can synchronise, which would hide a wrong stream.
    for delay, sources in [(1, inputs), (50_000_000, fresh)]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(delay)
            for tensor, source in zip(inputs, sources, strict=True):
                tensor.copy_(source)
            out = run(*inputs, quant).cpu()
    assert_matches(out, reference.attention(*fresh)[0].cpu(), quant)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("run", [_whole, _staged])
def test_graph_replay(random, quant, run, padded):
    inputs = random.qkv(1, 1024, 2, 128)
    options = {"kv_lengths": random.lengths(900), "mask": random.keep(1024)} if padded else {}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(*inputs, quant, **options)
    for replay in range(1, 4):
        for tensor in inputs:
            tensor.copy_(random.normal(*tensor.shape, std=8**replay))
        if padded:
            options["kv_lengths"].fill_(300 * replay)
            options["mask"].copy_(random.keep(1024))
        out.fill_(math.nan)
        graph.replay()
        assert out.isfinite().all()
        assert_same_bits(out, run(*inputs, quant, **options))


def test_fovea_check_does_not_break_capture(random, monkeypatch):
    monkeypatch.setenv("FOVEA_CHECK", "1")
    inputs, lengths = random.qkv(1, 100, 2, 64), random.lengths(70)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fovea.attention(*inputs, kv_lengths=lengths)
    graph.replay()
    assert_same_bits(out, check(*inputs, None, kv_lengths=lengths))


def test_call_does_not_wait_for_the_gpu(random, basic_quant):
    inputs, lengths = random.qkv(1, 100, 2, 64), random.lengths(70)
    for delay in (1, 200_000_000):  # the first round loads the kernels
        torch.cuda._sleep(delay)
        _whole(*inputs, basic_quant, kv_lengths=lengths)
        _staged(*inputs, basic_quant, kv_lengths=lengths)
    assert not torch.cuda.current_stream().query()


def test_device_that_is_not_current(device, quant):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v = Random(torch.device(device.type, 1)).qkv(1, 1024, 2, 128)
    with torch.cuda.device(0):
        assert_matches(_staged(q, k, v, quant), reference.attention(q, k, v)[0], quant)
        assert check(q, k, v, quant).device == q.device
        assert torch.cuda.current_device() == 0
        with pytest.raises(ValueError, match="cuda:0"):
            fovea.attention(q, k.to(0), v, quant=quant)


def test_tensors_on_the_host_and_the_gpu(random):
    q, k, v = random.qkv(1, 100, 2, 64)
    given = {"q": q, "k": k, "v": v, "out": torch.empty_like(q)}
    given |= {"mask": random.keep(100), "kv_lengths": random.lengths(70)}
    for name, tensor in given.items():
        with pytest.raises(ValueError, match=r"(?i)cpu"):
            fovea.attention(**given | {name: tensor.cpu()})
    with pytest.raises(ValueError, match="prepared is on cpu"):
        fovea.attend(q, fovea.prepare(k.cpu(), v.cpu()))
    check(q, k, v, None)
