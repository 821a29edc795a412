"""`fovea.accelerate`, and the handle that it returns."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from fovea import _torch
from fovea._checks import check_type, wrong_type
from fovea.config import Config, Parallel
from fovea.config._policy import check_places
from fovea.config._values import Count, Size, fraction, parse, within, word
from fovea.integrations._adapter import Adapter
from fovea.integrations._registry import adapter_for
from fovea.integrations._report import Report
from fovea.integrations._runtime.clock import Clock
from fovea.integrations._runtime.log import Summary
from fovea.integrations._runtime.pipelines import Follower, follow
from fovea.integrations._runtime.schedule import Schedule
from fovea.integrations._runtime.transformer import Transformer
from fovea.parallel import Mesh

#: The names of a pipeline's parts.
_DENOISER = re.compile(r"transformer|(^|_)unet(_|$)")
_CONTROLNET, _VAE = re.compile("controlnet"), re.compile("vae|movq")


class Handle(AbstractContextManager["Handle"]):
    """The result of `accelerate`. As a context manager, it calls `remove` on leaving."""

    def __init__(self, transformers: list[Transformer], summary: Summary, undo: ExitStack) -> None:
        self.config = transformers[0].schedule.policy.config
        self._transformers, self._summary, self._undo = transformers, summary, undo

    def report(self) -> Report:
        """What has run where and why, with its time and density. It waits for the device."""
        return self._summary.report()

    def remove(self) -> None:
        """Restores the model. Calling it again does nothing."""
        self._undo.close()

    def phase(self, timestep: float, transformer: str | None = None) -> str | None:
        """That of a forward made now at a timestep from 1 to 0: "early", "late", or None.

        A captured CUDA graph holds one phase, so keep one graph for each.
        """
        named = {each.name: each.schedule for each in self._transformers}
        name = next(iter(named)) if transformer is None else word("transformer", transformer, named)
        schedule = named[name]
        now = schedule.clock.foresee(schedule.adapter, fraction("timestep", timestep))
        return schedule.policy.phase(now)

    def at_timestep(self, timestep: float) -> AbstractContextManager[None]:
        """Within it, forwards are at `timestep`, from 1 to 0, and the device is not asked."""
        return self._given(timestep=fraction("timestep", timestep))

    def at_step(self, step: int, steps: int) -> AbstractContextManager[None]:
        """Within it, forwards are at `step`, from 0, of `steps`. It is for a loop of your own."""
        step, steps = parse(Count, "step", step), parse(Size, "steps", steps)
        if step >= steps:
            raise ValueError(f"step is {step}, but steps is {steps}; count from 0")
        return self._given(step=step, steps=steps)

    @contextmanager
    def _given(self, **known: float) -> Iterator[None]:
        if not any(each.is_installed for each in self._transformers):
            raise RuntimeError("this handle was removed or replaced; use accelerate's latest")
        with self._transformers[0].schedule.clock.given(**known):
            yield

    def __exit__(self, *_: object) -> None:
        self.remove()


def accelerate(
    pipeline_or_transformer: Any,
    config: Config | str | os.PathLike[str] | Mapping[str, object] = "8bit",
    mesh: Mesh | None = None,
    *,
    vae: bool = False,
) -> Handle:
    """Makes a model run the fastest attention that `config` allows.

    A config that does not fit the model is refused before anything is changed. A model that is
    already accelerated gets the new config in place of the old.

    Args:
        pipeline_or_transformer: A diffusers pipeline, modular or not; a transformer or UNet on its
            own; or a model of transformers. Any other will do if it calls PyTorch's attention.
        config: "exact", "8bit", "fast", the path of a YAML file, or a `fovea.Config`.
        mesh: A `fovea.parallel.Mesh`. The default is the config's `parallel` section.
        vae: Also accelerate the pipeline's autoencoders, whose attention stays dense.
    """
    config = Config.load(config)
    check_type("vae", vae, bool)
    autoencoders = _parts(pipeline_or_transformer, _VAE) if vae else {}
    if vae and not autoencoders:
        raise ValueError("vae is True, but this is no pipeline with a VAE; pass a VAE on its own")
    models = denoisers(pipeline_or_transformer)
    mesh, clock = _mesh(config.parallel, mesh), Clock()
    every = [
        Schedule(adapter_for(each, name), config, clock, mesh=mesh) for name, each in models.items()
    ]
    transformers = [Transformer(each, mesh) for each in every]
    if not any(each.sites for each in every):
        name, model = next(iter(models.items()))
        raise NotImplementedError(
            f"{name} is a {type(model).__name__}, which has no attention; "
            "use a diffusers pipeline, transformer or UNet, or a model of transformers"
        )
    # Ranks of `tp` each keep their own residuals, which would drift apart if their tuners differed.
    own = Config(kernel="sdpa") if mesh is not None and mesh.tp > 1 else config
    # ControlNets run at every step too.
    parts = _parts(pipeline_or_transformer, _CONTROLNET) | autoencoders
    companions = [name for name in parts if name not in models]
    for name in companions:
        every.append(Schedule(Adapter(parts[name], name), own, clock, beside=every))
    others = [Transformer(each, None) for each in every if each.name in companions]
    check_places(config, {each.name: each.places for each in every}, companions)
    is_stock = config.kernel == "sdpa" and all(o.kernel == "inherit" for o in config.overrides)
    summary = Summary([each.log for each in every], expects_change=not is_stock)
    with ExitStack() as undo:
        undo.callback(summary.give)
        for each in transformers + others:
            each.install(undo)
        for each in others:  # A later call replaces this one whole, even if it leaves out the VAE.
            transformers[0].undo.callback(each.undo.close)
        if callable(pipeline_or_transformer) and not isinstance(pipeline_or_transformer, nn.Module):
            for each in transformers:
                each.pipelines[id(pipeline_or_transformer)] = pipeline_or_transformer
                for pipeline in each.pipelines.values():
                    follow(pipeline, Follower(clock, summary), each.undo)
        elif not every[0].policy.routers:  # A router may keep any number of steps dense.
            transformers[0].on_last_phase = summary.give
        return Handle(transformers, summary, undo.pop_all())


def _mesh(wanted: Parallel, mesh: Mesh | None) -> Mesh | None:
    """None for a single rank."""
    sizes = {axis: getattr(wanted, axis) for axis in ("ulysses", "ring", "attn2d", "tp", "cfg")}
    if mesh is None and wanted.ranks > 1:
        with within("parallel: "):
            mesh = Mesh(**sizes)
    if mesh is None and wanted.async_ulysses:
        raise ValueError("parallel.async_ulysses needs ulysses above 1, there or in mesh")
    if mesh is None:
        return None
    check_type("mesh", mesh, Mesh)
    if wanted.ranks > 1 and any(getattr(mesh, axis) != size for axis, size in sizes.items()):
        raise ValueError(f"mesh is {mesh}, but the config's parallel is {sizes}; leave one out")
    if wanted.async_ulysses and (mesh.ulysses == 1 or mesh.ring > 1):
        raise ValueError(f"parallel.async_ulysses needs ulysses above 1 and ring at 1, not {mesh}")
    return mesh if mesh.sequence_size * mesh.tp * mesh.cfg > 1 else None


def _parts(target: Any, names: re.Pattern[str]) -> dict[str, nn.Module]:
    """Those of a pipeline's models whose names match, from inside any `torch.compile` wrapper."""
    parts = {} if isinstance(target, nn.Module) else getattr(target, "components", {})
    return {
        name: _torch.uncompiled(part)
        for name, part in parts.items()
        if isinstance(part, nn.Module) and names.search(name)
    }


def denoisers(target: Any) -> dict[str, nn.Module]:
    """A pipeline's transformers or UNet by name, or a model on its own."""
    if isinstance(target, nn.Module):
        return {"transformer": _torch.uncompiled(target)}
    if not (parts := _parts(target, _DENOISER)):
        if empty := [name for name in getattr(target, "components", ()) if _DENOISER.search(name)]:
            raise ValueError(
                f"the pipeline's {empty[0]} is not loaded; load it first, "
                "as a modular pipeline's load_components does"
            )
        expected = "a diffusers transformer or UNet, or a pipeline that has one"
        raise wrong_type("pipeline_or_transformer", target, expected)
    # One model may fill two places.
    names = {parts[name]: name for name in sorted(parts)[::-1]}
    return {name: model for model, name in reversed(names.items())}
