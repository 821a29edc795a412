"""`fovea capture`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention

from fovea._captures import recorder
from fovea._captures.selection import Selection
from fovea._captures.tensor_file import TensorFile, save_capture

from ..support.modes import skip_without_hub

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")
media = pytest.importorskip("fovea._pretrained.media")

SMALL = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}


def save_model(folder, config):
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).bfloat16().save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    config = transformers.ViTConfig(**SMALL, intermediate_size=64, image_size=32)
    return save_model(tmp_path_factory.mktemp("vit"), config)


def picture(name="a.png", size=(48, 32), seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(name)
    return name


def captured():
    return TensorFile(Path("capture.safetensors"))


def test_tensors_are_the_models_own_projections(cli, vit):
    names = [picture("a.png"), picture("b.png", seed=1)]
    cli.ok("capture", vit, *names, "--size", "48x32", "--dtype", "fp32", "--device", "cpu")
    model = transformers.AutoModel.from_pretrained(vit, dtype=torch.float32)
    projections = []
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "query", "key", "value")):
            module.register_forward_hook(lambda _, __, out, n=name: projections.append((n, out)))
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(name)) for name in names]))
    model(pixels.permute(0, 3, 1, 2) / 127.5 - 1, interpolate_pos_encoding=True)

    file = captured()
    assert file.layers == [0, 1, 2]
    assert (file.metadata["model"], file.metadata["size"]) == (str(vit), "48x32")
    assert len(projections) == 9
    for index, (name, expected) in enumerate(projections):
        layer = file.load(index // 3)
        tensor = layer.tensors[name.rpartition(".")[2][0]]
        torch.testing.assert_close(tensor, expected.view(2, 25, 2, 32), atol=1e-4, rtol=1e-4)
        assert (layer.scale, layer.causal) == (pytest.approx(32**-0.5), False)
        assert (layer.grid, layer.sink) == ((1, 4, 6), (0, 1))


def test_capture_feeds_run(cli, vit):
    cli.ok("capture", vit, picture(), "--tokens", 100, "--layers", "1-2")
    layers = cli.ok("run", "capture.safetensors", "--json").json()["layers"]
    assert [layer["layer"] for layer in layers] == [1, 2]
    for layer in layers:
        assert 100 < layer["queries"] < 115
        assert layer["dtype"] == "bfloat16"
        assert layer["results"][2]["cosine"] > 0.99
        assert [each["mode"] for each in layer["skipped"]] == ["vsa", "vsa-8bit"]


def test_some_heads_and_layers(cli, vit):
    cli.ok("capture", vit, picture(), "-o", "whole")
    whole = TensorFile(Path("whole"))
    for source in ([vit, "a.png"], ["whole"]):
        assert "Heads   1" in cli.ok("capture", *source, "--heads", 1, "--layers", "0,2").out
        assert (captured().layers, captured().about) == ([0, 2], whole.about | {"heads": "1"})
        part = captured().load(2)
        assert all(t.equal(whole.load(2).tensors[n][:, :, 1:]) for n, t in part.tensors.items())
        assert (part.grid, part.sink) == ((1, 4, 4), (0, 1))
        cli.refuses(
            "capture", *source, "--heads", "1-999999999", saying="no head 2; use any of 0-1"
        )
    report = cli.ok("run", "capture.safetensors", "-m", "8bit", "--json").json()
    assert report["summary"][1]["worst_head"]["head"] == 1
    cli.refuses("run", "capture.safetensors", "--heads", 0, saying="no head 0; use any of 1")
    cli.refuses("capture", "whole", "-o", "whole", saying="also an input")


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_vision_tower_of_a_two_tower_model(cli, family):
    tower = {**SMALL, "intermediate_size": 64, "image_size": 32}
    config = getattr(transformers, f"{family}Config")(vision_config=tower, text_config=tower)
    cli.ok("capture", save_model("model", config), picture(), "--size", 64)
    assert captured().load(2).q.shape == (1, 64 + (family == "CLIP"), 2, 32)
    assert captured().load(2).grid == (1, 8, 8)
    assert captured().load(2).sink == ((0, 1) if family == "CLIP" else None)


@pytest.mark.parametrize(
    ("family", "grid", "sink"),
    [
        ("DeiT", (1, 4, 4), (0, 2)),
        ("Dinov2WithRegisters", (1, 4, 4), (0, 5)),
        ("ViTMAE", None, None),  # It drops most patches, and shuffles the rest.
    ],
)
def test_grid_is_recorded_only_where_it_is_known(cli, family, grid, sink):
    config = getattr(transformers, f"{family}Config")(**SMALL, intermediate_size=64, image_size=32)
    cli.ok("capture", save_model("model", config), picture())
    assert (captured().load(0).grid, captured().load(0).sink) == (grid, sink)


def test_folder_at_the_models_own_size(cli, vit):
    Path("photos").mkdir()
    Path("photos/notes.txt").write_text("not a picture")
    for index in range(5):
        picture(f"photos/{index}.JPG", size=(40 + index, 50), seed=index)
    assert "3 of the 5" in cli.ok("capture", vit, "photos", "--frames", 3).err
    assert json.loads(captured().metadata["inputs"]) == ["0.JPG", "2.JPG", "4.JPG"]
    assert captured().load(0).q.shape == (3, 17, 2, 32)
    for _ in range(2):  # An earlier capture in the folder is no input.
        cli.ok("capture", vit, "photos", "--layers", 0, "-o", "photos/capture")


def test_video(cli, vit):
    cv2 = pytest.importorskip("cv2")
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for index in range(9):
        writer.write(np.full((48, 64, 3), (0, 0, 30 * index), np.uint8))  # Blue, green, red.
    writer.release()
    colours = [frame.getpixel((5, 5)) for frame in media.read([Path("clip.avi")], 3)]
    np.testing.assert_allclose(colours, [(0, 0, 0), (120, 0, 0), (240, 0, 0)], atol=6)
    cli.ok("capture", vit, "clip.avi")
    assert len(captured().load(0).q) == 4
    Path("bad.mp4").write_text("not a video")
    cli.refuses("capture", vit, "bad.mp4", saying="as a video")


@pytest.mark.parametrize(
    ("mode", "stored", "seen"),
    [
        ("L", 90, (90, 90, 90)),
        ("I;16", 0x8000, (128, 128, 128)),
        ("RGBA", (10, 20, 30, 255), (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), (255, 255, 255)),
    ],
)
def test_colour_modes(tmp_path, mode, stored, seen):
    Image.new(mode, (4, 4), stored).save(tmp_path / "a.png")
    (result,) = media.read([tmp_path / "a.png"], 1)
    assert result.getpixel((0, 0)) == seen


def test_exif_orientation(tmp_path):
    stored, exif = Image.new("RGB", (3, 2)), Image.Exif()
    stored.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 6  # Turn a quarter clockwise to view.
    stored.save(tmp_path / "a.png", exif=exif)
    (result,) = media.read([tmp_path / "a.png"], 1)
    assert result.size == (2, 3)
    assert result.getpixel((1, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (6, lambda: {"is_causal": True, "scale": 0.5}),
        (9, lambda: {"is_causal": True}),
        (9, lambda: {"attn_mask": torch.rand(6, 9) > 0.3}),
        (9, lambda: {"attn_mask": torch.randn(2, 1, 1, 9).expand(2, 4, 6, 9)}),
    ],
)
def test_masks_and_flags_survive(tmp_path, keys, settings):
    torch.manual_seed(0)
    outputs = []

    def forward():
        q, (k, v) = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 2, keys, 8)
        outputs.append(scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings()))

    every = Selection(None)
    runs = [recorder.record(forward, every, every, torch.float32) for _ in range(2)]
    save_capture(tmp_path / "c", recorder.concatenate(runs), {})
    layer = TensorFile(tmp_path / "c").load(0)
    replayed = layer.reference(layer.sample_rows(0)).float()
    torch.testing.assert_close(replayed, torch.cat(outputs).transpose(1, 2))


def test_bad_inputs(cli, vit):
    photo = picture()
    Path("empty").mkdir()
    Path("cut.png").write_bytes(Path(photo).read_bytes()[:500])
    Path("text.jpg").write_text("not a picture")
    for args, saying in [
        (["missing.png"], "does not exist"),
        (["empty"], "holds no pictures"),
        (["cut.png"], "as a picture"),
        (["text.jpg"], "as a picture"),
        ([photo, "-o", photo], "also an input"),
        ([photo, "-o", vit / "model.safetensors"], "also an input"),
        ([photo, "--size", "99999"], "--size"),
        ([photo, "--size", "64", "--tokens", "9"], "one of them"),
        ([photo, "--layers", "3"], "use any of 0-2"),
    ]:
        cli.refuses("capture", vit, *args, saying=saying)
    assert not Path("capture.safetensors").exists()


@pytest.mark.parametrize(
    ("file", "contents", "saying"),
    [
        ("model_index.json", {"_class_name": "WanPipeline"}, "cannot load the diffusers pipeline"),
        ("config.json", {"_diffusers_version": "0.40.0"}, "diffusers"),
        ("config.json", {"model_type": "bert"}, "takes neither pictures nor clips"),
        ("config.json", {"model_type": "timesformer"}, "cannot load"),
        ("config.json", {"model_type": "vit"}, "cannot load"),
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}, "never runs"),
        ("notes.json", {}, "cannot load"),
    ],
)
def test_refused_models(cli, file, contents, saying):
    Path("model").mkdir()
    Path("model", file).write_text(json.dumps(contents))
    Path("model/own.py").write_text("open('ran', 'w').close()")
    cli.refuses("capture", "model", picture(), saying=saying)
    assert not Path("ran").exists()


def test_model_without_attention(cli):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    cli.refuses("capture", save_model("model", config), picture(), saying="PyTorch's attention")


def test_damaged_weights(cli, vit):
    weights = Path(shutil.copytree(vit, "model"), "model.safetensors")
    kept = {name: each.clone() for name, each in load_file(weights).items() if ".1." not in name}
    save_file(kept, weights)
    cli.refuses("capture", "model", picture(), saying="would be random")
    weights.write_bytes(weights.read_bytes()[:-9])
    cli.refuses("capture", "model", picture(), saying="cannot load")
    cli.refuses("capture", "./missing", picture(), saying="no folder")


def test_missing_extra(cli, vit, monkeypatch):
    monkeypatch.setitem(sys.modules, "fovea._pretrained.encoders", None)
    cli.refuses("capture", vit, picture(), saying="fovea-attention[capture]")


def test_pretrained_dinov2_on_a_photograph(cli):
    photographs = pytest.importorskip("skimage.data")
    name = "facebook/dinov2-small"
    skip_without_hub(name)
    Image.fromarray(photographs.astronaut()).save("astronaut.png")
    cli.ok("capture", name, "astronaut.png", "--tokens", 1000)
    report = cli.ok("run", "capture.safetensors", "-m", "exact,8bit", "--json").json()
    assert report["input"]["model"] == name
    assert [layer["queries"] for layer in report["layers"]] == [1025] * 12
    assert (report["layers"][0]["grid"], report["layers"][0]["sink"]) == ([1, 32, 32], [0, 1])
    _, exact, eight = report["summary"]
    assert exact["error"] < 0.005
    assert eight["cosine"] >= 0.999
