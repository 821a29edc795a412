"""The models that have built-in adapters, small but with their real head sizes.

Each is called as its pipelines call it. A case says which of its arguments' values are being
generated, and nothing of where the model puts them among its tokens.
"""

import copy
import functools
import math
import re
from dataclasses import dataclass, field

import torch
from torch import arange, ones, randn, zeros

from . import zoo
from .zoo import TEXT, grid

WORDS, BATCH = 21, 2
#: The tokens of a video and of a picture.
VIDEO, PICTURE, REFERENCE = (3, 12, 15), (1, 20, 26), (1, 10, 12)
HEADS = {"attention_head_dim": 128, "num_layers": 2}
HEADS |= dict.fromkeys(("axes_dims_rope", "rope_axes_dim", "axes_dims"), (16, 56, 56))


@dataclass
class Case:
    kind: str
    settings: dict
    #: Takes `fresh`, which marks the noise that is being denoised, and a timestep from 1 to 0.
    arguments: object
    #: What lies outside the layout's sink, if that is one grid.
    grid: tuple | None = VIDEO
    #: Each argument that has padding, and its mask.
    padded: dict = field(default_factory=dict)
    #: How often each of the two layers attends sparsely in a forward.
    calls: tuple = (1, 1)


def keep(count=WORDS):
    """The items of the batch have prompts of different lengths."""
    return arange(count) < count - torch.tensor([[3], [count // 2]])


def latents(sides=VIDEO, channels=4, patch=2):
    frames, rows, columns = sides
    return randn(BATCH, channels, frames, patch * rows, patch * columns)


def packed(sides, channels=4):
    return randn(BATCH, math.prod(sides), channels)


def words(count=WORDS):
    return randn(BATCH, count, TEXT)


def after_one_frame(fresh, x):
    return torch.cat((x[:, :, :1], fresh(x[:, :, 1:])), 2)


def _video(fresh, t, **changes):
    given = {"hidden_states": fresh(latents()), "encoder_hidden_states": words()}
    return given | {"timestep": 1000 * t * ones(BATCH)} | changes


def _wan_ti2v(fresh, t):
    timestep = torch.full((BATCH, *VIDEO), 1000 * t)
    timestep[:, 0] = 0
    x = after_one_frame(fresh, latents())
    return _video(fresh, t, hidden_states=x, timestep=timestep.flatten(1))


def _vace(fresh, t):
    control = latents(channels=12)
    control[:, 4:, :1] = 0
    x = after_one_frame(fresh, latents())
    return _video(fresh, t, hidden_states=x, control_hidden_states=control)


def _animate(fresh, t):
    return _video(
        fresh,
        t,
        hidden_states=after_one_frame(fresh, latents(channels=12)),
        encoder_hidden_states=words(512),
        encoder_hidden_states_image=words(5),
        pose_hidden_states=latents()[:, :, 1:],
        face_pixel_values=randn(BATCH, 3, 5, 8, 8),
    )


def _hunyuan(fresh, t, **changes):
    given = {"encoder_attention_mask": keep(), "pooled_projections": randn(BATCH, TEXT)}
    return _video(fresh, t, **given, guidance=ones(BATCH), **changes)


def _hunyuan_i2v(fresh, t):
    return _hunyuan(fresh, t, hidden_states=after_one_frame(fresh, latents()))


def _framepack(fresh, t):
    given = _hunyuan(fresh, t, image_embeds=words(5), indices_latents=arange(3))
    for name, frames in (
        ("latents_clean", 2),
        ("latents_history_2x", 2),
        ("latents_history_4x", 4),
    ):
        given |= {name: latents((frames, *VIDEO[1:])), f"indices_{name}": arange(frames)}
    return given


def _framepack_alone(fresh, t):
    given = _framepack(fresh, t)
    return {name: x if name.startswith("indices") else x[:1] for name, x in given.items()}


def _hunyuan15(fresh, t, image=0):
    return _video(
        fresh,
        t,
        hidden_states=fresh(latents(patch=1)),
        encoder_attention_mask=keep().float(),
        encoder_hidden_states_2=words(8),
        encoder_attention_mask_2=keep(8).float(),
        image_embeds=image * words(5),
    )


def _cogvideox(fresh, t, depth=1):
    x = fresh(latents((depth * VIDEO[0], *VIDEO[1:]))).transpose(1, 2)
    angles = randn(math.prod(VIDEO), 32).repeat_interleave(2, 1)
    rope = (angles.cos(), angles.sin()) if depth > 1 else None
    return _video(fresh, t, hidden_states=x, image_rotary_emb=rope)


def _mochi(fresh, t):
    return _video(fresh, 1 - t, encoder_attention_mask=keep())


def _cosmos1(fresh, t):
    return _video(fresh, t, timestep=math.log(t / (1 - t)) / 4 * ones(BATCH))


def _cosmos2(fresh, t):
    is_given = (arange(VIDEO[0]) == 0).view(1, 1, -1, 1, 1).expand(BATCH, -1, -1, -1, -1)
    return _video(
        fresh,
        t,
        hidden_states=after_one_frame(fresh, latents()),
        timestep=torch.where(is_given, 1e-4, t),
        condition_mask=is_given * torch.ones_like(latents(channels=1)),
    )


def _cosmos_transfer(fresh, t):
    contexts = {"encoder_hidden_states": (words(), words(600)), "attention_mask": None}
    return _cosmos2(fresh, t) | contexts


def _cosmos3(fresh, t):
    """One sample: text, a video whose first frame is given, and sound."""
    tokens, sounds = math.prod(VIDEO), 9
    video, sound = arange(WORDS, WORDS + tokens + sounds).split([tokens, sounds])
    noisy = video[tokens // VIDEO[0] :]
    return {
        **dict.fromkeys(("input_ids", "text_indexes"), arange(WORDS)),
        "position_ids": arange(WORDS + tokens + sounds).expand(3, -1),
        "und_len": WORDS,
        "sequence_length": WORDS + tokens + sounds,
        "vision_tokens": [after_one_frame(fresh, latents())[:1]],
        "vision_token_shapes": [VIDEO],
        "vision_sequence_indexes": video,
        "vision_mse_loss_indexes": noisy,
        "vision_timesteps": 1000 * t * ones(len(noisy)),
        "vision_noisy_frame_indexes": [arange(1, VIDEO[0])],
        "sound_tokens": [randn(4, sounds)],
        "sound_token_shapes": [(sounds, 1, 1)],
        **dict.fromkeys(("sound_sequence_indexes", "sound_mse_loss_indexes"), sound),
        "sound_timesteps": 1000 * t * ones(sounds),
        "sound_noisy_frame_indexes": [arange(sounds)],
    }


def _picture(fresh, t, *others, **changes):
    x = torch.cat((fresh(packed(PICTURE)), *map(packed, others)), 1)
    given = {"hidden_states": x, "encoder_hidden_states": words(), "timestep": t * ones(BATCH)}
    return given | changes


def _qwen(fresh, t, *others):
    shapes = [[PICTURE, *others]] * BATCH
    return _picture(fresh, t, *others, img_shapes=shapes, encoder_hidden_states_mask=keep())


def _qwen_layered(fresh, t):
    x = torch.cat((fresh(packed(PICTURE)), fresh(packed(PICTURE)), packed(REFERENCE)), 1)
    return _qwen(fresh, t, PICTURE, REFERENCE) | {"hidden_states": x}


def _qwen21(fresh, t):
    """A reference lies within the text, where each of its places stands for four tokens."""
    places = [(4, False), (math.prod(REFERENCE) // 4, True), (WORDS - 4, False)]
    text = sum(count for count, _ in places)
    places.append((math.prod(PICTURE) // 4, True))
    is_image = torch.cat([torch.full((BATCH, count), value) for count, value in places], 1)
    return {
        "hidden_states": torch.cat((packed(REFERENCE), fresh(packed(PICTURE))), 1),
        "encoder_hidden_states": words(text),
        "encoder_hidden_states_mask": arange(text) < text - torch.tensor([[3], [9]]),
        "timestep": t * ones(BATCH),
        "img_shapes": [[REFERENCE, PICTURE]] * BATCH,
        "img_mask": is_image,
    }


def _z_image(fresh, t):
    captions = [randn(count, TEXT) for count in (WORDS, 40)]
    return {"x": list(fresh(latents(PICTURE))), "t": (1 - t) * ones(BATCH), "cap_feats": captions}


def _z_omni(fresh, t):
    given = _z_image(fresh, t)
    return given | {
        "x": [[each, x] for each, x in zip(latents(REFERENCE), given["x"], strict=True)],
        "cap_feats": [[randn(5, TEXT), caption, randn(3, TEXT)] for caption in given["cap_feats"]],
        "siglip_feats": [[randn(6, 7, 8), None] for _ in range(BATCH)],
        "image_noise_mask": [[0, 1]] * BATCH,
    }


def _krea2(fresh, t):
    return _picture(
        fresh,
        t,
        encoder_hidden_states=randn(BATCH, WORDS, 2, TEXT),
        encoder_attention_mask=keep(),
        position_ids=torch.cat((zeros(WORDS, 3), grid(*PICTURE))),
    )


def _flux(fresh, t, axes=3):
    """A reference image's ids are set apart along their first axis."""
    ids = torch.cat((grid(*PICTURE), grid(*REFERENCE) + torch.tensor([1, 0, 0])))
    ids = torch.nn.functional.pad(ids, (0, axes - 3))
    own = {"pooled_projections": randn(BATCH, TEXT)} if axes == 3 else {"guidance": ones(BATCH)}
    ids = ids if axes == 3 else ids.expand(BATCH, -1, -1)
    return _picture(fresh, t, REFERENCE, img_ids=ids, txt_ids=zeros(WORDS, axes), **own)


def _ltx2(fresh, t):
    """The first frame is given, and so is a keyframe that follows the video."""
    frames, rows, columns = VIDEO
    frame = (1, rows, columns)
    x = torch.cat((packed(frame), fresh(packed((frames - 1, rows, columns))), packed(frame)), 1)
    strength = torch.tensor([1.0] + [0.0] * (frames - 1) + [0.7]).repeat_interleave(rows * columns)
    places = grid(frames + 1, rows, columns).T.float().expand(BATCH, -1, -1)
    return {
        "hidden_states": x,
        "audio_hidden_states": randn(BATCH, 6, 4),
        "encoder_hidden_states": words(),
        "audio_encoder_hidden_states": words(),
        "timestep": (1000 * t * (1 - strength)).expand(BATCH, -1),
        "audio_timestep": 1000 * t * ones(BATCH),
        "video_coords": torch.stack((places, places + 1), -1),
        "num_frames": frames,
        "height": rows,
        "width": columns,
        "audio_num_frames": 6,
    }


def _with(function, *more, **named):
    return lambda fresh, t: function(fresh, t, *more, **named)


def _settings(name, **changes):
    return zoo.MODELS[name].settings | changes


def _case(name, arguments, settings=None, **more):
    return Case(name, _settings(name, **settings or {}), arguments, **more)


PROMPT = {"encoder_hidden_states": "encoder_attention_mask"}
PROMPTS = PROMPT | {"encoder_hidden_states_2": "encoder_attention_mask_2"}
QWEN_PROMPT = {"encoder_hidden_states": "encoder_hidden_states_mask"}
#: One block of each kind.
TWO_KINDS = {"num_layers": 1, "mlp_ratio": 1}
COGVIDEOX = {"attention_head_dim": 64, "max_text_seq_length": WORDS}
COGVIDEOX15 = COGVIDEOX | {"patch_size_t": 2, "use_rotary_positional_embeddings": True}
COSMOS2 = {"extra_pos_embed_type": None, "in_channels": 5}
TRANSFER = COSMOS2 | {"img_context_dim_in": TEXT, "img_context_dim_out": 256}
COSMOS3 = {"head_dim": 128, "rope_axes_dim": [24, 20, 20], "num_hidden_layers": 2}
COSMOS3 |= {"vocab_size": WORDS, "sound_gen": True, "sound_dim": 4}
Z_IMAGE = {"dim": 256, "n_layers": 2}
ANIMATE = {"added_kv_proj_dim": 256}
HUNYUAN15 = {"patch_size": 1, "mlp_ratio": 1}
LTX2 = {"cross_attention_dim": 256}

CASES = {
    "wan-ti2v": _case("WanTransformer3DModel", _wan_ti2v),
    "vace": _case(
        "WanVACETransformer3DModel",
        _vace,
        {"vace_layers": [0, 1], "vace_in_channels": 12},
        calls=(2, 2),
    ),
    "animate": _case("WanAnimateTransformer3DModel", _animate, ANIMATE),
    "skyreels": _case("SkyReelsV2Transformer3DModel", _video),
    "chronoedit": _case("ChronoEditTransformer3DModel", _video),
    "hunyuan": _case("HunyuanVideoTransformer3DModel", _hunyuan, TWO_KINDS, padded=PROMPT),
    "hunyuan-i2v": _case(
        "HunyuanVideoTransformer3DModel",
        _hunyuan_i2v,
        TWO_KINDS | {"image_condition_type": "token_replace"},
        padded=PROMPT,
    ),
    **{
        name: _case(
            "HunyuanVideoFramepackTransformer3DModel", given, TWO_KINDS, grid=None, padded=PROMPT
        )
        for name, given in (("framepack", _framepack_alone), ("framepack-batch", _framepack))
    },
    **{
        name: _case("HunyuanVideo15Transformer3DModel", given, HUNYUAN15, padded=PROMPTS)
        for name, given in (("hunyuan15", _hunyuan15), ("hunyuan15-i2v", _with(_hunyuan15, 1)))
    },
    "cogvideox": _case("CogVideoXTransformer3DModel", _cogvideox, COGVIDEOX),
    "cogvideox15": _case("CogVideoXTransformer3DModel", _with(_cogvideox, 2), COGVIDEOX15),
    "mochi": _case("MochiTransformer3DModel", _mochi, padded=PROMPT, calls=(BATCH, BATCH)),
    "cosmos1": _case("CosmosTransformer3DModel", _cosmos1),
    "cosmos2": _case("CosmosTransformer3DModel", _cosmos2, COSMOS2),
    "cosmos-transfer": _case("CosmosTransformer3DModel", _cosmos_transfer, TRANSFER),
    "cosmos3": _case("Cosmos3OmniTransformer", _cosmos3, COSMOS3, grid=None),
    "qwen": _case("QwenImageTransformer2DModel", _qwen, grid=PICTURE, padded=QWEN_PROMPT),
    "qwen-edit": _case(
        "QwenImageTransformer2DModel",
        _with(_qwen, REFERENCE, REFERENCE),
        {"zero_cond_t": True},
        grid=None,
        padded=QWEN_PROMPT,
    ),
    "qwen-layered": _case(
        "QwenImageTransformer2DModel", _qwen_layered, {"use_layer3d_rope": True}, grid=None
    ),
    "qwen21": _case("QwenImage21Transformer2DModel", _qwen21, grid=PICTURE, padded=QWEN_PROMPT),
    "z-image": _case("ZImageTransformer2DModel", _z_image, Z_IMAGE, grid=PICTURE),
    "z-omni": _case(
        "ZImageTransformer2DModel", _z_omni, Z_IMAGE | {"siglip_feat_dim": 8}, grid=None
    ),
    "krea2": _case("Krea2Transformer2DModel", _krea2, grid=PICTURE, padded=PROMPT),
    "flux-kontext": _case("FluxTransformer2DModel", _flux, {"num_layers": 1}, grid=None),
    "flux2-edit": _case(
        "Flux2Transformer2DModel",
        _with(_flux, 4),
        TWO_KINDS | {"axes_dims_rope": (32,) * 4},
        grid=None,
    ),
    "ltx2-keyframes": _case("LTX2VideoTransformer3DModel", _ltx2, LTX2, grid=None),
}


def _dtype(device):
    return torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16


@functools.cache
def built(name):
    case = CASES[name]
    sizes = zoo.named(HEADS, getattr(zoo.diffusers, case.kind, object).__init__)
    model = zoo.instance(case.kind, sizes | case.settings)
    # Unequal and large, so that a misplaced norm shows and attention is far from uniform.
    generator = torch.Generator().manual_seed(0)
    for key, x in model.named_parameters():
        if key.endswith(("q.weight", "k.weight")) and "norm" in key:
            x.uniform_(0.5, 1.5, generator=generator)
    return model


def model(name, device="cpu"):
    return torch.nn.Module.to(copy.deepcopy(built(name)), device, _dtype(device))


def arguments(name, timestep=0.5, device="cpu", *, noise=0):
    """Those with another `noise` differ in all that is being generated, and in nothing else."""

    def place(path, x):
        if not torch.is_tensor(x):
            return x
        is_wide = re.search("timestep|^t$|coords|rotary", path[0].key)
        is_wide = is_wide and not name.startswith("hunyuan15")  # Its timestep has the model's type.
        return x.to(device, _dtype(device) if x.is_floating_point() and not is_wide else x.dtype)

    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        given = CASES[name].arguments(lambda x: x + noise, timestep)
    return torch.utils._pytree.tree_map_with_path(place, given)


@torch.no_grad()
def forward(model, given):
    """All of the outputs, as one vector."""
    leaves = torch.utils._pytree.tree_leaves(model(**given, return_dict=False))
    if "img_mask" in given:  # Qwen-Image 2.1 has rows for its prefix too, which pipelines drop.
        leaves = [leaves[0][:, -math.prod(PICTURE) :]]
    return torch.cat([x.flatten() for x in leaves if torch.is_tensor(x)])
