"""No command overwrites an input, and none replaces a file when it fails."""

import json
import math
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fovea
from fovea import Config, tuning
from fovea._measure import workloads

from .test_cli_run import inputs, write

RUN = ("-m", "exact", "--device", "cpu")


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def given(cli, monkeypatch):
    """One input of each kind. They are refused before they are read, so any bytes will do."""
    constants = pytest.importorskip("huggingface_hub.constants")
    pytest.importorskip("diffusers")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setenv("FOVEA_CACHE_DIR", str(Path("cache").resolve()))
    for name in (
        *("fox.png", "fox-stock.png", "photos/1.png", "photos/2.png", "photos/3.png"),
        *("model/vae/weights.safetensors", "model/figure.png", "elsewhere/weights", "common/part"),
        *("hub/models--a--b/blobs/0123", "cache/tuning/0123.json"),
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("model/linked").symlink_to("../elsewhere/weights")
    Path("model/encoder").symlink_to("../common")
    Path("model/loop").symlink_to(".")
    Path("hub/models--a--b/weights").symlink_to("blobs/0123")
    Config().save("config.yaml")
    write(inputs())


FOX = ("--prompt", "a fox")
TUNE = ("tune", "model", "--max-error", 0.1)
#: A command, and a file that it reads.
READS = [
    (("run", "in.safetensors"), "in.safetensors"),
    (("capture", "in.safetensors"), "in.safetensors"),
    (("capture", "model", "fox.png"), "fox.png"),
    (("capture", "model", "photos", "--frames", 2), "photos/2.png"),
    (("capture", "model", *FOX), "model/vae/weights.safetensors"),
    (("capture", "model", *FOX), "elsewhere/weights"),
    (("capture", "model", "fox.png"), "common/part"),
    (("capture", "a/b", *FOX), "hub/models--a--b/weights"),
    (("generate", "a/b", *FOX), "hub/models--a--b/blobs/0123"),
    (("generate", "model", *FOX), "model/figure.png"),
    (("generate", "model", *FOX, "--image", "fox.png"), "fox.png"),
    (("generate", "model", *FOX, "--config", "config.yaml"), "config.yaml"),
    ((*TUNE, "--image", "fox.png"), "fox.png"),
    (TUNE, "model/vae/weights.safetensors"),
    (("bench", "--device", "cpu"), "cache/tuning/0123.json"),
]


@pytest.mark.usefixtures("given")
@pytest.mark.parametrize(("command", "read"), READS)
def test_no_output_is_an_input(cli, command, read):
    Path("soft.yaml").symlink_to(read)
    Path("hard.yaml").hardlink_to(Path(read).resolve())
    before = snapshot()
    for output in ["soft.yaml", "hard.yaml", *[f"photos/../{read}"] * (command[0] != "tune")]:
        outcome = cli(*command, "-o", output)
        assert outcome.status == 1
        assert "is also an input" in outcome.err or "cache; put it" in outcome.err
    assert snapshot() == before


@pytest.mark.usefixtures("given")
def test_no_derived_output_is_an_input_or_another_output(cli):
    Path("twin.png").symlink_to("twin.json")
    Path("routes.png").symlink_to("in.safetensors")
    before, generate = snapshot(), ("generate", "model", *FOX, "--compare")
    for command, saying in [
        ((*TUNE, "--image", "fox.png", "-o", "fox.yaml"), "fox.png is also an input"),
        ((*TUNE, "-o", "model/figure.yaml"), "figure.png is also an input"),
        ((*generate, "--image", "fox-stock.png", "-o", "fox.png"), "stock.png is also an input"),
        (("run", "in.safetensors", "--routes", "routes.png"), "also an input"),
        (("bench", "-o", "twin.json", "--device", "cpu"), "are one file"),
        ((*generate, "-o", "hub/new.png"), "in the hub's cache"),
        (("demo", "--routes", tuning.cache_folder() / "new.png"), "in the tuning cache"),
    ]:
        cli.refuses(*command, saying=saying)
    assert snapshot() == before


def test_failed_run_replaces_nothing(cli, monkeypatch):
    file = write(inputs())
    for name in ("out", "routes.png"):
        Path(name).write_text("old")
    before = snapshot()
    monkeypatch.setattr(fovea, "attention", lambda q, **_: torch.full_like(q, math.nan))
    routes = ("-m", "sol", "--routes", "routes.png", "--device", "cpu")
    for command in (
        ("run", file, "-o", "out"),
        ("run", file, "-o", "new"),
        ("demo", "--grid", "8x8"),
    ):
        assert "NaN" in cli(*command, *routes).err
    assert snapshot() == before
    assert not list(Path().glob(".fovea-*"))


def test_failed_bench_reports_beside_the_old_files(cli, monkeypatch):
    small = workloads.Workload(batch=1, heads=1, queries=128, keys=128, head_dim=64)
    monkeypatch.setitem(workloads.WORKLOADS, "flux", small)
    for name in ("a.json", "a.png", "a.partial.json"):
        Path(name).write_text("old")
    Path("a.json").chmod(0o600)
    before = snapshot()
    with monkeypatch.context() as patch:
        patch.setattr(fovea, "attention", lambda q, **_: torch.zeros_like(q))
        outcome = cli("bench", *RUN, "-o", "a.json")
    assert outcome.status == 1
    assert "a.json is unchanged" in outcome.err
    assert snapshot().items() > before.items()
    failed = Path("a.partial-2.json")
    assert not json.loads(failed.read_text())["workloads"][0]["results"][1]["passed"]
    names = set(snapshot())
    cli.ok("bench", *RUN, "-o", "a.json", "--no-chart")
    assert json.loads(Path("a.json").read_text())["complete"]
    assert set(snapshot()) == names
    assert {stat.S_IMODE(each.stat().st_mode) for each in (failed, Path("a.json"))} == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_file_keeps_its_mode_and_links(cli, mode):
    Path("old").touch()
    Path("old").chmod(mode)
    Path("link").symlink_to("old")
    Config("8bit").save("link")
    assert Config.load(Path("old")) == Config("8bit")
    cli.ok("run", write(inputs()), *RUN, "-o", "link")
    assert set(load_file("old")) == {"out"}
    assert Path("link").is_symlink()
    assert stat.S_IMODE(Path("old").stat().st_mode) == mode


def test_only_a_writable_file_is_replaced(cli):
    file = write(inputs())
    shutil.copy(file, "locked")
    Path("locked").chmod(0o444)
    os.mkfifo("pipe")
    Path("folder").mkdir()
    before = snapshot()
    for name, saying in [("locked", "read-only"), ("pipe", "or pipe"), ("folder", "a folder")]:
        cli.refuses("run", file, "-o", name, saying=saying)
        with pytest.raises(OSError, match=saying):
            Config().save(name)
    assert snapshot() == before
    assert Path("pipe").is_fifo()
