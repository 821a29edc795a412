"""A quick pass over every kernel on ragged shapes, meant to run under a memory checker:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest -m "ragged and gpu"

Inputs and references are made on the host, so that nearly all of the GPU's work is fovea's.
"""

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import MODES, Random, additive, assert_result, moved

pytestmark = pytest.mark.ragged

KERNELS = [
    ("exact", torch.bfloat16),
    ("exact", torch.float16),
    ("int8", torch.bfloat16),
    ("int8-k4-pv8", torch.float16),
    ("int8-pv16", torch.bfloat16),
    ("fp8", torch.bfloat16),
]


def _misaligned(x, device):
    """x on the device, one element into an allocation that ends where x ends."""
    return torch.cat([x.new_zeros(1), x.flatten()]).to(device)[1:].view(x.shape)


@pytest.mark.parametrize("head_dim", [33, 64, 128, 256])
@pytest.mark.parametrize(("mode", "dtype"), KERNELS, ids=str)
def test_attention(device, mode, dtype, head_dim):
    host, quant = Random(torch.device("cpu")), MODES[mode]
    inputs = host.qkv(2, 197, 2, head_dim, keys=261, kv_heads=1, dtype=dtype)
    cases = {
        "plain": {},
        "misaligned": {},
        "lengths": {"kv_lengths": host.lengths(0, 131), "causal": True},
        "key mask": {"mask": host.keep(2, 1, 1, 261)},
        "key bias": {"mask": host.normal(261)},
        "dense mask": {"mask": host.keep(197, 261)},
        "dense bias": {"mask": additive(host.keep(2, 2, 197, 261)), "causal": True},
    }
    for name, options in cases.items():
        q, k, v = (_misaligned(x, device) if name == "misaligned" else x.to(device) for x in inputs)
        out = _misaligned(inputs[0], device) if name == "misaligned" else None
        placed = moved(device, options)
        result = fovea.attention(q, k, v, quant=quant, return_lse=True, out=out, **placed)
        expected = reference.attention(*inputs, **options)
        assert_result([x.cpu() for x in result], expected, quant, f"{name}:")


@pytest.mark.unsplit
@pytest.mark.parametrize(("mode", "dtype"), KERNELS, ids=str)
def test_stages(device, mode, dtype):
    inputs = Random(torch.device("cpu")).qkv(1, 67, 2, 72, keys=2200, dtype=dtype)
    q, k, v = (x.to(device) for x in inputs)
    parts = [
        fovea.attend(q, fovea.prepare(k[:, keys], v[:, keys], quant=MODES[mode]))
        for keys in (slice(0, 9), slice(9, 9), slice(9, None))
    ]
    result = fovea.merge(*zip(*parts, strict=True), dtype=dtype)
    assert_result([x.cpu() for x in result], reference.attention(*inputs), MODES[mode])


@pytest.mark.parametrize("mode", ["exact", "int8"])
def test_bad_lengths_are_not_followed(device, mode):
    host = Random(torch.device("cpu"))
    q, k, v = (x.to(device) for x in host.qkv(2, 9, 1, 64, keys=70))
    lengths = host.lengths(-5, 2**30).to(device)
    assert fovea.attention(q, k, v, quant=MODES[mode], kv_lengths=lengths).cpu().isnan().all()
