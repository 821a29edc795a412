"""The caller's own pattern."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fovea._checks import check_tensor, to_bool, to_int
from fovea._sparse._method import Method


class _Packed(NamedTuple):
    """A pattern that is no mask: BSR offsets with their indices, or bits."""

    tensors: dict[str, Tensor]


class BlockSparse(Method):
    """The caller's own pattern of blocks. It keeps its tensors, and each call reads them anew.

    In every form the batch axis may be 1, and the head axis 1 or the number of key heads.

    Args:
        block_mask: Boolean, broadcastable to [B,H,Nq,Nk]: true visits the block.
        block_size: Tokens to a block of queries or keys: a multiple of 64.
        k_summary, v_summary: The mean key and value of each block, like K but with Nk tokens. With
            them, a block that is not visited stands in as one key, weighted by its size.
        masked_summaries: A summary instead weighs as much as the keys of its block that the call's
            mask and lengths keep. It needs blocks of 64.
    """

    _name = "block_sparse"

    def __init__(
        self,
        block_mask: Tensor | _Packed,
        block_size: int = 64,
        *,
        k_summary: Tensor | None = None,
        v_summary: Tensor | None = None,
        masked_summaries: bool = False,
    ) -> None:
        if isinstance(block_mask, _Packed):
            tensors = block_mask.tensors
        else:
            check_tensor("block_mask", block_mask, (torch.bool,))
            tensors = {"block_mask": block_mask}
        for name, summary in (("k_summary", k_summary), ("v_summary", v_summary)):
            if summary is not None:
                check_tensor(name, summary)
                tensors[name] = summary
        self._pattern = tensors
        self._block_size = to_int("block_size", block_size)
        self._masked_summaries = to_bool("masked_summaries", masked_summaries)
        self.__post_init__()

    @classmethod
    def from_bsr(
        cls,
        indptr: Tensor,
        indices: Tensor,
        block_size: int = 64,
        *,
        k_summary: Tensor | None = None,
        v_summary: Tensor | None = None,
    ) -> "BlockSparse":
        """From int32 [B,H,Nq+1] offsets into a flat int32 list of key blocks.

        A row's blocks must be strictly increasing. A malformed row gives NaN for its queries.
        """
        check_tensor("indptr", indptr, (torch.int32,))
        check_tensor("indices", indices, (torch.int32,))
        packed = _Packed({"indptr": indptr, "indices": indices})
        return cls(packed, block_size, k_summary=k_summary, v_summary=v_summary)

    @classmethod
    def from_bits(
        cls,
        bits: Tensor,
        block_size: int = 64,
        *,
        k_summary: Tensor | None = None,
        v_summary: Tensor | None = None,
    ) -> "BlockSparse":
        """From int32 or uint32 [B,H,Nq,ceil(Nk/32)], where bit r of word w is block 32w + r."""
        check_tensor("bits", bits, (torch.int32, torch.uint32))
        return cls(_Packed({"bits": bits}), block_size, k_summary=k_summary, v_summary=v_summary)

    @property
    def block_size(self) -> int:
        """Tokens to a block of queries or keys."""
        return self._block_size

    def __repr__(self) -> str:
        form, blocks = next(iter(self._pattern.items()))
        return (
            f"BlockSparse({form} of shape {list(blocks.shape)}, block_size={self.block_size}"
            f"{', with summaries' if 'k_summary' in self._pattern else ''})"
        )

    def _settings(self) -> dict[str, Any]:
        return {"_block_size": self._block_size, "_masked_summaries": self._masked_summaries}

    def _tensors(self) -> dict[str, Tensor]:
        return self._pattern
