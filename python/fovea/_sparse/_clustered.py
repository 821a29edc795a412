"""Clustered attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fovea._checks import to_number
from fovea._sparse._method import Method
from fovea._sparse._sinks import Sink, Videos, cover, ranges, to_sink

#: With more of the blocks, ordering and routing cost about what they save.
_MOST_DENSITY = 0.7
_MOST_SINKS = 8


@dataclass(frozen=True)
class Clustered(Method):
    """Blocks of similar tokens, after Spark-Attn (arXiv 2611.24256). It needs no training or grid.

    Each head's tokens are ordered by their content and cut into blocks of 64. The best blocks are
    exact. Each of the others stands in as one key, its summary.

    Attributes:
        density: The share of the key blocks outside the sinks that each block of queries keeps:
            above 0, and at most 1.
        sink: The (start, stop) of keys, such as text, that are always exact, or up to 8 such
            ranges. If there are as many queries as keys, those queries are exact too.
    """

    density: float = 0.15
    sink: tuple[int, int] | Sequence[tuple[int, int]] | None = None

    _name = "clustered"
    _has_backward = False
    _amount = "density"
    _takes_sink = True

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():  # A list would not hash.
            object.__setattr__(self, "sink", to_sink(self.sink))
        Method.__post_init__(self)

    def _settings(self) -> dict[str, Any]:
        return {"density": to_number("density", self.density), "sink": to_sink(self.sink)}

    def _fit(self, grid: Sequence[int] | None, sink: Sink, videos: Videos) -> tuple[Method, str]:
        sink = cover(sink, _MOST_SINKS) if len(ranges(sink)) > _MOST_SINKS else sink
        return replace(self, sink=sink), f"density {self.density:g}"

    def _denser(self, halvings: float) -> Method | None:
        density = self.density * 2**halvings
        return replace(self, density=float(f"{density:.3g}")) if density <= _MOST_DENSITY else None

    def _densest(self) -> Method:
        return replace(self, density=1.0)
