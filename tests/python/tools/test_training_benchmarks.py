"""The benchmarks of training, at a tiny size."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fovea

from ..support import gradients
from ..support.models import kernels_fixture, transformers  # noqa: F401
from ..support.modes import skip_without_hub
from ..support.training import backwards_fixture  # noqa: F401

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.usefixtures("kernels", "backwards")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return importlib.import_module(name)

    return load


@pytest.mark.exhaustive
def test_a_step(script, device, tmp_path):
    path = tmp_path / "step.json"
    with pytest.raises(SystemExit, match=r"^0$"):
        script("training_step", "--tiny", "--steps", 1, "--device", device, "-o", path).main()
    results = json.loads(path.read_text())["results"]
    assert [each["kernels"].get("self", "")[:3] for each in results.values()] == ["", "exa", "Vsa"]


def test_a_curve_needs_foveas_backward_pass(script, backwards):
    sizes = {"n_embd": 64, "n_head": 1, "n_layer": 2, "vocab_size": 9, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0))
    data, curve = torch.arange(9).repeat(3, 1, 5), script("training_curve")
    losses = curve.fine_tune(model, fovea.Config(kernel="fovea"), data)
    assert (losses[2] < losses[0], len(backwards)) == (True, 6)
    with pytest.raises(SystemExit, match="fovea ran 0 of the 6"):
        curve.fine_tune(model, fovea.Config(kernel="sdpa"), data)


@pytest.mark.exhaustive
def test_a_pretrained_model_follows_pytorchs_curve(script, tmp_path):
    skip_without_hub("distilbert/distilgpt2")
    script("training_curve", "--steps", 3, "--tokens", 128, "-o", tmp_path / "curve.json").main()
    stock, exact, rounded = json.loads((tmp_path / "curve.json").read_text())["losses"].values()
    assert exact == pytest.approx(stock, abs=1e-4)
    assert rounded == pytest.approx(stock, abs=0.05)
    assert (tmp_path / "curve.png").stat().st_size > 0


def test_gradients_error_grows_as_bits_are_dropped(script, random, device, tmp_path, capsys):
    gradients.skip_without_backward(device)
    q, k, v = (x.cpu().contiguous() for x in random.qkv(1, 200, 3, 64))
    # On flatter attention, INT8 scores cost less than the table's last digit.
    save_file({"q": 2 * q, "k": k, "v": v}, tmp_path / "qkv.safetensors")
    script("gradient_error").main(tmp_path / "qkv.safetensors", tokens=150, device=device.type)
    rows = capsys.readouterr().out.splitlines()[2:]
    stock, exact, wide, narrow = (float(row.split("|")[2]) for row in rows)
    assert 0 < exact <= stock + 0.001 < wide <= narrow < gradients.EIGHT_BIT
