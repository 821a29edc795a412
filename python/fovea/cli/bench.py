"""`fovea bench`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

import torch
import typer

import fovea
from fovea import _display
from fovea._display import Json, figure, three_digits
from fovea._measure import devices, modes, reports, timing, workloads
from fovea._measure.compare import Comparison, Result
from fovea._measure.jobs import Backend, Settings, applicable, settings_label, skipped_lines
from fovea._measure.modes import Mode
from fovea._measure.problem import Problem, shape_label
from fovea._measure.workloads import Input
from fovea.cli import bench_parallel, options
from fovea.cli.outputs import Outputs

_ROWS = 256
_MODES = ("exact", "8bit")


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD...",
            help=f"Any of {', '.join(workloads.WORKLOADS)}. "
            "The default is all but cpu-video on a GPU, and flux on the CPU; "
            "with VSA or the video input, only those that have a grid.",
        ),
    ] = None,
    *,
    mode: options.Modes = None,
    device: options.Device = "auto",
    backend: Annotated[
        Backend, typer.Option(help="Whose kernels to time. auto follows the device.")
    ] = Backend.AUTO,
    inputs: Annotated[
        list[Input] | None,
        typer.Option(
            "--input",
            help="N(0,1) noise, the default; smooth fields on the grid; or noise with an offset in "
            "V, or with a sink too. Repeat it for several. "
            "The skip modes have their own inputs.",
        ),
    ] = None,
    mask: Annotated[
        bool, typer.Option("--mask", help="Also time each dense mode under a key-padding mask.")
    ] = False,
    meshes: Annotated[
        list[str] | None,
        typer.Option(
            "--mesh",
            metavar="AXES",
            help="Under torchrun: a mesh to time, such as ulysses=4,ring=2 or attn2d=2x4. Repeat "
            "it for several. The default is Ulysses alone, and a ring alone.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the JSON.")
    ] = Path("fovea-bench.json"),
    chart: Annotated[
        bool, typer.Option("--chart/--no-chart", help="Draw a PNG chart beside the JSON.")
    ] = True,
    as_json: options.AsJson = False,
) -> None:
    """Time the standard workloads beside PyTorch, and write JSON and a chart."""
    sharded = bench_parallel.is_launched()
    if meshes and not sharded:
        raise ValueError("--mesh needs several ranks; run 'torchrun ... -m fovea bench'")
    if mask and sharded:
        raise ValueError("--mask times one device; leave it out under torchrun")
    if backend != Backend.AUTO and sharded:
        raise ValueError("--backend times one device; leave it out under torchrun")
    if backend == Backend.CPU and device == "auto":
        device = "cpu"
    chosen = modes.select(mode or _MODES)
    target = bench_parallel.choose_device(device) if sharded else devices.choose(device)
    _check_backend(backend, target)
    plan = _modes_by_input(chosen, inputs or [Input.GAUSS])
    video = Input.VIDEO.value in plan
    needs_grid = video or any(mode.router == "vsa" for mode in chosen)
    selected = workloads.select(names, target, needs_grid=needs_grid)
    for name, workload in selected.items():
        if video and workload.grid is None:
            raise ValueError(f"--input video needs a workload with a grid, and {name} has none")
    if sharded:
        bench_parallel.bench(selected, plan, meshes, target, output, as_json=as_json)
        return
    picture, files = output.with_suffix(".png"), Outputs()
    files.claim(output)
    if picture == output:
        raise ValueError(f"--output is {output}, but names the JSON file; end it in .json")
    if chart:
        files.claim(picture)
    report: Json = {
        **reports.header("fovea-bench", target),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "method": asdict(timing.SUSTAINED),
        "complete": False,
        "workloads": [],
    }
    if not as_json:
        forced = f", {backend.value} backend" * (backend != Backend.AUTO)
        _display.say(devices.label(report["device"]) + forced)
    with files:
        draft = files.lasting_draft(output)
        for position, (name, kind) in enumerate(itertools.product(selected, plan), 1):
            title = f"{name}, {kind} ({position} of {len(selected) * len(plan)})"
            entry: Json = {"name": name, "input": kind, "backend": backend.value}
            report["workloads"].append(entry)
            gated = any(mode.router == "vsa" for mode in plan[kind])
            problem = selected[name].make(kind, target)
            settings = selected[name].settings(kind, target, gated=gated)
            try:
                for measured in _measure(title, problem, settings, plan[kind], backend, mask=mask):
                    entry |= measured
                    reports.save(report, draft)
            finally:
                if "results" in entry and not as_json:
                    _print(entry)
            del problem, settings
        report["complete"] = True
        reports.save(report, draft)
        if as_json:
            print(_display.to_json(report))
        if chart:
            from fovea._measure.charts.bars import draw  # Here, since matplotlib is slow to import.

            draw(report, files.lasting_draft(picture))
        _check_passed(report)
    _display.note(f"wrote {output}" + f" and {picture}" * chart)


def _check_passed(report: Json) -> None:
    failed = [
        f"{entry['name']} {entry['input']} {_label(result)}"
        for entry in report["workloads"]
        for result in entry["results"]
        if not result["passed"]
    ]
    if failed:
        raise RuntimeError(f"wrong against float64: {', '.join(failed)}")


def _check_backend(backend: Backend, device: torch.device) -> None:
    """Refuses before any input is made."""
    probe = torch.empty(1, 128, 1, 128, dtype=torch.bfloat16, device=device)
    try:
        fovea.explain(probe, probe, probe, backend=backend.value)
    except (ValueError, NotImplementedError) as error:
        raise type(error)(f"--backend is {backend.value}, on {device}: {error}") from error


def _modes_by_input(chosen: Sequence[Mode], inputs: Sequence[Input]) -> dict[str, list[Mode]]:
    """Skip-softmax has two inputs of its own, and is timed beside the exact call on both."""
    skipping = [mode for mode in chosen if mode.router == "skip"]
    others = [mode for mode in chosen if mode not in skipping]
    plan = {kind.value: others for kind in inputs if others}
    if skipping:
        for kind in (Input.GAUSS.value, workloads.SKIPPABLE):
            plan[kind] = list(dict.fromkeys([modes.EXACT, *plan.get(kind, []), *skipping]))
    return plan


def _measure(
    title: str,
    problem: Problem,
    settings: Settings,
    chosen: Sequence[Mode],
    backend: Backend,
    *,
    mask: bool,
) -> Iterator[Json]:
    """Yields a workload's entry each time that it gains a result."""
    calls, skipped = applicable(problem, chosen, settings, backend)
    maskable = [call for call in calls if mask and call.sparse is None]
    with _display.progress(1 + len(calls) + len(maskable)) as begin:
        begin(f"{title}: PyTorch")
        plain = Comparison(problem, _ROWS, timing.SUSTAINED)
        padded = Comparison(workloads.padded(problem), _ROWS, timing.SUSTAINED) if mask else None
        baseline = plain.cudnn() if problem.q.is_cuda else plain.sdpa()
        results: list[Json] = []
        entry = {
            **plain.describe(),
            "input_bytes": sum(tensor.nbytes for tensor in problem.tensors.values()),
            "settings": settings.describe(),
            "skipped": skipped,
            "results": results,
        }
        yield _add(entry, baseline, modes.EXACT)
        for call in calls:
            begin(f"{title}: {call.mode.name}")
            unmasked = plain.measure(call, baseline, given_routes=True)
            yield _add(entry, unmasked, call.mode)
            if padded and call.sparse is None:
                begin(f"{title}: {call.mode.name}+mask")
                masked = padded.measure(replace(call, problem=padded.problem), baseline)
                yield _add(entry, masked, call.mode, mask_cost=masked.ms / unmasked.ms - 1)


