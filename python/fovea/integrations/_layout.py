"""Where a model's tokens lie, and what a router is told of them."""

import math
from dataclasses import dataclass

from fovea._checks import to_int, to_ints


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one forward's main self-attention.

    Attributes:
        tokens: How many there are in all.
        grid: The (frames, rows, columns) of those outside `sink`, if they fill one in raster order.
        sink: The (start, stop) of the tokens that are no part of the picture, such as text.
    """

    tokens: int
    grid: tuple[int, int, int] | None = None
    sink: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", to_int("tokens", self.tokens))
        for name, parts in (("grid", ("frames", "rows", "columns")), ("sink", ("start", "stop"))):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, to_ints(name, value, *parts))
        start, stop = self.sink or (0, 0)
        if not 0 <= start <= stop <= self.tokens:
            raise ValueError(f"sink is {self.sink}; use a range within the {self.tokens} tokens")
        outside = self.tokens - (stop - start)
        if self.grid is not None and (min(self.grid) < 0 or math.prod(self.grid) != outside):
            raise ValueError(
                f"grid is {self.grid}, but {outside} tokens lie outside the sink; "
                "leave it out if they do not fill one grid"
            )


@dataclass(frozen=True)
class RouterContext:
    """Where and when a router is called: `router(q, k, context)`.

    Q and K are [B,S,H,D], after any QK-norm and RoPE. It returns a `BlockSparse`, or None for dense
    attention.

    Attributes:
        transformer: The pipeline's component, such as "transformer_2".
        layer: As in `dense_layers`.
        step: Counted from 0. A forward with a lower timestep than the last begins the next step,
            and one with a higher timestep begins another generation.
        timestep: From 1, which is noise, to 0.
        layout: Where the tokens lie.
    """

    transformer: str
    layer: int | None
    step: int
    timestep: float
    layout: TokenLayout
