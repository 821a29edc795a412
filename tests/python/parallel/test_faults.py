"""A fault on any rank ends in an error on every rank, and never in a hang."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fovea
from fovea.parallel import Mesh

from ..support import reference
from ..support.modes import Random, assert_matches
from ..support.ranks import World, world
from ..support.sharded import make_mesh, meshes


def _assert_all_raise(results, kind, says):
    for raised in results:
        assert getattr(raised, "kind", None) == kind and says in raised.message, raised


def _make(axes, odd_one):
    Mesh(**(odd_one if odd_one and dist.get_rank() == 2 else axes))


@pytest.mark.parametrize(
    ("axes", "odd_one", "says"),
    [
        ({"ulysses": 2}, None, "the mesh has 2 ranks"),
        ({"ulysses": -2, "ring": -2}, None, "ulysses is -2"),
        ({"ring": 2, "attn2d": (2, 1)}, None, "use one of the two"),
        ({"cfg": 4}, None, "cfg is 4"),
        ({"attn2d": (2, 2, 1)}, None, "attn2d has 3 entries"),
        ({"ulysses": 4}, {"ring": 4}, "on rank 2 but Mesh(ulysses=4"),
        ({"ulysses": 4}, {"ulysses": 3}, "the mesh has 3 ranks"),
    ],
    ids=str,
)
def test_bad_mesh(axes, odd_one, says):
    _assert_all_raise(world(4).attempt(_make, axes, odd_one), "ValueError", says)


def _zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def _call(mesh, changes, ranks):
    arguments = dict.fromkeys("qkv", _zeros(1, 64, 4, 16))
    if dist.get_rank() in ranks:
        arguments |= changes
    return fovea.parallel.attention(**arguments, mesh=make_mesh(mesh)).shape


@meshes("u2r2", among=["u4", "r4", "a2x2", "u2r2"])
@pytest.mark.parametrize(
    ("changes", "says"),
    [
        (dict.fromkeys("qkv", _zeros(1, 64, 8, 16)), "(1, 8, 16, torch.bfloat16) on rank 1"),
        ({"q": _zeros(1, 64, 4, 16, dtype=torch.float16)}, "torch.float16) on rank 1"),
        ({"v": _zeros(1, 63, 4, 16)}, "v has 63 tokens but k has 64"),
        ({"k": _zeros(64, 4, 16)}, "it needs four dimensions"),
        ({"gate": _zeros(1, 63, 4, 16)}, "gate has shape [1, 63, 4, 16]"),
        ({"mask": torch.ones(255, dtype=torch.bool)}, "mask's (shape, dtype) is"),
        ({"quant": fovea.Sage()}, "quant is sage {'qk': 'int8'"),
        ({"scale": 0.5}, "scale is 0.5 on rank 1 but None on rank 0"),
        ({"q_shards": [64, 64, 64, 64]}, "q_shards is (64, 64, 64, 64) on rank 1"),
        ({"replicated_k": _zeros(1, 5, 4, 16)}, "give both"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_one_rank_with_a_wrong_call(mesh, changes, says):
    _assert_all_raise(world(4).attempt(_call, mesh, changes, [1]), "ValueError", says)
    assert world(4).run(_call, mesh, {}, []) == [(1, 64, 4, 16)] * 4


@pytest.mark.parametrize("changes", [{"q": "text"}, {"quant": 8}, {"casual": True}], ids=str)
def test_one_rank_with_a_wrong_type(changes):
    first, second = world(2).attempt(_call, "u2", changes, [1])
    assert second.kind == "TypeError"
    assert (first.kind, first.message) == ("ValueError", f"rank 1 cannot go on: {second.message}")


_TEXT = dict.fromkeys(["replicated_k", "replicated_v"], _zeros(1, 128, 4, 16))
_LONG = {"q": _zeros(1, 128, 4, 16), "sparse": fovea.Sol()}


@pytest.mark.parametrize(
    ("mesh", "changes", "kind", "says"),
    [
        ("r2", {"causal": True}, "NotImplementedError", "causal is given, but under ring"),
        ("a1x2", {"window": (8, 8)}, "NotImplementedError", "window is given, but under attn2d"),
        ("u2", {"causal": True, "scheme": "all_gather"}, "NotImplementedError", "all_gather"),
        ("r2", _TEXT | _LONG, "NotImplementedError", "at the start of the first rank's"),
        ("u2", {"scheme": "ring"}, "ValueError", "use 'auto', 'mesh' or 'all_gather'"),
        ("u2", {"layout": "nhd"}, "ValueError", "use 'NHD' or 'HND'"),
        ("u2", {"q_shards": [64]}, "ValueError", "each of the sequence's 2 ranks"),
        ("u2", {"q_shards": torch.tensor([64, 64])}, "TypeError", "on the host"),
        ("u2", {"q_shards": [64] * 2, "kv_shards": [60] * 2}, "ValueError", "k has 64 tokens"),
        ("u2", {"mask": torch.ones(64, dtype=torch.bool)}, "ValueError", "mask has shape [64]"),
        ("u2", {"sparse": fovea.Vsa(), "grid": (4, 4, 4)}, "ValueError", "but q has 128"),
        ("u2", {"out": _zeros(1, 128, 4, 16)}, "ValueError", "out has shape [1, 128, 4, 16]"),
        ("u2", {"k": None}, "TypeError", "k must be a torch.Tensor"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_refusals(mesh, changes, kind, says):
    _assert_all_raise(world(2).attempt(_call, mesh, changes, [0, 1]), kind, says)


def _out_of_step(mesh):
    """The worst error of 200 calls, in which only some of the shards change size."""
    mesh, cases = make_mesh(mesh), []
    for tokens in (1000, 1001, 1003):
        whole = Random(torch.device("cpu"), tokens).qkv(1, tokens, 4, 16)
        q, k, v = (mesh.shard(x) for x in whole)
        cases.append(((q, k, v), reference.attention(q, *whole[1:])[0]))
    for call in range(200):
        if mesh.sequence_rank == 2 and call % 40 == 1:
            time.sleep(0.1)
        inputs, expected = cases[call % 3]
        assert_matches(fovea.parallel.attention(*inputs, mesh), expected, None, f"call {call}")
    return call + 1


@meshes("u2r2", among=["u4", "r4", "a2x2", "u2r2"])
def test_ranks_out_of_step(mesh):
    assert world(4).run(_out_of_step, mesh, limit=60) == [200] * 4
    wrong = world(4).attempt(_call, mesh, {"k": _zeros(1, 64, 4, 32)}, [3])
    _assert_all_raise(wrong, "ValueError", "on rank 3")


def _lose_a_rank(how, given):
    mesh, x = Mesh(ulysses=2, ring=2, timeout=timedelta(seconds=2)), _zeros(1, 64, 4, 16)
    dist.barrier()
    if mesh.sequence_rank == 3:
        return os._exit(1) if how == "dies" else None
    shards = [64] * 4 if given else None
    return fovea.parallel.attention(x, x, x, mesh, q_shards=shards, kv_shards=shards)


@pytest.mark.parametrize(
    ("how", "given"),
    [
        ("dies", True),
        pytest.param("dies", False, marks=pytest.mark.exhaustive),
        pytest.param("stays away", True, marks=pytest.mark.exhaustive),
    ],
)
def test_lost_rank(how, given):
    doomed = World(4)
    *others, _ = doomed.attempt(_lose_a_rank, how, given, limit=20)
    doomed.close()
    assert [raised.kind for raised in others] == ["RuntimeError"] * 3


def _timeout_of_a_subgroup():
    group = make_mesh("u2r2").group("ulysses")
    return group._get_backend(torch.device("cpu")).options._timeout


def test_groups_inherit_the_timeout():
    assert world(4).run(_timeout_of_a_subgroup) == [timedelta(seconds=30)] * 4
