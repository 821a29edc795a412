"""Where a model's tokens lie, and what a router is told of them."""

import itertools
import math
from dataclasses import dataclass

from fovea._checks import to_int, to_ints
from fovea._sparse import _sinks


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one forward's main self-attention.

    Attributes:
        tokens: How many there are in all. A cached prefix counts, though it makes no queries.
        grid: The (frames, rows, columns) of those outside `sink`, if they fill one in raster order.
        sink: The (start, stop) of the tokens that stay exact, such as text, audio and conditions.
            Or several such ranges, in ascending order, of which the empty ones are dropped.
    """

    tokens: int
    grid: tuple[int, int, int] | None = None
    sink: _sinks.Sink = None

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

    @property
    def sink_ranges(self) -> tuple[tuple[int, int], ...]:
        """`sink` as a tuple of ranges, however many it has."""
        return _sinks.ranges(self.sink)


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
