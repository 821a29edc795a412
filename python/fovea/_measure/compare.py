"""Measuring PyTorch and fovea's modes on one problem: time, error and memory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fovea
from fovea import _display
from fovea._display import Json
from fovea._measure import sparse_check, timing
from fovea._measure.jobs import Job
from fovea._measure.problem import Problem, accuracy


@dataclass
class Result:
    mode: str
    ms: float
    calls: int
    tops: float
    #: Both are None if the output holds NaN or infinity.
    error: float | None = None
    cosine: float | None = None
    #: Memory beyond the inputs and the output.
    extra_bytes: int | None = None
    speedup: float | None = None
    kernel: str | None = None
    #: Both are None unless the mode is sparse.
    router: str | None = None
    density: float | None = None
    #: A layer's error can hide one bad head, or one bad query in one head.
    worst_head: Json | None = None
    worst_row: Json | None = None


class Comparison:
    """Holds a problem's float64 reference, and measures calls against it."""

    def __init__(
        self, problem: Problem, rows: int, budget: timing.Budget, heads: Sequence[int] = ()
    ) -> None:
        """`heads` are the numbers to report, where `problem` has only some of a model's."""
        self.heads = heads or range(problem.q.shape[2])
        self.problem = problem
        self.budget = budget
        self.rows = problem.sample_rows(rows)
        self.reference = problem.reference(self.rows)

    def describe(self) -> Json:
        return {**self.problem.describe(), "checked_rows": len(self.rows)}

    def rival(self, name: str, call: Callable[[], Tensor]) -> Result:
        """Another library's dense attention."""
        return self._measure(name, call, self.reference)

    def sdpa(self) -> Result:
        """PyTorch's attention, on the kernel that PyTorch picks."""
        return replace(self.rival("sdpa", self.problem.sdpa()), speedup=1.0)

    def cudnn(self) -> Result:
        """PyTorch's attention on cuDNN's kernel; where there is none, as `sdpa`."""
        try:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return replace(self.sdpa(), mode="cudnn")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _display.note(f"cuDNN cannot run this, so PyTorch picks the baseline: {error}")
            return self.sdpa()

    def measure(self, job: Job, baseline: Result | None, *, given_routes: bool = False) -> Result:
        """The error is against dense attention or, `given_routes`, against the mode's own sum."""
        reference, density = self.reference, None
        if job.sparse is not None:
            routes = job.routes()
            density = job.density(routes)
            if given_routes:
                reference = sparse_check.reference(job, routes, self.rows)
            del routes
        plan = fovea.explain(**job.arguments)
        attention = partial(fovea.attention, **job.arguments)
        result = self._measure(job.mode.name, attention, reference)
        result.router, result.density = job.mode.router, density
        result.speedup = baseline.ms / result.ms if baseline else None
        result.kernel = plan.kernel
        if result.extra_bytes is None:
            result.extra_bytes = plan.workspace_bytes
        return result

    def _measure(self, name: str, call: Callable[[], Tensor], reference: Tensor) -> Result:
        device = self.problem.q.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            out, warmed = call(), 0.0  # This is mostly loading kernels, which warms nothing up.
            extra_bytes = torch.cuda.max_memory_allocated(device) - before - out.nbytes
        else:
            start = time.perf_counter()
            out, extra_bytes = call(), None
            warmed = time.perf_counter() - start
        errors = self._errors(out[:, self.rows], reference) if out.isfinite().all() else {}
        del out
        seconds, calls = timing.median_time(call, device, self.budget, warmed_seconds=warmed)
        tops = self.problem.operations / seconds / 1e12
        return Result(name, seconds * 1e3, calls, tops, extra_bytes=extra_bytes, **errors)

    def _errors(self, out: Tensor, reference: Tensor) -> Json:
        error, cosine = accuracy(out, reference)
        missed, wanted = (out.double() - reference).square().sum(-1), reference.square().sum(-1)
        by_head = _relative(missed.sum((0, 1)), wanted.sum((0, 1)))
        by_row = _relative(missed, wanted)
        batch, row, head = map(int, torch.unravel_index(by_row.argmax(), by_row.shape))
        place = {"batch": batch, "row": int(self.rows[row]), "head": self.heads[head]}
        worst_row = {**place, "error": by_row.max().item()}
        worst_head = {"head": self.heads[int(by_head.argmax())], "error": by_head.max().item()}
        return {"error": error, "cosine": cosine, "worst_head": worst_head, "worst_row": worst_row}


def _relative(missed: Tensor, wanted: Tensor) -> Tensor:
    """From sums of squares. Against zeros the error is 0 or 1, as a whole output's is."""
    return torch.where(wanted > 0, missed.sqrt() / wanted.sqrt(), missed.sign())
