"""What ComfyUI calls: its attention override, and wrappers round a sampling and a forward."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fovea import _torch
from fovea.config import Config
from fovea.config._algorithms import is_for_self_alone
from fovea.config._phases import Moment
from fovea.config._policy import Place, Policy, Traits, check_places
from fovea.config._values import MAX_LAYERS
from fovea.integrations._diffusers import SDPA
from fovea.integrations._report import Report
from fovea.integrations._runtime.choice import NO_GATES
from fovea.integrations._runtime.local import Host
from fovea.integrations._runtime.log import Entry, Log, Summary
from fovea.integrations._runtime.site import Site
from fovea.integrations.comfyui._forward import Call, Forward
from fovea.integrations.comfyui._models import Inputs, find_video
from fovea.integrations.comfyui._steps import Stage

_ROLES = ("self", "cross", "audio_self", "refiner")


class _Thread(threading.local):
    """ComfyUI runs the branches of guidance at once if it has several GPUs."""

    forward: Forward | None = None


class AttentionOverride:
    """Takes ComfyUI's attention function, and then the arguments of a call to it."""

    def __init__(self, config: Config, previous: Callable[..., Tensor] | None = None) -> None:
        # How many layers the model has is not known until it runs.
        places = [Place(role, layer) for role in _ROLES for layer in range(MAX_LAYERS)]
        check_places(config, {"transformer": places})
        self._policy = Policy(config, Traits())
        if gated := self._policy.gated:
            cause = f"sparse is {gated._name}, whose gates fovea loads only for diffusers"
            raise NotImplementedError(f"{cause}; use clustered")
        if self._policy.routers:
            cause = "sparse is a function, which needs fovea.accelerate"
            raise NotImplementedError(f"{cause}; use clustered")
        if config.parallel.ranks > 1:
            raise NotImplementedError("parallel is set, but ComfyUI has one process; leave it out")
        asked = (config.sparse, *(each.sparse for each in config.overrides))
        needs_layout = any(map(is_for_self_alone, asked))
        #: For calls whose layout is unknown, if the config names a method that can do without.
        self._unadapted = None if needs_layout else Policy(config, Traits(adapted=False))
        self.previous = previous
        #: That of the last sampling.
        self.stage: Stage | None = None
        self._thread = _Thread()
        self._outside_graphs = torch.compiler.disable(self._attend)
        self._log = Log("transformer")
        self._restart()

    def __deepcopy__(self, memo: object) -> "AttentionOverride":
        """Clones of a model share the kernels that were chosen."""
        return self

    def __call__(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        before = partial(self.previous, stock) if self.previous else stock
        name = "the earlier override" if self.previous else getattr(stock, "__name__", "ComfyUI's")
        call = partial(before, *args, **kwargs)
        out: Tensor | None = self._outside_graphs(Host(name, call), *args, **kwargs)
        return call() if out is None else out

    def report(self) -> Report:
        """That of the last sampling."""
        return self._summary.report()

    def sample(
        self,
        executor: Any,
        model_wrap: Any,
        sigmas: Tensor,
        extra_args: Any,
        callback: Any,
        noise: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Wraps a sampler's `sample`, whose arguments it has."""
        self._restart()
        if self._policy.phases is not None and len(sigmas) > 1:
            sigma_at = model_wrap.inner_model.model_sampling.percent_to_sigma
            self.stage = Stage.of(sigmas.tolist(), sigma_at, adds_noise=bool(noise.any()))
        samples = executor(model_wrap, sigmas, extra_args, callback, noise, *args, **kwargs)
        self._summary.give(has_generated=True)
        return samples

    def forward(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None = None,
        c_crossattn: Tensor | None = None,
        control: Any = None,
        transformer_options: Mapping[str, Any] | None = None,
        **conditions: Any,
    ) -> Any:
        """Wraps a model's `apply_model`, whose arguments it has. ComfyUI compiles only below it."""
        if self._policy.phases is not None:
            sigma, stage = t.max().item(), self.stage
            step, steps = (stage.step(sigma), stage.steps) if stage else (None, None)
            self._log.phase = self._policy.phase(Moment(step, steps, sigma))
        # Video and audio arrive packed into one flat tensor.
        latent, *_ = conditions.get("latent_shapes") or [x.shape]
        text = 0 if c_crossattn is None else c_crossattn.shape[1]
        options = transformer_options or {}
        model = _torch.uncompiled(executor.class_obj.diffusion_model)
        video = find_video(model, Inputs(latent, text, conditions, options))
        outer, self._thread.forward = self._thread.forward, Forward(video, text)
        try:
            return executor(x, t, c_concat, c_crossattn, control, options, **conditions)
        finally:
            self._thread.forward = outer

    def _restart(self) -> None:
        """Keeps only the kernels that were chosen, so that no result depends on earlier prompts."""
        earlier, self._log, self.stage = self._log.entries, Log(self._log.name), None
        for key, entry in earlier.items():
            fresh = Entry(entry.role, entry.phase, entry.shape, entry.choice, entry.limits)
            self._log.entries[key] = fresh
        self._sites: dict[Hashable, Site] = {}
        self._summary = Summary([self._log], expects_change=self._policy.config.kernel != "sdpa")

    def _attend(
        self,
        before: Host,
        /,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor | None:
        """None declines the call."""

        def as_nhd(x: Tensor, has_heads: bool) -> Tensor:
            return x.transpose(1, 2) if has_heads else x.unflatten(-1, (-1, size))

        size = q.shape[-1] if skip_reshape else q.shape[-1] // heads
        queries, keys = q.shape[-2], k.shape[-2]
        options = kwargs.get("transformer_options") or {}
        may_quantize = kwargs.get("low_precision_attention", True)
        call = (self._thread.forward or Forward()).call(options, queries, keys)
        site = self._site(call, q.device, may_quantize=may_quantize)
        if why := _why_left(q, k, v, attn_precision):
            site.leave((len(q), queries, keys, heads, size), before.name, why)
            return None
        q, k, v = (as_nhd(x, skip_reshape) for x in (q, k, v))
        if mask is not None and mask.dim() == 3:
            mask = mask[:, None]
        host = Host(before.name, lambda: as_nhd(before.run(), skip_output_reshape))
        rest = (kwargs.get("scale"), False, SDPA if host.name == "attention_pytorch" else host)
        out = site(q, k, v, mask, NO_GATES, *rest)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    def _site(self, call: Call, device: torch.device, *, may_quantize: bool) -> Site:
        (place, _, keys, layout), phase = call, self._log.phase
        if (kind := (call, phase, device, may_quantize)) not in self._sites:
            policy, tokens = self._policy, layout.tokens if layout else None
            if layout is None and place.role == "self" and self._unadapted is not None:
                policy, tokens = self._unadapted, keys
            setting, note = policy.setting(place, phase, tokens, knows_steps=self.stage is not None)
            if not may_quantize:
                setting = replace(setting, quant=None, sparse=None)
                note = "the model asks for full precision"
            self._sites[kind] = site = Site(place, self._log)
            site.assign(policy, setting, note, layout)
        return self._sites[kind]


def _why_left(q: Tensor, k: Tensor, v: Tensor, precision: torch.dtype | None) -> str | None:
    if precision not in (None, q.dtype):
        return f"the model asks for {precision}"
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return "it needs gradients"
    if k.shape != v.shape or len(q) != len(k):
        return "fovea has no kernel for these shapes of Q, K and V"
    return None if q.is_cpu or q.is_cuda else f"fovea has no kernel for the {q.device.type} device"
