"""`fovea bench`, and how calls are timed."""

import json
import time
from pathlib import Path

import pytest
import torch

import fovea
from fovea.cli import timing, workloads
from fovea.cli.workloads import Workload
from test_cli_support import cli_fixture  # noqa: F401


@pytest.fixture
def _small(monkeypatch):
    small = {
        "flux": Workload(heads=2, queries=200, keys=640),
        "causal": Workload(heads=2, queries=256, keys=256, batch=2, head_dim=64, causal=True),
    }
    monkeypatch.setattr(workloads, "WORKLOADS", small)


def saved():
    return json.loads(Path("fovea-bench.json").read_text())


@pytest.mark.usefixtures("_small")
def test_report_and_chart(cli):
    report = cli.ok("bench", "flux", "causal", "--mask", "--json").json()
    assert report == saved()
    assert (report["format"], report["version"], report["complete"]) == ("fovea-bench", 1, True)
    assert report["software"]["torch"] == torch.__version__
    operations = {"flux": 4 * 2 * 200 * 640 * 128, "causal": 4 * 2 * 2 * 256 * 256 * 64 / 2}
    for entry in report["workloads"]:
        baseline, _, _, eight, masked = entry["results"]
        assert baseline["mode"] == ("sdpa" if report["device"]["id"] == "cpu" else "cudnn")
        assert masked["mask_cost"] == pytest.approx(masked["ms"] / eight["ms"] - 1)
        assert eight["extra_bytes"] > 0
        for result in entry["results"]:
            assert result["passed"]
            assert result["tops"] * result["ms"] * 1e9 == pytest.approx(operations[entry["name"]])
    assert Path("fovea-bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("_small")
def test_ignored_mask_is_flagged(cli, monkeypatch):
    real = fovea.attention
    monkeypatch.setattr(fovea, "attention", lambda **given: real(**given | {"mask": None}))
    outcome = cli("bench", "flux", "--mask", "-m", "8bit", "--no-chart")
    assert outcome.status == 1
    assert outcome.out.count("FAILED") == 1
    assert outcome.err.endswith("wrong against float64: flux 8bit+mask\n")
    assert [result["passed"] for result in saved()["workloads"][0]["results"]] == [1, 1, 0]
    assert not Path("fovea-bench.png").exists()


@pytest.mark.usefixtures("_small")
def test_interrupted_run_keeps_its_results(cli, monkeypatch):
    real = fovea.attention

    def interrupted(**given):
        if "quant" in given:
            raise KeyboardInterrupt
        return real(**given)

    monkeypatch.setattr(fovea, "attention", interrupted)
    assert cli("bench").status != 0
    assert not saved()["complete"]
    assert saved()["workloads"][0]["results"][-1]["mode"] == "exact"


def test_bad_arguments(cli):
    cli.refuses("bench", "wan", saying="wan-720p")
    cli.refuses("bench", "-o", "no/such/folder.json", saying="cannot write")
    cli.refuses("bench", "-o", "chart.png", saying=".json")


class Clock:
    """Stands for the host's clock and for CUDA events. Calls are twice as fast while cold."""

    def __init__(self, seconds):
        self.now, self.seconds, self.waits = 0.0, seconds, 0

    def call(self):
        self.now += self.seconds / (2 if self.now < 0.99 else 1)

    def event(clock, *, enable_timing):
        assert enable_timing

        class Event:
            def record(self):
                self.at = clock.now

            def synchronize(self):
                clock.waits += 1

            def elapsed_time(self, later):
                return (later.at - self.at) * 1e3

        return Event()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("seconds", [0.0004, 0.2, 5])
def test_method(monkeypatch, kind, seconds):
    clock = Clock(seconds)
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: clock.now)
        patch.setattr(torch.cuda, "Event", clock.event)
        median, calls = timing.median_time(clock.call, torch.device(kind), timing.SUSTAINED)
    assert median == pytest.approx(seconds)
    assert calls >= 3
    assert 0.499 <= calls * seconds <= max(0.5 + 2 * seconds, 3 * seconds)
    assert clock.now - calls * seconds > 0.999
    assert clock.waits < 20
