"""What `fovea generate` does to a pipeline: its arguments, LoRAs, FP8 and modular form."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fovea import Config
from fovea._pretrained import arguments, kinds, pixels, weights
from fovea.integrations._accelerate import denoisers

from ..support import fp8, models
from ..support.models import diffusers, kernels_fixture, saved_fixture, slow  # noqa: F401

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.usefixtures("kernels")

OWN = ("--config", "fovea.yaml", "--steps", 2, "--prompt", "a red fox")
SHORT = ("--arg", "max_sequence_length=16")
PICTURE = (*OWN, *SHORT, "--size", 24, "--dtype", "fp32", "--device", "cpu")
VIDEO = (*OWN, *SHORT, "--size", "64x48", "--frames", 5)
ON_CPU = ("--dtype", "fp32", "--device", "cpu")
SIZE = {"height": 48, "width": 64}


@pytest.fixture(autouse=True)
def made(cli, monkeypatch):
    """The pixels of each file that is written, before they are rounded or encoded."""
    Config(kernel="fovea").save("fovea.yaml")
    frames, write = [], pixels.Made.write
    monkeypatch.setattr(pixels.Made, "write", lambda s, to: frames.append(s.frames) or write(s, to))
    monkeypatch.setattr(pixels, "lpips", lambda *_: None)
    return frames


def is_close(frames, expected):
    return (frames - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("3", 3), ("0.5", 0.5), (".5", 0.5), ("True", True), ("false", False), ("None", None)),
        *(("[1, 0.5]", [1, 0.5]), ('{"scale": 2}', {"scale": 2}), ('"12"', "12"), ("", "")),
        *(("a=b, c", "a=b, c"), ('"@fox"', "@fox"), ("(best) fox", "(best) fox")),
        ("open('ran', 'w')", "open('ran', 'w')"),
    ],
)
def test_values(text, value):
    (parsed,) = arguments.parse([f"name={text}"]).values()
    assert parsed == value and type(parsed) is type(value)
    assert not Path("ran").exists()


def test_any_argument_reaches_the_pipeline(cli, saved, made):
    latents = torch.randn(2, 144, 4, generator=torch.Generator().manual_seed(5))
    save_file({"noise": latents}, "start.safetensors")
    given = ("prompt_2=runs", "num-images-per-prompt=2", "sigmas=[1, 0.3]")
    given = [x for each in (*given, "latents=@start.safetensors") for x in ("--arg", each)]
    assert "2 pictures of 24x24" in cli.ok("generate", saved("flux"), *PICTURE, *given).out
    options = {"prompt_2": "runs", "num_images_per_prompt": 2, "sigmas": [1, 0.3]}
    expected = models.generate(models.load(saved("flux")), latents=latents, **options)
    assert is_close(made[0], expected)
    sheet = torch.tensor(np.asarray(Image.open("output.png")) / 255)
    assert (sheet - torch.cat(tuple(expected), 1)).abs().max() < 0.51 / 255


def test_picture_as_an_argument(cli, saved, made):
    Image.new("RGB", (20, 30), "red").save("start.png")
    given = ("generate", saved("wan-i2v"), *VIDEO, *ON_CPU, "--guidance", 1)
    cli.ok(*given, "--image", "start.png")
    cli.ok(*given, "--arg", "image=@start.png")
    assert torch.equal(*made)


def test_bad_arguments(cli, saved, kernels):
    Image.new("RGB", (8, 8)).save("start.png")
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, "two.safetensors")
    Path("bad.safetensors").write_text("text")
    for options, saying in [
        (["strength"], "use NAME=VALUE"),
        (["sigmas=[1,"], "no JSON list"),
        (["sigmas=" + "[" * 100_000], "no JSON list"),
        (["max_sequence_length=8"], "twice"),
        (["latents=@absent.png"], "does not exist"),
        (["latents=@two.safetensors"], "needs one tensor"),
        (["latents=@bad.safetensors"], "cannot read bad.safetensors"),
        (["sigma=1"], "does not take --arg sigma; it takes prompt,"),
        (["width=8"], "another option gives"),
        (["output_type=pil"], "the command sets"),
        (["ip_adapter_image=@start.png", "-o", "start.png"], "start.png"),
    ]:
        cli.refuses("generate", saved("flux"), *PICTURE, "--arg", *options, saying=saying)
    assert not kernels and Image.open("start.png").size == (8, 8)


def save_lora(path, layers, seed):
    """Returns what it adds to each layer's weight."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for layer in layers:
        down, up = (torch.randn(size, generator=generator) / 4 for size in ((4, 256), (256, 4)))
        tensors |= {f"transformer.{layer}.lora_{x}.weight": y for x, y in (("A", down), ("B", up))}
        changes[layer] = up @ down
    save_file(tensors, path)
    return changes


