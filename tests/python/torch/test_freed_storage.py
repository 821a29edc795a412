"""Offloading frees a tensor's storage and keeps its shape. Such a tensor is refused, not read."""

import pytest
import torch

import fovea

from ..support.every_call import EVERY_CALL
from ..support.modes import assert_same_bits

pytestmark = pytest.mark.oldest


def _refused(name=""):
    return pytest.raises(ValueError, match=f"{name} reaches byte .* freed")


def _freed(x, keep=0):
    """Like `x`, at an offset into a storage that then shrinks to `keep` bytes."""
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(keep)
    return view


class _Subclass(torch.Tensor):
    pass


# The others slice K, which PyTorch itself refuses.
@pytest.mark.parametrize("name", sorted(EVERY_CALL.keys() - {"varlen", "paged", "norm_rope"}))
def test_every_call_refuses_it(random, name):
    q, k, v = random.qkv(1, 70, 2, 64)
    with _refused():
        EVERY_CALL[name](q, _freed(k), v)


def _arguments(random):
    q, k, v = random.qkv(1, 64, 2, 64)
    sinks, lengths = random.normal(2, dtype=torch.float32), random.lengths(64)
    offsets = random.lengths(0, 64)
    shared = {"sinks": sinks, "kv_lengths": lengths}
    packed = shared | {"q": q[0], "cu_seqlens_q": offsets, "out": q[0].clone()}
    packed |= {"max_q_len": 64, "max_kv_len": 64}
    dense = {"q": q, "k": k, "v": v, "out": q.clone()}
    gates = {"sparse": fovea.Vsa(), "grid": (4, 4, 4), "gate": q, "fine_gate": q}
    pages = {"k_cache": k, "v_cache": v, "block_table": lengths[None] * 0, "k_scale": sinks[0]}
    angles = {"cos": q[..., :32], "sin": k[..., :32]}
    return [
        (fovea.attention, dense | shared | {"mask": random.keep(64, 64)}),
        (fovea.attention, dense | gates),
        (fovea.varlen_attention, packed | {"k": k[0], "v": v[0], "cu_seqlens_k": offsets}),
        (fovea.paged_attention, packed | pages),
        (fovea.norm_rope, {"x": q, "weight": k[0, 0, 0], "out": q.clone(), **angles}),
    ]


@pytest.mark.parametrize("needs_grad", [False, True])
def test_every_argument_is_named(random, needs_grad):
    for function, arguments in _arguments(random):
        first = "q" if "q" in arguments else "x"
        arguments[first] = arguments[first].clone().requires_grad_(needs_grad)
        function(**arguments)
        for name, x in arguments.items():
            if torch.is_tensor(x):
                with _refused(name):
                    function(**arguments | {name: _freed(x)})


@pytest.mark.parametrize("strided", [False, True])
def test_the_last_byte_counts(random, strided):
    q, k, v = random.qkv(1, 70, 2, 64)
    whole = torch.stack([k, k], -2)
    view, end = (whole[..., 0, :], whole.nbytes - 128) if strided else (k.clone(), k.nbytes)
    view.untyped_storage().resize_(end)
    assert_same_bits(fovea.attention(q, view, v), fovea.attention(q, k, v))
    view.untyped_storage().resize_(end - 1)
    with _refused("k"):
        fovea.attention(q, view, v)


def test_an_empty_tensor_needs_no_storage(random):
    q, k, _ = random.qkv(1, 70, 2, 64, keys=0)
    assert not fovea.attention(q, _freed(k), _freed(k)).any()


def test_tensors_that_are_freed_inside_an_object(random):
    q, k, v = random.qkv(1, 128, 2, 64)
    blocks = random.keep(2, 2, 2)[1]
    pattern, mesh = fovea.BlockSparse(blocks), fovea.parallel.Mesh()
    blocks.untyped_storage().resize_(0)
    for call in (
        lambda: fovea.attention(q, k, v, sparse=pattern),
        lambda: fovea.route(q, k, pattern),
        lambda: fovea.parallel.attention(q, k, v, mesh, sparse=pattern),
    ):
        with _refused("sparse"):
            call()
    buffer = fovea.prepare(k, v).buffer
    prepared = fovea.PreparedKV.from_buffer(torch.cat([buffer[:64], buffer])[64:])
    prepared.buffer.untyped_storage().resize_(0)
    with _refused("prepared"):
        fovea.attend(q, prepared)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("disguise", ["compiled", "subclass"])
def test_the_operator_refuses_what_the_call_cannot_see(random, fresh_compiler, disguise):
    q, k, v = random.qkv(1, 70, 2, 64)
    k, call = torch.stack([k, k])[1], fovea.attention
    if disguise == "compiled":
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    else:
        k = k.as_subclass(_Subclass)
    call(q, k, v)
    k.untyped_storage().resize_(0)
    with _refused("k"):
        call(q, k, v)
