"""`fovea bench`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

import typer

from fovea.cli import devices, display, modes, options, paths, timing, workloads
from fovea.cli.compare import Comparison, Result, check_modes
from fovea.cli.display import Json, figure, three_digits
from fovea.cli.modes import Mode
from fovea.cli.problem import Problem, shape_label

_ROWS = 256


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD...",
            help=f"Any of {', '.join(workloads.WORKLOADS)}. "
            "The default is all on a GPU, and flux on the CPU.",
        ),
    ] = None,
    *,
    mode: options.Modes = None,
    device: options.Device = "auto",
    mask: Annotated[
        bool, typer.Option("--mask", help="Also time each mode under a key-padding mask.")
    ] = False,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the JSON.")
    ] = Path("fovea-bench.json"),
    chart: Annotated[
        bool, typer.Option("--chart/--no-chart", help="Draw a PNG chart beside the JSON.")
    ] = True,
    as_json: options.AsJson = False,
) -> None:
    """Time the standard workloads beside PyTorch, and write JSON and a chart."""
    chosen, target = modes.select(mode), devices.choose(device)
    selected = workloads.select(names, target)
    paths.check_writable(output)
    picture = output.with_suffix(".png")
    if picture == output:
        raise ValueError(f"--output is {output}, but names the JSON file; end it in .json")
    if chart:
        paths.check_writable(picture)
    report: Json = {
        "format": "fovea-bench",
        "version": 1,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": devices.describe(target),
        "software": devices.software(),
        "method": asdict(timing.SUSTAINED),
        "complete": False,
        "workloads": [],
    }
    if not as_json:
        display.say(devices.label(report["device"]))
    for position, (name, workload) in enumerate(selected.items(), 1):
        title = f"{name} ({position} of {len(selected)})"
        entry: Json = {"name": name}
        report["workloads"].append(entry)
        for measured in _measure(title, workload.make(target), chosen, mask=mask):
            entry |= measured
            _save(report, output)
        if not as_json:
            _print(entry)
    report["complete"] = True
    _save(report, output)
    if as_json:
        print(display.to_json(report))
    if chart:
        from fovea.cli.chart import draw  # Here, since matplotlib is slow to import.

        draw(report, picture)
    display.note(f"wrote {output}" + f" and {picture}" * chart)
    failed = [
        f"{entry['name']} {_label(result)}"
        for entry in report["workloads"]
        for result in entry["results"]
        if not result["passed"]
    ]
    if failed:
        raise RuntimeError(f"wrong against float64: {', '.join(failed)}")


def _measure(title: str, problem: Problem, chosen: Sequence[Mode], *, mask: bool) -> Iterator[Json]:
    """Yields a workload's entry each time that it gains a result."""
    with display.progress(1 + len(chosen) * (1 + mask)) as begin:
        begin(f"{title}: PyTorch")
        check_modes(problem, chosen)
        plain = Comparison(problem, _ROWS, timing.SUSTAINED)
        padded = Comparison(workloads.padded(problem), _ROWS, timing.SUSTAINED) if mask else None
        baseline = plain.cudnn() if problem.q.is_cuda else plain.sdpa()
        results = [_checked(baseline, modes.EXACT)]
        input_bytes = sum(tensor.nbytes for tensor in problem.tensors.values())
        entry = {**plain.describe(), "input_bytes": input_bytes, "results": results}
        yield entry
        for mode in chosen:
            begin(f"{title}: {mode.name}")
            unmasked = plain.mode(mode, baseline)
            results.append(_checked(unmasked, mode))
            yield entry
            if padded:
                begin(f"{title}: {mode.name}+mask")
                masked = padded.mode(mode, baseline)
                results.append(_checked(masked, mode, mask_cost=masked.ms / unmasked.ms - 1))
                yield entry


def _checked(result: Result, mode: Mode, *, mask_cost: float | None = None) -> Json:
    return {
        **asdict(result),
        "masked": mask_cost is not None,
        "mask_cost": mask_cost,
        "bound": mode.bound,
        "passed": result.error is not None and result.error <= mode.bound,
    }


def _save(report: Json, path: Path) -> None:
    with paths.replacing(path) as draft:
        draft.write_text(display.to_json(report) + "\n")


def _label(result: Json) -> str:
    return f"{result['mode']}{'+mask' * result['masked']}"


def _print(entry: Json) -> None:
    def cells(result: Json) -> list[str]:
        extra = result["extra_bytes"]
        return [
            _label(result),
            three_digits(result["ms"]),
            three_digits(result["tops"]),
            figure(result["speedup"], ".2f", "x"),
            figure(result["error"], ".4f"),
            "ok" if result["passed"] else "FAILED",
            figure(None if extra is None else extra / 2**20, ",.1f"),
            figure(result["mask_cost"], "+.1%"),
        ]

    header = ["mode", "ms", "TOPS", "speed-up", "error", "check", "extra MiB"]
    if any(result["masked"] for result in entry["results"]):
        header.append("mask cost")
    display.say()
    display.say(f"{entry['name']}: {shape_label(entry)}")
    display.table(header, (cells(result)[: len(header)] for result in entry["results"]))
