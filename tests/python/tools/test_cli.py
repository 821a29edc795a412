"""The command line's entry point, its help, and `fovea info`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import save_file

import fovea
from fovea._measure import devices
from fovea.cli import app


def test_module_runs_without_importing_slow_packages():
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    command = [sys.executable, "-m", "fovea", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert done.stdout == f"fovea {fovea.build_info().version}\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fovea.cli.bench" in imported
    assert not imported & {"transformers", "matplotlib", "cv2", "PIL", "diffusers", "yaml"}


def test_failure_is_one_line_until_the_process_ends(tmp_path):
    # Refused by the engine, so that whatever the extension prints at exit is seen too.
    save_file({name: torch.zeros(1, 8, 1, 512) for name in "qkv"}, tmp_path / "wide")
    command = [sys.executable, "-m", "fovea", "run", tmp_path / "wide", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "512" in line


@pytest.mark.parametrize("command", ["demo", "generate", "run", "capture", "bench", "tune", "info"])
def test_help(cli, command):
    assert command in cli.ok().out
    listed, text = (" ".join(cli.ok(*args, "--help").out.split()) for args in ([], [command]))
    assert f"fovea {command}" in text
    summary = re.search(rf" {command} ([A-Z].*?\.)(?: |$)", listed)[1]
    assert summary in text
    assert "..." not in summary
    assert not re.search(r"[<>{}]|\]\.\.\.|\b(str|int|Path)\b|list\[", text)


@pytest.mark.parametrize(
    ("args", "saying"),
    [
        (["rnu"], "rnu"),
        (["run"], "FILE"),
        (["info", "--jsno"], "--jsno"),
        (["run", "x", "--rows", "-1"], "--rows"),
        (["demo", "--mode", "4bit"], "exact, 8bit"),
        (["demo", "--device", "tpu"], "auto, cpu"),
        (["demo", "--device", "cuda:99"], "no such GPU"),
    ],
)
def test_usage_errors(cli, args, saying):
    cli.refuses(*args, saying=saying)


def test_every_option_has_help():
    commands = typer.main.get_command(app).commands.values()
    assert [each.name for command in commands for each in command.params if not each.help] == []


def test_info(cli):
    report = cli.ok("info", "--json").json()
    assert report["software"]["fovea"]["cpu_kernel"] == fovea.build_info().cpu_kernel
    assert [device["id"] for device in report["devices"]] == ["cpu", *map(str, devices.gpus())]
    assert report["devices"][0]["backend"] == "cpu"
    assert "backend cpu" in cli.ok("info").out


def test_gpu_without_a_kernel(cli, monkeypatch):
    real = devices.backend
    monkeypatch.setattr(devices, "describe", lambda d: {"id": str(d), "name": "Old"})
    monkeypatch.setattr(devices, "gpus", lambda: [torch.device("cuda", 0)])
    monkeypatch.setattr(
        devices, "backend", lambda d: real(d) if d.type == "cpu" else (None, "no kernel for 7.5")
    )
    assert "no backend: no kernel for 7.5" in cli.ok("info").out
    cli.refuses("demo", "--device", "cuda", saying="no kernel for 7.5")
    outcome = cli.ok("demo", "--json", "--mode", "exact")
    assert "no kernel for 7.5" in outcome.err
    assert "using the CPU" in outcome.err
    assert outcome.json()["device"]["id"] == "cpu"


def test_only_the_entry_point_imports_the_commands():
    root = Path(__file__).parents[3]
    folders = ("benchmarks", "examples", "scripts", "python/fovea")
    files = [path for folder in folders for path in (root / folder).rglob("*.py")]
    naming = re.compile(r"\bfovea\.cli\b|from fovea import .*\bcli\b")
    found = [
        path for path in files if path.parent.name != "cli" and naming.search(path.read_text())
    ]
    assert found == [root / "python/fovea/__main__.py"]
