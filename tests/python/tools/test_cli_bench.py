"""`fovea bench`, and how calls are timed."""

import json
import math
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fovea
from fovea._measure import timing, workloads
from fovea._measure.modes import MODES
from fovea._measure.workloads import Workload


@pytest.fixture
def _small(monkeypatch):
    small = {
        "flux": Workload(heads=2, queries=200, keys=640),
        "causal": Workload(heads=2, queries=256, keys=256, batch=2, head_dim=64, causal=True),
        # Partial tiles along every axis, and a short last block.
        "cpu-video": Workload(heads=2, queries=990, keys=990, grid=(5, 11, 18), vsa_sparsity=0.75),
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
    assert outcome.err.endswith("wrong against float64: flux gauss 8bit+mask\n")
    assert [result["passed"] for result in saved()["workloads"][0]["results"]] == [1, 1, 0]
    assert not Path("fovea-bench.png").exists()


@pytest.mark.usefixtures("_small")
def test_interrupted_run_keeps_its_results(cli, monkeypatch):
    real = fovea.attention

    def interrupted(**given):
        if given["quant"]:
            raise KeyboardInterrupt
        return real(**given)

    monkeypatch.setattr(fovea, "attention", interrupted)
    outcome = cli("bench")
    assert outcome.status != 0
    assert "\nexact " in outcome.out
    assert not saved()["complete"]
    assert saved()["workloads"][0]["results"][-1]["mode"] == "exact"


@pytest.mark.usefixtures("_small")
def test_backend_reaches_every_call(cli, monkeypatch, device):
    backend = "cpu" if device.type == "cpu" else "sm80"
    real, seen = fovea.attention, set()

    def watched(**given):
        seen.add((given["backend"], given["quant"], given["q"].device.type))
        return real(**given)

    monkeypatch.setattr(fovea, "attention", watched)
    flags = ("-m", "exact,int8-pv16,vsa", "--mask", "--no-chart", "--backend", backend)
    assert f"{backend} backend" in cli.ok("bench", "cpu-video", *flags).out
    assert seen == {(backend, quant, device.type) for quant in (None, fovea.Sage(pv="16bit"))}
    (entry,) = saved()["workloads"]
    assert entry["backend"] == backend
    assert by_mode(entry)["exact"]["error"] < by_mode(entry)["int8-pv16"]["error"] < 0.02


def by_mode(entry):
    return {result["mode"]: result for result in entry["results"]}


@pytest.mark.usefixtures("_small")
def test_sparse_modes(cli, device):
    flags = ("-m", "sparse", "--input", "gauss", "--input", "video", "--device", device)
    text = cli.ok("bench", "cpu-video", *flags, "--density", 0.25).out
    assert "vsa at sparsity 0.75 with both gates; sla at sparsity 0.75; sol at tau 1" in text
    assert "clustered at density 0.25" in text
    entries = {entry["input"]: by_mode(entry) for entry in saved()["workloads"]}
    routed = [
        "vsa",
        "vsa-8bit",
        "sla",
        "sla-8bit",
        "sol",
        "sol-8bit",
        "clustered",
        "clustered-8bit",
    ]
    assert {kind: list(results)[1:] for kind, results in entries.items()} == {
        "gauss": ["exact", *routed, "skip", "skip-8bit"],
        "video": routed,
        "skippable": ["exact", "skip", "skip-8bit"],
    }
    assert entries["video"]["vsa-8bit"]["density"] == 8 / 30
    assert entries["video"]["clustered-8bit"]["density"] == 4 / 16
    assert entries["video"]["sol"]["density"] != entries["gauss"]["sol"]["density"]
    for name in ("skip", "skip-8bit"):
        for kind, density in (("gauss", 1), ("skippable", 0.25)):
            result, exact = entries[kind][name], entries[kind]["exact"]
            assert result["density"] == density
            assert result["over_exact"] == pytest.approx(exact["ms"] / result["ms"])
    vsa = entries["gauss"]["vsa"]
    assert vsa["extra_share"] == pytest.approx(vsa["extra_bytes"] / (3 * 990 * 2 * 128 * 2))
    assert Path("fovea-bench.png").exists()


@pytest.mark.usefixtures("_small")
@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        ("vsa", {"gate": None}),
        ("vsa-8bit", {"fine_gate": None}),
        ("vsa-8bit", {"sparse": fovea.Vsa(0.8)}),
        ("sol-8bit", {"sparse": fovea.Sol(1.5)}),
        ("sol", {"sparse": None}),
        ("clustered", {"sparse": fovea.Clustered(0.2)}),
        ("clustered-8bit", {"sparse": None}),
        ("skip", {"sparse": fovea.Sol()}),
    ],
)
def test_wrong_sparse_result_is_flagged(cli, monkeypatch, mode, fault):
    real = fovea.attention
    monkeypatch.setattr(fovea, "attention", lambda **given: real(**given | fault))
    outcome = cli("bench", "cpu-video", "-m", mode, "--no-chart")
    assert outcome.status == 1
    assert f"cpu-video gauss {mode}" in outcome.err
    assert not by_mode(saved()["workloads"][0])[mode]["passed"]


@pytest.mark.usefixtures("_small")
def test_modes_that_do_not_apply_are_skipped(cli):
    text = cli.ok("bench", "causal", "-m", "vsa,sol,skip", "--mask", "--no-chart").out
    assert "Skipped vsa: the tokens' grid is not known" in text
    noise, skippable = saved()["workloads"]
    assert [each["mode"] for each in noise["skipped"]] == ["vsa", "sol"]
    assert "causal" in noise["skipped"][1]["reason"]
    assert [result["masked"] for result in noise["results"][1:]] == [False, True, False]
    # Of the 10 blocks on or below the diagonal, 7 lie in the first tile of keys.
    assert [by_mode(entry)["skip"]["density"] for entry in (noise, skippable)] == [1, 0.7]


def test_grids_and_defaults():
    for workload in workloads.WORKLOADS.values():
        assert not workload.grid or math.prod(workload.grid) == workload.queries == workload.keys
    on_gpu = workloads.select(None, torch.device("cuda"), needs_grid=True)
    assert list(on_gpu) == ["wan-short", "wan-480p", "wan-720p"]
    assert list(workloads.select(None, torch.device("cpu"), needs_grid=True)) == ["cpu-video"]


def test_three_tiles_in_four_are_skipped_at_full_length(device):
    workload = replace(workloads.WORKLOADS["wan-720p"], heads=1, queries=200, grid=None)
    problem = workload.make(workloads.SKIPPABLE, device)
    skip = MODES["skip"].method(workload.settings(workloads.SKIPPABLE, device, []))
    kept = torch.arange(1182, device=device) // 2 % 4 == 0
    assert (fovea.route(problem.q, problem.k, skip) == kept).all()


def test_bad_arguments(cli):
    cli.refuses("bench", "flux", "--input", "video", saying="flux has none")
    cli.refuses("bench", "--input", "cats", saying="gauss")
    cli.refuses("bench", "--backend", "sm70", saying="sm80")
    cli.refuses("bench", "--backend", "sm80", "--device", "cpu", saying="--backend is sm80, on cpu")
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
    assert 0.999 <= calls * seconds <= max(1 + 2 * seconds, 3 * seconds)
    assert clock.now - calls * seconds > 0.999
    assert clock.waits < 20
