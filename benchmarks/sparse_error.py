"""Error against density and time for the sparse methods, in 8 bits. See docs/sparse.md."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from _figures import error_chart

import fovea
from fovea import _display, _files
from fovea._captures import tokens
from fovea._captures.selection import Selection
from fovea._captures.tensor_file import TensorFile
from fovea._display import Json
from fovea._measure import devices, timing
from fovea._measure.jobs import Job
from fovea._measure.modes import EIGHT_BIT, MODES, Settings
from fovea._measure.problem import Problem, accuracy
from fovea.config._values import spell_layers

DENSITIES = (0.05, 0.1, 0.15, 0.25, 0.4, 0.6)
TAUS = (2, 1.5, 1, 0.5, 0)
#: Skip-softmax's factor over the number of keys. The kernel clamps it to 1.
THRESHOLDS = (1, 0.3, 0.1, 0.03)
#: The columns of `compare`.
COMPARED = (*(("Clustered", f"{d}") for d in (0.1, 0.15, 0.25)), ("SOL, raster order", "tau 1"))
#: How many real heads are timed.
TIMED_HEADS = 12
BUDGET = timing.Budget(warm_up_seconds=0.15, min_seconds=0.2)

Layers = Annotated[str | None, typer.Option(help="Such as 0,3-5. The default is all.")]
Rows = Annotated[int, typer.Option(min=0, help="Query rows to check; 0 checks them all.")]
#: A curve's name, and the setting at one of its points.
Point = tuple[str, str]

app = typer.Typer(add_completion=False, help=__doc__)


def sweep(problem: Problem) -> dict[Point, Job]:
    def job(router: str, settings: Settings) -> Job:
        return Job(problem, MODES[f"{router}-8bit"], settings)

    orders, keys = {"raster": "native", "Hilbert": "hilbert"}, problem.k.shape[1]
    return {
        **{("Clustered", f"{d}"): job("clustered", Settings(density=d)) for d in DENSITIES},
        **{
            (f"SOL, {name} order", f"tau {tau}"): job("sol", Settings(tau=tau, token_order=order))
            for name, order in orders.items()
            for tau in TAUS
        },
        **{
            ("Skip-softmax", f"{t} keys"): job("skip", Settings(skip_factor=t * keys))
            for t in THRESHOLDS
        },
        (error_chart.DENSE, "8-bit"): Job(problem, EIGHT_BIT, Settings()),
    }


def problems(source: TensorFile, layers: str | None, device: str) -> Iterator[Problem]:
    target, numbers = devices.choose(device), chosen_layers(source, layers)
    with _display.progress(len(numbers)) as begin:
        for layer in numbers:
            begin(f"{source.path.name}, layer {layer}")
            problem = source.load(layer)
            tokens.check(problem)
            yield replace(problem, **{name: x.to(target) for name, x in problem.tensors.items()})


def chosen_layers(source: TensorFile, layers: str | None) -> list[int]:
    selection = Selection(layers)
    selection.check(set(source.layers))
    return [layer for layer in source.layers if layer in selection]


def density_of(job: Job) -> float:
    return 1.0 if job.sparse is None else job.density(job.routes())


def applying(jobs: Mapping[Point, Job]) -> dict[Point, Job]:
    reasons = {point: job.obstacle() for point, job in jobs.items()}
    for curve, reason in {(c, reason): None for (c, _), reason in reasons.items() if reason}:
        _display.note(f"skipped {curve}: {reason}")
    return {point: job for point, job in jobs.items() if not reasons[point]}


def update(figures: Path, section: str, about: Json, points: Mapping[Point, Json]) -> None:
    """Replaces one section of the file, with a line for each point."""
    stored = json.loads(figures.read_text()) if figures.exists() else {}
    rows = [{"curve": curve, "setting": setting, **row} for (curve, setting), row in points.items()]
    stored[section] = {**about, "points": rows}
    text = json.dumps(stored).replace('{"curve"', '\n  {"curve"').replace("]}, ", "]},\n ")
    with _files.replacing(figures) as draft:
        draft.write_text(text.replace(" \n", "\n") + "\n")
    _display.table(list(rows[0]), ([*map(str, row.values())] for row in rows), labels=2)


@app.command()
def errors(
    capture: Path, figures: Path, layers: Layers = None, rows: Rows = 512, device: str = "auto"
) -> None:
    """Sweep each method's setting on CAPTURE, and store the errors in the JSON file FIGURES."""
    source, found = TensorFile(capture), defaultdict(list)
    for problem in problems(source, layers, device):
        sampled = problem.sample_rows(rows)
        reference = problem.reference(sampled)
        for point, job in applying(sweep(problem)).items():
            error, _ = accuracy(fovea.attention(**job.arguments)[:, sampled], reference)
            found[point].append((density_of(job), error))
    about = {
        "model": source.metadata.get("model", capture.name),
        "inputs": json.loads(source.metadata.get("inputs", "[]")),
        "layers": spell_layers(chosen_layers(source, layers)),
        "tokens": problem.q.shape[1],
        "head_dim": problem.q.shape[3],
        "rows": len(sampled),
        "device": devices.label(devices.describe(problem.q.device)),
    }
    points = {
        point: {
            "density": round(statistics.fmean(density for density, _ in each), 4),
            "error": round(statistics.fmean(error for _, error in each), 4),
            "worst_error": round(max(error for _, error in each), 4),
        }
        for point, each in found.items()
    }
    update(figures, "errors", about, points)


