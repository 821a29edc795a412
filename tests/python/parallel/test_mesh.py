"""Meshes, their groups, and the helpers that shard and gather."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fovea
from fovea.parallel import Mesh

from ..support import reference
from ..support.modes import Random, assert_matches, assert_same_bits
from ..support.ranks import world
from ..support.sharded import make_mesh


@pytest.mark.parametrize("scheme", ["auto", "mesh", "all_gather"])
def test_one_process_needs_no_process_group(random, scheme):
    q, k, v = random.qkv(2, 70, 4, 32, keys=90)
    out = torch.empty_like(q)
    assert fovea.parallel.attention(q, k, v, Mesh(), scheme=scheme, out=out) is out
    assert_same_bits(out, fovea.attention(q, k, v))


def test_several_ranks_need_a_process_group():
    with pytest.raises(ValueError, match=r"has 2 ranks but torch\.distributed is not init"):
        Mesh(ulysses=2)


def _attend_apart(mesh, seed):
    """Ranks that share a sequence share a seed. Returns the whole output, and the reference."""
    q, k, v = Random(torch.device("cpu"), seed).qkv(1, 101, 3, 16)
    out = fovea.parallel.attention(*(mesh.shard(x) for x in (q, k, v)), mesh)
    return mesh.gather(out, mesh.split(101)), reference.attention(q, k, v)[0]


def _members(mesh):
    axes = ("cfg", "tp", "sequence", "context", "ulysses")
    return [dist.get_process_group_ranks(mesh.group(axis)) for axis in axes]


def _with_cfg_and_tp():
    mesh = Mesh(ulysses=2, tp=2, cfg=2)
    place = (mesh.cfg_rank, mesh.tp_rank, mesh.sequence_rank)
    return place, _members(mesh), _attend_apart(mesh, 2 * mesh.cfg_rank + mesh.tp_rank)


def test_cfg_and_tp_exchange_nothing():
    results = world(8).run(_with_cfg_and_tp)
    assert results[6][1] == [[2, 6], [4, 6], [6, 7], [6], [6, 7]]
    for rank, (place, _, (out, expected)) in enumerate(results):
        assert place == (rank // 4, rank // 2 % 2, rank % 2)
        assert_matches(out, expected, None)


def _from_device_mesh(names, axis):
    device_mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names)
    mesh = Mesh.from_device_mesh(device_mesh if axis is None else device_mesh[axis])
    members = _members(mesh)
    return repr(mesh), members[2], _attend_apart(mesh, members[2][0])


@pytest.mark.parametrize(
    ("names", "axis", "axes", "sequence"),
    [
        (("dp", "ring", "ulysses"), None, "ulysses=2, ring=2,", [4, 5, 6, 7]),
        (("attn2d_rows", "tp", "attn2d_columns"), None, "attn2d=(2, 2), tp=2", [0, 1, 4, 5]),
        (("ulysses", "ring", "dp"), "ring", "ulysses=1, ring=2,", [5, 7]),
    ],
)
def test_from_device_mesh(names, axis, axes, sequence):
    results = world(8).run(_from_device_mesh, names, axis)
    assert axes in results[5][0] and results[5][1] == sequence
    for _, _, (out, expected) in results:
        assert_matches(out, expected, None)


@pytest.mark.parametrize(
    ("names", "says"),
    [(("dp", "ulysses", "ring"), "put ulysses after ring"), (("a", "b", "c"), "name at least one")],
)
def test_device_mesh_that_does_not_fit(names, says):
    for raised in world(8).attempt(_from_device_mesh, names, None):
        assert raised.kind == "ValueError" and says in raised.message


def _round_trip(shards, dim):
    mesh, x = make_mesh("r3"), torch.arange(3 * 7 * 7).view(3, 7, 7)
    shard = mesh.shard(x, shards, dim)
    return shard.size(dim), torch.equal(
        mesh.gather(shard, shards or mesh.split(x.size(dim)), dim), x
    )


@pytest.mark.parametrize(
    ("shards", "dim", "lengths"),
    [(None, 1, [3, 2, 2]), (None, 0, [1, 1, 1]), ([0, 6, 1], -1, None)],
)
def test_shard_and_gather(shards, dim, lengths):
    assert world(3).run(_round_trip, shards, dim) == [(n, True) for n in lengths or shards]
