"""Cosmos Predict 1, 2 and 2.5, Transfer 2.5, and Cosmos 3."""

import math
from typing import Any

import torch

from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import Ranges, TokenLayout
from fovea.integrations._models._tokens import grid_of, marked


class Cosmos(Adapter):
    models = ("diffusers.CosmosTransformer3DModel",)
    noisiest = 1.0

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return ("self",) if name.endswith("attn1") else ("cross",)

    def _grid(self, inputs: Inputs) -> tuple[int, int, int]:
        return grid_of(inputs["hidden_states"].shape[2:], self.model.config.patch_size)

    def layout(self, inputs: Inputs) -> TokenLayout:
        grid = self._grid(inputs)
        return TokenLayout(math.prod(grid), grid)

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """The frames that a video continues from."""
        if (mask := inputs.get("condition_mask")) is None:
            return ()
        frames, rows, columns = self._grid(inputs)
        return marked(mask.reshape(len(mask), frames, -1).ne(0).any(2), rows * columns)

    def timestep(self, inputs: Inputs) -> float:
        """Predict 1, alone in having learned positions, is given EDM's log(sigma) / 4."""
        value = super().timestep(inputs)
        if self.model.config.extra_pos_embed_type != "learnable":
            return value
        return (1 + math.tanh(2 * value)) / 2  # sigma / (1 + sigma), as the later ones are given


class Cosmos3(Adapter):
    models = ("diffusers.Cosmos3OmniTransformer",)
    timestep_argument = "vision_timesteps"
    takes_mesh = False

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The text, which attends in a causal call of its own; the video; any sound or actions."""
        return TokenLayout(inputs["sequence_length"], sink=(0, inputs["und_len"]))

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """All but the frames that are being denoised."""
        is_kept = torch.ones(1, inputs["sequence_length"], dtype=torch.bool)
        is_kept[0, inputs["vision_mse_loss_indexes"].cpu()] = False
        return marked(is_kept)

    def timestep(self, inputs: Inputs) -> float:
        """When it infers the actions in a video, no frame has one."""
        given = (inputs.get(f"{kind}_timesteps") for kind in ("vision", "action", "sound"))
        first = next((each for each in given if each is not None and each.numel()), None)
        return super().timestep({self.timestep_argument: first})
