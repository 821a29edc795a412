"""`fast` is sparse in the right steps and layers of real pipelines."""

import copy
import gc
import json
import weakref
from dataclasses import replace

import pytest
import torch

import fovea
from fovea import Clustered, Config, SkipSoftmax, Sol
from fovea.config import Auto
from fovea.integrations._runtime import choice
from fovea.integrations._runtime.swap import TRACES_EACH_BLOCK

from ..support import models
from ..support.models import (  # noqa: F401
    diffusers,
    forward,
    inputs,
    kernels_fixture,
    prefer_fixture,
    saved_fixture,
    slow,
    transformer,
)
from ..support.modes import assert_same_bits, error
from ..support.sparsity import EAGERLY, sparse_calls

pytestmark = [pytest.mark.usefixtures("kernels"), models.UNCHANGED_IS_FINE]

SMALL = {"height": 64, "width": 144, "output_type": "latent"}


def unipc(shift=8.0):
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    return diffusers.UniPCMultistepScheduler(**flow, flow_shift=shift)


def wan(name="wan", scheduler=None):
    pipe = models.pipeline(name)
    pipe.scheduler = scheduler or unipc()
    pipe.text_encoder.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def spell(forwards):
    """A letter for each forward of a model with two layers: dense, or sparse in the second."""
    return "".join({(): "d", (1,): "S"}[tuple(layers)] for layers in forwards)


def generate(pipe, steps, **options):
    with sparse_calls() as calls:
        models.generate(pipe, steps, **{**SMALL, "guidance_scale": 1, **options})
    return spell(calls.layers())


def call(model, *timesteps):
    with sparse_calls() as calls:
        for timestep in timesteps:
            forward(model, inputs("wan", timestep, (1, 8, 9), batch=1))
    return spell(calls.layers())


def test_wan_at_shift_8(device, saved):
    pipe = models.on(device, saved("wan"))
    pipe.scheduler = unipc()
    handle = fovea.accelerate(pipe, EAGERLY)
    assert generate(pipe, 4, guidance_scale=5) == "dd" + "SS" * 3
    whys = {(row.phase, row.layers): row.why for row in handle.report() if row.role == "self"}
    assert whys["early", (0, 1)].startswith("dense: the first 20% of the steps")
    assert whys["late", (0,)].startswith("dense: dense_layers")
    assert whys["late", (1,)] == "density 0.15"
    assert generate(pipe, 50) == "d" * 10 + "S" * 40


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dense_steps": 3}, "dddSS"),
        ({"dense_steps": 0.4}, "ddSSS"),
        ({"dense_steps": 0}, "SSSSS"),
        ({"disabled_until_timestep": 0.9}, "dddSS"),
        ({"disabled_until_timestep": 0.9, "dense_steps": 1}, "dddSS"),
        ({"disabled_until_timestep": 0.9, "dense_steps": 4}, "ddddS"),
        ({"overrides": [{"phase": "early", "sparse": Clustered(0.5)}]}, "SSSSS"),
    ],
)
def test_settings(settings, expected):
    fovea.accelerate(pipe := wan(), replace(EAGERLY, **settings))
    assert generate(pipe, 5) == expected


def test_two_transformers_share_the_count():
    fovea.accelerate(pipe := wan("wan2.2"), EAGERLY)
    assert generate(pipe, 10) == generate(pipe, 10) == "ddSSSSSSSS"
    overrides = [{"transformer": "transformer_2", "layers": 1, "sparse": Clustered()}]
    handle = fovea.accelerate(pipe, Config(dense_steps=7, overrides=overrides, kernel="fovea"))
    assert generate(pipe, 10) == "dddddddSSS"
    assert {row.phase for row in handle.report() if row.transformer == "transformer_2"} == {
        "early",
        "late",
    }


def test_generation_after_an_interrupted_one():
    def stop(pipe, index, timestep, tensors):
        if index == stop.after:
            raise KeyboardInterrupt
        return tensors

    fovea.accelerate(pipe := wan(), replace(EAGERLY, dense_steps=2))
    for stop.after in (0, 2):
        with pytest.raises(KeyboardInterrupt):
            generate(pipe, 4, callback_on_step_end=stop)
        assert call(pipe.transformer, 1.0) == "d"
        assert generate(pipe, 4) == "ddSS"


