"""HunyuanVideo, its Framepack, and HunyuanVideo 1.5."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout
from fovea.integrations._models._tokens import grid_of
from fovea.integrations._processor import Operand, Processor, Rope, Stream, project_out

Tables = tuple[Tensor, Tensor] | None

#: Framepack's earlier frames, and the patch that each kind is cut into.
_HISTORY = {"latents_history_4x": (4, 8, 8), "latents_history_2x": (2, 4, 4)}
_CLEAN_PATCH = (1, 2, 2)


class HunyuanProcessor(Processor):
    """The video and then the text, which in a single block has the video's weights."""

    def key_mask(self, mask: Tensor | None, video: int) -> Tensor | None:
        return mask

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Tables = None,
    ) -> tuple[Tensor, Tensor]:
        video, text = hidden_states.shape[1], encoder_hidden_states.shape[1]
        own = added = ((attn.to_q, attn.norm_q), (attn.to_k, attn.norm_k), (attn.to_v, None))
        if is_double := attn.add_q_proj is not None:
            added = (
                (attn.add_q_proj, attn.norm_added_q),
                (attn.add_k_proj, attn.norm_added_k),
                (attn.add_v_proj, None),
            )
        q, k, v = (
            [Stream(hidden_states, *first), Stream(encoder_hidden_states, *second)]
            for first, second in zip(own, added, strict=True)
        )
        size, rope = attn.inner_dim // attn.heads, _rope(image_rotary_emb, text)
        operands = Operand(q, size, rope), Operand(k, size, rope), Operand(v, size)
        out = self.attend(*operands, self.key_mask(attention_mask, video))
        picture, words = out[:, :video], out[:, video:]
        if not is_double:
            return picture, words
        return project_out(attn, picture.contiguous()), attn.to_add_out(words.contiguous())


class Hunyuan15Processor(HunyuanProcessor):
    def key_mask(self, mask: Tensor | None, video: int) -> Tensor | None:
        """The stock one spells out an [S,S] mask, which differs only in rows that nothing reads."""
        return None if mask is None else pad(mask.bool(), (video, 0), value=True)[:, None, None]


def _rope(tables: Tables, text: int) -> Rope | None:
    """The text is turned by no angle."""
    if tables is None:
        return None
    cos, sin = (table[:, ::2] for table in tables)
    return Rope(pad(cos, (0, 0, 0, text), value=1)[:, None], pad(sin, (0, 0, 0, text))[:, None])


class HunyuanVideo(Adapter):
    models = ("diffusers.HunyuanVideoTransformer3DModel",)
    processors = {
        "diffusers.HunyuanVideoAttnProcessor2_0": HunyuanProcessor,
        "diffusers.HunyuanVideo15AttnProcessor2_0": Hunyuan15Processor,
    }
    #: The arguments whose tokens follow the video's.
    _prompts: tuple[str, ...] = ("encoder_hidden_states",)

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return ("refiner",) if name.startswith("context_embedder.") else ("self",)

    def _sizes(self, inputs: Inputs) -> tuple[tuple[int, int, int], int]:
        """The video's grid, and how many tokens follow it."""
        config = self.model.config
        patch = (config.patch_size_t, config.patch_size, config.patch_size)
        prompt = sum(inputs[name].shape[1] for name in self._prompts)
        return grid_of(inputs["hidden_states"].shape[2:], patch), prompt

    def layout(self, inputs: Inputs) -> TokenLayout:
        grid, prompt = self._sizes(inputs)
        video = math.prod(grid)
        has_image = self.model.config.get("image_condition_type") == "token_replace"
        first_frame = ((0, grid[1] * grid[2]),) if has_image else ()
        return TokenLayout(video + prompt, grid, (video, video + prompt), first_frame)


class HunyuanVideo15(HunyuanVideo):
    models = ("diffusers.HunyuanVideo15Transformer3DModel",)
    _prompts = ("image_embeds", "encoder_hidden_states_2", "encoder_hidden_states")


class Framepack(HunyuanVideo):
    models = ("diffusers.HunyuanVideoFramepackTransformer3DModel",)
    _prompts = ("image_embeds", "encoder_hidden_states")

    def layout(self, inputs: Inputs) -> TokenLayout:
        """Earlier frames come first. A batch of one drops its text's padding."""
        grid, prompt = self._sizes(inputs)
        history = math.prod(grid_of(inputs["latents_clean"].shape[2:], _CLEAN_PATCH))
        for name, patch in _HISTORY.items():  # These are padded to whole patches.
            sides = zip(inputs[name].shape[2:], patch, strict=True)
            history += math.prod(math.ceil(side / size) for side, size in sides)
        frames, text = history + math.prod(grid), inputs["encoder_hidden_states"].shape[1]
        tokens = frames + prompt
        return TokenLayout(tokens, None, (frames, tokens), ((0, history),), droppable=text)
