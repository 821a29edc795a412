"""FLUX.1 and FLUX.2."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fovea.integrations._adapter import Adapter, Inputs, Shards, WeightCut, cut, even_shards
from fovea.integrations._layout import Ranges, TokenLayout
from fovea.integrations._models._tokens import marked
from fovea.integrations._processor import Operand, Processor, Rope, Stream, project_out, streams
from fovea.parallel import Mesh

Tables = tuple[Tensor, Tensor] | None

_BLOCK = r"(single_)?transformer_blocks\.\d+\."
_ATTENTION_CUTS = (
    WeightCut(_BLOCK + r"attn\.(to_[qkv]|add_[qkv]_proj)", "outputs"),
    WeightCut(_BLOCK + r"attn\.to_(added_)?qkv", "outputs", (1, 1, 1)),
    WeightCut(_BLOCK + r"attn\.(to_out\.0|to_add_out)", "inputs"),
)


def _operands(
    attn: Any, tables: Tables, *sources: Sequence[Stream]
) -> tuple[Operand, Operand, Operand]:
    rope = tables and Rope(tables[0][:, None, ::2], tables[1][:, None, ::2])
    q, k, v = ([source[index] for source in sources] for index in range(3))
    size = attn.head_dim
    return Operand(q, size, rope), Operand(k, size, rope), Operand(v, size)


class JointProcessor(Processor):
    """Text and image, each with its own weights; or FLUX.1's single blocks, which join them."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Tables = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        image = streams(attn, hidden_states, "to_qkv", attn.norm_q, attn.norm_k, None)
        if encoder_hidden_states is None:
            out = self.attend(*_operands(attn, image_rotary_emb, image), attention_mask)
            return project_out(attn, out) if hasattr(attn, "to_out") else out
        norms = (attn.norm_added_q, attn.norm_added_k, None)
        text = streams(attn, encoder_hidden_states, "to_added_qkv", *norms)
        out = self.attend(*_operands(attn, image_rotary_emb, text, image), attention_mask)
        count = encoder_hidden_states.shape[1]
        words, picture = out[:, :count].contiguous(), out[:, count:].contiguous()
        return project_out(attn, picture), attn.to_add_out(words)


class PackedProcessor(Processor):
    """FLUX.2's single blocks, whose one projection also feeds the MLP."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Tables = None,
    ) -> Tensor:
        packed = attn.to_qkv_mlp_proj(hidden_states)
        # As a share, since tensor parallelism narrows every part alike.
        whole = 3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor
        width = packed.shape[-1] * attn.inner_dim // whole
        q, k, v, mlp = packed.split([width, width, width, packed.shape[-1] - 3 * width], -1)
        source = [Stream(q, None, attn.norm_q), Stream(k, None, attn.norm_k), Stream(v)]
        out = self.attend(*_operands(attn, image_rotary_emb, source), attention_mask)
        result: Tensor = attn.to_out(torch.cat((out, attn.mlp_act_fn(mlp)), -1))
        return result


class Flux(Adapter):
    models = ("diffusers.FluxTransformer2DModel",)
    processors: ClassVar[Mapping[Any, type[Processor]]] = {
        "diffusers.FluxAttnProcessor": JointProcessor
    }
    noisiest = 1.0
    gather_after = {"proj_out": "image"}

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        """An IP-Adapter's processor also attends to its image."""
        return ("self",) if self._replacement(module) else ("self", "cross")

    def layout(self, inputs: Inputs) -> TokenLayout:
        text, image = inputs["encoder_hidden_states"].shape[1], inputs["hidden_states"].shape[1]
        return TokenLayout(text + image, sink=(0, text))

    def read_grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        ids = inputs["img_ids"].flatten(0, -2)
        rows, columns = (int(side) + 1 for side in ids[:, 1:3].amax(0).tolist())
        # Reference images add tokens of their own, which lie on no common grid.
        return (1, rows, columns) if rows * columns == inputs["hidden_states"].shape[1] else None

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """Reference images, which their ids set apart along the first axis."""
        ids, text = inputs["img_ids"], inputs["encoder_hidden_states"].shape[1]
        return marked(ids[..., 0].reshape(-1, ids.shape[-2]) != 0, start=text)

    def load_gates(self) -> Mapping[tuple[nn.Module, str], nn.Module]:
        raise ValueError(
            "sparse is a method that the weights must have been trained with, and fovea knows of "
            "no such FLUX; use clustered, which needs no training"
        )

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        """Cuts text and image as one sequence. That keeps its order, which masks and SOL need."""
        count = inputs["encoder_hidden_states"].shape[1]
        lengths = even_shards(mesh, count + inputs["hidden_states"].shape[1], "picture")
        ends = [min(end, count) for end in itertools.accumulate(lengths, initial=0)]
        text = tuple(stop - start for start, stop in itertools.pairwise(ends))
        image = tuple(both - own for both, own in zip(lengths, text, strict=True))
        cut(inputs, mesh, text, {"encoder_hidden_states": 1, "txt_ids": -2})
        cut(inputs, mesh, image, {"hidden_states": 1, "img_ids": -2})
        for name in ("controlnet_block_samples", "controlnet_single_block_samples"):
            if inputs.get(name) is not None:
                inputs[name] = [mesh.shard(x, image) for x in inputs[name]]
        return {"main": lengths, "image": image}

    def weight_cuts(self) -> Sequence[WeightCut]:
        return (
            *_ATTENTION_CUTS,
            WeightCut(_BLOCK + r"(ff\w*\.net\.0\.proj|proj_mlp)", "outputs"),
            WeightCut(_BLOCK + r"ff\w*\.net\.2", "inputs"),
            # A single block projects the heads together with an MLP that is four times as wide.
            WeightCut(_BLOCK + r"proj_out", "inputs", (1, 4)),
        )


class Flux2(Flux):
    models = ("diffusers.Flux2Transformer2DModel",)
    processors = {
        "diffusers.Flux2AttnProcessor": JointProcessor,
        "diffusers.Flux2ParallelSelfAttnProcessor": PackedProcessor,
    }

    def weight_cuts(self) -> Sequence[WeightCut]:
        heads = self.model.inner_dim
        mlp = int(heads * self.model.config.mlp_ratio)
        # The MLPs are gated, and so pack two parts.
        return (
            *_ATTENTION_CUTS,
            WeightCut(_BLOCK + r"ff\w*\.linear_in", "outputs", (1, 1)),
            WeightCut(_BLOCK + r"ff\w*\.linear_out", "inputs"),
            WeightCut(
                _BLOCK + r"attn\.to_qkv_mlp_proj", "outputs", (heads, heads, heads, mlp, mlp)
            ),
            WeightCut(r"single_transformer_blocks\.\d+\.attn\.to_out", "inputs", (heads, mlp)),
        )
