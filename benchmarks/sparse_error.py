"""Draws error against density for SOL and skip-softmax on a capture. See docs/sparse.md."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from torch import Tensor

import fovea
from fovea import _display, _files
from fovea._captures import tokens
from fovea._captures.selection import Selection
from fovea._captures.tensor_file import TensorFile
from fovea._measure.charts import FAINT, INK, PALETTE, save
from fovea._measure.jobs import Job
from fovea._measure.modes import MODES, Settings
from fovea._measure.problem import Problem, accuracy
from fovea.config._values import spell_layers

TAUS = (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2)
#: Skip-softmax's factor over the number of keys. The kernel clamps it to 1.
THRESHOLDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)

#: Each curve's points, by their labels: a (density, error) for each layer.
Curves = dict[str, dict[str, list[tuple[float, float]]]]


def sweeps(problem: Problem) -> dict[str, dict[str, Job]]:
    def sol(order: str) -> dict[str, Job]:
        modes = {f"tau {tau:g}": Settings(tau=tau, token_order=order) for tau in TAUS}
        return {label: Job(problem, MODES["sol"], s) for label, s in modes.items()}

    def skip(factor: float) -> Job:
        return Job(problem, MODES["skip"], Settings(skip_factor=factor))

    keys = problem.k.shape[1]
    return {
        "SOL, raster order": sol("native"),
        "SOL, Hilbert order": sol("hilbert"),
        "Skip-softmax": {f"factor {t:g} \N{MIDDLE DOT} keys": skip(t * keys) for t in THRESHOLDS},
    }


def measure(source: TensorFile, layers: list[int], rows: int) -> Curves:
    curves: Curves = {}
    with _display.progress(len(layers)) as begin:
        for layer in layers:
            begin(f"layer {layer}")
            problem = source.load(layer)
            tokens.check(problem)
            sampled = problem.sample_rows(rows)
            reference = problem.reference(sampled)
            for name, calls in sweeps(problem).items():
                if reason := next(iter(calls.values())).obstacle():
                    _display.note(f"layer {layer}: skipped {name}: {reason}")
                    continue
                for label, call in calls.items():
                    error, _ = accuracy(fovea.attention(**call.arguments)[:, sampled], reference)
                    point = curves.setdefault(name, {}).setdefault(label, [])
                    point.append((call.density(call.routes()), error))
    return curves


def summarise(points: dict[str, list[tuple[float, float]]]) -> tuple[Tensor, Tensor, Tensor]:
    """Over the layers, for each point: the mean density, the mean error and the worst error."""
    density, error = torch.tensor(list(points.values())).unbind(-1)
    return density.mean(1), error.mean(1), error.amax(1)


def draw(curves: Curves, title: str, method: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for (name, points), colour, marker in zip(curves.items(), PALETTE, "os^", strict=False):
        density, *errors = summarise(points)
        for axes, error in zip(panels, errors, strict=True):
            axes.plot(density, error, color=colour, marker=marker, markersize=4, label=name)
    for axes, heading in zip(panels, ("Mean over the layers", "Worst layer"), strict=True):
        axes.set_title(heading, size=10, color=INK)
        axes.set(xlim=(0, 1.02), yscale="log")
        axes.set_xlabel("Density: the share of blocks used exactly", size=9, color=INK)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.tick_params(which="both", labelsize=8, colors=FAINT, length=0)
        axes.grid(color="#D8DCE0", linewidth=0.6)
        axes.grid(which="minor", color="#F0F2F4", linewidth=0.6)
        axes.spines[:].set_visible(False)
    panels[0].set_ylabel("Relative error against dense attention", size=9, color=INK)
    panels[0].legend(loc="lower left", frameon=False, fontsize=9)
    figure.suptitle(title, size=12, weight="bold", color=INK, parse_math=False)
    save(figure, method, path, dpi=120, size=8)


def sparse_error(
    capture: Path,
    chart: Path,
    *,
    layers: Annotated[str | None, typer.Option(help="Such as 0,3-5. The default is all.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="Query rows to check; 0 checks them all.")] = 0,
) -> None:
    """Sweep the thresholds on CAPTURE, print the points, and draw CHART (.png, .svg or .pdf)."""
    source, selection = TensorFile(capture), Selection(layers)
    selection.check(set(source.layers))
    _files.check_picture(chart, inputs=[capture])
    numbers = [layer for layer in source.layers if layer in selection]
    curves = measure(source, numbers, rows)
    if not curves:
        raise ValueError(f"neither SOL nor skip-softmax applies to {capture}")
    table = [
        [name, label, f"{density:.1%}", f"{mean:.4f}", f"{worst:.4f}"]
        for name, points in curves.items()
        for label, density, mean, worst in zip(points, *summarise(points), strict=True)
    ]
    _display.table(["mode", "setting", "density", "mean error", "worst error"], table, labels=2)
    shape = source.load(numbers[0]).describe()
    model = _display.printable(source.metadata.get("model", capture.name))[-40:]
    method = (
        f"Layers {spell_layers(numbers)}, {shape['queries']:,} tokens, {shape['dtype']}, "
        f"{f'{rows:,} sampled' if 0 < rows < shape['queries'] else 'all'} rows. Right to left: "
        f"tau from {TAUS[0]} to {TAUS[-1]}; "
        f"factor from {THRESHOLDS[0]} to {THRESHOLDS[-1]} times the number of keys."
    )
    draw(curves, f"Sparse attention on the activations of {model}", method, chart)


if __name__ == "__main__":
    try:
        typer.run(sparse_error)
    except (ValueError, TypeError, NotImplementedError, OSError) as error:
        _display.note(f"error: {error}")
        raise SystemExit(1) from None
