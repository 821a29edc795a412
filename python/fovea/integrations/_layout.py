"""Where a model's tokens lie."""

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
