"""Sparse attention in a model that has several exact ranges, padding, or a cached prefix."""

import math

import pytest
import torch
from torch import nn

import fovea
from fovea import Clustered, Config, Sol
from fovea.integrations import Adapter, TokenLayout, register

from ..support.models import kernels_fixture, kinds, registry_fixture  # noqa: F401
from ..support.modes import error

pytestmark = pytest.mark.usefixtures("kernels", "registry")

TOKENS = 640


class Attention(nn.Module):
    def forward(self, q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


class Joint(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()

    def forward(self, q, k, v, layout, mask=None):
        return self.attn(q, k, v, mask)


class JointAdapter(Adapter):
    models = (Joint,)

    def layout(self, inputs):
        return inputs["layout"]


def tensors(device):
    qkv = torch.randn(3, 2, TOKENS, 2, 64, generator=torch.Generator().manual_seed(0))
    return qkv.to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)


def run(sparse, *arguments, kernel="fovea"):
    register(JointAdapter)
    with torch.no_grad(), fovea.accelerate(model := Joint(), Config(sparse=sparse, kernel=kernel)):
        return model(*arguments)


def exact(q, k, v, mask=None):
    return Attention()(q.double(), k.double(), v.double(), mask)


def is_exact(out, expected):
    return error(out, expected) < (1e-5 if out.is_cpu else 0.005)


def test_sink_has_one_spelling():
    assert TokenLayout(9, sink=[2, 2]).sink == (2, 2)
    assert TokenLayout(9, sink=[[0, 0], [2, 4]]) == TokenLayout(9, sink=(2, 4))
    assert TokenLayout(9, sink=[(3, 3)]) == TokenLayout(9, sink=[]) == TokenLayout(9)
    assert TokenLayout(9).sink_ranges == ()
    assert TokenLayout(9, sink=(2, 4)).sink_ranges == ((2, 4),)
    touching = TokenLayout(9, (1, 2, 2), [(0, 1), (1, 3), (7, 9)])
    assert touching.sink == touching.sink_ranges == ((0, 1), (1, 3), (7, 9))


@pytest.mark.parametrize("sink", [[(4, 6), (0, 2)], [(0, 3), (2, 5)], [(0, 1), (8, 10)], (-1, 2)])
def test_bad_sink(sink):
    with pytest.raises(ValueError, match="sink is"):
        TokenLayout(9, sink=sink)


@pytest.mark.parametrize("sparse", [Clustered(0.2), Sol(3.0, token_order="hilbert")])
@pytest.mark.parametrize("count", [3, 11])
def test_every_range_is_exact(sparse, count, device):
    (q, k, v), sink = tensors(device), [(i * i + 4 * i, i * i + 4 * i + 4) for i in range(count)]
    out = run(sparse, q, k, v, TokenLayout(TOKENS, (1, 4, TOKENS // 4 - count), sink))
    rows, expected = [row for start, stop in sink for row in range(start, stop)], exact(q, k, v)
    assert is_exact(out[:, rows], expected[:, rows])
    assert error(out, expected) > 0.1


def test_cached_prefix_is_a_sink_of_keys(device):
    q, k, v = tensors(device)
    out = run(Clustered(0.2), q[:, 100:], k, v, TokenLayout(TOKENS, sink=(0, 100)))
    assert torch.equal(out, fovea.attention(q[:, 100:], k, v, sparse=Clustered(0.2, (0, 100))))


SPELLINGS = {
    "-inf": lambda keys, like: torch.where(keys, 0, -math.inf).to(like),
    "-10000": lambda keys, like: torch.where(keys, 0, -1e4).bfloat16().to(like),
    "each head": lambda keys, _: keys.repeat(1, 2, 1, 1),
    "outer product": lambda keys, _: keys & keys.mT,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_padding_runs_sparse(spelling, device):
    (q, k, v), sink = tensors(device), (540, TOKENS)
    real = (torch.arange(TOKENS) < torch.tensor([[560], [600]])).to(device)
    keys = real[:, None, None]
    out = run(Clustered(0.2), q, k, v, TokenLayout(TOKENS, sink=sink), SPELLINGS[spelling](keys, q))
    expected = fovea.attention(q, k, v, mask=keys, sparse=Clustered(0.2, sink))
    assert torch.equal(out[:, :540], expected[:, :540])
    assert is_exact(out[real], expected[real])
    assert out.isfinite().all()


@pytest.mark.filterwarnings("ignore:fovea changed no attention call")
@pytest.mark.parametrize(("hidden", "start"), [(-2.0, 600), (-1e4, 0)])
def test_mask_that_hides_nothing_is_not_made_boolean(hidden, start, kernels):
    q, k, v = tensors(torch.device("cpu"))
    mask = torch.where(torch.arange(TOKENS) < start, 0, hidden)[None, None, None]
    with pytest.warns(UserWarning, match="Clustered is not used: mask is additive"):
        out = run(Clustered(0.2), q, k, v, TokenLayout(TOKENS), mask, kernel="auto")
    assert error(out, exact(q, k, v, mask.double())) < 1e-3
    assert "clustered" not in kinds(kernels)
