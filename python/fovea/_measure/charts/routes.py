"""The picture of `--routes`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from fovea import _display
from fovea._measure.charts import FAINT, INK, PALETTE, save
from fovea._measure.jobs import BLOCK, Job
from fovea._measure.modes import ROUTERS

_HEADS = 4
#: The most cells along a panel's side. Beyond it, a cell's shade is its share of exact blocks.
_CELLS = 300
_SHADES = LinearSegmentedColormap.from_list("routes", ["#F0F2F4", PALETTE[0]])


def draw(jobs: Sequence[Job], title: str, path: Path) -> None:
    """A row for each sparse call, with a panel for each of a few heads of the first batch item."""
    count = jobs[0].problem.q.shape[2]
    heads = sorted({round(step * (count - 1) / (_HEADS - 1)) for step in range(_HEADS)})
    size = (max(0.6 + 2.3 * len(heads), 6), 0.8 + 2.6 * len(jobs))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(jobs), len(heads), squeeze=False, sharey="row")
    for job, row in zip(jobs, panels, strict=True):
        routes = job.routes()[0]
        queries, keys = routes.shape[1:]
        blocks = job.blocks() if ROUTERS[job.mode.router or ""].is_by_content else None
        row[0].set_ylabel(job.mode.name, size=11, weight="bold", color=INK)
        for head, axes in zip(heads, row, strict=True):
            exact = routes[head, None].float()
            shown = exact
            if blocks is not None:  # Their numbers say nothing, so the tokens go back in place.
                down, across = (_runs(each[0, head * each.shape[1] // count]) for each in blocks)
                shown = down @ exact @ across.T
            cells = adaptive_avg_pool2d(shown, (min(queries, _CELLS), min(keys, _CELLS)))[0]
            extent = (0, keys, queries, 0)
            axes.imshow(cells.cpu(), _SHADES, Normalize(0, 1), extent=extent, interpolation="none")
            axes.set_aspect("auto")
            axes.set_box_aspect(1)
            axes.set_title(f"head {head}: {exact.mean():.0%} of blocks", size=9, color=INK)
            axes.tick_params(labelsize=7, colors=FAINT, length=2)
            axes.spines[:].set_visible(False)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(4, integer=True))
    # A file's name is text, and never a formula.
    figure.suptitle(
        f"Routes of {_display.printable(title)[-60:]}", size=11, color=INK, parse_math=False
    )
    caption = "Blocks of queries run down, and blocks of keys across. Blue ones are exact."
    if any(ROUTERS[job.mode.router or ""].is_by_content for job in jobs):
        caption += (
            "\nClustered tokens are back in their places; a shade is the share of exact scores."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Also from the file's name.
        save(figure, caption, path)


def _runs(blocks: Tensor) -> Tensor:
    """For each run of consecutive tokens, the share of it that is in each block."""
    runs = torch.arange(len(blocks), device=blocks.device) // BLOCK
    count = int(runs[-1]) + 1
    tokens = (runs * count + blocks).bincount(minlength=count**2).view(count, count)
    return tokens / tokens.sum(1, keepdim=True)
