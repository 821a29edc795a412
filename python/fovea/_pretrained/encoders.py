"""Loading a pretrained Hugging Face model of pictures or clips."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, PreTrainedConfig
from transformers.utils import logging

from fovea._measure.problem import Grid, Problem
from fovea._pretrained import check_name
from fovea.integrations import _diffusers

Size = tuple[int, int]

#: The parameters that models put, as tokens, in front of the patches.
_LEADING_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
#: What a failure to load means, by a word in its message.
_CAUSES = {
    "trust_remote_code": "needs its own code, which fovea never runs",
    "scaled_dot_product_attention": "does not use PyTorch's attention function",
}
_SUGGESTION = "use an image or video model for transformers, such as facebook/dinov2-small"


def load_config(name: str) -> Any:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config = _any_config(name)
    seen = getattr(config, "vision_config", config)
    if not (hasattr(seen, "patch_size") or hasattr(seen, "num_channels")):
        raise NotImplementedError(f"{name} takes neither pictures nor clips; {_SUGGESTION}")
    return config


def frames_per_clip(config: Any) -> int | None:
    """None for a model of single pictures."""
    seen = getattr(config, "vision_config", config)
    return getattr(seen, "frames_per_clip", getattr(seen, "num_frames", None))


def load_encoder(name: str, config: Any, device: torch.device) -> Any:
    """In float32 on every device, so that a capture does not depend on where it was made."""
    with loading(name):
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


def place(call: Problem, grid: Grid, model: torch.nn.Module) -> Problem:
    """Adds the grid and sink to a call that attends over the leading tokens and all of `grid`."""
    leading = sum(
        math.prod(parameter.shape[:-1])
        for name, parameter in model.named_parameters()
        if name.rpartition(".")[2] in _LEADING_TOKENS
    )
    if not call.q.shape[:2] == call.k.shape[:2] == (1, leading + math.prod(grid)):
        return call
    return replace(call, grid=grid, sink=(0, leading) if leading else None)


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each kind of damaged file has its own exception.
        causes = (cause for sign, cause in _CAUSES.items() if sign in str(error))
        if cause := next(causes, None):
            raise ValueError(f"{name} {cause}; {_SUGGESTION}") from error
        raise ValueError(f"cannot load the model {name}: {error}") from error


def _any_config(name: str) -> Any:
    check_name(name, "model")
    with loading(name):
        settings, _ = PreTrainedConfig.get_config_dict(name)
        if not _diffusers.is_its_config(settings):
            return AutoConfig.from_pretrained(name, trust_remote_code=False)
    raise NotImplementedError(f"{name} is a part of a diffusers pipeline; name the whole one")
