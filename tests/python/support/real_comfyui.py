"""Tiny models of a real ComfyUI's own classes, with random weights, and its own sampler.

Importing it needs the ComfyUI checkout that FOVEA_COMFYUI names, and that checkout's dependencies.
"""

# ruff: noqa: E402

import functools
import inspect
import os
import sys
from dataclasses import dataclass, field, fields

import pytest
import torch

if not (CHECKOUT := os.environ.get("FOVEA_COMFYUI")):
    pytest.skip("FOVEA_COMFYUI names no ComfyUI checkout", allow_module_level=True)
sys.path.insert(0, CHECKOUT)

from comfy.cli_args import args

args.cpu = args.use_pytorch_cross_attention = True  # Before the next import reads them.

import comfy.ldm.flux.model
import comfy.ldm.hunyuan_video.model
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sample
import comfy.supported_models
import utils  # noqa: F401 (ComfyUI's nodes add a folder to the path that has another)

TEXT, WIDTH = 24, 32
CPU = torch.device("cpu")


def _known(params, settings):
    """Those that this version of ComfyUI has."""
    names = {"image_model", *(each.name for each in fields(params))}
    return {name: value for name, value in settings.items() if name in names}


_WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 128, "num_heads": 1, "ffn_dim": 64}
_WAN |= {"num_layers": 3, "text_dim": WIDTH, "freq_dim": 32}
_HUNYUAN = {"image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "theta": 256}
_HUNYUAN |= {"hidden_size": 128, "num_heads": 1, "mlp_ratio": 1, "axes_dim": [16, 56, 56]}
_HUNYUAN |= {"depth": 2, "depth_single_blocks": 1, "context_in_dim": WIDTH, "vec_in_dim": WIDTH}
_HUNYUAN |= {"patch_size": [1, 2, 2], "qkv_bias": True, "guidance_embed": True, "byt5": False}
_HUNYUAN |= {"meanflow": False, "meanflow_sum": False}
_HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None}
_HUNYUAN = _known(comfy.ldm.hunyuan_video.model.HunyuanVideoParams, _HUNYUAN)
_HUNYUAN_15 = {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None}
_HUNYUAN_15 |= {"depth": 3, "depth_single_blocks": 0, "byt5": True, "vision_in_dim": 1152}
_HUNYUAN_15 |= {"use_cond_type_embedding": True}
_LTX = {"image_model": "ltxv", "num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 64}
_LTX |= {"cross_attention_dim": 128, "caption_channels": WIDTH}
_LTX_AV = {"image_model": "ltxav", "num_attention_heads": 1, "attention_head_dim": 128}
_LTX_AV |= {"audio_num_attention_heads": 1, "audio_cross_attention_dim": 64, "rope_type": "split"}
_LTX_AV |= {"connector_num_attention_heads": 1, "connector_num_layers": 1}
_H3 = {"image_model": "minimax_h3", "hidden_size": 128, "num_attention_heads": 1, "num_layers": 3}
_H3 |= {"token_refiner_num_layers": 1, "ffn_hidden_size": 64, "text_dim": WIDTH}
_H3 |= {"time_embed_hidden_size": 32, "time_embed_dim": 32}
_FLUX = {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2}
_FLUX |= {key: _HUNYUAN[key] for key in ("hidden_size", "num_heads", "mlp_ratio", "axes_dim")}
_FLUX |= {"depth": 1, "depth_single_blocks": 2, "context_in_dim": WIDTH, "vec_in_dim": WIDTH}
_FLUX |= {"theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
_FLUX = _known(comfy.ldm.flux.model.FluxParams, _FLUX)

#: Each model's class in `comfy.supported_models`, and its settings.
MODELS = {
    "wan": ("WAN21_T2V", _WAN),
    "wan-i2v": ("WAN21_I2V", _WAN | {"model_type": "i2v", "in_dim": 36}),
    "wan-fun": ("WAN21_T2V", _WAN | {"in_dim_ref_conv": 16}),
    "wan-5b": ("WAN22_T2V", _WAN | {"in_dim": 48, "out_dim": 48}),
    "wan-vace": ("WAN21_Vace", _WAN | {"model_type": "vace", "vace_layers": 1, "vace_in_dim": 96}),
    "wan-s2v": ("WAN22_S2V", _WAN | {"model_type": "s2v"}),
    "wan-animate": ("WAN22_Animate", _WAN | {"model_type": "animate", "in_dim": 36}),
    "wan-scail": ("WAN21_SCAIL", _WAN | {"model_type": "scail", "in_dim": 20}),
    "hunyuan": ("HunyuanVideo", _HUNYUAN),
    "hunyuan-1.5": ("HunyuanVideo15", _HUNYUAN | _HUNYUAN_15),
    "ltxv": ("LTXV", _LTX),
    "ltx-2": ("LTXAV", _LTX | _LTX_AV),
    "h3": ("MiniMaxH3", _H3),
    "flux": ("Flux", _FLUX),
}


def guide_positions(tokens):
    """For LTX. Newer versions have each token's start and end."""
    has_ends = getattr(build("ltxv").model.diffusion_model.patchifier, "start_end", False)
    return torch.zeros(1, 3, tokens, *[2] * has_ends, dtype=torch.long)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def vace_reference(shape):
    """The conditions of the node WanVaceToVideo, given a reference and the video's first frame."""
    frames, mask = normal(1, 32, *shape[2:]), torch.ones(1, 64, *shape[2:])
    blank = comfy.latent_formats.Wan21().process_out(torch.zeros(1, 16, 1, *shape[3:]))
    frames[:, 16:, :1], mask[:, :, :2] = blank.bfloat16(), 0
    return {"vace_frames": [frames], "vace_mask": [mask], "vace_strength": [1.0]}


@functools.cache
def build(name):
    """As a loader node gives it. It skips the test if this ComfyUI lacks the model."""
    kind, settings = MODELS[name]
    if not hasattr(comfy.supported_models, kind):
        pytest.skip(f"this ComfyUI has no {kind}")
    config = getattr(comfy.supported_models, kind)(settings)
    config.set_inference_dtype(torch.float32, None)
    model, generator = config.get_model({}, device=CPU), torch.Generator().manual_seed(0)
    source = inspect.getsource(type(model.diffusion_model))
    if name == "wan-s2v" and "block_index" not in source:
        pytest.skip("this ComfyUI's S2V takes no attention override")
    for key, x in model.diffusion_model.state_dict().items():
        if x.dim() == 1 and "norm" in key and not key.endswith("bias"):
            x.fill_(1)
        else:
            x.normal_(0, x[0].numel() ** -0.5 if x.dim() > 1 else 0.1, generator=generator)
    return comfy.model_patcher.ModelPatcher(model, CPU, CPU)


def _nest(streams):
    return comfy.nested_tensor.NestedTensor(streams) if streams[1:] else streams[0]


@dataclass
class Job:
    """What a sampler node is given."""

    model: str
    #: The shapes of the video's latent, and of any audio's.
    shapes: list
    conditions: dict = field(default_factory=dict)
    #: The frames that the sampler's mask keeps as they are.
    kept: tuple = ()
    text_width: int = WIDTH

    def sample(self, model, steps=4, sampler="euler", scheduler="simple", seed=0, **options):
        """All the latents, flat. `seed` is that of the video's noise, and None adds none."""
        latent, noise = ([normal(*shape) for shape in self.shapes] for _ in range(2))
        noise[0].normal_(generator=torch.Generator().manual_seed(seed or 0))
        if self.kept:
            options["noise_mask"] = mask = torch.ones(1, 1, *self.shapes[0][2:])
            mask[:, :, list(self.kept)] = 0
        extras = {"pooled_output": normal(1, WIDTH), **self.conditions}
        prompts = [[[sign * normal(1, TEXT, self.text_width), extras]] for sign in (1, -1)]
        noise = _nest([x * (seed is not None) for x in noise])
        settings = (steps, options.pop("cfg", 1.0), sampler, scheduler, *prompts, _nest(latent))
        with torch.inference_mode():
            out = comfy.sample.sample(model, noise, *settings, disable_pbar=True, seed=0, **options)
        return torch.cat([x.flatten() for x in (out.unbind() if out.is_nested else [out])])
