"""Sequence parallelism: each rank runs the blocks on its own run of the tokens."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fovea import tuning
from fovea.integrations._adapter import Adapter, Inputs, Shards
from fovea.integrations._runtime.site import Lengths
from fovea.parallel import Mesh

#: The streams that give each role's queries and keys. The other roles' keys are on every rank.
EXCHANGED = {
    "self": ("main", "main"),
    "audio_self": ("audio", "audio"),
    "audio_to_video": ("main", "audio"),
    "video_to_audio": ("audio", "main"),
}
_SAMPLES = 64


class SequenceSplit:
    def __init__(self, model: nn.Module, adapter: Adapter, mesh: Mesh, undo: ExitStack) -> None:
        self.model, self.adapter, self.mesh = model, adapter, mesh
        self.shards: Shards = {}
        for name, axis in adapter.split_after.items():
            hook = partial(self._split_output, axis)
            undo.enter_context(model.get_submodule(name).register_forward_hook(hook))
        for name, stream in adapter.gather_after.items():
            hook = partial(self._gather_output, stream)
            undo.enter_context(model.get_submodule(name).register_forward_hook(hook))

    def split(self, inputs: Inputs) -> Inputs:
        """This rank's arguments."""
        own = dict(inputs)
        self.shards = self.adapter.split(self.model, own, self.mesh)
        return own

    def of_role(self, role: str) -> tuple[Lengths, Lengths] | None:
        if role not in EXCHANGED or not self.shards:
            return None
        queries, keys = EXCHANGED[role]
        return self.shards[queries], self.shards[keys]

    def _split_output(self, axis: int, module: nn.Module, args: object, out: Any) -> Any:
        if isinstance(out, tuple):
            return tuple(self.mesh.shard(x, self.shards["main"], axis) for x in out)
        return self.mesh.shard(out.flatten(axis), self.shards["main"], axis)

    def _gather_output(self, stream: str, module: nn.Module, args: object, out: Tensor) -> Tensor:
        return self.mesh.gather(out, self.shards[stream])


def collective_device(latents: Tensor, group: "dist.ProcessGroup") -> torch.device:
    if latents.is_cuda or "gloo" in str(dist.get_backend_config(group)):
        return latents.device
    # Offloading has not yet moved the inputs.
    return torch.device("cuda", torch.cuda.current_device())


def check_same_input(latents: Tensor, mesh: Mesh, axis: str) -> None:
    """Ranks that drew different noise would give nonsense, and no error."""
    group = mesh.group(axis)
    if dist.get_world_size(group) == 1 or not tuning.can_tune():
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
            "hidden_states differs between the ranks; give every rank the same prompt, "
            "and a generator with the same seed"
        )
