"""Dense attention under every scheme, against float64 on the whole sequence."""

import math

import pytest
import torch

import fovea

from ..support.modes import MAIN_MODES, MODES, Random, additive, assert_same_bits
from ..support.sharded import (
    KINDS,
    MESHES,
    ULYSSES_ONLY,
    check,
    lopsided,
    meshes,
    ranks_of,
    sharded,
)


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


@meshes(*MESHES)
def test_self_attention(mesh, random, basic_quant):
    check(mesh, *random.qkv(2, 200, 8, 32), basic_quant)


@meshes(*KINDS, "u2a2x2")
def test_cross_attention_on_uneven_and_empty_shards(mesh, random, basic_quant):
    q, k, v = random.qkv(2, 77, 4, 64, keys=333)
    check(mesh, q, k, v, basic_quant, split=lopsided, given=False, scale=0.1)


@meshes("u2r2")
@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("keys", [300, 190])
def test_every_recipe(mesh, random, mode, keys):
    check(mesh, *random.qkv(1, 300, 4, 64, keys=keys), MODES[mode])


@meshes("u3", "u2r2")
@pytest.mark.parametrize("keys", [150, 40])
def test_all_gather(mesh, random, basic_quant, keys):
    q, k, v = random.qkv(2, 150, 4, 32, keys=keys, kv_heads=2)
    check(mesh, q, k, v, basic_quant, scheme="all_gather", split=lopsided)


@meshes("u4", "u2r2")
@pytest.mark.parametrize(("keys", "kv_heads"), [(130, 4), (130, 1), (300, 4)])
def test_async_ulysses_gives_the_same_bits(mesh, random, keys, kv_heads):
    q, k, v = random.qkv(2, 130, 4, 32, keys=keys, kv_heads=kv_heads)
    overlapped = check(mesh, q, k, v, callables=True, split=lopsided)
    assert_same_bits(overlapped.out, sharded(mesh, q, k, v, scheme="mesh", split=lopsided).out)


@meshes("u2", among=ULYSSES_ONLY)
def test_ulysses_gives_the_bits_of_one_device(mesh, random, basic_quant):
    q, k, v = random.qkv(2, 257, 8, 64)
    result = sharded(mesh, q, k, v, quant=basic_quant)
    assert_same_bits(result.out, fovea.attention(q, k, v, quant=basic_quant))


@meshes("u8", "u3", "u2a2x2")
@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 12), (5, 5), (1, 1), (12, 2), (6, 3), (7, 1)])
def test_any_head_counts(mesh, random, heads, kv_heads):
    result = check(mesh, *random.qkv(2, 90, heads, 16, kv_heads=kv_heads))
    members = result.plans[: MESHES[mesh].get("ulysses", 1)]
    assert [head for plan in members for head in plan.heads] == list(range(heads))


@meshes(*KINDS)
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float16, 33), (torch.float32, 7)], ids=str)
def test_heads_first_and_odd_head_sizes(mesh, random, dtype, head_dim):
    q, k, v = (x.transpose(1, 2).contiguous() for x in random.qkv(2, 70, 3, head_dim, dtype=dtype))
    check(mesh, q, k, v, layout="HND", callables=True)


@meshes(*KINDS)
@pytest.mark.parametrize("form", ["boolean", "additive", "expanded", "lengths", "both"])
def test_key_padding(mesh, random, basic_quant, form):
    q, k, v = random.qkv(3, 60, 4, 64, keys=512)
    lengths = random.lengths(77, 300, 0)
    keep = (torch.arange(512) < lengths[:, None])[:, None, None]
    k[~keep[:, 0, 0]] = v[~keep[:, 0, 0]] = math.nan
    options = {
        "boolean": {"mask": keep},
        "additive": {"mask": additive(keep) + random.normal(3, 1, 1, 512)},
        "expanded": {"mask": keep.expand(3, 4, 60, 512)},
        "lengths": {"kv_lengths": lengths},
        "both": {"kv_lengths": lengths, "mask": random.keep(512)},
    }[form]
    check(mesh, q, k, v, basic_quant, split=lopsided, **options)


@meshes(*KINDS)
def test_length_out_of_range_gives_nan(mesh, random, basic_quant):
    q, k, v = random.qkv(3, 40, 4, 32)
    options = {"kv_lengths": random.lengths(41, 40, -1), "quant": basic_quant}
    out = sharded(mesh, q, k, v, scheme="mesh", **options).out
    assert out[0].isnan().all() and out[1].isfinite().all() and out[2].isnan().all()


@meshes(*KINDS)
@pytest.mark.parametrize("shape", [(2, 4, 90, 150), (90, 150), (4, 1, 150), (2, 1, 90, 1)], ids=str)
def test_mask_over_the_whole_call(mesh, random, basic_quant, shape):
    q, k, v = random.qkv(2, 90, 4, 32, keys=150, kv_heads=2)
    check(mesh, q, k, v, basic_quant, mask=random.keep(*shape), split=lopsided)


@meshes("u3", among=ULYSSES_ONLY)
def test_causal_under_ulysses(mesh, random, basic_quant):
    q, k, v = random.qkv(2, 150, 6, 32, keys=200, kv_heads=1)
    options = {"causal": True, "kv_lengths": random.lengths(200, 170)}
    assert check(mesh, q, k, v, basic_quant, scheme="auto", **options).scheme == "ulysses"


@meshes(*KINDS)
@pytest.mark.parametrize("scheme", ["mesh", "all_gather"])
def test_replicated_text_counts_once(mesh, random, basic_quant, scheme):
    q, k, v = random.qkv(2, 100, 4, 64, kv_heads=2)
    text = {name: random.normal(2, 51, 2, 64) for name in ("replicated_k", "replicated_v")}
    mask = torch.ones(2, 1, 1, 151, dtype=torch.bool)
    mask[1, ..., 20:51] = False
    options = {"mask": mask, "kv_lengths": random.lengths(140, 151), "split": lopsided}
    result = check(mesh, q, k, v, basic_quant, scheme=scheme, **text, **options)
    plain = sharded(mesh, q, k, v, scheme=scheme, split=lopsided, return_lse=True)
    assert basic_quant or [*map(sum, result.sent)] == [*map(sum, plain.sent)]


@meshes("u2r2")
@pytest.mark.parametrize("given", [True, False])
def test_replicated_keys_alone_need_no_exchange(mesh, random, basic_quant, given):
    q, k, v = random.qkv(2, 100, 4, 64, keys=77)
    options = {"replicated_k": k, "replicated_v": v, "mask": random.keep(2, 1, 1, 77)}
    result = check(mesh, q, None, None, basic_quant, scheme="auto", given=given, **options)
    assert (result.scheme, result.sent) == ("local", ([],) * ranks_of(mesh))


@meshes(*KINDS)
@pytest.mark.parametrize("shape", [(1, 0, 2, 5), (1, 5, 2, 0), (0, 5, 2, 5)], ids=str)
def test_empty_calls(mesh, random, basic_quant, shape):
    batch, queries, heads, keys = shape
    q, k, v = random.qkv(batch, queries, heads, 16, keys=keys)
    result = sharded(mesh, q, k, v, quant=basic_quant, scheme="mesh", return_lse=True)
    assert result.out.shape == q.shape and (result.out == 0).all()
    assert result.lse.shape == (batch, heads, queries) and (result.lse == -math.inf).all()
