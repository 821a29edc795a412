"""Wan 2.1 and 2.2, and ChronoEdit, which differs only in its positions."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from fovea.integrations._adapter import ClassName, Inputs, Shards, WeightCut, cut, even_shards
from fovea.integrations._layout import Ranges, TokenLayout
from fovea.integrations._models._gates import gates_of
from fovea.integrations._models._tokens import grid_of, held_clean
from fovea.integrations._models.fast_wan import FastWan
from fovea.integrations._processor import Operand, Processor, Rope, Stream, project_out, streams
from fovea.integrations._runtime.choice import NO_GATES
from fovea.parallel import Mesh

# Image-to-video puts its image tokens before exactly this many of text.
_TEXT_TOKENS = 512


class WanProcessor(Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        size = attn.inner_dim // attn.heads
        if encoder_hidden_states is not None:
            out = self._cross(attn, hidden_states, encoder_hidden_states, attention_mask, size)
            return project_out(attn, out)
        # The tables hold each angle twice. Packed, the kernel reads eight angles in one load.
        cos_sin = [table[..., ::2].contiguous() for table in rotary_emb or ()]
        rope = Rope(cos_sin[0], cos_sin[1]) if cos_sin else None
        q, k, v = streams(attn, hidden_states, "to_qkv", attn.norm_q, attn.norm_k, None)
        gates = gates_of(attn, hidden_states, size) if self.sites[0].is_gated else NO_GATES
        operands = Operand([q], size, rope), Operand([k], size, rope), Operand([v], size)
        return project_out(attn, self.attend(*operands, attention_mask, gates))

    def _cross(
        self, attn: Any, x: Tensor, context: Tensor, mask: Tensor | None, size: int
    ) -> Tensor:
        q = Operand([Stream(x, attn.to_q, attn.norm_q)], size).compute()
        text = context if attn.add_k_proj is None else context[:, -_TEXT_TOKENS:]
        k, v = streams(attn, text, "to_kv", attn.norm_k, None)
        out = self.attend(q, Operand([k], size), Operand([v], size), mask)
        if text.shape[1] == context.shape[1]:
            return out
        k, v = streams(attn, context[:, :-_TEXT_TOKENS], "to_added_kv", attn.norm_added_k, None)
        return out + self.attend(q, Operand([k], size), Operand([v], size), role="image")


class Wan(FastWan):
    models: ClassVar[tuple[ClassName, ...]] = (
        "diffusers.WanTransformer3DModel",
        "diffusers.ChronoEditTransformer3DModel",
    )
    processors = {"diffusers.WanAttnProcessor": WanProcessor}
    split_after = {"rope": 1, "patch_embedding": 2}
    gather_after = {"proj_out": "main"}
    #: How the names of the blocks' modules begin.
    _blocks = r"blocks\.\d+\."

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        if not module.is_cross_attention:
            return ("self",)
        return ("cross",) if module.add_k_proj is None else ("cross", "image")

    def _grid(self, inputs: Inputs) -> tuple[int, int, int]:
        return grid_of(inputs["hidden_states"].shape[2:], self.model.config.patch_size)

    def layout(self, inputs: Inputs) -> TokenLayout | None:
        grid = self._grid(inputs)
        return TokenLayout(math.prod(grid), grid)

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """Wan 2.2 5B's first frame. The other sizes are given their image as more channels."""
        return held_clean(inputs["timestep"])

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        lengths = even_shards(mesh, math.prod(self._grid(inputs)), "video")
        cut(inputs, mesh, lengths, {"timestep": 1})
        return {"main": lengths}

    def weight_cuts(self) -> Sequence[WeightCut]:
        attn = self._blocks + r"attn[12]\."
        return (
            WeightCut(attn + r"(to_[qkv]|add_[kv]_proj|to_gate_\w+|norm_(added_)?[qk])", "outputs"),
            WeightCut(attn + r"to_(added_)?kv", "outputs", (1, 1)),
            WeightCut(attn + r"to_qkv", "outputs", (1, 1, 1)),
            WeightCut(attn + r"to_out\.0", "inputs"),
            WeightCut(self._blocks + r"ffn\.net\.0\.proj", "outputs"),
            WeightCut(self._blocks + r"ffn\.net\.2", "inputs"),
        )
