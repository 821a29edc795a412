"""Qwen-Image, with its editing and layered models, and Qwen-Image 2.1."""

import math
from typing import Any

from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout

#: In Qwen-Image 2.1's `img_mask`, each of an image's places stands for this many tokens.
_TOKENS_PER_PLACE = 4


def _images(inputs: Inputs) -> list[Any]:
    """Each image's grid. The models read those of a batch's first item, which may have one."""
    shapes = inputs["img_shapes"]
    first = shapes[0] if isinstance(shapes, list) else shapes
    return first if isinstance(first, list) else [first]


class QwenImage(Adapter):
    models = ("diffusers.QwenImageTransformer2DModel",)
    noisiest = 1.0

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The text, the image or its layers, and then the images that it is made from."""
        text, images = inputs["encoder_hidden_states"].shape[1], _images(inputs)
        tokens = text + inputs["hidden_states"].shape[1]
        if len(images) == 1:
            return TokenLayout(tokens, images[0], sink=(0, text))
        made = images[:-1] if self.model.config.use_layer3d_rope else images[:1]
        given = (text + sum(map(math.prod, made)), tokens)
        return TokenLayout(tokens, sink=(0, text), conditions=(given,))


class QwenImage21(Adapter):
    models = ("diffusers.QwenImage21Transformer2DModel",)
    noisiest = 1.0
    takes_mesh = False

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The text with any images in it, which attend in causal calls or are cached; the image."""
        pixels, grid = inputs["hidden_states"].shape[1], _images(inputs)[-1]
        tokens = inputs["img_mask"].shape[1] - pixels // _TOKENS_PER_PLACE + pixels
        return TokenLayout(tokens, grid, sink=(0, tokens - math.prod(grid)))
