"""Where a model's tokens lie, and what a router is told of them."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from fovea._checks import to_int, to_ints
from fovea._sparse import _sinks

Ranges = tuple[_sinks.Range, ...]


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one forward's main self-attention.

    Attributes:
        tokens: How many there are in all. A cached prefix counts, though it makes no queries.
        grid: The (frames, rows, columns) of those outside `sink`, if they fill one in raster order.
        sink: The (start, stop) of the tokens that stay exact, such as text and audio. Or several
            such ranges, in ascending order, of which the empty ones are dropped.
        conditions: More ranges, which hold given images or frames and may lie within the grid.
            Clustered attention keeps them exact. A method that cuts blocks by position does not.
        droppable: How many of the sink's tokens, at the very end, a call may lack. It is for a
            model that cuts off its text's padding, where others mask it.
        videos: The start and the grid of each of the sink's ranges that is a reference video. VSA
            cuts it into tiles, and keeps as many as its `reference_sparsity` says.
    """

    tokens: int
    grid: tuple[int, int, int] | None = None
    sink: _sinks.Sink = None
    conditions: Ranges = ()
    droppable: int = 0
    videos: _sinks.Videos = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", to_int("tokens", self.tokens))
        if self.grid is not None:
            object.__setattr__(
                self, "grid", to_ints("grid", self.grid, "frames", "rows", "columns")
            )
        sink = _sinks.to_sink(self.sink)
        edges = [0, *itertools.chain(*_sinks.ranges(sink)), self.tokens]
        if edges != sorted(edges):
            raise ValueError(
                f"sink is {sink}; use a range within the {self.tokens} tokens, or several that "
                "ascend and do not overlap"
            )
        if sink == _sinks.ranges(sink):  # Equal layouts are then spelled alike.
            sink = tuple((start, stop) for start, stop in sink if start < stop)
            sink = sink[0] if len(sink) == 1 else sink or None
        object.__setattr__(self, "sink", sink)
        outside = self.tokens - _sinks.count(self.sink)
        if self.grid is not None and (min(self.grid) < 0 or math.prod(self.grid) != outside):
            raise ValueError(
                f"grid is {self.grid}, but {outside} tokens lie outside the sink; "
                "leave it out if they do not fill one grid"
            )
        self._check_conditions()
        self._check_droppable()
        self._check_videos()

    def _check_conditions(self) -> None:
        given = (to_ints("a range of conditions", x, "start", "stop") for x in self.conditions)
        object.__setattr__(self, "conditions", ranges := tuple(given))
        if not all(0 <= start <= stop <= self.tokens for start, stop in ranges):
            raise ValueError(f"conditions is {ranges}; use ranges within the {self.tokens} tokens")

    def _check_droppable(self) -> None:
        object.__setattr__(self, "droppable", to_int("droppable", self.droppable))
        last = sum(stop - start for start, stop in self.sink_ranges if stop == self.tokens)
        if not 0 <= self.droppable <= last:
            raise ValueError(
                f"droppable is {self.droppable}, but the tokens end with {last} of the sink's"
            )

    def _check_videos(self) -> None:
        videos = tuple(
            (
                to_int("a video's start", start),
                to_ints("a video", grid, "frames", "rows", "columns"),
            )
            for start, grid in self.videos
        )
        object.__setattr__(self, "videos", videos)
        for start, grid in videos:
            if (start, stop := start + math.prod(grid)) not in self.sink_ranges:
                raise ValueError(
                    f"videos has {grid} at {start}, but sink has no range from {start} to {stop}"
                )

    @property
    def sink_ranges(self) -> tuple[tuple[int, int], ...]:
        """`sink` as a tuple of ranges, however many it has."""
        return _sinks.ranges(self.sink)

    @functools.cached_property
    def _gridless(self) -> "TokenLayout":
        """For a method that reads no grid, and so can take the conditions into its sink."""
        if not self.conditions:
            return self
        joined: list[_sinks.Range] = []
        for start, stop in sorted((*self.sink_ranges, *self.conditions)):
            if joined and start <= joined[-1][1]:
                start, stop = joined[-1][0], max(joined.pop()[1], stop)
            joined.append((start, stop))
        return TokenLayout(self.tokens, sink=tuple(joined), droppable=self.droppable)

    def _cut_to(self, tokens: int) -> "TokenLayout":
        """For a call of this length, if it lacks only droppable tokens. Otherwise as it is."""
        if not self.tokens - self.droppable <= tokens < self.tokens:
            return self
        sink, conditions = (
            tuple((min(start, tokens), min(stop, tokens)) for start, stop in ranges)
            for ranges in (self.sink_ranges, self.conditions)
        )
        return replace(self, tokens=tokens, sink=sink, conditions=conditions, droppable=0)

    def _is_prefix(self, keys: int) -> bool:
        """Whether so many keys are only some of a sink that leads the tokens."""
        return any(start == 0 and keys <= stop < self.tokens for start, stop in self.sink_ranges)


@dataclass(frozen=True)
class RouterContext:
    """Where and when a router is called: `router(q, k, context)`.

    Q and K are [B,S,H,D], after any QK-norm and RoPE. It returns a `BlockSparse`, or None for dense
    attention.

    Attributes:
        transformer: The pipeline's component, such as "transformer_2".
        layer: As in `dense_layers`.
        step: Counted from 0, as for `dense_steps`.
        timestep: From 1, which is noise, to 0.
        layout: Where the tokens lie.
    """

    transformer: str
    layer: int | None
    step: int
    timestep: float
    layout: TokenLayout
