"""What the rest of the package may ask of a sparse method."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fovea._record import Record
from fovea._sparse._sinks import Sink, Videos


def count_runs(length: Any, size: Any) -> int:
    """How many runs of `size` cover `length`. Either may be symbolic, or out of range."""
    size = torch.sym_max(size, 1)
    count: int = (torch.sym_max(length, 0) + size - 1) // size
    return count


class Method(Record):
    """A way of leaving blocks of the score matrix out. A subclass overrides what differs for it."""

    _option = "sparse"
    #: The setting that says how sparse it is.
    _amount: ClassVar[str | None] = None
    #: It is for self-attention alone, and its blocks depend on where the tokens lie.
    _reads_tokens: ClassVar[bool] = False
    #: It has a `sink` of tokens that stay exact, which a model's adapter fills in.
    _takes_sink: ClassVar[bool] = False
    #: The weights were trained with it, so dense attention cannot stand in.
    _is_trained: ClassVar[bool] = False
    #: It attends to the blocks of its routes and no others, so a backward pass can follow them.
    _has_backward: ClassVar[bool] = True
    #: The weights include gates, which blend its result with a coarse term.
    _takes_gates: ClassVar[bool] = False
    #: A block that is not visited stands in as one key: its mean.
    _has_proxies: ClassVar[bool] = False
    #: Tokens to a block, unless `_block_shape` says otherwise.
    _block_size = 64

    @property
    def _block_shape(self) -> tuple[int, int]:
        """Slots to a block of queries, and to one of keys."""
        return self._block_size, self._block_size

    @property
    def _needs_grid(self) -> bool:
        return False

    def _tensors(self) -> dict[str, Tensor]:
        """Those that it holds. A `Call` takes them over, and carries them beside its own."""
        return {}

    def _count_blocks(self, tokens: int, grid: Sequence[int] | None, axis: int) -> int:
        """Along an axis of `_block_shape`, for sizes that may be symbolic.

        Bad settings get some count, and are refused when run.
        """
        return count_runs(self._count_slots(tokens, grid), self._block_shape[axis])

    def _count_slots(self, tokens: int, grid: Sequence[int] | None) -> int:
        """Likewise, the length of its order."""
        return tokens

    def _fit(self, grid: Sequence[int] | None, sink: Sink, videos: Videos) -> tuple["Method", str]:
        """The method for a model's tokens, and the reason to report."""
        return self, "as configured"

    def _denser(self, halvings: float) -> "Method | None":
        """Dense enough to halve its error this often, at best. None if that would save nothing."""
        return None

    def _densest(self) -> "Method":
        """With a route to every block that has a visible key."""
        raise NotImplementedError(f"{type(self).__name__} has no setting that keeps every block")
