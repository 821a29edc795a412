"""`fovea.accelerate` on diffusers' modular pipelines."""

import json
import logging

import pytest

import fovea
from fovea import Config

from ..support import models
from ..support.models import diffusers, kernels_fixture, kinds, saved_fixture  # noqa: F401
from ..support.modes import error

EXACT = Config(kernel="fovea")


@pytest.mark.parametrize("name", ["wan", models.slow("wan2.2")])
def test_matches_stock(name, device, saved, kernels, caplog):
    pipe = models.modular(models.on(device, saved(name)))
    stock, kind = models.generate(pipe, steps=2, output="videos"), type(pipe)
    caplog.set_level(logging.INFO, "fovea")
    with fovea.accelerate(pipe, EXACT) as handle:
        out = models.generate(pipe, steps=2, output="videos")
        assert "attention calls: 16 by exact" in caplog.text
    assert error(out, stock) < (1e-5 if device.type == "cpu" else 0.05)
    assert kinds(kernels) == {"exact": 16}
    names = {"transformer", "transformer_2"} if name == "wan2.2" else {"transformer"}
    assert {row.transformer for row in handle.report()} == names
    assert type(pipe) is kind


def test_saved_as_it_would_be_without_fovea(saved, tmp_path):
    pipe = models.modular(models.load(saved("wan")))

    def index():
        pipe.save_pretrained(str(tmp_path))
        return json.loads((tmp_path / "modular_model_index.json").read_text())

    stock = index()
    fovea.accelerate(pipe)
    assert index() == stock


def test_transformer_must_be_loaded():
    with pytest.raises(ValueError, match=r"transformer is not loaded.*load_components"):
        fovea.accelerate(diffusers.WanBlocks().init_pipeline())
