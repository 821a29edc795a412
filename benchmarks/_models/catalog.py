"""The models that can be measured."""

from _models import arguments
from _models.model import Model

_SQUARE = "1024\N{SUPERSCRIPT TWO}"
_TWO_HEADS = {"num_attention_heads": 2}
_TINY_WAN = _TWO_HEADS | {"ffn_dim": 64}
_WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960}
_480P, _PICTURE = (21, 30, 52), (1, 64, 64)

MODELS = {
    "wan-1.3b": Model(
        "Wan 1.3B, 480p",
        "WanTransformer3DModel",
        arguments.wan,
        {"num_layers": 30},
        _480P,
        settings=_WAN_1_3B,
        tiny=_TINY_WAN,
        takes_gates=True,
    ),
    "wan-14b": Model(
        "Wan 14B, 720p",
        "WanTransformer3DModel",
        arguments.wan,
        {"num_layers": 40},
        (21, 45, 80),
        tiny=_TINY_WAN,
        takes_gates=True,
    ),
    "h3": Model(
        "MiniMax H3, 768p, 10 s",
        "MiniMaxH3Transformer3DModel",
        arguments.minimax_h3,
        {"num_layers": 50},
        (72, 24, 42),
        tiny=_TWO_HEADS
        | dict.fromkeys(("hidden_size", "ffn_dim", "time_embed_dim", "time_embed_hidden_dim"), 64),
        takes_gates=True,
    ),
    "ltx2": Model(
        "LTX-2, 1088\N{MULTIPLICATION SIGN}1920",
        "LTX2VideoTransformer3DModel",
        arguments.ltx2,
        {"num_layers": 48},
        (16, 34, 60),
        text=1024,
        settings={"rope_type": "split"},
        tiny=_TWO_HEADS
        | {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
        | {"cross_attention_dim": 256},
    ),
    "flux1": Model(
        f"FLUX.1, {_SQUARE}",
        "FluxTransformer2DModel",
        arguments.flux,
        {"num_layers": 19, "num_single_layers": 38},
        _PICTURE,
        settings={"guidance_embeds": True},
    ),
    "flux2": Model(
        f"FLUX.2, {_SQUARE}",
        "Flux2Transformer2DModel",
        arguments.flux,
        {"num_layers": 8, "num_single_layers": 48},
        _PICTURE,
    ),
    "vace": Model(
        "Wan VACE 1.3B, 480p",
        "WanVACETransformer3DModel",
        arguments.wan_vace,
        {"num_layers": 30},
        _480P,
        settings=_WAN_1_3B,
        tiny=_TINY_WAN,
        by_depth=lambda layers: {"vace_layers": list(range(0, layers, 2))},
    ),
    "animate": Model(
        "Wan Animate, 480p",
        "WanAnimateTransformer3DModel",
        arguments.wan_animate,
        {"num_layers": 40},
        _480P,
        settings={"added_kv_proj_dim": 5120},
        tiny=_TINY_WAN
        | {"added_kv_proj_dim": 256, "motion_encoder_channel_sizes": {"4": 8, "8": 8}}
        | {"motion_encoder_size": 8, "face_encoder_hidden_dim": 8},
        # A model has a face adapter only for each whole group of blocks.
        by_depth=lambda layers: {"inject_face_latents_blocks": layers if layers % 5 else 5},
    ),
    "skyreels": Model(
        "SkyReels V2 1.3B, 540p",
        "SkyReelsV2Transformer3DModel",
        arguments.wan,
        {"num_layers": 30},
        (25, 34, 60),
        settings=_WAN_1_3B,
        tiny=_TINY_WAN,
    ),
    "hunyuan": Model(
        "HunyuanVideo, 544p, 61 frames",
        "HunyuanVideoTransformer3DModel",
        arguments.hunyuan_video,
        {"num_layers": 20, "num_single_layers": 40},
        (16, 34, 60),
        text=256,
    ),
    "hunyuan15": Model(
        "HunyuanVideo 1.5, 480p, 61 frames",
        "HunyuanVideo15Transformer3DModel",
        arguments.hunyuan_video_15,
        {"num_layers": 54},
        (16, 30, 53),
        text=1000,
    ),
    "cogvideox": Model(
        "CogVideoX 2B, 480p",
        "CogVideoXTransformer3DModel",
        arguments.cogvideox,
        {"num_layers": 30},
        (13, 30, 45),
        text=226,
        tiny=_TWO_HEADS | {"max_text_seq_length": 16},
    ),
    "mochi": Model(
        "Mochi, 480p, 85 frames",
        "MochiTransformer3DModel",
        arguments.mochi,
        {"num_layers": 48},
        (15, 30, 53),
        text=256,
    ),
    "cosmos": Model(
        "Cosmos 2B, 480p",
        "CosmosTransformer3DModel",
        arguments.cosmos,
        {"num_layers": 28},
        (24, 30, 52),
        settings={"num_attention_heads": 16, "extra_pos_embed_type": None}
        | {"concat_padding_mask": False},
    ),
    "qwen": Model(
        f"Qwen-Image, {_SQUARE}",
        "QwenImageTransformer2DModel",
        arguments.qwen_image,
        {"num_layers": 60},
        _PICTURE,
    ),
    "qwen21": Model(
        f"Qwen-Image 2.1, {_SQUARE}",
        "QwenImage21Transformer2DModel",
        arguments.qwen_image_21,
        {"num_layers": 32},
        _PICTURE,
    ),
    "z-image": Model(
        f"Z-Image, {_SQUARE}",
        "ZImageTransformer2DModel",
        arguments.z_image,
        {"n_layers": 30},
        _PICTURE,
        tiny={"dim": 256, "n_heads": 2, "n_kv_heads": 2},
    ),
    "krea2": Model(
        f"Krea 2, {_SQUARE}",
        "Krea2Transformer2DModel",
        arguments.krea2,
        {"num_layers": 28},
        _PICTURE,
        tiny={"num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 64}
        | {"text_hidden_dim": 256, "text_intermediate_size": 64}
        | {"text_num_attention_heads": 2, "text_num_key_value_heads": 2},
    ),
}
