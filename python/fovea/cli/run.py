"""`fovea run` and `fovea demo`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import torch
import typer

import fovea
from fovea import _synthetic
from fovea.cli import devices, display, modes, options, paths, timing
from fovea.cli.compare import Comparison, check_modes
from fovea.cli.display import Json, figure, three_digits
from fovea.cli.layers import Selection, spell
from fovea.cli.modes import Mode
from fovea.cli.problem import Problem, shape_label
from fovea.cli.tensor_file import TensorFile

_ROWS = 512


def run(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="A safetensors file with q, k and v as (batch, tokens, heads, head size), "
            "or one written by 'fovea capture'.",
        ),
    ],
    *,
    mode: options.Modes = None,
    device: options.Device = "auto",
    layers: options.Layers = None,
    causal: Annotated[
        bool | None, typer.Option("--causal/--no-causal", help="Override the file's causal flag.")
    ] = None,
    scale: Annotated[
        float | None,
        typer.Option(metavar="X", help="Override the file's scale, or 1/sqrt(head size)."),
    ] = None,
    rows: Annotated[
        int, typer.Option(min=0, metavar="N", help="Query rows to check; 0 checks them all.")
    ] = _ROWS,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the last mode's output here."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare speed and error with PyTorch's on a file of Q, K and V."""
    chosen, selection = modes.select(mode), Selection(layers)
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"--scale is {scale}; use a finite number")
    source = TensorFile(file)
    selection.check(set(source.layers))
    if output:
        paths.check_writable(output, inputs=[file])
    target = devices.choose(device)
    numbers = [layer for layer in source.layers if layer in selection]

    entries, outputs = [], {}
    with display.progress(len(numbers) * (1 + len(chosen))) as begin:
        for layer in numbers:
            stored = source.load(layer)
            problem = replace(
                _on_device(stored, target),
                scale=stored.scale if scale is None else scale,
                causal=stored.causal if causal is None else causal,
            )
            try:
                check_modes(problem, chosen)
            except (ValueError, TypeError, NotImplementedError) as error:
                where = f"{file}, layer {layer}" if source.is_capture else file
                raise type(error)(f"{where}: {error}") from error
            entry = _compare(layer, Comparison(problem, rows, timing.BRIEF), chosen, begin)
            entries.append({**entry, "cast": problem.q.dtype != stored.q.dtype})
            if output:
                outputs[layer] = fovea.attention(**problem.arguments, **chosen[-1].options).cpu()
            del stored, problem
    if output:
        source.save_outputs(output, outputs, chosen[-1].name)
    about = {"name": str(file), "model": source.metadata.get("model"), "synthetic": False}
    _finish(_report(about, target, timing.BRIEF, entries), as_json=as_json)
    if output:
        display.note(f"saved the output of {chosen[-1].name} to {output}")


def demo(
    *, mode: options.Modes = None, device: options.Device = "auto", as_json: options.AsJson = False
) -> None:
    """Do as 'run' does on a synthetic video-like input. Needs no download."""
    chosen, target = modes.select(mode), devices.choose(device)
    grid, heads, method = _demo_size(target)
    with display.progress(1 + len(chosen)) as begin:
        problem = Problem(*_synthetic.make("video", grid, heads, device=target))
        check_modes(problem, chosen)
        entry = _compare(0, Comparison(problem, _ROWS, method), chosen, begin)
    name = f"synthetic video-like input on a {'x'.join(map(str, grid))} grid"
    about = {"name": name, "model": None, "synthetic": True}
    _finish(_report(about, target, method, [{**entry, "cast": False}]), as_json=as_json)


def _demo_size(device: torch.device) -> tuple[tuple[int, int, int], int, timing.Method]:
    if device.type == "cuda":
        return (21, 30, 52), 12, timing.SUSTAINED  # Wan 1.3B at 480p, 81 frames.
    return (4, 24, 32), min(torch.get_num_threads(), 32), timing.BRIEF


