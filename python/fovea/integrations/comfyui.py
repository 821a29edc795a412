"""A ComfyUI node that sets fovea as a model's attention override. It needs no import of ComfyUI."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fovea.config import Config
from fovea.config._config import PRESETS
from fovea.config._phases import Moment
from fovea.config._policy import Place, Policy, Traits, check_places
from fovea.config._values import MAX_LAYERS
from fovea.integrations._diffusers import SDPA
from fovea.integrations._layout import TokenLayout
from fovea.integrations._report import Report
from fovea.integrations._runtime.choice import NO_GATES
from fovea.integrations._runtime.local import Host
from fovea.integrations._runtime.log import Log, Summary
from fovea.integrations._runtime.site import Site

_SLOT = "optimized_attention_override"


class AttentionOverride:
    """Takes ComfyUI's attention function, and then the arguments of a call to it."""

    def __init__(self, config: Config, previous: Callable[..., Tensor] | None = None) -> None:
        # How many layers the model has is not known until it runs.
        places = [Place(role, layer) for role in ("self", "cross") for layer in range(MAX_LAYERS)]
        check_places(config, {"transformer": places})
        self._policy = Policy(config, Traits())
        if trained := self._policy.trained:
            cause = f"sparse is {trained._name}, whose gates ComfyUI does not load"
            raise NotImplementedError(f"{cause}; use sol")
        if self._policy.routers:
            raise NotImplementedError("sparse is a function, which needs fovea.accelerate; use sol")
        if config.parallel.ranks > 1:
            raise NotImplementedError("parallel is set, but ComfyUI has one process; leave it out")
        self._previous = previous
        self._log = Log("transformer")
        self._sites: dict[object, Site] = {}
        self._summary = Summary([self._log], expects_change=config.kernel != "sdpa")
        self._sigmas: Tensor | None = None
        #: How many calls of this step came with no block's index.
        self._unnumbered = 0
        self._double_blocks: int | None = None
        self._outside_graphs = torch.compiler.disable(self._attend)

    def __deepcopy__(self, memo: object) -> "AttentionOverride":
        """Clones of a model share the kernels that were chosen."""
        return self

    def __call__(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        before = partial(self._previous, stock) if self._previous else stock
        name = "the earlier override" if self._previous else getattr(stock, "__name__", "ComfyUI's")
        call = partial(before, *args, **kwargs)
        out: Tensor | None = self._outside_graphs(Host(name, call), *args, **kwargs)
        return call() if out is None else out

    def report(self) -> Report:
        return self._summary.report()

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
        site = self._site(options, queries, keys, may_quantize=may_quantize)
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

    def _site(
        self, options: Mapping[str, Any], queries: int, keys: int, *, may_quantize: bool
    ) -> Site:
        self._follow(options.get("sigmas"))
        # Nothing else tells self-attention from cross-attention.
        place = Place("self" if queries == keys else "cross", self._layer(options))
        # The guard must tell layers apart, and without an index only their order does.
        is_counted = place.layer is None and self._sigmas is not None
        self._unnumbered += is_counted
        layout, phase = _layout(options, queries), self._log.phase
        kind = (place, is_counted and self._unnumbered, phase, layout, may_quantize)
        if kind not in self._sites:
            setting, note = self._policy.setting(place, phase, layout.tokens if layout else None)
            if not may_quantize:
                setting = replace(setting, quant=None, sparse=None)
                note = "the model asks for full precision"
            self._sites[kind] = site = Site(place, self._log)
            site.assign(self._policy, setting, note, layout)
        return self._sites[kind]

    def _layer(self, options: Mapping[str, Any]) -> int | None:
        """FLUX counts its single blocks from 0 again."""
        index: int | None = options.get("block_index")
        if options.get("block_type") != "single":
            self._double_blocks = options.get("total_blocks")
            return index
        return None if index is None or self._double_blocks is None else self._double_blocks + index

    def _follow(self, sigmas: Tensor | None) -> None:
        """Each step has a new tensor, so the device is waited for once a step at most."""
        if sigmas is not None and sigmas is self._sigmas:
            return
        if self._sigmas is not None and self._log.phase != "early":
            self._summary.give()
        self._sigmas, self._unnumbered = sigmas, 0
        if self._policy.phases is not None:
            self._log.phase = (
                "early"
                if sigmas is None
                else self._policy.phase(Moment(timestep=sigmas.max().item()))
            )


def _why_left(q: Tensor, k: Tensor, v: Tensor, precision: torch.dtype | None) -> str | None:
    if precision not in (None, q.dtype):
        return f"the model asks for {precision}"
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return "it needs gradients"
    if k.shape != v.shape or len(q) != len(k):
        return "fovea has no kernel for these shapes of Q, K and V"
    return None if q.is_cpu or q.is_cuda else f"fovea has no kernel for the {q.device.type} device"


def _layout(options: Mapping[str, Any], tokens: int) -> TokenLayout | None:
    if (sizes := options.get("grid_sizes")) is not None:
        frames, rows, columns = map(int, sizes)
        grid = (frames, rows, columns)
        # Reference tokens may precede or follow the grid.
        return TokenLayout(tokens, grid if math.prod(grid) == tokens else None)
    if (image := options.get("img_slice")) is not None and int(image[1]) == tokens:
        return TokenLayout(tokens, None, (0, int(image[0])))
    return None


def _config(preset: str, config_file: str) -> Config:
    # Windows copies a path with quotes round it.
    return Config.load(config_file.strip().strip('"') or preset)


class FoveaAttention:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs the model's attention with fovea: exact, 8-bit or sparse."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        file = {"default": "", "tooltip": "A fovea YAML config, to use in place of the preset"}
        return {
            "required": {"model": ("MODEL",), "preset": (list(PRESETS), {"default": "8bit"})},
            "optional": {"config_file": ("STRING", file)},
        }

    @classmethod
    def IS_CHANGED(cls, preset: str = "8bit", config_file: str = "", **_: object) -> str:
        """So that editing the file runs the node again."""
        return _config(preset, config_file).to_yaml()

    def patch(self, model: Any, preset: str = "8bit", config_file: str = "") -> tuple[Any]:
        config, clone = _config(preset, config_file), model.clone()
        options = dict(clone.model_options.get("transformer_options", {}))
        options[_SLOT] = AttentionOverride(config, options.get(_SLOT))
        clone.model_options["transformer_options"] = options
        return (clone,)


NODE_CLASS_MAPPINGS = {"FoveaAttention": FoveaAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"FoveaAttention": "fovea attention"}
