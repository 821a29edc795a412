"""Wan 2.1 and 2.2."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from fovea.integrations._adapter import Adapter, Inputs, Shards, cut, even_shards
from fovea.integrations._models import wan_gates
from fovea.integrations._processor import (
    Operand,
    Processor,
    Rope,
    Stream,
    own_streams,
    project_out,
    streams,
)
from fovea.integrations._runtime.choice import NO_GATES
from fovea.integrations._runtime.site import Layout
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
        rope = rotary_emb and Rope(rotary_emb[0][..., ::2], rotary_emb[1][..., ::2])
        q, k, v = own_streams(attn, hidden_states)
        gates = wan_gates.apply(attn, hidden_states, size) if self.sites[0].is_gated else NO_GATES
        operands = Operand([q], size, rope), Operand([k], size, rope), Operand([v], size)
        return project_out(attn, self.attend(*operands, attention_mask, gates))

    def _cross(
        self, attn: Any, x: Tensor, context: Tensor, mask: Tensor | None, size: int
    ) -> Tensor:
        q = Operand([Stream(x, attn.to_q, attn.norm_q)], size).compute()
        text = context if attn.add_k_proj is None else context[:, -_TEXT_TOKENS:]
        k, v = streams(attn, text, ("to_k", "to_v"), "to_kv", (attn.norm_k, None))
        out = self.attend(q, Operand([k], size), Operand([v], size), mask)
        if text.shape[1] == context.shape[1]:
            return out
        image, names = context[:, :-_TEXT_TOKENS], ("add_k_proj", "add_v_proj")
        k, v = streams(attn, image, names, "to_added_kv", (attn.norm_added_k, None))
        return out + self.attend(q, Operand([k], size), Operand([v], size), site=1)


class Wan(Adapter):
    models = ("WanTransformer3DModel",)
    processors: ClassVar[Mapping[str, type[Processor]]] = {"WanAttnProcessor": WanProcessor}
    split_after: ClassVar[Mapping[str, int]] = {"rope": 1, "patch_embedding": 2}
    gather_after: ClassVar[Mapping[str, str]] = {"proj_out": "main"}

    def roles(self, name: str, attn: Any) -> tuple[str, ...]:
        if not attn.is_cross_attention:
            return ("self",)
        return ("cross",) if attn.add_k_proj is None else ("cross", "image")

    def layout(self, model: Any, inputs: Inputs, *, may_wait: bool) -> Layout:
        sides = zip(inputs["hidden_states"].shape[2:], model.config.patch_size, strict=True)
        frames, rows, columns = (side // patch for side, patch in sides)
        return Layout(math.prod((frames, rows, columns)), (frames, rows, columns))

    def split(self, model: Any, inputs: Inputs, mesh: Mesh) -> Shards:
        lengths = even_shards(mesh, self.layout(model, inputs, may_wait=False).tokens, "video")
        cut(inputs, mesh, lengths, {"timestep": 1})
        return {"main": lengths}
