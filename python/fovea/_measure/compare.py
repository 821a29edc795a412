"""Measuring PyTorch and fovea's modes on one problem: time, error and memory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fovea
from fovea import _display
from fovea._display import Json
from fovea._measure import sparse_check, timing, worst
from fovea._measure.jobs import Job
from fovea._measure.problem import Problem, accuracy


@dataclass
class Result:
    mode: str
    ms: float
    calls: int
    tops: float
    #: Both are None if the output holds NaN or infinity.
    error: float | None
    cosine: float | None
    #: Memory beyond the inputs and the output.
    extra_bytes: int | None
    speedup: float | None = None
    kernel: str | None = None
    #: Both are None unless the mode is sparse.
    router: str | None = None
    density: float | None = None
    worst_head: worst.Head | None = None
    worst_row: worst.Row | None = None


class Comparison:
    """Holds a problem's float64 reference, and measures calls against it."""

    def __init__(
        self, problem: Problem, rows: int, method: timing.Method, heads: Sequence[int] = ()
    ) -> None:
        """`heads` are the numbers to report, where `problem` has only some of a model's."""
        self.heads = heads or range(problem.q.shape[2])
        self.problem = problem
        self.method = method
        self.rows = problem.sample_rows(rows)
        self.reference = problem.reference(self.rows)

    def describe(self) -> Json:
        return {**self.problem.describe(), "checked_rows": len(self.rows)}

    def rival(self, name: str, call: Callable[[], Tensor]) -> Result:
        """Another library's dense attention."""
        return self._measure(name, call, self.reference)

    def sdpa(self) -> Result:
        """PyTorch's attention, on the kernel that PyTorch picks."""
        result = self.rival("sdpa", self.problem.sdpa())
        result.speedup = 1.0
        return result

    def cudnn(self) -> Result:
        """PyTorch's attention on cuDNN's kernel; where there is none, as `sdpa`."""
        try:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                result = self.sdpa()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _display.note(f"cuDNN cannot run this, so PyTorch picks the baseline: {error}")
            return self.sdpa()
        result.mode = "cudnn"
        return result

    def measure(self, call: Job, baseline: Result | None, *, given_routes: bool = False) -> Result:
        """The error is against dense attention or, `given_routes`, against the mode's own sum."""
        reference, density = self.reference, None
        if call.sparse is not None:
            routes = call.routes()
            density = call.density(routes)
            if given_routes:
                reference = sparse_check.reference(call, routes, self.rows)
            del routes
        plan = fovea.explain(**call.arguments)
        attention = partial(fovea.attention, **call.arguments)
        result = self._measure(call.mode.name, attention, reference)
        result.router, result.density = call.mode.router, density
        result.speedup = baseline.ms / result.ms if baseline else None
        result.kernel = plan.kernel
        if result.extra_bytes is None:
            result.extra_bytes = plan.workspace_bytes
        return result

    def _measure(self, name: str, call: Callable[[], Tensor], reference: Tensor) -> Result:
        device = self.problem.q.device
        start = time.perf_counter()
        out, extra_bytes = _with_extra_bytes(call, device)
        # A GPU's first call is mostly loading kernels, which warms nothing up.
        warmed = time.perf_counter() - start if device.type == "cpu" else 0.0
        finite = bool(out.isfinite().all())
        error, cosine = accuracy(out[:, self.rows], reference) if finite else (None, None)
        head, row = (
            worst.find(out[:, self.rows], reference, self.rows, self.heads)
            if finite
            else (None, None)
        )
        del out
        seconds, calls = timing.median_time(call, device, self.method, warmed_seconds=warmed)
        tops = self.problem.operations / seconds / 1e12
        return Result(
            name,
            seconds * 1e3,
            calls,
            tops,
            error,
            cosine,
            extra_bytes,
            worst_head=head,
            worst_row=row,
        )


def _with_extra_bytes(
    call: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, int | None]:
    """A call's result and, on a GPU, the most memory that it held besides."""
    if device.type != "cuda":
        return call(), None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    out = call()
    return out, torch.cuda.max_memory_allocated(device) - before - out.nbytes
