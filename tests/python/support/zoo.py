"""A tiny instance of each of diffusers' transformer and UNet classes, with a forward's arguments.

A class gets those of `SIZES` and of `_usual_inputs` that its signatures name, and then its own.
"""

import importlib
import inspect
from dataclasses import dataclass, field

import pytest
import torch
from torch import arange, ones, randn, zeros

from .models import diffusers

WIDTH, TEXT, WORDS = 64, 24, 10
AXES = (8, 12, 12)


def _all(value, names):
    return dict.fromkeys(names.split(), value)


SIZES = {
    **_all(2, "num_attention_heads num_heads n_heads n_kv_heads num_key_value_heads num_kv_heads"),
    **_all(2, "num_cross_attention_heads num_key_value_attention_heads patch_size"),
    **_all(32, "attention_head_dim head_dim cross_attention_head_dim"),
    **_all(1, "num_layers num_single_layers num_refiner_layers num_hidden_layers n_layers depth"),
    **_all(1, "n_refiner_layers num_text_blocks num_visual_blocks layers_per_block"),
    **_all(WIDTH, "hidden_size model_dim dim cross_attention_dim caption_projection_dim"),
    **_all(32, "ffn_dim ff_dim intermediate_size ffn_hidden_size time_embed_dim time_dim freq_dim"),
    **_all(4, "in_channels out_channels in_visual_dim out_visual_dim norm_num_groups"),
    **_all(TEXT, "text_dim text_embed_dim joint_attention_dim caption_channels cap_feat_dim"),
    **_all(TEXT, "in_text_dim in_text_dim2 pooled_projection_dim context_in_dim"),
    **_all(AXES, "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim_list rope_dim"),
    **_all(8, "sample_size sample_width sample_height"),
}
PICTURE, VIDEO, TOKENS = (1, 4, 8, 8), (1, 4, 3, 8, 8), (1, 48, 4)
FRAMES_FIRST, CHANNELS_LAST = (1, 3, 4, 8, 8), (1, 3, 8, 8, 4)


def keep(count=WORDS, hidden=2):
    return arange(count)[None] < count - hidden


def grid(*sides):
    return torch.cartesian_prod(*map(arange, sides))


def _usual_inputs(shape, text):
    return {
        **_all(randn(shape), "hidden_states sample"),
        "encoder_hidden_states": randn(1, WORDS, text),
        **_all(torch.tensor([500.0]), "timestep timesteps"),
        **_all(keep(), "encoder_attention_mask encoder_hidden_states_mask"),
        "pooled_projections": randn(1, TEXT),
        "img_ids": grid(1, 6, 8),
        "txt_ids": zeros(WORDS, 3),
        **_all(ones(1, 2), "original_size target_size crop_coords"),
    }


@dataclass
class Kind:
    shape: tuple
    settings: dict = field(default_factory=dict)
    #: Takes the model, and gives a forward's own arguments.
    inputs: object = lambda _: {}
    text: int = TEXT
    backend: str | None = None


def given(**arguments):
    """Those that are callable are made anew, from the seed."""
    return lambda _: {name: x() if callable(x) else x for name, x in arguments.items()}


def noise(*shape):
    return lambda: randn(shape)


def _source(model):
    return importlib.import_module(type(model).__module__)


def _nabla(_):
    sparse = {"sta_mask": torch.eye(2, dtype=torch.bool)[None, None], "to_fractal": True, "P": 0.5}
    positions = {"visual_rope_pos": [arange(n) for n in (2, 8, 8)], "text_rope_pos": arange(WORDS)}
    return {**positions, "sparse_params": sparse}


