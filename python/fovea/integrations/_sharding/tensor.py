"""Tensor parallelism: each rank keeps some of every block's heads and of its MLP's width."""

import re
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fovea import _torch
from fovea.integrations._adapter import Adapter, WeightCut, names_of
from fovea.integrations._processor import Gate
from fovea.integrations._sharding.refusal import without_gradient
from fovea.parallel import Mesh


class _Summed(nn.Linear):
    group: Any

    def forward(self, input: Tensor) -> Tensor:
        out = nn.functional.linear(input, self.weight)
        dist.all_reduce(out, group=self.group)
        out = without_gradient(out, input, "tp")
        return out if self.bias is None else out + self.bias.to(out.dtype)


class _Gathered(nn.Linear):
    """For outputs so few that a sum with zeros costs no more than gathering them."""

    group: Any
    #: How many outputs the ranks before this one have, and those after it.
    margins: tuple[int, int]

    def forward(self, input: Tensor) -> Tensor:
        out = nn.functional.pad(super().forward(input), self.margins)
        dist.all_reduce(out, group=self.group)
        return without_gradient(out, input, "tp")


class _SharedNorm(nn.Module):
    """An RMS norm over all heads, of which this rank has some."""

    def __init__(self, whole: nn.RMSNorm, weight: nn.Parameter | None, group: Any) -> None:
        super().__init__()
        self.normalized_shape, self.eps = whole.normalized_shape, whole.eps or 0.0
        self.weight, self.group = weight, group

    def forward(self, x: Tensor) -> Tensor:
        squares = x.float().square().sum(-1, keepdim=True)
        dist.all_reduce(squares, group=self.group)
        squares = without_gradient(squares, x, "tp")
        scaled = x * (squares / self.normalized_shape[0] + self.eps).rsqrt()
        return (scaled if self.weight is None else scaled * self.weight).to(x.dtype)


def split_weights(adapter: Adapter, mesh: Mesh, undo: ExitStack) -> None:
    """The whole layers wait in host memory until `undo` puts them back."""
    modules: dict[str, Any] = dict(_torch.named_modules(adapter.model))
    cuts = adapter.weight_cuts()
    for name, module in modules.items():
        if hasattr(module, "processor") and module.heads % mesh.tp:
            raise ValueError(f"tp is {mesh.tp}; it must divide the {module.heads} heads of {name}")
        if (cut := next((c for c in cuts if re.fullmatch(c.modules, name)), None)) is None:
            continue
        if isinstance(module, nn.RMSNorm):
            part = _SharedNorm(module, _slice(name, module.weight, cut, mesh), mesh.group("tp"))
        else:
            part = _linear(name, module, cut, mesh)
        path, _, attribute = name.rpartition(".")
        undo.callback(_restore, modules[path], attribute, module.cpu())
        setattr(modules[path], attribute, part)


def _restore(owner: nn.Module, attribute: str, whole: nn.Module) -> None:
    like = next(getattr(owner, attribute).parameters(), None)
    setattr(owner, attribute, whole if like is None else whole.to(like.device, like.dtype))


def _is_fp8(weight: Tensor) -> bool:
    """torchao's, which cuts its scales along with it."""
    return "torchao.Float8Tensor" in names_of(type(weight))


def _linear(name: str, whole: Any, cut: WeightCut, mesh: Mesh) -> Any:
    if (
        type(whole) not in (nn.Linear, Gate)
        or not (type(whole.weight) is nn.Parameter or _is_fp8(whole.weight))
        or whole.weight.is_meta
        # Offloading replaces `forward`, to fetch the weights.
        or getattr(whole.forward, "__func__", None) is not type(whole).forward
    ):
        raise NotImplementedError(
            f"tp is {mesh.tp}, but {name} is no plain linear layer; fuse and unload any LoRA, "
            "offload no layers, and quantise only with torchao's FP8"
        )
    weight = _slice(name, whole.weight, cut, mesh)
    assert weight is not None
    outputs, inputs = weight.shape
    kind = {"outputs": type(whole), "inputs": _Summed, "gathered": _Gathered}[cut.side]
    part: Any = kind(inputs, outputs, bias=False, device="meta")
    part.weight = weight
    if cut.side != "outputs":
        part.group = mesh.group("tp")
    if cut.side == "gathered":
        part.margins = (mesh.tp_rank * outputs, (mesh.tp - 1 - mesh.tp_rank) * outputs)
    if cut.side == "inputs":
        part.bias = None if whole.bias is None else nn.Parameter(whole.bias.detach().clone(), False)
    else:
        part.bias = _slice(name, whole.bias, cut, mesh)
    return part


def _slice(name: str, x: Tensor | None, cut: WeightCut, mesh: Mesh) -> nn.Parameter | None:
    if x is None:
        return None
    axis = int(cut.side == "inputs")
    widths = [x.shape[axis] * part // sum(cut.parts) for part in cut.parts]
    if any(width % mesh.tp for width in widths):
        raise ValueError(f"tp is {mesh.tp}; it must divide the widths {widths} of {name}")
    shares = [(sum(widths[:index]), width // mesh.tp) for index, width in enumerate(widths)]
    parts = [x.detach().narrow(axis, start + mesh.tp_rank * size, size) for start, size in shares]
    return nn.Parameter(torch.cat(parts, axis), requires_grad=False)
