"""One attention call's inputs, and its answer by fovea, by PyTorch and in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea._checks import FLOATS, MASKS
from fovea._sparse import _sinks
from fovea._torch import stock_sdpa

#: Frames, rows and columns.
Grid = tuple[int, int, int]

#: The most float64 scores that the reference holds at once (128 MiB).
_MAX_SCORES = 2**24


@dataclass(frozen=True)
class Problem:
    """Arguments of `fovea.attention`, in the NHD layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    #: For the sparse modes: where the tokens lie, and those, such as text, that lie outside.
    grid: Grid | None = None
    sink: _sinks.Sink = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = {"q": self.q, "k": self.k, "v": self.v, "mask": self.mask}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.tensors, "scale": self.scale, "causal": self.causal}

    @property
    def operations(self) -> int:
        """4 B H Sq Sk D, halved when causal."""
        return (2 if self.causal else 4) * self.q.numel() * self.k.shape[1]

    def describe(self) -> dict[str, Any]:
        batch, queries, heads, head_dim = self.q.shape
        return {
            "batch": batch,
            "queries": queries,
            "keys": self.k.shape[1],
            "heads": heads,
            "kv_heads": self.k.shape[2],
            "head_dim": head_dim,
            "dtype": str(self.q.dtype).removeprefix("torch."),
            "scale": self.score_scale(),
            "causal": self.causal,
            "masked": self.mask is not None,
            "grid": self.grid,
            "sink": self.sink,
        }

    def why_unplannable(self) -> str | None:
        """What rules fovea out before a call is planned."""
        q, mask = self.q, self.mask
        if q.device.type not in ("cpu", "cuda"):
            return f"fovea has no kernel for the {q.device.type} device"
        if q.dtype not in FLOATS:
            return f"fovea has no kernel for {q.dtype}"
        if mask is not None and mask.dtype not in MASKS:
            return f"fovea takes no mask of {mask.dtype}"
        return "the call is empty" if q.numel() == 0 or self.k.numel() == 0 else None

    def sdpa(self) -> Callable[[], Tensor]:
        """The same call in PyTorch, with any mask that it needs built beforehand."""
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))
        mask, causal = self.mask, self.causal
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())]
            mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
        # PyTorch aligns its causal flag to the top left, and refuses it beside a mask.
        if causal and (mask is not None or q.shape[2] != k.shape[2]):
            visible = self.visible(torch.arange(q.shape[2], device=q.device))
            mask, causal = visible if mask is None else hide(mask, ~visible), False
        grouped = q.shape[1] != k.shape[1]
        return lambda: stock_sdpa()(
            q, k, v, mask, is_causal=causal, scale=self.scale, enable_gqa=grouped
        ).transpose(1, 2)

    def sample_rows(self, count: int) -> Tensor:
        """`count` evenly spaced query rows, always with the last; every row if `count` is 0."""
        queries = self.q.shape[1]
        count = min(count or queries, queries)
        steps = torch.arange(count - 1, -1, -1, device=self.q.device)
        return queries - 1 - steps * (queries - 1) // max(count - 1, 1)

    def reference(self, rows: Tensor) -> Tensor:
        """Float64 attention for the given query rows, as [B, rows, H, D]."""
        batch, queries, heads, _ = self.q.shape
        keys, group = self.k.shape[1], heads // self.k.shape[2]
        mask = None if self.mask is None else self.mask.expand(batch, heads, queries, keys)
        out = self.q[:, rows].double()
        step = max(_MAX_SCORES // keys, 1)
        for b in range(batch):
            for h in range(heads):
                k, v = self.k[b, :, h // group].double(), self.v[b, :, h // group].double()
                for start in range(0, len(rows), step):
                    # Each run of queries is replaced by its result.
                    chunk, q = rows[start : start + step], out[b, start : start + step, h]
                    scores = q @ k.T * self.score_scale()
                    if mask is not None:
                        part = mask[b, h][chunk]
                        scores = hide(scores, ~part) if part.dtype == torch.bool else scores + part
                    if self.causal:
                        scores = hide(scores, ~self.visible(chunk))
                    # A row with no keys has NaN weights, and is defined to give zeros.
                    q.copy_(scores.softmax(-1).nan_to_num_(0) @ v)
        return out

    def score_scale(self) -> float:
        return 1 / math.sqrt(self.q.shape[3]) if self.scale is None else self.scale

    def visible(self, rows: Tensor) -> Tensor:
        """The causal mask of the given query rows, aligned to the bottom right."""
        queries, keys = self.q.shape[1], self.k.shape[1]
        return torch.arange(keys, device=rows.device) <= rows[:, None] + (keys - queries)


def hide(mask: Tensor, hidden: Tensor) -> Tensor:
    return mask & ~hidden if mask.dtype == torch.bool else torch.where(hidden, -math.inf, mask)


def accuracy(out: Tensor, reference: Tensor) -> tuple[float, float]:
    """Relative L2 error and cosine. Against a reference of zeros they are 0 and 1, or 1 and 0."""
    out = out.double()
    size, reference_size = out.norm().item(), reference.norm().item()
    if size == 0 or reference_size == 0:
        return (0.0, 1.0) if size == reference_size else (1.0, 0.0)
    error = (out - reference).norm().item() / reference_size
    return error, min((out * reference).sum().item() / size / reference_size, 1.0)


def checked_error(out: Tensor, reference: Tensor, rows: Tensor) -> float | None:
    """The relative error of the given rows, or None if any row holds NaN or infinity."""
    return accuracy(out[:, rows], reference)[0] if out.isfinite().all() else None


def error_bound(*, exact: bool) -> float:
    """The largest relative error against float64 that passes, on N(0,1) inputs."""
    return 0.005 if exact else 0.055


def shape_label(shape: dict[str, Any]) -> str:
    """A result of `Problem.describe` in a few words."""
    tokens = f"{shape['queries']:,} x {shape['keys']:,} tokens"
    heads = f"{shape['heads']} head{'s' * (shape['heads'] > 1)} of {shape['head_dim']}"
    if shape["kv_heads"] != shape["heads"]:
        heads += f" ({shape['kv_heads']} for K and V)"
    flags = [flag for flag in ("causal", "masked") if shape[flag]]
    if shape["grid"]:
        flags.append("grid " + "x".join(map(str, shape["grid"])))
    if shape["sink"]:
        flags.append("sink " + _sinks.spell(_sinks.to_sink(shape["sink"])))
    return ", ".join([f"batch {shape['batch']}", tokens, heads, shape["dtype"], *flags])
