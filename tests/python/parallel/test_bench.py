"""`fovea bench` on several ranks, and the scripts that time one rank and project to many."""

import contextlib
import io
import json
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fovea
from fovea._measure import timing
from fovea._measure.workloads import WORKLOADS, Workload
from fovea.cli import main

from ..support.modes import Random, assert_same_bits
from ..support.ranks import world
from ..support.sharded import sharded

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
TINY = {
    "tiny": Workload(heads=2, queries=450, keys=450, grid=(5, 9, 10), vsa_sparsity=0.5),
    "causal": Workload(heads=2, queries=128, keys=128, causal=True),
}


def _bench(*arguments, wrong=False):
    out, err, attention = io.StringIO(), io.StringIO(), fovea.parallel.attention
    with (
        mock.patch.dict(WORKLOADS, TINY),
        mock.patch.object(timing, "SUSTAINED", timing.Budget(0.001, 0.001)),
        mock.patch.object(fovea.parallel, "attention", lambda **x: attention(**x) + wrong),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        return main(["bench", "--device", "cpu", *arguments]), out.getvalue(), err.getvalue()


def test_report(tmp_path):
    path = tmp_path / "report.json"
    arguments = ("tiny", "causal", "-m", "exact,vsa,sol-8bit", "-o", str(path))
    (status, printed, _), second = world(2).run(_bench, *arguments)
    assert (status, second) == (0, (0, "", ""))
    report = json.loads(path.read_text())
    assert (report["format"], report["ranks"]) == ("fovea-bench-parallel", 2) and report["complete"]
    results = report["workloads"][0]["results"]
    assert [result["scheme"] for result in results] == ["ulysses", "ring"] * 3
    assert all(0 < result["error"] <= result["bound"] and result["ms"] > 0 for result in results)
    assert results[1]["bytes_sent"] == 2 * 225 * 2 * 128 * 2
    assert "speed-up" in printed and "Skipped exact on ring=2: causal is given" in printed


def test_wrong_result_fails(tmp_path):
    arguments = ("tiny", "-m", "exact", "--mesh", "Attn2D = 1x2", "-o", str(tmp_path / "a.json"))
    status, printed, error = world(2).run(_bench, *arguments, wrong=True)[0]
    assert status == 1 and "FAILED" in printed and "wrong against float64" in error


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--mesh", "ring=3"], "there are 2 processes"),
        (["--mesh", "ring=2,ring=1"], "--mesh is"),
        (["--mesh", "2"], "--mesh is"),
        (["--mask"], "leave it out"),
        (["--backend", "cpu"], "leave it out"),
        (["--device", "cuda:0"], "use auto, cpu or cuda"),
    ],
    ids=str,
)
def test_refusals(arguments, says):
    for status, _, error in world(2).run(_bench, "tiny", *arguments):
        assert status == 1 and says in error


def test_mesh_needs_torchrun():
    status, _, error = _bench("--mesh", "ring=2")
    assert status == 1 and "torchrun" in error


@pytest.mark.exhaustive
def test_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    bench = "-m fovea bench cpu-video -m vsa --mesh ring=2 --device cpu --json -o"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), *bench.split()]
    printed = subprocess.check_output([*command, tmp_path / "report.json"], timeout=300)
    (result,) = json.loads(printed)["workloads"][0]["results"]
    assert result["passed"] and result["scheme"] == "ring"


def test_one_rank_of_ulysses_computes_its_heads():
    whole = Random(torch.device("cpu")).qkv(1, 100, 12, 32)
    rank = runpy.run_path(BENCHMARKS / "ulysses_rank.py")["Rank"](list(whole), 8)
    assert_same_bits(rank.attention(None), fovea.attention(*whole)[:, :, :2])


def test_projection_uses_the_bytes_really_sent():
    script = runpy.run_path(BENCHMARKS / "project_scaling.py")
    work = Workload(heads=2, queries=64, keys=64)
    q, k, v = Random(torch.device("cpu")).qkv(1, 64, 2, 128)
    for mesh, axes in [("u2r2", (2, 2)), ("u2a2x2", (2, 1, 2, 2))]:
        rates = {"eight_bit": False, "node": 1e9, "network": 1e9}
        ms, sent = script["project"](work, script["Axes"](*axes), 8.0, **rates)
        plans = sharded(mesh, q, k, v).plans
        assert (ms, sent) == (pytest.approx(8 / len(plans)), plans[0].bytes_sent)
