"""Prepared buffers that an earlier release wrote give right results."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import assert_result

# Version 1's `prepare` wrote these from "k" and "v", which are in sixteenths, with 190 of their 200
# keys. V has an offset, which that version subtracted. Each name starts with its backend.
STORED = dict(np.load(Path(__file__).parent / "data" / "prepared-v1.npz"))


def _check(random, name, causal):
    k, v = (torch.tensor(STORED[x]).div(16).bfloat16().to(random.device) for x in "kv")
    if name.startswith("sm90") and fovea.explain(k, k, v).backend != "sm90":
        pytest.skip("needs Hopper")
    buffer = torch.tensor(STORED[name]).to(random.device)
    assert buffer[4] == 1
    prepared = fovea.PreparedKV.from_buffer(buffer)
    q = random.normal(1, 100, 2, 48)
    expected = reference.attention(q, k, v, kv_lengths=random.lengths(190), causal=causal)
    assert_result(fovea.attend(q, prepared, causal=causal), expected, prepared.quant)


@pytest.mark.cpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", [name for name in STORED if name.startswith("cpu")])
def test_version_1_on_the_cpu(random, name, causal):
    _check(random, name, causal)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", [name for name in STORED if name.startswith("sm")])
def test_version_1_on_a_gpu(random, name, causal):
    _check(random, name, causal)
