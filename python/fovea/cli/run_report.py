"""The report of `fovea run` and `fovea demo`, as JSON and as tables."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

import torch

from fovea import _display
from fovea._display import Json, figure, three_digits
from fovea._measure import devices, reports, timing
from fovea._measure.jobs import skipped_lines
from fovea._measure.modes import ROUTERS, Settings, settings_label
from fovea._measure.problem import shape_label
from fovea.config._values import spell_layers

_LEGEND = """Times are for the whole call; sdpa is PyTorch's attention.
Error (relative L2) and cosine are against float64 dense attention,
on {rows}.
The worst head and row show their own error, after their place: h is the head,
r the query, b the batch item and L the layer."""


def build(
    about: Json, device: torch.device, budget: timing.Budget, settings: Settings, layers: list[Json]
) -> Json:
    names = dict.fromkeys(result["mode"] for layer in layers for result in layer["results"])
    return {
        **reports.header("fovea-run", device),
        "input": about,
        "method": asdict(budget),
        "settings": settings.describe(),
        "layers": layers,
        "summary": [_summarise(layers, name) for name in names],
    }


def _summarise(layers: list[Json], mode: str) -> Json:
    """One mode's total time and worst accuracy. An output that is not finite is the worst."""
    results = {each["layer"]: r for each in layers for r in each["results"] if r["mode"] == mode}
    broken = [layer for layer, result in results.items() if result["error"] is None]
    worst = broken[0] if broken else max(results, key=lambda layer: results[layer]["error"])
    ms = sum(result["ms"] for result in results.values())
    baseline = sum(layer["results"][0]["ms"] for layer in layers if layer["layer"] in results)
    router = results[worst]["router"]

    def worst_of(key: str) -> Json:
        places = ({"layer": layer, **result[key]} for layer, result in results.items())
        return max(places, key=lambda place: place["error"])

    return {
        "mode": mode,
        "router": router,
        "layers": list(results),
        "ms": ms,
        "speedup": baseline / ms,
        "density": statistics.fmean(r["density"] for r in results.values()) if router else None,
        "error": results[worst]["error"],
        "cosine": None if broken else min(result["cosine"] for result in results.values()),
        "worst_layer": worst,
        "mean_error": None if broken else statistics.fmean(r["error"] for r in results.values()),
        "worst_head": None if broken else worst_of("worst_head"),
        "worst_row": None if broken else worst_of("worst_row"),
    }


def check(report: Json, *, as_json: bool) -> None:
    """If a mode's output was not finite, shows the report and fails."""
    for result in report["summary"][1:]:
        if result["error"] is None:
            _display.show(report, as_text, as_json=as_json)
            raise RuntimeError(
                f"mode {result['mode']} gave NaN or infinity on layer {result['worst_layer']}"
            )


def _place(worst: Json | None, *, batched: bool) -> str:
    """Such as "L2 h5 r130 0.0412"."""
    if worst is None:
        return "-"
    letters = {"layer": "L", **({"batch": "b"} if batched else {}), "head": "h", "row": "r"}
    where = [f"{letter}{worst[key]}" for key, letter in letters.items() if key in worst]
    return " ".join([*where, f"{worst['error']:.4f}"])


def _cells(result: Json, *, batched: bool) -> list[str]:
    return [
        result["mode"],
        three_digits(result["ms"]),
        figure(result["speedup"], ".2f", "x"),
        figure(result["density"], ".1%"),
        figure(result["error"], ".5f"),
        figure(result["cosine"], ".6f"),
        _place(result["worst_head"], batched=batched),
        _place(result["worst_row"], batched=batched),
    ]


def as_text(report: Json) -> None:
    about, layers = report["input"], report["layers"]
    _display.say(f"Input   {about['name']}")
    if about["model"]:
        _display.say(f"Model   {about['model']:.200}")
    _display.say(*_each_once(layers, lambda layer: [f"Shape   {shape_label(layer)}"]))
    _display.say(f"Device  {devices.label(report['device'])}")
    if sparse := settings_label(report["settings"], report["summary"]):
        _display.say(f"Sparse  {sparse}")
    _display.say("")

    header = ["mode", "ms", "speed-up", "density", "error", "cosine", "worst head", "worst row"]
    cells = partial(_cells, batched=any(layer["batch"] > 1 for layer in layers))
    if len(layers) == 1 and layers[0]["layer"] == 0:
        _display.table(header, map(cells, layers[0]["results"]))
    else:
        rows = [[str(each["layer"]), *cells(r)] for each in layers for r in each["results"]]
        _display.table(["layer", *header], rows, labels=2)
    if len(layers) > 1:
        _display.say(
            "", f"All {len(layers)} layers: total time, mean density, worst error and cosine"
        )
        rows = [
            [*cells(result), str(result["worst_layer"]), figure(result["mean_error"], ".5f")]
            for result in report["summary"]
        ]
        _display.table([*header, "worst layer", "mean error"], rows)
    if skipped := list(_each_once(layers, lambda layer: skipped_lines(layer["skipped"]))):
        _display.say("", *skipped)
    _print_notes(report)


def _each_once(layers: list[Json], lines_of: Callable[[Json], list[str]]) -> Iterator[str]:
    """The layers' lines. One that does not hold for all of them names its layers."""
    lines: dict[str, set[int]] = {}
    for layer in layers:
        for line in lines_of(layer):
            lines.setdefault(line, set()).add(layer["layer"])
    for line, numbers in lines.items():
        yield line + f" (layers {spell_layers(numbers)})" * (len(numbers) < len(layers))


def _print_notes(report: Json) -> None:
    about, layers = report["input"], report["layers"]
    routers = {result["router"] for result in report["summary"]} - {None}
    sampled = [each["checked_rows"] for each in layers if each["checked_rows"] < each["queries"]]
    rows = f"{sampled[0]:,} sampled rows, the last included" if sampled else "all rows"
    _display.say("", *_LEGEND.format(rows=rows).splitlines())
    if routers:
        _display.say("Density is the share of blocks of 64 x 64 scores that are used exactly.")
    _display.say(*(line for name in ROUTERS if name in routers for line in ROUTERS[name].caveat))
    if any(layer["cast"] for layer in layers):
        _display.say("The float32 inputs were first cast to bfloat16 for the GPU.")
    if about["synthetic"]:
        _display.say("This input is synthetic. For a real model's, see 'fovea capture'.")
