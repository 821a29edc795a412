"""Mochi 1."""

import math
from collections.abc import Iterator
from dataclasses import replace

from fovea.integrations._adapter import Adapter, AttentionModule, Inputs
from fovea.integrations._layout import TokenLayout
from fovea.integrations._models._tokens import grid_of


class Mochi(Adapter):
    models = ("diffusers.MochiTransformer3DModel",)
    noisiest, cleanest = 0.0, 1000.0
    doubles_batch = True

    def attention_modules(self) -> Iterator[AttentionModule]:
        """Outside the blocks, one pools the text."""
        for each in super().attention_modules():
            yield replace(each, roles=("refiner",) if each.layer is None else ("self",))

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The video, and then the text. Each item of a batch attends alone, without its padding."""
        patch, text = self.model.config.patch_size, inputs["encoder_hidden_states"].shape[1]
        grid = grid_of(inputs["hidden_states"].shape[2:], (1, patch, patch))
        video = math.prod(grid)
        return TokenLayout(video + text, grid, sink=(video, video + text), droppable=text)
