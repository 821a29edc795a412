"""The Python blocks of docs/tutorial.md, run in order on a small Wan."""

import re
from pathlib import Path

import pytest

from ..support.models import kernels_fixture, kinds, prefer_fixture, saved_fixture  # noqa: F401

PAGE = Path(__file__).parents[3] / "docs" / "tutorial.md"


def test_the_tutorial_runs(saved, prefer, kernels, tmp_path, monkeypatch, capsys):
    pytest.importorskip("av")
    choices, *blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    size = {"height": 64, "width": 64, "num_frames": 5}
    small = {"model": saved("wan"), "device": "cpu", "size": size, "steps": 2}
    session = {}
    exec(choices, {}, session)
    assert session.keys() == small.keys()
    session |= small
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        exec(block, session)

    clips = {path.stem for path in tmp_path.glob("*.mp4") if path.stat().st_size}
    assert clips == {"stock", "first", "exact", "8bit", "fast"}
    assert kinds(kernels).keys() == {"exact", "int8"}
    printed = capsys.readouterr().out
    assert "Sage() on cpu" in printed
    psnr = dict(re.findall(r"^(\w+): [\d.]+ times as fast, PSNR (\S+) dB$", printed, re.MULTILINE))
    assert psnr.keys() == {"exact", "8bit", "fast"}
    assert all(float(decibels) > 30 for decibels in psnr.values())
