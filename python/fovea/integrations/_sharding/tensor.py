"""Tensor parallelism: each rank keeps some of every block's heads and of its MLP's width."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fovea.integrations._models.wan_gates import Gate
from fovea.parallel import Mesh

#: Layers whose outputs are cut, with how many equal parts are packed in each.
_COLUMNS = {
    r"to_[qkv]|add_[qkv]_proj|to_gate_\w+|proj_mlp": 1,
    r"to_kv|to_added_kv|linear_in": 2,
    r"to_qkv|to_added_qkv": 3,
}
#: Layers whose inputs are cut, and whose results are summed over the ranks.
_ROWS = r"to_out\.0|to_add_out|net\.2|linear_out"


class _Summed(nn.Linear):
    group: Any

    def forward(self, input: Tensor) -> Tensor:
        out = nn.functional.linear(input, self.weight)
        dist.all_reduce(out, group=self.group)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class _SharedNorm(nn.Module):
    """An RMS norm over all heads, of which this rank has some."""

    def __init__(self, whole: nn.RMSNorm, weight: nn.Parameter | None, group: Any) -> None:
        super().__init__()
        self.normalized_shape, self.eps = whole.normalized_shape, whole.eps or 0.0
        self.weight, self.group = weight, group

    def forward(self, x: Tensor) -> Tensor:
        squares = x.float().square().sum(-1, keepdim=True)
        dist.all_reduce(squares, group=self.group)
        scaled = x * (squares / self.normalized_shape[0] + self.eps).rsqrt()
        return (scaled if self.weight is None else scaled * self.weight).to(x.dtype)


def split_weights(model: Any, mesh: Mesh, undo: ExitStack) -> None:
    """The whole layers wait in host memory until `undo` puts them back."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "processor") and module.heads % mesh.tp:
            raise ValueError(f"tp is {mesh.tp}; it must divide the {module.heads} heads of {name}")
        if not re.match(r"\w*blocks\.[0-9]+\.", name):
            continue
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if (part := _part(model, name, module, owner, mesh)) is not None:
            undo.callback(_restore, owner, attribute, module.cpu())
            setattr(owner, attribute, part)


def _restore(owner: nn.Module, attribute: str, whole: nn.Module) -> None:
    like = next(getattr(owner, attribute).parameters(), None)
    setattr(owner, attribute, whole if like is None else whole.to(like.device, like.dtype))


def _part(model: Any, name: str, module: Any, owner: Any, mesh: Mesh) -> nn.Module | None:
    """This rank's part of a module, or None if every rank needs all of it."""

    def named(pattern: str) -> bool:
        return re.search(rf"\.({pattern})$", name) is not None

    if isinstance(module, nn.RMSNorm) and named(r"norm_(added_)?[qk]"):
        if module.normalized_shape != (owner.inner_dim,):
            return None
        weight = _cut(name, module.weight, 0, module.normalized_shape, mesh)
        return _SharedNorm(module, weight, mesh.group("tp"))
    for pattern, count in _COLUMNS.items():
        if named(pattern):
            return _linear(name, module, 0, [module.out_features // count] * count, mesh)
    if named(r"net\.0\.proj"):  # A gated activation packs two.
        width = model.get_submodule(name.removesuffix("0.proj") + "2").in_features
        return _linear(name, module, 0, [width] * (module.out_features // width), mesh)
    if named("to_qkv_mlp_proj"):
        widths = [owner.inner_dim] * 3 + [owner.mlp_hidden_dim] * owner.mlp_mult_factor
        return _linear(name, module, 0, widths, mesh)
    if named(_ROWS):
        return _linear(name, module, 1, [module.in_features], mesh)
    # FLUX's single blocks project the heads and the MLP together.
    if named("proj_out|to_out") and not isinstance(module, nn.ModuleList):
        widths = [module.in_features - owner.mlp_hidden_dim, owner.mlp_hidden_dim]
        return _linear(name, module, 1, widths, mesh)
    return None


def _linear(name: str, whole: Any, axis: int, widths: Sequence[int], mesh: Mesh) -> nn.Linear:
    if (
        type(whole) not in (nn.Linear, Gate)
        or type(whole.weight) is not nn.Parameter
        or whole.weight.is_meta
        or hasattr(whole, "_diffusers_hook")
    ):
        raise NotImplementedError(
            f"tp is {mesh.tp}, but {name} is no plain linear layer; fuse and unload any LoRA, "
            "and use neither quantised weights nor offloading of layers"
        )
    weight = _cut(name, whole.weight, axis, widths, mesh)
    assert weight is not None
    outputs, inputs = weight.shape
    part = (_Summed if axis else type(whole))(inputs, outputs, bias=False, device="meta")
    part.weight = weight
    if axis:
        part.group = mesh.group("tp")
        part.bias = None if whole.bias is None else nn.Parameter(whole.bias.detach().clone(), False)
    else:
        part.bias = _cut(name, whole.bias, 0, widths, mesh)
    result: nn.Linear = part
    return result


def _cut(
    name: str, x: Tensor | None, axis: int, widths: Sequence[int], mesh: Mesh
) -> nn.Parameter | None:
    if x is None:
        return None
    if any(width % mesh.tp for width in widths):
        raise ValueError(f"tp is {mesh.tp}; it must divide the widths {list(widths)} of {name}")
    parts = [part.chunk(mesh.tp, axis)[mesh.tp_rank] for part in x.detach().split(widths, axis)]
    return nn.Parameter(torch.cat(parts, axis), requires_grad=False)
