"""The picture that `tune MODEL` draws."""

import math
from pathlib import Path

from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fovea._files import replacing
from fovea.cli.chart import FAINT, INK
from fovea.cli.display import Json
from fovea.cli.layer_search import SETTINGS

_ERRORS = colormaps["Oranges"].with_extremes(over="#B8BDC4", bad="white")
_DENSITIES = colormaps["Blues"].with_extremes(bad="white")


def draw(report: Json, path: Path) -> None:
    """For each transformer and phase: every setting's error and density, layer by layer."""
    parts: dict[str, list[Json]] = {}
    for cell in report["cells"]:
        parts.setdefault(f"{cell['transformer']}, {cell['phase']}", []).append(cell)
    names = [name for name in SETTINGS if any(name in cell["trials"] for cell in report["cells"])]
    figure = Figure(figsize=(12, 1 + (0.7 + 0.17 * len(names)) * len(parts)), layout="constrained")
    panels = figure.subplots(len(parts), 2, squeeze=False, sharey=True)
    measures = (("error", _ERRORS, report["max_error"]), ("density", _DENSITIES, 1))
    for column, (measure, colours, top) in zip(panels.T, measures, strict=True):
        for axes, (title, cells) in zip(column, parts.items(), strict=True):
            values = [[_value(cell, name, measure) for cell in cells] for name in names]
            image = axes.imshow(
                values, colours, Normalize(0, top), aspect="auto", interpolation="none"
            )
            chosen = [names.index(cell["setting"]) for cell in cells]
            axes.scatter(range(len(cells)), chosen, s=16, color=INK, edgecolors="white")
            axes.set_title(f"{title}: {measure}", size=10, color=INK, parse_math=False)
            axes.set_yticks(range(len(names)), names)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.tick_params(labelsize=8, colors=FAINT, length=2)
            axes.spines[:].set_visible(False)
        extend = "max" if measure == "error" else "neither"
        figure.colorbar(image, ax=list(column), extend=extend, aspect=40).ax.tick_params(
            labelsize=8
        )
    figure.supxlabel(
        f"Layers run across. A dot is the choice, and grey an error above {report['max_error']}.",
        size=9,
        color=FAINT,
    )
    with replacing(path) as draft:
        figure.savefig(draft, dpi=120, facecolor="white")


def _value(cell: Json, name: str, measure: str) -> float:
    if name not in cell["trials"]:
        return math.nan
    value: float | None = cell["trials"][name][measure]
    return 1e9 if value is None else value
