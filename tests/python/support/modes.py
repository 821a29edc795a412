"""The modes under test, their inputs, and what it means for a result to match."""

import functools
import math
from dataclasses import dataclass

import pytest
import torch

import fovea
from fovea import Sage

from . import reference

MODES = {
    "exact": None,
    "int8": Sage(),
    "int8-k1": Sage(k_block=1),
    "int8-k4-pv8": Sage(k_block=4, pv="fp8"),
    "int8-pv8": Sage(pv="fp8"),
    "int8-pv16": Sage(pv="16bit"),
    "int8-unsmoothed": Sage(smooth=False),
    "int8-unrotated": Sage(rotate=False),
    "fp8": Sage(qk="fp8", pv="fp8"),
    "fp8-pv16": Sage(qk="fp8", pv="16bit"),
    "fp8-k1": Sage(qk="fp8", k_block=1),
}
# One for each kind of kernel.
MAIN_MODES = ("exact", "int8", "int8-k4-pv8", "int8-pv16", "fp8")


def uses_fp8(quant):
    return quant is not None and "fp8" in (quant.qk, quant.pv)


@functools.cache
def why_no_fp8(device):
    """Ampere has no FP8, and nor has a build for it on any GPU."""
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    try:
        fovea.explain(x, x, x, quant=Sage(pv="fp8"))
    except NotImplementedError as refusal:
        return str(refusal)
    return None


def modes_on(device):
    return [name for name, quant in MODES.items() if not (uses_fp8(quant) and why_no_fp8(device))]


def skip_without_hub(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        # One request and no retries, so that a machine with no network skips at once.
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=5)
    except Exception as error:  # Each HTTP library has its own exceptions.
        pytest.skip(f"the Hugging Face hub is unreachable: {error}")


@dataclass(frozen=True)
class Bounds:
    overall: float
    worst_row: float
    lse: float


EXACT = Bounds(overall=0.005, worst_row=0.02, lse=0.005)
EIGHT_BIT = Bounds(overall=0.055, worst_row=0.2, lse=0.2)


class Random:
    """Seeded inputs. Small ones are drawn on the host, so that every backend sees the same."""

    def __init__(self, device, seed=0):
        self.device = device
        self._host = torch.Generator().manual_seed(seed)

    def _generator(self, shape):
        if self.device.type == "cpu" or math.prod(shape) <= 2**18:
            return self._host
        seed = torch.randint(2**31, (), generator=self._host).item()
        return torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape, std=1.0, mean=0.0, dtype=torch.bfloat16):
        generator = self._generator(shape)
        drawn = torch.float32 if generator is self._host else dtype  # the faster of the two
        values = torch.empty(shape, dtype=drawn, device=generator.device)
        return values.normal_(mean, std, generator=generator).to(dtype).to(self.device)

    def keep(self, *shape, share=0.5):
        generator = self._generator(shape)
        uniform = torch.rand(shape, generator=generator, device=generator.device)
        return (uniform < share).to(self.device)

    def qkv(self, batch, queries, heads, head_dim, *, keys=None, kv_heads=None, **options):
        kv_shape = (batch, queries if keys is None else keys, kv_heads or heads, head_dim)
        q = self.normal(batch, queries, heads, head_dim, **options)
        return q, self.normal(*kv_shape, **options), self.normal(*kv_shape, **options)

    def lengths(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def mild(q, k, v):
    """The bounds are on averages. These inputs leave room for chance when rows have few keys."""
    return q * 0.5, k, v + 0.25


def moved(device, arguments):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


def additive(keep, dtype=torch.bfloat16, drop=-math.inf):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, drop)


def sample_rows(queries, count=64):
    """Evenly spread rows, the first and the last among them."""
    return torch.linspace(0, queries - 1, min(count, queries)).round().long()


def error(out, expected):
    return ((out.double() - expected).norm() / expected.double().norm()).item()


def cosine(out, expected):
    return torch.cosine_similarity(out.double().flatten(), expected.flatten(), 0, eps=0).item()


def _place_of_largest(x):
    return [index.item() for index in torch.unravel_index(x.argmax().cpu(), x.shape)]


def assert_matches(out, expected, quant, label="", bounds=None):
    """Within the mode's bounds overall and in the worst row. A row of zeros must be exact."""
    bounds = bounds or (EXACT if quant is None else EIGHT_BIT)
    assert out.shape == expected.shape, label
    wrong = (out.double() - expected).norm(dim=-1)
    size = expected.double().norm(dim=-1)
    overall = torch.where(wrong.norm() == 0, 0, wrong.norm() / size.norm()).item()
    by_row = torch.where(wrong == 0, 0, wrong / size)
    worst = by_row.max().item()
    if not (overall <= bounds.overall and worst <= bounds.worst_row):
        bad = (~(by_row <= bounds.worst_row)).nonzero()
        raise AssertionError(
            f"{label} error {overall:.4g} (bound {bounds.overall}), worst row {worst:.4g} at "
            f"{_place_of_largest(by_row)} (bound {bounds.worst_row}); {len(bad)} of "
            f"{by_row.numel()} rows are past it, first {bad[:4].tolist()}, last "
            f"{bad[-2:].tolist()}; median row {by_row.median().item():.4g}; "
            f"{(~out.isfinite()).sum().item()} values are not finite"
        )


def assert_lse_matches(lse, expected, quant, label=""):
    bound = (EXACT if quant is None else EIGHT_BIT).lse
    assert (lse.dtype, lse.shape) == (torch.float32, expected.shape), label
    wrong = torch.where(lse == expected, 0, lse - expected)  # equal infinities are right
    worst = wrong.abs().max().item()
    assert worst <= bound, (
        f"{label} LSE error {worst:.4g} at {_place_of_largest(wrong.abs())} (bound {bound}), mean "
        f"{wrong.mean().item():.4g}; {(~(wrong.abs() <= bound)).sum().item()} of {wrong.numel()} "
        "rows are past it"
    )


def assert_result(result, expected, quant, label=""):
    assert_matches(result[0], expected[0], quant, label)
    assert_lse_matches(result[1], expected[1], quant, label)


def assert_same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    differ = a.contiguous().view(torch.uint8) != b.contiguous().view(torch.uint8)
    assert not differ.any(), f"{differ.sum().item()} bytes differ; error {error(a, b):.4g}"


def check(q, k, v, quant, *, rows=None, out=None, label="", **options):
    """Runs attention and compares its output and LSE with the reference. Returns the output."""
    result, lse = fovea.attention(q, k, v, quant=quant, return_lse=True, out=out, **options)
    assert result.shape == q.shape
    if out is None:
        assert result.dtype == q.dtype
        assert result.is_contiguous()
    compared = (result, lse) if rows is None else (result[:, rows], lse[:, :, rows])
    assert_result(compared, reference.attention(q, k, v, rows=rows, **options), quant, label)
    return result


def fovea_operator_calls(function, *arguments):
    """Each of fovea's torch operators that the function calls, with its arguments."""
    calls = []

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, args))
            return operator(*args, **kwargs or {})

    with Record():
        function(*arguments)
    return [(operator, args) for operator, args in calls if operator.namespace == "fovea"]
