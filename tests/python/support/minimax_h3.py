"""A small MiniMax H3, with the real head size, packed and run by diffusers' own blocks."""

import copy
import functools
import json
from types import SimpleNamespace

import pytest
import torch

from .models import diffusers

if not hasattr(diffusers, "MiniMaxH3Transformer3DModel"):
    pytest.skip("this diffusers has no MiniMax H3", allow_module_level=True)

from diffusers.modular_pipelines.minimax_h3 import before_denoise, modular_blocks_minimax_h3

TEXT, AUDIO, GRID = 24, 14, (3, 7, 11)
_PATCH = (1, 2, 2)
_NAMES = ("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices")


@functools.cache
def _build(layers, seed):
    # The heads together are wider than the model, as in the real one.
    widths = {"hidden_size": 48, "ffn_dim": 32, "text_dim": 16, "freq_dim": 16}
    widths |= {"time_embed_hidden_dim": 16, "time_embed_dim": 16}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = diffusers.MiniMaxH3Transformer3DModel(
            num_attention_heads=2, num_layers=layers, num_refiner_layers=1, **widths
        )
        for module in model.modules():
            if isinstance(module, torch.nn.RMSNorm):
                torch.nn.init.uniform_(module.weight, 0.5, 2)
    return model.eval().requires_grad_(False)


def transformer(layers=2, seed=0):
    return copy.deepcopy(_build(layers, seed))


def _pack(grid, keyframes, references, text):
    frames, rows, columns = grid
    # A picture in the prompt has rows of text that are tagged as video.
    tags = torch.tensor([1] * (text - 6) + [0] * 4 + [1] * 2)
    sizes = (frames, 2 * rows, 2 * columns, AUDIO // 2, _PATCH, 2, 2, 0)
    if not references:
        step = before_denoise.MiniMaxH3PrepareLayoutStep
        return step.build_packed_sequence(tags, *sizes, keyframes)
    kinds, pictures, sounds = [], [], []
    for shape, sound in references:
        kind = "audio" if shape is None else "image" if shape[0] == 1 else "video"
        kinds.append(SimpleNamespace(kind=kind, has_audio=sound > 0))
        pictures += [torch.empty(1, 1, shape[0], 2 * shape[1], 2 * shape[2])] if shape else []
        sounds += [torch.empty(sound)] if sound else []
    step = before_denoise.MiniMaxH3Ref2VAPrepareLayoutStep
    return step.build_ref2va_packed_sequence(tags, kinds, pictures, sounds, *sizes)


def inputs(sigma=0.5, grid=GRID, *, keyframes=(), references=(), text=TEXT, device="cpu"):
    """A forward's arguments. Each reference is a grid, or None, and its rows of audio."""
    *tensors, fixed_video, fixed_audio = _pack(grid, keyframes, references, text)
    given = dict(zip(_NAMES, tensors, strict=True))
    video, audio = given["video_indices"], given["audio_indices"]
    times = (1 - sigma, 1 - sigma / 2, 0.999, 1.0)
    given["timestep"], given["timestep_indices"] = (
        before_denoise.MiniMaxH3SetTimestepsStep.build_row_timesteps(
            video, audio, fixed_video, fixed_audio, text, *times
        )
    )
    noise = functools.partial(torch.randn, 1, generator=torch.Generator().manual_seed(1))
    given["hidden_states"] = noise(len(video), 96)
    given["audio_hidden_states"] = noise(len(audio), 32)
    given["encoder_hidden_states"] = noise(text, 16)
    return {name: x.to(device) for name, x in given.items()} | {"return_dict": False}


def pipeline(model):
    """The modular pipeline from the prompt's embedding to the latents."""
    pipe = modular_blocks_minimax_h3.MiniMaxH3CoreDenoiseStep().init_pipeline()
    video, audio = (diffusers.MiniMaxH3Scheduler(shift) for shift in (12.0, 3.0))
    pipe.update_components(transformer=model, scheduler=video, audio_scheduler=audio)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, steps):
    """The shortest clip that it makes: 24 tokens of text, 414 of audio, and 37 frames of 8."""
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randn(1, TEXT, 16, generator=generator).to(pipe.transformer.device)
    return pipe(
        prompt_embeds=prompt,
        text_token_tags=torch.ones(TEXT, dtype=torch.long),
        height=64,
        width=128,
        num_frames=124,
        num_inference_steps=steps + 1,  # It counts the last noise level, 0, too.
        generator=generator,
        output="latents",
    )


def save_with_gates(folder, contract, subfolder="transformer"):
    """As FastVideo releases a checkpoint. Returns each layer's gate."""
    model, generator = transformer(), torch.Generator().manual_seed(2)
    for block in model.transformer_blocks:
        block.attn.to_gate_compress = torch.nn.Linear(48, 256, bias=False).requires_grad_(False)
        block.attn.to_gate_compress.weight.uniform_(-0.2, 0.2, generator=generator)
    model.save_pretrained(folder / subfolder, max_shard_size="300KB")
    if contract is not None:
        (folder / "fastvideo_inference.json").write_text(json.dumps(contract))
    return [block.attn.to_gate_compress.weight for block in model.transformer_blocks]


def load(folder, dtype=torch.float32, subfolder="transformer"):
    kind = diffusers.MiniMaxH3Transformer3DModel
    return kind.from_pretrained(folder, subfolder=subfolder, dtype=dtype).requires_grad_(False)
