"""A pretrained Hugging Face image model, and the pixels that it takes."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

# From its own module, since the top-level name demands torchvision and Pillow is enough.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from fovea import _display
from fovea._measure.problem import Problem
from fovea._pretrained import encoders, media
from fovea._pretrained.encoders import Size

_FRAMES = 4


class VisionModel:
    """Every picture or frame is one item of the batch."""

    def __init__(self, name: str, config: Any, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.model = encoders.load_encoder(name, config, device)
        with encoders.loading(name):
            self.processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        self._resized = False

    def read(
        self, inputs: Sequence[Path], size: Size | None, tokens: int | None, frames: int | None
    ) -> tuple[list[Tensor], list[Path]]:
        """The pixels of each item of the batch, and the files that they came from."""
        files = media.find(inputs, frames or _FRAMES)
        pictures = list(media.read(files, frames or _FRAMES))
        if tokens:
            size = self._size_for_tokens(tokens, pictures[0].size)
        elif size:
            size = self._whole_patches(size)
        self._resized = size is not None
        batch = [self._pixels(picture, size) for picture in pictures]
        if len({pixels.shape for pixels in batch}) > 1:
            raise ValueError(
                f"{self.name} leaves the pictures in different sizes; choose one with --size"
            )
        return batch, files

    def __call__(self, pixels: Tensor) -> None:
        # Some models always fit their position embeddings to the input; others must be asked.
        ask = self._resized and (
            "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
            or hasattr(getattr(self.model, "embeddings", None), "interpolate_pos_encoding")
        )
        settings = {"interpolate_pos_encoding": True} if ask else {}
        self.model(pixel_values=pixels.to(self.device), **settings)

    def place(self, call: Problem, pixels: Tensor) -> Problem:
        patch = self._patch()
        if patch is None:
            return call
        rows, columns = (side // patch for side in pixels.shape[-2:])
        return encoders.place(call, (1, rows, columns), self.model)

    def _size_for_tokens(self, tokens: int, like: Size) -> Size:
        """A size of at least `tokens` patches, in about the proportions of `like`."""
        patch = self._patch()
        if patch is None:
            raise ValueError(f"--tokens needs a patch size, and {self.name} has none; use --size")
        rows = min(max(round(math.sqrt(tokens * like[1] / like[0])), 1), tokens)
        return math.ceil(tokens / rows) * patch, rows * patch

    def _whole_patches(self, size: Size) -> Size:
        patch = self._patch() or 1
        width, height = (max(round(side / patch), 1) * patch for side in size)
        if (width, height) != size:
            _display.note(f"using {width}x{height}, a whole number of {patch}-pixel patches")
        return width, height

    def _pixels(self, picture: Image.Image, size: Size | None) -> Tensor:
        """`picture` scaled and cropped to `size`, or to the model's own, and normalised."""
        settings = {}
        if size:
            picture = ImageOps.fit(picture, size, Image.Resampling.BICUBIC)
            settings = {"do_resize": False, "do_center_crop": False}
        pixels: Tensor = self.processor(picture, return_tensors="pt", **settings)["pixel_values"]
        return pixels

    def _patch(self) -> int | None:
        patch = getattr(self.model.config, "patch_size", None)
        return patch if isinstance(patch, int) else None
