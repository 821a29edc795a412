"""FlashInfer's lists of pages, turned into the table that `paged_attention` reads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fovea.compat._shared import to_int32


@dataclass(frozen=True)
class Batch:
    """The requests of one step, as arguments of `paged_attention`."""

    block_table: Tensor
    kv_lengths: Tensor
    cu_seqlens_q: Tensor
    max_q_len: int
    max_kv_len: int

    def to(self, device: torch.device) -> "Batch":
        """A copy, since the caller may reuse its lists at once."""
        tensors = (self.block_table, self.kv_lengths, self.cu_seqlens_q)
        table, lengths, offsets = (x.to(device, copy=True) for x in tensors)
        return Batch(table, lengths, offsets, self.max_q_len, self.max_kv_len)

    def with_room(self, max_q_len: int, max_kv_len: int, page_size: int) -> "Batch":
        """For as many requests of up to these lengths, to be overwritten."""
        table = self.block_table.new_empty(len(self.block_table), -(-max_kv_len // page_size))
        return Batch(table, self.kv_lengths, self.cu_seqlens_q, max_q_len, max_kv_len)

    def overwrite(self, new: "Batch") -> None:
        """Takes other requests at the same addresses, for a captured graph to read."""
        if len(new.kv_lengths) != len(self.kv_lengths):
            raise ValueError(
                f"the batch has {len(new.kv_lengths)} requests; with use_cuda_graph=True it must "
                f"always have {len(self.kv_lengths)}"
            )
        queries, keys = (new.max_q_len, self.max_q_len), (new.max_kv_len, self.max_kv_len)
        for what, (length, most) in {"queries": queries, "keys": keys}.items():
            if length > most:
                raise ValueError(
                    f"a request has {length} {what}; with use_cuda_graph=True the first plan "
                    f"fixed the limit at {most}"
                )
        # A negative amount trims columns that no length reaches.
        spare = self.block_table.shape[1] - new.block_table.shape[1]
        self.block_table.copy_(pad(new.block_table, (0, spare), value=-1))
        self.kv_lengths.copy_(new.kv_lengths)
        self.cu_seqlens_q.copy_(new.cu_seqlens_q)


def host_list(name: str, values: Tensor, count: int | None = None) -> Tensor:
    values = to_int32(name, values)
    if values.dim() != 1 or count not in (None, len(values)):
        raise ValueError(f"{name} is {list(values.shape)}; expected [{count or 'n'}]")
    return values.cpu()


def _spans(name: str, offsets: Tensor, end: int) -> Tensor:
    if len(offsets) == 0 or offsets[0] < 0 or offsets[-1] > end or (offsets.diff() < 0).any():
        raise ValueError(f"{name} is {offsets}; it must ascend within 0 to {end}")
    return offsets.diff()


def _largest(values: Tensor) -> int:
    return max(values.tolist(), default=0)


def read_lists(
    qo_indptr: Tensor,
    paged_kv_indptr: Tensor,
    paged_kv_indices: Tensor,
    paged_kv_last_page_len: Tensor,
    page_size: int,
    seq_lens: Tensor | None,
    block_tables: Tensor | None,
) -> Batch:
    """The batch, on the host. `seq_lens` and `block_tables` replace what the lists would give."""
    q_offsets = host_list("qo_indptr", qo_indptr)
    queries = _spans("qo_indptr", q_offsets, 2**31 - 1)
    starts = host_list("paged_kv_indptr", paged_kv_indptr, len(q_offsets))
    indices = host_list("paged_kv_indices", paged_kv_indices)
    pages = _spans("paged_kv_indptr", starts, len(indices))

    if seq_lens is None:
        last = host_list("paged_kv_last_page_len", paged_kv_last_page_len, len(pages))
        wrong = last[(pages > 0) & ((last < 0) | (last > page_size))]
        if len(wrong) > 0:
            raise ValueError(
                f"paged_kv_last_page_len holds {wrong[0]}; expected at most page_size, {page_size}"
            )
        lengths = ((pages.long() - 1) * page_size + last).where(pages > 0, 0)
        lengths = to_int32("paged_kv_indptr", lengths)
    else:
        lengths = host_list("seq_lens", to_int32("seq_lens", seq_lens).flatten(), len(pages))

    if block_tables is None:
        used = torch.arange(max(_largest(pages), 1), device="cpu") < pages[:, None]
        table = indices.new_full(used.shape, -1)
        table[used] = indices[starts[0] : starts[-1]]
    else:
        table = to_int32("block_tables", block_tables).cpu()
        if table.dim() != 2 or len(table) != len(pages):
            raise ValueError(f"block_tables is {list(table.shape)}; expected [{len(pages)}, M]")
    return Batch(table, lengths, q_offsets, _largest(queries), max(_largest(lengths), 0))
