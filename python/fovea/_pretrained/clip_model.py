"""A pretrained Hugging Face model that reads whole clips, and the pixels that it takes."""

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers.utils.hub import cached_file

from fovea import _display
from fovea._measure.problem import Grid, Problem
from fovea._pretrained import encoders, media
from fovea._pretrained.encoders import Size

_MAX_TOKENS = 2**18


class ClipModel:
    """Every clip is one item of the batch."""

    def __init__(self, name: str, config: Any, device: torch.device) -> None:
        self.name, self.config, self.device = name, config, device
        self.seen = getattr(config, "vision_config", config)
        # V-JEPA 2's positions are rotary, on a square of this side. The others have a table.
        self.is_rotary = hasattr(self.seen, "crop_size")
        side = self.seen.crop_size if self.is_rotary else self.seen.image_size
        self.size: Size = _pair(side)[::-1]
        self.frames = encoders.frames_per_clip(config) or 1
        depth = getattr(self.seen, "tubelet_size", 1)
        #: The frames, rows and columns of pixels in one token.
        self.tubelet = (depth, *_pair(self.seen.patch_size)) if isinstance(depth, int) else depth
        self.model = encoders.load_encoder(name, config, device)
        with encoders.loading(name):
            self.settings = _processor_settings(name)
        if not {"image_mean", "image_std"} <= self.settings.keys():
            raise ValueError(
                f"{name} has no video_preprocessor_config.json or preprocessor_config.json with "
                "image_mean and image_std, so the pixels that it expects are unknown"
            )

    def read(
        self, inputs: Sequence[Path], size: Size | None, tokens: int | None, frames: int | None
    ) -> tuple[list[Tensor], list[Path]]:
        """Each clip as [1, frames, 3, height, width], and the files that they came from."""
        frames = self._whole_tubelets(frames or self.frames)
        size = self._side(size, tokens, frames) if self.is_rotary else size
        own = frames == self.frames and size in (None, self.size) and not tokens
        if not (own or self.is_rotary):
            raise ValueError(
                f"{self.name} has positions only for {self.frames} frames of "
                f"{self.size[0]}x{self.size[1]}; leave out --frames, --size and --tokens"
            )
        if (count := math.prod(self._grid(frames, *(size or self.size)[::-1]))) > _MAX_TOKENS:
            raise ValueError(
                f"a clip would have {count:,} tokens, and the limit is {_MAX_TOKENS:,}; "
                "lower --frames or the size"
            )
        if self.is_rotary and size not in (None, self.size):
            assert size is not None
            self.seen.crop_size = size[0]  # Its layers read this once, when they are made.
            self.model = encoders.load_encoder(self.name, self.config, self.device)
        batch, clips = [], media.clips(inputs, frames)
        for files in clips:
            found = torch.stack([self._pixels(each, size) for each in media.read(files, frames)])
            if len(found) < frames:
                _display.note(f"repeating the {len(found)} frame(s) of {files[0]} to make {frames}")
            batch.append(found[torch.arange(frames) * len(found) // frames][None])
        return batch, [path for files in clips for path in files]

    def __call__(self, pixels: Tensor) -> None:
        parameters = inspect.signature(self.model.forward).parameters
        settings = {"skip_predictor": True} if "skip_predictor" in parameters else {}
        # Without tubelets, as in X-CLIP, a clip's frames are the encoder's batch.
        pixels = pixels if hasattr(self.seen, "tubelet_size") else pixels[0]
        self.model(pixels.to(self.device), **settings)

    def place(self, call: Problem, pixels: Tensor) -> Problem:
        _, frames, _, height, width = pixels.shape
        return encoders.place(call, self._grid(frames, height, width), self.model)

    def _grid(self, frames: int, height: int, width: int) -> Grid:
        return frames // self.tubelet[0], height // self.tubelet[1], width // self.tubelet[2]

    def _whole_tubelets(self, frames: int) -> int:
        depth: int = self.tubelet[0]
        if frames % depth:
            frames += -frames % depth
            _display.note(f"using {frames} frames, since a token spans {depth}")
        return frames

    def _side(self, size: Size | None, tokens: int | None, frames: int) -> Size | None:
        """The square of whole patches that `size` or `tokens` asks for."""
        patch = self.tubelet[1]
        if tokens:
            side = math.ceil(math.sqrt(tokens / (frames // self.tubelet[0]))) * patch
        elif size is None:
            return None
        elif size[0] != size[1]:
            raise ValueError(f"{self.name} has positions only for squares; give --size one side")
        elif (side := max(round(size[0] / patch), 1) * patch) != size[0]:
            _display.note(f"using {side}x{side}, a whole number of {patch}-pixel patches")
        return side, side

    def _pixels(self, picture: Image.Image, size: Size | None) -> Tensor:
        """`picture` scaled and cropped to `size`, or as the model's processor would do it."""
        settings, stored = self.settings, self.settings.get("size")
        resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
        stored = {"shortest_edge": stored} if isinstance(stored, int) else stored or {}
        if size:
            picture = ImageOps.fit(picture, size, resample)
        elif "height" in stored:
            picture = picture.resize((stored["width"], stored["height"]), resample)
        else:
            edge = stored.get("shortest_edge", max(self.size))
            width, height = (side * edge // min(picture.size) for side in picture.size)
            picture = picture.resize((width, height), resample)
        width, height = size or self.size
        left, top = (picture.width - width) // 2, (picture.height - height) // 2
        pixels = torch.from_numpy(np.array(picture.crop((left, top, left + width, top + height))))
        # ViViT alone maps the levels to -1 to 1 first.
        offset = settings.get("offset", self.config.model_type == "vivit")
        if settings.get("do_rescale", True):
            pixels = pixels * settings.get("rescale_factor", (1 + offset) / 255) - float(offset)
        if settings.get("do_normalize", True):
            mean, deviation = (torch.tensor(settings[key]) for key in ("image_mean", "image_std"))
            pixels = (pixels - mean) / deviation
        return pixels.float().permute(2, 0, 1)


def _processor_settings(name: str) -> Mapping[str, Any]:
    """The settings alone, since transformers' video processors demand torchvision."""
    for kind in ("video_preprocessor", "preprocessor", "processor"):
        file = cached_file(name, f"{kind}_config.json", _raise_exceptions_for_missing_entries=False)
        if file is not None:
            stored = json.loads(Path(file).read_bytes())
            return dict(stored.get("video_processor", stored.get("image_processor", stored)))
    return {}


def _pair(sides: int | Sequence[int]) -> tuple[int, int]:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[1])
