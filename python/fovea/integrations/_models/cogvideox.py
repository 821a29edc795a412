"""CogVideoX 1.0 and 1.5."""

import math

from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout
from fovea.integrations._models._tokens import grid_of


class CogVideoX(Adapter):
    models = ("diffusers.CogVideoXTransformer3DModel",)
    doubles_batch = True

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The text, and then the video."""
        config, text = self.model.config, inputs["encoder_hidden_states"].shape[1]
        _, frames, _, height, width = inputs["hidden_states"].shape
        patch = (config.patch_size_t or 1, config.patch_size, config.patch_size)
        grid = grid_of((frames, height, width), patch)
        return TokenLayout(text + math.prod(grid), grid, sink=(0, text))
