"""Choosing between the GPU's two families of kernels, also while it poses as another GPU."""

import pytest
import torch

import fovea
from fovea import Sage, _launch
from fovea._call import describe

from ..support import reference
from ..support.modes import Bounds, assert_matches, check, error, why_no_fp8

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("capability", "backend", "values"),
    [
        ("8.0", "sm80", "fp16"),
        ("8.6", "sm86", "fp16"),
        ("8.9", "sm86", "fp8"),
        ("10.0", "sm80", "fp16"),
        ("12.0", "sm86", "fp8"),
    ],
)
def test_default_recipe_of_each_gpu(random, monkeypatch, capability, backend, values):
    q, k, v = random.qkv(1, 300, 2, 128)
    if values == "fp8" and why_no_fp8(q.device):
        pytest.skip(why_no_fp8(q.device))
    monkeypatch.setenv("FOVEA_POSE_AS", capability)
    assert fovea.explain(q, k, v, quant=Sage()).kernel == f"{backend}_int8_{values}_d128"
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


@pytest.mark.parametrize("checked", ["0", "1"])
def test_desktop_and_sm80_loops_read_the_same_prepared_keys(random, monkeypatch, checked):
    monkeypatch.setenv("FOVEA_CHECK", checked)
    q, k, v = random.qkv(1, 300, 2, 64)
    for writer, reader in (("sm80", "sm86"), ("sm86", "sm80")):
        prepared = fovea.prepare(k, v, quant=Sage(), backend=writer)
        whole = fovea.attention(q, k, v, quant=Sage(), backend=reader)
        # Only C++ names a backend for this stage.
        call = describe({"q": q, "layout": "NHD", "backend": reader})
        assert _launch.attend(call, prepared.buffer, prepared._header)[0].to(q.dtype).equal(whole)
        # In a ring, a rank expects the header that it would have written itself.
        own = fovea.prepare(k, v, quant=Sage(), backend=reader)
        assert _launch.attend(call, prepared.buffer, own._header)[0].to(q.dtype).equal(whole)


@pytest.mark.unsplit
@pytest.mark.parametrize("pv", ["16bit", "fp8"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("growth", [0, 5])
def test_fp16_sums_hold_the_largest_values_under_even_weights(random, pv, size, growth):
    """Every product of a step is as large as it can be, and has the same sign. With `growth`, the
    later weights stand that far above the reference that the first step sets."""
    q, k, v = random.qkv(1, 200, 2, 128, keys=1024)
    q, k, v = torch.zeros_like(q), torch.zeros_like(k), torch.full_like(v, 1.99 * size)
    q[..., 0], k[:, 64:, :, 0], v[:, -3:] = 128**0.5, growth, -1.99 * size
    out = fovea.attention(q, k, v, quant=Sage(pv=pv, smooth=False), backend="sm86")
    assert_matches(out, reference.attention(q, k, v)[0], None, bounds=Bounds(0.005, 0.005, 0))


@pytest.mark.parametrize("pv", ["16bit", "fp8"])
@pytest.mark.parametrize("spread", [0.5, 1, 3])
def test_fp16_sums_add_next_to_no_error(random, pv, spread):
    q, k, v = random.qkv(1, 512, 4, 128, keys=4096)
    expected = reference.attention(spread * q, k, v)[0]
    wide, halves = (
        error(fovea.attention(spread * q, k, v, quant=Sage(pv=pv), backend=backend), expected)
        for backend in ("sm80", "sm86")
    )
    assert halves <= 1.02 * wide


def test_fp16_sums_hold_huge_padding(random):
    q, k, v = random.qkv(1, 8192, 2, 64, keys=256)
    v[:, :128] = 1000
    mask = torch.zeros(256, device=q.device).index_fill(0, torch.arange(128, device=q.device), -1e4)
    out = fovea.attention(q, k, v, mask=mask, quant=Sage(pv="16bit"), backend="sm86")
    assert_matches(out, reference.attention(q, k, v, mask=mask)[0], Sage())
