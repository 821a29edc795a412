"""`fovea capture` on models that read whole clips."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from .test_cli_capture import captured, picture

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TABLE = {**SMALL, "intermediate_size": 64, "image_size": 32, "num_frames": 6}
CONFIGS = {
    "VideoMAE": {**TABLE, "patch_size": 8},
    "Vivit": {**TABLE, "tubelet_size": [3, 8, 16]},
    "VJEPA2": {
        **SMALL,
        "crop_size": 32,
        "frames_per_clip": 6,
        "patch_size": 8,
        "pred_hidden_size": 24,
        "pred_num_attention_heads": 2,
        "pred_num_hidden_layers": 1,
    },
}
PIXELS = {
    "size": {"shortest_edge": 36},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.4],
}


def save_model(family, **changes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**CONFIGS.get(family, {}) | changes)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained("model")
    file = "video_preprocessor_config.json" if family == "VJEPA2" else "preprocessor_config.json"
    Path("model", file).write_text(json.dumps(PIXELS))
    return model


def frames(count, size=(55, 40)):
    Path("clip").mkdir()
    return [picture(f"clip/{8 + index}.png", size, seed=index) for index in range(count)]


def preprocessed(names, *, offset=False, side=32, **changes):
    """By transformers' own processor."""
    from transformers.models.vivit.image_processing_vivit import VivitImageProcessor

    settings = {"offset": offset, "rescale_factor": (1 + offset) / 255, "crop_size": side}
    processor = VivitImageProcessor(**PIXELS | settings | changes)
    return processor([Image.open(name) for name in names], return_tensors="pt")["pixel_values"]


def check_against_the_model(model, pixels, monkeypatch):
    calls, attention = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *qkv, **rest: calls.append(qkv) or attention(*qkv, **rest),
    )
    model(pixels)
    assert captured().layers == [0, 1]
    for layer in (0, 1):
        for tensor, expected in zip(
            captured().load(layer).tensors.values(), calls[layer], strict=True
        ):
            torch.testing.assert_close(tensor, expected.transpose(1, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("family", "grid", "sink"),
    [("VideoMAE", (3, 4, 4), None), ("Vivit", (2, 4, 2), (0, 1)), ("VJEPA2", (3, 4, 4), None)],
)
def test_tensors_and_grid_are_the_models_own(cli, monkeypatch, family, grid, sink):
    model, names = save_model(family), frames(11)
    cli.ok("capture", "model", "clip", "--dtype", "fp32", "--device", "cpu")
    assert (captured().load(1).grid, captured().load(1).sink) == (grid, sink)
    assert cli.ok("run", "capture.safetensors", "-m", "vsa", "--drop-sink").out.count("vsa ") > 2
    check_against_the_model(model, preprocessed(names[::2], offset=family == "Vivit"), monkeypatch)


def test_rotary_model_at_another_size_and_length(cli, monkeypatch):
    model, names = save_model("VJEPA2", crop_size=48), frames(4, (48, 48))
    save_model("VJEPA2")
    flags = ("--tokens", 70, "--frames", 3, "--dtype", "fp32", "--device", "cpu")
    assert "using 4 frames" in cli.ok("capture", "model", *names, *flags).err
    assert captured().load(0).grid == (2, 6, 6)
    cli.refuses("capture", "model", "clip", "--size", "64x32", saying="only for squares")
    cli.refuses("capture", "model", "clip", "--size", 8192, saying="the limit is 262,144")
    check_against_the_model(model, preprocessed(names, side=48, do_resize=False), monkeypatch)


def test_each_video_or_folder_is_a_clip(cli):
    cv2 = pytest.importorskip("cv2")
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 48))
    for index in range(9):
        writer.write(np.full((48, 64, 3), 30 * index, np.uint8))
    writer.release()
    save_model("VideoMAE")
    frames(6)
    notes = cli.ok("capture", "model", "clip.avi", "clip", picture()).err
    assert "6 of the 9 frames" in notes
    assert "repeating the 1 frame(s) of a.png" in notes
    assert captured().load(0).q.shape == (3, 48, 2, 32)
    for flags in (["--frames", 8], ["--size", 64], ["--tokens", 99]):
        cli.refuses("capture", "model", "clip", *flags, saying="only for 6 frames of 32x32")
    Path("model/preprocessor_config.json").unlink()
    cli.refuses("capture", "model", "clip", saying="image_mean")


@pytest.mark.skipif(not transformers.XCLIPModel._supports_sdpa, reason="needs a later transformers")
def test_model_that_attends_within_frames_and_across_them(cli):
    text = {**SMALL, "intermediate_size": 64}
    across = {"mit_hidden_size": 64, "mit_intermediate_size": 64, "mit_num_attention_heads": 2}
    vision = {**TABLE, **across, "patch_size": 8}
    save_model("XCLIP", vision_config=vision, text_config=text, projection_dim=64)
    cli.ok("capture", "model", *frames(6))
    layers = [captured().load(layer) for layer in (0, 1)]
    assert [(each.q.shape[:2], each.grid) for each in layers] == [((1, 6), None), ((6, 18), None)]
