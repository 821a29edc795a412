"""A Python function as a config's `sparse`."""

import functools
import gc
import time
import weakref
from dataclasses import dataclass

import pytest
import torch

import fovea
from fovea import BlockSparse, Config
from fovea.integrations import TokenLayout
from fovea.integrations.comfyui._override import AttentionOverride

from ..support import models, sparse_reference
from ..support.models import (  # noqa: F401
    FAMILIES,
    band,
    forward,
    inputs,
    kernels_fixture,
    prefer_fixture,
    replace_dispatch,
    saved_fixture,
    slow,
    transformer,
)
from ..support.modes import error

pytestmark = pytest.mark.usefixtures("kernels")


@dataclass
class Recorder:
    """Like any dataclass, it has no hash."""

    seen: list
    sparse_from: int = 0

    def __call__(self, q, k, context):
        self.seen.append(context)
        return band(q, k, context) if context.step >= self.sparse_from else None


def self_rows(handle):
    return [row for row in handle.report() if row.role == "self"]


@pytest.mark.parametrize("variant", FAMILIES)
def test_pattern_is_run_on_the_models_own_q_and_k(variant, monkeypatch):
    model, given, seen, stock = transformer(variant), inputs(variant, batch=1), [], []

    def router(q, k, context):
        seen.append((q, k, context))
        return band(q, k, context)

    def attend(q, k, v):
        stock.append((q, k))
        block = torch.arange(5)
        routes = ((block[:, None] - block).abs() <= 1)[None, None]
        return sparse_reference.pattern_attention(q, k, v, routes)[0].float()

    dense = forward(model, given)
    with fovea.accelerate(model, Config(sparse=router)) as handle:
        out = forward(model, given)
    replace_dispatch(monkeypatch, model, attend)
    assert error(out, forward(model, given)) < 2e-6
    assert error(out, dense) > 1e-3
    layout = TokenLayout(288, (1, 24, 11), (0, 24)) if "flux" in variant else None
    for layer, ((q, k, context), expected) in enumerate(zip(seen, stock, strict=True)):
        assert error(torch.stack((q, k)), torch.stack(expected)) < 2e-6
        assert (context.layer, context.step, context.timestep) == (layer, 0, 0.5)
        assert context.layout == (layout or TokenLayout(264, models.GRID))
    (row,) = self_rows(handle)
    assert (row.kernel, row.density) == ("router + exact on cpu", 13 / 25)


@pytest.mark.parametrize("only", [None, "transformer_2"])
def test_steps_run_across_transformers_and_guidance_and_begin_again(only, saved):
    pipe, router = models.load(saved("wan2.2")), Recorder([])
    fovea.accelerate(pipe, Config(overrides=[{"transformer": only, "layers": 1, "sparse": router}]))
    expected = [("transformer", 0), ("transformer_2", 1), ("transformer_2", 2)][bool(only) :]
    for _ in range(2):
        models.generate(pipe, height=32, width=48, output_type="latent")
        assert [(each.transformer, each.step) for each in router.seen[::2]] == expected
        assert router.seen[::2] == router.seen[1::2]
        router.seen.clear()


def test_rules_decide_where_it_is_asked():
    model, first, second = transformer("wan", num_layers=3), Recorder([]), Recorder([], 2)
    rules = {"dense_layers": [0], "disabled_until_timestep": 0.8, "min_tokens": 100}
    config = Config(sparse=first, overrides=[{"layers": 2, "sparse": second}], **rules)
    handle = fovea.accelerate(model, config)
    for timestep in (0.9, 0.5, 0.25):
        forward(model, inputs("wan", timestep, batch=1))
    forward(model, inputs("wan", 0.1, (1, 8, 9), batch=1))
    assert [(each.layer, each.step) for each in first.seen] == [(1, 1), (1, 2)]
    assert [(each.layer, each.step) for each in second.seen] == [(2, 1), (2, 2)]
    sparse = {row.layers: row.calls for row in self_rows(handle) if "Recorder + " in row.kernel}
    assert sparse == {(1,): 2, (2,): 1}
    assert "dense: Recorder returned None" in str(handle.report())


@pytest.mark.cpu
def test_guard_reports_its_error_and_overrules_only_its_8_bits(device):
    model = models.spoil(models.soften(transformer("wan")), 1)
    config = Config("8bit", sparse=functools.partial(band), max_sparse_error=0.01)
    handle = fovea.accelerate(model, config)
    forward(model, inputs("wan", batch=1))
    first, second = self_rows(handle)
    assert (first.kernel, second.kernel) == ("band + Sage() on cpu", "band + exact on cpu")
    assert "not 8-bit" in second.why
    assert min(first.error, second.error) > 0.1