def _on_device(problem: Problem, device: torch.device) -> Problem:
    narrow = device.type == "cuda" and problem.q.dtype == torch.float32
    dtype = torch.bfloat16 if narrow else problem.q.dtype
    q, k, v = (tensor.to(device, dtype) for tensor in (problem.q, problem.k, problem.v))
    mask = None if problem.mask is None else problem.mask.to(device)
    return replace(problem, q=q, k=k, v=v, mask=mask)


def _compare(
    layer: int, comparison: Comparison, chosen: Sequence[Mode], begin: Callable[[str], None]
) -> Json:
    begin(f"layer {layer}: sdpa")
    results = [comparison.sdpa()]
    for mode in chosen:
        begin(f"layer {layer}: {mode.name}")
        results.append(comparison.mode(mode, results[0]))
    return {"layer": layer, **comparison.describe(), "results": list(map(asdict, results))}


def _report(about: Json, device: torch.device, method: timing.Method, layers: list[Json]) -> Json:
    return {
        "format": "fovea-run",
        "version": 1,
        "input": about,
        "device": devices.describe(device),
        "software": devices.software(),
        "method": asdict(method),
        "layers": layers,
        "summary": [_summarise(layers, index) for index in range(len(layers[0]["results"]))],
    }


def _summarise(layers: list[Json], index: int) -> Json:
    """One mode's total time and worst accuracy. An output that is not finite is the worst."""
    results = {layer["layer"]: layer["results"][index] for layer in layers}
    broken = [layer for layer, result in results.items() if result["error"] is None]
    worst = broken[0] if broken else max(results, key=lambda layer: results[layer]["error"])
    ms = sum(result["ms"] for result in results.values())
    return {
        "mode": results[worst]["mode"],
        "ms": ms,
        "speedup": sum(layer["results"][0]["ms"] for layer in layers) / ms,
        "error": results[worst]["error"],
        "cosine": None if broken else min(result["cosine"] for result in results.values()),
        "worst_layer": worst,
    }


def _finish(report: Json, *, as_json: bool) -> None:
    if as_json:
        print(display.to_json(report))
    else:
        _print(report)
    for result in report["summary"][1:]:
        if result["error"] is None:
            raise RuntimeError(
                f"mode {result['mode']} gave NaN or infinity on layer {result['worst_layer']}"
            )


def _cells(result: Json) -> list[str]:
    return [
        result["mode"],
        three_digits(result["ms"]),
        figure(result["speedup"], ".2f", "x"),
        figure(result["error"], ".5f"),
        figure(result["cosine"], ".6f"),
    ]


def _print(report: Json) -> None:
    about, layers = report["input"], report["layers"]
    display.say(f"Input   {about['name']}")
    if about["model"]:
        display.say(f"Model   {about['model']:.200}")
    shapes: dict[str, set[int]] = {}
    for layer in layers:
        shapes.setdefault(shape_label(layer), set()).add(layer["layer"])
    for shape, numbers in shapes.items():
        display.say(f"Shape   {shape}" + f" (layers {spell(numbers)})" * (len(shapes) > 1))
    display.say(f"Device  {devices.label(report['device'])}")
    display.say()

    header = ["mode", "ms", "speed-up", "error", "cosine"]
    if len(layers) == 1 and layers[0]["layer"] == 0:
        display.table(header, map(_cells, layers[0]["results"]))
    else:
        rows = [[str(each["layer"]), *_cells(r)] for each in layers for r in each["results"]]
        display.table(["layer", *header], rows, labels=2)
    if len(layers) > 1:
        display.say()
        display.say(f"All {len(layers)} layers: total time, worst error and cosine")
        rows = [[*_cells(result), str(result["worst_layer"])] for result in report["summary"]]
        display.table([*header, "worst layer"], rows)

    sampled = [each["checked_rows"] for each in layers if each["checked_rows"] < each["queries"]]
    display.say()
    display.say("Times are for the whole call; sdpa is PyTorch's attention.")
    display.say("Error (relative L2) and cosine are against float64,")
    display.say(
        f"on {sampled[0]:,} sampled rows, the last included." if sampled else "on all rows."
    )
    if any(layer["cast"] for layer in layers):
        display.say("The float32 inputs were first cast to bfloat16 for the GPU.")
    if about["synthetic"]:
        display.say("This input is synthetic. For a real model's, see 'fovea capture'.")
