"""Measuring the rows of attention calls, with `fovea bench`'s inputs, checks and timing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import ModuleType

import torch

from _figures import rivals
from _figures.plan import CHECKED_ROWS, CLUSTERED, Row, Scale
from _figures.store import Measured, cell
from fovea._display import Json
from fovea._measure.compare import Comparison
from fovea._measure.jobs import Backend, Job
from fovea._measure.modes import MODES


def measure(
    rows: Sequence[Row], modules: Mapping[str, ModuleType], scale: Scale, device: torch.device
) -> Iterator[Measured]:
    """Makes each input once, and times a call once however many tables show it."""
    by_input: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        by_input.setdefault((row.workload, row.input), []).append(row)
    for group in by_input.values():
        yield from _on_one_input(group, modules, scale, device)


def _on_one_input(
    rows: Sequence[Row], modules: Mapping[str, ModuleType], scale: Scale, device: torch.device
) -> Iterator[Measured]:
    workload, kind = scale.workload(rows[0].workload), rows[0].input
    modes = [MODES[name] for row in rows for name in row.columns if name in MODES]
    problem, settings = workload.make(kind, device), workload.settings(kind, device, modes)
    settings = replace(settings, density=CLUSTERED.get(rows[0].workload, settings.density))
    comparison = Comparison(problem, CHECKED_ROWS, scale.method)
    done: dict[tuple[str, Backend], Json] = {}
    for row in rows:
        # A dry run on the CPU has only the one backend.
        backend = row.backend if device.type == "cuda" else Backend.AUTO
        for name in row.columns:
            if (name, backend) in done:
                continue
            done[name, backend] = (
                _fovea(comparison, Job(problem, MODES[name], settings, backend))
                if name in MODES
                else _rival(comparison, name, modules)
            )
        yield row.section, row.name, {name: done[name, backend] for name in row.columns}


def _fovea(comparison: Comparison, call: Job) -> Json:
    try:
        result = comparison.measure(call, None, given_routes=True)
    except NotImplementedError as error:
        return refusal(error)
    inputs = sum(tensor.nbytes for tensor in call.problem.tensors.values())
    return cell(
        result.error,
        call.mode.bound,
        ms=result.ms,
        tops=result.tops,
        density=result.density,
        extra_share=None if result.extra_bytes is None else result.extra_bytes / inputs,
    )


def _rival(comparison: Comparison, name: str, modules: Mapping[str, ModuleType]) -> Json:
    try:
        with rivals.selected(name, comparison.problem):
            result = comparison.rival(name, rivals.call(name, comparison.problem, modules))
    except Exception as error:  # Each library refuses in its own way, even with assertions.
        return refusal(error)
    return cell(result.error, rivals.bound(name), ms=result.ms, tops=result.tops)


def refusal(error: Exception) -> Json:
    return {"refused": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
