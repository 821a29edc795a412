"""A pipeline's arguments as `--arg NAME=VALUE` gives them. A value is data, and is never run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fovea import _files
from fovea._words import brief

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_FRAMES = 10_000


def parse(given: Sequence[str]) -> dict[str, Any]:
    """Each `Path` among the values is a file for `read`."""
    arguments = {}
    for each in given:
        name, equals, text = each.partition("=")
        if not (equals and (name := name.strip().replace("-", "_")).isidentifier()):
            raise ValueError(f"--arg is {brief(each)}; use NAME=VALUE, such as strength=0.6")
        if name in arguments:
            raise ValueError(f"--arg gives {name} twice; for a list, use {name}=[1,2]")
        arguments[name] = _value(name, text)
    return arguments


def _value(name: str, text: str) -> Any:
    if text.startswith("@"):
        _files.check_readable(path := Path(text[1:]).expanduser())
        return path
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if word.startswith(("[", "{")):
            raise ValueError(
                f"--arg {name} is {brief(text)}, which is no JSON list or object; "
                'mend it, or put "double quotes" round text'
            ) from error
    try:
        return float(text)  # JSON has no ".5".
    except ValueError:
        return text


def read(name: str, path: Path, device: torch.device) -> Any:
    """A picture, a video's frames or a tensor."""
    from fovea._pretrained import media  # It imports Pillow.

    if path.suffix.lower() != ".safetensors":
        pictures = list(media.read([path], _MAX_FRAMES))
        return pictures if media.is_video(path) else pictures[0]
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            keys = list(file.keys())
            if name not in keys and len(keys) != 1:
                raise ValueError(f"{path} holds {brief(keys)}; it needs one tensor, or a {name}")
            return file.get_tensor(name if name in keys else keys[0]).to(device)
    except SafetensorError as error:
        raise ValueError(f"cannot read {path} as safetensors: {error}") from error
