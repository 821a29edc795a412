"""A ComfyUI node that sets fovea as a model's attention override. It needs no import of ComfyUI."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fovea._sparse import Vsa
from fovea.config import Config
from fovea.config._config import PRESETS
from fovea.config._policy import Place, Policy, Traits, check_places
from fovea.config._values import MAX_LAYERS
from fovea.integrations._log import Log, current
from fovea.integrations._report import Report
from fovea.integrations._site import Layout, Site

_SLOT = "optimized_attention_override"


class AttentionOverride:
    """Takes ComfyUI's attention function, and then the arguments of a call to it."""

    def __init__(self, config: Config, previous: Callable[..., Tensor] | None = None) -> None:
        # How many layers the model has is not known until it runs.
        places = [Place(role, layer) for role in ("self", "cross") for layer in range(MAX_LAYERS)]
        check_places(config, {"transformer": places})
        self._policy = Policy(config, Traits())
        if any(isinstance(method, Vsa) for method in self._policy.methods):
            raise NotImplementedError("sparse is vsa, whose gates ComfyUI does not load; use sol")
        if config.parallel.ranks > 1:
            raise NotImplementedError("parallel is set, but ComfyUI has one process; leave it out")
        self._previous = previous
        self._log = Log("transformer")
        self._sites: dict[object, Site] = {}
        self._sigmas: tuple[Tensor, float] | None = None
        self._double_blocks: int | None = None
        self._outside_graphs = torch.compiler.disable(self._attend)

    def __deepcopy__(self, memo: object) -> "AttentionOverride":
        """Clones of a model share the kernels that were chosen."""
        return self

    def __call__(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        out: Tensor | None = self._outside_graphs(*args, **kwargs)
        if out is not None:
            return out
        return self._previous(stock, *args, **kwargs) if self._previous else stock(*args, **kwargs)

    def report(self) -> Report:
        return Report(tuple(self._log.rows()))

    def _attend(
        self,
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
        is_upcast = attn_precision not in (None, q.dtype)
        if (
            is_upcast
            or k.shape != v.shape
            or len(q) != len(k)
            or q.device.type not in ("cpu", "cuda")
        ):
            return None
        if skip_reshape:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        else:
            size = q.shape[-1] // heads
            q, k, v = (x.unflatten(-1, (-1, size)) for x in (q, k, v))
        if mask is not None and mask.dim() == 3:
            mask = mask[:, None]
        options = kwargs.get("transformer_options") or {}
        may_quantize = kwargs.get("low_precision_attention", True)
        site = self._site(options, q.shape[1], k.shape[1], may_quantize=may_quantize)
        current.log = self._log
        try:
            out = site(q, k, v, mask, scale=kwargs.get("scale"))
        finally:
            current.log = None
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    def _site(
        self, options: Mapping[str, Any], queries: int, keys: int, *, may_quantize: bool
    ) -> Site:
        # Nothing else tells self-attention from cross-attention.
        place = Place("self" if queries == keys else "cross", self._layer(options))
        layout = _layout(options, queries)
        self._log.phase = phase = self._phase(options.get("sigmas"))
        kind = (place, phase, layout, may_quantize)
        if kind not in self._sites:
            setting, note = self._policy.setting(place, phase, layout.tokens if layout else None)
            if not may_quantize:
                setting = replace(setting, quant=None, sparse=None)
                note = "the model asks for full precision"
            self._sites[kind] = Site(place)
            own = layout if place.role == "self" else None
            self._sites[kind].assign(setting, note, own, is_scheduled=False)
        return self._sites[kind]

    def _layer(self, options: Mapping[str, Any]) -> int | None:
        """FLUX counts its single blocks from 0 again."""
        index: int | None = options.get("block_index")
        if options.get("block_type") != "single":
            self._double_blocks = options.get("total_blocks")
            return index
        return None if index is None or self._double_blocks is None else self._double_blocks + index

    def _phase(self, sigmas: Tensor | None) -> str | None:
        if self._policy.cutoff is None:
            return None
        if sigmas is None:
            return "early"
        # Each step has a new tensor, so the device is waited for once a step.
        if self._sigmas is None or self._sigmas[0] is not sigmas:
            self._sigmas = (sigmas, sigmas.max().item())
        return self._policy.phase(self._sigmas[1])


def _layout(options: Mapping[str, Any], tokens: int) -> Layout | None:
    if (sizes := options.get("grid_sizes")) is not None:
        frames, rows, columns = map(int, sizes)
        grid = (frames, rows, columns)
        # Reference tokens may precede or follow the grid.
        return Layout(tokens, grid if math.prod(grid) == tokens else None)
    if (image := options.get("img_slice")) is not None and int(image[1]) == tokens:
        return Layout(tokens, None, (0, int(image[0])))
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