def _animate2(model):
    """The pass over the reference, which fills the cache; then the denoising pass."""
    sides = torch.tensor([[2, 4, 4]])
    shared = {
        "encoder_hidden_states": [randn(WORDS, TEXT)],
        "encoder_hidden_states_image": randn(1, 7, 1280),
        "kv_cache": _source(model).WanAnimate2KVCache(1),
    }
    passes = [
        (2, {"kv_cache_mode": "extract", "offset_grid_sizes": sides}),
        (3, {"kv_cache_mode": "cached", "reference_grid_sizes": sides, "origin_len": 5}),
    ]
    return [
        {name: [randn(4, frames, 8, 8)] for name in ("hidden_states", "condition_latents")}
        | {**shared, **own, "seq_len": 16 * frames, "origin_area": (64, 64)}
        for frames, own in passes
    ]


def _packed(video_name):
    """MiniMax H3's one sequence: text, then any audio, then 48 tokens of video."""
    audio = 6 if video_name == "video_indices" else 0
    tags = torch.tensor([1] * WORDS + [2] * audio + [0] * 48)
    indices = {video_name: 0, "text_indices": 1, **({"audio_indices": 2} if audio else {})}
    return given(
        **{name: (tags == tag).nonzero()[:, 0] for name, tag in indices.items()},
        **({"audio_hidden_states": noise(1, 6, 32)} if audio else {"pdd_step_index": 0}),
        token_tags=tags,
        timestep_indices=0 * tags,
        position_ids=grid(1, 8, 8)[: len(tags)].float(),
    )


def _ideogram(model):
    source, kinds = _source(model), torch.tensor([[0] * 3 + [1] * 7 + [2] * 38])
    marks = torch.tensor([0, source.LLM_TOKEN_INDICATOR, source.OUTPUT_IMAGE_INDICATOR])
    return {
        "encoder_hidden_states": randn(1, 48, TEXT),
        "position_ids": grid(1, 6, 8)[None],
        "segment_ids": kinds.clamp(max=1),
        "indicator": marks[kinds],
    }


def _cosmos3(_):
    video = arange(WORDS, WORDS + 48)
    return {
        **_all(arange(WORDS), "input_ids text_indexes"),
        **_all(video, "vision_sequence_indexes vision_mse_loss_indexes"),
        "position_ids": arange(WORDS + 48).expand(3, -1),
        "und_len": WORDS,
        "sequence_length": WORDS + 48,
        "vision_tokens": [randn(VIDEO)],
        "vision_token_shapes": [(3, 4, 4)],
        "vision_timesteps": ones(48),
        "vision_noisy_frame_indexes": [arange(3)],
    }


def _speech_to_video(_):
    def places(*sides):
        return [arange(side) for side in sides]

    return {
        "audio_hidden_states": randn(1, 12, TEXT),
        "reference_hidden_states": randn(1, 1, 8, 8, 4),
        "memory_hidden_states": [randn(1, frames, 8, 8, 4) for frames in (4, 2, 1)],
        "visual_rope_pos": places(3, 4, 4),
        "reference_rope_pos": places(1, 4, 4),
        "memory_rope_pos": [places(1, side, side) for side in (1, 2, 4)],
        "text_rope_pos": arange(WORDS),
        "audio_rope_pos": arange(12),
    }


def _refiner(model):
    coordinates = model.rope.prepare_video_coords(1, 3, 4, 4, "cpu")
    return {"video_rotary_emb": model.rope(coordinates)}


def _history(batch, *names):
    """Each is (the latents' name, their indices' name, frames)."""
    return {
        key: value
        for latents, indices, frames in names
        for key, value in (
            (latents, noise(1, 4, frames, 8, 8)),
            (indices, arange(frames).view(*batch, -1)),
        )
    }


def _unet(down, up, **settings):
    blocks = {"down_block_types": down.split(), "up_block_types": up.split()}
    return {**blocks, "block_out_channels": (32, 64), **settings}


