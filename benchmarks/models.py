"""Times diffusers' transformers under `fovea.accelerate`, against stock diffusers in the same run.

The models have their full sizes and random bfloat16 weights, so nothing is downloaded. A forward
has batch 1 and is in the late phase. The exit status is 1 if a result fails its check, or a model
cannot be run.
"""

import argparse
import gc
import sys
import time
import traceback
from pathlib import Path

import diffusers
import torch
from _models import chart, results, runs, tables
from _models.catalog import MODELS
from _models.setups import CONFIGS, Setup

from fovea import _files
from fovea._display import Json
from fovea._measure import devices, reports

_CHARTED = ("wan-1.3b", "wan-14b", "h3", "ltx2")
_OTHERS = " ".join(name for name in MODELS if name not in _CHARTED)
_SUMMED = "--configs exact 8bit fast-sparse --modes eager --sum 50 --seconds 0.3"
#: The options of each run behind docs/performance.md.
SUITES = {
    "generation": ["--models wan-1.3b --denoise 50 --configs fast-sparse --modes eager"],
    "compiled": [
        "--models wan-14b --layers 4 --configs clustered:0.1 clustered:0.1+fp8 --modes compiled"
    ],
    "sums": [
        f"--models h3 --layers 8 {_SUMMED}",
        f"--models wan-14b --layers 6 {_SUMMED}",
        f"--models ltx2 --layers 12 {_SUMMED}",
        f"--models wan-1.3b {_SUMMED}",
    ],
    "presets": [
        f"--models {_OTHERS} --layers 2 --configs exact 8bit fast --modes eager --seconds 0.1"
    ],
}


def parse(argv: list[str] | None, base: argparse.Namespace | None = None) -> argparse.Namespace:
    """What `argv` leaves out is as in `base`."""
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, {"type": int, "choices": range(1, 1000)}
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add(
        "--configs",
        nargs="+",
        type=Setup.parse,
        default=[Setup.parse("8bit"), Setup.parse("fast")],
        help=f"{', '.join(CONFIGS)} or clustered:DENSITY; +fp8 after one adds FP8 linear layers",
    )
    add("--modes", nargs="+", choices=runs.MODES, default=runs.MODES)
    add("--layers", **count, metavar="N", help="cut each model to about N")
    whole = parser.add_mutually_exclusive_group().add_argument
    whole("--denoise", **count, metavar="STEPS", help="time Wan's pipeline")
    whole("--sum", **count, metavar="STEPS", help="time each phase, and add up a generation")
    add("--guard", action="store_true", help="with --denoise, time the accuracy guard's share")
    add("--seconds", type=float, default=2, help="repeat a forward that takes less than this")
    add("--suites", nargs="+", choices=list(SUITES), help="the published runs, in one process")
    add("--tiny", action="store_true", help="two heads and a few hundred tokens, for a dry run")
    add("--backend", default="inductor", help="torch.compile's")
    add("--device", default="auto")
    add("--redraw", nargs="+", type=Path, metavar="REPORT", help="join saved reports; time nothing")
    add("--page", type=Path, help="also refill the tables of this copy of docs/performance.md")
    add("-o", "--output", type=Path, default=Path("fovea-models.json"), help="the chart is a .png")
    args = parser.parse_args(argv, base and argparse.Namespace(**vars(base)))
    if args.denoise and any(MODELS[name].kind != MODELS["wan-14b"].kind for name in args.models):
        parser.error("--denoise is for Wan; add --models wan-1.3b")
    if args.guard and (len(args.models) > 1 or (args.denoise or 0) < 2):
        parser.error("--guard needs one model, and --denoise with 2 steps or more")
    if args.suites and base is None and (args.denoise or args.sum or args.layers):
        parser.error("--suites sets --layers, --denoise and --sum itself; leave them out")
    if args.tiny:
        args.seconds = 0
        if base is not None:
            args.layers, args.denoise = None, args.denoise and 5
    return args


def measure(args: argparse.Namespace) -> tuple[Json, bool]:
    """The report, and whether all went well. A run that is cut short keeps what it has."""
    device = devices.choose(args.device)
    if device.type == "cpu" and not (args.tiny or args.device == "cpu"):
        sys.exit("there is no GPU; use --tiny for a dry run, or insist with --device cpu")
    kind = "fovea-bench-guard" if args.guard else "fovea-bench-models"
    report = reports.header(kind, device) | {"backend": args.backend, "results": []}
    report["software"]["diffusers"] = diffusers.__version__
    wanted = [parse(run.split(), args) for name in args.suites or () for run in SUITES[name]]
    began, has_run = time.perf_counter(), True
    for run, name in [(each, name) for each in wanted or [args] for name in each.models]:
        try:
            for result in (runs.measure_guard if args.guard else runs.measure)(name, run, device):
                print(f"{time.perf_counter() - began:4.0f} s  {results.line(result)}", flush=True)
                report["results"].append(result)
                reports.save(report, args.output)
        except Exception:  # One model that does not fit must not cost the others their run.
            print(f"{name} could not be run:\n{traceback.format_exc()}", file=sys.stderr)
            has_run = False
    return report, has_run and all(each.get("passed", True) for each in report["results"])


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    picture = args.output.with_suffix(".png")
    _files.check_writable(args.output)
    _files.check_picture(picture)
    if args.page:
        tables.filled({"results": []}, args.page)  # Refuses a page without the markers.
    report, is_good = (results.join(args.redraw), True) if args.redraw else measure(args)
    if args.redraw:
        reports.save(report, args.output)
    if not args.guard:
        chart.draw(report, picture)
        if args.page:
            tables.write(report, args.page)
    return int(not is_good)


if __name__ == "__main__":
    gc.freeze()  # Each run collects garbage first, which need not search all the libraries again.
    try:
        sys.exit(main())
    finally:
        gc.unfreeze()  # Or their extensions would report leaks at exit.
