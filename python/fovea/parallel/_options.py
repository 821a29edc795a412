"""The options of the whole call, and what they come to for some of its heads, queries or keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fovea import _core
from fovea._options import Sage, recipe_fields
from fovea._sparse import BlockSparse, SkipSoftmax, Sol, Sparse, Vsa, _Packed

Spans = Sequence[_core.Range]


@dataclass(frozen=True)
class Options:
    """Those of `fovea.attention` that are the same on every rank."""

    quant: Sage | None = None
    sparse: Sparse | None = None
    scale: float | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    mask: Tensor | None = None
    kv_lengths: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    grid: Sequence[int] | None = None
    backend: str = "auto"

    def for_heads(self, q: _core.Range, kv: _core.Range, heads: int) -> "Options":
        """For these query and key heads, of `heads` query heads in all."""
        sparse = self.sparse
        if isinstance(sparse, BlockSparse):
            sparse = _sliced(
                sparse,
                lambda blocks: _take(blocks, 1, [q if blocks.shape[1] == heads else kv]),
                lambda summary: summary[:, :, kv.start : kv.stop],
            )
        sinks = None if self.sinks is None else self.sinks[q.start : q.stop]
        return replace(self, sparse=sparse, sinks=sinks, mask=self._mask(1, [q]))

    def for_queries(self, rows: _core.Range) -> "Options":
        """Under a pattern, they must be whole blocks."""
        sparse = self.sparse
        if isinstance(sparse, BlockSparse):
            span = _blocks(rows, sparse.block_size)

            def take(blocks: Tensor) -> Tensor:
                if blocks.dim() == 3:  # BSR's offsets
                    return blocks[:, :, span.start : span.stop + 1]
                return (
                    _take(blocks, 2, [span]) if blocks.dtype == torch.bool else blocks[:, :, span]
                )

            sparse = _sliced(sparse, take, lambda summary: summary)
        return replace(self, sparse=sparse, mask=self._mask(2, [rows]))

    def for_keys(self, spans: Spans, keys: int, *, sinks: bool) -> "Options":
        """For ascending spans of the `keys`. Of a query's parts, only one may count the sinks.

        A pattern must be a mask, unless the spans hold every key.
        """
        options = self if sinks else replace(self, sinks=None)
        if sum(span.stop - span.start for span in spans) == keys:
            return options
        sparse, lengths = self.sparse, self.kv_lengths
        if isinstance(sparse, BlockSparse):
            columns = [_blocks(span, sparse.block_size) for span in spans]
            sparse = _sliced(sparse, lambda x: _join(x, 3, columns), lambda x: _join(x, 1, columns))
        if lengths is not None:
            inside = sum((lengths.clamp(span.start, span.stop) - span.start for span in spans), 0)
            # A length that is out of range stays so, and gives NaN as it does on one device.
            lengths = torch.where(lengths == lengths.clamp(0, keys), inside, lengths)
        return replace(options, sparse=sparse, kv_lengths=lengths, mask=self._mask(3, spans))

    def _mask(self, dim: int, spans: Spans) -> Tensor | None:
        if self.mask is None:
            return None
        mask = _with_dims(self.mask, 4)
        # An expanded axis is not copied, and an expanded key mask stays a key mask.
        mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
        return _take(mask, dim, spans)


def _with_dims(x: Tensor, dims: int) -> Tensor:
    return x[(None,) * (dims - x.dim())]


def _blocks(span: _core.Range, size: int) -> slice:
    return slice(-(-span.start // size), -(-span.stop // size))


def _join(x: Tensor, dim: int, spans: Sequence[_core.Range | slice]) -> Tensor:
    parts = [x.narrow(dim, span.start, span.stop - span.start) for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _take(x: Tensor, dim: int, spans: Sequence[_core.Range | slice]) -> Tensor:
    """`_join` along an axis that may be broadcast."""
    return x if x.shape[dim] == 1 else _join(x, dim, spans)


def _sliced(
    pattern: BlockSparse, blocks: Callable[[Tensor], Tensor], summary: Callable[[Tensor], Tensor]
) -> BlockSparse:
    """`blocks` gets the pattern with all its leading axes."""
    given, indices, *summaries = pattern._tensors
    sliced = (None if x is None else summary(x) for x in summaries)
    given = blocks(_with_dims(given, 4 if indices is None else 3))
    return pattern._with_tensors(given, indices, *sliced)


def from_recipe(recipe: str | None) -> Sage | None:
    """The inverse of `to_recipe`."""
    return None if recipe is None else Sage(*recipe_fields(recipe))


def from_mode(
    method: str | None, amount: float, sizes: Sequence[int] | None, pattern: Sequence[Any]
) -> Sparse | None:
    """The inverse of `to_mode` and `to_pattern`."""
    match (method or "").split(","):
        case ["vsa"]:
            return Vsa(amount)
        case ["skip_softmax"]:
            return SkipSoftmax(amount)
        case ["sol", thresh_type, token_order]:
            return Sol(amount, thresh_type, (sizes[0], sizes[1]) if sizes else None, token_order)
        case ["block_sparse"] if sizes:
            blocks, indices, k_summary, v_summary = pattern
            packed = _Packed(blocks, indices)
            return BlockSparse(packed, sizes[0], k_summary=k_summary, v_summary=v_summary)
        case [""]:
            return None
    raise ValueError(f"sparse is {method!r}, which is no mode")