def test_its_time_is_reported():
    def slowly(q, k, context):
        time.sleep(0.2)
        return band(q, k, context)

    model = transformer("wan", num_layers=1)
    handle = fovea.accelerate(model, Config(sparse=slowly, kernel="fovea"))
    forward(model, inputs("wan", batch=1))
    assert (self_rows(handle)[0].ms >= 200, self_rows(handle)[0].error) == (True, None)


@pytest.mark.filterwarnings("error:fovea changed no attention call")
def test_summary_waits_for_its_sparse_steps(prefer, caplog):
    model = transformer("wan", num_layers=1)
    prefer("sdpa")
    with caplog.at_level("INFO", "fovea"), fovea.accelerate(model, Config(sparse=Recorder([], 1))):
        for timestep in (0.9, 0.5):
            forward(model, inputs("wan", timestep, batch=1))
    assert "3 by sdpa, 1 by Recorder + exact on cpu" in caplog.text


@pytest.mark.parametrize(
    ("router", "kind", "saying"),
    [
        (lambda q, k, context: 1 / 0, ZeroDivisionError, "division"),
        (lambda q, k: None, TypeError, "2 positional arguments"),
        (lambda *_: torch.ones(5, 5), TypeError, r"a Tensor for blocks\.0\.attn1; it must return"),
        (lambda *_: fovea.Sol(), TypeError, "returned a Sol"),
        (lambda *_: BlockSparse(torch.ones(4, 4, dtype=torch.bool)), ValueError, "block_mask"),
    ],
)
def test_its_mistakes_are_raised(router, kind, saying):
    model, given = transformer("wan"), inputs("wan", batch=1)
    stock = forward(model, given)
    with fovea.accelerate(model, Config(sparse=router)), pytest.raises(kind, match=saying):
        forward(model, given)
    assert torch.equal(forward(model, given), stock)


def test_refused_where_the_tokens_are_unknown():
    with pytest.raises(NotImplementedError, match="needs an adapter"):
        fovea.accelerate(models.other("pixart")[0], Config(sparse=band))
    with pytest.raises(NotImplementedError, match="sparse is a function"):
        AttentionOverride(Config(sparse=band))


def test_it_is_freed_with_its_handle():
    model, router = transformer("wan", num_layers=1), Recorder([])
    with fovea.accelerate(model, Config(sparse=router)):
        forward(model, inputs("wan", batch=1))
    router = weakref.ref(router)
    gc.collect()
    assert router() is None


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"backend": "aot_eager"}, marks=pytest.mark.oldest),
        slow({}),
        pytest.param({"mode": "reduce-overhead"}, marks=[pytest.mark.exhaustive, pytest.mark.gpu]),
    ],
)
def test_compiled_model_asks_it_at_every_step(options):
    if (is_gpu := "mode" in options) and not torch.cuda.is_available():
        pytest.skip("no GPU")
    where = {"device": "cuda", "dtype": torch.bfloat16} if is_gpu else {}
    model, router = transformer("wan", num_layers=1).to(**where), Recorder([], 3)
    fovea.accelerate(model, Config(sparse=router, kernel="fovea"))
    steps = [inputs("wan", t, batch=1, **where) for t in (0.9, 0.7, 0.5, 0.3, 0.1)]
    expected = [forward(model, given) for given in steps]
    router.seen.clear()
    model.compile(fullgraph=True, **options)
    outs = [forward(model, steps[0])]
    with torch.compiler.set_stance("fail_on_recompile"):
        outs += [forward(model, given) for given in steps[1:]]
    assert [each.step for each in router.seen] == [0, 1, 2, 3, 4]
    assert max(map(error, outs, expected)) < (0.02 if is_gpu else 1e-5)


@pytest.mark.gpu
def test_captured_graph_routes_its_new_inputs(device):
    def by_sign(q, k, context):
        keep = k[:, ::64, :, 0].transpose(1, 2)[:, :, None] > 0
        return BlockSparse(keep | torch.eye(5, dtype=torch.bool, device=q.device))

    model = transformer("wan").to(device, torch.bfloat16)
    given = inputs("wan", dtype=torch.bfloat16, device=device)
    handle, graph = fovea.accelerate(model, Config(sparse=by_sign)), torch.cuda.CUDAGraph()
    forward(model, given)
    with handle.at_timestep(0.5), torch.cuda.graph(graph):
        out = forward(model, given)
    given["hidden_states"].neg_()
    graph.replay()
    assert error(out, forward(model, given)) < 1e-3
