"""LTX-2, with its video and audio streams."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fovea.integrations._adapter import Adapter, Inputs, Shards, WeightCut, cut, even_shards
from fovea.integrations._layout import Ranges, TokenLayout
from fovea.integrations._models._tokens import held_clean
from fovea.integrations._processor import Operand, Processor, Rope, Stream, project_out
from fovea.parallel import Mesh

Tables = tuple[Tensor, Tensor] | None

_ROLES = {
    "attn1": "self",
    "attn2": "cross",
    "audio_attn1": "audio_self",
    "audio_attn2": "audio_cross",
    "audio_to_video_attn": "audio_to_video",
    "video_to_audio_attn": "video_to_audio",
}


def _rope(attn: Any, tables: Tables, share: tuple[int, int]) -> Rope | None:
    if tables is None:
        return None
    is_split = attn.rope_type == "split"
    if is_split and tables[0].shape[1] != attn.heads:
        raise NotImplementedError(
            f"the RoPE tables have {tables[0].shape[1]} heads and the attention has {attn.heads}; "
            "with a mesh, use an LTX-2 with as many audio heads as video heads"
        )
    # [B,H,S,D/2], or [B,S,H*D] with each value twice.
    cos, sin = (
        t.transpose(1, 2) if is_split else t[..., ::2].unflatten(-1, (attn.heads, -1))
        for t in tables
    )
    rank, ranks = share
    cos, sin = (t.chunk(ranks, 2)[rank] for t in (cos, sin))
    return Rope(cos, sin, is_split)


class Ltx2Processor(Processor):
    def can_fuse(self, attn: Any, tensors: list[Tensor]) -> bool:
        """Split tables, [B,H,S,D/2], for other heads would pair the channels of two heads."""
        tables = [x for x in tensors if x.dim() == 4 and attn.rope_type == "split"]
        return all(x.shape[1] == attn.heads for x in tables) and super().can_fuse(attn, tensors)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Tables = None,
        key_rotary_emb: Tables = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> Tensor:
        x, size, mask = hidden_states, attn.head_dim, attention_mask
        context = x if encoder_hidden_states is None else encoder_hidden_states
        if all_perturbed is None and perturbation_mask is not None:
            all_perturbed = not perturbation_mask.any()
        if mask is not None and mask.dim() == 3:
            # The stock processor copies it for each head, which hides that it masks keys alone.
            mask = mask.unflatten(0, (x.shape[0], -1))
        # Guidance can put the values in the place of attention, for some of the batch or for all.
        if all_perturbed:
            out = attn.to_v(context)
        else:
            query_rope = _rope(attn, query_rotary_emb, self.share)
            key_rope = _rope(attn, key_rotary_emb or query_rotary_emb, self.share)
            q = Operand([Stream(x, attn.to_q, attn.norm_q)], size, query_rope)
            k = Operand([Stream(context, attn.to_k, attn.norm_k)], size, key_rope)
            v = Operand([Stream(context, attn.to_v)], size)
            if perturbation_mask is None:
                out = self.attend(q, k, v, mask)
            else:
                value = v.compute()
                out = self.attend(q, k, value, mask)
                out = torch.lerp(value.flatten(2), out, perturbation_mask)
        if attn.to_gate_logits is not None:
            gates = 2 * attn.to_gate_logits(x).sigmoid()
            out = (out.unflatten(-1, (-1, size)) * gates[..., None]).flatten(2)
        return project_out(attn, out)


class Ltx2(Adapter):
    models = ("diffusers.LTX2VideoTransformer3DModel",)
    processors = {
        "diffusers.LTX2AudioVideoAttnProcessor": Ltx2Processor,
        "diffusers.LTX2PerturbedAttnProcessor": Ltx2Processor,
    }
    doubles_batch = True
    exchanged = {
        "self": ("main", "main"),
        "audio_self": ("audio", "audio"),
        "audio_to_video": ("main", "audio"),
        "video_to_audio": ("audio", "main"),
    }
    gather_after = {"proj_out": "main", "audio_proj_out": "audio"}

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return (_ROLES[name.rpartition(".")[2]],)

    def layout(self, inputs: Inputs) -> TokenLayout:
        tokens, config = inputs["hidden_states"].shape[1], self.model.config
        frames = (inputs.get("num_frames") or 0) // config.patch_size_t
        rows, columns = (
            (inputs.get(side) or 0) // config.patch_size for side in ("height", "width")
        )
        # Conditioning can append tokens to those of the grid.
        grid = (frames, rows, columns)
        return TokenLayout(tokens, grid if math.prod(grid) == tokens else None)

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """A first frame, keyframes and reference videos."""
        return held_clean(inputs["timestep"])

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        batch, tokens, _ = inputs["hidden_states"].shape
        video = even_shards(mesh, tokens, "video")
        audio = even_shards(mesh, inputs["audio_hidden_states"].shape[1], "audio")
        # The model would make them for the whole sequence.
        model, device = self.model, inputs["hidden_states"].device
        if inputs.get("video_coords") is None:
            sizes = (inputs["num_frames"], inputs["height"], inputs["width"])
            rate = {"fps": inputs["fps"]} if "fps" in inputs else {}
            inputs["video_coords"] = model.rope.prepare_video_coords(batch, *sizes, device, **rate)
        if inputs.get("audio_coords") is None:
            frames = inputs["audio_num_frames"]
            inputs["audio_coords"] = model.audio_rope.prepare_audio_coords(batch, frames, device)
        axes = {"hidden_states": 1, "timestep": 1, "video_coords": 2, "video_keyframes_mask": 1}
        cut(inputs, mesh, video, axes)
        cut(inputs, mesh, audio, {"audio_hidden_states": 1, "audio_timestep": 1, "audio_coords": 2})
        return {"main": video, "audio": audio}

    def weight_cuts(self) -> Sequence[WeightCut]:
        attn = rf"transformer_blocks\.\d+\.({'|'.join(_ROLES)})\."
        mlp = r"transformer_blocks\.\d+\.(audio_)?ff\.net\."
        is_gated = self.model.config.activation_fn in ("geglu", "swiglu")
        return (
            WeightCut(attn + r"(to_[qkv]|to_gate_logits|norm_[qk])", "outputs"),
            WeightCut(attn + r"to_kv", "outputs", (1, 1)),
            WeightCut(attn + r"to_qkv", "outputs", (1, 1, 1)),
            WeightCut(attn + r"to_out\.0", "inputs"),
            WeightCut(mlp + r"0\.proj", "outputs", (1, 1) if is_gated else (1,)),
            WeightCut(mlp + r"2", "inputs"),
        )
