"""The sparse modes."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fovea import _core
from fovea._calibration import Config, checkpoint_threshold
from fovea._checks import check_tensor, check_type, to_int, to_ints, to_number


@dataclass(frozen=True)
class Vsa:
    """Video Sparse Attention (arXiv 2505.13389), for checkpoints trained with it.

    Each tile of 4x4x4 tokens attends to the tiles that its mean query scores highest. The call
    needs `grid`, and takes the checkpoint's `gate` and `fine_gate`.

    Attributes:
        sparsity: The share of tiles left out, from 0 to 1.
    """

    sparsity: float = 0.9

    def __post_init__(self) -> None:
        sparsity = to_number("sparsity", self.sparsity)
        # The compiler cannot trace into C++. There the operator checks the values when it runs.
        if not torch.compiler.is_compiling():
            _core.Vsa(sparsity)


@dataclass(frozen=True)
class Sol:
    """Sol-Attn (arXiv 2607.24027), which needs no training.

    Blocks of 64 keys that score above a threshold are exact. Each of the others stands in as one
    key, its mean.

    Attributes:
        tau: The threshold, in standard deviations above the mean block score. Larger is sparser.
        thresh_type: Whose spread counts: "diag" for each channel's alone, or "exact" for that of
            the scores themselves.
        sink: The (start, stop) of tokens, such as text, that are always exact: as keys and as
            queries.
        token_order: How tokens are cut into blocks: "native", "morton" or "hilbert". The curves
            need `grid`, which covers the tokens outside the sink.
    """

    tau: float = 1.0
    thresh_type: str = "diag"
    sink: tuple[int, int] | None = None
    token_order: str = "native"

    def __post_init__(self) -> None:
        tau = to_number("tau", self.tau)
        check_type("thresh_type", self.thresh_type, str)
        check_type("token_order", self.token_order, str)
        start, stop = (0, 0) if self.sink is None else to_ints("sink", self.sink, "start", "stop")
        if not torch.compiler.is_compiling():
            _core.Sol(tau, self.thresh_type, start, stop, self.token_order)
            if self.sink is not None:
                object.__setattr__(self, "sink", (start, stop))


@dataclass(frozen=True)
class SkipSoftmax:
    """BLASST (arXiv 2512.12087), which computes all scores but skips tiles of negligible weight.

    Attributes:
        threshold_scale_factor: A tile of 64 queries by 128 keys is skipped if, in every row, its
            best weight is below this factor, over the number of keys, of the best so far. Zero or
            less skips nothing.
    """

    threshold_scale_factor: float

    def __post_init__(self) -> None:
        factor = to_number("threshold_scale_factor", self.threshold_scale_factor)
        if not torch.compiler.is_compiling():
            _core.SkipSoftmax(factor)

    @classmethod
    def from_checkpoint(cls, config: Config, target_sparsity: float | None = None) -> "SkipSoftmax":
        """Takes the factor from a checkpoint's calibration formula, which is parsed and never run.

        The config's `ignore` and `disabled_until_timestep` are not applied: the caller decides
        which layers and steps stay dense.

        Args:
            config: A transformer's config as a mapping, or the path of its config.json or folder.
            target_sparsity: From 0 to 1. The default is the checkpoint's; if that has none either,
                the factor is 0, which skips nothing.
        """
        return cls(checkpoint_threshold(config, target_sparsity))


class _Packed(NamedTuple):
    """A pattern that is no mask: BSR offsets with their indices, or bits."""

    blocks: Tensor
    indices: Tensor | None


class BlockSparse:
    """The caller's own pattern of blocks. It keeps its tensors, and each call reads them anew.

    In every form the batch axis may be 1, and the head axis 1 or the number of key heads.

    Args:
        block_mask: Boolean, broadcastable to [B,H,Nq,Nk]: true visits the block.
        block_size: Tokens to a block of queries or keys: a multiple of 64.
        k_summary, v_summary: The mean key and value of each block, like K but with Nk tokens. With
            them, a block that is not visited stands in as one key, weighted by its size.
    """

    #: A summary weighs as much as its block's keys that are present, like a proxy of `Sol`.
    _masked_summaries = False

    def __init__(
        self,
        block_mask: Tensor | _Packed,
        block_size: int = 64,
        *,
        k_summary: Tensor | None = None,
        v_summary: Tensor | None = None,
    ) -> None:
        if isinstance(block_mask, _Packed):
            blocks, indices = block_mask
        else:
            check_tensor("block_mask", block_mask, (torch.bool,))
            blocks, indices = block_mask, None
        if k_summary is not None:
            check_tensor("k_summary", k_summary)
        if v_summary is not None:
            check_tensor("v_summary", v_summary)
        self._tensors = (blocks, indices, k_summary, v_summary)
        self._block_size = to_int("block_size", block_size)
        if not torch.compiler.is_compiling():
            _core.BlockSparse(self._block_size, False)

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
        return cls(_Packed(indptr, indices), block_size, k_summary=k_summary, v_summary=v_summary)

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
        return cls(_Packed(bits, None), block_size, k_summary=k_summary, v_summary=v_summary)

    def _with_tensors(self, *tensors: Any) -> "BlockSparse":
        """The same mode over other blocks, indices and summaries."""
        other = copy.copy(self)
        other._tensors = tensors
        return other

    @property
    def block_size(self) -> int:
        """Tokens to a block of queries or keys."""
        return self._block_size

    def __repr__(self) -> str:
        blocks, indices, k_summary, _ = self._tensors
        form = "block_mask" if blocks.dtype == torch.bool else "bits"
        return (
            f"BlockSparse({form if indices is None else 'indptr'} of shape {list(blocks.shape)}, "
            f"block_size={self.block_size}{'' if k_summary is None else ', with summaries'})"
        )


Sparse: TypeAlias = Vsa | Sol | SkipSoftmax | BlockSparse
