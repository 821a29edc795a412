"""Hopper's thread blocks share a tile's rows: in teams from 4,096 queries, and in a last round."""

import math

import pytest
import torch

import fovea

from ..support import sparse_methods
from ..support.modes import assert_same_bits, check, mild

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("head_dim", [64, 128])
def test_every_size_of_a_partial_tile(random, quant, head_dim):
    """A team's tile has six blocks of queries."""
    for queries in range(4096 + 7, 4096 + 6 * 64, 64):
        inputs = mild(*random.qkv(2, queries, 4, head_dim, keys=450, kv_heads=2))
        check(*inputs, quant, label=f"{queries} queries:")


@pytest.mark.parametrize("queries", [190, 4100])
def test_bits_do_not_depend_on_the_last_round(random, basic_quant, queries):
    """On 132 multiprocessors, these heads leave its tiles to three, to two and to one each."""
    counts = [133, 190, 250] if queries == 190 else [7, 9, 11]
    inputs = mild(*random.qkv(1, queries, counts[-1], 128, keys=300))
    whole = check(*inputs, basic_quant)
    for heads in counts[:-1]:
        part = fovea.attention(*(x[:, :, :heads] for x in inputs), quant=basic_quant)
        assert_same_bits(part, whole[:, :, :heads])


@pytest.mark.parametrize("share", [0.9, 0.995])
def test_dropped_keys_reach_neither_member(random, quant, share):
    """With few dropped, whole steps and others follow one another in each stage."""
    q, k, v = mild(*random.qkv(3, 4100, 3, 128, keys=1001))
    keep, lengths = random.keep(3, 1, 1, 1001, share=share), random.lengths(1001, 0, 530)
    options = {"mask": keep, "kv_lengths": lengths}
    expected = check(q, k, v, quant, **options)
    dropped = ~keep[:, 0, 0] | (torch.arange(1001, device=q.device) >= lengths[:, None])
    k[dropped] = v[dropped] = math.nan
    assert_same_bits(fovea.attention(q, k, v, quant=quant, **options), expected)


def test_biases_and_sinks(random, quant):
    q, k, v = mild(*random.qkv(1, 4100, 7, 64, keys=700))
    sinks = random.normal(7, mean=6, dtype=torch.float32)
    check(q, k, v, quant, mask=random.normal(1, 1, 1, 700, std=0.5), sinks=sinks)


def test_members_skip_different_steps(random, basic_quant):
    q, k, v = mild(*random.qkv(1, 4100, 7, 128, keys=1024))
    # Every other run of 192 queries scores the later keys far below the first 128.
    q[..., 0] = 12 * (torch.arange(4100, device=q.device) // 192 % 2)[:, None]
    k[..., 0] = -12 * (torch.arange(1024, device=q.device) >= 128)[:, None]
    method = sparse_methods.Skip(10.0)
    _, routes = sparse_methods.check(method, q, k, v, basic_quant, gauss=False)
    assert 0.5 < routes.float().mean() < 0.9
