"""fovea is for inference: a forward pass always works, and a backward pass always raises."""

import pytest
import torch
from torch.autograd import forward_ad

import fovea

from ..support.modes import assert_same_bits, check


def _staged(q, k, v, mask):
    return fovea.attend(q, fovea.prepare(k, v, mask=mask))


ROUTES = {
    "output": lambda q, k, v, mask: fovea.attention(q, k, v, mask=mask),
    "lse": lambda q, k, v, mask: fovea.attention(q, k, v, mask=mask, return_lse=True)[1],
    "out": lambda q, k, v, mask: fovea.attention(q, k, v, mask=mask, out=torch.empty_like(q)),
    "attend": lambda *inputs: _staged(*inputs)[0],
    "merge": lambda *inputs: fovea.merge(*zip(_staged(*inputs), strict=True))[0],
}


@pytest.mark.oldest
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("trained", range(4), ids=["q", "k", "v", "mask"])
def test_backward_raises(random, route, trained):
    inputs = [*random.qkv(1, 20, 2, 64), random.normal(20)]
    expected = ROUTES[route](*inputs)
    inputs[trained].requires_grad_()
    result = ROUTES[route](*inputs)
    assert_same_bits(result.detach(), expected)
    # With another path to the input, a dropped gradient would pass unnoticed.
    with pytest.raises(NotImplementedError, match="inference"):
        (result.sum() + inputs[trained].sum()).backward()


def test_backward_beside_fovea_works(random):
    q, k, v = random.qkv(1, 20, 2, 64)
    weight = torch.ones_like(q, requires_grad=True)
    out = fovea.attention(q, k, v)
    (out * weight).sum().backward()
    assert_same_bits(weight.grad, out)


def test_writing_to_out_is_seen_by_autograd(random):
    q, k, v = random.qkv(1, 20, 2, 64)
    saved = torch.ones_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * saved).sum()
    fovea.attention(q, k, v, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_forward_gradient_raises():
    x = torch.ones(1, 4, 1, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="inference"):
        fovea.attention(x, forward_ad.make_dual(x, x), x)


@pytest.mark.parametrize("context", ["no_grad", "inference_mode", "autocast"])
def test_contexts(device, random, basic_quant, context):
    q, k, v = random.qkv(1, 100, 2, 64)
    expected = check(q, k, v, basic_quant)
    arguments = (device.type, torch.float16) if context == "autocast" else ()
    with getattr(torch, context)(*arguments):
        for query in (q.clone(), torch.nn.Parameter(q)):
            for out in (None, torch.empty_like(q)):
                result = fovea.attention(query, k, v, quant=basic_quant, out=out)
                assert_same_bits(result.detach(), expected)
