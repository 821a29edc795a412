"""Clustered attention across ranks. A head's order needs all of its tokens on one rank."""

import pytest
import torch

import fovea
from fovea import Clustered

from ..support.modes import Random, assert_same_bits
from ..support.ranks import world
from ..support.sharded import ULYSSES_ONLY, lopsided, make_mesh, meshes, ranks_of, sharded


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


@meshes("u3", among=ULYSSES_ONLY)
def test_cross_attention_gives_the_bits_of_one_device(mesh, random, basic_quant):
    q, k, v = random.qkv(2, 450, 6, 32, keys=700, kv_heads=3)
    options = {
        "sparse": Clustered(0.3, [(0, 20), (140, 160)]),
        "quant": basic_quant,
        "kv_lengths": random.lengths(700, 333),
        "return_lse": True,
    }
    result = sharded(mesh, q, k, v, split=lopsided, scheme="mesh", **options)
    out, lse = fovea.attention(q, k, v, **options)
    assert result.scheme == "ulysses"
    assert_same_bits(result.out, out)
    assert_same_bits(result.lse, lse)


def _on_rank_refused(mesh, x):
    with pytest.raises(NotImplementedError, match=r"sparse is Clustered.* under (ring|attn2d)"):
        fovea.parallel.attention(x, x, x, make_mesh(mesh), sparse=Clustered())


@meshes("r2", among=["r2", "a1x2", "a2x1", "u2r2"])
def test_split_context_is_refused_by_name(mesh, random):
    world(ranks_of(mesh)).run(_on_rank_refused, mesh, random.normal(1, 200, 2, 32))
