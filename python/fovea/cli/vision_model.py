"""A pretrained Hugging Face image model, and the pixels that it takes."""

import inspect
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedConfig

# From its own module, since the top-level name demands torchvision and Pillow is enough.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import logging
from transformers.utils.hub import has_file

from fovea._problem import Problem
from fovea.cli import display

Size = tuple[int, int]

#: The parameters that models put, as tokens, in front of the patches.
_LEADING_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
_SUGGESTION = "use an image model for transformers, such as facebook/dinov2-small"


class VisionModel:
    """Runs in float32 on every device, so that a capture does not depend on where it was made."""

    def __init__(self, name: str, device: torch.device) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.name = name
        self.device = device
        config = _config(name)
        seen = getattr(config, "vision_config", config)
        takes_clips = hasattr(seen, "num_frames") or hasattr(seen, "frames_per_clip")
        if takes_clips or not (hasattr(seen, "patch_size") or hasattr(seen, "num_channels")):
            raise NotImplementedError(f"{name} does not take single pictures; {_SUGGESTION}")
        try:
            model, loading = AutoModel.from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
                attn_implementation="sdpa",
                trust_remote_code=False,
                output_loading_info=True,
            )
            self.processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # Each kind of damaged file has its own exception.
            raise _cannot_load(name, error) from error
        # A pooler runs after the last attention, and classifiers are saved without one.
        if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
            raise ValueError(
                f"{name} lacks {len(missing)} of its weights, such as {missing[0]}, "
                "so its activations would be random; use a complete checkpoint"
            )
        self.model = getattr(model, "vision_model", model).to(device).eval()
        self.parameters = inspect.signature(self.model.forward).parameters

    def size_for_tokens(self, tokens: int, like: Size) -> Size:
        """A size of at least `tokens` patches, in about the proportions of `like`."""
        patch = self._patch()
        if patch is None:
            raise ValueError(f"--tokens needs a patch size, and {self.name} has none; use --size")
        rows = min(max(round(math.sqrt(tokens * like[1] / like[0])), 1), tokens)
        return math.ceil(tokens / rows) * patch, rows * patch

    def whole_patches(self, size: Size) -> Size:
        patch = self._patch() or 1
        width, height = (max(round(side / patch), 1) * patch for side in size)
        if (width, height) != size:
            display.note(f"using {width}x{height}, a whole number of {patch}-pixel patches")
        return width, height

    def pixels(self, picture: Image.Image, size: Size | None) -> Tensor:
        """`picture` scaled and cropped to `size`, or to the model's own, and normalised."""
        settings = {}
        if size:
            picture = ImageOps.fit(picture, size, Image.Resampling.BICUBIC)
            settings = {"do_resize": False, "do_center_crop": False}
        pixels: Tensor = self.processor(picture, return_tensors="pt", **settings)["pixel_values"]
        return pixels

    def __call__(self, pixels: Tensor, *, resized: bool) -> None:
        # Some models always fit their position embeddings to the input; others must be asked.
        ask = resized and (
            "interpolate_pos_encoding" in self.parameters
            or hasattr(getattr(self.model, "embeddings", None), "interpolate_pos_encoding")
        )
        settings = {"interpolate_pos_encoding": True} if ask else {}
        self.model(pixel_values=pixels.to(self.device), **settings)

    def place(self, call: Problem, pixels: Tensor) -> Problem:
        """Adds the grid and sink to a call that attends over the leading tokens and all patches."""
        patch = self._patch()
        if patch is None:
            return call
        rows, columns = (side // patch for side in pixels.shape[-2:])
        leading = sum(
            math.prod(parameter.shape[:-1])
            for name, parameter in self.model.named_parameters()
            if name.rpartition(".")[2] in _LEADING_TOKENS
        )
        if not call.q.shape[:2] == call.k.shape[:2] == (1, leading + rows * columns):
            return call
        return replace(call, grid=(1, rows, columns), sink=(0, leading) if leading else None)

    def _patch(self) -> int | None:
        patch = getattr(self.model.config, "patch_size", None)
        return patch if isinstance(patch, int) else None


def _config(name: str) -> Any:
    if Path(name).is_file() or (name.startswith((".", "/")) and not Path(name).is_dir()):
        raise ValueError(f"MODEL is {name}, which is no folder; give a model's folder or hub name")
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name)
        if "_diffusers_version" not in settings:
            return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if not _is_pipeline(name):
            raise _cannot_load(name, error) from error
    raise NotImplementedError(
        f"{name} is a diffusers pipeline or a part of one; name the whole one, and give --prompt"
    )


def _is_pipeline(name: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(has_file(name, "model_index.json"))
    return False


def _cannot_load(name: str, error: Exception) -> ValueError:
    if "trust_remote_code" in str(error):
        return ValueError(f"{name} needs its own code, which fovea never runs; {_SUGGESTION}")
    if "scaled_dot_product_attention" in str(error):
        return ValueError(f"{name} does not use PyTorch's attention function; {_SUGGESTION}")
    return ValueError(f"cannot load the model {name}: {error}")
