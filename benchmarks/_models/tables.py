"""A report as the tables of docs/performance.md."""

from collections.abc import Callable, Iterable
from pathlib import Path

from _figures.pages import fill
from _figures.tables import markdown

from _models.results import generation, model_of
from _models.setups import STOCK
from fovea._display import Json, three_digits
from fovea._files import replacing

_PRESETS = ("exact", "8bit", "fast", "fast-sparse")


def _cell(result: Json, speedup: float) -> str:
    """A speed-up never appears without its verdict, or without a change in memory."""
    change = round(100 * (result["memory_ratio"] or 1)) - 100
    memory = f" ({change:+}%)".replace("-", "\N{MINUS SIGN}") * bool(change)
    return f"{speedup:.2f}{memory}" + " **wrong**" * (not result["passed"])


def _stock(result: Json) -> str:
    is_long, peak = result["steps"] is not None, result["peak_bytes"]
    time = (
        three_digits(result["ms"] / 1e3) + " s" if is_long else three_digits(result["ms"]) + " ms"
    )
    return time + (f", {peak / 2**30:.1f} GiB" if peak else "")


def _by_config(header: list[str], cells: Iterable[tuple[tuple[str, ...], str, str]]) -> str:
    """From each cell's row, config and text. A row that has only stock is left out."""
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row, config, text in cells:
        rows.setdefault(row, {})[config] = text
    present = dict.fromkeys(config for row in rows.values() for config in row)
    others = [name for name in dict.fromkeys([*_PRESETS, *present]) if name in present]
    columns = [STOCK, *(name for name in others if name != STOCK)]
    lines = [[*row, *(texts.get(name, "") for name in columns)] for row, texts in rows.items()]
    names = ["Stock", *(f"`{name}`" for name in columns[1:])]
    return markdown([*header, *names], lines, labels=len(header) + 1)


def _generations(results: list[Json]) -> str:
    cells = []
    for each in results:
        if (whole := generation(each)) is not None:
            how = "summed" if whole["is_summed"] else "run"
            row = (model_of(each), each["mode"], f"{whole['steps']}, {how}")
            is_stock = each["config"] == STOCK
            text = _stock(each) if is_stock else _cell(each, whole["speedup"])
            cells.append((row, each["config"], text + " a forward" * (is_stock and how != "run")))
    return _by_config(["Model", "Blocks", "Steps"], cells)


def _forwards(results: list[Json], is_shown: Callable[[str], bool]) -> str:
    cells = (
        (
            (model_of(each), each["mode"]),
            each["config"],
            _stock(each) if each["config"] == STOCK else _cell(each, each["speedup"]),
        )
        for each in results
        if not each["steps"] and (each["config"] == STOCK or is_shown(each["config"]))
    )
    return _by_config(["Model", "Blocks"], cells)


def filled(report: Json, page: Path) -> str:
    """The page's text with the report's figures in it."""
    results, text = report["results"], page.read_text(encoding="utf-8")
    tables = {
        "generations": _generations(results),
        "presets": _forwards(results, lambda config: config in _PRESETS),
        "methods": _forwards(results, lambda config: config not in _PRESETS),
    }
    for name, table in tables.items():
        text = fill(text, name, table, page)
    return text


def write(report: Json, page: Path) -> None:
    text = filled(report, page)
    with replacing(page) as draft:
        draft.write_text(text, encoding="utf-8")
