"""Inputs of the kinds that break attention, where results over parts of the keys are merged."""

import math

import pytest
import torch

from fovea import Sage

from ..support import reference
from ..support.modes import EIGHT_BIT, EXACT, Random, additive, assert_matches, error
from ..support.sharded import KINDS, MESHES, check, meshes, ranks_of, sharded
from ..support.trained_inputs import every, faint, kinds, sink

MERGING = ("r3", "a2x2")


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


@meshes("u2", "u3", "u4", "r2", "r3", "r4")
def test_uneven_shards(mesh, random, basic_quant):
    assert check(mesh, *random.qkv(1, 1001, 6, 64), basic_quant, given=False).out.shape[1] == 1001


@meshes("u4", "r4", "a2x2", among=[name for name in MESHES if ranks_of(name) > 3])
def test_three_tokens(mesh, random, basic_quant):
    assert check(mesh, *random.qkv(1, 3, 6, 64), basic_quant).out.shape[1] == 3


@meshes(*MERGING)
def test_offsets_in_the_keys(mesh, random, basic_quant):
    """Each part takes its own mean out of K, so the parts merge only if the LSE has it back."""
    q, k, v = random.qkv(1, 128, 2, 128, keys=1536)
    drift = random.normal(1, 12, 2, 128, std=0.3).repeat_interleave(128, 1)
    check(mesh, q, k + drift + random.normal(1, 1, 2, 128, std=30), v, basic_quant)


@meshes(*MERGING)
def test_sinks_and_offsets(mesh):
    torch.manual_seed(0)
    for inputs in (sink(2048, 12), faint(4096, 11, every(1560)), kinds(4096, 50, slice(1500))):
        q, k, v = (x.bfloat16() for x in inputs)
        out = check(mesh, q, k, v, Sage(pv="fp8")).out
        assert error(out, reference.attention(q, k, v)[0]) <= 0.05


@meshes(*MERGING)
def test_large_values_in_fp16(mesh, random, basic_quant):
    q, k, v = random.qkv(1, 128, 2, 128, keys=4096, dtype=torch.float16)
    check(mesh, 0.01 * q, k, 2000 + 100 * v, basic_quant)


@meshes(*MERGING)
@pytest.mark.parametrize("size", [500, 5000])
def test_huge_scores(mesh, random, basic_quant, size):
    q, k, v = random.qkv(1, 256, 2, 128)
    out = sharded(mesh, size * q, size * k, v, quant=basic_quant, scheme="mesh").out
    assert ((v.amin(1, keepdim=True) <= out) & (out <= v.amax(1, keepdim=True))).all()


@meshes(*MERGING)
def test_shards_of_zeros_and_of_constant_keys(mesh, random, basic_quant):
    q, k, v = random.qkv(1, 512, 2, 128)
    k[:, 20:], v[:, 20:] = k[:, 20:21].clone(), v[:, 20:21].clone()
    for x in (q, k, v):
        x[:, 128:384] = 0
    v[..., 5] = 0
    assert (check(mesh, q, k, v, basic_quant).out[..., 5] == 0).all()


@meshes(*MERGING)
def test_rows_with_no_keys(mesh, random, basic_quant):
    q, k, v = random.qkv(1, 256, 2, 64)
    keep = torch.ones(256, 256, dtype=torch.bool)
    keep[5] = keep[128:] = False
    masked = check(mesh, q, k, v, basic_quant, mask=additive(keep))
    assert (masked.out[:, 128:] == 0).all() and (masked.lse[..., 5] == -math.inf).all()
    lowest = additive(keep, drop=torch.finfo(torch.bfloat16).min)
    out = sharded(mesh, q, k, v, quant=basic_quant, mask=lowest, scheme="mesh").out
    assert out.isfinite().all()
    assert_matches(out[:, 6:128], masked.out[:, 6:128], basic_quant)


@meshes(*MERGING)
@pytest.mark.parametrize("drop", [-10000, torch.finfo(torch.bfloat16).min])
def test_shards_that_are_all_padding(mesh, random, basic_quant, drop):
    q, k, v = random.qkv(1, 64, 2, 64, keys=512)
    v[:, 77:] = 1000
    check(mesh, q, k, v, basic_quant, mask=additive(torch.arange(512) < 77, drop=drop))


def _modified(q, k, v, *, softcap=None, sinks=None, window=None):
    """Float64 attention and its LSE, for equal head counts."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if window:
        ahead = (
            torch.arange(k.shape[2]) - torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
        )
        scores.masked_fill_((ahead < -window[0]) | (ahead > window[1]), -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks.double()[:, None])
    return ((scores - lse[..., None]).exp() @ v).transpose(1, 2), lse


def _check_modified(mesh, q, k, v, quant, scheme="mesh", **options):
    result = sharded(mesh, q, k, v, quant=quant, scheme=scheme, return_lse=True, **options)
    out, lse = _modified(q, k, v, **options)
    assert_matches(result.out, out, quant)
    assert (result.lse - lse).abs().max() <= (EIGHT_BIT if quant else EXACT).lse


@meshes(*KINDS)
@pytest.mark.parametrize("scheme", ["mesh", "all_gather"])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_sinks_count_once(mesh, random, basic_quant, scheme, softcap):
    options = {"sinks": torch.tensor([6.0, 4.0, -1.0, 5.0, 7.0]), "softcap": softcap}
    _check_modified(mesh, *random.qkv(2, 90, 5, 64, keys=200), basic_quant, scheme, **options)


@pytest.mark.parametrize(("mesh", "window"), [("u3", (40, 7)), ("r3", (200, 90))])
def test_window_under_ulysses_or_hiding_nothing(random, basic_quant, mesh, window):
    _check_modified(mesh, *random.qkv(2, 90, 3, 64, keys=200), basic_quant, "auto", window=window)
