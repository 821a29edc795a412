"""Measuring a problem in several modes on one device, beside PyTorch."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from fovea import _display
from fovea._display import Json
from fovea._measure import modes, timing, workloads
from fovea._measure.compare import Comparison, Result
from fovea._measure.jobs import Backend, applicable
from fovea._measure.modes import Mode, Settings
from fovea._measure.problem import Problem

_ROWS = 256


def measure(
    title: str,
    problem: Problem,
    settings: Settings,
    chosen: Sequence[Mode],
    backend: Backend,
    *,
    mask: bool,
) -> Iterator[Json]:
    """Yields a workload's entry each time that it gains a result."""
    jobs, skipped = applicable(problem, chosen, settings, backend)
    maskable = [job for job in jobs if mask and job.sparse is None]
    with _display.progress(1 + len(jobs) + len(maskable)) as begin:
        begin(f"{title}: PyTorch")
        plain = Comparison(problem, _ROWS, timing.SUSTAINED)
        padded = Comparison(workloads.padded(problem), _ROWS, timing.SUSTAINED) if mask else None
        baseline = plain.cudnn() if problem.q.is_cuda else plain.sdpa()
        results: list[Json] = []
        entry = {
            "backend": backend.value,
            **plain.describe(),
            "input_bytes": sum(tensor.nbytes for tensor in problem.tensors.values()),
            "settings": settings.describe(),
            "skipped": skipped,
            "results": results,
        }
        yield _add(entry, baseline, modes.EXACT)
        for job in jobs:
            begin(f"{title}: {job.mode.name}")
            unmasked = plain.measure(job, baseline, given_routes=True)
            yield _add(entry, unmasked, job.mode)
            if padded and job.sparse is None:
                begin(f"{title}: {job.mode.name}+mask")
                masked = padded.measure(replace(job, problem=padded.problem), baseline)
                yield _add(entry, masked, job.mode, mask_cost=masked.ms / unmasked.ms - 1)


def _add(entry: Json, result: Result, mode: Mode, *, mask_cost: float | None = None) -> Json:
    """Checks a result and appends it to `entry`, which is returned."""
    results, extra = entry["results"], result.extra_bytes
    share = None if extra is None else extra / entry["input_bytes"]
    costs = {"extra_share": share, "masked": mask_cost is not None, "mask_cost": mask_cost}
    results.append(asdict(result) | costs | mode.judge(result.error))
    exact = next((each["ms"] for each in results if each["mode"] == modes.EXACT.name), None)
    for each in results:
        each["over_exact"] = exact / each["ms"] if exact and each["router"] else None
    return entry
