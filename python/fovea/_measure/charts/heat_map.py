"""The picture that `tune MODEL` draws."""

import math
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import FuncNorm, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fovea._display import Json
from fovea._measure.charts import FAINT, INK, save
from fovea._measure.layer_search import SETTINGS

_UP_TO_BOUND = colormaps["Oranges"](np.linspace(0, 0.85, 128))
_ABOVE_BOUND = colormaps["Purples"](np.linspace(0.3, 1, 128))
_ERRORS = ListedColormap([*_UP_TO_BOUND, *_ABOVE_BOUND]).with_extremes(over="black", bad="white")
_DENSITIES = colormaps["Blues"].with_extremes(bad="white")


def draw(report: Json, path: Path) -> None:
    """For each transformer and phase: every setting's error and density, layer by layer."""
    parts: dict[str, list[Json]] = {}
    for cell in report["cells"]:
        parts.setdefault(f"{cell['transformer']}, {cell['phase']}", []).append(cell)
    names = [name for name in SETTINGS if any(name in cell["trials"] for cell in report["cells"])]
    figure = Figure(figsize=(12, 1 + (0.7 + 0.17 * len(names)) * len(parts)), layout="constrained")
    panels = figure.subplots(len(parts), 2, squeeze=False, sharey=True)
    bound = report["max_error"]
    trials = [trial for cell in report["cells"] for trial in cell["trials"].values()]
    top = max(2 * bound, *(trial["error"] or 0 for trial in trials))
    measures = (
        ("error", _ERRORS, _error_scale(bound, top), [0, bound / 2, *np.geomspace(bound, top, 3)]),
        ("density", _DENSITIES, Normalize(0, 1), None),
    )
    for column, (measure, colours, scale, ticks) in zip(panels.T, measures, strict=True):
        for axes, (title, cells) in zip(column, parts.items(), strict=True):
            values = [[_value(cell, name, measure) for cell in cells] for name in names]
            image = axes.imshow(values, colours, scale, aspect="auto", interpolation="none")
            chosen = [names.index(cell["setting"]) for cell in cells]
            axes.scatter(range(len(cells)), chosen, s=16, color=INK, edgecolors="white")
            axes.set_title(f"{title}: {measure}", size=10, color=INK, parse_math=False)
            axes.set_yticks(range(len(names)), names)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.tick_params(labelsize=8, colors=FAINT, length=2)
            axes.spines[:].set_visible(False)
        bar = figure.colorbar(image, ax=list(column), ticks=ticks, format="%.2g", aspect=40)
        bar.ax.tick_params(labelsize=8)
    key = f"A dot is the choice, purple an error above {bound}, and black NaN."
    save(figure, f"Layers run across. {key}", path, dpi=120, size=9)


def _error_scale(bound: float, top: float) -> Normalize:
    """Linear in the first half, up to `bound`, and logarithmic in the second, up to `top`."""
    span = math.log(top / bound)
    there_and_back = (
        lambda x: np.minimum(x, bound) / bound + np.log(np.maximum(x, bound) / bound) / span,
        lambda y: bound * np.minimum(y, 1) * np.exp(np.maximum(y - 1, 0) * span),
    )
    return FuncNorm(there_and_back, 0, top)


def _value(cell: Json, name: str, measure: str) -> float:
    """NaN for a setting that was not tried, and beyond the scale for an output that held NaN."""
    value: float | None = cell["trials"].get(name, {}).get(measure, math.nan)
    return 1e9 if value is None else value
