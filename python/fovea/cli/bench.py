"""`fovea bench`."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path

import torch.distributed as dist

from fovea import _display
from fovea._display import Json, figure, three_digits
from fovea._measure import devices, reports, sharded, timing, unsharded, workloads
from fovea._measure.jobs import Backend, skipped_lines
from fovea._measure.modes import Mode, Settings, settings_label
from fovea._measure.problem import shape_label
from fovea._measure.workloads import Input
from fovea._words import prefixing
from fovea.cli import options
from fovea.cli.outputs import Outputs

_MODES = ("exact", "8bit")


def bench(
    names: list[str] | None = None,
    *,
    mode: list[str] | None = None,
    device: str = "auto",
    backend: Backend = Backend.AUTO,
    kinds: list[Input] | None = None,
    density: float = Settings.density,
    mask: bool = False,
    meshes: list[str] | None = None,
    output: Path = Path("fovea-bench.json"),
    chart: bool = True,
    as_json: bool = False,
) -> None:
    """Time the standard workloads beside PyTorch, and write JSON and a chart.

    Args:
        names: Any of {workloads}. The default is all but cpu-video on a GPU, and flux on the CPU;
            with VSA or the video input, only those that have a grid.
        backend: Whose kernels to time. auto follows the device.
        kinds: N(0,1) noise, the default; smooth fields on the grid; or noise with an offset in V,
            or with a sink too. Repeat it for several. The skip modes have their own inputs.
        mask: Also time each dense mode under a key-padding mask.
        meshes: Under torchrun: a mesh to time, such as ulysses=4,ring=2 or attn2d=2x4. Repeat it
            for several. The default is Ulysses alone, and a ring alone.
        output: Where to write the JSON.
        chart: Draw a PNG chart beside the JSON.
    """
    is_sharded = dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())
    if meshes and not is_sharded:
        raise ValueError("--mesh needs several ranks; run 'torchrun ... -m fovea bench'")
    if is_sharded and (mask or backend != Backend.AUTO):
        option = "--mask" if mask else "--backend"
        raise ValueError(f"{option} times one device; leave it out under torchrun")
    if is_sharded and device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"--device is {device!r}; under torchrun use auto, cpu or cuda")
    if backend == Backend.CPU and device == "auto":
        device = "cpu"
    chosen, given = options.parse_modes(mode or _MODES), Settings(density=density)
    target = devices.choose_for_rank(device) if is_sharded else devices.choose(device)
    with prefixing(f"--backend is {backend.value}, on {target}: "):
        devices.probe(target, backend.value)
    plan = workloads.modes_by_input(chosen, kinds or [Input.GAUSS])
    video = Input.VIDEO.value in plan
    needs_grid = video or any(each and each._needs_grid for each in map(Mode.method, chosen))
    selected = workloads.select(names, target, needs_grid=needs_grid)
    for name, workload in selected.items():
        if video and workload.grid is None:
            raise ValueError(f"--input video needs a workload with a grid, and {name} has none")
    report: Json = {
        **reports.header("fovea-bench-parallel" if is_sharded else "fovea-bench", target),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "method": asdict(timing.SUSTAINED),
        "complete": False,
        "workloads": [],
    }

    heading = devices.label(report["device"])
    if backend != Backend.AUTO:
        heading += f", {backend.value} backend"
    ranks = sharded.Ranks(meshes, target) if is_sharded else None
    if ranks:
        report |= {"ranks": dist.get_world_size(), "backend": str(dist.get_backend())}
        heading = f"{report['ranks']} x {heading}, over {report['backend']}"
    cases = list(itertools.product(selected, plan))

    def measure(name: str, kind: str) -> Iterable[Json]:
        """The entry of a workload, each time that it gains results."""
        problem = selected[name].make(kind, target)
        settings = replace(selected[name].settings(kind, target, plan[kind]), density=given.density)
        if ranks:
            return [ranks.measure(problem, settings, plan[kind])]
        title = f"{name}, {kind} ({cases.index((name, kind)) + 1} of {len(cases)})"
        return unsharded.measure(title, problem, settings, plan[kind], backend, mask=mask)

    if ranks and dist.get_rank() > 0:
        for name, kind in cases:
            measure(name, kind)
        ranks.leave()
        return
    picture, chart, files = output.with_suffix(".png"), chart and not ranks, Outputs()
    files.claim(output)
    if picture == output and not ranks:
        raise ValueError(f"--output is {output}, but names the JSON file; end it in .json")
    if chart:
        files.claim(picture)
    if not as_json:
        _display.say(heading)
    with files:
        draft = files.lasting_draft(output)
        for name, kind in cases:
            entry: Json = {"name": name, "input": kind}
            report["workloads"].append(entry)
            try:
                for measured in measure(name, kind):
                    entry |= measured
                    reports.save(report, draft)
            finally:
                if "results" in entry and not as_json:
                    _print(entry)
        if ranks:
            ranks.leave()
        report["complete"] = True
        reports.save(report, draft)
        if as_json:
            print(_display.to_json(report))
        if chart:
            from fovea._measure.charts import bars  # Here, since matplotlib is slow to import.

            bars.draw(report, files.lasting_draft(picture))
        _check_passed(report)
    _display.note(f"wrote {output}" + f" and {picture}" * chart)


def _check_passed(report: Json) -> None:
    failed = [
        f"{entry['name']} {entry['input']} {_label(result)}"
        + (f" on {result['mesh']}" if "mesh" in result else "")
        for entry in report["workloads"]
        for result in entry["results"]
        if not result["passed"]
    ]
    if failed:
        raise RuntimeError(f"wrong against float64: {', '.join(failed)}")


def _label(result: Json) -> str:
    return f"{result['mode']}{'+mask' * result.get('masked', False)}"


def _cells(result: Json) -> dict[str, str]:
    """A result has the figures of one device or of a mesh, and "-" for the others."""

    def mebibytes(key: str) -> str:
        return figure(result.get(key) and result[key] / 2**20, ",.1f")

    return {
        "mode": _label(result),
        "mesh": result.get("mesh", "-"),
        "scheme": result.get("scheme", "-"),
        "ms": three_digits(result["ms"]),
        "alone": three_digits(result.get("one_device_ms")),
        "TOPS": three_digits(result.get("tops")),
        "speed-up": figure(result["speedup"], ".2f", "x"),
        "MiB sent": mebibytes("bytes_sent"),
        "over exact": figure(result.get("over_exact"), ".3f", "x"),
        "density": figure(result.get("density"), ".1%"),
        "error": figure(result["error"], ".4f"),
        "check": "ok" if result["passed"] else "FAILED",
        "extra MiB": mebibytes("extra_bytes"),
        "of QKV": figure(result.get("extra_share"), ".0%"),
        "mask cost": figure(result.get("mask_cost"), "+.1%"),
    }


def _print(entry: Json) -> None:
    _display.say("", f"{entry['name']}, {entry['input']} input: {shape_label(entry)}")
    if sparse := settings_label(entry["settings"], entry["results"]):
        _display.say(sparse)
    if rows := [_cells(result) for result in entry["results"]]:
        header = [column for column in rows[0] if any(row[column] != "-" for row in rows)]
        lines = ([row[column] for column in header] for row in rows)
        _display.table(header, lines, labels=header.index("ms"))
    _display.say(*skipped_lines(entry["skipped"]))
