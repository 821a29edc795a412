"""The accuracy guard of `fovea.accelerate`."""

import math
import re
from dataclasses import replace

import pytest
import torch

import fovea
from fovea import Clustered, Config, Sage, Sol
from fovea.config import Auto
from fovea.integrations._runtime import guard, guarded
from fovea.integrations._runtime.swap import TRACES_EACH_BLOCK

from ..support import models, reference
from ..support.models import (  # noqa: F401
    Calls,
    forward,
    inputs,
    kernels_fixture,
    kinds,
    prefer_fixture,
    slow,
    transformer,
)
from ..support.modes import error

FAST = Config("fast", min_tokens=0, dense_layers=[])

pytestmark = pytest.mark.usefixtures("prefer", "fresh_compiler")


def common_query(q, k, v):
    """All queries share a large part that no key has, and it sets their scale."""
    q[..., 0], k[..., 0] = 10 * math.sqrt(128), 0
    return q, k, v


def giant_key(q, k, v):
    """One key that every query shuns sets its neighbours' scale."""
    q[..., 0], k[..., 0] = -2, 0
    k[:, 5, :, 0] = 100 * math.sqrt(128)
    return q, k, v


def giant_scores(q, k, v):
    return 50 * q, k, v


def worst_head(out, q, k, v, **options):
    expected = reference.attention(q, k, v, **options)[0]
    return max(error(out[:, :, h], expected[:, :, h]) for h in range(q.shape[2]))


def self_rows(handle):
    rows = (row for row in handle.report() if row.role == "self")
    return {(row.phase, row.layers, row.kernel.split(" on ")[0]): row for row in rows}


@pytest.mark.parametrize(
    ("spoil", "queries", "keys"),
    [(common_query, 512, 8192), (giant_key, 77, 77), (giant_scores, 512, 8192)],
)
def test_inputs_beyond_int8_run_exact(spoil, queries, keys, random):
    qkv = spoil(*random.qkv(1, queries, 2, 128, keys=keys))
    unguarded = worst_head(fovea.attention(*qkv, quant=Sage()), *qkv)
    model = Calls()
    handle = fovea.accelerate(model)
    for _ in range(2):
        assert worst_head(*model(qkv), *qkv) < 0.005 < 0.06 < unguarded
    (row,) = handle.report()
    assert (row.kernel[:5], row.calls) == ("exact", 2)
    found = re.match(r"not 8-bit: its error was ([\d.]+), above max_quant_error, 0.06;", row.why)
    assert float(found[1]) == pytest.approx(unguarded, rel=0.3)


@pytest.mark.parametrize(("batch", "tokens", "heads"), [(1, 600, 24), (200, 8, 2), (8, 40, 8)])
def test_noise_stays_in_8_bits(batch, tokens, heads, random):
    model, qkv = Calls(), random.qkv(batch, tokens, heads, 128)
    handle = fovea.accelerate(model, Config(quant=Sage(pv="auto" if qkv[0].is_cuda else "fp8")))
    (out,) = model(qkv)
    (row,) = handle.report()
    assert row.kernel.startswith("Sage")
    assert row.error == pytest.approx(error(out, reference.attention(*qkv)[0]), rel=0.3)


@pytest.mark.parametrize("item", [0, 1])
def test_one_faint_bad_head_among_many(item, random):
    q, k, v = random.qkv(2, 300, 24, 128)
    q[item, :, 17] *= 300
    v[item, :, 17] *= 0.05
    out, expected = fovea.attention(q, k, v, quant=Sage()), reference.attention(q, k, v)[0]
    assert error(out, expected) < 0.05 < 0.06 < error(out[item, :, 17], expected[item, :, 17])
    model = Calls()
    fovea.accelerate(model)
    assert worst_head(*model((q, k, v)), q, k, v) < 0.005


@pytest.mark.parametrize("form", ["causal", "keys", "matrix", "additive", "scale", "groups"])
def test_check_sees_the_whole_call(form, random):
    """Against any other attention than the call's own, good inputs would fail too."""
    q, k, v = random.qkv(1, 700, 2, 128, kv_heads=1 if form == "groups" else 2)
    options = {
        "causal": {"is_causal": True},
        "keys": {"attn_mask": random.keep(1, 700)},
        "matrix": {"attn_mask": random.keep(700, 700)},
        "additive": {"attn_mask": random.normal(1, 2, 700, 700)},
        "scale": {"scale": 0.02},
        "groups": {"enable_gqa": True},
    }[form]
    model = Calls(2)
    handle = fovea.accelerate(model)
    model((q, k, v), (300 * q, k, v), **options)
    assert list(self_rows(handle)) == [(None, (0,), "Sage()"), (None, (1,), "exact")]


