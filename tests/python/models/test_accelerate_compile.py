"""`fovea.accelerate` under torch.compile and in CUDA graphs."""

import pytest
import torch

import fovea
from fovea import Config, Sol
from fovea.integrations._runtime.swap import TRACES_EACH_BLOCK

from ..support import models
from ..support.models import (  # noqa: F401
    FAMILIES,
    forward,
    inputs,
    kernels_fixture,
    kinds,
    saved_fixture,
    slow,
    transformer,
)
from ..support.modes import error

PHASED = Config("8bit", sparse=Sol(), disabled_until_timestep=0.6, kernel="fovea")

pytestmark = [pytest.mark.usefixtures("kernels", "fresh_compiler"), models.UNCHANGED_IS_FINE]


class Graphs(list):
    """A backend that keeps the graphs, and runs them as they are."""

    def __call__(self, graph, _):
        self.append(graph)
        return graph.forward


@pytest.mark.oldest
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
    assert len(graphs) == (16 if TRACES_EACH_BLOCK else 2)
    (row,) = (row for row in handle.report() if row.kernel.startswith("Sol"))
    assert (row.phase, row.layers, row.calls) == ("late", (1, 5, 6, 7, 8, 9), 18)


@pytest.mark.oldest
@pytest.mark.parametrize("variant", ["flux", slow("flux2"), slow("ltx2"), slow("wan-i2v")])
def test_blocks_of_each_family_compile(variant):
    model, given = transformer(variant), inputs(variant, batch=1)
    stock = forward(model, given)
    fovea.accelerate(model, Config(kernel="fovea"))
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert error(forward(model, given), stock) < 2e-6


