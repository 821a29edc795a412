"""benchmarks/figures.py, at a tiny size, and the pages that it wrote."""

import importlib
import json
import re
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fovea
from fovea._measure import timing
from fovea._measure.problem import Problem
from fovea._measure.workloads import Workload

from ..support.gradients import skip_without_backward
from ..support.modes import why_no_fp8

ROOT = Path(__file__).parents[3]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    for name in ("flash_attn_interface", "flash_attn_3", "sageattention"):
        monkeypatch.setitem(sys.modules, name, None)
    return importlib.import_module("figures")


@pytest.fixture
def run(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda flags: script.main(flags.split())


def saved(path="docs/figures.json"):
    return json.loads(Path(path).read_text())


def block(name, page="docs/performance.md"):
    return re.search(f"figures: {name} -->(.*?)<!--", Path(page).read_text(), re.DOTALL)[1]


def fake_rivals(monkeypatch, *, sage_gain=1):
    def flash_attn_func(q, k, v, *, causal):
        assert q.shape[3] == 128, "no kernel for this head size"
        return Problem(q, k, v, causal=causal).sdpa()(), None

    def sageattn(q, k, v, *, tensor_layout, is_causal):
        k -= k.mean(1, keepdim=True)
        return sage_gain * fovea.compat.sageattn(q, k, v, tensor_layout, is_causal)

    importlib.import_module("fovea.compat")
    flash, sage = (
        SimpleNamespace(flash_attn_func=flash_attn_func),
        SimpleNamespace(sageattn=sageattn),
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash)
    monkeypatch.setitem(sys.modules, "sageattention", sage)


def test_pages_show_the_saved_figures(script):
    figures = script.Figures.load(ROOT / script.pages.FIGURES)
    assert not figures.has_dry_run
    for page in script.pages.BLOCKS:
        assert script.pages.filled(figures, ROOT, page) == (ROOT / page).read_text()


def test_whole_run_repeats_nothing(run, script, monkeypatch, device):
    if refusal := why_no_fp8(device):  # Three of the recipes would be refused.
        pytest.skip(refusal)
    skip_without_backward(device)
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([name]) or real(*a, **k))

    count(Workload, "make")
    count(timing, "median_time")
    assert run(f"--tiny --folder . --device {device}") == 0
    # Seven workloads, four on video, one each of offset, sink and skippable, the host's,
    # and four for the backward pass.
    assert counts["make"] == 19
    # The CPU has one backend, so it repeats neither exact nor 8-bit for sm80, nor any for sm86.
    assert counts["median_time"] == 21 + 3 + 4 + 17 - 1 + 8 + 5 + 3 + 5 + 10 + 8 - 5 * (
        device.type == "cpu"
    )
    sections = saved()["sections"]
    assert sections["sparse"]["wan-720p gauss"]["cudnn"] == sections["dense"]["wan-720p"]["cudnn"]
    assert [row["skip"]["density"] for row in sections["skip"].values()] == [1, 0.25]
    assert 0 < sections["norm-rope"]["ltx2"]["norm_rope"]["error"] < 0.002
    for name in script.pages.BLOCKS["docs/performance.md"]:  # models.py fills the others.
        assert "Not measured" not in block(name)
    assert f"| {sections['host']['attention']['exact']['us']:.1f} |" in block("host")
    assert "FlashAttention-3" not in block("dense") + block("headline", "README.md")
    assert block("scaling", "docs/parallel.md").count("`wan-480p`") == 4
    for section in ("dense", "sparse"):
        assert Path(f"docs/speed-{section}.png").read_bytes().startswith(b"\x89PNG")