def test_limit_is_the_configs_and_kernel_fovea_has_none(random, kernels):
    model, bad = Calls(), giant_scores(*random.qkv(1, 300, 2, 128))
    for config, expected in [
        (Config("8bit", max_quant_error=5), {"int8": 1, "exact": 1}),
        (Config("8bit", kernel="fovea"), {"int8": 1}),
        (Config("8bit"), {"int8": 1, "exact": 2}),
    ]:
        fovea.accelerate(model, config)
        model(bad)
        assert kinds(kernels) == expected


@pytest.mark.cpu
def test_checks_are_rare_and_catch_a_later_change(random, kernels):
    model, good = Calls(), random.qkv(1, 64, 1, 128)
    fovea.accelerate(model)
    checked = [call for call in range(1, 201) if model(good) and "exact" in kinds(kernels)]
    assert checked == [1, 10, 37, 118, 199]
    bad = giant_key(*good)
    errors = [worst_head(*model(bad), *bad) for _ in range(82)]
    assert errors[0] > 0.06 > errors[-1]


def test_another_shape_is_checked_at_once(random):
    model, bad = Calls(), giant_scores(*random.qkv(1, 200, 1, 128))
    fovea.accelerate(model)
    model(random.qkv(1, 64, 1, 128))
    assert worst_head(*model(bad), *bad) < 0.005


@pytest.mark.parametrize("blank", [math.nan, 0])
def test_call_with_nothing_to_measure_neither_fails_nor_counts(blank, random):
    model, good = Calls(2), random.qkv(1, 200, 2, 128)
    bad, void = giant_scores(*good), (*good[:2], blank * good[2])
    handle = fovea.accelerate(model)
    model(void, void)
    assert worst_head(model(good, bad)[1], *bad) < 0.005
    assert [row.layers for row in handle.report() if "not 8-bit" in row.why] == [(1,)]


def test_nan_in_one_item_hides_nothing_in_another(random):
    model, (q, k, v) = Calls(2), random.qkv(2, 200, 2, 128)
    v[0] = math.nan
    handle = fovea.accelerate(model)
    model((q, k, v), giant_scores(q, k, v))
    assert list(self_rows(handle)) == [(None, (0,), "Sage()"), (None, (1,), "exact")]


def test_output_that_is_not_finite_fails_and_zeros_pass():
    zeros, nan = torch.zeros(1, 40, 2, 8), torch.full((1, 40, 2, 8), math.nan)
    worst = guard.worst_heads([zeros, nan, zeros + 1], zeros, 40, lambda x: x)
    assert worst == [0, math.inf, math.inf]


@pytest.mark.parametrize("queries", [1, 127, 255, 256, 300, 4608, 32760])
def test_rows_are_few_and_spread(queries):
    for turn in range(5):
        rows = range(queries)[guard.sample(queries, turn)]
        assert min(queries, 128) <= len(rows) < 384
        assert max(rows[0], queries - 1 - rows[-1]) <= queries / 100


@pytest.mark.oldest
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_compiled_layers_are_told_apart_when_one_is_skipped(backend, random):
    model, good = Calls(3), random.qkv(1, 200, 1, 128)
    bad = giant_scores(*good)
    handle = fovea.accelerate(model)
    for layer in model.layers:
        layer.compile(fullgraph=True, backend=backend)
    for calls in ((good, bad, good), (None, bad, good)):
        assert worst_head(model(*calls)[1], *bad) < 0.005
    found = {key[1:]: row.calls for key, row in self_rows(handle).items()}
    assert found == {((0, 2), "Sage()"): 3, ((1,), "exact"): 2}


def wan(device, layers=3):
    """Layer 1 is beyond 8 bits."""
    model = models.spoil(models.soften(transformer("wan", num_layers=layers)), 1)
    return model.to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)


def wan_inputs(model, timestep=0.5, grid=models.GRID):
    return inputs("wan", timestep, grid, dtype=model.dtype, device=model.device, batch=1)


@pytest.mark.oldest
@pytest.mark.parametrize("how", ["eager", "blocks", slow("whole")])
def test_wan_is_checked_in_each_phase(how, device, kernels):
    model, graphs = wan(device), []
    overrides = [{"phase": "late", "roles": "cross", "kernel": "fovea"}]
    config = Config("8bit", disabled_until_timestep=0.6, overrides=overrides)
    handle = fovea.accelerate(model, config)
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph.forward}
    if how != "eager":
        (model.compile_repeated_blocks if how == "blocks" else model.compile)(**options)
    tries = []
    for timestep in (0.9, 0.8, 0.5, 0.4):
        forward(model, wan_inputs(model, timestep))
        tries.append(kinds(kernels)["int8"])
    assert tries == [3, 2, 3, 2]
    assert len(graphs) == {"eager": 0, "blocks": 6 if TRACES_EACH_BLOCK else 2, "whole": 2}[how]
    assert list(self_rows(handle)) == [
        (phase, *row)
        for phase in ("early", "late")
        for row in (((0, 2), "Sage()"), ((1,), "exact"))
    ]


