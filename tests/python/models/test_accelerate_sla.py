"""SLA under `fovea.accelerate`."""

import warnings

import pytest

import fovea
from fovea import Config, Sla

from ..support.models import forward, inputs, replace_dispatch, transformer
from ..support.modes import error


@pytest.mark.parametrize("variant", ["wan", "flux"])
def test_every_self_attention_is_routed_and_no_gates_are_missed(variant, monkeypatch):
    model, given, sparse = transformer(variant), inputs(variant, batch=1), Sla(0.5, (64, 64))
    dense = forward(model, given)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?i).*(gates|sla)")
        with fovea.accelerate(model, Config(sparse=sparse)):
            out = forward(model, given)
    replace_dispatch(monkeypatch, model, lambda *x: fovea.attention(*x, sparse=sparse))
    assert error(out, forward(model, given)) < 2e-6 < 1e-3 < error(out, dense)
