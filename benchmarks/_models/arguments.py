"""The arguments of each model's forward, halfway through a generation."""

import torch
from torch import Tensor

from _models.model import DTYPE, Arguments, Scene


def _latents(scene: Scene, channels: int, patch: int = 2) -> Tensor:
    frames, rows, columns = scene.grid
    return scene.noise(channels, frames, patch * rows, patch * columns)


def _padded(tokens: int) -> Tensor:
    """The mask of a prompt that fills half of its length."""
    return torch.arange(tokens)[None] < tokens // 2


def _video(scene: Scene, text_width: int, patch: int = 2) -> Arguments:
    return {
        "hidden_states": _latents(scene, scene.config.in_channels, patch),
        "encoder_hidden_states": scene.noise(scene.text, text_width),
        "timestep": torch.tensor([500.0]),
    }


def _picture(scene: Scene, *text_shape: int) -> Arguments:
    return {
        "hidden_states": scene.noise(scene.tokens, scene.config.in_channels),
        "encoder_hidden_states": scene.noise(scene.text, *text_shape),
        "timestep": torch.tensor([0.5]),
    }


def wan(scene: Scene) -> Arguments:
    return _video(scene, scene.config.text_dim)


def wan_vace(scene: Scene) -> Arguments:
    return wan(scene) | {"control_hidden_states": _latents(scene, scene.config.vace_in_channels)}


def wan_animate(scene: Scene) -> Arguments:
    """The first latent frame is the character's picture."""
    config, side = scene.config, scene.config.motion_encoder_size
    return wan(scene) | {
        "encoder_hidden_states_image": scene.noise(257, config.image_dim),
        "pose_hidden_states": _latents(scene, config.latent_channels)[:, :, 1:],
        "face_pixel_values": scene.noise(3, 4 * scene.grid[0] - 7, side, side),
    }


def flux(scene: Scene) -> Arguments:
    config, half = scene.config, torch.tensor([0.5])
    sides = (*scene.grid, 1)[: len(config.axes_dims_rope)]
    ids = torch.cartesian_prod(*map(torch.arange, sides))
    given = {
        "hidden_states": scene.noise(scene.tokens, config.in_channels),
        "encoder_hidden_states": scene.noise(scene.text, config.joint_attention_dim),
        "timestep": half,
        "guidance": 8 * half,
        "img_ids": ids,
        "txt_ids": ids.new_zeros(scene.text, len(sides)),
    }
    if "pooled_projection_dim" in config:
        given["pooled_projections"] = scene.noise(config.pooled_projection_dim)
    return given


def ltx2(scene: Scene) -> Arguments:
    config, audio = scene.config, 126
    given: Arguments = dict(zip(("num_frames", "height", "width"), scene.grid, strict=True))
    for stream in ("", "audio_"):
        given[f"{stream}encoder_hidden_states"] = scene.noise(scene.text, config.caption_channels)
        given[f"{stream}encoder_attention_mask"] = torch.ones(1, scene.text)
    return given | {
        "hidden_states": scene.noise(scene.tokens, config.in_channels),
        "audio_hidden_states": scene.noise(audio, config.audio_in_channels),
        "audio_num_frames": audio,
        "timestep": torch.tensor([500.0]),
    }


def minimax_h3(scene: Scene) -> Arguments:
    """Text, audio and video, as its pipeline packs them. 72 latent frames have 810 audio rows."""
    config, text, audio = scene.config, scene.text, scene.grid[0] * 45 // 4
    counts = torch.tensor([text, audio, scene.tokens])
    rows = torch.arange(text + audio + scene.tokens).split([text, audio, scene.tokens])
    positions = torch.cat((torch.zeros(text + audio, 3), torch.ones(scene.grid).nonzero()))
    positions[:, 0] += torch.arange(len(positions)).clamp(max=text)
    return dict(zip(("text_indices", "audio_indices", "video_indices"), rows, strict=True)) | {
        "hidden_states": scene.noise(scene.tokens, 4 * config.in_channels),
        "audio_hidden_states": scene.noise(audio, config.audio_in_channels),
        "encoder_hidden_states": scene.noise(text, config.text_dim),
        "timestep": torch.tensor([0.5, 0.8]),
        "timestep_indices": torch.tensor([0, 1, 0]).repeat_interleave(counts),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(counts),
        "position_ids": positions,
    }


def hunyuan_video(scene: Scene) -> Arguments:
    return _video(scene, scene.config.text_embed_dim) | {
        "encoder_attention_mask": _padded(scene.text),
        "pooled_projections": scene.noise(scene.config.pooled_projection_dim),
        "guidance": torch.tensor([6000.0]),
    }


def hunyuan_video_15(scene: Scene) -> Arguments:
    config, glyphs = scene.config, scene.text // 4
    return _video(scene, config.text_embed_dim, patch=1) | {
        "timestep": torch.tensor([500.0], dtype=DTYPE),
        "encoder_attention_mask": _padded(scene.text).to(DTYPE),
        "encoder_hidden_states_2": scene.noise(glyphs, config.text_embed_2_dim),
        "encoder_attention_mask_2": _padded(glyphs).to(DTYPE),
        "image_embeds": 0 * scene.noise(729, config.image_embed_dim),
    }


def cogvideox(scene: Scene) -> Arguments:
    given = _video(scene, scene.config.text_embed_dim)
    return given | {"hidden_states": given["hidden_states"].transpose(1, 2)}


def mochi(scene: Scene) -> Arguments:
    mask = _padded(scene.text)
    return _video(scene, scene.config.text_embed_dim) | {"encoder_attention_mask": mask}


def cosmos(scene: Scene) -> Arguments:
    half = torch.tensor([0.5], dtype=DTYPE)
    return _video(scene, scene.config.text_embed_dim) | {"timestep": half}


def qwen_image(scene: Scene) -> Arguments:
    return _picture(scene, scene.config.joint_attention_dim) | {
        "encoder_hidden_states_mask": _padded(scene.text),
        "img_shapes": [[scene.grid]],
    }


def qwen_image_21(scene: Scene) -> Arguments:
    """Each of the picture's places in the prompt stands for four tokens."""
    return _picture(scene, scene.config.context_in_dim) | {
        "img_shapes": [[scene.grid]],
        "img_mask": torch.arange(scene.text + scene.tokens // 4)[None] >= scene.text,
    }


def z_image(scene: Scene) -> Arguments:
    return {
        "x": list(_latents(scene, scene.config.in_channels)),
        "t": torch.tensor([0.5]),
        "cap_feats": list(scene.noise(scene.text, scene.config.cap_feat_dim)),
    }


def krea2(scene: Scene) -> Arguments:
    positions = torch.cat((torch.zeros(scene.text, 3), torch.ones(scene.grid).nonzero()))
    return _picture(scene, scene.config.num_text_layers, scene.config.text_hidden_dim) | {
        "encoder_attention_mask": _padded(scene.text),
        "position_ids": positions,
    }
