"""Keeps the LSE usable by a backward pass when a query sees only keys with a huge bias.

Beside a bias such as -1e9 an fp32 LSE has lost its fraction, from which the weights are recomputed.
"""

import torch
from torch import Tensor

from fovea._call import Call

#: Past this bias an LSE is off by more than 1e-3.
_LARGE = 2.0**14
#: Past this one a bias is padding: it leaves a score only a few bits.
_PADDING = 2.0**20
#: Past this one fp32 drops the scores that are added to it, and the keys weigh alike.
_ABSORBING = 2.0**27


def is_key_mask(mask: Tensor) -> bool:
    """Whether it is the same for every head and query."""
    return all(
        mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (-3, -2) if -axis <= mask.dim()
    )


def has_key_bias(call: Call) -> bool:
    """Whether `level` applies. C++ refuses wrong shapes, and sinks keep an LSE near themselves."""
    q, k, mask, lengths = map(call.tensors.get, ("q", "k", "mask", "kv_lengths"))
    if q is None or k is None or mask is None or "sinks" in call.tensors:
        return False
    return (
        mask.is_floating_point()
        and q.dim() == k.dim() == 4
        and 0 < mask.dim() <= 4
        and mask.numel() > 0
        and is_key_mask(mask)
        and mask.device == q.device
        and (mask.dim() < 4 or mask.shape[0] == 1 or mask.shape[0] == q.shape[0])
        and (lengths is None or (lengths.shape == q.shape[:1] and lengths.device == q.device))
    )


def level(call: Call) -> tuple[Call, Tensor]:
    """A call with the same softmax whose biases are small, and what to add to its LSE.

    A query that sees only padding, in an entry that has other keys, gets an LSE that is merely low.
    """
    mask = call.tensors["mask"]
    mask = mask[(None,) * (4 - mask.dim())]
    bias = visible = mask[:, :1, :1].float()
    if (lengths := call.tensors.get("kv_lengths")) is not None:
        hidden = torch.arange(bias.shape[-1], device=bias.device) >= lengths[:, None, None, None]
        visible = torch.where(hidden, -torch.inf, bias)
    top = visible.detach().amax(-1, keepdim=True)
    shift = torch.where(top.isfinite() & (top.abs() > _LARGE), top, 0)
    q = call.q * (shift.abs() < _ABSORBING)
    bias, visible = bias - shift, visible.detach() - shift
    least = torch.where(visible > -_PADDING, visible, 0).amin(-1, keepdim=True)
    bias = torch.where(bias.isfinite() & (bias <= -_PADDING), least - _LARGE / 2, bias)
    return call.replace(q=q, mask=bias.expand(-1, *mask.shape[1:])), shift[..., 0]
