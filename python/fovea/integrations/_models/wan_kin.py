"""The models that are built of Wan's blocks: VACE, Animate and SkyReels V2."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fovea.integrations._adapter import AttentionModule, Inputs, Shards
from fovea.integrations._layout import Ranges, TokenLayout
from fovea.integrations._models._tokens import marked
from fovea.integrations._models.wan import Wan, WanProcessor
from fovea.parallel import Mesh


class WanVace(Wan):
    models = ("diffusers.WanVACETransformer3DModel",)
    split_after = {**Wan.split_after, "vace_patch_embedding": 2}
    _blocks = r"(vace_)?blocks\.\d+\."

    def attention_modules(self) -> Iterator[AttentionModule]:
        """A control block is in the layer that it feeds, so the first of them is in layer 0."""
        fed = [*range(len(self.model.blocks)), *sorted(self.model.config.vace_layers)]
        for each in super().attention_modules():
            yield each if each.layer is None else replace(each, layer=fed[each.layer])

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """Reference images are frames whose control holds their latents, and zeros after those."""
        frames, rows, columns = self._grid(inputs)
        rest = inputs["control_hidden_states"][:, self.model.config.in_channels :, :frames]
        return marked(~rest.flatten(3).ne(0).any(3).any(1), rows * columns)

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        video, control = (inputs[f"{name}hidden_states"].shape[2:] for name in ("", "control_"))
        if control != video:
            raise NotImplementedError(
                f"the control's frames, height and width are {tuple(control)} and the video's are "
                f"{tuple(video)}, but a sharded sequence needs them equal; use the mesh's tp or cfg"
            )
        return super().split(inputs, mesh)


class WanAnimate(Wan):
    """Its face blocks keep their own processor, which rules out a mesh's axes other than cfg."""

    models = ("diffusers.WanAnimateTransformer3DModel",)

    def attention_modules(self) -> Iterator[AttentionModule]:
        """A face block is in the layer that it follows."""
        count, every = len(self.model.blocks), self.model.config.inject_face_latents_blocks
        for each in super().attention_modules():
            is_face = each.layer is not None and each.layer >= count
            yield replace(each, layer=((each.layer or 0) - count) * every) if is_face else each

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return ("cross",) if name.startswith("face_adapter.") else super().roles(name, module)

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The first frame is the character's picture."""
        frames, rows, columns = grid = self._grid(inputs)
        return TokenLayout(frames * rows * columns, grid, conditions=((0, rows * columns),))


class SkyReels(Wan):
    models = ("diffusers.SkyReelsV2Transformer3DModel",)
    processors = {"diffusers.SkyReelsV2AttnProcessor": WanProcessor}

    def _is_by_frame(self, inputs: Inputs) -> bool:
        """Under diffusion forcing each frame has its own schedule, and may see no later one."""
        is_causal = self.model.config.num_frame_per_block > 1
        return bool(inputs.get("enable_diffusion_forcing") or is_causal)

    def layout(self, inputs: Inputs) -> TokenLayout | None:
        return None if self._is_by_frame(inputs) else super().layout(inputs)

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        if self._is_by_frame(inputs):
            raise NotImplementedError(
                "SkyReels' diffusion forcing cannot run on a sharded sequence; "
                "use the mesh's tp or cfg"
            )
        return super().split(inputs, mesh)
