"""FlashInfer's lists of offsets and pages, turned into the arguments of a packed call."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fovea.compat._shared import to_int32

AnyBatch = TypeVar("AnyBatch", bound="Batch")


@dataclass(frozen=True)
class Batch(ABC):
    """The requests of one step."""

    cu_seqlens_q: Tensor
    max_q_len: int
    max_kv_len: int

    @abstractmethod
    def key_counts(self) -> Tensor:
        """For each request."""

    @abstractmethod
    def locate(self, requests: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        """These keys' indices along the axes of K that precede the heads, in layout NHD."""

    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def to(self: AnyBatch, device: torch.device) -> AnyBatch:
        """A copy, since the caller may reuse its lists at once."""
        copies: dict[str, Any] = {
            name: x.to(device, copy=True) for name, x in self._tensors().items()
        }
        return dataclasses.replace(self, **copies)

    def with_room(self: AnyBatch, max_q_len: int, max_kv_len: int) -> AnyBatch:
        """For as many requests of up to these lengths, to be overwritten."""
        return dataclasses.replace(self, max_q_len=max_q_len, max_kv_len=max_kv_len)

    def overwrite(self, new: "Batch") -> None:
        """Takes other requests at the same addresses, for a captured graph to read."""
        if len(new.cu_seqlens_q) != len(self.cu_seqlens_q):
            raise ValueError(
                f"the batch has {len(new.cu_seqlens_q) - 1} requests; with use_cuda_graph=True it "
                f"must always have {len(self.cu_seqlens_q) - 1}"
            )
        queries, keys = (new.max_q_len, self.max_q_len), (new.max_kv_len, self.max_kv_len)
        for what, (length, most) in {"queries": queries, "keys": keys}.items():
            if length > most:
                raise ValueError(
                    f"a request has {length} {what}; with use_cuda_graph=True the first plan "
                    f"fixed the limit at {most}"
                )
        for own, given in zip(self._tensors().values(), new._tensors().values(), strict=True):
            # Only a table's width can differ. A negative amount trims what no length reaches.
            own.copy_(pad(given, (0, own.shape[-1] - given.shape[-1]), value=-1))


@dataclass(frozen=True)
class RaggedBatch(Batch):
    cu_seqlens_k: Tensor

    def key_counts(self) -> Tensor:
        return self.cu_seqlens_k.diff()

    def locate(self, requests: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        return (self.cu_seqlens_k[requests] + tokens,)


@dataclass(frozen=True)
class PagedBatch(Batch):
    block_table: Tensor
    kv_lengths: Tensor
    page_size: int
    #: None if the requests will be overwritten, or if an int32 cannot hold it.
    total_kv_len: int | None

    def key_counts(self) -> Tensor:
        return self.kv_lengths

    def locate(self, requests: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        room = self.block_table.shape[1] * self.page_size
        if self.max_kv_len > room:
            raise ValueError(f"seq_lens holds {self.max_kv_len}; the pages hold at most {room}")
        return self.block_table[requests, tokens // self.page_size].long(), tokens % self.page_size

    def with_room(self, max_q_len: int, max_kv_len: int) -> "PagedBatch":
        table = self.block_table.new_empty(len(self.block_table), -(-max_kv_len // self.page_size))
        roomy = super().with_room(max_q_len, max_kv_len)
        return dataclasses.replace(roomy, block_table=table, total_kv_len=None)


def _host_list(name: str, values: Tensor, count: int | None = None) -> Tensor:
    values = to_int32(name, values)
    if values.dim() != 1 or count not in (None, len(values)):
        raise ValueError(f"{name} is {list(values.shape)}; expected [{count or 'n'}]")
    return values.cpu()


def check_repeats(name: str, values: Tensor | None, expected: Tensor, meaning: str) -> None:
    """For a list that says again what another has said."""
    if values is not None:
        given = to_int32(name, values).flatten().cpu()
        if not given.equal(expected):
            raise ValueError(f"{name} is {given}; it must be {meaning}")


def _spans(name: str, offsets: Tensor, end: int = 2**31 - 1) -> Tensor:
    if len(offsets) == 0 or offsets.min() < 0 or offsets[-1] > end or (offsets.diff() < 0).any():
        raise ValueError(f"{name} is {offsets}; it must ascend within 0 to {end}")
    return offsets.diff()


def _largest(values: Tensor) -> int:
    return max([0, *values.tolist()])


def read_ragged(qo_indptr: Tensor, kv_indptr: Tensor) -> RaggedBatch:
    """The batch, on the host."""
    q_offsets = _host_list("qo_indptr", qo_indptr)
    k_offsets = _host_list("kv_indptr", kv_indptr, len(q_offsets))
    queries, keys = _spans("qo_indptr", q_offsets), _spans("kv_indptr", k_offsets)
    return RaggedBatch(q_offsets, _largest(queries), _largest(keys), k_offsets)


def read_paged(
    qo_indptr: Tensor,
    paged_kv_indptr: Tensor,
    paged_kv_indices: Tensor,
    paged_kv_last_page_len: Tensor,
    page_size: int,
    seq_lens: Tensor | None,
    block_tables: Tensor | None,
) -> PagedBatch:
    """The batch, on the host. `seq_lens` and `block_tables` replace what the lists would give."""
    q_offsets = _host_list("qo_indptr", qo_indptr)
    queries = _spans("qo_indptr", q_offsets)
    starts = _host_list("paged_kv_indptr", paged_kv_indptr, len(q_offsets))
    indices = _host_list("paged_kv_indices", paged_kv_indices)
    pages = _spans("paged_kv_indptr", starts, len(indices))

    if seq_lens is None:
        last = _host_list("paged_kv_last_page_len", paged_kv_last_page_len, len(pages))
        wrong = last[(pages > 0) & ((last < 0) | (last > page_size))]
        if len(wrong) > 0:
            raise ValueError(
                f"paged_kv_last_page_len holds {wrong[0]}; expected at most page_size, {page_size}"
            )
        lengths = ((pages.long() - 1) * page_size + last).where(pages > 0, 0)
        lengths = to_int32("paged_kv_indptr", lengths)
    else:
        lengths = _host_list("seq_lens", to_int32("seq_lens", seq_lens).flatten(), len(pages))

    if block_tables is None:
        used = torch.arange(max(_largest(pages), 1), device="cpu") < pages[:, None]
        table = indices.new_full(used.shape, -1)
        table[used] = indices[starts[0] : starts[-1]]
    else:
        table = to_int32("block_tables", block_tables).cpu()
        if table.dim() != 2 or len(table) != len(pages):
            raise ValueError(f"block_tables is {list(table.shape)}; expected [{len(pages)}, M]")
    total = int(lengths.clamp(min=0).sum())
    return PagedBatch(
        q_offsets, _largest(queries), _largest(lengths), table, lengths, page_size,
        total_kv_len=total if total < 2**31 else None,
    )  # fmt: skip
