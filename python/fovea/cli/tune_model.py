"""`fovea tune MODEL --max-error E`."""

import math
import statistics
from dataclasses import replace
from pathlib import Path

from fovea import _display
from fovea._display import Json, three_digits
from fovea._measure import devices, layer_search, reports
from fovea._measure.layer_search import EXACT, Cell, Goal, Table
from fovea._pretrained.pipeline import Pipeline, Request
from fovea._words import prefixing
from fovea.cli.outputs import Outputs
from fovea.config._sections import PHASES
from fovea.config._values import spell_layers
from fovea.integrations._accelerate import denoisers
from fovea.integrations._registry import adapter_for

#: For a pipeline that takes them, unless the user gives others.
_FALLBACKS = {
    "prompt": "A red fox trots along a forest path at sunrise, and leaves drift past the camera",
    "steps": 8,
}


def tune_model(request: Request, goal: Goal, output: Path, *, as_json: bool) -> None:
    if output.suffix.lower() not in (".yaml", ".yml"):
        raise ValueError(f"--output is {output}; end the config's name in .yaml")
    chart, files = output.with_suffix(".png"), Outputs([request.image], request.model)
    files.claim(output)
    with prefixing("the heat map is named after --output, and ", OSError):
        files.claim(chart)
    pipeline = Pipeline(request, _FALLBACKS)
    models = denoisers(pipeline.pipe).items()
    if any(adapter_for(model, name).is_trained_sparse() for name, model in models):
        raise NotImplementedError(
            f"{pipeline.name} was trained with VSA, so exact attention is no reference for it; "
            "use the preset fast"
        )
    if not layer_search.can_be_sparse(pipeline.pipe):
        _display.note(f"fovea has no adapter for {pipeline.name}, so only dense settings are tried")
        goal = replace(goal, phases=None)
    table, chosen, checked = layer_search.search(pipeline, goal)
    report: Json = {
        **reports.header("fovea-tune-model", pipeline.device),
        "model": pipeline.name,
        "max_error": goal.max_error,
        "dense_steps": goal.phases and goal.phases.dense_steps,
        "cutoff": goal.phases and goal.phases.cutoff,
        "config": str(output),
        "cells": [_describe(cell, name, table, checked) for cell, name in chosen.items()],
    }
    if max(cell["error"] or 0 for cell in report["cells"]) > goal.max_error:
        _display.show(report, _print, as_json=as_json)
        raise RuntimeError(
            f"--max-error is {goal.max_error}, which exact attention's own rounding exceeds"
        )
    from fovea._measure.charts import heat_map  # matplotlib is slow to import.

    with files:
        layer_search.to_config(chosen, goal.phases).save(files.lasting_draft(output))
        heat_map.draw(report, files.draft(chart))
    _display.show(report, _print, as_json=as_json)
    if goal.phases and (missing := set(PHASES) - {cell.phase for cell in chosen}):
        _display.note(f"no step was in the {missing.pop()} phase, so it stays exact (see --steps)")
    _display.note(f"wrote {output} and {chart}")


def _describe(cell: Cell, chosen: str, table: Table, checked: Table) -> Json:
    trials = {
        name: {
            "error": entry.error if math.isfinite(entry.error) else None,
            "ms": entry.ms,
            "density": statistics.fmean(entry.densities),
        }
        for name, entry in table[cell].items()
    }
    again = checked[cell].get(chosen)
    return {
        **cell._asdict(),
        "setting": chosen,
        **trials[chosen],
        "checked_error": again.error if again and math.isfinite(again.error) else None,
        "trials": trials,
    }


def _print(report: Json) -> None:
    groups: dict[tuple[str, str, str], list[Json]] = {}
    for cell in report["cells"]:
        groups.setdefault((cell["transformer"], cell["phase"], cell["setting"]), []).append(cell)
    rows = [
        [
            *key,
            spell_layers([cell["layer"] for cell in cells]),
            f"{max(max(cell['error'] or 0, cell['checked_error'] or 0) for cell in cells):.4f}",
            f"{statistics.fmean(cell['density'] for cell in cells):.0%}",
            three_digits(statistics.fmean(cell["ms"] for cell in cells)),
            three_digits(statistics.fmean(cell["trials"][EXACT]["ms"] for cell in cells)),
        ]
        for key, cells in groups.items()
    ]
    _display.say(devices.label(report["device"]))
    header = ["transformer", "phase", "setting", "layers", "error", "density", "ms", "exact ms"]
    _display.table(header, rows, labels=4)
