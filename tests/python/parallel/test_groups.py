"""What torch.distributed asks of a user of several process groups."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fovea
from fovea import _torch
from fovea.parallel import Mesh

from ..support import reference
from ..support.modes import Random, assert_matches
from ..support.ranks import world
from ..support.sharded import check, lopsided, one_group_at_a_time


def _inputs():
    return Random(torch.device("cpu")).qkv(1, 100, 4, 16)


def test_attention2d_waits_for_its_row_before_its_column():
    check("a2x2", *_inputs())  # Every sharded call of the tests runs `one_group_at_a_time`.


def _with_projections_that_reduce():
    def project(x):
        half = mesh.shard(x) / 2
        dist.all_reduce(half, group=mesh.group("tp"))
        return half

    mesh, inputs = Mesh(ulysses=2, tp=2), _inputs()
    shards = mesh.split(100)
    sources = [lambda x=x: project(x) for x in inputs]
    with one_group_at_a_time():
        out = fovea.parallel.attention(*sources, mesh, q_shards=shards, kv_shards=shards)
    return mesh.gather(out, shards)


def test_async_ulysses_sends_nothing_while_tp_may_reduce():
    for out in world(4).run(_with_projections_that_reduce):
        assert_matches(out, reference.attention(*_inputs())[0], None)


def _debug_in_detail(store):
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
    limit = timedelta(seconds=41)
    dist.init_process_group("gloo", f"file://{store}", limit, world_size=2, rank=rank)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert "Wrapper" in type(backend).__name__

    mesh, shards = Mesh(ulysses=2), lopsided(100, 2)
    assert _torch.timeout_of(mesh.group("tp")) == limit  # A new group inherits it.
    out = fovea.parallel.attention(*(mesh.shard(x, shards) for x in _inputs()), mesh)
    return mesh.gather(out, shards)


@pytest.mark.oldest
def test_mesh_under_torch_distributed_debug_detail(tmp_path):
    ranks = world(2)
    results = ranks.run(_debug_in_detail, tmp_path / "store")
    ranks.close()
    for out in results:
        assert_matches(out, reference.attention(*_inputs())[0], None)
