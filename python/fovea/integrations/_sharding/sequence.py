"""Sequence parallelism: each rank runs the blocks on its own run of the tokens."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fovea import _torch
from fovea.integrations._adapter import Adapter, Inputs, Shards
from fovea.integrations._runtime.site import RoleShards
from fovea.parallel import Mesh

_SAMPLES = 64


class SequenceSplit:
    def __init__(self, adapter: Adapter, mesh: Mesh, undo: ExitStack) -> None:
        self.adapter, self.mesh, model = adapter, mesh, adapter.model
        self.shards: Shards = {}
        for name, axis in adapter.split_after.items():
            hook = partial(self._split_output, axis)
            undo.enter_context(model.get_submodule(name).register_forward_hook(hook))
        for name, stream in adapter.gather_after.items():
            hook = partial(self._gather_output, stream)
            undo.enter_context(model.get_submodule(name).register_forward_hook(hook))

    def split(self, inputs: Inputs) -> tuple[Inputs, RoleShards]:
        """This rank's arguments, and how each role's tokens are sharded."""
        own = dict(inputs)
        self.shards = shards = self.adapter.split(own, self.mesh)
        streams = self.adapter.exchanged.items()
        return own, {role: (shards[queries], shards[keys]) for role, (queries, keys) in streams}

    def _split_output(self, axis: int, module: nn.Module, args: object, out: Any) -> Any:
        if isinstance(out, tuple):
            return tuple(self.mesh.shard(x, self.shards["main"], axis) for x in out)
        return self.mesh.shard(out.flatten(axis), self.shards["main"], axis)

    def _gather_output(self, stream: str, module: nn.Module, args: object, out: Tensor) -> Tensor:
        return self.mesh.gather(out, self.shards[stream])


def even_shards(mesh: Mesh, tokens: int, stream: str) -> tuple[int, ...]:
    if tokens < mesh.sequence_size:
        raise ValueError(
            f"the mesh shards the sequence {mesh.sequence_size} ways, but the {stream} has "
            f"{tokens} tokens; use fewer ranks"
        )
    return mesh.split(tokens)


def cut(inputs: Inputs, mesh: Mesh, lengths: tuple[int, ...], axes: Mapping[str, int]) -> None:
    """Shards those of the named arguments that have a value for each token."""
    for name, axis in axes.items():
        x = inputs.get(name)
        if x is not None and x.dim() > axis and x.shape[axis] == sum(lengths):
            inputs[name] = mesh.shard(x, lengths, axis).contiguous()


def collective_device(latents: Tensor, group: "dist.ProcessGroup") -> torch.device:
    if latents.is_cuda or "gloo" in str(dist.get_backend_config(group)):
        return latents.device
    # Offloading has not yet moved the inputs.
    return torch.device("cuda", torch.cuda.current_device())


def check_same_input(inputs: Inputs, name: str, mesh: Mesh, axis: str) -> None:
    """Ranks that drew different noise would give nonsense, and no error."""
    latents, group = inputs[name], mesh.group(axis)
    if dist.get_world_size(group) == 1 or not _torch.can_wait():
        return
    count = latents.numel()
    picks = torch.arange(_SAMPLES, device=latents.device) * (count - 1) // (_SAMPLES - 1)
    sample = latents.reshape(-1)[picks].float()
    sample = sample.to(collective_device(latents, group))
    extremes = torch.stack((sample, -sample))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    # A VAE that encodes a picture on each rank need not give equal bits.
    if extremes.sum(0).max() > 0.1 * extremes.max():
        raise ValueError(
            f"{name} differs between the ranks; give every rank the same prompt, "
            "and a generator with the same seed"
        )
