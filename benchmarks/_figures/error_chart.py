"""The chart of what sparse_error.py has measured."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fovea import _display
from fovea._display import Json
from fovea._measure.charts import FAINT, INK, PALETTE, save

DENSE, PYTORCH = "Dense, 8-bit", "PyTorch"
#: Each curve's colour and marker. The first has its settings beside its points.
_STYLES = {
    "Clustered": (PALETTE[5], "o"),
    "SOL, Hilbert order": (PALETTE[0], "s"),
    "SOL, raster order": (PALETTE[3], "s"),
    "Skip-softmax": (PALETTE[2], "^"),
    DENSE: (INK, "D"),
}
#: A larger error is of no use, so the chart ends there.
_MOST_ERROR = 0.35


def draw(figures: Json, path: Path) -> None:
    errors, times = figures["errors"], figures.get("times")
    figure = Figure(figsize=(9.6 if times else 7.6, 4.4), layout="constrained")
    panels = figure.subplots(1, 2 if times else 1, sharey=True, squeeze=False)[0]
    _plot(panels[-1], errors["points"], "density", "Share of the blocks that are exact")
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1))
    caption = (
        f"Error: the mean over layers {errors['layers']}, with {errors['tokens']:,} tokens and "
        f"heads of {errors['head_dim']}. Every method runs in 8 bits."
    )
    if times:
        ms = {(each["curve"], each["setting"]): each["ms"] for each in times["points"]}
        timed = [
            each | {"ms": ms[key]}
            for each in errors["points"]
            if (key := (each["curve"], each["setting"])) in ms
        ]
        stock = ms[PYTORCH, "16-bit"]
        panels[0].axvline(stock, color=FAINT, linewidth=1, linestyle=":")
        _note(panels[0], "PyTorch, dense", stock, 0.75 * _MOST_ERROR, FAINT)
        _plot(panels[0], timed, "ms", "Milliseconds for the whole call")
        caption += (
            f"\nTime: {times['real_heads']} of those heads, repeated to {times['heads']}, "
            f"on {times['device']}."
        )
    panels[0].set_ylim(0, _MOST_ERROR)
    panels[0].set_ylabel("Relative error against dense attention", size=9, color=INK)
    panels[-1].legend(loc="upper right", frameon=False, fontsize=9)
    model = _display.printable(errors["model"])[-40:]
    figure.suptitle(
        f"Sparse attention on the activations of {model}",
        size=12,
        weight="bold",
        color=INK,
        parse_math=False,
    )
    save(figure, caption, path, dpi=120, size=8)


def _plot(axes: Axes, points: list[Json], measure: str, label: str) -> None:
    for curve, (colour, marker) in _STYLES.items():
        if own := [each for each in points if each["curve"] == curve]:
            x, y = ([each[key] for each in own] for key in (measure, "error"))
            line = "-" if len(own) > 1 else ""
            axes.plot(x, y, marker + line, color=colour, markersize=4.5, label=curve)
    first, (colour, _) = next(iter(_STYLES.items()))
    for each in points:
        if each["curve"] == first:
            _note(axes, each["setting"], each[measure], each["error"], colour)
    axes.set_xlim(left=0)
    axes.set_xlabel(label, size=9, color=INK)
    axes.tick_params(labelsize=8, colors=FAINT, length=0)
    axes.grid(color="#E4E7EA", linewidth=0.6)
    axes.spines[:].set_visible(False)


def _note(axes: Axes, text: str, x: float, y: float, colour: str) -> None:
    """Below the point, and to its left."""
    axes.annotate(
        text,
        (x, y),
        (-4, -3),
        textcoords="offset points",
        ha="right",
        va="top",
        size=8,
        color=colour,
    )