def sol_errors(model, given):
    """Each call's error in its worst head, from now on."""
    errors = []

    def watch(site):
        def call(q, k, v, *rest):
            out = site(q, k, v, *rest)
            errors.append(worst_head(out, q, k, v))
            return out

        return object.__new__(
            type("Spy", (type(site),), {"__call__": staticmethod(call), **vars(site)})
        )

    forward(model, given)
    for block in model.blocks:
        block.attn1.processor.sites = (watch(block.attn1.processor.sites[0]),)
    forward(model, given)
    return errors


@pytest.mark.parametrize(
    ("method", "auto", "amount"),
    [(Clustered(0.15), "auto", "density 0.15;"), (Sol(), Auto(Sol()), "tau 1;")],
)
def test_fast_becomes_as_dense_as_it_must(method, auto, amount, device):
    name, fast = type(method).__name__, replace(FAST, sparse=auto)
    model = models.soften(transformer("wan", num_layers=3))
    # Both keep what all the values share, so that sets the relative error.
    for block, shared in zip(model.blocks, (30, 0.05, 0), strict=True):
        block.attn1.to_v.bias.fill_(shared)
        block.attn1.to_v.weight -= block.attn1.to_v.weight.mean(1, keepdim=True)
    model.to(device, torch.bfloat16)
    given = wan_inputs(model, 0.1, (4, 16, 16))
    with fovea.accelerate(model, Config("8bit", sparse=method)):
        unguarded = sol_errors(model, given)
    limit = 0.85 * min(unguarded[1:])
    config = replace(fast, max_sparse_error=limit)
    with fovea.accelerate(model, config) as handle:
        assert max(sol_errors(model, given)) < 1.05 * limit
    first, *others = self_rows(handle).values()
    assert (first.layers, first.kernel.split()[0]) == ((0,), name)
    assert first.why.startswith(amount)
    assert others[0].why.startswith(f"denser: {name}'s error was")
    assert all(first.density < row.density < 1 and row.error <= limit for row in others)
    with fovea.accelerate(
        model, replace(fast, max_sparse_error=limit / 4, dense_layers=[0])
    ) as handle:
        forward(model, given)
    row = self_rows(handle)["late", (1, 2), "Sage()"]
    assert f"dense: {name}'s error was" in row.why


@pytest.mark.parametrize("config", [Config("8bit", sparse=Sol()), FAST])
def test_8_bits_are_checked_under_sparsity(config, device):
    model = wan(device)
    handle = fovea.accelerate(model, config)
    forward(model, wan_inputs(model, 0.1))
    rows = {layer: row for row in self_rows(handle).values() for layer in row.layers}
    assert ["Sage" in rows[layer].kernel for layer in range(3)] == [True, False, True]
    assert config is FAST or rows[1].kernel.startswith("Sol + exact")


@pytest.mark.filterwarnings("ignore:sparse is vsa, but no VSA gates")
def test_vsa_runs_as_it_is_set(device, kernels):
    model = wan(device)
    fovea.accelerate(model, Config("8bit", sparse="vsa"))
    forward(model, wan_inputs(model))
    assert kinds(kernels) == {"vsa+int8": 3, "exact": 3}


@pytest.mark.cpu
def test_capture_runs_what_was_checked_and_else_exact(device, kernels, monkeypatch):
    model = wan(device)
    handle = fovea.accelerate(model)
    forward(model, wan_inputs(model))
    kernels.clear()
    monkeypatch.setattr(fovea._torch, "can_wait", lambda: False)
    monkeypatch.setattr(guarded, "timed", None)
    for _ in range(10):
        forward(model, wan_inputs(model))
        assert kinds(kernels) == {"int8": 2, "exact": 4}
    forward(model, wan_inputs(model, grid=(1, 8, 9)))
    assert not kernels
    assert "not checked, since it first ran in graph capture" in str(handle.report())


@pytest.mark.gpu
def test_captured_graph_keeps_the_guards_choices(device):
    model = wan(device)
    given, handle = wan_inputs(model), fovea.accelerate(model)
    # The next call would be checked.
    for _ in range(9):
        expected = forward(model, given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(model, given)
    graph.replay()
    assert torch.equal(out, expected)
    assert [(key[1:], row.calls) for key, row in self_rows(handle).items()] == [
        (((0, 2), "Sage()"), 20),
        (((1,), "exact"), 10),
    ]


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["blocks", "whole"])
def test_inductors_cuda_graphs(how, device, kernels):
    model = wan(device)
    given, handle = wan_inputs(model), fovea.accelerate(model)
    stock = forward(model, given)
    handle = fovea.accelerate(model)
    options = {"fullgraph": True, "mode": "reduce-overhead"}
    (model.compile_repeated_blocks if how == "blocks" else model.compile)(**options)
    for _ in range(4):
        kernels.clear()
        torch.compiler.cudagraph_mark_step_begin()
        assert error(forward(model, given), stock) < 0.1
    # A replay does not pass through the extension.
    assert not kernels
    assert list(self_rows(handle)) == [(None, (0, 2), "Sage()"), (None, (1,), "exact")]
