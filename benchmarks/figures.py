"""Measures fovea on a GPU, and rewrites the tables and charts of the docs from the measurements.

The exit status is 1 if a result was wrong against float64 or fovea refused a call. Such figures are
saved and shown like the others. See docs/performance.md.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from _figures import attention, backward, host, norm_rope, pages, plan, rivals
from _figures.store import Figures, describe_run

from fovea import _display, _files
from fovea._measure import devices

REPOSITORY = Path(__file__).resolve().parent.parent


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=plan.SECTIONS, default=plan.SECTIONS, help="default: all")
    step = parser.add_mutually_exclusive_group().add_argument
    step("--measure-only", action="store_true", help="save the figures, and write no page")
    step("--from", dest="files", nargs="+", type=Path, metavar="FILE", help="merge and write these")
    add("-o", "--output", type=Path, metavar="FILE", help="with --measure-only: where to save")
    add("--tiny", action="store_true", help="a dry run at small sizes, by default on the CPU")
    add("--folder", type=Path, help="write copies of the pages here; build/figures with --tiny")
    add("--device", help="auto, cpu, cuda or cuda:N")
    args = parser.parse_args(arguments)
    if args.measure_only != bool(args.output):
        parser.error("--measure-only and -o go together")
    args.folder = (args.folder or REPOSITORY / ("build/figures" if args.tiny else "")).resolve()
    return args


def measure(
    figures: Figures, path: Path, sections: Sequence[str], scale: plan.Scale, device: torch.device
) -> list[str]:
    """Saves after every row. Returns the names of the results that failed."""
    installed = rivals.installed() if "dense" in sections else {}
    run = describe_run(device, scale, rivals.versions(installed))
    _display.say(devices.label(devices.describe(device)))
    rows = itertools.chain(
        attention.measure(plan.attention_rows(sections, list(installed)), installed, scale, device),
        backward.measure(scale, device) if "backward" in sections else (),
        norm_rope.measure(scale, device) if "norm-rope" in sections else (),
        host.measure(scale, device) if "host" in sections else (),
    )
    failed, start = [], time.perf_counter()
    for section, name, cells in rows:
        figures.add(section, name, cells, run)
        figures.save(path)
        _display.say(f"{time.perf_counter() - start:5.1f} s  {section}, {name}: {cells}")
        failed += [
            f"{section} {name} {column}"
            for column, cell in cells.items()
            if "wrong" in cell or ("refused" in cell and column not in rivals.LABELS)
        ]
    return failed


def regenerate(args: argparse.Namespace) -> list[str]:
    path = args.output or args.folder / pages.FIGURES
    published = path.resolve() == REPOSITORY / pages.FIGURES
    incoming = [Figures.load(file) for file in args.files or ()]
    if published and (args.tiny or any(each.has_dry_run for each in incoming)):
        raise ValueError("a dry run's figures do not belong in the docs; name another --folder")
    if not args.measure_only and not published:
        pages.copy(REPOSITORY, args.folder)
    _files.check_writable(path)
    figures = Figures.load(path) if path.exists() else Figures()
    failed = []
    for each in incoming:
        figures.merge(each, args.sections)
    if not incoming:
        device = devices.choose(args.device or ("cpu" if args.tiny else "auto"))
        if device.type != "cuda" and not args.tiny:
            raise ValueError("measuring needs a GPU; without one, use --from FILE or --tiny")
        failed = measure(figures, path, args.sections, plan.Scale(args.tiny), device)
    figures.save(path)
    if not args.measure_only:
        pages.write(figures, args.folder)
    _display.note(f"wrote {path}" + ", the tables and the charts" * (not args.measure_only))
    return failed


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        failed = regenerate(parse(arguments))
    except (ValueError, OSError, NotImplementedError) as error:
        _display.note(f"error: {error}")
        return 1
    if failed:
        _display.note(f"wrong or refused: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
