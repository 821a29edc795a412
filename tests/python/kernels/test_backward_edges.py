"""The backward pass where its tiles, its workspace or its launches take an unusual shape."""

import math

import pytest
import torch

import fovea

from ..support import gradients
from ..support.gradients import EXACT, assert_gradient, check_dense, leaves
from ..support.packed import offsets_of
from ..support.sparse_reference import tiles


@pytest.fixture(autouse=True)
def _trains(device):
    gradients.skip_without_backward(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_whole_tiles_lie_outside_the_requests(random, dtype):
    """Before the first request and after the last, which are both empty."""
    rows, columns = (
        [start + at for at in offsets_of(sizes)]
        for start, sizes in ((300, [0, 128, 0, 0, 5, 0]), (129, [0, 70, 9, 0, 256, 0]))
    )
    q, k, v = (x[0] for x in random.qkv(1, 700, 2, 24, keys=720, kv_heads=1, dtype=dtype))
    for x, offsets in ((q, rows), (k, columns), (v, columns)):
        x[: offsets[0]] = x[offsets[-1] :] = math.nan
    offsets = random.lengths(*rows), random.lengths(*columns)
    gradients.check(
        lambda q, k, v: fovea.varlen_attention(q, k, v, *offsets, max_q_len=128, max_kv_len=256),
        lambda **x: gradients.packed(**x, rows=rows, columns=columns),
        {"q": q, "k": k, "v": v},
        (random.normal(*q.shape, dtype=dtype),),
    )


def test_many_short_entries(random):
    """As in attention over the frames at each pixel."""
    check_dense(random, *random.qkv(140, 3, 1, 16))


def test_a_window_that_leaves_whole_tiles_of_keys_unseen(random):
    found = check_dense(random, *random.qkv(1, 20, 2, 64, keys=600), window=(30, 0))
    assert not found["k"][:, :550].any()
    assert not found["v"][:, :550].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gates_at_an_odd_head_size(random, dtype):
    sparse, grid = fovea.Vsa(0.5), (5, 6, 7)
    blocks = tiles(grid, random.device)
    names = ("q", "k", "v", "gate", "fine_gate")
    inputs = {name: random.normal(1, len(blocks), 2, 33, dtype=dtype) for name in names}
    routes = fovea.route(inputs["q"], inputs["k"], sparse, grid=grid), blocks, blocks
    gradients.check(
        lambda **x: fovea.attention(**x, sparse=sparse, grid=grid),
        lambda **x: gradients.gated(**x, routes=routes),
        inputs,
        (random.normal(*inputs["q"].shape, dtype=dtype),),
        gradients.GATED,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "biased", "gated"])
def test_both_passes_replay_in_a_cuda_graph(random, kind):
    """In fp16, whose scales a replay must find anew."""

    def step():
        q, k, v = inputs = leaves(*tensors)
        options = {
            "dense": {},
            "biased": {"mask": bias, "causal": True},
            "gated": {"sparse": fovea.Vsa(0.5), "grid": (5, 6, 7), "gate": v},
        }[kind]
        return torch.autograd.grad(fovea.attention(q, k, v, **options), inputs, d_out)

    *tensors, d_out = (random.normal(2, 210, 2, 64, dtype=torch.float16) for _ in range(4))
    bias, graph = random.normal(210), torch.cuda.CUDAGraph()
    d_out *= 2.0**11
    step()
    with torch.cuda.graph(graph):
        replayed = step()
    graph.replay()
    for x in (*tensors, d_out):
        x.copy_(random.normal(*x.shape) * (2.0**-9 if x is d_out else 1))
    graph.replay()
    for found, expected in zip(replayed, step(), strict=True):
        assert_gradient(found, expected.double(), EXACT)
