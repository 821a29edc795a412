"""VSA with a prefix or other tiles, and SLA, on a mesh."""

import pytest
import torch

import fovea

from ..support.modes import Random, assert_same_bits
from ..support.ranks import world
from ..support.sharded import check_sparse, lopsided, make_mesh, meshes, ranks_of, sharded
from ..support.sparse_methods import Sla, Vsa

GRID, PREFIX, TOKENS = (3, 9, 10), (70, (1, 9, 10), 20), 450


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


@meshes("u3", among=["u2", "u3"])
def test_ulysses_gives_the_bits_of_one_device(mesh, random, basic_quant):
    q, k, v = random.qkv(1, TOKENS, 6, 32)
    for method in (Vsa(GRID, gate=q, tile=(4, 4, 8), prefix=PREFIX), Sla()):
        options = method.arguments() | {"quant": basic_quant}
        out = sharded(mesh, q, k, v, split=lopsided, **options).out
        assert_same_bits(out, fovea.attention(q, k, v, **options))


@meshes("r3")
def test_prefix_across_the_context(mesh, random):
    q, k, v = random.qkv(2, TOKENS, 4, 32)
    method = Vsa(GRID, gate=random.normal(*q.shape), prefix=PREFIX, reference_sparsity=0.9)
    check_sparse(mesh, method, q, k, v, split=lopsided)


def _on_rank_refused(mesh, x):
    for method in (Vsa((1, 9, 10), tile=(4, 4, 8)), Sla()):
        with pytest.raises(NotImplementedError, match=r"128 queries by .* under (ring|attn2d)"):
            fovea.parallel.attention(x, x, x, make_mesh(mesh), **method.arguments())


@meshes("r2", among=["r2", "a1x2"])
def test_wide_blocks_across_the_context_are_refused(mesh, random):
    world(ranks_of(mesh)).run(_on_rank_refused, mesh, random.normal(1, 45, 2, 32))
