"""Keeps the LSE usable by a backward pass when a query sees only keys with a huge bias.

Beside a bias such as -1e9 an fp32 LSE has lost its fraction, from which the weights are recomputed.
"""

import torch
from torch import Tensor

from fovea._call import Call
from fovea._checks import check_storage

#: No scores make up for a gap this wide between two biases, so a wider one changes no weight.
_GAP = 2.0**13
#: Past this bias fp32 drops the scores that are added to it, and the keys weigh alike.
_ABSORBING = 2.0**27


def is_key_mask(mask: Tensor) -> bool:
    """Whether it is the same for every head and query."""
    return all(
        mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (-3, -2) if -axis <= mask.dim()
    )


def key_mask_of(call: Call) -> Tensor | None:
    """The call's key mask as [B or 1, Sk or 1]. Wrong shapes are left for C++ to refuse."""
    q, k, mask, lengths = map(call.tensors.get, ("q", "k", "mask", "kv_lengths"))
    if q is None or k is None or mask is None or not 4 == q.dim() == k.dim() >= mask.dim():
        return None
    for name, x in call.given("k", "mask", "kv_lengths").items():  # PyTorch reads them before C++.
        check_storage(name, x)
    heads, tokens = (1, 2) if call.options.get("layout") == "HND" else (2, 1)
    mask = mask[(None,) * (4 - mask.dim())]
    scores = k.shape[0], q.shape[heads], q.shape[tokens], k.shape[tokens]
    fits = (
        all(size == 1 or size == whole for size, whole in zip(mask.shape, scores, strict=True))
        and mask.numel() > 0
        and is_key_mask(mask)
        and mask.device == k.device
        and (lengths is None or (lengths.shape == k.shape[:1] and lengths.device == k.device))
    )
    return mask[:, 0, 0] if fits else None


class Leveled:
    """A call with the same weights, whichever keys a query sees, but with biases near zero.

    An entry's biases keep their order and their distances, but for gaps wider than `_GAP`.
    """

    def __init__(self, call: Call, key_mask: Tensor) -> None:
        k, bias = call.tensors["k"], key_mask.double()
        if (lengths := call.tensors.get("kv_lengths")) is not None:
            hidden = torch.arange(bias.shape[1], device=bias.device) >= lengths[:, None]
            bias = torch.where(hidden, -torch.inf, bias)
        # Zero joins them and stays in its place, as must the sinks, which are near it.
        ordered, order = torch.nn.functional.pad(bias, (0, 1)).sort()
        gaps = ordered.diff(prepend=ordered[:, :1]).nan_to_num().clamp(max=_GAP)
        self._levels = gaps.cumsum(1) - (gaps * (ordered <= 0)).sum(1, keepdim=True)
        self._shifts = ordered - self._levels

        is_finite = bias.isfinite()
        leveled = torch.where(is_finite, self._levels.gather(1, order.argsort()[:, :-1]), bias)
        counts = ~(is_finite & (bias.abs() >= _ABSORBING))[..., None]
        self.call = call.replace(
            k=k * counts.unsqueeze(1 if call.options.get("layout") == "HND" else 2),
            mask=leveled.float()[:, None, None],
        )

    def restore(self, lse: Tensor) -> Tensor:
        """The LSE under the given biases, from that of `call`."""
        levels, shifts = (x.expand(lse.shape[0], -1) for x in (self._levels, self._shifts))
        # An LSE lies among the levels of the keys that count for its row, which all moved alike.
        bounds = lse.detach().flatten(1).double() + _GAP / 2
        nearest = torch.searchsorted(levels.contiguous(), bounds.contiguous()) - 1
        return lse + shifts.gather(1, nearest.clamp(min=0)).view_as(lse).float()