def _add(entry: Json, result: Result, mode: Mode, *, mask_cost: float | None = None) -> Json:
    """Checks a result and appends it to `entry`, which is returned."""
    results, extra = entry["results"], result.extra_bytes
    results.append(
        {
            **asdict(result),
            "extra_share": None if extra is None else extra / entry["input_bytes"],
            "masked": mask_cost is not None,
            "mask_cost": mask_cost,
            "bound": mode.bound,
            "passed": result.error is not None and result.error <= mode.bound,
        }
    )
    exact = next((each["ms"] for each in results if each["mode"] == modes.EXACT.name), None)
    for each in results:
        each["over_exact"] = exact / each["ms"] if exact and each["router"] else None
    return entry


def _label(result: Json) -> str:
    return f"{result['mode']}{'+mask' * result['masked']}"


def _cells(result: Json) -> dict[str, str]:
    extra = result["extra_bytes"]
    return {
        "mode": _label(result),
        "ms": three_digits(result["ms"]),
        "TOPS": three_digits(result["tops"]),
        "speed-up": figure(result["speedup"], ".2f", "x"),
        "over exact": figure(result["over_exact"], ".3f", "x"),
        "density": figure(result["density"], ".1%"),
        "error": figure(result["error"], ".4f"),
        "check": "ok" if result["passed"] else "FAILED",
        "extra MiB": figure(None if extra is None else extra / 2**20, ",.1f"),
        "of QKV": figure(result["extra_share"], ".0%"),
        "mask cost": figure(result["mask_cost"], "+.1%"),
    }


def _print(entry: Json) -> None:
    rows = [_cells(result) for result in entry["results"]]
    header = [column for column in rows[0] if any(row[column] != "-" for row in rows)]
    _display.say()
    _display.say(f"{entry['name']}, {entry['input']} input: {shape_label(entry)}")
    if sparse := settings_label(entry["settings"], entry["results"]):
        _display.say(sparse)
    _display.table(header, ([row[column] for column in header] for row in rows))
    for line in skipped_lines(entry["skipped"]):
        _display.say(line)
