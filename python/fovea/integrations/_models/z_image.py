"""Z-Image, with Turbo and Omni."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout
from fovea.integrations._models._tokens import grid_of

#: Each caption and image is filled up to a multiple of this, with learned tokens that are attended.
_MULTIPLE = 32


def _filled(tokens: int | None) -> int:
    """An absent image is all filling."""
    return _MULTIPLE if tokens is None else tokens + -tokens % _MULTIPLE


class ZImage(Adapter):
    models = ("diffusers.ZImageTransformer2DModel",)
    latents_argument, timestep_argument = "x", "t"
    noisiest, cleanest = 0.0, 1.0
    takes_mesh = False

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return ("self",) if name.startswith("layers.") else ("refiner",)

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The items of a batch may differ, so only what is image in all of them is left sparse."""
        starts, grids, lengths = zip(
            *(self._item(inputs, index) for index in range(len(inputs["x"]))), strict=True
        )
        start, tokens = max(starts), max(lengths)
        stop = min(first + math.prod(grid) for first, grid in zip(starts, grids, strict=True))
        if start:
            return TokenLayout(tokens, sink=(0, start), conditions=((stop, tokens),))
        return TokenLayout(tokens, grids[0] if len(set(grids)) == 1 else None, (stop, tokens))

    def _item(self, inputs: Inputs, index: int) -> tuple[int, tuple[int, int, int], int]:
        """Where its image starts, the image's grid, and how many tokens it has in all."""
        side = inputs.get("patch_size", 2)
        patch = (inputs.get("f_patch_size", 1), side, side)
        images, captions = inputs["x"][index], inputs["cap_feats"][index]
        if isinstance(images, Tensor):  # The image, and then its caption.
            grid = grid_of(images.shape[1:], patch)
            return 0, grid, _filled(math.prod(grid)) + _filled(len(captions))
        # Omni: the captions, the given images, the image, and SigLIP's view of the given ones.
        grids = [x if x is None else grid_of(x.shape[1:], patch) for x in images[:-1]]
        start = sum(_filled(len(x)) for x in captions)
        start += sum(_filled(grid and math.prod(grid)) for grid in grids)
        grid = grid_of(images[-1].shape[1:], patch)
        views = self._views(inputs["siglip_feats"], index)
        seen = sum(_filled(x if x is None else x.shape[0] * x.shape[1]) for x in views)
        return start, grid, start + _filled(math.prod(grid)) + seen

    def _views(self, features: Sequence[Any], index: int) -> Sequence[Tensor | None]:
        is_used = self.model.siglip_embedder is not None and features[0] is not None
        return features[index] if is_used else ()
