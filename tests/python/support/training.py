"""A model's gradients, and a record of which kernels made them."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fovea import _core
from fovea.integrations._runtime import training


def loss_of(model, given):
    """Of every output, with unequal weights."""
    out = torch.cat([x.flatten() for x in model(**given)]).float()
    return (out * torch.arange(len(out), device=out.device).sin()).square().mean()


def collect(model):
    """All of the parameters' gradients as one vector, which it takes from them."""
    trained = [x for x in model.parameters() if x.requires_grad]
    parts = [torch.zeros_like(x) if x.grad is None else x.grad for x in trained]
    model.zero_grad()
    return torch.cat([x.flatten().float() for x in parts])


def gradients(model, given):
    loss_of(model, given).backward()
    return collect(model)


def use_checkpoints(model, kind):
    """`kind` is "reentrant", "plain" or None."""
    if kind is not None:
        function = functools.partial(checkpoint, use_reentrant=kind == "reentrant")
        model.enable_gradient_checkpointing(function)
    return model


@pytest.fixture(name="backwards")
def backwards_fixture(monkeypatch):
    """The name of each backward kernel that the extension runs. No race is remembered."""
    ran, backward = [], _core.backward

    def spy(plan, *rest):
        ran.append(plan.kernel)
        return backward(plan, *rest)

    monkeypatch.setattr(_core, "backward", spy)
    training._time_once.cache_clear()
    yield ran
    training._time_once.cache_clear()
