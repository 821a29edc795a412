"""Video Sparse Attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fovea._checks import to_int, to_ints, to_number, wrong_type
from fovea._sparse._method import Method, count_runs
from fovea._sparse._sinks import Sink, Videos, count, ranges

_SIDES = ("frames", "rows", "columns")


@dataclass(frozen=True)
class Vsa(Method):
    """Video Sparse Attention (arXiv 2505.13389), for checkpoints trained with it.

    Each tile of tokens attends to the tiles that its mean query scores highest. The call needs
    `grid`, and takes the checkpoint's `gate` and `fine_gate`.

    Attributes:
        sparsity: The share of the grid's tiles left out, from 0 to 1.
        tile: Its (frames, rows, columns), which hold a multiple of 64 tokens, up to 1024.
        prefix: Up to 32 segments that come before the grid's tokens, each with tiles of its own. An
            int counts tokens, such as text, that are exact as keys and as queries. A (frames, rows,
            columns) is a reference video, of whose tiles each query keeps the best.
        reference_sparsity: The share of each reference video's tiles left out. None is `sparsity`.
    """

    sparsity: float = 0.9
    tile: tuple[int, int, int] = (4, 4, 4)
    prefix: Sequence[int | tuple[int, int, int]] = ()
    reference_sparsity: float | None = None

    _name = "vsa"
    _amount = "sparsity"
    _reads_tokens = True
    _is_trained = True
    _takes_gates = True

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():  # A list would not hash.
            settings = self._settings()
            vars(self).update(tile=settings["tile"], prefix=settings["prefix"])
        Method.__post_init__(self)

    def _settings(self) -> dict[str, Any]:
        reference = self.reference_sparsity
        if reference is not None:
            reference = to_number("reference_sparsity", reference, "a number or None")
        return {
            "sparsity": to_number("sparsity", self.sparsity),
            "tile": to_ints("tile", self.tile, *_SIDES),
            "prefix": _to_prefix(self.prefix),
            "reference_sparsity": reference,
        }

    @property
    def _block_shape(self) -> tuple[int, int]:
        return math.prod(self.tile), math.prod(self.tile)

    @property
    def _needs_grid(self) -> bool:
        return True

    def _count_slots(self, tokens: int, grid: Sequence[int] | None) -> int:
        size, tiles = math.prod(self.tile), 0
        for segment in (*self.prefix, grid or ()):
            if isinstance(segment, Sequence):
                tiles += math.prod(map(count_runs, segment, self.tile))
            else:
                tiles += count_runs(segment, size)
        return tiles * abs(size)

    def _fit(self, grid: Sequence[int] | None, sink: Sink, videos: Videos) -> tuple[Method, str]:
        """A sink that leads the tokens is its prefix. The call refuses any other."""
        parts, grids = ranges(sink), dict(videos)
        is_leading = bool(parts) and parts[-1][1] == count(sink)
        prefix = [grids.get(start, stop - start) for start, stop in parts] if is_leading else []
        return replace(self, prefix=prefix), f"sparsity {self.sparsity:g}"


def _to_prefix(prefix: object) -> tuple[int | tuple[int, ...], ...]:
    """The same segments, in tuples."""
    if not isinstance(prefix, (tuple, list)):
        raise wrong_type("prefix", prefix, "a tuple of counts of tokens, or of grids")
    return tuple(
        to_ints(f"prefix[{i}]", each, *_SIDES)
        if isinstance(each, (tuple, list))
        else to_int(f"prefix[{i}]", each)
        for i, each in enumerate(prefix)
    )