@torch.no_grad()
def add(model, changes, scale):
    for layer, change in changes.items():
        model.get_submodule(layer).weight += scale * change


def test_loras_are_merged_with_their_scales(cli, saved, made):
    pytest.importorskip("peft")
    Path("folder").mkdir()
    layers = [f"transformer_blocks.0.attn.{name}" for name in ("to_q", "to_v", "to_out.0")]
    first, second = (
        save_lora("a.safetensors", layers[:2], 0),
        save_lora("folder/b.safetensors", layers[1:], 1),
    )
    options = ("--lora", "a.safetensors:-0.5", "--lora", "folder", "--compare", "--json")
    report = cli.ok("generate", saved("flux"), *PICTURE, *options).json()
    assert [lora["scale"] for lora in report["loras"]] == [-0.5, 1]
    pipe = models.load(saved("flux"))
    plain = models.generate(pipe, steps=2)
    add(pipe.transformer, first, -0.5)
    add(pipe.transformer, second, 1)
    expected = models.generate(pipe, steps=2)
    assert is_close(made[0], expected) and is_close(made[1], expected)
    assert not is_close(plain, expected)


@pytest.mark.parametrize("form", [(), slow(("--modular",))])
def test_lora_for_each_transformer(form, cli, saved, made):
    pytest.importorskip("peft")
    changes = [save_lora(f"{i}.safetensors", ["blocks.0.attn1.to_v"], i) for i in range(2)]
    options = ("--lora", "0.safetensors", "--lora-2", "1.safetensors:2", *form)
    cli.ok("generate", saved("wan2.2"), *VIDEO, *ON_CPU, *options)
    pipe = models.load(saved("wan2.2"))
    add(pipe.transformer, changes[0], 1)
    add(pipe.transformer_2, changes[1], 2)
    pipe, output = (models.modular(pipe), {"output": "videos"}) if form else (pipe, {})
    expected = models.generate(pipe, steps=2, **SIZE, **output)
    assert is_close(made[0], expected.reshape(made[0].shape))


def test_bad_loras(cli, saved, kernels):
    pytest.importorskip("peft")
    Path("old.bin").write_text("a pickle")
    Path("bad.safetensors").write_text("text")
    save_file({"unet.other.lora_A.weight": torch.ones(4, 4)}, "other.safetensors")
    for options, saying in [
        (("--lora", "absent.safetensors"), "does not exist"),
        (("--lora", "loras/absent.safetensors"), "does not exist"),
        (("--lora", "old.bin"), "no pickle"),
        (("--lora", "bad.safetensors:nan"), "give its scale"),
        (("--lora", "bad.safetensors"), "cannot load the LoRA bad.safetensors"),
        (("--lora-2", "bad.safetensors"), "has only one"),
    ]:
        cli.refuses("generate", saved("flux"), *PICTURE, *options, saying=saying)
    outcome = cli("generate", saved("flux"), *PICTURE, "--lora", "other.safetensors")
    assert outcome.status == 1 and "has no weights for a FluxPipeline" in outcome.err
    assert not kernels
    assert weights.Lora.parse("org/name/sub/a.safetensors:0.5")[:3] == (
        "org/name",
        "sub/a.safetensors",
        0.5,
    )


@pytest.fixture
def modular(saved, tmp_path):
    models.modular(models.load(saved("wan"))).save_pretrained(str(tmp_path / "modular"))
    (tmp_path / "modular" / "model_index.json").unlink(missing_ok=True)
    return tmp_path / "modular"


@pytest.mark.oldest
def test_modular_pipeline(cli, saved, modular, made):
    pytest.importorskip("av")
    outcome = cli.ok("generate", modular, *VIDEO, *ON_CPU, "--guidance", 2, "--compare")
    assert "output.mp4 (5 frames of 64x48)" in outcome.out and "speed-up" in outcome.out
    cli.ok("generate", saved("wan"), *VIDEO, *ON_CPU, "--guidance", 2, "--modular")
    pipe = models.modular(models.load(saved("wan")))
    pipe.update_components(guider=diffusers.ClassifierFreeGuidance(2.0))
    expected = models.generate(pipe, steps=2, output="videos", **SIZE)
    assert all(is_close(each, expected) for each in made)
    captured = cli.ok("capture", modular, *OWN[2:], "--size", "64x48", "--frames", 5, "-d", "cpu")
    assert "step 1 of 2" in captured.out