def video_to_video(scheduler):
    parts = wan(scheduler=scheduler).components
    del parts["transformer_2"]
    pipe = diffusers.WanVideoToVideoPipeline(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def refine(pipe, steps, strength):
    options = {"video": torch.zeros(1, 5, 3, 64, 144), "guidance_scale": 1, **SMALL}
    with sparse_calls() as calls:
        pipe(prompt="a fox", num_inference_steps=steps, strength=strength, **options)
    return spell(calls.layers())


def test_partial_schedule_counts_the_steps_that_run():
    """This pipeline does not tell its scheduler where it begins."""
    fovea.accelerate(pipe := video_to_video(unipc()), EAGERLY)
    assert refine(pipe, 20, 0.5) == "ddSSSSSSSS"
    assert refine(pipe, 20, 0.05) == "d"


def test_pipelines_that_share_a_transformer_each_count_their_steps():
    first = video_to_video(unipc())
    (second := diffusers.WanPipeline(**first.components)).set_progress_bar_config(disable=True)
    fovea.accelerate(first, EAGERLY)
    with fovea.accelerate(second, EAGERLY):
        assert refine(first, 10, 0.3) == "dSS"
        assert generate(second, 4) == "dSSS"
    assert type(first) is diffusers.WanVideoToVideoPipeline
    assert type(second) is diffusers.WanPipeline


def test_one_transformer_still_counts_when_the_other_is_given_another_config():
    fovea.accelerate(pipe := wan("wan2.2"), EAGERLY)
    fovea.accelerate(pipe.transformer, Config(kernel="fovea"))
    assert generate(pipe, 10) == "ddddddSSSS"


def test_model_does_not_keep_its_pipelines_other_parts():
    handle = fovea.accelerate(pipe := wan(), EAGERLY)
    generate(pipe, 2)
    model, encoder = pipe.transformer, weakref.ref(pipe.text_encoder)
    del pipe
    gc.collect()
    assert encoder() is None
    assert call(model, 0.9, 0.1) == "dS"
    handle.remove()


@pytest.mark.filterwarnings("error:fovea")
def test_followed_pipeline_passes_for_its_own_class(tmp_path):
    fovea.accelerate(pipe := wan(), EAGERLY)
    pipe.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["_class_name"] == "WanPipeline"
    (other := type(pipe)(**wan().components)).set_progress_bar_config(disable=True)
    models.generate(other, 1, **SMALL)
    assert type(other) is diffusers.WanPipeline
    assert generate(pipe, 4) == "dSSS"


def test_router_counts_each_generation_from_0():
    seen = []
    pipe = video_to_video(unipc())
    config = Config(sparse=lambda q, k, at: seen.append(at.step), dense_layers=0, kernel="fovea")
    fovea.accelerate(pipe, config)
    refine(pipe, 3, 1.0)
    refine(pipe, 40, 0.05)  # It begins below the last timestep of the first.
    assert seen == [0, 1, 2, 0, 1]


def test_second_stage_of_ltx2():
    pipe = models.pipeline("ltx2")
    pipe.transformer = transformer("ltx2", num_layers=2)
    fovea.accelerate(pipe, EAGERLY)
    options = {"all_passes": False, "audio_guidance_scale": 1, "height": 32, "width": 32}
    assert generate(pipe, 3, sigmas=[1.0, 0.97, 0.9], **options) == "dSS"
    assert generate(pipe, 3, sigmas=[0.7, 0.5, 0.3], **options) == "dSS"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=8), "ddSSSSSSSS"),
        (lambda: diffusers.FlowMatchHeunDiscreteScheduler(shift=8), "d" * 4 + "S" * 15),
    ],
)
def test_scheduler_that_is_swapped_in(make, expected):
    fovea.accelerate(pipe := wan(), EAGERLY)
    assert generate(pipe, 2) == "dS"
    pipe.scheduler = make()
    assert generate(pipe, 10) == expected


def test_modular_pipeline():
    if not hasattr(diffusers, "Wan22Blocks"):
        pytest.skip("this diffusers has no modular Wan 2.2")
    fovea.accelerate(pipe := models.modular(wan("wan2.2")), EAGERLY)
    for _ in range(2):
        with sparse_calls() as calls:
            models.generate(pipe, 4, height=64, output="videos")
        assert spell(calls.layers()) == "dd" + "SS" * 3


