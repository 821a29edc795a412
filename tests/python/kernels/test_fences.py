"""Calls whose memory lies against unmapped addresses, where any stray access faults.

A sanitizer checks the elements that TMA copies, but not the other addresses that it touches.
"""

import contextlib
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import fovea
from fovea import _backward, _launch
from fovea._call import describe

from ..support.gradients import EXACT, assert_gradient, skip_without_backward
from ..support.modes import assert_same_bits

pytestmark = pytest.mark.gpu

PAGE = 2 << 20
GRID = (5, 9, 10)
TOKENS = math.prod(GRID)


def _ok(result):
    status, *values = result
    assert status == 0, status
    return values[0] if values else None


@contextlib.contextmanager
def _island(size):
    """Bytes on the current GPU, with an unmapped page on either side."""
    cuda = pytest.importorskip("cuda.bindings.driver")
    memory, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    memory.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (memory.location, access.location):
        location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = torch.cuda.current_device()
    reserved = _ok(cuda.cuMemAddressReserve(size + 2 * PAGE, PAGE, 0, 0))
    start = int(reserved) + PAGE
    handle = _ok(cuda.cuMemCreate(size, memory, 0))
    _ok(cuda.cuMemMap(start, size, 0, handle, 0))
    _ok(cuda.cuMemSetAccess(start, size, [access], 1))
    array = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    try:
        yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device="cuda")
    finally:
        torch.cuda.synchronize()
        cuda.cuMemUnmap(start, size)
        cuda.cuMemRelease(handle)
        cuda.cuMemAddressFree(reserved, size + 2 * PAGE)


@pytest.fixture(params=["start", "end"])
def fenced(request, device):
    """Copies a tensor to one end of an island."""
    with contextlib.ExitStack() as islands:

        def copy(x):
            island = islands.enter_context(_island(math.ceil(x.nbytes / PAGE) * PAGE))
            place = island[: x.nbytes] if request.param == "start" else island[-x.nbytes :]
            return place.view(x.dtype).view(x.shape).copy_(x)

        yield copy


def _fence_workspaces(monkeypatch, fenced):
    def workspace(plan, like):
        size = plan.workspace_bytes
        return to_dlpack(fenced(like.new_zeros(size, dtype=torch.uint8))) if size else None

    monkeypatch.setattr(_launch, "_workspace", workspace)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("mode", "masked"),
    [
        ("vsa", False),
        *itertools.product(["dense", "sol", "clustered", "skip", "pattern"], [False, True]),
    ],
)
def test_no_stray_access(random, basic_quant, fenced, monkeypatch, mode, masked, head_dim):
    q, k, v = random.qkv(2, TOKENS, 2, head_dim)
    blocks = math.ceil(TOKENS / 64)
    options = {
        "dense": {},
        "vsa": {"sparse": fovea.Vsa(0.5), "grid": GRID},
        "sol": {"sparse": fovea.Sol()},
        "clustered": {"sparse": fovea.Clustered(0.3, (100, 170) if masked else None)},
        "skip": {"sparse": fovea.SkipSoftmax(1.0)},
        "pattern": {"sparse": fovea.BlockSparse(random.keep(blocks, blocks))},
    }[mode] | {"quant": basic_quant}
    if masked:
        options["mask"] = random.keep(2, 1, 1, TOKENS)
        options["mask"][0, ..., :130] = False
    expected = fovea.attention(q, k, v, **options)
    _fence_workspaces(monkeypatch, fenced)
    out = fenced(torch.zeros_like(q))
    fovea.attention(fenced(q), fenced(k), fenced(v), out=out, **options)
    # A copy, since a failure is reported after the islands are gone.
    assert_same_bits(out.cpu(), expected.cpu())


@pytest.mark.parametrize("head_dim", [40, 128])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mode", ["dense", "masked", "packed", "pattern", "vsa"])
def test_no_stray_access_in_the_backward_pass(
    device, random, fenced, monkeypatch, mode, deterministic, head_dim
):
    skip_without_backward(device)
    tensors = dict(zip("qkv", random.qkv(2, TOKENS, 2, head_dim), strict=True))
    blocks, offsets = math.ceil(TOKENS / 64), random.lengths(0, 70, 2 * TOKENS)
    requests = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    requests |= {"max_q_len": 2 * TOKENS, "max_kv_len": 2 * TOKENS}
    gates = {name: random.normal(*tensors["q"].shape) for name in ("gate", "fine_gate")}
    options = {
        "dense": {},
        "masked": {"mask": random.keep(2, 1, 1, TOKENS), "causal": True},
        "packed": {name: x.flatten(0, 1) for name, x in tensors.items()} | requests,
        "pattern": {"sparse": fovea.BlockSparse(random.keep(blocks, blocks))},
        "vsa": {"sparse": fovea.Vsa(0.5), "grid": GRID, **gates},
    }[mode]
    call = describe(tensors | options, layout="NHD", deterministic=deterministic)
    d_out = random.normal(*call.q.shape)

    def both_passes(call, place):
        out, *saved, ungated = (x if x is None else place(x) for x in _backward.forward(call, None))
        results = out if ungated is None else ungated, *saved
        found = _backward.backward(call, *results, place(d_out), place(saved[0].sigmoid()), gates)
        return {name: x.cpu() for name, x in found.items()}

    expected = both_passes(call, lambda x: x)
    _fence_workspaces(monkeypatch, fenced)
    monkeypatch.setattr(_launch, "empty_output", lambda x, _: fenced(torch.zeros_like(x)))
    call = call.replace(**{name: fenced(x) for name, x in call.tensors.items()})
    for name, found in both_passes(call, fenced).items():
        assert_gradient(found, expected[name].double(), EXACT, name)
