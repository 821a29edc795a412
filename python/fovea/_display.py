"""Results on standard output; notes and progress on standard error.

Everything is printed as plain text, so a name from a file is never read as markup or as a
terminal escape.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

Json = dict[str, Any]


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(*lines: str) -> None:
    for line in lines:
        Console().out(printable(line), highlight=False)


def note(text: str) -> None:
    print(f"fovea: {printable(text)}", file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> None:
    """Prints `labels` columns of text and then figures. No width of terminal cuts a figure."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    console = Console()
    for line in lines:
        cells = (
            cell.ljust(width) if column < labels else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        style = "bold" if line is header else None
        console.out(printable("  ".join(cells).rstrip()), style=style, highlight=False)


def figure(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"


def three_digits(value: float | None) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = 0 if value is None else sum(value < limit for limit in (100, 10, 1, 0.1))
    return figure(value, f",.{decimals}f")


def to_json(report: Json) -> str:
    return json.dumps(report, indent=2, allow_nan=False)


def show(report: Json, as_text: Callable[[Json], None], *, as_json: bool) -> None:
    if as_json:
        print(to_json(report))
    else:
        as_text(report)


@contextmanager
def progress(steps: int) -> Iterator[Callable[[str], None]]:
    """A bar, on a terminal only. Call the result with each step's name as that step begins."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=1,  # Drawing competes with the calls being timed.
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=steps)
        done = iter(range(steps))

        def begin(name: str) -> None:
            bar.update(task, description=printable(name), completed=next(done), refresh=True)

        yield begin
