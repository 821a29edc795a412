"""The sparse part of Sparse-Linear Attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fovea._checks import to_ints, to_number
from fovea._sparse._method import Method
from fovea._sparse._sinks import Sink, Videos


@dataclass(frozen=True)
class Sla(Method):
    """The sparse part of SLA (arXiv 2509.24006), for checkpoints trained with it, as LightX2V's.

    Each block of consecutive queries attends to the key blocks that its mean scores highest, and
    to no others. It has no linear branch, which TurboDiffusion's checkpoints need.

    Attributes:
        sparsity: The share of key blocks left out, from 0 to 1. What is kept is rounded down.
        block: The (queries, keys) to a block: multiples of 64, up to 1024.
    """

    sparsity: float = 0.85
    block: tuple[int, int] = (128, 64)

    _name = "sla"
    _amount = "sparsity"
    _reads_tokens = True
    _is_trained = True

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():  # A list would not hash.
            vars(self).update(block=self._settings()["block"])
        Method.__post_init__(self)

    def _settings(self) -> dict[str, Any]:
        return {
            "sparsity": to_number("sparsity", self.sparsity),
            "block": to_ints("block", self.block, "queries", "keys"),
        }

    @property
    def _block_shape(self) -> tuple[int, int]:
        return self.block

    def _fit(self, grid: Sequence[int] | None, sink: Sink, videos: Videos) -> tuple[Method, str]:
        return self, f"sparsity {self.sparsity:g}"
