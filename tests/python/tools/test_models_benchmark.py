"""benchmarks/models.py, at a tiny size."""

import json
import runpy
import time
from pathlib import Path

import pytest

from fovea.integrations._runtime.local import Local
from fovea.integrations._runtime.site import Site

from ..support.models import kernels_fixture, kinds, prefer_fixture  # noqa: F401

SCRIPT = Path(__file__).parents[3] / "benchmarks/models.py"

pytestmark = pytest.mark.usefixtures("kernels")


def run(folder, *arguments):
    common = ["--tiny", "--device", "cpu", "--backend", "eager", "-o", str(folder / "a.json")]
    status = runpy.run_path(SCRIPT)["main"]([*common, *map(str, arguments)])
    return status, json.loads((folder / "a.json").read_text())["results"]


def test_report_and_chart(tmp_path, kernels):
    options = ("--models", "wan-1.3b", "--modes", "eager", "--layers", 1)
    status, (stock, vsa) = run(tmp_path, *options, "--configs", "vsa")
    assert (status, stock["config"], stock["attention"], stock["speedup"]) == (0, "stock", [], 1)
    assert vsa["speedup"] == stock["ms"] / vsa["ms"]
    assert (vsa["layers"], vsa["all_layers"], vsa["gate_bytes"]) == (1, 30, 2 * 256 * 257)
    assert kinds(kernels)["vsa+int8"] == vsa["attention"][0]["calls"]
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_guards_share(tmp_path, prefer, monkeypatch):
    errors = Local.errors
    monkeypatch.setattr(Local, "errors", lambda *given: time.sleep(0.3) or errors(*given))
    options = ("--models", "wan-1.3b", "--layers", 1, "--denoise", 5, "--configs", "8bit")
    status, (result,) = run(tmp_path, *options, "--guard")
    assert (status, result["guard_checks"]) == (0, 2)
    assert 300 < result["guard_ms"] < result["ms"]


def test_a_later_report_replaces_a_result(tmp_path):
    published = SCRIPT.parents[1] / "docs/speed-models.json"
    report = json.loads(published.read_text())
    first, second, *rest = report["results"]
    second |= {"speedup": 0.5, "passed": False}
    (tmp_path / "b.json").write_text(json.dumps(report | {"results": [second]}))
    assert run(tmp_path, "--redraw", published, tmp_path / "b.json") == (0, [first, second, *rest])
    assert (tmp_path / "a.png").stat().st_size > 10_000


@pytest.mark.exhaustive
def test_wrong_result_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(Site, "__call__", lambda _, q, *rest: 9 * q)
    status, results = run(tmp_path, "--models", "flux1", "--modes", "eager", "--configs", "8bit")
    assert (status, [each["passed"] for each in results]) == (1, [True, False])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "count"), [((), 30), (("--models", "wan-1.3b", "--denoise", 2), 6)]
)
def test_every_model_and_mode(options, count, tmp_path):
    status, results = run(tmp_path, "--configs", "8bit", "sol", *options)
    assert (status, len(results)) == (0, count)
    (tmp_path / "a.png").unlink()
    run(tmp_path, "--redraw", tmp_path / "a.json")
    assert (tmp_path / "a.png").exists()