def some_heads(source: TensorFile) -> Problem:
    """At most `TIMED_HEADS` of the first batch item, spread over the layers and the heads."""
    first, layers = source.load(source.layers[0]), source.layers
    heads, group = first.q.shape[2], first.q.shape[2] // first.k.shape[2]
    count, picked = min(TIMED_HEADS, heads * len(layers)), []
    for i in range(count):
        layer, head = divmod(i * heads * len(layers) // count, heads)
        each, shared = source.load(layers[layer]), head // group
        picked.append((each.q[:1, :, head], each.k[:1, :, shared], each.v[:1, :, shared]))
    q, k, v = (torch.stack(parts, 2) for parts in zip(*picked, strict=True))
    return replace(first, q=q, k=k, v=v, mask=None)


@app.command()
def times(
    capture: Path,
    figures: Path,
    heads: Annotated[int, typer.Option(min=1, help="How many to time at once.")] = 120,
    device: str = "auto",
) -> None:
    """Time the same sweep on a few of CAPTURE's heads, repeated, and store that in FIGURES."""
    target, few = devices.choose(device), some_heads(TensorFile(capture))
    copies = torch.arange(heads) % few.q.shape[2]
    problem = replace(few, **{name: x.to(target)[:, :, copies] for name, x in few.tensors.items()})

    def measure(call: Callable[[], object], density: float) -> Json:
        seconds, _ = timing.median_time(call, target, BUDGET)
        return {"density": round(density, 4), "ms": float(f"{1e3 * seconds:.4g}")}

    points = {
        point: measure(partial(fovea.attention, **job.arguments), density_of(job))
        for point, job in applying(sweep(problem)).items()
    }
    points[error_chart.PYTORCH, "16-bit"] = measure(problem.sdpa(), 1.0)
    about = {"device": devices.label(devices.describe(target)), "torch": torch.__version__}
    update(figures, "times", about | {"real_heads": few.q.shape[2], "heads": heads}, points)


@app.command()
def draw(figures: Path, chart: Path) -> None:
    """Draw FIGURES as CHART (.png, .svg or .pdf). Without times, there is no panel for them."""
    _files.check_picture(chart, inputs=[figures])
    error_chart.draw(json.loads(figures.read_text()), chart)


def shuffle(problem: Problem) -> tuple[Problem, torch.Tensor]:
    """With the tokens outside the sink in a random order; and where each token went."""
    if problem.mask is not None or problem.q.shape[1] != problem.k.shape[1]:
        raise ValueError("only self-attention without a mask can be shuffled")
    (start, stop), order = problem.sink or (0, 0), torch.arange(problem.q.shape[1])
    free = torch.cat([order[:start], order[stop:]])
    order[free] = free[torch.randperm(len(free), generator=torch.Generator().manual_seed(0))]
    moved = {name: x[:, order] for name, x in problem.tensors.items()}
    return replace(problem, **moved, grid=None), order.argsort().to(problem.q.device)


@app.command()
def compare(
    captures: list[Path], layers: Layers = None, rows: Rows = 512, device: str = "auto"
) -> None:
    """Print the mean error of a few settings on each capture, and on its tokens shuffled."""
    table = []
    for capture in captures:
        found: dict[str, list[list[float]]] = {"as captured": [], "shuffled": []}
        for problem in problems(TensorFile(capture), layers, device):
            sampled = problem.sample_rows(rows)
            reference, (shuffled, places) = problem.reference(sampled), shuffle(problem)
            for name, each, at in zip(found, (problem, shuffled), (sampled, places[sampled])):  # noqa: B905
                jobs = [sweep(each)[point] for point in COMPARED]
                outs = (fovea.attention(**job.arguments)[:, at] for job in jobs)
                found[name].append(
                    [*(accuracy(x, reference)[0] for x in outs), density_of(jobs[-1])]
                )
        for name, values in found.items():
            means = (statistics.fmean(column) for column in zip(*values, strict=True))
            table.append([capture.stem, name, *(f"{mean:.3f}" for mean in means)])
    columns = [f"{curve.partition(',')[0]} {setting}" for curve, setting in COMPARED]
    _display.table(["capture", "tokens", *columns, "SOL's density"], table, labels=2)


if __name__ == "__main__":
    try:
        app()
    except (ValueError, TypeError, NotImplementedError, OSError) as error:
        _display.note(f"error: {error}")
        raise SystemExit(1) from None
