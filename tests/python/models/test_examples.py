"""The Python programs in examples/."""

import ast
import importlib
import runpy
from pathlib import Path

import pytest
import torch

import fovea
from fovea.integrations._runtime.site import Site

from ..support import reference, sparse_reference
from ..support.models import kernels_fixture, registry_fixture  # noqa: F401
from ..support.modes import error

EXAMPLES = Path(__file__).parents[3] / "examples"

pytestmark = pytest.mark.usefixtures("kernels", "registry")


@pytest.mark.parametrize("name", ["router.py", "adapter.py"])
def test_is_short_and_uses_only_public_names(name):
    text = (EXAMPLES / name).read_text()
    assert len(text.splitlines()) < 60
    used = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fovea"):
            used |= {(node.module, each.name) for each in node.names}
        elif isinstance(node, ast.Import):
            assert not any("._" in each.name for each in node.names)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            if ast.unparse(node.value) == "fovea":
                used.add(("fovea", node.attr))
    assert ("fovea", "accelerate") in used
    for module, public in used:
        assert "._" not in module
        assert public in importlib.import_module(module).__all__


@pytest.fixture
def run(device, monkeypatch):
    """Gives an example's report, and the Q, K, V and result of each of its self-attentions."""
    calls, attend = [], Site.__call__

    def spy(site, q, k, v, *rest):
        out = attend(site, q, k, v, *rest)
        if site.place.role == "self":
            assert q.device.type == device.type
            calls.append((q, k, v, out))
        return out

    monkeypatch.setattr(Site, "__call__", spy)
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name):
        with torch.random.fork_rng([]):
            names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return names, [row for row in names["handle"].report() if row.role == "self"], calls

    return run


def check(out, expected, dense):
    """It is what the routes give, and that is far from dense attention."""
    wrong = error(out, expected)
    assert wrong < (1e-5 if out.dtype == torch.float32 else 0.005)
    assert expected is dense or error(expected, dense) > 5 * wrong


def test_router(run, capsys):
    names, rows, calls = run("router.py")
    assert "top_blocks + exact" in capsys.readouterr().out
    assert [(row.layers, row.calls, row.density) for row in rows if "top_" in row.kernel] == [
        ((1,), 2, 0.25)
    ]
    assert len(calls) == 6
    for index, (q, k, v, out) in enumerate(calls):
        (step, layer), dense = divmod(index, 2), reference.attention(q, k, v)[0]
        if step == 0 or layer == 0:
            check(out, dense, dense)
            continue
        pattern = names["top_blocks"](q, k, type("Context", (), {"step": step}))
        routes = fovea.route(q, k, pattern)
        means = (x.double().unflatten(1, (16, 64)).mean(2).transpose(1, 2) for x in (q, k))
        scores = next(means) @ next(means).mT
        itself = torch.eye(16, dtype=torch.bool, device=q.device)
        assert routes[..., itself].all()
        worst_kept = scores.masked_fill(~routes | itself, torch.inf).amin(-1)
        best_dropped = scores.masked_fill(routes, -torch.inf).amax(-1)
        assert (worst_kept > best_dropped - 2 * torch.finfo(q.dtype).eps * scores.abs().max()).all()
        check(out, sparse_reference.pattern_attention(q, k, v, routes)[0], dense)


def test_adapter(run):
    _, (early, late), calls = run("adapter.py")
    assert (early.phase, early.density, late.phase, late.layers) == ("early", 1, "late", (0, 1))
    assert late.kernel.startswith("Sol + ")
    assert late.density < 0.6
    grid, sink = (4, 16, 16), (0, 40)
    assert len(calls) == 4
    for index, (q, k, v, out) in enumerate(calls):
        expected = dense = reference.attention(q, k, v)[0]
        if index >= 2:
            routes = fovea.route(q, k, fovea.Sol(sink=sink, token_order="hilbert"), grid=grid)
            blocks = sparse_reference.sol_blocks(q.shape[1], q.device, "hilbert", grid, sink)
            expected = sparse_reference.sol_attention(q, k, v, routes, blocks)[0]
        check(out, expected, dense)
        text = dense[:, :40]
        check(out[:, :40], text, text)
