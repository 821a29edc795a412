"""Choosing between the GPU's two families of kernels, also while it poses as another GPU."""

import pytest

import fovea
from fovea import Sage

from ..support.modes import check, why_no_fp8

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("capability", "values"),
    [("8.0", "fp16"), ("8.6", "fp16"), ("8.9", "fp8"), ("10.0", "fp16"), ("12.0", "fp8")],
)
def test_default_recipe_of_each_gpu(random, monkeypatch, capability, values):
    q, k, v = random.qkv(1, 300, 2, 128)
    if values == "fp8" and why_no_fp8(q.device):
        pytest.skip(why_no_fp8(q.device))
    monkeypatch.setenv("FOVEA_POSE_AS", capability)
    assert fovea.explain(q, k, v, quant=Sage()).kernel == f"sm80_int8_{values}_d128"
    check(q, k, v, Sage())


def test_what_ampere_lacks(random, monkeypatch):
    q, k, v = random.qkv(1, 16, 2, 64)
    monkeypatch.setenv("FOVEA_POSE_AS", "8.6")
    for recipe in (Sage(qk="fp8"), Sage(pv="fp8")):
        with pytest.raises(NotImplementedError, match=r"fp8.*sm_89"):
            fovea.attention(q, k, v, quant=recipe)
    with pytest.raises(NotImplementedError, match="Hopper"):
        fovea.attention(q, k, v, backend="sm90")
    monkeypatch.setenv("FOVEA_POSE_AS", "ampere")
    with pytest.raises(ValueError, match="FOVEA_POSE_AS is 'ampere'"):
        fovea.attention(q, k, v)


def test_emulation_is_mentioned(random, monkeypatch):
    q, k, v = random.qkv(1, 16, 2, 64)
    monkeypatch.setenv("FOVEA_POSE_AS", "10.3")
    assert "emulates" in fovea.explain(q, k, v, quant=Sage()).reason
    assert "emulates" not in fovea.explain(q, k, v).reason


def test_prepared_keys_stay_with_their_backend(random):
    q, k, v = random.qkv(1, 300, 2, 64)
    prepared = fovea.prepare(k, v, quant=Sage(), backend="sm80")
    assert prepared.backend == "sm80"
    whole = fovea.attention(q, k, v, quant=Sage(), backend="sm80")
    assert fovea.attend(q, prepared)[0].to(q.dtype).equal(whole)
