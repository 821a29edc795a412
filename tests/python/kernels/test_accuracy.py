"""The accuracy that the documentation promises, on the synthetic inputs at full size."""

import pytest
import torch

import fovea
from fovea import Sage
from fovea._measure import synthetic

from ..support import reference
from ..support.modes import MODES, cosine, error, modes_on, sample_rows

GRID = (24, 48, 64)
ROWS = torch.arange(0, 73728, 72)
ERROR_BOUNDS = {
    "gauss": 0.045,
    "peaked": 0.045,
    "video-flat": 0.010,
    "video": 0.012,
    "self-and-background": 0.036,
}


def _assert_accurate(name, result, expected, record_property):
    (out, lse), (expected_out, expected_lse) = result, expected
    measured = {
        "error": error(out, expected_out),
        "bias": ((out * expected_out).sum() / expected_out.square().sum()).item() - 1,
        "mean LSE error": (lse - expected_lse).mean().item(),
    }
    record_property(name, measured)
    assert measured["error"] <= ERROR_BOUNDS[name], measured
    assert abs(measured["bias"]) <= 0.006, measured
    assert abs(measured["mean LSE error"]) <= 0.01, measured


@pytest.mark.parametrize("name", synthetic.NAMES)
def test_default_recipe(device, name, record_property):
    q, k, v = synthetic.make(name, GRID, 1, device=device)
    expected = reference.attention(q, k, v, rows=ROWS)
    out, lse = fovea.attention(q, k, v, quant=Sage(), return_lse=True)
    _assert_accurate(name, (out[:, ROWS], lse[..., ROWS]), expected, record_property)
    if device.type == "cpu":
        # The GPU's default arithmetic, which is slow here. No query depends on another.
        result = fovea.attention(q[:, ROWS], k, v, quant=Sage(pv="fp8"), return_lse=True)
        _assert_accurate(name, result, expected, record_property)


@pytest.mark.unsplit
def test_exact_on_gauss(device):
    q, k, v = synthetic.make("gauss", GRID, 1, device=device)
    q = q[:, ROWS]
    assert error(fovea.attention(q, k, v), reference.attention(q, k, v)[0]) <= 0.003


@pytest.mark.unsplit
def test_16_bit_values_on_gauss(device):
    q, k, v = synthetic.make("gauss", GRID, 1, device=device)
    q = q[:, ROWS]
    out = fovea.attention(q, k, v, quant=Sage(pv="16bit"))
    assert error(out, reference.attention(q, k, v)[0]) <= 0.016


def test_16_bit_values_keep_the_range_of_bfloat16(random):
    q, k, v = random.qkv(1, 300, 2, 64)
    sizes = torch.logspace(-96, 93, 64, base=2, device=v.device).bfloat16()
    out = fovea.attention(q, k, v * sizes, quant=Sage(pv="16bit"))
    assert error(out / sizes, reference.attention(q, k, v)[0]) <= 0.016


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("tokens", [256, 512, 1560, 3600, 4096, 16384, 32760])
def test_cosine_of_every_recipe(device, random, batch, tokens):
    if device.type == "cpu" and tokens > 512:
        pytest.skip("too slow on the CPU")
    q, k, v = random.qkv(batch, tokens, 12, 128)
    rows = sample_rows(tokens)
    expected = reference.attention(q, k, v, rows=rows)[0]
    cosines = {
        name: cosine(fovea.attention(q, k, v, quant=MODES[name])[:, rows], expected)
        for name in modes_on(device)
        if name != "exact"
    }
    assert all(value > 0.99 for value in cosines.values()), cosines


@pytest.mark.parametrize("head_dim", [64, 128])
def test_rotation_lowers_the_error_under_large_channels(random, head_dim):
    q, k, v = random.qkv(1, 2048, 2, head_dim)
    for x in (q, k):
        x[..., [3, 17, 40, 62]] *= 8
    expected = reference.attention(q, k, v)[0]
    rotated, plain = (
        error(fovea.attention(q, k, v, quant=Sage(rotate=rotate)), expected)
        for rotate in (True, False)
    )
    assert rotated < plain


def test_smoothing_lowers_the_error_under_offsets(random):
    q, k, v = random.qkv(1, 1024, 2, 128)
    k += random.normal(128, std=10)
    expected = reference.attention(q, k, v)[0]
    smoothed, plain = (
        error(fovea.attention(q, k, v, quant=Sage(smooth=smooth)), expected)
        for smooth in (True, False)
    )
    assert smoothed < plain / 2


def test_each_recipe_is_other_arithmetic(random):
    """No option is dropped on its way to the kernel."""
    q, k, v = random.qkv(1, 256, 2, 64)
    changes = [{}, {"k_block": 1}, {"k_block": 4}, {"smooth": False}, {"rotate": False}]
    changes += [{"qk": "fp8"}, {"qk": "fp8", "k_block": 1}]
    quants = [None, *(Sage(**change) for change in changes)]
    outputs = torch.stack([fovea.attention(q, k, v, quant=quant).float().cpu() for quant in quants])
    assert len(outputs.unique(dim=0)) == len(quants)
