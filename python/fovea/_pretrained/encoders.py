"""Pretrained Hugging Face models of pictures or of clips, and the pixels that they take."""

import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedConfig

# From its own module, since the top-level name demands torchvision and Pillow is enough.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import logging
from transformers.utils.hub import cached_file

from fovea import _display
from fovea._measure.problem import Grid, Problem
from fovea._pretrained import check_name, media
from fovea.integrations import _diffusers

Size = tuple[int, int]

_DEFAULT_FRAMES = 4
_MAX_CLIP_TOKENS = 2**18
#: The parameters that models put, as tokens, in front of the patches.
_LEADING_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
#: What a failure to load means, by a word in its message.
_CAUSES = {
    "trust_remote_code": "needs its own code, which fovea never runs",
    "scaled_dot_product_attention": "does not use PyTorch's attention function",
}
_SUGGESTION = "use an image or video model for transformers, such as facebook/dinov2-small"


def load(name: str, device: torch.device) -> "Encoder":
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    check_name(name, "model")
    with _loading(name):
        is_part = _diffusers.is_its_config(PreTrainedConfig.get_config_dict(name)[0])
        config = None if is_part else AutoConfig.from_pretrained(name, trust_remote_code=False)
    if is_part:
        raise NotImplementedError(f"{name} is a part of a diffusers pipeline; name the whole one")
    seen = getattr(config, "vision_config", config)
    if not (hasattr(seen, "patch_size") or hasattr(seen, "num_channels")):
        raise NotImplementedError(f"{name} takes neither pictures nor clips; {_SUGGESTION}")
    if frames := getattr(seen, "frames_per_clip", getattr(seen, "num_frames", None)):
        return ClipModel(name, config, device, frames)
    return VisionModel(name, config, device)


def _load_weights(name: str, config: Any, device: torch.device) -> Any:
    """In float32 on every device, so that a capture does not depend on where it was made."""
    with _loading(name):
        model, found = AutoModel.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            attn_implementation="sdpa",
            trust_remote_code=False,
            output_loading_info=True,
        )
    # A pooler or a predictor runs after the encoder, and classifiers are saved without one.
    unused = ("pooler", "predictor")
    if missing := sorted(k for k in found["missing_keys"] if not any(u in k for u in unused)):
        raise ValueError(
            f"{name} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "so its activations would be random; use a complete checkpoint"
        )
    return getattr(model, "vision_model", model).to(device).eval()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each kind of damaged file has its own exception.
        causes = (cause for sign, cause in _CAUSES.items() if sign in str(error))
        if cause := next(causes, None):
            raise ValueError(f"{name} {cause}; {_SUGGESTION}") from error
        raise ValueError(f"cannot load the model {name}: {error}") from error