def test_modular_pipeline_loads_only_what_the_call_uses():
    from ..support import minimax_h3

    pipe, model = diffusers.MiniMaxH3Blocks().init_pipeline(), minimax_h3.transformer()
    pipe.update_components(transformer=model, transformer_ref=model)
    pipe.save_pretrained(str(Path("h3").resolve()))
    kind = kinds.load("h3", None, torch.device("cpu"), modular=False)
    kind.complete({"prompt": "a fox"})
    assert list(denoisers(kind.pipe)) == ["transformer"]
    assert kind.makes_video and kind.pipe.fps == 24


@pytest.mark.exhaustive
def test_modular_picture(cli, saved, made):
    cli.ok("generate", saved("flux"), *PICTURE, "--modular")
    cli.ok("generate", saved("flux"), *PICTURE)
    assert made[0].shape == made[1].shape == (1, 24, 24, 3)
    assert is_close(*made)


@pytest.mark.parametrize("fault", ["missing", "pickle", "code"])
def test_modular_pipeline_that_cannot_be_loaded(fault, cli, modular):
    index = json.loads((modular / "modular_model_index.json").read_text())
    if fault == "code":
        (modular / "own.py").write_text("open('ran', 'w')")
        blocks = {"auto_map": {"ModularPipelineBlocks": "own.Own"}}
        (modular / "modular_config.json").write_text(json.dumps(blocks))
    else:
        shutil.rmtree(modular / "vae")
    if fault == "pickle":
        Path("vae.ckpt").write_text("a pickle")
        index["vae"][2]["pretrained_model_name_or_path"] = "vae.ckpt"
        (modular / "modular_model_index.json").write_text(json.dumps(index))
    saying = {"missing": "Unable to load vae", "pickle": "no pickle", "code": "custom code"}[fault]
    outcome = cli("generate", modular, *VIDEO, *ON_CPU)
    assert outcome.status == 1 and saying in outcome.err.partition("fovea: error: cannot load")[2]
    assert not Path("ran").exists()


def test_unconditional_pipeline(cli, device, made):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"sample_size": 8, "in_channels": 1, "out_channels": 1, "attention_head_dim": 32}
    unet = diffusers.UNet2DModel(block_out_channels=[32], **blocks, **sizes)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("ddpm")
    options = ("--arg", "batch_size=3", "--compare", "--device", device, "--json")
    report = cli.ok("generate", "ddpm", *OWN[:4], *options).json()
    assert (report["pictures"], report["size"], report["accelerated"]) == (3, "8x8", True)
    assert (made[0] - made[1]).abs().mean() < (1e-5 if device.type == "cpu" else 0.01)
    assert Image.open("output-stock.png").size == (16, 16)


def test_vae_when_asked(cli, saved):
    report = cli.ok("generate", saved("wan"), *VIDEO, *ON_CPU, "--vae", "--json").json()
    assert {row["transformer"] for row in report["attention"]} == {"transformer", "vae"}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("more", [(), slow(("--compile",)), slow(("--offload", "--modular"))])
def test_fp8_is_on_both_sides(more, cli, device, saved, made, monkeypatch):
    pytest.importorskip("peft")
    pytest.importorskip("av")
    if device.type == "cpu":
        if "--offload" in more:
            pytest.skip("only a GPU offloads")
        monkeypatch.setattr(weights, "check_fp8", lambda *_: None)
        compile = torch.nn.Module.compile
        monkeypatch.setattr(torch.nn.Module, "compile", lambda m: compile(m, backend="eager"))
    taken, quantize = [], weights.quantize
    monkeypatch.setattr(weights, "quantize", lambda m, to: taken.append(m) or quantize(m, to))
    save_lora("a.safetensors", ["blocks.0.attn1.to_v"], 0)
    guidance = 2 if "--modular" in more else 1  # diffusers' modular Wan fails without any.
    given = ("generate", saved("wan"), *VIDEO, "--guidance", guidance)
    given += ("--lora", "a.safetensors:0.1")
    with fp8.on_any_device(device):
        outcome = cli.ok(*given, "--fp8", "--compare", "--device", device, *more)
    assert "Both sides have FP8 linear layers" in outcome.out
    assert ("add --compile" in outcome.out) == ("--compile" not in more)
    names = fp8.quantized(*taken)
    assert "blocks.0.attn1.to_v" in names and len(names) == 20
    assert pixels.psnr(*made) is None or pixels.psnr(*made) > 25


def test_fp8_is_refused_before_loading(cli):
    given = ("generate", "./absent", "--fp8", "--device", "cpu")
    cli.refuses(*given, saying="needs a GPU")
    cli.refuses(*given, "--dtype", "fp16", saying="needs --dtype bf16")
