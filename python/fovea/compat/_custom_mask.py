"""FlashInfer's custom masks: a matrix of queries by keys for each request, laid end to end.

The packed kernels take no mask. So requests of similar lengths are gathered into a padded batch,
and each such group is one call of `attention`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea._attention import attention
from fovea._checks import FP8, check_tensor
from fovea.compat._batches import Batch
from fovea.compat._conversions import Output, widen


@dataclass(frozen=True)
class _Group:
    """G requests. Padding precedes the queries and follows the keys, so windows stay aligned."""

    #: [G,Sq]: rows of Q. Padding repeats one of the request's own rows, or keys.
    rows: Tensor
    #: [G,Sk] each, from `Batch.locate`.
    places: tuple[Tensor, ...]
    kv_lengths: Tensor
    #: [G,1,Sq,Sk].
    mask: Tensor
    #: The entries of the flattened `rows` that are no padding, and their values.
    real: Tensor
    real_rows: Tensor


def _flat(name: str, mask: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    check_tensor(name, mask, (dtype,))
    return mask.flatten().to(device)


def _split(mask: Tensor, sizes: list[int], device: torch.device) -> list[Tensor]:
    mask = _flat("custom_mask", mask, torch.bool, device)
    # Servers keep a buffer for their largest batch.
    if len(mask) < sum(sizes):
        raise ValueError(
            f"custom_mask has {len(mask)} entries; the requests' queries times keys sum to "
            f"{sum(sizes)}"
        )
    return list(mask[: sum(sizes)].split(sizes)) if sizes else []


def _unpack(packed: Tensor, sizes: list[int], device: torch.device) -> list[Tensor]:
    packed = _flat("packed_custom_mask", packed, torch.uint8, device)
    rounded = [-(-size // 8) * 8 for size in sizes]
    if len(packed) * 8 != sum(rounded):
        raise ValueError(
            f"packed_custom_mask has {len(packed)} bytes; expected {sum(rounded) // 8}, with each "
            "request starting a byte, as from segment_packbits(..., bitorder='little')"
        )
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)
    parts = _split(packed[:, None] & bits != 0, rounded, device)
    return [part[:size] for part, size in zip(parts, sizes, strict=True)]


def _group(batch: Batch, masks: dict[int, Tensor], device: torch.device) -> _Group:
    """`masks` has each member's matrix by its number in `batch`, which is on the host."""
    requests = torch.tensor(list(masks), device="cpu")[:, None]
    height, width = (max(mask.shape[axis] for mask in masks.values()) for axis in (0, 1))
    padded = torch.zeros(len(masks), 1, height, width, dtype=torch.bool, device=device)
    for target, mask in zip(padded, masks.values(), strict=True):
        target[0, height - len(mask) :, : mask.shape[1]] = mask
    first, lengths = batch.cu_seqlens_q[requests], batch.key_counts()[requests]
    rows = batch.cu_seqlens_q[requests + 1] + torch.arange(-height, 0, device="cpu")
    real = (rows >= first).flatten().nonzero()[:, 0]
    places = batch.locate(requests, torch.arange(width, device="cpu").minimum(lengths - 1))
    return _Group(
        rows=rows.maximum(first).to(device),
        places=tuple(place.to(device) for place in places),
        kv_lengths=lengths[:, 0].to(device),
        mask=padded,
        real=real.to(device),
        real_rows=rows.flatten()[real].to(device),
    )


def _gather(x: Tensor, places: tuple[Tensor, ...]) -> Tensor:
    """Not every version of PyTorch can index E4M3."""
    return x.view(torch.uint8)[places].view(FP8) if x.dtype == FP8 else x[places]


class MaskedRequests:
    """A batch with a copy of its masks. `packed` is used if it is given."""

    def __init__(
        self, batch: Batch, mask: Tensor | None, packed: Tensor | None, device: torch.device
    ) -> None:
        shapes = list(
            zip(batch.cu_seqlens_q.diff().tolist(), batch.key_counts().tolist(), strict=True)
        )
        if any(keys < 0 for _, keys in shapes):
            raise ValueError(f"seq_lens is {batch.key_counts()}; no length can be negative")
        sizes = [queries * keys for queries, keys in shapes]
        if packed is not None:
            parts = _unpack(packed, sizes, device)
        else:
            assert mask is not None
            parts = _split(mask, sizes, device)

        # Within a group, padding less than doubles the queries and the keys.
        members: dict[tuple[int, int], dict[int, Tensor]] = defaultdict(dict)
        for request, (queries, keys) in enumerate(shapes):
            if queries > 0:
                similar = members[queries.bit_length(), keys.bit_length()]
                similar[request] = parts[request].view(queries, keys)
        self._groups = [_group(batch, masks, device) for masks in members.values()]
        pages = [group.places[0] for group in self._groups if group.places[0].numel() > 0]
        # PyTorch would wrap a negative index, and abort a GPU's work on one that is too large.
        self._rows = int(batch.cu_seqlens_q[-1])
        self._least = min((int(page.min()) for page in pages), default=0)
        self._most = max((int(page.max()) for page in pages), default=-1)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, output: Output, return_lse: bool, **options: Any
    ) -> Any:
        """The output, or with it the LSE [H,T]. K and V are in layout NHD."""
        if len(q) < self._rows:
            raise ValueError(f"q has {len(q)} tokens; the plan's offsets end at {self._rows}")
        if self._least < 0 or self._most >= len(k):
            raise ValueError(
                f"the plan names page {self._least if self._least < 0 else self._most}; the cache "
                f"has pages 0 to {len(k) - 1}"
            )
        if k.shape != v.shape:
            raise ValueError(f"K is {list(k.shape)} and V is {list(v.shape)}; they need one shape")
        result = output.empty_result(q).zero_()
        lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        for group in self._groups:
            rows, keys, values = widen(
                _gather(q, (group.rows,)), _gather(k, group.places), _gather(v, group.places)
            )
            part, part_lse = attention(
                rows, keys, values, mask=group.mask, kv_lengths=group.kv_lengths,
                out=result.new_empty(rows.shape), return_lse=True, **options,
            )  # fmt: skip
            result[group.real_rows] = part.flatten(0, 1)[group.real]
            if return_lse:
                lse[group.real_rows] = part_lse.mT.flatten(0, 1)[group.real]
        return (output.finish(result), lse.T) if return_lse else output.finish(result)
