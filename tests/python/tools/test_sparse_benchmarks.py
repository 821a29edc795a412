"""benchmarks/sparse_error.py and sparse_blocks.py, on small captures."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import fovea
from fovea._measure import timing

from ..support.modes import error
from .test_cli_run import CAPTURE, in_float64, layered, write
from .test_cli_sparse import figures, inputs, share  # noqa: F401

ROOT = Path(__file__).parents[3]
LAYERS = {layer: inputs(seed=layer) for layer in range(2)}


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    return importlib.import_module


def capture(*, gridded=True):
    grids = {f"layers.{layer}.grid": "3x10x18" for layer in LAYERS if gridded}
    return Path(write(layered(LAYERS), CAPTURE | grids))


def errors_of(sparse):
    return [
        error(fovea.attention(**t, sparse=sparse, quant=fovea.Sage()), in_float64(**t))
        for t in LAYERS.values()
    ]


@pytest.mark.parametrize("gridded", [False, True])
def test_chart_shows_what_was_measured(load, figures, monkeypatch, gridded):  # noqa: F811
    script, file, stored = load("sparse_error"), capture(gridded=gridded), Path("figures.json")
    monkeypatch.setattr(script, "BUDGET", timing.Budget(0, 0, min_calls=1))
    script.errors(file, stored, rows=0, device="cpu")
    script.draw(stored, Path("chart.png"))
    script.times(file, stored, heads=5, device="cpu")
    script.draw(stored, Path("chart.png"))
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
    assert [len(each.axes) for each in figures] == [1, 2]
    by_time, by_density = ({x.get_label(): x for x in axes.lines} for axes in figures[1].axes)
    assert len(by_density) == 4 + gridded

    sections = json.loads(stored.read_text())
    assert (sections["times"]["real_heads"], sections["times"]["heads"]) == (4, 5)
    for curve, setting, index, sparse in (
        ("Clustered", "0.25", script.DENSITIES.index(0.25), fovea.Clustered(0.25)),
        ("SOL, raster order", "tau 1", script.TAUS.index(1), fovea.Sol(1.0)),
    ):
        point, timed = (
            next(p for p in each["points"] if (p["curve"], p["setting"]) == (curve, setting))
            for each in sections.values()
        )
        errors = errors_of(sparse)
        density = sum(share(fovea.route(t["q"], t["k"], sparse)) for t in LAYERS.values()) / 2
        expected = pytest.approx([density, sum(errors) / 2, max(errors)], abs=1e-4)
        assert [point["density"], point["error"], point["worst_error"]] == expected
        assert list(by_density[curve].get_xydata()[index]) == [point["density"], point["error"]]
        assert list(by_time[curve].get_xydata()[index]) == [timed["ms"], point["error"]]


def test_shuffled_tokens_are_compared_with_their_own_answers(load, capfd, monkeypatch):
    script = load("sparse_error")
    monkeypatch.setattr(script, "DENSITIES", (0.25, 1))
    monkeypatch.setattr(script, "COMPARED", [("Clustered", "1"), *script.COMPARED[2:]])
    script.compare([capture()], rows=0, device="cpu")
    lines = [line.split() for line in capfd.readouterr().out.splitlines()[-2:]]
    captured, shuffled = ([float(cell) for cell in line[-4:]] for line in lines)
    assert captured[1] == pytest.approx(sum(errors_of(fovea.Clustered(0.25))) / 2, abs=1e-3)
    assert max(captured[0], shuffled[0]) < 0.055
    assert shuffled[2] > 2 * captured[2]  # SOL needs the order.


def test_picture_of_the_blocks(load, figures, monkeypatch):  # noqa: F811
    script = load("sparse_blocks")
    frames = [Image.new("RGB", (36, 20), (80 * frame + 40, 0, 0)) for frame in range(3)]
    monkeypatch.setattr(script.media, "read", lambda *_: frames)
    options = {"route": ["1,1,2,0,5"], "depth": 1}
    script.sparse_blocks(capture(), Path("clip.mp4"), Path("blocks.jpg"), **options)
    assert Image.open("blocks.jpg").format == "JPEG"
    reds = [
        torch.tensor(axes.images[0].get_array().data)[::16, ::16, 0] for axes in figures[0].axes
    ]
    clip, _, clustered, lit = torch.stack(reds).view(4, 540)
    arguments = (LAYERS[1]["q"], LAYERS[1]["k"], fovea.Clustered())
    queries, keys = (each[0, 1].long() for each in fovea.order(*arguments))
    for block in keys.split(64):
        torch.testing.assert_close(clustered[block], clip[block].mean().expand(len(block)))
    kept = fovea.route(*arguments)[0, 1, queries.tolist().index(365) // 64]
    assert (lit == clip)[keys].tolist() == kept.repeat_interleave(64)[:540].tolist()
