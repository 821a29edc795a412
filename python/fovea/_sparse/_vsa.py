"""Video Sparse Attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fovea._checks import to_number
from fovea._sparse._method import Method
from fovea._sparse._sinks import Sink

_TILE_SIDE = 4


@dataclass(frozen=True)
class Vsa(Method):
    """Video Sparse Attention (arXiv 2505.13389), for checkpoints trained with it.

    Each tile of 4x4x4 tokens attends to the tiles that its mean query scores highest. The call
    needs `grid`, and takes the checkpoint's `gate` and `fine_gate`.

    Attributes:
        sparsity: The share of tiles left out, from 0 to 1.
    """

    sparsity: float = 0.9

    _name = "vsa"
    _amount = "sparsity"
    _reads_tokens = True
    _is_trained = True

    def _settings(self) -> dict[str, Any]:
        return {"sparsity": to_number("sparsity", self.sparsity)}

    @property
    def _needs_grid(self) -> bool:
        return True

    def _count_blocks(self, tokens: int, grid: Sequence[int] | None) -> int:
        sides: list[Any] = [torch.sym_max(side, 0) for side in grid or ()]
        count: int = math.prod((side + _TILE_SIDE - 1) // _TILE_SIDE for side in sides)
        return count

    def _count_slots(self, tokens: int, grid: Sequence[int] | None) -> int:
        return self._count_blocks(tokens, grid) * self._block_size

    def _fit(self, grid: Sequence[int] | None, sink: Sink) -> tuple[Method, str]:
        return self, f"sparsity {self.sparsity:g}"