class Chunks:
    """A pipeline that runs its schedule, or the end of it, once for each chunk of a video."""

    def __init__(self, scheduler, how):
        self.transformer, self.scheduler, self.how = transformer("wan"), scheduler, how
        self.components = {"transformer": self.transformer}

    def __call__(self, steps, *begins):
        self.scheduler.set_timesteps(steps)
        for begin in begins:
            scheduler, x = self.scheduler, torch.zeros(1, 1, 2, 2)
            if self.how == "copy":  # As in SkyReels' diffusion forcing.
                scheduler = copy.deepcopy(scheduler)
            if self.how in ("anew", "told"):
                scheduler.set_timesteps(steps)
            if self.how == "told":
                scheduler.set_begin_index(begin)
            for timestep in scheduler.timesteps[begin:]:
                forward(self.transformer, inputs("wan", timestep.item() / 1000, (1, 8, 9), batch=1))
                scheduler.step(x, timestep, x)


@pytest.mark.parametrize(
    ("make", "how", "begin"),
    [
        (unipc, "anew", 10),
        (unipc, "told", 10),
        (unipc, "copy", 0),
        (diffusers.DDIMScheduler, "anew", 10),
        (diffusers.DDIMScheduler, "same", 0),
    ],
)
def test_chunks_restart_the_count(make, how, begin):
    fovea.accelerate(pipe := Chunks(make(), how), EAGERLY)
    with sparse_calls() as calls:
        pipe(10 + begin, begin, begin)
    assert spell(calls.layers()) == "ddSSSSSSSS" * 2


def test_transformer_without_a_pipeline():
    handle = fovea.accelerate(model := transformer("wan"), EAGERLY)
    assert call(model, 1.0, 0.81, 0.79, 0.1, 0.9) == "ddSSd"
    why = "dense: no pipeline counts the steps, and the timestep is not below 0.8"
    assert handle.report().rows[0].why.startswith(why)
    assert [handle.phase(t) for t in (0.8, 0.79)] == ["early", "late"]
    for step, letter, phase in ((9, "d", "early"), (10, "S", "late")):
        with handle.at_step(step, 50):
            assert (call(model, 1.0, 0.1), handle.phase(0.5)) == (2 * letter, phase)
    with pytest.raises(ValueError, match="step is 4, but steps is 4"):
        handle.at_step(4, 4)
    fovea.accelerate(model, replace(EAGERLY, dense_steps=0.5, disabled_until_timestep=0.95))
    assert call(model, 0.96, 0.94) == "dS"
    handle = fovea.accelerate(model, replace(EAGERLY, dense_steps=2))
    assert call(model, 0.5, 0.5, 0.4) == "ddd"
    assert [handle.phase(t) for t in (0.1, 0.4, 0.3)] == ["late", "early", "late"]
    assert call(model, 0.3, 0.9) == "Sd"


def test_helpers_for_graphs_follow_the_pipeline():
    """A forward that is replayed runs no hook, so the handle must know the step by itself."""
    handle, phases = fovea.accelerate(pipe := video_to_video(unipc()), EAGERLY), []
    model = pipe.transformer

    class Replayed(torch.nn.Module):
        config, dtype, device = model.config, model.dtype, model.device
        cache_context = model.cache_context

        def forward(self, **given):
            timestep = given["timestep"].item() / 1000
            if (phase := handle.phase(timestep)) not in phases:
                with handle.at_timestep(timestep):
                    self.out = model(**given)
            phases.append(phase)
            return self.out

    pipe.transformer = Replayed()
    assert refine(pipe, 30, 0.5) == "dS"
    assert phases == ["early"] * 3 + ["late"] * 12


