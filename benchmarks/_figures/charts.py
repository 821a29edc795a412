"""The dense and sparse figures, drawn by `fovea bench`'s chart."""

from dataclasses import asdict
from pathlib import Path

from PIL import Image

from _figures import plan, rivals
from _figures.store import Figures
from fovea._display import Json
from fovea._measure.charts import bars
from fovea._measure.modes import MODES
from fovea._measure.workloads import WORKLOADS

_RIVAL_COLOURS = {"fa3": "#59636E", "sage": "#8C6D46"}
_ORDER = ("cudnn", *rivals.OPTIONAL, *MODES)
#: Each chart's groups of bars: the row, its workload and its input.
_GROUPS = {
    "dense": [(name, name, "gauss") for name in plan.DENSE],
    "sparse": [(f"{w} {kind}", w, kind) for w in plan.SPARSE for kind in plan.SPARSE_INPUTS],
}


def draw(figures: Figures, folder: Path) -> None:
    for section in _GROUPS:
        if entries := _entries(figures, section):
            runs = figures.runs_of(section)
            names = " and ".join(dict.fromkeys(run["device"] for run in runs))
            torch = " and ".join(dict.fromkeys(run["versions"]["PyTorch"] for run in runs))
            software = {"fovea": {"version": runs[0]["fovea"]}, "torch": torch}
            path = folder / f"speed-{section}.png"
            bars.draw({"workloads": entries, "device": {"name": names}, "software": software}, path)
            # With a palette the file is a third of the size.
            with Image.open(path) as picture:
                picture.convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(path)


def _entries(figures: Figures, section: str) -> list[Json]:
    entries: list[Json] = []
    baselines: dict[str, float | None] = {}
    for row, name, kind in _GROUPS[section]:
        cells = {column: figures.cell(section, row, column) for column in _ORDER}
        baseline = baselines.setdefault(name, cells["cudnn"].get("ms"))
        if results := [_result(n, cell, baseline) for n, cell in cells.items() if "ms" in cell]:
            entries.append(asdict(WORKLOADS[name]) | {"name": name, "input": kind})
            entries[-1]["results"] = results
    return entries


def _result(column: str, cell: Json, baseline: float | None) -> Json:
    result = {
        "mode": column,
        "tops": cell["tops"],
        "speedup": baseline and baseline / cell["ms"],
        "router": MODES[column].router if column in MODES else None,
        "passed": "wrong" not in cell,
        "masked": False,
    }
    if column in _RIVAL_COLOURS:
        result |= {"label": rivals.LABELS[column], "colour": _RIVAL_COLOURS[column]}
    return result
