"""`fovea tune`."""

import pytest
import torch

import fovea
from fovea import Sage, tuning
from fovea._measure import devices, workloads
from fovea.tuning import Shape, _candidates

from ..support.modes import why_no_fp8

SMALL = ("--shape", "1x200x2x64")
SHAPE = Shape(batch=1, queries=200, keys=200, heads=2, kv_heads=2, head_dim=64)
DEFAULT = ("sdpa", "exact", Sage())


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEA_CACHE_DIR", str(tmp_path / "cache"))


def test_prints_the_choice_that_it_saves(cli, device):
    outcome = cli.ok("tune", *SMALL, "--device", device)
    assert "200 x 200 tokens" in outcome.out
    assert f"Choice: {tuning.lookup(SHAPE, device, DEFAULT).name}\n" in outcome.out
    assert f": {tuning.lookup(SHAPE, device).name}\n" in outcome.out
    assert str(tuning.cache_folder()) in outcome.err


def test_own_shape(cli, device):
    if why_no_fp8(device):
        pytest.skip(why_no_fp8(device))
    shape = ("--shape", "2x128x4x64", "--keys", 320, "--kv-heads", 2, "--causal")
    others = ("--dtype", "fp16", "--mask", "boolean", "--allow", "int8-k4, sdpa", "--quick")
    report = cli.ok("tune", *shape, *others, "--device", device, "--json").json()
    assert (report["format"], report["version"]) == ("fovea-tune", 1)
    (entry,) = report["shapes"]
    sizes = {"batch": 2, "queries": 128, "keys": 320, "heads": 4, "kv_heads": 2, "head_dim": 64}
    expected = Shape(**sizes, dtype=torch.float16, causal=True, mask="boolean")
    winner = tuning.lookup(expected, device, ["sdpa", Sage(pv="fp8", k_block=4)])
    timed = [trial for trial in entry["trials"] if trial["status"] == "ok"]
    assert len(timed) >= 2
    assert entry["winner"] == winner.name == min(timed, key=lambda t: t["ms"])["candidate"]
    assert entry["exact_winner"] == "sdpa"


@pytest.mark.parametrize(
    ("args", "names"),
    [([], ["flux"]), (["flux", *SMALL], ["flux", "1x200x2x64"]), (SMALL, ["1x200x2x64"])],
)
def test_workloads(cli, monkeypatch, args, names):
    monkeypatch.setitem(workloads.WORKLOADS, "flux", workloads.Workload(2, 200, 200, head_dim=64))
    report = cli.ok("tune", *args, "--device", "cpu", "--json").json()
    assert [entry["name"] for entry in report["shapes"]] == names
    assert tuning.lookup(SHAPE, "cpu", DEFAULT).name == report["shapes"][-1]["winner"]


def test_device_without_a_kernel(cli, device, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no kernel for 7.5")

    monkeypatch.setattr(_candidates, "explain", refuse)
    monkeypatch.setattr(devices, "backend", lambda _: (None, "no kernel for 7.5"))
    out = cli.ok("tune", *SMALL, "--device", device).out
    assert "is unavailable: no kernel for 7.5" in out
    assert "Choice: sdpa" in out
    outcome = cli("tune", *SMALL, "--device", device, "--allow", "exact")
    assert outcome.status == 1
    assert "no candidate can run" in outcome.err


def test_wrong_result_fails_but_the_choice_is_saved(cli, monkeypatch):
    monkeypatch.setattr(_candidates, "attention", lambda *qkv, **_: -fovea.attention(*qkv))
    outcome = cli("tune", *SMALL, "--device", "cpu")
    assert outcome.status == 1
    assert "exact on cpu is wrong" in outcome.out
    assert "wrong against float64: exact on cpu, Sage() on cpu" in outcome.err
    assert tuning.lookup(SHAPE, "cpu", DEFAULT).name == "sdpa"


def test_unwritable_cache_fails_after_the_choices(cli, tmp_path):
    (tmp_path / "cache").touch()
    outcome = cli("tune", *SMALL, "--device", "cpu")
    assert outcome.status == 1
    assert "Choice: " in outcome.out
    assert "FOVEA_CACHE_DIR" in outcome.err


@pytest.mark.parametrize(
    ("args", "saying"),
    [
        (["wan"], "wan-480p"),
        (["--shape", "4096x128"], "1x4096x24x128"),
        (["--shape", "1x0x2x64"], "queries is 0"),
        ([*SMALL, "--kv-heads", 3], "divide"),
        ([*SMALL, "--keys", 0], "--keys"),
        ([*SMALL, "--allow", "vsa"], "sdpa, exact, 8bit"),
        ([*SMALL, "--dtype", "int8"], "bf16"),
        (["flux", "--causal"], "--shape"),
    ],
)
def test_refusals(cli, args, saying):
    cli.refuses("tune", *args, "--device", "cpu", saying=saying)
    assert not tuning.cache_folder().exists()
