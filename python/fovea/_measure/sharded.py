"""Measuring a problem sharded over the ranks of a mesh, beside one device."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import fovea
from fovea import parallel
from fovea._display import Json
from fovea._measure import sparse_check, timing
from fovea._measure.jobs import Job, applicable
from fovea._measure.modes import Mode, Settings
from fovea._measure.problem import Problem, checked_error

_ROWS = 256


def _mesh(text: str) -> parallel.Mesh:
    axes: dict[str, Any] = {}
    for item in "".join(text.lower().split()).split(","):
        match = re.fullmatch(r"(ulysses|ring)=([0-9]{1,6})|attn2d=([0-9]{1,6})x([0-9]{1,6})", item)
        if not match or (match[1] or "attn2d") in axes:
            raise ValueError(
                f"--mesh is {text!r}; join ulysses=N and ring=N or attn2d=RxC with a comma"
            )
        axes[match[1] or "attn2d"] = int(match[2]) if match[1] else (int(match[3]), int(match[4]))
    return parallel.Mesh(**axes)


class Ranks:
    """The processes that torchrun started, with the meshes to time on them."""

    def __init__(self, meshes: Sequence[str] | None, device: torch.device) -> None:
        self._is_ours = not dist.is_initialized()
        if self._is_ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        defaults = [f"{axis}={dist.get_world_size()}" for axis in ("ulysses", "ring")]
        self.meshes = {name: _mesh(name) for name in meshes or defaults}

    def leave(self) -> None:
        if self._is_ours:
            dist.destroy_process_group()

    def measure(self, problem: Problem, settings: Settings, modes: Sequence[Mode]) -> Json:
        """A workload's entry in the report. Every rank calls it, and the first gets the results."""
        device = problem.q.device
        for tensor in (*problem.tensors.values(), *settings.gates.values()):
            dist.broadcast(tensor, 0)  # Another model of GPU draws other numbers.
        jobs, skipped = applicable(problem, modes, settings)
        rows, results = problem.sample_rows(_ROWS), []
        for job in jobs:
            alone = _alone(job, rows) if dist.get_rank() == 0 else None
            for name, mesh in self.meshes.items():
                arguments = _shard(job, mesh)
                try:
                    plan = parallel.explain(**arguments)
                except NotImplementedError as error:
                    skipped.append({"mode": f"{job.mode.name} on {name}", "reason": str(error)})
                    continue
                attention = partial(parallel.attention, **arguments)
                out = mesh.gather(attention(), arguments["q_shards"])
                ms, sent = 1e3 * _time(attention, device), int(_largest(plan.bytes_sent, device))
                if alone is None:
                    continue
                alone_ms, reference = alone
                wrong = checked_error(out, reference, rows)
                result: Json = {"mode": job.mode.name, "mesh": name, "scheme": plan.scheme}
                result |= {"ms": ms, "one_device_ms": alone_ms, "speedup": alone_ms / ms}
                results.append({**result, "bytes_sent": sent, **job.mode.judge(wrong)})
        described = {**problem.describe(), "settings": settings.describe()}
        return {**described, "skipped": skipped, "results": results}


def _alone(job: Job, rows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The milliseconds on one device, and the float64 result on that device's routes."""
    problem = job.problem
    if job.sparse is None:
        reference = problem.reference(rows)
    else:
        reference = sparse_check.reference(job, job.routes(), rows)
    attention = partial(fovea.attention, **job.arguments)
    return 1e3 * timing.median_time(attention, problem.q.device, timing.SUSTAINED)[0], reference


def _shard(job: Job, mesh: parallel.Mesh) -> dict[str, Any]:
    shards = {n: mesh.shard(x).contiguous() for n, x in job.arguments.items() if torch.is_tensor(x)}
    q_shards, kv_shards = (mesh.split(x.shape[1]) for x in (job.problem.q, job.problem.k))
    return job.arguments | shards | {"mesh": mesh, "q_shards": q_shards, "kv_shards": kv_shards}


def _largest(value: float, device: torch.device) -> float:
    """Over the ranks."""
    values = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def _time(call: Callable[[], object], device: torch.device) -> float:
    """The slowest rank's median. The ranks agree on how many calls to make."""

    def median_of(calls: int) -> float:
        return _largest(timing.median_time(call, device, timing.Budget(0, 0, calls))[0], device)

    budget, estimate = timing.SUSTAINED, max(median_of(1), 1e-4)
    estimate = max(median_of(math.ceil(budget.warm_up_seconds / estimate)), 1e-4)
    return median_of(max(math.ceil(budget.min_seconds / estimate), budget.min_calls))
