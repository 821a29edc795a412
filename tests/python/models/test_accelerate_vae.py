"""`fovea.accelerate(pipe, vae=True)`."""

import pytest

import fovea
from fovea import Config, Sol

from ..support import models
from ..support.models import kernels_fixture, prefer_fixture, saved_fixture  # noqa: F401
from ..support.modes import error

pytestmark = pytest.mark.usefixtures("prefer")


def ran(handle, name):
    return {row.kernel.split(" on ")[0] for row in handle.report() if row.transformer == name}


@pytest.mark.parametrize("vae", [False, True])
def test_taken_only_when_asked(vae, device, saved):
    pipe = models.on(device, saved("wan"))
    stock, classes = models.generate(pipe, steps=1), list(map(type, pipe.vae.modules()))
    with fovea.accelerate(pipe, "exact", vae=vae) as handle:
        assert error(models.generate(pipe, steps=1), stock) < (
            0.05 if device.type != "cpu" else 1e-5
        )
    assert bool(ran(handle, "vae")) == vae
    assert device.type != "cpu" or ran(handle, "vae") <= {"exact"}
    assert list(map(type, pipe.vae.modules())) == classes


def test_stays_dense_and_takes_its_own_overrides(saved):
    pipe, overrides = models.load(saved("wan")), [{"transformer": "vae", "quant": None}]
    config = Config("8bit", sparse=Sol(), kernel="fovea", overrides=overrides)
    handle = fovea.accelerate(pipe, config, vae=True)
    models.generate(pipe, steps=1)
    assert ran(handle, "vae") == {"exact"} and "Sol + Sage()" in ran(handle, "transformer")


def test_second_call_without_it_gives_it_back(saved):
    pipe = models.load(saved("wan"))
    classes = list(map(type, pipe.vae.modules()))
    fovea.accelerate(pipe, vae=True)
    first = fovea.accelerate(pipe, vae=True)
    assert list(map(type, pipe.vae.modules())) != classes
    fovea.accelerate(pipe)
    assert list(map(type, pipe.vae.modules())) == classes
    handle = fovea.accelerate(pipe, vae=True)
    first.remove()
    models.generate(pipe, steps=1)
    assert ran(handle, "vae")


def test_model_on_its_own_has_none():
    with pytest.raises(ValueError, match="no pipeline with a VAE"):
        fovea.accelerate(models.transformer("wan"), vae=True)
