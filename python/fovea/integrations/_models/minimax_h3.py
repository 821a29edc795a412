"""MiniMax H3, whose blocks attend over one sequence of text, conditions, audio and video."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fovea import _torch
from fovea.integrations._adapter import Inputs, Shards, WeightCut, even_shards
from fovea.integrations._layout import TokenLayout
from fovea.integrations._models._gates import gates_of
from fovea.integrations._models.fast_h3 import FastH3
from fovea.integrations._models.minimax_h3_packing import read_layout
from fovea.integrations._processor import Operand, Processor, Rope, project_out, streams
from fovea.integrations._runtime.choice import NO_GATES
from fovea.parallel import Mesh


class MiniMaxH3Processor(Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        size, rope = attn.head_dim, None
        if rotary_emb is not None:
            # The tables hold their angles twice over, and turn only a head's leading channels.
            cos, sin = (table[:, None, : table.shape[1] // 2] for table in rotary_emb)
            rope = Rope(cos, sin, is_split=True)
        q, k, v = streams(attn, hidden_states, "to_qkv", attn.norm_q, attn.norm_k, None)
        gates = gates_of(attn, hidden_states, size) if self.sites[0].is_gated else NO_GATES
        operands = Operand([q], size, rope), Operand([k], size, rope), Operand([v], size)
        return project_out(attn, self.attend(*operands, attention_mask, gates))


class MiniMaxH3(FastH3):
    models = ("diffusers.MiniMaxH3Transformer3DModel",)
    processors = {"diffusers.MiniMaxH3AttnProcessor": MiniMaxH3Processor}
    noisiest, cleanest = 0.0, 1.0
    # The index lists address the whole sequence, so it is cut only once it has been packed.
    split_before = {
        r"transformer_blocks\.\d+": {"hidden_states": 1, "adaln_indices": 0},
        "norm_out": {"timestep_indices": 0},
    }
    split_after = {"rope": 0}
    gather_after = {"proj_out": "main", "audio_proj_out": "main"}

    _last_layout: TokenLayout | None = None

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return ("refiner",) if name.startswith("token_refiner.") else ("self",)

    def layout(self, inputs: Inputs) -> TokenLayout | None:
        """It waits for the device once. In graph capture it cannot, and takes the warm-up's."""
        if _torch.can_wait():
            self._last_layout = read_layout(inputs)
        last = self._last_layout
        return last if last is not None and last.tokens == len(inputs["position_ids"]) else None

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        return {"main": even_shards(mesh, len(inputs["position_ids"]), "packed sequence")}

    def weight_cuts(self) -> Sequence[WeightCut]:
        block = r"(transformer_blocks|token_refiner\.refiner_blocks)\.\d+\."
        return (
            WeightCut(block + r"attn\.(to_[qkv]|to_gate_\w+)", "outputs"),
            WeightCut(block + r"attn\.to_qkv", "outputs", (1, 1, 1)),
            WeightCut(block + r"attn\.to_out\.0", "inputs"),
            WeightCut(block + r"ff\.net\.0\.proj", "outputs", (1, 1)),
            WeightCut(block + r"ff\.net\.2", "inputs"),
            # The modulation has two fifths of a block's weights, and only a few rows of output.
            WeightCut(block + r"adaln_proj\.linear", "gathered"),
        )
