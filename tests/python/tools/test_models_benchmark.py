"""benchmarks/models.py, at a tiny size."""

import importlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from fovea.integrations._runtime.local import Local
from fovea.integrations._runtime.site import Site

from ..support.models import diffusers, kernels_fixture, kinds, prefer_fixture  # noqa: F401

ROOT = Path(__file__).parents[3]
#: Wan 1.3B's eager rows, as the first release saved them.
STORED = Path(__file__).parent / "data/models-v1.json"
WAN = ("--models", "wan-1.3b", "--modes", "eager")

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    return importlib.import_module("models")


@pytest.fixture
def run(script, tmp_path):
    def run(*arguments):
        common = ["--tiny", "--device", "cpu", "--backend", "eager", "-o", tmp_path / "a.json"]
        status = script.main(list(map(str, [*common, *arguments])))
        return status, json.loads((tmp_path / "a.json").read_text())["results"]

    return run


@pytest.fixture
def page(tmp_path):
    return Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))


@pytest.fixture
def fp8_on_the_cpu(monkeypatch):
    """torchao asks for a GPU, though its arithmetic runs here too."""
    api = pytest.importorskip("torchao.quantization.quant_api")
    monkeypatch.setattr(api, "_check_hardware_support", lambda _: None)


def table(page, name):
    """The cells of each row below the header."""
    block = re.search(f"figures: {name} -->(.*?)<!--", page.read_text(), re.DOTALL)[1]
    return [[x.strip() for x in row.split("|")[1:-1]] for row in block.strip().splitlines()[2:]]


def test_report_and_chart(run, tmp_path, kernels):
    status, (stock, vsa, clustered) = run(*WAN, "--layers", 1, "--configs", "vsa", "clustered:0.4")
    assert (status, stock["config"], stock["attention"], stock["speedup"]) == (0, "stock", [], 1)
    assert vsa["speedup"] == stock["ms"] / vsa["ms"]
    assert (vsa["layers"], vsa["all_layers"], vsa["gate_bytes"]) == (1, 30, 2 * 256 * 257)
    assert kinds(kernels)["vsa+int8"] == vsa["attention"][0]["calls"]
    assert clustered["attention"][0]["density"] == 0.4
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_generation_is_summed_from_each_phase(run, page):
    status, (stock, fast) = run(*WAN, "--configs", "fast-sparse", "--sum", 10, "--page", page)
    total = 2 * fast["sum"]["early_ms"] + 8 * fast["ms"]
    assert (status, fast["sum"]["ms"]) == (0, pytest.approx(total))
    assert fast["sum"]["speedup"] == pytest.approx(10 * stock["ms"] / total)
    sparse = [(row["phase"], row["layers"]) for row in fast["attention"] if row["density"] < 1]
    assert sparse == [("late", [1])]
    ((*_, steps, _, speedup),) = table(page, "generations")
    assert (steps, speedup) == ("10, summed", f"{fast['sum']['speedup']:.2f}")


def test_generation_that_is_run_counts_its_steps(run):
    status, (_, fast) = run(*WAN, "--configs", "fast-sparse", "--denoise", 5)
    (sparse,) = [row for row in fast["attention"] if row["density"] < 1]
    # Four steps with guidance, and the warm-up.
    assert (status, sparse["calls"]) == (0, 2 * 4 + 1)


def test_fp8_is_measured_against_stock_without_it(run, fp8_on_the_cpu):
    status, (stock, fp8) = run(*WAN, "--layers", 1, "--configs", "stock+fp8")
    assert (status, fp8["config"], fp8["speedup"]) == (0, "stock+fp8", stock["ms"] / fp8["ms"])
    assert 0.99 < fp8["cosine"] < 0.99999
    assert torch.get_float32_matmul_precision() == "highest"


def test_guards_share(run, prefer, monkeypatch):
    errors = Local.errors
    monkeypatch.setattr(Local, "errors", lambda *given: time.sleep(0.3) or errors(*given))
    status, (result,) = run(*WAN, "--layers", 1, "--denoise", 5, "--configs", "8bit", "--guard")
    assert (status, result["guard_checks"]) == (0, 2)
    assert 300 < result["guard_ms"] < result["ms"]


def test_stored_report_opens_and_a_later_one_replaces_a_result(run, tmp_path, page):
    report = json.loads(STORED.read_text())
    first, second, *rest = report["results"]
    second |= {"speedup": 0.5, "passed": False}
    (tmp_path / "b.json").write_text(json.dumps(report | {"results": [second]}))
    joined = run("--redraw", STORED, tmp_path / "b.json", "--page", page)
    assert joined == (0, [first, second, *rest])
    assert (tmp_path / "a.png").stat().st_size > 10_000
    assert table(page, "presets")[0][2:] == ["640 ms, 4.2 GiB", "0.50 **wrong**"]
    assert table(page, "generations")[0][2:] == ["50, run", "64.3 s, 4.3 GiB", "1.65"]


def test_a_model_that_cannot_run_spares_the_others(run, script, monkeypatch, capsys):
    monkeypatch.setitem(script.MODELS["flux1"].settings, "no_such_setting", 1)
    status, results = run("--models", "flux1", *WAN[1:], "--layers", 1, "--configs", "stock")
    assert (status, [each["model"] for each in results]) == (1, ["wan-1.3b"])
    assert "flux1 could not be run" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sparse", "clustered:1.5", "clustered:0.0", "sol:0.1", "+fp8"])
def test_unknown_config_is_refused(name, run, capsys):
    with pytest.raises(SystemExit):
        run("--configs", name)
    assert "is no config; use one of" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_wrong_result_fails(run, monkeypatch):
    monkeypatch.setattr(Site, "__call__", lambda _, q, *rest: 9 * q)
    status, results = run("--models", "flux1", "--modes", "eager", "--configs", "8bit")
    assert (status, [each["passed"] for each in results]) == (1, [True, False])


@pytest.mark.exhaustive
def test_published_suites_cover_every_model(run, script, page, fp8_on_the_cpu):
    status, results = run("--suites", *script.SUITES, "--page", page)
    assert (status, {each["model"] for each in results}) == (0, set(script.MODELS))
    assert [len(table(page, name)) for name in ("presets", "methods")] == [len(script.MODELS), 1]


@pytest.mark.exhaustive
def test_every_mode(run):
    models = ("--models", "wan-1.3b", "wan-14b", "flux1", "flux2", "ltx2", "h3")
    status, results = run(*models, "--configs", "8bit", "sol")
    assert (status, len(results)) == (0, 36)
    status, results = run("--models", "wan-1.3b", "--denoise", 2, "--configs", "8bit", "sol")
    assert (status, len(results)) == (0, 6)
