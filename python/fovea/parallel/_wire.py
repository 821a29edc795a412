"""Tensors travel as [tokens, batch, heads, channels].

What arrives from several ranks is then their tokens in order, and a kernel reads it in place.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 8


def copy(target: Tensor, source: Tensor) -> None:
    """PyTorch's strided copy moves one element at a time, so it is given wide ones."""
    if _has_whole_words(target) and _has_whole_words(source):
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


def _has_whole_words(x: Tensor) -> bool:
    counts = (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    size = x.element_size()
    aligned = x.data_ptr() % _WORD == 0 and all(count * size % _WORD == 0 for count in counts)
    return aligned and x.stride(-1) == 1


def empty(like: Tensor) -> Tensor:
    """A tensor like the NHD `like`, whose `to_rows` needs no copy."""
    batch, tokens, heads, channels = like.shape
    return like.new_empty(tokens, batch, heads, channels).transpose(0, 1)


def to_rows(x: Tensor) -> Tensor:
    """An NHD tensor, ready to send."""
    rows = x.transpose(0, 1)
    return rows if rows.is_contiguous() else join(x)


def join(*tensors: Tensor) -> Tensor:
    """A copy of NHD tensors of one length, with their heads side by side, ready to send."""
    batch, tokens, _, channels = tensors[0].shape
    heads = [x.shape[2] for x in tensors]
    rows = tensors[0].new_empty(tokens, batch, sum(heads), channels)
    for part, x in zip(split(rows, heads), tensors, strict=True):
        copy(part, x)
    return rows


def split(rows: Tensor, heads: Sequence[int]) -> list[Tensor]:
    """The NHD views that undo `join`."""
    return list(rows.transpose(0, 1).split_with_sizes(heads, 2))
