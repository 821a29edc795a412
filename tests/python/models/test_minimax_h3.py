"""MiniMax H3 under `fovea.accelerate`."""

import itertools

import pytest
import torch

import fovea
from fovea import Clustered, Config, Sol, _torch
from fovea.integrations import _processor, _registry

from ..support import minimax_h3 as h3
from ..support import models
from ..support.minimax_h3 import AUDIO, GRID, TEXT
from ..support.models import forward, kernels_fixture, kinds, replace_dispatch, slow  # noqa: F401
from ..support.modes import error
from ..support.sparsity import EAGERLY, sparse_calls

pytestmark = [pytest.mark.usefixtures("kernels"), models.UNCHANGED_IS_FINE]

EXACT = Config(kernel="fovea")
CLUSTERED = Config(sparse=Clustered(0.3), kernel="fovea")
PICTURE, CLIP = (1, 4, 5), (7, 4, 5)
#: Each task's options, and the rows of each segment between the text and the generated audio.
TASKS = {
    "text": ({}, []),
    "keyframes": ({"keyframes": ("first", "last")}, [2 * 77]),
    "last frame": ({"keyframes": ("last",)}, [77]),
    "pictures": ({"references": [(PICTURE, 0), (PICTURE, 0), ((1, 2, 3), 0)]}, [20, 20, 6]),
    "silent clips": ({"references": [(CLIP, 0), (CLIP, 0), (PICTURE, 0)]}, [140, 140, 20]),
    "sounds": ({"references": [(PICTURE, 0), (CLIP, 6), (None, 8)]}, [20, 6, 140, 8]),
}


def layout_of(given):
    return _registry.adapter_for(h3.transformer(), "transformer").layout(given)


@pytest.mark.parametrize("fused", [False, True])
def test_exact_matches_stock_with_fused_norms(fused, device, kernels, monkeypatch):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    given = h3.inputs(keyframes=("first",), device=device)
    expected = forward(h3.transformer().double(), h3.inputs(keyframes=("first",)))
    model, widths, norm_rope = h3.transformer().to(device, dtype), [], _processor.norm_rope
    if fused:
        model.fuse_qkv_projections()
    stock = error(forward(model, given).cpu(), expected)
    with fovea.accelerate(model, EXACT) as handle:
        forward(model, given)
        kernels.clear()
        monkeypatch.setattr(
            _processor,
            "norm_rope",
            lambda x, **o: (
                widths.append(o["cos"].shape[-1] if "cos" in o else 0) or norm_rope(x, **o)
            ),
        )
        assert error(forward(model, given).cpu(), expected) < 2 * stock
    assert (kinds(kernels), widths) == ({"exact": 3}, [0, 0, 48, 48, 48, 48])
    assert {row.role: row.layers for row in handle.report()} == {"refiner": (), "self": (0, 1)}


@pytest.mark.parametrize("task", TASKS)
def test_layout_has_each_segment(task):
    options, conditions = TASKS[task]
    layout = layout_of(h3.inputs(**options))
    edges = list(itertools.accumulate([TEXT, *conditions, AUDIO], initial=0))
    assert (layout.sink, layout.grid) == (tuple(itertools.pairwise(edges)), GRID)
    clips = [start for start, stop in layout.sink if stop - start == 140]
    assert layout.videos == tuple((start, CLIP) for start in clips)


def test_layout_of_another_packing():
    """The video comes first, and its rows are in no raster order."""
    given = h3.inputs()
    tokens = len(given["position_ids"])
    for name in ("position_ids", "token_tags", "timestep_indices"):
        given[name] = given[name].roll(231, 0)
    for name in ("video_indices", "audio_indices", "text_indices"):
        given[name] = (given[name] + 231) % tokens
    sink = ((231, 231 + TEXT), (231 + TEXT, tokens))
    assert (layout_of(given).sink, layout_of(given).grid) == (sink, GRID)
    given["position_ids"][[100, 101]] = given["position_ids"][[101, 100]]
    assert (layout_of(given).sink, layout_of(given).grid) == (sink, None)


@pytest.mark.parametrize("task", ["keyframes", "sounds"])
@pytest.mark.parametrize("method", [Clustered(0.3), Sol()])
def test_only_the_generated_video_is_sparse(task, method, monkeypatch):
    options, conditions = TASKS[task]
    model, given = h3.transformer(), h3.inputs(**options)
    dense = forward(model, given)
    with fovea.accelerate(model, Config(sparse=method, kernel="fovea")):
        out = forward(model, given)
    sparse = type(method)(**vars(method) | {"sink": (0, TEXT + sum(conditions) + AUDIO)})
    replace_dispatch(monkeypatch, model, lambda *x: fovea.attention(*x, sparse=sparse))
    assert error(out, forward(model, given)) < 2e-6 < 1e-4 < error(out, dense)


def test_a_capture_keeps_the_layout_of_its_warm_up(monkeypatch):
    adapter = _registry.adapter_for(h3.transformer(), "transformer")
    warm = adapter.layout(h3.inputs())
    monkeypatch.setattr(_torch, "can_wait", lambda: False)
    assert adapter.layout(h3.inputs(device="meta")) == warm
    assert adapter.layout(h3.inputs(text=TEXT + 1, device="meta")) is None


@pytest.mark.gpu
def test_sparse_forward_in_a_cuda_graph(device):
    model, given = h3.transformer().to(device, torch.bfloat16), h3.inputs(device=device)
    fovea.accelerate(model, CLUSTERED)
    expected, graph = forward(model, given), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(model, given)
    graph.replay()
    assert error(out, expected) < 1e-3


def test_timestep_is_the_videos_noise_level():
    adapter = _registry.adapter_for(h3.transformer(), "transformer")
    assert adapter.timestep(h3.inputs(0.75, keyframes=("first",))) == 0.75


@pytest.mark.parametrize("how", [None, "compile_repeated_blocks", slow("compile")])
def test_fast_counts_the_steps_of_the_modular_pipeline(how, device, fresh_compiler):
    model = h3.transformer().to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    pipe = h3.pipeline(model)
    stock = h3.generate(pipe, 4)
    fovea.accelerate(pipe, EAGERLY)
    if how:
        getattr(model, how)(fullgraph=True, backend="eager")
    with sparse_calls() as calls:
        assert 0 < error(h3.generate(pipe, 4), stock) < 0.05
        assert calls.layers() == [[], [1], [1], [1]]
        h3.generate(pipe, 8)
        assert calls.layers() == 2 * [[]] + 6 * [[1]]


def test_without_a_pipeline_fast_goes_by_the_noise():
    model = h3.transformer()
    fovea.accelerate(model, EAGERLY)
    with sparse_calls() as calls:
        for sigma in (1, 0.9, 0.5):
            forward(model, h3.inputs(sigma, keyframes=("first",)))
    assert calls.layers() == [[], [], [1]]