@pytest.mark.oldest
def test_norm_that_is_offloaded_runs_in_compiled_blocks():
    model, given = transformer("wan", num_layers=1), inputs("wan", batch=1)
    norm = model.blocks[0].attn1.norm_q
    norm.forward = lambda x: -torch.nn.RMSNorm.forward(norm, x)
    stock = forward(model, given)
    fovea.accelerate(model, Config(kernel="fovea"))
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert error(forward(model, given), stock) < 2e-6


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["wan", "pixart"])
def test_compiled_model_trains_with_checkpoints(name):
    model, given = models.other(name) if name == "pixart" else (transformer(name), inputs(name))
    model.requires_grad_().enable_gradient_checkpointing()
    weight = next(model.parameters())
    (expected,) = torch.autograd.grad(model(**given)[0].sum(), weight)
    fovea.accelerate(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert error(torch.autograd.grad(model(**given)[0].sum(), weight)[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("variant", "how", "timesteps"),
    [
        ("wan", "wrapped later", (0.9, 0.5, 0.8, 0.1)),
        slow("flux", "in place", (0.5, 0.1)),
        slow("flux2", "wrapped", (0.5, 0.1)),
        slow("ltx2", "in place", (0.5, 0.1)),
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


@pytest.mark.oldest
@pytest.mark.parametrize("name", models.OTHERS)
def test_other_models_tune_inside_the_graph(name):
    (model, given), graphs = models.other(name), Graphs()
    stock = forward(model, given)
    handle = fovea.accelerate(model, "exact")
    for block in model.transformer_blocks:
        block.attn1.compile(fullgraph=True, backend=graphs)
    assert error(forward(model, given), stock) < 2e-6
    assert len(graphs) == 1 + TRACES_EACH_BLOCK
    assert [(row.calls, row.why) for row in handle.report()] == [(2, "fastest, timed here")] * 2


def test_operator_describes_its_result():
    model = transformer("wan")
    fovea.accelerate(model, Config(kernel="sdpa"))
    (site,) = model.blocks[0].attn1.processor.sites
    q, k, v = torch.randn(3, 1, 2, 70, 64).transpose(2, 3)
    arguments = (site.tag, q, k, v, None, None, None, site.key, [], None, False, "sdpa")
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.fovea.model_attention, arguments, test_utils=checks)


def steps_of(pipe, kernels):
    """The pixels, and for each step whether it was late and which 8-bit kernels ran."""
    steps = []

    def note(_, index, timestep, tensors):
        steps.append((timestep.item() < 600, set(kinds(kernels)) - {"exact"}))
        return tensors

    kernels.clear()
    return models.generate(pipe, steps=4, all_passes=False, callback_on_step_end=note), steps


def eagerly(name, device, saved, kernels):
    """An accelerated pipeline, its handle, its pixels and its steps."""
    pipe = models.on(device, saved(name))
    handle = fovea.accelerate(pipe, PHASED)
    pixels, steps = steps_of(pipe, kernels)
    assert {late for late, _ in steps} == {False, True}
    assert all(ran == {"sol+int8" if late else "int8"} for late, ran in steps)
    return pipe, handle, pixels, steps


def check_compiled_pipeline(name, device, saved, kernels):
    (pipe, _, expected, eager_steps), graphs = eagerly(name, device, saved, kernels), Graphs()
    pipe.transformer.compile(fullgraph=True, backend=graphs)
    pixels, steps = steps_of(pipe, kernels)
    assert (steps, len(graphs)) == (eager_steps, 2)
    assert error(pixels, expected) < 1e-3


@pytest.mark.cpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_compiled_pipeline(name, device, saved, kernels):
    check_compiled_pipeline(name, device, saved, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan", "flux", slow("flux2"), slow("ltx2")])
def test_compiled_pipeline_on_a_gpu(name, device, saved, kernels):
    check_compiled_pipeline(name, device, saved, kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_inductor(name, device, saved, kernels):
    """On a GPU, with its own CUDA graphs."""
    pipe, _, expected, eager_steps = eagerly(name, device, saved, kernels)
    pipe.transformer.compile(fullgraph=True, mode="reduce-overhead")
    # A replay overwrites the last output, which guidance still needs.
    keep = torch.compiler.disable(lambda _, __, out: tuple(x.clone() for x in out))
    pipe.transformer.register_forward_hook(keep)
    runs = [steps_of(pipe, kernels) for _ in range(3 if device.type == "cuda" else 1)]
    for pixels, steps in runs:
        assert (pixels - expected).abs().mean() < 0.02
        assert all(ran <= wanted for (_, ran), (_, wanted) in zip(steps, eager_steps, strict=True))
    assert set().union(*(ran for _, ran in runs[0][1])) == {"int8", "sol+int8"}
    # A replay does not pass through the extension.
    assert any(ran for _, ran in runs[-1][1]) == (device.type == "cpu")


class Replayer:
    """Stands in for a model's call, with one CUDA graph for each phase."""

    def __init__(self, model, handle, noisiest):
        self.model, self.handle, self.noisiest, self.graphs = model, handle, noisiest, {}

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, **given):
        timestep = given["timestep"].max().item() / self.noisiest
        if (phase := self.handle.phase(timestep)) not in self.graphs:
            static = {name: x.clone() if torch.is_tensor(x) else x for name, x in given.items()}
            graph = torch.cuda.CUDAGraph()
            with self.handle.at_timestep(timestep), torch.cuda.graph(graph):
                self.graphs[phase] = graph, static, self.model(**static)
        graph, static, outs = self.graphs[phase]
        for name, x in given.items():
            if torch.is_tensor(x):
                static[name].copy_(x)
        graph.replay()
        return tuple(out.clone() for out in outs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_pipeline_with_one_captured_graph_for_each_phase(name, device, saved, kernels):
    pipe, handle, expected, _ = eagerly(name, device, saved, kernels)
    pipe.transformer = Replayer(pipe.transformer, handle, 1 if "flux" in name else 1000)
    pixels, steps = steps_of(pipe, kernels)
    assert error(pixels, expected) < 1e-3
    # Only a capture passes through the extension.
    assert [step for step in steps if step[1]] == [(False, {"int8"}), (True, {"sol+int8"})]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_needs_to_be_told_the_timestep(device):
    model = transformer("wan").to(device, torch.bfloat16)
    given = inputs("wan", dtype=torch.bfloat16, device=device)
    fovea.accelerate(model, PHASED)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="at_timestep"):
        forward(model, given)


def test_capture_reads_a_timestep_that_is_on_the_host(monkeypatch):
    model, given = transformer("wan"), inputs("wan", 0.1, batch=1)
    config = Config(kernel="sdpa", disabled_until_timestep=0.5, overrides=[{"phase": "late"}])
    handle = fovea.accelerate(model, config)
    monkeypatch.setattr(fovea._torch, "can_wait", lambda: False)
    forward(model, given)
    assert {row.phase for row in handle.report()} == {"late"}