@pytest.mark.oldest
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("how", ["blocks", slow("whole")])
def test_compiled_pipeline_needs_a_graph_for_each_phase(how):
    pipe, graphs = wan(), []
    pipe.transformer = model = transformer("wan", num_layers=3)
    fovea.accelerate(pipe, EAGERLY)
    options = {**SMALL, "guidance_scale": 1}
    expected = models.generate(pipe, 4, **options)
    (model.compile_repeated_blocks if how == "blocks" else model.compile)(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    with sparse_calls() as calls:
        assert_same_bits(models.generate(pipe, 4, **options), expected)
        models.generate(pipe, 8, **options)
    assert calls.layers() == [[], *[[1, 2]] * 3, [], [], *[[1, 2]] * 6]
    assert len(graphs) == (5 if TRACES_EACH_BLOCK and how == "blocks" else 2)


def test_trained_checkpoint_is_sparse_throughout(saved):
    fovea.accelerate(pipe := models.load(saved("wan-vsa")), Config("fast", kernel="fovea"))
    with sparse_calls() as calls:
        models.generate(pipe, 2, guidance_scale=1, **SMALL)
    assert calls.layers() == [[0, 1]] * 2


@pytest.mark.usefixtures("prefer")
def test_without_the_guard_sparse_must_still_beat_dense(monkeypatch):
    model, given = transformer("wan"), inputs("wan", 0.1, (4, 12, 13), batch=1)

    def late(**settings):
        with fovea.accelerate(model, Config("fast", min_tokens=0, **settings)) as handle:
            forward(model, given)
        return next(row for row in handle.report() if row.role == "self" and 1 in row.layers)

    assert "Clustered's error was" in late().why
    unguarded = late(max_sparse_error=False)
    assert (unguarded.kernel, unguarded.density) == ("Clustered + Sage() on cpu", 0.2)
    assert unguarded.error > 0.25
    monkeypatch.setattr(choice, "times", lambda calls, _: [2.0] * (len(calls) - 1) + [1.0])
    assert "dense: Clustered is no faster" in late(max_sparse_error=False).why


class Unknown:
    """A pipeline whose transformer has no adapter."""

    def __init__(self):
        (self.transformer, self.given), self.scheduler = models.other("pixart"), unipc()
        self.components = {"transformer": self.transformer}
        self.given["hidden_states"] = self.given["hidden_states"].repeat(1, 1, 2, 1)

    def __call__(self, steps):
        self.scheduler.set_timesteps(steps)
        for timestep in self.scheduler.timesteps:
            out = forward(self.transformer, self.given | {"timestep": timestep.expand(2)})
            self.scheduler.step(out[None], timestep, out[None])
        return out


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (EAGERLY, [[]] * 3),
        (replace(EAGERLY, sparse=Auto(Sol())), [[]] * 3),
        (replace(EAGERLY, sparse=Auto(Clustered())), [[], [1], [1]]),
        (replace(EAGERLY, sparse=Clustered()), [[0, 1]] * 3),
        (replace(EAGERLY, sparse=SkipSoftmax(50), dense_steps=2), [[], [], [0, 1]]),
        (replace(EAGERLY, sparse=Clustered(), min_tokens=129), [[]] * 3),
    ],
)
def test_model_without_an_adapter_is_sparse_when_asked(config, expected):
    fovea.accelerate(pipe := Unknown(), config)
    with sparse_calls() as calls:
        pipe(3)
    assert calls.layers() == expected


def test_only_its_long_self_attention_is_sparse(device):
    model = models.Calls(2)
    qkv = torch.randn(3, 1, 2048, 1, 64, generator=torch.Generator().manual_seed(0))
    long = qkv.to(device, torch.bfloat16)
    handle = fovea.accelerate(model, Config(sparse=Clustered(0.25), kernel="fovea"))
    with torch.no_grad():
        outs = model(tuple(long), tuple(short := long[:, :, :1024]))
    assert torch.equal(outs[0], fovea.attention(*long, sparse=Clustered(0.25)))
    assert error(outs[1], fovea.attention(*short)) == 0
    assert handle.report().rows[1].why.startswith("dense: under 2,048 tokens")
    with pytest.raises(NotImplementedError, match="none for a Calls; use clustered"):
        fovea.accelerate(model, Config(sparse=Sol()))


@pytest.mark.usefixtures("fresh_compiler")
def test_model_without_an_adapter_compiled():
    pipe = Unknown()
    fovea.accelerate(pipe, replace(EAGERLY, sparse=Auto(Clustered())))
    expected = pipe(2)
    pipe.transformer.compile(fullgraph=True, backend="eager")
    with sparse_calls() as calls:
        assert_same_bits(pipe(2), expected)
    assert calls.layers() == [[], [1]]
