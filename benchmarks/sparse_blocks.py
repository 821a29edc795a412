"""Draws clustered attention's blocks on the frames of a captured clip. See docs/sparse.md."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import ImageOps
from torch import Tensor

from fovea import _display, _files
from fovea._captures.tensor_file import TensorFile
from fovea._measure.charts import FAINT, INK
from fovea._measure.jobs import BLOCK, Job
from fovea._measure.modes import MODES, Settings
from fovea._measure.problem import Grid
from fovea._pretrained import media

#: The frames shown, and the pixels along a token's side.
COLUMNS, PATCH = 6, 16
#: How bright a token stays if a summary stands in for it.
DIMMED = 0.25
MARK = "#FF2E7E"
ROUTE = "LAYER,HEAD,FRAME,ROW,COLUMN"


class Route(NamedTuple):
    """One head, and the query whose route is shown."""

    name: str
    job: Job
    token: int


class Row(NamedTuple):
    title: str
    text: str
    #: [frames, height, width, 3]
    pixels: Tensor
    #: The tokens to outline: [frames, rows, columns].
    marked: Tensor | None = None


def read_clip(video: Path, grid: Grid, depth: int) -> Tensor:
    """[frames, height, width, 3]: a frame for each of the grid's, cropped as `capture --size`."""
    size = (grid[2] * PATCH, grid[1] * PATCH)
    frames = [np.array(ImageOps.fit(each, size)) for each in media.read([video], grid[0] * depth)]
    if len(frames) != grid[0] * depth:
        raise ValueError(f"{video} has {len(frames)} frames; the capture took {grid[0] * depth}")
    return torch.from_numpy(np.stack(frames[::depth])) / 255


def enlarged(tokens: Tensor, grid: Grid) -> Tensor:
    return tokens.view(*grid, -1).repeat_interleave(PATCH, 1).repeat_interleave(PATCH, 2)


def painted(clip: Tensor, blocks: Tensor, grid: Grid) -> Tensor:
    """The clip with each token in the mean colour of its block."""
    colours = clip.view(grid[0], grid[1], PATCH, grid[2], PATCH, 3).mean((2, 4)).view(-1, 3)
    sums = colours.new_zeros(int(blocks.max()) + 1, 3).index_add_(0, blocks, colours)
    return enlarged((sums / blocks.bincount()[:, None])[blocks], grid)


def rows_of(routes: list[Route], clip: Tensor, grid: Grid) -> Iterator[Row]:
    blocks = [[each[0, 0] for each in route.job.blocks()] for route in routes]
    raster = torch.arange(math.prod(grid)) // BLOCK
    yield Row("The clip", f"{len(raster):,} tokens, in\nblocks of {BLOCK}", clip)
    text = "Each token has the mean\ncolour of its block"
    yield Row("Raster blocks", text, painted(clip, raster, grid))
    text = f"The same, for the keys\nof {routes[0].name}"
    yield Row("Clustered blocks", text, painted(clip, blocks[0][1], grid))
    for (name, job, token), (queries, keys) in zip(routes, blocks, strict=True):
        kept = job.routes()[0, 0, queries[token]][keys]
        lit = clip * enlarged(torch.where(kept, 1, DIMMED), grid)
        share = kept.float().mean()
        text = f"One block of queries,\noutlined, and the {share:.0%}\nof keys that it keeps"
        yield Row(name.capitalize(), text, lit, (queries == queries[token]).view(grid))


def outline(axes: Axes, marked: Tensor) -> None:
    padded, edges = torch.nn.functional.pad(marked, (1, 1, 1, 1)), []
    for y, x in (padded[1:, 1:-1] != padded[:-1, 1:-1]).nonzero().tolist():
        edges.append([(x, y), (x + 1, y)])
    for y, x in (padded[1:-1, 1:] != padded[1:-1, :-1]).nonzero().tolist():
        edges.append([(x, y), (x, y + 1)])
    axes.add_collection(LineCollection(edges, colors=MARK, linewidths=1.3, capstyle="projecting"))


def draw(rows: list[Row], grid: Grid, credit: str) -> Figure:
    frames = torch.linspace(0, grid[0] - 1, min(COLUMNS, grid[0])).round().long().tolist()
    margin, footer, side = 1.75, 0.3, 1.5
    width, height = margin + side * len(frames), footer + side * len(rows) * grid[1] / grid[2]
    figure = Figure(figsize=(width, height))
    edges = {"left": margin / width, "right": 0.997, "bottom": footer / height, "top": 0.997}
    spacing = edges | {"wspace": 0.025, "hspace": 0.025}
    panels = figure.subplots(len(rows), len(frames), squeeze=False, gridspec_kw=spacing)
    for row, line in zip(rows, panels, strict=True):
        for frame, axes in zip(frames, line, strict=True):
            axes.imshow(row.pixels[frame].numpy(), extent=(0, grid[2], grid[1], 0), aspect="auto")
            axes.set_axis_off()
            if row.marked is not None:
                outline(axes, row.marked[frame])
        place = {"transform": line[0].transAxes, "ha": "right"}
        line[0].text(-0.07, 0.62, row.title, size=11, weight="bold", color=INK, **place)
        line[0].text(-0.07, 0.56, row.text, size=8.5, color=FAINT, va="top", **place)
    caption = f"Time runs from left to right. {credit}"
    figure.text(0.997, 0.1 / height, caption, size=8, color=FAINT, ha="right", parse_math=False)
    return figure


def read_route(source: TensorFile, text: str) -> Route:
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9}){4}", text):
        raise ValueError(f"--route is {text!r}; use {ROUTE}, such as 4,1,20,7,4")
    layer, head, *place = map(int, text.split(","))
    if layer not in source.layers:
        raise ValueError(f"--route is {text}, but {source.path} has no layer {layer}")
    problem = source.load(layer)
    if problem.grid is None or problem.sink or problem.q.shape != problem.k.shape:
        raise ValueError(f"{source.path} must hold self-attention over one grid, and no sink")
    sizes = (problem.q.shape[2], *problem.grid)
    if any(at >= size for at, size in zip((head, *place), sizes, strict=True)):
        raise ValueError(f"--route is {text}, but the heads, frames, rows and columns are {sizes}")
    own = {name: problem.tensors[name][:1, :, head, None] for name in "qkv"}
    job = Job(replace(problem, **own), MODES["clustered"], Settings())
    return Route(f"layer {layer}, head {head}", job, int(np.ravel_multi_index(place, problem.grid)))


def sparse_blocks(
    capture: Path,
    video: Path,
    picture: Path,
    *,
    route: Annotated[list[str], typer.Option(metavar=ROUTE, help="A query. Repeat it for more.")],
    depth: Annotated[int, typer.Option(min=1, help="The frames that a token spans.")] = 2,
    credit: Annotated[str, typer.Option(help="Whose the clip is.")] = "",
) -> None:
    """Draw the blocks of CAPTURE on VIDEO, which it was made from, as PICTURE (.jpg or .png)."""
    source = TensorFile(capture)
    routes = [read_route(source, text) for text in route]
    grid = routes[0].job.problem.grid
    assert grid is not None
    figure = draw(list(rows_of(routes, read_clip(video, grid, depth), grid)), grid, credit)
    with _files.replacing(picture) as draft:
        figure.savefig(draft, dpi=130, pil_kwargs={"quality": 84, "subsampling": 0})


if __name__ == "__main__":
    try:
        typer.run(sparse_blocks)
    except (ValueError, TypeError, NotImplementedError, OSError) as error:
        _display.note(f"error: {error}")
        raise SystemExit(1) from None
