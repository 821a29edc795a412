"""`fovea generate`, and `tune` and `capture` on diffusers pipelines."""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fovea
from fovea import Config, Sage
from fovea._captures.tensor_file import TensorFile, save_capture
from fovea._measure import layer_search
from fovea.cli import generate
from fovea.config._phases import Phases
from fovea.integrations._runtime import local
from fovea.integrations._runtime.site import Site

from ..support import adapted, models, reference
from ..support.models import kernels_fixture, kinds, prefer_fixture, saved_fixture  # noqa: F401
from ..support.modes import error

Image = pytest.importorskip("PIL.Image")
av = pytest.importorskip("av")

FOX = ("--prompt", "a red fox", "--device", "cpu")
PICTURE = ("--size", 24, "--steps", 2, *FOX)
VIDEO = ("--size", "64x48", "--frames", 5, "--steps", 2, *FOX)

pytestmark = pytest.mark.usefixtures("kernels")


def picture(name):
    return np.asarray(Image.open(name)) / 255


@pytest.fixture
def sparse_config():
    Config("8bit", sparse=fovea.Sol(3), kernel="fovea").save("sparse.yaml")
    return "sparse.yaml"


def test_picture_and_its_comparison(cli, saved, kernels, sparse_config, monkeypatch):
    class Lpips(torch.nn.Module):
        def __init__(self, net, verbose):
            super().__init__()

        def forward(self, a, b):
            assert a.shape == (1, 3, 32, 32)
            assert -1 <= a.min() < 0 < a.max() <= 1
            return (a - b).abs().mean()

    monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=Lpips))
    options = ("--config", sparse_config, "--size", 32, "--seed", 3, "--dtype", "fp32")
    report = cli.ok("generate", saved("flux"), *PICTURE, *options, "--compare", "--json").json()
    assert kinds(kernels) == {"sol+int8": 8}
    pipe, generator = models.load(saved("flux")), torch.Generator().manual_seed(3)
    settings = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "np"}
    stock = pipe("a red fox", generator=generator, **settings).images[0]
    fovea.accelerate(pipe, sparse_config)
    fast = pipe("a red fox", generator=generator.manual_seed(3), **settings).images[0]
    assert np.abs(picture("output-stock.png") - stock).max() < 0.51 / 255
    assert np.abs(picture("output.png") - fast).max() < 0.51 / 255
    assert report["stock"]["psnr"] == pytest.approx(-10 * np.log10(np.square(fast - stock).mean()))
    assert report["stock"]["lpips"] == pytest.approx(2 * np.abs(fast - stock).mean(), 1e-2)
    assert report["seconds"] > 0 < report["stock"]["seconds"]


