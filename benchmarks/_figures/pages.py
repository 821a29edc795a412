"""Putting the tables between their markers in the pages."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from _figures import tables
from _figures.store import Figures
from fovea._files import replacing

FIGURES = Path("docs/figures.json")
BLOCKS: dict[str, dict[str, Callable[[Figures], str]]] = {
    "README.md": {"headline": tables.headline},
    "docs/parallel.md": {"scaling": tables.scaling},
    "docs/performance.md": {
        "machines": tables.machines,
        "dense": tables.dense,
        "inputs": tables.inputs,
        "recipes": tables.recipes,
        "sparse": tables.sparse,
        "clustered": tables.clustered,
        "skip": tables.skip,
        "sm80": tables.sm80,
        "backward": tables.backward,
        "norm-rope": tables.norm_and_rope,
        "host": tables.host,
    },
}


def copy(source: Path, folder: Path) -> None:
    (folder / FIGURES).parent.mkdir(parents=True, exist_ok=True)
    for page in BLOCKS:
        shutil.copyfile(source / page, folder / page)


def fill(text: str, name: str, table: str, page: Path) -> str:
    """The page's `text`, with `table` between the markers of that name."""
    start, end = f"<!-- figures: {name} -->", "<!-- /figures -->"
    # A lost end marker must not make the block swallow the text up to the next one's.
    block = re.search(f"{start}((?:(?!<!-- figures:).)*?){end}", text, re.DOTALL)
    if not block:
        raise ValueError(f"{page} lacks the markers {start} and {end}")
    return f"{text[: block.start(1)]}\n\n{table}\n\n{text[block.end(1) :]}"


def filled(figures: Figures, folder: Path, page: str) -> str:
    """The page's text with these figures in it."""
    text = (folder / page).read_text(encoding="utf-8")
    for name, table in BLOCKS[page].items():
        text = fill(text, name, table(figures), folder / page)
    return text


def write(figures: Figures, folder: Path) -> None:
    from _figures import charts  # Here, since matplotlib is slow to import.

    for page, text in {page: filled(figures, folder, page) for page in BLOCKS}.items():
        with replacing(folder / page) as draft:
            draft.write_text(text, encoding="utf-8")
    charts.draw(figures, folder / FIGURES.parent)
