"""Measuring the backward pass alone, through autograd, on noise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import fovea
from _figures import rivals
from _figures.attention import refusal
from _figures.plan import BACKWARD, Scale
from _figures.store import Measured, cell
from fovea._display import Json
from fovea._measure import gradients, timing
from fovea._measure.jobs import Job
from fovea._measure.modes import MODES
from fovea._measure.problem import Problem, accuracy


def measure(scale: Scale, device: torch.device) -> Iterator[Measured]:
    for name, mode in BACKWARD:
        workload = scale.workload(name)
        problem = workload.make("gauss", device)
        settings = workload.settings("gauss", device, [MODES[mode]])
        # Checkpoints have no fine gate.
        gates = {name: gate for name, gate in settings.gates.items() if name == "gate"}
        job = Job(problem, MODES[mode], replace(settings, gates=gates))
        yield "backward", f"{name} {mode}", _row(job, scale)


def _row(job: Job, scale: Scale) -> dict[str, Json]:
    q = job.problem.q
    d_out = torch.empty_like(q).normal_(generator=torch.Generator(q.device).manual_seed(3))
    # The last, which a call in several passes over its heads comes to in a later one.
    head = job.problem.k.shape[2] - 1
    expected = gradients.reference(job, d_out, head)

    def timed(forward: Callable[..., Tensor], arguments: Json) -> Json:
        run = gradients.backward_pass(forward, arguments, d_out)
        errors = [
            accuracy(gradients.of_head(job, x, head), expected[name])[0]
            if x.isfinite().all()
            else None
            for name, x in run().items()
        ]
        worst = None if None in errors else max(filter(None, errors), default=0.0)
        seconds, _ = timing.median_time(run, q.device, scale.method)
        # Five products, where the forward pass has two.
        tops = None if job.sparse else 2.5 * job.problem.operations / seconds / 1e12
        return cell(worst, gradients.bound(job), ms=1e3 * seconds, tops=tops)

    cells = {}
    if job.sparse is None:
        try:
            with rivals.selected("cudnn", job.problem):
                cells["cudnn"] = timed(lambda **x: Problem(**x).sdpa()(), job.problem.arguments)
        except RuntimeError as error:
            cells["cudnn"] = refusal(error)
    ours = partial(timed, fovea.attention, job.arguments)
    for column in ("default", "deterministic"):
        try:
            with _deterministic(column == "deterministic"):
                cells[column] = ours()
        except NotImplementedError as error:
            cells[column] = refusal(error)
    return cells


@contextmanager
def _deterministic(on: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
