"""The chart of a report: its whole generations, or its forwards if it has summed none."""

import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from _models.results import generation, model_of, title
from _models.setups import CONFIGS, STOCK
from fovea._display import Json
from fovea._measure import charts, devices

_HATCH = {"hatch": "///", "edgecolor": "white", "linewidth": 0}
_LEGEND = {"fast-sparse": "fast, guard off"}


class _Bar(NamedTuple):
    speedup: float
    passed: bool
    is_summed: bool = False


#: By mode, model and config.
_Bars = dict[tuple[str, str, str], _Bar]


def _forwards(results: list[Json]) -> _Bars:
    return {(r["mode"], title(r), r["config"]): _Bar(r["speedup"], r["passed"]) for r in results}


def _generations(results: list[Json]) -> _Bars:
    """One that was run takes the place of one that was summed."""
    bars: _Bars = {}
    for each in results:
        key, whole = (each["mode"], model_of(each), each["config"]), generation(each)
        if whole and not (key in bars and whole["is_summed"]):
            bars[key] = _Bar(whole["speedup"], each["passed"], whole["is_summed"])
    return bars


def draw(report: Json, path: Path) -> None:
    """A panel for each mode, and in it a group of bars for each model. Stock is a line."""
    results = [each for each in report["results"] if each["config"] != STOCK]
    has_sums = any("sum" in each for each in results)
    if not (bars := _generations(results) if has_sums else _forwards(results)):
        return
    modes, models, configs = (list(dict.fromkeys(column)) for column in zip(*bars, strict=True))
    configs = [name for name in dict.fromkeys([*CONFIGS, *configs]) if name in configs]
    shown = [(m, c) for m in models for c in configs if any((mode, m, c) in bars for mode in modes)]
    places = {key: index + 1.2 * models.index(key[0]) for index, key in enumerate(shown)}
    colours = {name: charts.PALETTE[i % len(charts.PALETTE)] for i, name in enumerate(configs)}

    figure = Figure(figsize=(11, 2 + 1.4 * len(modes)), layout="constrained")
    panels = figure.subplots(len(modes), 1, sharex=True, sharey=True, squeeze=False)[:, 0]
    for (mode, model, config), bar in bars.items():
        axes, style = panels[modes.index(mode)], _HATCH if bar.is_summed else {}
        drawn = axes.bar(places[model, config], bar.speedup, color=colours[config], **style)
        axes.bar_label(drawn, [f"{bar.speedup:.2f}" if bar.passed else "wrong"], padding=2, size=9)
    legend = {_LEGEND.get(name, name): Patch(color=colour) for name, colour in colours.items()}
    for mode, axes in zip(modes, panels, strict=True):
        legend[STOCK] = axes.axhline(1, color=charts.FAINT, linewidth=0.8, linestyle="--", zorder=0)
        axes.set_ylabel(mode.capitalize(), weight="bold")
        axes.spines[:].set_visible(False)
        axes.tick_params(bottom=False, labelsize=9)
    middles = [statistics.mean(x for key, x in places.items() if key[0] == m) for m in models]
    panels[-1].set_xticks(middles, [name.replace(", ", "\n", 1) for name in models])
    panels[-1].set(yticks=[], ylim=(0, 1.15 * max(bar.speedup for bar in bars.values())))
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)

    what = "Whole generations: speed-up" if has_sums else "Speed-up"
    heading = f"{what} over stock diffusers on {devices.label(report['device'])}"
    figure.suptitle(heading, size=13, weight="bold", color=charts.INK)
    note = (
        "Denoising with the dense steps included. Solid bars were run whole; hatched bars are "
        "summed from timed dense and sparse forwards."
        if has_sums
        else "One forward in the late phase, unless steps are given."
    )
    charts.save(figure, f"Random bfloat16 weights. {note}", path, dpi=140)
