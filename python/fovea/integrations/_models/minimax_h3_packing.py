"""Reading how MiniMax H3's one sequence is packed from the index lists of a forward.

Its pipelines pack [text | keyframes or references | audio | video]. The lists tell text, audio and
video apart, but only the noise level sets a condition apart from the video that is generated.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fovea.integrations._adapter import Inputs
from fovea.integrations._layout import TokenLayout

Grid = tuple[int, int, int]

#: How far the time coordinate moves on after each latent frame of a video, in a cycle.
_FRAME_SPANS = tuple(5 / 3 * frames for frames in (1, 4, 4, 4, 4))
#: A video has this many latent frames beyond its whole cycles.
_LAST_FRAMES = 2
_TEXT, _AUDIO, _VIDEO = range(3)


class Segment(NamedTuple):
    start: int
    stop: int
    #: That of a video, if its rows fill one in raster order.
    grid: Grid | None = None


def read_layout(inputs: Inputs) -> TokenLayout | None:
    """The text, the audio and each condition are a range of its sink. None if there is no video."""
    names = ("position_ids", "timestep_indices", "audio_indices", "video_indices")
    positions, levels, audio, video = (inputs[name].cpu() for name in names)
    kinds = torch.full_like(levels, _TEXT)
    kinds[audio], kinds[video] = _AUDIO, _VIDEO
    runs = _runs(kinds, levels)
    if not (videos := [run for run in runs if kinds[run.start] == _VIDEO]):
        return None
    *conditions, last = videos
    others, origin = [], positions[last.start, 0]
    for run in runs:
        # References come before the video in time. Keyframes lie within it, and are one segment.
        if run in conditions and positions[run.start, 0] < origin:
            others += _references(positions, run)
        elif run != last:
            others.append(run)
    grid = _grid(positions[last.start : last.stop])
    sink = tuple((each.start, each.stop) for each in others)
    references = tuple((each.start, each.grid) for each in others if each.grid is not None)
    return TokenLayout(len(positions), grid, sink, videos=references)


def _runs(*labels: Tensor, offset: int = 0) -> list[Segment]:
    """The stretches over which no label changes."""
    changes = torch.stack([label.diff() != 0 for label in labels]).any(0)
    edges = [0, *(changes.nonzero()[:, 0] + 1).tolist(), len(labels[0])]
    return [Segment(offset + a, offset + b) for a, b in itertools.pairwise(edges) if a < b]


def _grid(positions: Tensor) -> Grid | None:
    """`positions` holds each row's (time, height, width)."""
    frame = _runs(positions[:, 0])[0].stop
    columns = _runs(positions[:frame, 1])[0].stop
    if len(positions) % frame or frame % columns:
        return None
    time, height, width = positions.reshape(-1, frame // columns, columns, 3).unbind(3)
    is_raster = (time == time[:, :1, :1]) & (height == height[:1, :, :1]) & (width == width[0, 0])
    return (len(time), frame // columns, columns) if is_raster.all() else None


def _references(positions: Tensor, run: Segment) -> list[Segment]:
    """The pictures and videos of a run. A video's frames are alike, and follow its cycle."""
    frames = _runs(positions[run.start : run.stop, 0], offset=run.start)
    times = positions[[frame.start for frame in frames], 0].tolist()

    def continues(first: int, index: int) -> bool:
        span = _FRAME_SPANS[(index - 1 - first) % len(_FRAME_SPANS)]
        ours, theirs = (positions[frames[i].start : frames[i].stop, 1:] for i in (first, index))
        is_on_time = math.isclose(times[index] - times[index - 1], span, abs_tol=0.01)
        return is_on_time and ours.equal(theirs)

    segments, first = [], 0
    while first < len(frames):
        count = 1
        while first + count < len(frames) and continues(first, first + count):
            count += 1
        if count > 1:  # The next reference begins just when a further frame would.
            count -= (count - _LAST_FRAMES) % len(_FRAME_SPANS)
        start, stop = frames[first].start, frames[first + count - 1].stop
        segments.append(Segment(start, stop, _grid(positions[start:stop]) if count > 1 else None))
        first += count
    return segments
