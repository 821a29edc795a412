"""FlashInfer's lists of pages, turned into the table that `paged_attention` reads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fovea.compat._shared import to_int32


@dataclass(frozen=True)
class Batch:
    """The requests of one step."""

    table: Tensor
    lengths: Tensor
    q_offsets: Tensor
    max_q_len: int
    max_kv_len: int

    def to(self, device: torch.device) -> "Batch":
        """A copy, since the caller may reuse its lists at once."""
        table, lengths, q_offsets = (
            x.to(device, copy=True) for x in (self.table, self.lengths, self.q_offsets)
        )
        return Batch(table, lengths, q_offsets, self.max_q_len, self.max_kv_len)

    def overwrite(self, new: "Batch") -> None:
        """Takes other requests at the same addresses, for a captured graph to read."""
        if len(new.lengths) != len(self.lengths):
            raise ValueError(
                f"the batch has {len(new.lengths)} requests; with use_cuda_graph=True it must "
                f"always have {len(self.lengths)}"
            )
        for what, length, most in (
            ("queries", new.max_q_len, self.max_q_len),
            ("keys", new.max_kv_len, self.max_kv_len),
        ):
            if length > most:
                raise ValueError(
                    f"a request has {length} {what}; with use_cuda_graph=True the first plan "
                    f"fixed the limit at {most}"
                )
        # A negative amount trims columns that no length reaches.
        self.table.copy_(pad(new.table, (0, self.table.shape[1] - new.table.shape[1]), value=-1))
        self.lengths.copy_(new.lengths)
        self.q_offsets.copy_(new.q_offsets)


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
