"""The bar chart of a `bench` report."""

from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from fovea._display import Json, three_digits
from fovea._measure import devices
from fovea._measure.charts import FAINT, INK, PALETTE, save
from fovea._measure.modes import MODES, ROUTERS

_BASELINES = {"cudnn": "PyTorch (cuDNN)", "sdpa": "PyTorch SDPA"}
_SPARSE_PALETTE = tuple(colour for router in ROUTERS.values() for colour in router.colours)
_COLOURS = dict(zip(MODES, PALETTE + _SPARSE_PALETTE, strict=True))
_GREY = "#A6ABB3"
_INCHES_PER_BAR = 0.2


def draw(report: Json, path: Path) -> None:
    """One group of bars for each workload, labelled with throughput and speed-up.

    A result that is neither PyTorch's nor fovea's brings its own `label` and `colour`.
    """
    entries = report["workloads"]
    bars = sum(len(entry["results"]) + 0.8 for entry in entries)
    layout = ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.12)
    figure = Figure(figsize=(9, 1.3 + _INCHES_PER_BAR * max(bars, 5)), layout=layout)
    axes = figure.add_subplot()
    peak = max(result["tops"] for entry in entries for result in entry["results"])
    unit, factor = ("TOPS", 1) if peak >= 10 else ("GOPS", 1000)

    legend: dict[str, Patch] = {}
    row = 0.0
    for entry in entries:
        _name_workload(axes, row + (len(entry["results"]) - 1) / 2, entry)
        for result in entry["results"]:
            legend.setdefault(_series(result), _bar(axes, row, result, factor))
            row += 1
        row += 0.8

    axes.set_ylim(row - 0.9, -0.9)
    axes.set_xlim(0, 1.18 * peak * factor)
    axes.set_axis_off()  # Every bar carries its own figure.
    software = report["software"]
    sparse = any(result.get("router") for entry in entries for result in entry["results"])
    as_dense = ", counted as if dense" * sparse
    figure.suptitle(
        f"Attention on {devices.label(report['device'])}", size=13, weight="bold", color=INK
    )
    axes.legend(
        legend.values(),
        legend,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        borderpad=0,
        borderaxespad=0,
        ncols=3,
        frameon=False,
        fontsize=9,
    )
    caption = (
        f"{unit} over the whole call{as_dense}, and speed-up over PyTorch. Synthetic bfloat16 "
        f"inputs; fovea {software['fovea']['version']}, PyTorch {software['torch']}."
    )
    save(figure, caption, path)


def _series(result: Json) -> str:
    name = result.get("label") or _BASELINES.get(result["mode"], f"fovea {result['mode']}")
    return name + ", masked" * bool(result["masked"])


def _bar(axes: Axes, row: float, result: Json, factor: float) -> Patch:
    value = result["tops"] * factor
    colour = result.get("colour") or _COLOURS.get(result["mode"], _GREY)
    bar = axes.barh(row, value, height=0.86, color=colour, alpha=0.55 if result["masked"] else 1)
    text = three_digits(value)
    if not result["passed"]:
        text += "  wrong result"
    elif result["speedup"] and result["mode"] not in _BASELINES:
        text += f"  ({result['speedup']:.2f}\N{MULTIPLICATION SIGN})"
    axes.bar_label(bar, [text], padding=4, size=8.5, color=INK if result["passed"] else "#CF222E")
    return bar.patches[0]


def _name_workload(axes: Axes, row: float, entry: Json) -> None:
    tokens = f"{entry['queries']:,} \N{MULTIPLICATION SIGN} {entry['keys']:,}"
    write = partial(axes.annotate, xy=(0, row), textcoords="offset points", ha="right")
    kind = entry.get("input", "gauss")
    name = entry["name"] + f", {kind}" * (kind != "gauss")
    write(name, xytext=(-8, 2), size=10, weight="bold", color=INK)
    write(f"{tokens}, {entry['heads']} heads", xytext=(-8, -9), size=8, color=FAINT)
