"""scripts/launch_kernels.py, which `make sanitize` runs."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fovea

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("launch_kernels")


def test_shards_run_every_case_once(script, monkeypatch, capsys):
    for shard in ("1/3", "2/3", "3/3"):
        monkeypatch.setattr(sys, "argv", ["launch_kernels.py", "--device", "cpu", "--shard", shard])
        script.main()
    ran = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Ran ")]
    assert sorted(ran) == sorted(script.jobs())


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2", "a/b"])
def test_bad_shard(script, monkeypatch, capsys, shard):
    monkeypatch.setattr(sys, "argv", ["launch_kernels.py", "--shard", shard])
    with pytest.raises(SystemExit):
        script.main()
    assert "with I from 1 to N" in capsys.readouterr().err


def test_names_of_the_built_kernels(script):
    names = script.kernel_names.built(Path(fovea._core.__file__))
    # One for each kind of pairs.
    expected = 2 if fovea.build_info().cuda_version else 0
    assert sum("::norm_rope_kernel<" in name for name in names) == expected


@pytest.mark.gpu
def test_every_kernel_is_launched(random):
    if fovea.explain(*random.qkv(1, 1, 1, 64)).backend != "sm90":
        pytest.skip("only Hopper runs every kernel that a build may hold")
    command = [sys.executable, SCRIPTS / "launch_kernels.py", "--coverage"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^Launched (\d+) of \1 kernels$", done.stdout, re.M)
