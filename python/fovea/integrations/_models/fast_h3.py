"""MiniMax H3s that were trained with VSA."""

from typing import Any

from fovea.integrations._models._gates import GatedAdapter
from fovea.integrations._processor import Gate


class FastH3(GatedAdapter):
    """The part of H3's adapter that is about such checkpoints."""

    blocks, self_attention = "transformer_blocks", "attn"
    fingerprint = "proj_out.bias"

    def empty_gate(self, attn: Any) -> Gate:
        return Gate(self.model.config.hidden_size, attn.inner_dim, bias=False, device="meta")
