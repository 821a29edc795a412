"""Pages, packed requests, modifiers, wide heads and splits, for a memory checker.

See test_ragged.py. Pools here have no spare page, so a read past the last one is out of bounds.
"""

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import MODES, Random, assert_result, mild, moved
from ..support.packed import E4M3, Requests, assert_rounded_to_e4m3, run

pytestmark = pytest.mark.ragged

KERNELS = [
    ("exact", 33),
    ("exact", 128),
    ("exact", 256),
    ("exact", 320),
    ("exact", 512),
    ("int8", 64),
    ("int8", 256),
    ("int8-pv16", 128),
    ("fp8", 72),
]


def _requests(head_dim):
    host = Random(torch.device("cpu"))
    return Requests(host, [1, 0, 131, 9], [261, 5, 70, 17], 2, head_dim, kv_heads=1)


@pytest.mark.parametrize(("mode", "head_dim"), KERNELS)
def test_packed(device, monkeypatch, mode, head_dim):
    requests, quant = _requests(head_dim), MODES[mode]
    cases = {
        "varlen": (requests.varlen(), 1),
        "small pages": (requests.paged(16, spare=0), 1),
        "large pages": (requests.paged(256, layout="HND", separate=True, spare=0), 1),
        "splits": (requests.paged(64, spare=0), 3),
    }
    expected = requests.expected(causal=True)
    for name, (arguments, splits) in cases.items():
        monkeypatch.setenv("FOVEA_SPLITS", str(splits))
        result = run(moved(device, arguments), quant=quant)
        assert_result([x.cpu() for x in result], expected, quant, f"{name}:")


@pytest.mark.parametrize(("mode", "head_dim"), KERNELS)
def test_modifiers(device, monkeypatch, mode, head_dim):
    host, quant = Random(torch.device("cpu")), MODES[mode]
    inputs = mild(*host.qkv(2, 131, 2, head_dim, keys=261, kv_heads=1))
    options = {"window": (150, 9), "sinks": host.normal(2, dtype=torch.float32)}
    for splits, more in [(1, {"softcap": 1.0}), (3, {"kv_lengths": host.lengths(261, 70)})]:
        monkeypatch.setenv("FOVEA_SPLITS", str(splits))
        placed = moved(device, options | more)
        q, k, v = (x.to(device) for x in inputs)
        result = fovea.attention(q, k, v, quant=quant, return_lse=True, **placed)
        expected = reference.attention(*inputs, **options, **more)
        assert_result([x.cpu() for x in result], expected, quant, f"{splits} splits:")


@pytest.mark.parametrize("head_dim", [33, 128])
def test_e4m3_with_skip_softmax(device, head_dim):
    requests = _requests(head_dim)
    requests.q, requests.k, requests.v = (x.to(E4M3) for x in (requests.q, requests.k, requests.v))
    scales = {"k_scale": torch.ones(1), "v_scale": torch.full((1,), 2.0)}
    arguments = moved(device, requests.paged(spare=0) | scales)
    expected = 2 * requests.expected(causal=True)[0]
    for sparse in (None, fovea.SkipSoftmax(1e-30)):
        assert_rounded_to_e4m3(run(arguments, sparse=sparse)[0].cpu(), expected)
