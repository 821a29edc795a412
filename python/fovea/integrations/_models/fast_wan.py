"""Wans that were trained with VSA."""

import re
from typing import Any

from fovea._sparse import Vsa
from fovea.integrations._diffusers import source_of
from fovea.integrations._models._gates import GatedAdapter
from fovea.integrations._processor import Gate

# FastVideo's checkpoints do not record the sparsity that they were trained with. These are each
# size's heads and layers, and that sparsity.
_SIZES = {"1.3B": ((12, 30), 0.8), "5B": ((24, 30), 0.8), "14B": ((40, 40), 0.9)}


class FastWan(GatedAdapter):
    """The part of Wan's adapter that is about such checkpoints."""

    blocks, self_attention = "blocks", "attn1"
    fingerprint = "scale_shift_table"

    def empty_gate(self, attn: Any) -> Gate:
        return Gate(attn.inner_dim, attn.inner_dim, device="meta")

    def released_method(self) -> Vsa:
        config, source = self.model.config, source_of(self.model)
        size = (config.num_attention_heads, config.num_layers)
        for name, (known, sparsity) in _SIZES.items():
            if size == known or re.search(rf"(?i)FastWan[^/]*-{re.escape(name)}", source):
                return Vsa(sparsity)
        raise ValueError(
            f"{self.name} has VSA gates, but is no FastWan 1.3B, 5B or 14B; give the sparsity "
            "that it was trained with, as in sparse: {algorithm: vsa, sparsity: 0.8}"
        )
