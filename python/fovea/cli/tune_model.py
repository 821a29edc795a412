"""`fovea tune MODEL --max-error E`."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fovea import Config, _display
from fovea._display import Json, three_digits
from fovea._measure import devices, layer_search, reports
from fovea._measure.layer_search import EXACT, SETTINGS, Cell, Table
from fovea._pretrained.pipeline import Pipeline
from fovea._words import prefixing
from fovea.cli.outputs import Outputs
from fovea.config._sections import PHASES
from fovea.config._values import spell_layers
from fovea.integrations._accelerate import denoisers
from fovea.integrations._registry import adapter_for

#: For a pipeline that takes them, unless the user gives others.
FALLBACKS = {
    "prompt": "A red fox trots along a forest path at sunrise, and leaves drift past the camera",
    "steps": 8,
}

_CHECKS = 3


@dataclass(frozen=True)
class Goal:
    max_error: float
    #: None for a model that can have no phases, and no sparse attention.
    cutoff: float | None
    rows: int

    def __post_init__(self) -> None:
        if not 0 < self.max_error < math.inf:
            raise ValueError(f"--max-error is {self.max_error}; use a number above 0, such as 0.05")
        if self.cutoff is not None and not 0 < self.cutoff <= 1:
            raise ValueError(f"--cutoff is {self.cutoff}; use a timestep above 0 and at most 1")


def tune_model(
    load: Callable[[], Pipeline], goal: Goal, output: Path, files: Outputs, *, as_json: bool
) -> None:
    if output.suffix.lower() not in (".yaml", ".yml"):
        raise ValueError(f"--output is {output}; end the config's name in .yaml")
    chart = output.with_suffix(".png")
    files.claim(output)
    with prefixing("the heat map is named after --output, and ", OSError):
        files.claim(chart)
    pipeline = load()
    models = denoisers(pipeline.pipe).items()
    if any(adapter_for(model, name).is_trained_sparse() for name, model in models):
        raise NotImplementedError(
            f"{pipeline.name} was trained with VSA, so exact attention is no reference for it; "
            "use the preset fast"
        )
    if not layer_search.can_be_sparse(pipeline.pipe):
        _display.note(f"fovea has no adapter for {pipeline.name}, so only dense settings are tried")
        goal = replace(goal, cutoff=None)
    table, chosen, checked = _search(pipeline, goal)
    report: Json = {
        **reports.header("fovea-tune-model", pipeline.device),
        "model": pipeline.name,
        "max_error": goal.max_error,
        "cutoff": goal.cutoff,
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
        layer_search.to_config(chosen, goal.cutoff).save(files.lasting_draft(output))
        heat_map.draw(report, files.draft(chart))
    _display.show(report, _print, as_json=as_json)
    if goal.cutoff and (missing := set(PHASES) - {cell.phase for cell in chosen}):
        _display.note(f"no step was in the {missing.pop()} phase, so it stays exact (see --steps)")
    _display.note(f"wrote {output} and {chart}")


def _search(pipeline: Pipeline, goal: Goal) -> tuple[Table, dict[Cell, str], Table]:
    """All that was measured, the choices, and their errors on another seed."""
    names = [name for name, setting in SETTINGS.items() if goal.cutoff or not setting.sparse]

    def measure(label: str, seed: int, chosen: Mapping[Cell, str] | None) -> Table:
        config = (
            layer_search.to_config(chosen, goal.cutoff, "fovea")
            if chosen
            else Config(kernel="fovea")
        )
        return layer_search.measure(
            pipeline.pipe,
            partial(pipeline.run, label, seed_offset=seed, output_type="latent"),
            layer_search.with_phases(config, goal.cutoff),
            goal.rows,
            lambda cell: [chosen[cell]] if chosen else names,
        )

    table = measure("measuring", 0, None)
    if not table:
        raise NotImplementedError(f"{pipeline.name} ran no self-attention that fovea could measure")
    for seed in range(1, _CHECKS + 1):
        chosen = layer_search.fastest(table, goal.max_error)
        checked = measure("checking on another seed", seed, chosen)
        over = [
            cell
            for cell, name in chosen.items()
            if name != EXACT and checked[cell][name].error > goal.max_error
        ]
        if not over:
            break
        for cell in over:
            table[cell][chosen[cell]].error = checked[cell][chosen[cell]].error
    return table, chosen | dict.fromkeys(over, EXACT), checked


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
