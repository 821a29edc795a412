"""One model on a mesh: what each axis needs of it, and what the ranks must agree on."""

import inspect
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fovea import _torch
from fovea.config._policy import Limits, Routed
from fovea.config._sections import PHASES
from fovea.integrations import _diffusers
from fovea.integrations._adapter import Adapter, Inputs, Shards, cut
from fovea.integrations._runtime.guard import Errors
from fovea.integrations._runtime.schedule import Schedule
from fovea.integrations._runtime.site import RoleShards, Site
from fovea.integrations._sharding.exchange import Ranks
from fovea.integrations._sharding.guidance import GuidanceSplit
from fovea.integrations._sharding.tensor import split_weights
from fovea.parallel import Mesh

_SAMPLES = 64


class Spread:
    """Making one checks the mesh against the model, and changes nothing."""

    def __init__(self, mesh: Mesh, schedule: Schedule) -> None:
        adapter, policy = schedule.adapter, schedule.policy
        self._mesh, self._schedule, self._adapter, self._policy = mesh, schedule, adapter, policy
        self._ranks = Ranks(mesh, policy.config.parallel.async_ulysses)
        self._shards: Shards = {}
        #: Whether a rank has only some of a call's tokens or heads.
        self.splits_attention = mesh.sequence_size * mesh.tp > 1
        if not adapter.takes_mesh:
            kind = type(adapter.model).__name__
            raise NotImplementedError(f"a {kind} cannot run on a mesh; use one rank")
        if mesh.sequence_size > 1 and type(adapter).split is Adapter.split:
            raise self._refusal(f"{type(adapter).__name__} has no split, to shard the sequence")
        if mesh.tp > 1 and not adapter.weight_cuts():
            raise self._refusal(f"tp is {mesh.tp}, but {type(adapter).__name__} has no weight_cuts")
        for module, (site, *_) in schedule.sites.items():
            if self.splits_attention and not adapter._replacement(module):
                kind = type(getattr(module, "processor", module)).__name__
                raise self._refusal(f"{site.place.module} has a {kind}, which cannot be split")
            if mesh.sequence_size > 1 and site.place.role in adapter.exchanged:
                self._check_sharded(site)

    def _refusal(self, cause: str) -> NotImplementedError:
        return NotImplementedError(f"{cause}; the mesh's cfg axis works with it")

    def _check_sharded(self, site: Site) -> None:
        for phase in PHASES:
            setting, _ = self._policy.setting(site.place, phase, self._policy.min_tokens)
            if setting.kernel == "sdpa":
                raise NotImplementedError(
                    f"kernel is sdpa for {site.place.module}, but a sharded sequence needs "
                    "fovea's kernels; use auto or fovea"
                )
            if isinstance(routed := setting.sparse, Routed):
                raise NotImplementedError(
                    f"{routed.key} is the function {routed.name}, which needs all of Q and K, but "
                    "the mesh shards the sequence; use only its tp and cfg axes"
                )

    def install(self, parameters: list[str], undo: ExitStack) -> None:
        mesh, adapter, schedule = self._mesh, self._adapter, self._schedule
        for site in schedule.every_site:
            site.ranks = self._ranks
        if mesh.tp > 1:
            split_weights(adapter, mesh, undo)
            for module in schedule.sites:
                module.processor.share = (mesh.tp_rank, mesh.tp)
        if mesh.sequence_size > 1:
            schedule.log.is_scheduled = True
            hooks = [(name, partial(self._cut, axis)) for name, axis in adapter.split_after.items()]
            hooks += [(name, partial(self._join, s)) for name, s in adapter.gather_after.items()]
            for name, hook in hooks:
                undo.enter_context(adapter.model.get_submodule(name).register_forward_hook(hook))
            for name, module in _torch.named_modules(adapter.model):
                for pattern, axes in adapter.split_before.items():
                    if re.fullmatch(pattern, name):
                        names = tuple(inspect.signature(type(module).forward).parameters)[1:]
                        before = partial(self._cut_arguments, names, axes)
                        undo.enter_context(
                            module.register_forward_pre_hook(before, with_kwargs=True)
                        )
        if mesh.cfg > 1:
            GuidanceSplit(adapter, mesh, self._check_same_input).install(parameters, undo)

    def _cut_arguments(
        self,
        names: tuple[str, ...],
        axes: Mapping[str, int],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: Inputs,
    ) -> tuple[tuple[Any, ...], Inputs]:
        """Each argument keeps its place, since other hooks may look for it there."""
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        cut(given, self._mesh, self._shards["main"], axes)
        return tuple(given[n] for n in names[: len(args)]), {n: given[n] for n in kwargs}

    def _cut(self, axis: int, module: nn.Module, args: object, out: Any) -> Any:
        if isinstance(out, tuple):
            return tuple(self._mesh.shard(x, self._shards["main"], axis) for x in out)
        return self._mesh.shard(out.flatten(axis), self._shards["main"], axis)

    def _join(self, stream: str, module: nn.Module, args: object, out: Tensor) -> Tensor:
        return self._mesh.gather(out, self._shards[stream])

    def begin(self, inputs: Inputs) -> tuple[Inputs, RoleShards]:
        """This rank's arguments for a forward, and how each role's tokens are sharded."""
        # A cache can be enabled after `install`, and would give a wrong result and no error.
        if _diffusers.has_cache(self._adapter.model):
            raise NotImplementedError(
                f"{self._adapter.name} has a diffusers cache, whose state the ranks of a mesh do "
                "not share; call disable_cache, or use one rank"
            )
        for axis in ("sequence", "tp"):
            self._check_same_input(inputs, axis)
        latents = inputs[self._adapter.latents_argument]
        self._ranks.batch = len(latents)
        self._ranks.device = _collective_device(latents, self._mesh.group("sequence"))
        if self._mesh.sequence_size == 1:
            return inputs, {}
        own, streams = dict(inputs), self._adapter.exchanged.items()
        self._shards = shards = self._adapter.split(own, self._mesh)
        return own, {role: (shards[queries], shards[keys]) for role, (queries, keys) in streams}

    def _check_same_input(self, inputs: Inputs, axis: str) -> None:
        """Ranks that drew different noise would give nonsense, and no error."""
        name = self._adapter.latents_argument
        latents, group = inputs[name], self._mesh.group(axis)
        if dist.get_world_size(group) == 1 or not _torch.can_wait():
            return
        count = latents.numel()
        picks = torch.arange(_SAMPLES, device=latents.device) * (count - 1) // (_SAMPLES - 1)
        sample = latents.reshape(-1)[picks].float().to(_collective_device(latents, group))
        extremes = torch.stack((sample, -sample))
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        # A VAE that encodes a picture on each rank need not give equal bits.
        if extremes.sum(0).max() > 0.1 * extremes.max():
            raise ValueError(
                f"{name} differs between the ranks; give every rank the same prompt, "
                "and a generator with the same seed"
            )

    def end(self) -> None:
        """Shares the guard's remedies, since a rank has checked only its own part of the work."""
        mesh, log = self._mesh, self._schedule.log
        guarded = [site for site in self._schedule.every_site if site.caller.limits != Limits()]
        sizes = {"tp": mesh.tp, "cfg": mesh.cfg}
        if any(site.shares is None for site in guarded):
            sizes["sequence"] = mesh.sequence_size
        groups = [mesh.group(axis) for axis, size in sizes.items() if size > 1]
        if not (guarded and groups and _torch.can_wait()):
            return
        watches = [log.watches[site, log.phase] for site in guarded]
        remedies = [(*each.excess, each.halvings) for each in watches]
        strongest = torch.tensor(remedies, dtype=torch.float64, device=self._ranks.device)
        for group in groups:
            dist.all_reduce(strongest, dist.ReduceOp.MAX, group)
        for each, (quant, sparse, halvings) in zip(watches, strongest.tolist(), strict=True):
            each.excess, each.halvings = Errors(quant, sparse), halvings


def _collective_device(latents: Tensor, group: "dist.ProcessGroup") -> torch.device:
    if latents.is_cuda or "gloo" in str(dist.get_backend_config(group)):
        return latents.device
    # Offloading has not yet moved the inputs.
    return torch.device("cuda", torch.cuda.current_device())
