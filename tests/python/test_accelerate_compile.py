"""`fovea.accelerate` under torch.compile and in CUDA graphs."""

import pytest
import torch

import fovea
import models
from fovea import Config, Sol
from models import FAMILIES, forward, inputs, kernels_fixture, kinds, transformer  # noqa: F401
from support import error

PHASED = Config("8bit", sparse=Sol(), disabled_until_timestep=0.6, kernel="fovea")

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Graphs(list):
    """A backend that keeps the graphs, and runs them as they are."""

    def __call__(self, graph, _):
        self.append(graph)
        return graph.forward


def test_blocks_compile_once_for_each_setting(kernels):
    model, graphs = transformer("wan", num_layers=10), Graphs()
    config = Config(
        "8bit", sparse=Sol(), dense_layers="0,2-4", disabled_until_timestep=0.6, kernel="fovea"
    )
    handle = fovea.accelerate(model, config)
    given = [inputs("wan", t, (1, 8, 25), batch=1) for t in (0.9, 0.5, 0.8, 0.1)]
    expected = [forward(model, each) for each in given[:2]]
    kernels.clear()
    model.compile_repeated_blocks(fullgraph=True, backend=graphs)
    for step, each in enumerate(given):
        out = forward(model, each)
        assert step > 1 or torch.equal(out, expected[step])
        late = {"int8": 4, "sol+int8": 6, "exact": 10}
        assert kinds(kernels) == (late if step % 2 else {"int8": 10, "exact": 10})
    assert len(graphs) == 2
    (row,) = (row for row in handle.report() if row.kernel.startswith("Sol"))
    assert (row.phase, row.layers, row.calls) == ("late", (1, 5, 6, 7, 8, 9), 18)


@pytest.mark.parametrize(
    ("variant", "how", "timesteps"),
    [
        ("wan", "wrapped later", (0.9, 0.5, 0.8, 0.1)),
        ("flux", "in place", (0.5, 0.1)),
        ("flux2", "wrapped", (0.5, 0.1)),
        ("ltx2", "in place", (0.5, 0.1)),
    ],
)
def test_whole_model_compiles_once_for_each_phase(variant, how, timesteps, kernels):
    model, graphs = transformer(variant, num_layers=1), Graphs()
    given = [inputs(variant, timestep, batch=1) for timestep in timesteps]
    with fovea.accelerate(model, PHASED):
        expected = [(forward(model, each), kinds(kernels)) for each in given]
    if how == "wrapped":
        model = torch.compile(model, fullgraph=True, backend=graphs)
    fovea.accelerate(model, PHASED)
    if how == "in place":
        model.compile(fullgraph=True, backend=graphs)
    elif how == "wrapped later":
        model = torch.compile(model, fullgraph=True, backend=graphs)
    for each, (out, ran) in zip(given, expected, strict=True):
        assert torch.equal(forward(model, each), out)
        assert kinds(kernels) == ran
    assert len(graphs) == len(timesteps) // 2


@pytest.mark.parametrize("name", models.OTHERS)
def test_other_models_tune_inside_the_graph(name):
    (model, given), graphs = models.other(name), Graphs()
    stock = forward(model, given)
    handle = fovea.accelerate(model, "exact")
    for block in model.transformer_blocks:
        block.attn1.compile(fullgraph=True, backend=graphs)
    assert error(forward(model, given), stock) < 2e-6
    assert len(graphs) == 1
    assert [(row.calls, row.why) for row in handle.report()] == [(2, "fastest, timed here")] * 2


def test_operator_describes_its_result():
    model = transformer("wan")
    fovea.accelerate(model, Config(kernel="sdpa"))
    (site,) = model.blocks[0].attn1.processor.sites
    q, k, v = torch.randn(3, 1, 2, 70, 64).transpose(2, 3)
    arguments = (q, k, v, None, None, None, site.key, None, None, None, False)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.fovea.model_attention, arguments, test_utils=checks)


def on_gpu(variant, device):
    """The model, an input in each phase, and their eager outputs."""
    model = transformer(variant).to(device, torch.bfloat16)
    # Long enough for SOL to move the output by more than rounding does.
    given = [
        inputs(variant, t, (4, 16, 17), dtype=torch.bfloat16, device=device) for t in (0.9, 0.5)
    ]
    handle = fovea.accelerate(model, PHASED)
    return model, handle, given, [forward(model, each) for each in given]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_inductor(variant, mode, device, kernels):
    model, _, given, expected = on_gpu(variant, device)
    model.compile(fullgraph=True, mode=mode)
    kernels.clear()
    for turn in range(4):
        for is_late, (each, out) in enumerate(zip(given, expected, strict=True)):
            torch.compiler.cudagraph_mark_step_begin()
            assert error(forward(model, each), out) < 0.02
            ran = kinds(kernels)
            if turn == 0 or mode == "default":
                assert ("sol+int8" in ran, "int8" in ran) == (is_late, not is_late)
    # A replay does not pass through the extension.
    assert bool(ran) == (mode == "default")


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wan", "flux", "flux2", "ltx2"])
def test_one_captured_graph_for_each_phase(variant, device):
    model, handle, given, expected = on_gpu(variant, device)
    if variant == "ltx2":  # Making them copies from the host, which a capture forbids.
        coords = model.rope.prepare_video_coords(2, 4, 16, 17, device)
        given = [each | {"video_coords": coords} for each in given]
    static, graphs = {**given[0], "timestep": given[0]["timestep"].clone()}, {}
    for timestep in (0.9, 0.5):
        graph = torch.cuda.CUDAGraph()
        with handle.at_timestep(timestep), torch.cuda.graph(graph):
            graphs[handle.phase(timestep)] = graph, forward(model, static)
    for timestep, each, out in zip((0.9, 0.5), given, expected, strict=True):
        static["timestep"].copy_(each["timestep"])
        graph, result = graphs[handle.phase(timestep)]
        graph.replay()
        assert error(result, out) < 1e-3
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="at_timestep"):
        forward(model, {**static, "timestep": static["timestep"].clone()})
