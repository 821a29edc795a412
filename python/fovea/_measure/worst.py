"""Where an output is furthest from its reference. A layer's error can hide one head or row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Head:
    head: int
    error: float


@dataclass
class Row:
    """One query in one head."""

    batch: int
    row: int
    head: int
    error: float


def find(out: Tensor, reference: Tensor, rows: Tensor, heads: Sequence[int]) -> tuple[Head, Row]:
    """`out` and `reference` are [B, rows, H, D], and `rows` and `heads` number those axes."""
    missed = (out.double() - reference).square().sum(-1)
    wanted = reference.square().sum(-1)
    by_head, by_row = _relative(missed.sum((0, 1)), wanted.sum((0, 1))), _relative(missed, wanted)
    batch, row, head = map(int, torch.unravel_index(by_row.argmax(), by_row.shape))
    return (
        Head(heads[int(by_head.argmax())], by_head.max().item()),
        Row(batch, int(rows[row]), heads[head], by_row.max().item()),
    )


def _relative(missed: Tensor, wanted: Tensor) -> Tensor:
    """From sums of squares. Against zeros the error is 0 or 1, as a whole output's is."""
    return torch.where(wanted > 0, missed.sqrt() / wanted.sqrt(), missed.sign())
