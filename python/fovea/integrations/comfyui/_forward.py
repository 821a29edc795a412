"""One forward of a model: the role, the layer and the tokens of each attention call in it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from fovea.config._policy import Place
from fovea.integrations._layout import TokenLayout
from fovea.integrations.comfyui._models import Video


class Call(NamedTuple):
    place: Place
    #: How many of this forward's calls had the place before it. The guard must tell them apart.
    turn: int
    keys: int
    layout: TokenLayout | None


class Forward:
    def __init__(self, video: Video | None = None, text: int = 0) -> None:
        self._video, self._text = video, text
        self._turns: Counter[Place] = Counter()
        #: That of the last main self-attention, as counted here.
        self._layer: int | None = None
        self._double_blocks = 0

    def call(self, options: Mapping[str, Any], queries: int, keys: int) -> Call:
        """ComfyUI does not say what a call is, so its sizes must."""
        video, layout = self._video, None
        if queries != keys:
            role = "cross"
        elif video and not video.fits(keys):
            role = video.side_role
        else:
            role, layout = "self", self._layout(options, keys)
            self._count_layer()
        place = Place(role, self._index(options))
        self._turns[place] += 1
        return Call(place, self._turns[place] - 1, keys, layout)

    def _layout(self, options: Mapping[str, Any], tokens: int) -> TokenLayout | None:
        if tokens == self._text:  # It may as well be attention to the prompt.
            return None
        if self._video:
            return self._video.layout(tokens)
        if (image := options.get("img_slice")) is not None and int(image[1]) == tokens:
            return TokenLayout(tokens, None, (0, int(image[0])))
        return None

    def _count_layer(self) -> None:
        self._layer = 0 if self._layer is None else self._layer + 1
        while self._video and self._layer in self._video.skipped:
            self._layer += 1

    def _index(self, options: Mapping[str, Any]) -> int | None:
        """The block's, if the model gives it. Single blocks count from 0 again."""
        index: int | None = options.get("block_index")
        if index is None:
            return self._layer
        if options.get("block_type") == "single":
            return self._double_blocks + index
        self._double_blocks = options.get("total_blocks", 0)
        return index
