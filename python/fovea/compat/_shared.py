"""Conversions that more than one library's conventions need."""

from typing import Any

import torch
from torch import Tensor

from fovea._attention import attention
from fovea._checks import check_tensor

#: For `max_kv_len`, in place of a caller's bound, which may be too small: the tensors set one.
ANY_LENGTH = 2**30


def refuse(instead: str, **arguments: object) -> None:
    """Raises for the first of these arguments that is in use."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is given, but fovea {instead}; leave it out")


def to_int32(name: str, indices: Tensor) -> Tensor:
    """Offsets, lengths or page numbers. One that does not fit stays out of range."""
    check_tensor(name, indices, (torch.int32, torch.uint32, torch.int64))
    if indices.dtype == torch.int64:
        return indices.clamp(-1, 2**31 - 1).int()
    return indices.view(torch.int32) if indices.dtype == torch.uint32 else indices


def to_host(number: Any) -> Any:
    """Callers pass such as `lengths.max()`, which the originals read with a synchronisation."""
    return number.item() if isinstance(number, Tensor) else number


def fold_learned_scale(q: Tensor, scale: Any) -> tuple[Tensor, Any]:
    """A Q and a scale with the same scores. A scale that needs a gradient gets it through Q."""
    if not (isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled()):
        return q, scale
    check_tensor("q", q)
    scale, number = scale.reshape(()), scale.item()
    return (q * scale, 1.0) if number == 0 else (q * (scale / scale.detach()), number)


def top_left_causal(
    q: Tensor, k: Tensor, v: Tensor, *, layout: str, mask: Tensor | None, **options: Any
) -> Any:
    """`attention` in which query i sees keys j <= i, whatever the two lengths."""
    axis = 1 if layout == "NHD" else 2
    if q.dim() == k.dim() == 4 and k.shape == v.shape:  # or else `attention` says what is wrong
        queries, keys = q.shape[axis], k.shape[axis]
        if queries > keys:
            window = (-1, queries - keys)
            return attention(q, k, v, layout=layout, mask=mask, window=window, **options)
        # No query sees the later keys.
        k, v = k.narrow(axis, 0, queries), v.narrow(axis, 0, queries)
        if mask is not None and mask.dim() > 0 and mask.shape[-1] != 1:
            if mask.shape[-1] != keys:
                raise ValueError(f"attn_mask has {mask.shape[-1]} columns; expected 1 or {keys}")
            mask = mask[..., :queries]
    return attention(q, k, v, layout=layout, mask=mask, causal=True, **options)
