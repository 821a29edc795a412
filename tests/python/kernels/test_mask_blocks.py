"""Dense masks that hide whole blocks, and leave others whole."""

import math

import pytest
import torch

import fovea

from ..support.modes import additive, assert_same_bits, check, mild, sample_rows


def _frames(queries, keys, size, device):
    """A token sees its own frame and those before it."""
    rows, columns = (torch.arange(n, device=device) // size for n in (queries, keys))
    return rows[:, None] >= columns


def _patches(random, batch, heads, queries, keys, size):
    keep = random.keep(batch, heads, -(-queries // size), -(-keys // size))
    return keep.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., :queries, :keys]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [128, 200])
def test_causal_frames(device, random, quant, size, dtype):
    keep = _frames(650, 650, size, device)
    mask = keep if dtype == torch.bool else additive(keep, dtype)
    check(*mild(*random.qkv(1, 650, 2, 128)), quant, mask=mask)


@pytest.mark.unsplit
@pytest.mark.parametrize("head_dim", [64, 256])
@pytest.mark.parametrize(("batch", "heads", "rows"), [(2, 4, 200), (1, 4, 1), (2, 1, 200)])
def test_patches_over_several_words(random, basic_quant, batch, heads, rows, head_dim):
    q, k, v = mild(*random.qkv(2, 200, 4, head_dim, keys=4200, kv_heads=2))
    check(q, k, v, basic_quant, mask=_patches(random, batch, heads, rows, 4200, 192))


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (300, 70)}, {"softcap": 3.0}])
def test_patches_beside_other_masks(random, quant, options):
    q, k, v = mild(*random.qkv(2, 330, 2, 64, keys=900))
    mask, lengths = _patches(random, 2, 2, 330, 900, 128), random.lengths(900, 411)
    check(q, k, v, quant, mask=mask, kv_lengths=lengths, **options)


@pytest.mark.parametrize("place", [(0, 0), (63, 127), (64, 128), (137, 300), (199, 332)])
def test_one_score_differs_from_its_block(device, random, place):
    q, k, v = random.qkv(1, 200, 2, 64, keys=333)
    k[:, place[1]] = 2 * q[:, place[0]]  # It would take most of the row's weight.
    one = torch.zeros(200, 333, dtype=torch.bool, device=device)
    one[place] = True
    for mask in (one, ~one, additive(one), additive(~one, drop=-20)):
        check(q, k, v, None, mask=mask)


def test_a_finite_mask_hides_no_block(device, random):
    """A row whose every key has the least bias is an even average."""
    q, k, v = random.qkv(1, 256, 2, 64, keys=384)
    mask = additive(_frames(256, 384, 128, device), drop=torch.finfo(torch.bfloat16).min)
    mask[:128, :128] = mask[0, -1]
    check(q, k, v + 1, None, mask=mask, rows=torch.arange(128, 256))
    out = fovea.attention(q, k, v + 1, mask=mask)[:, :128].float()
    assert torch.allclose(out, (v + 1).float().mean(1, keepdim=True), atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "sm80"])
def test_hidden_blocks_are_not_read(device, random, backend):
    q, k, v = random.qkv(1, 256, 2, 128, keys=1024)
    keep = (torch.arange(1024, device=device) // 256 % 2 == 0).expand(256, -1).contiguous()
    expected = fovea.attention(q, k, v, mask=keep, backend=backend)
    v[:, ~keep[0]] = math.nan
    assert_same_bits(fovea.attention(q, k, v, mask=keep, backend=backend), expected)


@pytest.mark.gpu
def test_long(device, random, basic_quant):
    """Thread blocks then leave after each tile."""
    q, k, v = random.qkv(1, 8300, 6, 128)
    check(q, k, v, basic_quant, mask=_frames(8300, 8300, 1100, device), rows=sample_rows(8300))