CUBE, POINT, FLAT = {"patch_size": (1, 2, 2)}, {"patch_size": 1}, {"patch_size_t": 1}
COGVIDEO = {"sample_frames": 9, "max_text_seq_length": WORDS}
GUIDED = given(guidance=ones(1))
NO_EXTRAS = {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}
LTX2 = {**POINT, "audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
LTX2 |= {"audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
SIDES = {"num_frames": 3, "height": 4, "width": 4}
H3 = {**CUBE, "time_embed_hidden_dim": 16, "rope_freq_dim": 4}
UNET_3D = _unet("CrossAttnDownBlock3D DownBlock3D", "UpBlock3D CrossAttnUpBlock3D")
UNET_3D |= {"num_attention_heads": None}

VIDEO_MODELS = {
    "AllegroTransformer3DModel": Kind(VIDEO),
    "AnyFlowTransformer3DModel": Kind(
        FRAMES_FIRST, CUBE, given(timestep=ones(1, 3), r_timestep=zeros(1, 3))
    ),
    "AnyFlowFARTransformer3DModel": Kind(
        FRAMES_FIRST,
        CUBE,
        given(timestep=ones(1, 3), r_timestep=zeros(1, 3), chunk_partition=[1, 2]),
    ),
    "ChronoEditTransformer3DModel": Kind(VIDEO, CUBE),
    "CogVideoXTransformer3DModel": Kind(FRAMES_FIRST, COGVIDEO),
    "ConsisIDTransformer3DModel": Kind(
        FRAMES_FIRST,
        {**COGVIDEO, "is_train_face": True, "cross_attn_interval": 1, "LFE_output_dim": 42}
        | _all(1, "LFE_depth LFE_num_scale LFE_num_heads cross_attn_num_heads")
        | _all(8, "LFE_id_dim LFE_vit_dim LFE_num_querie"),
        lambda _: {"id_cond": randn(1, 8), "id_vit_hidden": [randn(1, 5, 8)]},
    ),
    "CosmosTransformer3DModel": Kind(VIDEO, {**CUBE, "concat_padding_mask": False}),
    "Cosmos3OmniTransformer": Kind(
        VIDEO,
        {"latent_channel": 4, "patch_latent_dim": 16, "vocab_size": 16, "rope_axes_dim": [6, 5, 5]}
        | {"num_key_value_heads": 1},
        _cosmos3,
    ),
    "EasyAnimateTransformer3DModel": Kind(VIDEO, {"mmdit_layers": 1}),
    "HeliosTransformer3DModel": Kind(
        VIDEO,
        CUBE,
        given(**_history((1,), ("latents_history_short", "indices_latents_history_short", 2))),
    ),
    "HunyuanVideoTransformer3DModel": Kind(VIDEO, {}, GUIDED),
    "HunyuanVideo15Transformer3DModel": Kind(
        VIDEO,
        {"text_embed_2_dim": TEXT, "image_embed_dim": TEXT},
        given(
            encoder_hidden_states_2=noise(1, 6, TEXT),
            encoder_attention_mask_2=keep(6),
            image_embeds=noise(1, 5, TEXT),
        ),
    ),
    "HunyuanVideoFramepackTransformer3DModel": Kind(
        VIDEO,
        {"has_image_proj": True, "image_proj_dim": TEXT, "has_clean_x_embedder": True},
        given(
            guidance=ones(1),
            image_embeds=noise(1, 5, TEXT),
            indices_latents=arange(3),
            **_history(
                (),
                ("latents_clean", "indices_latents_clean", 1),
                ("latents_history_2x", "indices_latents_history_2x", 2),
                ("latents_history_4x", "indices_latents_history_4x", 4),
            ),
        ),
    ),
    "I2VGenXLUNet": Kind(
        VIDEO,
        UNET_3D,
        given(fps=ones(1), image_latents=noise(*VIDEO), image_embeddings=noise(1, WIDTH)),
        text=WIDTH,
    ),
    "Kandinsky5Transformer3DModel": Kind(
        CHANNELS_LAST,
        CUBE,
        given(visual_rope_pos=[arange(3), arange(4), arange(4)], text_rope_pos=arange(WORDS)),
    ),
    "Kandinsky5Transformer3DModel NABLA": Kind((1, 2, 16, 16, 4), CUBE, _nabla, backend="flex"),
    "Kandinsky6Transformer3DModel": Kind(
        CHANNELS_LAST, {**CUBE, "visual_cond": False}, given(audio_hidden_states=noise(1, 6, 20))
    ),
    "Kandinsky6SRTransformer3DModel": Kind((1, 2, 8, 8, 9), {"patch_size": (1, 1, 1)}),
    "KandinskyS2VTransformer3DModel": Kind(
        CHANNELS_LAST,
        {**CUBE, "in_audio_dim": TEXT, "num_audio_blocks": 1, "audio_inject_layers": (0,)}
        | {"frame_buckets": (1, 2, 4)},
        _speech_to_video,
    ),
    "LatteTransformer3DModel": Kind(
        VIDEO,
        {"video_length": 3, "norm_type": "ada_norm_single"},
        given(encoder_attention_mask=None),
    ),
    "LTXVideoTransformer3DModel": Kind(TOKENS, POINT, given(**SIDES)),
    "LTX2VideoTransformer3DModel": Kind(
        TOKENS,
        LTX2,
        given(
            **SIDES,
            audio_hidden_states=noise(1, 6, 4),
            audio_encoder_hidden_states=noise(1, WORDS, TEXT),
            audio_num_frames=6,
        ),
    ),
    "MiniMaxH3Transformer3DModel": Kind((1, 48, 16), H3, _packed("video_indices")),
    "MochiTransformer3DModel": Kind(VIDEO, {"num_layers": 2}),
    "MotifVideoTransformer3DModel": Kind(VIDEO),
    "PAN2Transformer3DModel": Kind(VIDEO, CUBE),
    "SanaVideoTransformer3DModel": Kind(VIDEO, CUBE),
    "SanaWMTransformer3DModel": Kind(
        VIDEO,
        {"patch_size": (1, 1, 1), "num_layers": 2, "softmax_every_n": 2, "linear_head_dim": 32}
        | {"use_chunk_plucker_post_attn": False},
        given(encoder_hidden_states=noise(1, 1, WORDS, TEXT), timestep=ones(1, 1, 3)),
    ),
    "SanaWMLTX2RefinerTransformer3DModel": Kind(TOKENS, LTX2, _refiner),
    "SkyReelsV2Transformer3DModel": Kind(VIDEO, CUBE),
    "TransformerTemporalModel": Kind(
        (3, 4, 4, 4), {"cross_attention_dim": None}, given(num_frames=3, encoder_hidden_states=None)
    ),
    "UNet3DConditionModel": Kind(VIDEO, UNET_3D, text=WIDTH),
    "UNetMotionModel": Kind(
        VIDEO,
        _unet("CrossAttnDownBlockMotion DownBlockMotion", "UpBlockMotion CrossAttnUpBlockMotion"),
        given(encoder_hidden_states=noise(3, WORDS, WIDTH)),
    ),
    "UNetSpatioTemporalConditionModel": Kind(
        FRAMES_FIRST,
        _unet(
            "CrossAttnDownBlockSpatioTemporal DownBlockSpatioTemporal",
            "UpBlockSpatioTemporal CrossAttnUpBlockSpatioTemporal",
        ),
        given(added_time_ids=ones(1, 3), encoder_hidden_states=noise(1, 1, WIDTH)),
    ),
    "WanTransformer3DModel": Kind(VIDEO, CUBE),
    "WanAnimateTransformer3DModel": Kind(
        (1, 12, 3, 8, 8),
        {**CUBE, "in_channels": 12, "latent_channels": 4, "image_dim": TEXT}
        | {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}}
        | _all(8, "motion_style_dim motion_dim motion_encoder_dim face_encoder_hidden_dim")
        | {"inject_face_latents_blocks": 1},
        given(
            encoder_hidden_states_image=noise(1, 5, TEXT),
            pose_hidden_states=noise(1, 4, 2, 8, 8),
            face_pixel_values=noise(1, 3, 5, 8, 8),
        ),
    ),
    "WanAnimate2Transformer3DModel": Kind(
        VIDEO, {**CUBE, "in_dim": 8, "out_dim": 4, "text_len": 12}, _animate2
    ),
    "WanVACETransformer3DModel": Kind(
        VIDEO,
        {**CUBE, "vace_layers": [0], "vace_in_channels": 4},
        given(control_hidden_states=noise(*VIDEO)),
    ),
}
OTHER_MODELS = {
    "AuraFlowTransformer2DModel": Kind(
        PICTURE, {"num_mmdit_layers": 1, "num_single_dit_layers": 1}
    ),
    "BriaTransformer2DModel": Kind(TOKENS, POINT),
    "ChromaTransformer2DModel": Kind(
        TOKENS,
        {**POINT, "approximator_hidden_dim": 16, "approximator_layers": 1},
        given(attention_mask=keep(WORDS + 48).roll(WORDS)),
    ),
    "CogView3PlusTransformer2DModel": Kind(PICTURE, {"condition_dim": 4}),
    "CogView4Transformer2DModel": Kind(PICTURE, {"condition_dim": 4, "rope_axes_dim": (16, 16)}),
    "DiTTransformer2DModel": Kind(PICTURE, {}, given(class_labels=torch.tensor([3]))),
    "ErnieImageTransformer2DModel": Kind(
        PICTURE,
        {"text_in_dim": TEXT},
        given(text_bth=noise(1, WORDS, TEXT), text_lens=torch.tensor([8])),
    ),
    "FluxTransformer2DModel": Kind(TOKENS, POINT),
    "Flux2Transformer2DModel": Kind(TOKENS, POINT, GUIDED),
    "Flux3Transformer2DModel": Kind(TOKENS, {"cond_in_channels": 4}),
    "HunyuanImageTransformer2DModel": Kind(
        PICTURE, {"patch_size": (1, 1), "rope_axes_dim": (16, 16)}
    ),
    "Ideogram4Transformer2DModel": Kind(
        TOKENS, {"adaln_dim": 16, "llm_features_dim": TEXT, "mrope_section": (6, 5, 5)}, _ideogram
    ),
    "JoyImageEditTransformer3DModel": Kind(VIDEO, CUBE),
    "JoyImageEditPlusTransformer3DModel": Kind(
        (1, 48, 4, 1, 2, 2), CUBE, given(shape_list=[[(1, 6, 8)]])
    ),
    "Kandinsky3UNet": Kind(
        (1, 4, 16, 16),
        {
            "block_out_channels": (32, 64),
            "attention_head_dim": 8,
            "groups": 4,
            "time_embedding_dim": 16,
        }
        | {"encoder_hid_dim": TEXT, "layers_per_block": 2},
    ),
    "Krea2Transformer2DModel": Kind(
        TOKENS,
        {"num_key_value_heads": 1, "text_hidden_dim": TEXT, "text_intermediate_size": 16}
        | _all(2, "num_text_layers text_num_attention_heads text_num_key_value_heads"),
        given(encoder_hidden_states=noise(1, WORDS, 2, TEXT), position_ids=grid(1, 2, 29)),
    ),
    "LongCatImageTransformer2DModel": Kind(TOKENS, POINT),
    "Lumina2Transformer2DModel": Kind(PICTURE, {"num_kv_heads": 1}),
    "MiniMaxH3ImageTransformer2DModel": Kind((1, 48, 16), H3, _packed("image_indices")),
    "OmniGenTransformer2DModel": Kind(
        PICTURE,
        {"pad_token_id": 0, "vocab_size": 16}
        | {"rope_scaling": _all([1] * 16, "long_factor short_factor")},
        given(
            input_ids=arange(WORDS)[None],
            input_img_latents=[],
            input_image_sizes={},
            attention_mask=ones(1, 27, 27).tril(),
            position_ids=arange(27)[None],
        ),
    ),
    "OvisImageTransformer2DModel": Kind(TOKENS, POINT),
    "PixArtTransformer2DModel": Kind(PICTURE, {}, given(**NO_EXTRAS)),
    "PriorTransformer": Kind(
        (1, TEXT),
        {"embedding_dim": TEXT, "num_embeddings": WORDS},
        given(proj_embedding=noise(1, TEXT), attention_mask=keep()),
    ),
    "PRXTransformer2DModel": Kind(PICTURE, {"axes_dim": [16, 16]}, given(attention_mask=keep())),
    "QwenImageTransformer2DModel": Kind(TOKENS, POINT, given(img_shapes=[[(1, 6, 8)]])),
    "QwenImage21Transformer2DModel": Kind(
        TOKENS, POINT, given(img_shapes=[[(1, 6, 8)]], img_mask=~keep(WORDS + 12, 12))
    ),
    "SanaTransformer2DModel": Kind(PICTURE),
    "SD3Transformer2DModel": Kind(PICTURE, {"num_layers": 2, "dual_attention_layers": (0,)}),
    "StableAudioDiTModel": Kind(
        (1, 4, 40),
        {"global_states_input_dim": TEXT, "cross_attention_input_dim": TEXT},
        given(global_hidden_states=noise(1, 1, TEXT)),
    ),
    "StableCascadeUNet": Kind(
        PICTURE,
        {**POINT, "block_out_channels": (32, 32), "num_attention_heads": (2, 2)}
        | _all((1, 1), "down_num_layers_per_block up_num_layers_per_block")
        | {"conditioning_dim": 16, "clip_text_pooled_in_channels": TEXT},
        given(timestep_ratio=ones(1), clip_text_pooled=noise(1, 1, TEXT)),
    ),
    "UNet1DModel": Kind((1, 4, 64), {"extra_in_channels": 64}),
    "UNet2DModel": Kind(PICTURE, _unet("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D")),
    "UNet2DConditionModel": Kind(
        PICTURE,
        _unet("CrossAttnDownBlock2D DownBlock2D", "UpBlock2D CrossAttnUpBlock2D")
        | {"num_attention_heads": None, "attention_head_dim": 2},
        text=WIDTH,
    ),
    "ZImageTransformer2DModel": Kind(
        PICTURE,
        {},
        lambda _: {"x": [randn(4, 1, 8, 8)], "t": ones(1), "cap_feats": [randn(WORDS, TEXT)]},
    ),
}
MODELS = VIDEO_MODELS | OTHER_MODELS


def named(values, function):
    names = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in names}


def instance(name, settings):
    """With random weights, none of them all zeros."""
    if (cls := getattr(diffusers, name, None)) is None:
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = cls(**named(SIZES, cls.__init__) | settings).eval().requires_grad_(False)
        # Many models start with gates of zero, which would hide their attention, or with none set.
        for key, x in model.named_parameters():
            if not x.any() or not x.abs().max() < 1e3 or key.endswith("pos_embedding"):
                x.normal_(std=0.1)
    return model


def build(name):
    """The model, and a function that runs it and gives all of its outputs as one vector."""
    kind = MODELS[name]
    model = instance(name.split()[0], kind.settings)
    cls = type(model)
    if kind.backend:
        for module in model.modules():
            if hasattr(module, "processor"):
                module.processor._attention_backend = kind.backend

    @torch.no_grad()
    def run():
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            usual, own = (
                named(_usual_inputs(kind.shape, kind.text), cls.forward),
                kind.inputs(model),
            )
            outs = [model(**usual | each) for each in (own if isinstance(own, list) else [own])]
        leaves = torch.utils._pytree.tree_leaves(outs)
        return torch.cat([x.flatten() for x in leaves if torch.is_tensor(x)])

    return model, run
