"""`fovea bench` under torchrun: each workload sharded over the ranks, beside one device."""

import itertools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fovea
from fovea import _display, parallel
from fovea._display import Json, figure, three_digits
from fovea._measure import devices, reports, sparse_check, timing
from fovea._measure.jobs import Job, applicable, skipped_lines
from fovea._measure.modes import Mode
from fovea._measure.problem import accuracy, shape_label
from fovea._measure.workloads import Workload
from fovea.cli.outputs import Outputs

_ROWS = 256
_SHARDED = ("q", "k", "v", "gate", "fine_gate")


def is_launched() -> bool:
    return dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())


def choose_device(name: str) -> torch.device:
    """Each rank takes the GPU of its own number."""
    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"--device is {name!r}; under torchrun use auto, cpu or cuda")
    on_cpu = name == "cpu" or (name == "auto" and not devices.gpus())
    return devices.choose("cpu" if on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', '0')}")


def _parse(text: str) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for item in "".join(text.lower().split()).split(","):
        match = re.fullmatch(r"(ulysses|ring)=([0-9]{1,6})|attn2d=([0-9]{1,6})x([0-9]{1,6})", item)
        if not match or (match[1] or "attn2d") in axes:
            raise ValueError(
                f"--mesh is {text!r}; join ulysses=N and ring=N or attn2d=RxC with a comma"
            )
        axes[match[1] or "attn2d"] = int(match[2]) if match[1] else (int(match[3]), int(match[4]))
    return axes


def bench(
    selected: Mapping[str, Workload],
    plan: Mapping[str, Sequence[Mode]],
    names: Sequence[str] | None,
    device: torch.device,
    output: Path,
    *,
    as_json: bool,
) -> None:
    """Every rank runs it. The first checks the results, prints them and writes the report."""
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks, first = dist.get_world_size(), dist.get_rank() == 0
    names = names or [f"ulysses={ranks}", f"ring={ranks}"]
    meshes = {name: parallel.Mesh(**_parse(name)) for name in names}
    files = Outputs()
    if first:
        files.claim(output)
    report: Json = {
        **reports.header("fovea-bench-parallel", device),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "ranks": ranks,
        "backend": str(dist.get_backend()),
        "method": asdict(timing.SUSTAINED),
        "complete": False,
        "workloads": [],
    }
    if first and not as_json:
        _display.say(f"{ranks} x {devices.label(report['device'])}, over {report['backend']}")
    with files:
        draft = files.lasting_draft(output) if first else output
        for name, kind in itertools.product(selected, plan):
            entry = _measure(selected[name], kind, plan[kind], meshes, device)
            report["workloads"].append({"name": name, "input": kind, **entry})
            report["complete"] = len(report["workloads"]) == len(selected) * len(plan)
            if first:
                reports.save(report, draft)
                if not as_json:
                    _print(report["workloads"][-1])
        if ours:
            dist.destroy_process_group()
        if not first:
            return
        if as_json:
            print(_display.to_json(report))
        _check_passed(report)
    _display.note(f"wrote {output}")


def _check_passed(report: Json) -> None:
    failed = [
        f"{entry['name']} {result['mode']} on {result['mesh']}"
        for entry in report["workloads"]
        for result in entry["results"]
        if not result["passed"]
    ]
    if failed:
        raise RuntimeError(f"wrong against float64: {', '.join(failed)}")


def _measure(
    workload: Workload,
    kind: str,
    modes: Sequence[Mode],
    meshes: Mapping[str, parallel.Mesh],
    device: torch.device,
) -> Json:
    """Only the first rank's entry has results."""
    problem = workload.make(kind, device)
    settings = workload.settings(kind, device, gated=any(mode.router == "vsa" for mode in modes))
    for tensor in (*problem.tensors.values(), *settings.gates.values()):
        dist.broadcast(tensor, 0)  # Another model of GPU draws other numbers.
    calls, skipped = applicable(problem, modes, settings)
    rows, results = problem.sample_rows(_ROWS), []
    for call in calls:
        alone = _alone(call, rows) if dist.get_rank() == 0 else None
        for name, mesh in meshes.items():
            arguments = _shard(call, mesh)
            try:
                plan = parallel.explain(**arguments)
            except NotImplementedError as error:
                skipped.append({"mode": f"{call.mode.name} on {name}", "reason": str(error)})
                continue
            attention = partial(parallel.attention, **arguments)
            out = mesh.gather(attention(), arguments["q_shards"])
            ms, sent = 1e3 * _time(attention, device), int(_largest(plan.bytes_sent, device))
            if alone is None:
                continue
            alone_ms, reference = alone
            wrong = accuracy(out[:, rows], reference)[0] if out.isfinite().all() else None
            results.append(
                {
                    "mode": call.mode.name,
                    "mesh": name,
                    "scheme": plan.scheme,
                    "ms": ms,
                    "one_device_ms": alone_ms,
                    "speedup": alone_ms / ms,
                    "bytes_sent": sent,
                    "error": wrong,
                    "bound": call.mode.bound,
                    "passed": wrong is not None and wrong <= call.mode.bound,
                }
            )
    described = {**problem.describe(), "settings": settings.describe()}
    return {**described, "skipped": skipped, "results": results}


def _alone(call: Job, rows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The milliseconds on one device, and the float64 result on that device's routes."""
    problem = call.problem
    if call.sparse is None:
        reference = problem.reference(rows)
    else:
        reference = sparse_check.reference(call, call.routes(), rows)
    attention = partial(fovea.attention, **call.arguments)
    return 1e3 * timing.median_time(attention, problem.q.device, timing.SUSTAINED)[0], reference


def _shard(call: Job, mesh: parallel.Mesh) -> dict[str, Any]:
    shards = {n: mesh.shard(x).contiguous() for n, x in call.arguments.items() if n in _SHARDED}
    q_shards, kv_shards = (mesh.split(x.shape[1]) for x in (call.problem.q, call.problem.k))
    return call.arguments | shards | {"mesh": mesh, "q_shards": q_shards, "kv_shards": kv_shards}


def _largest(value: float, device: torch.device) -> float:
    """Over the ranks."""
    values = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def _time(call: Callable[[], object], device: torch.device) -> float:
    """The slowest rank's median. The ranks agree on how many calls to make."""

    def median_of(calls: int) -> float:
        return _largest(timing.median_time(call, device, timing.Method(0, 0, calls))[0], device)

    method, estimate = timing.SUSTAINED, max(median_of(1), 1e-4)
    estimate = max(median_of(math.ceil(method.warm_up_seconds / estimate)), 1e-4)
    return median_of(max(math.ceil(method.min_seconds / estimate), method.min_calls))


def _print(entry: Json) -> None:
    _display.say()
    _display.say(f"{entry['name']}, {entry['input']} input: {shape_label(entry)}")
    header = ["mode", "mesh", "scheme", "ms", "alone", "speed-up", "MiB sent", "error", "check"]
    rows = (
        [
            *(result["mode"], result["mesh"], result["scheme"]),
            three_digits(result["ms"]),
            three_digits(result["one_device_ms"]),
            figure(result["speedup"], ".2f", "x"),
            figure(result["bytes_sent"] / 2**20, ",.1f"),
            figure(result["error"], ".4f"),
            "ok" if result["passed"] else "FAILED",
        ]
        for result in entry["results"]
    )
    _display.table(header, rows, labels=3)
    for line in skipped_lines(entry["skipped"]):
        _display.say(line)