def test_video_from_a_vsa_checkpoint(cli, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    options = ("--config", "fast", "--enable_sage_attention", "--guidance", 1, "--compare")
    outcome = cli.ok("generate", saved("wan-vsa"), *VIDEO, *options)
    assert "Vsa + Sage(k_block=16) on cpu" in outcome.out
    assert " dB\n" in outcome.out
    assert outcome.err == "fovea: install lpips to measure LPIPS too\n"
    with av.open("output.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(64, 48)] * 5
        assert video.streams.video[0].average_rate == 16


def test_video_with_sound(cli, saved):
    cli.ok("generate", saved("ltx2"), *VIDEO, "--size", 32, "--steps", 1, "-o", "clip.MP4")
    with av.open("clip.MP4") as video:
        assert (video.streams.video[0].average_rate, len(video.streams.audio)) == (24, 1)


def test_video_from_a_picture(cli, saved):
    Image.new("RGB", (20, 30), "red").save("start.png")
    options = ("--image", "start.png", "--guidance", 1, "--config", "exact")
    assert "Wrote  output.mp4" in cli.ok("generate", saved("wan-i2v"), *VIDEO, *options).out


def test_other_frames_than_were_asked_for_are_reported(cli, saved):
    options = ("--frames", 8, "--steps", 1, "--guidance", 1, "--config", "exact")
    outcome = cli.ok("generate", saved("wan"), *VIDEO, *options)
    assert outcome.err.count("fovea: diffusers: `num_frames - 1` has to be divisible") == 1
    assert "made 9 frames of 64x48" in outcome.err
    assert "output.mp4 (9 frames of 64x48)" in outcome.out


def test_no_speed_up_is_claimed_unless_fovea_ran(cli, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    for kernel in ("sdpa", "fovea"):
        Config(kernel=kernel).save("config.yaml")
        text = cli.ok(
            "generate", saved("flux"), *PICTURE, "--config", "config.yaml", "--compare"
        ).out
        assert ("speed-up" in text) == ("None of fovea's" not in text) == (kernel == "fovea")


def test_failed_comparison_keeps_the_old_files_and_the_new_picture(cli, saved, monkeypatch):
    for name in ("output.png", "output-stock.png"):
        Path(name).write_text("old")
    monkeypatch.setattr(
        "fovea._pretrained.pixels.lpips", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    outcome = cli("generate", saved("flux"), *PICTURE, "--compare", "--config", "exact")
    assert "out of memory" in outcome.err
    assert Path("output.png").read_text() == Path("output-stock.png").read_text() == "old"
    assert picture("output.partial.png").shape == (24, 24, 3)


@pytest.mark.oldest
def test_pipeline_without_a_prompt(cli):
    diffusers = models.diffusers
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "sample_size": 16}
    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
    model = diffusers.DiTTransformer2DModel(**sizes, out_channels=8)
    diffusers.DiTPipeline(model, vae, diffusers.DDIMScheduler()).save_pretrained("dit")
    given = ("dit", "--label", 0, "--steps", 2, "--device", "cpu")
    cli.ok("generate", *given)
    assert picture("output.png").shape == (16, 16, 3)
    assert "step 1 of 2" in cli.ok("capture", *given, "--heads", 1).out
    assert TensorFile(Path("capture.safetensors")).load(1).q.shape == (2, 64, 1, 32)
    cells = cli.ok("tune", *given, "--max-error", 0.1, "--json").json()["cells"]
    assert [(cell["phase"], cell["layer"]) for cell in cells] == [("all", 0), ("all", 1)]
    assert set(cells[0]["trials"]) == {"exact", "8bit", "8bit-fine"}
    cli.ok("generate", *given, "--config", "fovea.yaml")
    cli.refuses("generate", *given, *FOX, saying="does not take --prompt")
    cli.refuses("generate", *given, "--size", 32, saying="does not take --size")
    cli.refuses("generate", "dit", saying="needs --label")


def test_pipeline_that_has_no_result_in_bfloat16(cli, prefer):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = models.diffusers.UNet2DModel(sample_size=4, block_out_channels=[32], **blocks)
    models.diffusers.DDPMPipeline(unet, models.diffusers.DDPMScheduler()).save_pretrained("ddpm")
    given = ("generate", "ddpm", "--steps", 1, "--config", "exact", "--device", "cpu")
    cli.refuses(*given, "--dtype", "bf16", saying="use --dtype fp16 or fp32")
    assert "output.png (4x4)" in cli.ok(*given, "--dtype", "fp16").out


def test_small_wan_has_its_own_recipe():
    def recipe(heads):
        model = models.transformer("wan", num_attention_heads=heads, attention_head_dim=8)
        return generate._tensorrt_llm_recipe(SimpleNamespace(transformer=model))

    assert (recipe(12), recipe(40)) == (Sage(k_block=4), Sage(k_block=16))


def test_refusals(cli, saved, kernels):
    Path("typo.yaml").write_text("quant: {kblock: 4}")
    Path("deep.yaml").write_text("sparse: sol\ndense_layers: 7")
    Path("ranks.yaml").write_text("parallel: {ulysses: 2}")
    flux, tune = ("generate", saved("flux"), *PICTURE), ("tune", saved("flux"), *PICTURE)
    for arguments, saying in [
        (("generate", "./absent", *FOX, "--config", "typo.yaml"), "did you mean k_block?"),
        (("generate", "./absent", *FOX), "no folder"),
        (("generate", saved("flux") / "vae", *FOX), "cannot load the diffusers pipeline"),
        (("generate", saved("wan-i2v"), *FOX), "needs a picture"),
        ((*flux, "--config", "deep.yaml"), "dense_layers has 7"),
        ((*flux, "--config", "ranks.yaml"), "torchrun --nproc-per-node 2"),
        ((*flux, "--frames", 5), "does not take --frames"),
        ((*flux, "-o", "a.mp4"), "makes pictures"),
        ((*flux, "-o", "absent/a.png"), "cannot write"),
        (tune, "needs --max-error"),
        ((*tune, "--max-error", "nan"), "--max-error is nan"),
        ((*tune, "--max-error", 0.1, "--quick"), "options for shapes"),
        (("tune", saved("wan-vsa"), *VIDEO, "--max-error", 0.1), "trained with VSA"),
        (("capture", saved("flux")), "needs --prompt"),
        (("generate", saved("flux")), "needs --prompt"),
        (("capture", saved("flux"), *PICTURE, "--step", 2), "steps run from 0 to 1"),
        (("capture", saved("flux"), *PICTURE, "--layers", 2), "no layer 2"),
    ]:
        cli.refuses(*arguments, saying=saying)
    assert not kernels


def test_code_that_comes_with_a_pipeline_is_not_run(cli, saved):
    folder = Path(shutil.copytree(saved("flux"), "own"))
    (folder / "transformer" / "own.py").write_text("open('ran', 'w')")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps({**index, "transformer": ["own", "Own"]}))
    cli.refuses("generate", folder, *PICTURE, saying="cannot load")
    assert not Path("ran").exists()


@pytest.fixture
def ideal_timing(monkeypatch):
    """Time is density, and 8 bits halve it. On tiny inputs the real times are mostly noise."""

    def timed(call, _):
        work, choice = call.func.__self__, *call.args
        ms = work.density(choice) / (1 if choice.candidate.quant is None else 2)
        return call(), lambda: ms

    monkeypatch.setattr(layer_search, "timed", timed)


@pytest.mark.usefixtures("ideal_timing")
def test_tuned_config_keeps_to_the_error_on_another_seed(cli, saved, monkeypatch):
    bound, options = 0.22, ("--size", "144x128", "--frames", 13, "--steps", 2, "--rows", 64, *FOX)
    outcome = cli.ok("tune", saved("wan2.2"), *options, "--max-error", bound, "--json")
    cells = outcome.json()["cells"]
    places = [(cell["transformer"], cell["phase"], cell["layer"]) for cell in cells]
    assert places == [
        (*part, layer)
        for part in (("transformer", "early"), ("transformer_2", "late"))
        for layer in (0, 1)
    ]
    for cell in cells:
        within = [trial["ms"] for trial in cell["trials"].values() if trial["error"] <= 0.9 * bound]
        assert cell["ms"] == min(within) < cell["trials"]["8bit"]["ms"]
        assert len(within) < len(cell["trials"])
    assert Image.open("fovea.png").width > 500

    errors, call = defaultdict(list), Site.__call__

    def checked(site, q, k, v, *rest):
        out = call(site, q, k, v, *rest)
        errors[site.place.role].append(error(out, reference.attention(q, k, v)[0]))
        return out

    monkeypatch.setattr(Site, "__call__", checked)
    pipe = models.load(saved("wan2.2"), torch.bfloat16)
    fovea.accelerate(pipe, "fovea.yaml")
    models.generate(pipe, steps=2, seed=99, num_frames=13, output_type="latent")
    assert 0.1 < min(errors["self"]) <= max(errors["self"]) <= bound
    assert max(errors["cross"]) < 0.005


@pytest.mark.usefixtures("ideal_timing")
@pytest.mark.parametrize(
    ("flags", "steps", "cutoff", "early"),
    [((), 0.2, None, 1), (("--cutoff", 0.4), None, 0.4, 3), (("--dense-steps", 2), 2, None, 2)],
)
def test_tuned_phases(cli, saved, monkeypatch, flags, steps, cutoff, early):
    tables, measure = [], layer_search.measure
    few = {name: layer_search.SETTINGS[name] for name in ("exact", "8bit")}
    monkeypatch.setattr(layer_search, "SETTINGS", few)
    monkeypatch.setattr(
        layer_search, "measure", lambda *x: tables.append(measure(*x)) or tables[-1]
    )
    monkeypatch.setattr("fovea._measure.charts.heat_map.draw", lambda *_: None)
    cli.ok("tune", saved("flux"), *PICTURE, "--steps", 4, "--max-error", 0.5, *flags)
    config = Config.load("fovea.yaml")
    assert (config.dense_steps, config.disabled_until_timestep) == (steps, cutoff)
    calls = {cell.phase: len(entries["exact"].timers) for cell, entries in tables[0].items()}
    assert calls == {"early": early, "late": 4 - early}


@pytest.mark.parametrize("name", ["flux-kontext", "framepack", "vace"])
def test_layers_are_recorded_and_measured_as_they_run(name, monkeypatch):
    """Each has conditions, which clustered attention keeps exact."""
    model, given = adapted.model(name), adapted.arguments(name)
    setting, seen = "clustered0.15", []
    attention = local.attention

    def see(*args, **options):
        seen.extend([options["sparse"].sink] if options.get("sparse") else [])
        return attention(*args, **options)

    def run():
        adapted.forward(model, given)

    monkeypatch.setattr(local, "attention", see)
    with fovea.accelerate(model, Config(sparse="clustered", kernel="fovea")):
        run()
    sinks, problems = seen[:], []
    seen.clear()
    layer_search.measure(model, run, Config(kernel="sdpa"), 8, lambda _: [setting])
    assert seen == sinks
    assert all(sinks)
    with layer_search.observing(model, Config(kernel="sdpa"), lambda *x: problems.append(x[-1])):
        run()
    save_capture(path := Path("capture.safetensors"), {0: problems[0]}, {})
    stored = TensorFile(path).load(0)
    assert stored.sink == {"flux-kontext": (0, 21), "framepack": (960, 983), "vace": None}[name]
    assert stored.grid == ((3, 12, 15) if name == "vace" else None)


def test_each_layer_gets_the_least_density_within_the_error(tmp_path):
    def trials(need, noise):
        """The error falls as the density grows. One call's time is mostly noise."""
        times = {0.1: 1 + noise, 0.25: 2, 0.5: 4 - noise}
        found = {f"clustered{d}-8bit": (0.04 * need / d, ms) for d, ms in times.items()}
        return {
            name: layer_search.Measurement(wrong, [lambda ms=ms: ms])
            for name, (wrong, ms) in (found | {"exact": (0, 9)}).items()
        }

    layers = [trials(0.1, 3), trials(0.25, 0), trials(0.5, 0), trials(0.9, 0), trials(0.1, 0)]
    table = {layer_search.Cell("transformer", "late", i): each for i, each in enumerate(layers)}
    layer_search.to_config(layer_search.fastest(table, 0.05), Phases(0.2)).save(tmp_path / "a.yaml")
    assert [(each.layers, each.sparse) for each in Config.load(tmp_path / "a.yaml").overrides] == [
        ((0, 4), fovea.Clustered(0.1)),
        ((1,), fovea.Clustered(0.25)),
        ((2,), fovea.Clustered(0.5)),
    ]


def test_choice_that_fails_on_another_seed_is_withdrawn(cli, saved, monkeypatch):
    def measure(pipe, run, config, rows, names):
        cell = layer_search.Cell("transformer", "late", 0)
        known = {"exact": (0.002, 4), "8bit": (0.03, 2), "sol1": (0.2, 1), "sol0-8bit": (0.04, 1.5)}
        if len(names(cell)) == 1:
            known["sol0-8bit"] = (0.051, 1.5)
        entries = {
            name: layer_search.Measurement(wrong, [lambda ms=ms: ms], [1.0])
            for name, (wrong, ms) in known.items()
            if name in names(cell)
        }
        return {cell: entries}

    monkeypatch.setattr(layer_search, "measure", measure)
    monkeypatch.setattr("fovea._measure.charts.heat_map.draw", lambda *_: None)
    outcome = cli.ok("tune", saved("flux"), *PICTURE, "--max-error", 0.05, "-o", "a.yml")
    assert "transformer  late   8bit     0       0.0300" in outcome.out
    assert "no step was in the early phase" in outcome.err
    assert [(each.quant, each.sparse) for each in Config.load("a.yml").overrides] == [
        (Sage(), "inherit")
    ]
    before = Path("a.yml").read_text()
    outcome = cli("tune", saved("flux"), *PICTURE, "--max-error", 1e-3, "-o", "a.yml")
    assert "own rounding exceeds" in outcome.err
    assert Path("a.yml").read_text() == before


def test_heat_map_tells_errors_above_the_bound_apart(tmp_path):
    from fovea._measure.charts import heat_map

    errors = {"exact": 0.002, "8bit": 0.04, "sol0": 0.06, "sol1": 0.2, "sol2": 0.9, "sol0.5": None}
    trials = {name: {"error": error, "density": 1} for name, error in errors.items()}
    cell = {"transformer": "t", "phase": "late", "setting": "exact", "trials": trials}
    heat_map.draw({"max_error": 0.05, "cells": [cell]}, tmp_path / "map.png")
    pixels = np.asarray(Image.open(tmp_path / "map.png").convert("RGB"))
    colours, counts = np.unique(pixels[:, 200], axis=0, return_counts=True)
    bands = [tuple(colour) for colour in colours[counts > 10] if colour.min() < 255]
    assert len(bands) == len(errors)
    assert sum(blue > red for red, _, blue in bands) == 3


def test_capture_holds_the_pipelines_own_tensors(cli, saved, monkeypatch):
    cli.ok("capture", saved("flux"), *PICTURE, "--step", 1, "--layers", 1, "--dtype", "fp32")
    file, calls = TensorFile(Path("capture.safetensors")), []
    assert (file.layers, file.metadata["step"]) == ([1], "1 of 2")
    module = models.diffusers.models.transformers.transformer_flux
    stock = module.dispatch_attention_fn
    monkeypatch.setattr(
        module,
        "dispatch_attention_fn",
        lambda *qkv, **rest: calls.append(qkv) or stock(*qkv, **rest),
    )
    models.generate(models.load(saved("flux")), steps=2, max_sequence_length=512)
    layer = file.load(1)
    torch.testing.assert_close((layer.q, layer.k, layer.v), calls[3], atol=1e-4, rtol=1e-4)
    assert (layer.grid, layer.sink) == ((1, 12, 12), (0, 512))


def test_capture_feeds_run(cli, saved):
    assert "step 1 of 2" in cli.ok("capture", saved("wan2.2"), *VIDEO).out
    layers = cli.ok("run", "capture.safetensors", "--json", "--device", "cpu").json()["layers"]
    assert [(layer["grid"], layer["skipped"]) for layer in layers] == [([2, 3, 4], [])] * 2


ON_GPU = ("--prompt", "a red fox", "--size", "144x128", "--frames", 13, "--steps", 2)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [(), ("--offload",)])
def test_video_on_a_gpu(cli, device, saved, kernels, offload):
    Config("8bit", kernel="fovea").save("8bit.yaml")
    options = ("--config", "8bit.yaml", "--device", device, *offload, "--compare", "--json")
    report = cli.ok("generate", saved("wan"), *ON_GPU, *options).json()
    assert set(kinds(kernels)) == {"int8", "exact"}
    assert report["stock"]["psnr"] > 30
    with av.open("output.mp4") as video:
        assert len(list(video.decode(video=0))) == 13


@pytest.mark.gpu
def test_tune_and_capture_on_a_gpu(cli, device, saved):
    given = (saved("wan2.2"), *ON_GPU, "--device", device)
    cells = cli.ok("tune", *given, "--max-error", 0.05, "--json").json()["cells"]
    assert len(cells) == 4
    for cell in cells:
        assert set(cell["trials"]) == set(layer_search.SETTINGS)
        assert cell["checked_error"] <= 0.05
        assert cell["ms"] > 0
    cli.ok("generate", *given, "--config", "fovea.yaml")
    cli.ok("capture", *given)
    layers = cli.ok("run", "capture.safetensors", "--json", "--device", device).json()["layers"]
    assert [layer["grid"] for layer in layers] == [[4, 8, 9]] * 2
