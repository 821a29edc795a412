"""One model on a mesh: what each axis needs of it, and what the ranks must agree on."""

from collections.abc import Mapping
from contextlib import ExitStack

from torch import nn

from fovea import _torch
from fovea.config._policy import Limits, Policy, Routed
from fovea.config._sections import PHASES
from fovea.integrations import _diffusers
from fovea.integrations._adapter import Adapter, Inputs, replacement
from fovea.integrations._runtime import guard
from fovea.integrations._runtime.log import Log
from fovea.integrations._runtime.site import RoleShards, Site
from fovea.integrations._sharding.exchange import Ranks
from fovea.integrations._sharding.guidance import GuidanceSplit
from fovea.integrations._sharding.sequence import SequenceSplit, check_same_input, collective_device
from fovea.integrations._sharding.tensor import split_weights
from fovea.parallel import Mesh


class Spread:
    """Making one checks the mesh against the model, and changes nothing."""

    def __init__(
        self,
        mesh: Mesh,
        adapter: Adapter,
        policy: Policy,
        sites: Mapping[nn.Module, list[Site]],
        log: Log,
    ) -> None:
        self._mesh, self._adapter, self._policy, self._log = mesh, adapter, policy, log
        self._sites = [site for own in sites.values() for site in own]
        self._ranks = Ranks(mesh, policy.config.parallel.async_ulysses)
        self._sequence: SequenceSplit | None = None
        #: Whether a rank has only some of a call's tokens or heads.
        self.splits_attention = mesh.sequence_size * mesh.tp > 1
        if mesh.sequence_size > 1 and type(adapter).split is Adapter.split:
            raise self._refusal(f"{type(adapter).__name__} has no split, to shard the sequence")
        if mesh.tp > 1 and not adapter.weight_cuts():
            raise self._refusal(f"tp is {mesh.tp}, but {type(adapter).__name__} has no weight_cuts")
        for module, (site, *_) in sites.items():
            if self.splits_attention and not replacement(adapter, module):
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
        mesh, adapter = self._mesh, self._adapter
        for site in self._sites:
            site.ranks = self._ranks
        if mesh.tp > 1:
            split_weights(adapter, mesh, undo)
        if mesh.sequence_size > 1:
            self._sequence = SequenceSplit(adapter, mesh, undo)
        if mesh.cfg > 1:
            GuidanceSplit(adapter, mesh).install(parameters, undo)

    def begin(self, inputs: Inputs) -> tuple[Inputs, RoleShards]:
        """This rank's arguments for a forward, and how each role's tokens are sharded."""
        # A cache can be enabled after `install`, and would give a wrong result and no error.
        if _diffusers.has_cache(self._adapter.model):
            raise NotImplementedError(
                f"{self._adapter.name} has a diffusers cache, whose state the ranks of a mesh do "
                "not share; call disable_cache, or use one rank"
            )
        for axis in ("sequence", "tp"):
            check_same_input(inputs, self._adapter.latents_argument, self._mesh, axis)
        latents = inputs[self._adapter.latents_argument]
        self._ranks.batch = len(latents)
        self._ranks.device = collective_device(latents, self._mesh.group("sequence"))
        return (inputs, {}) if self._sequence is None else self._sequence.split(inputs)

    def end(self) -> None:
        """Shares the guard's remedies, since a rank has checked only its own part of the work."""
        mesh, log = self._mesh, self._log
        guarded = [site for site in self._sites if site.caller.limits != Limits()]
        sizes = {"tp": mesh.tp, "cfg": mesh.cfg}
        if any(site.shares is None for site in guarded):
            sizes["sequence"] = mesh.sequence_size
        groups = [mesh.group(axis) for axis, size in sizes.items() if size > 1]
        if guarded and groups and _torch.can_wait():
            watches = [log.watches[site, log.phase] for site in guarded]
            guard.agree(watches, groups, self._ranks.device)
