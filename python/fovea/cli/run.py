"""`fovea run` and `fovea demo`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import fovea
from fovea import _display
from fovea._captures import tokens
from fovea._captures.selection import Selection
from fovea._captures.tensor_file import TensorFile
from fovea._display import Json
from fovea._measure import devices, modes, synthetic, timing
from fovea._measure.compare import Comparison
from fovea._measure.jobs import Job, applicable, skipped_lines
from fovea._measure.modes import Settings
from fovea._measure.problem import Grid, Problem
from fovea._words import prefixing
from fovea.cli import options, run_report
from fovea.cli.outputs import Outputs

_ROWS = 512
_MODES = ("exact", "8bit", "sparse")
_MAX_DEMO_TOKENS = 2**18


def run(
    file: Path,
    *,
    mode: list[str] | None = None,
    device: str = "auto",
    layers: str | None = None,
    heads: str | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    grid: str | None = None,
    sink: str | None = None,
    drop_sink: bool = False,
    ignore: str = "",
    sparsity: float = Settings.sparsity,
    tau: float = Settings.tau,
    thresh_type: str = Settings.thresh_type,
    token_order: str = Settings.token_order,
    density: float = Settings.density,
    skip_factor: float = Settings.skip_factor,
    rows: int = _ROWS,
    output: Path | None = None,
    routes: Path | None = None,
    as_json: bool = False,
) -> None:
    """Compare speed and error with PyTorch's on a file of Q, K and V.

    Args:
        file: A safetensors file with q, k and v as (batch, tokens, heads, head size), or one
            written by 'fovea capture'.
        causal: Override the file's causal flag.
        scale: Override the file's scale, or 1/sqrt(head size).
        grid: Override the file's token grid, such as 21x45x80.
        sink: Override the file's sink: the tokens outside the grid. SOL and clustered
            attention keep them exact.
        drop_sink: Leave those tokens out, so that VSA applies.
        ignore: Entries of the file to pass over, with commas.
        rows: Query rows to check; 0 checks them all.
        output: Save the output of the last --mode here, or of 8bit if none is given.
    """
    chosen, selection = options.parse_modes(mode or _MODES), Selection(layers)
    kept = Selection(heads, "head")
    saved = chosen[-1] if mode else modes.EIGHT_BIT
    settings = Settings(sparsity, tau, thresh_type, token_order, skip_factor, density)
    overrides = _overrides(causal, scale, grid, sink)
    source = TensorFile(file, [name.strip() for name in ignore.split(",")])
    selection.check(set(source.layers))
    files = Outputs([file])
    if output:
        files.claim(output)
    if routes:
        files.claim(routes, picture=True)
    target = devices.choose(device)
    numbers = [layer for layer in source.layers if layer in selection]

    entries, outputs = [], {}
    with files:
        with _display.progress(len(numbers) * (1 + len(chosen))) as begin:
            for layer in numbers:
                stored, head_numbers = source.load_heads(layer, kept)
                where = f"{file}, layer {layer}" if source.is_capture else str(file)
                with prefixing(f"{where}: ", TypeError):
                    problem = replace(_on_device(stored, target), **overrides)
                    fovea.explain(**problem.arguments)
                    tokens.check(problem)
                    problem = tokens.without_sink(problem) if drop_sink else problem
                    jobs, skipped = applicable(problem, chosen, settings)
                    to_save = Job(problem, saved, settings)
                    if output and (reason := to_save.obstacle()):
                        raise ValueError(f"cannot save the output of {saved.name}: {reason}")
                if routes and layer == numbers[0]:
                    _draw(jobs, skipped, where, files.draft(routes))
                comparison = Comparison(problem, rows, timing.BRIEF, head_numbers)
                cast = problem.q.dtype != stored.q.dtype
                entries.append(_compare(layer, comparison, jobs, begin, skipped=skipped, cast=cast))
                if output:
                    outputs[layer] = fovea.attention(**to_save.arguments).cpu()
                del stored, problem, jobs, to_save, comparison
        about = {"name": str(file), "model": source.metadata.get("model"), "synthetic": False}
        report = run_report.build(about, target, timing.BRIEF, settings, entries)
        run_report.check(report, as_json=as_json)
        if output:
            source.save_outputs(files.draft(output), outputs, saved.name, kept)
    _display.show(report, run_report.as_text, as_json=as_json)
    if output:
        _display.note(f"saved the output of {saved.name} to {output}")
    if routes:
        _display.note(f"drew the routes in {routes}")


def demo(
    *,
    mode: list[str] | None = None,
    device: str = "auto",
    grid: str | None = None,
    sparsity: float = Settings.sparsity,
    tau: float = Settings.tau,
    thresh_type: str = Settings.thresh_type,
    token_order: str = Settings.token_order,
    density: float = Settings.density,
    skip_factor: float = Settings.skip_factor,
    routes: Path | None = None,
    as_json: bool = False,
) -> None:
    """Compare speed and error with PyTorch's on a synthetic input. Needs no download.

    Args:
        grid: The input's token grid. The default is 21x30x52 on a GPU, 4x24x32 on the CPU.
    """
    chosen, target = options.parse_modes(mode or _MODES), devices.choose(device)
    settings = Settings(sparsity, tau, thresh_type, token_order, skip_factor, density)
    shape, heads, budget = _demo_size(target)
    shape = shape if grid is None else tokens.parse_grid(grid, "--grid")
    if math.prod(shape) > _MAX_DEMO_TOKENS:
        raise ValueError(f"--grid is {grid}; the demo takes at most {_MAX_DEMO_TOKENS:,} tokens")
    files = Outputs()
    if routes:
        files.claim(routes, picture=True)
    name = "synthetic video-like input"
    with files:
        with _display.progress(1 + len(chosen)) as begin:
            problem = Problem(*synthetic.make("video", shape, heads, device=target), grid=shape)
            jobs, skipped = applicable(problem, chosen, settings)
            if routes:
                _draw(jobs, skipped, name, files.draft(routes))
            comparison = Comparison(problem, _ROWS, budget)
            entry = _compare(0, comparison, jobs, begin, skipped=skipped, cast=False)
        about = {"name": name, "model": None, "synthetic": True}
        report = run_report.build(about, target, budget, settings, [entry])
        run_report.check(report, as_json=as_json)
    _display.show(report, run_report.as_text, as_json=as_json)
    if routes:
        _display.note(f"drew the routes in {routes}")


def _overrides(
    causal: bool | None, scale: float | None, grid: str | None, sink: str | None
) -> dict[str, Any]:
    """The fields of a `Problem` that the options replace."""
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"--scale is {scale}; use a finite number")
    given = {"causal": causal, "scale": scale, "grid": grid, "sink": sink}
    return {
        name: tokens.PARSERS[name](value, f"--{name}") if isinstance(value, str) else value
        for name, value in given.items()
        if value is not None
    }


def _demo_size(device: torch.device) -> tuple[Grid, int, timing.Budget]:
    if device.type == "cuda":
        return (21, 30, 52), 12, timing.SUSTAINED  # Wan 1.3B at 480p, 81 frames.
    return (4, 24, 32), min(torch.get_num_threads(), 32), timing.BRIEF


def _on_device(problem: Problem, device: torch.device) -> Problem:
    narrow = device.type == "cuda" and problem.q.dtype == torch.float32
    dtype = torch.bfloat16 if narrow else problem.q.dtype
    q, k, v = (tensor.to(device, dtype) for tensor in (problem.q, problem.k, problem.v))
    mask = None if problem.mask is None else problem.mask.to(device)
    return replace(problem, q=q, k=k, v=v, mask=mask)


def _draw(jobs: Sequence[Job], skipped: Sequence[Json], title: str, path: Path) -> None:
    # Each router once, since 8 bits barely change its routes.
    drawn: dict[str, Job] = {}
    for job in jobs:
        if job.mode.router:
            drawn.setdefault(job.mode.router, job)
    if not drawn:
        reasons = skipped_lines(skipped) or ["Add one to --mode"]
        raise ValueError(". ".join(["--routes needs a sparse mode that applies", *reasons]))
    from fovea._measure.charts.routes import draw  # Here, since matplotlib is slow to import.

    draw(list(drawn.values()), title, path)


def _compare(
    layer: int, comparison: Comparison, jobs: list[Job], begin: Callable[[str], None], **more: Any
) -> Json:
    begin(f"layer {layer}: sdpa")
    results = [comparison.sdpa()]
    for job in jobs:
        begin(f"layer {layer}: {job.mode.name}")
        results.append(comparison.measure(job, results[0]))
    return {"layer": layer, **comparison.describe(), "results": [*map(asdict, results)], **more}
