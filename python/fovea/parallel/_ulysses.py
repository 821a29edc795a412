"""Ulysses (arXiv 2309.14509): trades a shard's tokens for all the tokens of some heads."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fovea import _core
from fovea.parallel import _wire
from fovea.parallel._group import Group

Shares = Sequence[_core.Range]


def _counts(shares: Shares) -> list[int]:
    return [share.stop - share.start for share in shares]


def _pieces(rows: Tensor, tensors: Sequence[Tensor], shares: Shares) -> Iterator[list[Tensor]]:
    """Pairs parts of `rows`, which lie member after member, with the same parts of the tensors.

    Equal shares make one pair for each tensor.
    """
    batch, tokens, _, channels = tensors[0].shape
    start = 0
    for members, first, heads, step in _core.head_runs(shares):
        stop = start + members * tokens * batch * len(tensors) * heads
        packed = rows[start:stop].view(members, tokens, batch, len(tensors), heads, channels)
        for part, x in zip(packed.unbind(3), tensors, strict=True):
            by_batch, by_token, by_head, by_channel = x.stride()
            strides = (step * by_head, by_token, by_batch, by_head, by_channel)
            yield [part, x.as_strided(part.shape, strides, x.storage_offset() + first * by_head)]
        start = stop


class Scatter:
    """Starts the all-to-all of NHD shards of one shape. `tokens` has each member's length."""

    def __init__(
        self, group: Group, tensors: Sequence[Tensor], shares: Shares, tokens: Sequence[int]
    ) -> None:
        batch, own_tokens, _, channels = tensors[0].shape
        widths = [batch * len(tensors) * heads for heads in _counts(shares)]
        rows = tensors[0].new_empty(own_tokens * sum(widths), channels)
        for part, x in _pieces(rows, tensors, shares):
            _wire.copy(part, x)
        sent = [own_tokens * width for width in widths]
        self._transfer = group.all_to_all(rows, sent, [n * widths[group.index] for n in tokens])
        self._heads = [_counts(shares)[group.index]] * len(tensors)
        self._shape = (sum(tokens), batch, sum(self._heads), channels)

    def wait(self) -> list[Tensor]:
        """Each tensor, with every member's tokens and this member's heads."""
        return _wire.split(self._transfer.wait().view(self._shape), self._heads)


def restore(group: Group, x: Tensor, shares: Shares, tokens: Sequence[int], out: Tensor) -> None:
    """The inverse of `Scatter`, into the NHD shard `out`.

    A head that several members hold, as the gradient of grouped keys, gets their sum.
    """
    batch, _, heads, _ = x.shape
    sent = [length * batch * heads for length in tokens]
    received = [out.shape[1] * batch * count for count in _counts(shares)]
    rows = group.all_to_all(_wire.to_rows(x).flatten(0, 2), sent, received).wait()
    if sum(_counts(shares)) == out.shape[2]:
        for part, target in _pieces(rows, [out], shares):
            _wire.copy(target, part)
        return
    total = torch.zeros_like(out, dtype=torch.float32)
    for parts, targets in _pieces(rows, [total], shares):
        for part, target in zip(parts, targets, strict=True):
            target += part
    out.copy_(total)