def test_rivals_and_shortfalls_are_shown(run, monkeypatch, capsys):
    fake_rivals(monkeypatch)
    assert run("--tiny --sections dense recipes --measure-only -o a.json") == 0
    rows = saved("a.json")["sections"]["dense"]
    assert rows["llm-causal"]["fa3"]["error"] < 0.005 < rows["llm-causal"]["sage"]["error"]
    assert "no kernel for this head size" in rows["head-64"]["fa3"]["refused"]
    fake_rivals(monkeypatch, sage_gain=2)
    assert run("--tiny --sections dense --folder .") == 1
    assert "dense flux sage" in capsys.readouterr().err
    assert "| FlashAttention-3, ms (TFLOPS) | SageAttention, ms (TOPS) |" in block("dense")
    assert (block("dense").count("**wrong**"), block("dense").count("refused")) == (7, 1)
    assert re.search(r"SageAttention \| \| .* ms \*\*wrong", block("headline", "README.md"))


def test_broken_rival_is_reported(script, monkeypatch, tmp_path, capsys):
    (tmp_path / "sageattention.py").write_text("import its_missing_kernels")
    monkeypatch.delitem(sys.modules, "sageattention")
    monkeypatch.syspath_prepend(tmp_path)
    assert script.rivals.installed() == {}
    (line,) = capsys.readouterr().err.splitlines()
    assert "sageattention is installed, but" in line


@pytest.mark.parametrize("gain", [1.1, torch.nan])
def test_wrong_results_are_marked(run, monkeypatch, gain):
    for name in ("attention", "norm_rope"):
        real = getattr(fovea, name)
        monkeypatch.setattr(fovea, name, lambda *a, real=real, **k: gain * real(*a, **k))
    assert run("--tiny --sections skip norm-rope host backward --folder .") == 1
    assert block("backward").count("**wrong**") == 8
    assert [block(name).count("**wrong**") for name in ("skip", "norm-rope", "host")] == [6, 4, 2]


def test_cut_run_is_kept_and_merges(run, monkeypatch):
    real = fovea.attention

    def interrupted(**given):
        if given["quant"].qk == "fp8":
            raise KeyboardInterrupt
        return real(**given)

    assert run("--tiny --sections recipes norm-rope --measure-only -o old.json") == 0
    monkeypatch.setattr(fovea, "attention", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("--tiny --sections recipes --measure-only -o new.json")
    assert sorted(path.name for path in Path().iterdir()) == ["new.json", "old.json"]
    old, new = (saved(name)["sections"] for name in ("old.json", "new.json"))
    assert list(new["recipes"]) == ["8bit", "int8-k4", "int8-k1"]
    assert run("--from old.json --folder .") == run("--from new.json --folder .") == 0
    assert saved()["sections"] == old | {"recipes": old["recipes"] | new["recipes"]}
    assert run("--from old.json --sections norm-rope --folder other") == 0
    assert list(saved("other/docs/figures.json")["sections"]) == ["norm-rope"]


def test_host_time_leaves_out_the_wait(script, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: events.append(1000))
    monkeypatch.setattr(time, "perf_counter", lambda: sum(events))
    seconds = script.host.time_to_return(lambda: events.append(1), torch.device("cuda"), bursts=3)
    assert (seconds, events) == (1, [1000, *[1] * 20] * 3)


def test_refusals(run, script, monkeypatch, capsys):
    script.pages.copy(ROOT, Path("repository"))
    monkeypatch.setattr(script, "REPOSITORY", Path("repository").resolve())
    assert run("--tiny --sections norm-rope --measure-only -o tiny.json") == 0
    Path("later.json").write_text(json.dumps(saved("tiny.json") | {"version": 2}))
    page = Path("repository/docs/performance.md")
    page.write_text(page.read_text().replace("<!-- /figures -->", "", 1))
    for flags, saying in {
        "--from tiny.json": "do not belong in the docs",
        "--tiny --folder repository": "do not belong in the docs",
        "--from later.json": "no file of figures",
        "--from repository/README.md": "is not JSON",
        "--from nothing.json": "does not exist",
        "--device cpu": "needs a GPU",
        "--from tiny.json --folder copy": "lacks the markers <!-- figures: machines -->",
    }.items():
        assert run(flags) == 1
        assert saying in capsys.readouterr().err
    assert not Path("repository/docs/figures.json").exists()
