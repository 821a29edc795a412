"""A quick pass over every sparse kernel on ragged shapes, meant to run under a memory checker.

As in kernels/test_ragged.py, inputs and references are made on the host.
"""

import pytest
import torch

import fovea

from ..support.modes import MODES, Random
from ..support.sparse_methods import MASKED_METHODS, METHODS, check, make_inputs, make_method

pytestmark = pytest.mark.ragged

KERNELS = [
    ("exact", torch.bfloat16, 128),
    ("exact", torch.float16, 33),
    ("int8", torch.bfloat16, 128),
    ("int8-k4-pv8", torch.float16, 64),
    ("int8-pv16", torch.bfloat16, 128),
    ("fp8", torch.bfloat16, 72),
]
GRID = (5, 7, 9)


def _setting(name, head_dim, dtype):
    host = Random(torch.device("cpu"))
    queries = 197 if name.startswith(("skip", "pattern")) else 315
    inputs = make_inputs(name, host, 2, queries, 2, head_dim, keys=315, kv_heads=1, dtype=dtype)
    return host, inputs, make_method(name, host, *inputs, GRID)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("mode", "dtype", "head_dim"), KERNELS, ids=str)
def test_attention(device, name, mode, dtype, head_dim):
    host, inputs, method = _setting(name, head_dim, dtype)

    def aligned(x):
        return x.to(device)

    def misaligned(x):
        """One element into an allocation that ends where x ends."""
        return torch.cat([x.new_zeros(1), x.flatten()]).to(device)[1:].view(x.shape)

    cases = {"plain": {"put": aligned}}
    cases["misaligned"] = {"put": misaligned, "out": misaligned(inputs[0])}
    if name in MASKED_METHODS:
        cases["misaligned"]["mask"] = host.keep(2, 1, 1, 315)
        cases["lengths"] = {"put": aligned, "kv_lengths": host.lengths(0, 131)}
    if name in ("skip", "pattern"):
        mask = host.normal(315, std=0.5) if mode == "exact" else host.keep(315)
        cases["lengths"] |= {"causal": True, "mask": mask}
    for label, options in cases.items():
        check(method, *inputs, MODES[mode], gauss=False, label=f"{label}:", **options)


@pytest.mark.parametrize("name", MASKED_METHODS)
def test_bad_lengths_are_not_followed(device, basic_quant, name):
    host, inputs, method = _setting(name, 64, torch.bfloat16)
    given = method.arguments(lambda x: x.to(device))
    given["kv_lengths"] = host.lengths(-5, 2**30).to(device)
    q, k, v = (x.to(device) for x in inputs)
    fovea.route(q, k, quant=basic_quant, **given)
    assert fovea.attention(q, k, v, quant=basic_quant, **given).cpu().isnan().all()


@pytest.mark.parametrize("name", METHODS)
def test_nan_scores_are_not_followed(device, basic_quant, name):
    _, inputs, method = _setting(name, 64, torch.bfloat16)
    q, k, v = (torch.full_like(x, torch.nan).to(device) for x in inputs)
    out = fovea.attention(q, k, v, quant=basic_quant, **method.arguments(lambda x: x.to(device)))
    assert out.cpu().isnan().all()