class VisionModel:
    """Every picture or frame is one item of the batch."""

    def __init__(self, name: str, config: Any, device: torch.device) -> None:
        self.name, self.device = name, device
        self.model = _load_weights(name, config, device)
        with _loading(name):
            self.processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        patch = getattr(self.model.config, "patch_size", None)
        self.patch = patch if isinstance(patch, int) else None
        self._resized = False

    def read(
        self, inputs: Sequence[Path], size: Size | None, tokens: int | None, frames: int | None
    ) -> tuple[list[Tensor], list[Path]]:
        """The pixels of each item of the batch, and the files that they came from."""
        files = media.find(inputs, frames or _DEFAULT_FRAMES)
        pictures = list(media.read(files, frames or _DEFAULT_FRAMES))
        if tokens:
            size = self._size_for_tokens(tokens, pictures[0].size)
        elif size:
            size = _whole_patches(size, self.patch or 1)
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

    def grid(self, pixels: Tensor) -> Grid | None:
        height, width = pixels.shape[-2:]
        return (1, height // self.patch, width // self.patch) if self.patch else None

    def _size_for_tokens(self, tokens: int, like: Size) -> Size:
        """A size of at least `tokens` patches, in about the proportions of `like`."""
        if self.patch is None:
            raise ValueError(f"--tokens needs a patch size, and {self.name} has none; use --size")
        rows = min(max(round(math.sqrt(tokens * like[1] / like[0])), 1), tokens)
        return math.ceil(tokens / rows) * self.patch, rows * self.patch

    def _pixels(self, picture: Image.Image, size: Size | None) -> Tensor:
        """`picture` scaled and cropped to `size`, or to the model's own, and normalised."""
        settings = {}
        if size:
            picture = ImageOps.fit(picture, size, Image.Resampling.BICUBIC)
            settings = {"do_resize": False, "do_center_crop": False}
        pixels: Tensor = self.processor(picture, return_tensors="pt", **settings)["pixel_values"]
        return pixels


class ClipModel:
    """Every clip is one item of the batch."""

    def __init__(self, name: str, config: Any, device: torch.device, frames: int) -> None:
        self.name, self.config, self.device, self.frames = name, config, device, frames
        self.seen = getattr(config, "vision_config", config)
        # V-JEPA 2's positions are rotary, on a square of this side. The others have a table.
        self.is_rotary = hasattr(self.seen, "crop_size")
        side = self.seen.crop_size if self.is_rotary else self.seen.image_size
        self.size: Size = _pair(side)[::-1]
        depth = getattr(self.seen, "tubelet_size", 1)
        #: The frames, rows and columns of pixels in one token.
        self.tubelet = (depth, *_pair(self.seen.patch_size)) if isinstance(depth, int) else depth
        self.model = _load_weights(name, config, device)
        with _loading(name):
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
        frames, depth = frames or self.frames, self.tubelet[0]
        if frames % depth:
            frames += -frames % depth
            _display.note(f"using {frames} frames, since a token spans {depth}")
        size = self._side(size, tokens, frames) if self.is_rotary else size
        own = frames == self.frames and size in (None, self.size) and not tokens
        if not (own or self.is_rotary):
            raise ValueError(
                f"{self.name} has positions only for {self.frames} frames of "
                f"{self.size[0]}x{self.size[1]}; leave out --frames, --size and --tokens"
            )
        count = frames * math.prod(size or self.size) // math.prod(self.tubelet)
        if count > _MAX_CLIP_TOKENS:
            raise ValueError(
                f"a clip would have {count:,} tokens, and the limit is {_MAX_CLIP_TOKENS:,}; "
                "lower --frames or the size"
            )
        if self.is_rotary and size and size != self.size:
            self.seen.crop_size = size[0]  # Its layers read this once, when they are made.
            self.model = _load_weights(self.name, self.config, self.device)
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

    def grid(self, pixels: Tensor) -> Grid:
        _, frames, _, height, width = pixels.shape
        return frames // self.tubelet[0], height // self.tubelet[1], width // self.tubelet[2]

    def _side(self, size: Size | None, tokens: int | None, frames: int) -> Size | None:
        """The square of whole patches that `size` or `tokens` asks for."""
        patch = self.tubelet[1]
        if tokens:
            side = math.ceil(math.sqrt(tokens / (frames // self.tubelet[0]))) * patch
            return side, side
        if size and size[0] != size[1]:
            raise ValueError(f"{self.name} has positions only for squares; give --size one side")
        return size and _whole_patches(size, patch)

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


def _whole_patches(size: Size, patch: int) -> Size:
    width, height = (max(round(side / patch), 1) * patch for side in size)
    if (width, height) != size:
        _display.note(f"using {width}x{height}, a whole number of {patch}-pixel patches")
    return width, height


def _pair(sides: int | Sequence[int]) -> tuple[int, int]:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[1])


Encoder = VisionModel | ClipModel


def place(call: Problem, encoder: Encoder, pixels: Tensor) -> Problem:
    """Adds the grid and sink to a call that attends over the leading tokens and all the patches."""
    grid = encoder.grid(pixels)
    leading = sum(
        math.prod(parameter.shape[:-1])
        for name, parameter in encoder.model.named_parameters()
        if name.rpartition(".")[2] in _LEADING_TOKENS
    )
    if not grid or not call.q.shape[:2] == call.k.shape[:2] == (1, leading + math.prod(grid)):
        return call
    return replace(call, grid=grid, sink=(0, leading) if leading else None)
