"""The safetensors files that `run` reads and writes and `capture` writes (see docs/cli.md)."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fovea import _files
from fovea._captures import tokens
from fovea._captures.selection import Selection, take_heads
from fovea._checks import FLOATS
from fovea._measure.problem import Problem
from fovea._sparse import _sinks
from fovea.config import _values

CAPTURE_FORMAT = "fovea-capture"
OUTPUT_FORMAT = "fovea-output"
VERSION = "1"

_TENSORS = ("q", "k", "v", "mask")
#: Metadata that says where the tensors came from, and changes no result.
_ABOUT = ("format", "version", "model", "inputs", "size", "heads", "prompt", "step")


def _is_kept(name: str, ignored: Collection[str]) -> bool:
    return name not in ignored and re.sub(r"^layers\.[0-9]+\.", "", name) not in ignored


class TensorFile:
    """A capture, or a bare file of q, k and v, which is its own layer 0. Loads layer by layer."""

    def __init__(self, path: Path, ignored: Collection[str] = ()) -> None:
        _files.check_readable(path)
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                self._names = {name for name in file.keys() if _is_kept(name, ignored)}  # noqa: SIM118
                stored: dict[str, str] = file.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from error
        self.metadata = {name: text for name, text in stored.items() if _is_kept(name, ignored)}
        self.is_capture = self.metadata.get("format") == CAPTURE_FORMAT
        if self.is_capture and (version := self.metadata.get("version")) != VERSION:
            raise ValueError(
                f"{path} is a capture of version {version!r:.20}, and this fovea reads version "
                f"{VERSION}; upgrade fovea, or capture it again"
            )
        matches = (re.match(r"layers\.([0-9]{1,9})\.", name) for name in self._names)
        found = {int(match[1]) for match in matches if match} if self.is_capture else set()
        self.layers = sorted(found) or [0]
        for layer in self.layers:
            required = [self.name(layer, part) for part in "qkv"]
            if missing := [name for name in required if name not in self._names]:
                raise ValueError(
                    f"{path} has no tensor {', '.join(missing)} (it holds "
                    f"{_some(self._names) or 'nothing'}); give a file of q, k and v, or a capture"
                )
        self._check_known("a tensor", self._names, _TENSORS)
        self._check_known("metadata", self.metadata.keys() - _ABOUT, tokens.PARSERS)
        #: A capture's metadata, without that of its layers.
        self.about = {k: v for k, v in self.metadata.items() if self.is_capture and k in _ABOUT}

    def name(self, layer: int, part: str) -> str:
        """What this file calls a layer's tensor or setting."""
        return f"layers.{layer}.{part}" if self.is_capture else part

    def load(self, layer: int) -> Problem:
        with safe_open(self.path, "pt") as file:
            tensors = {
                part: file.get_tensor(name)
                for part in _TENSORS
                if (name := self.name(layer, part)) in self._names
            }
        for part, tensor in tensors.items():
            check = _check_mask if part == "mask" else _check_input
            check(tensor, f"{self.path}: {self.name(layer, part)}")
        if len({tensors[part].dtype for part in "qkv"}) > 1:
            types = ", ".join(f"{self.name(layer, part)} {tensors[part].dtype}" for part in "qkv")
            raise TypeError(f"{self.path}: the types differ ({types}); use one for all three")
        settings = {
            part: parse(self.metadata[name], f"{self.path}: {name}")
            for part, parse in tokens.PARSERS.items()
            if (name := self.name(layer, part)) in self.metadata
        }
        return Problem(**tensors, **settings)

    def load_heads(self, layer: int, heads: Selection) -> tuple[Problem, list[int]]:
        """Some heads of a layer, and their numbers in the model."""
        problem, numbers = self.load(layer), None
        if text := self.about.get("heads"):
            numbers = _values.layers(f"{self.path}: heads", text)
            if len(numbers) != problem.q.shape[2]:
                raise ValueError(
                    f"{self.path}: heads is {text!r:.40}, but {self.name(layer, 'q')} has "
                    f"{problem.q.shape[2]}; name each of them"
                )
        return take_heads(problem, heads, numbers)

    def save_outputs(
        self, path: Path, outputs: Mapping[int, Tensor], mode: str, heads: Selection
    ) -> None:
        tensors = {self.name(layer, "out"): out for layer, out in outputs.items()}
        some = _values.spell_layers(heads.numbers()) or self.about.get("heads")
        about = {"heads": some} if some else {}
        _save(path, tensors, {"format": OUTPUT_FORMAT, "mode": mode, **about})

    def _check_known(self, kind: str, names: Collection[str], parts: Collection[str]) -> None:
        """An entry that is not read may be a mask or a flag, without which the result is wrong."""
        known = {self.name(layer, part) for layer in self.layers for part in parts}
        if unknown := set(names) - known:
            raise ValueError(
                f"{self.path} has {kind} that fovea does not read: {_some(unknown)}. It reads the "
                f"tensors {', '.join(_TENSORS)} and the metadata {', '.join(tokens.PARSERS)}; "
                "rename the entry, or pass over it with 'run --ignore NAME'"
            )


def _some(names: Collection[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in sorted(names)[:4]) + ", ..." * (len(names) > 4)


def _check_input(tensor: Tensor, where: str) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{where} is {tensor.dtype}; use bfloat16, float16 or float32")
    if tensor.dim() != 4 or tensor.numel() == 0:
        raise ValueError(
            f"{where} has shape {list(tensor.shape)}; "
            "use [batch, tokens, heads, head size], none of them 0"
        )
    if not tensor.isfinite().all():
        raise ValueError(f"{where} holds NaN or infinity; use finite values")


def _check_mask(mask: Tensor, where: str) -> None:
    if mask.dtype == torch.bool:
        return
    if mask.dtype not in FLOATS:
        raise TypeError(f"{where} is {mask.dtype}; use bool, bfloat16, float16 or float32")
    if not (mask < math.inf).all():
        raise ValueError(f"{where} holds NaN or +infinity; use finite values or -infinity")


def save_capture(path: Path, layers: Mapping[int, Problem], about: Mapping[str, str]) -> None:
    tensors: dict[str, Tensor] = {}
    metadata = {**about, "format": CAPTURE_FORMAT}
    for layer, problem in layers.items():
        prefix = f"layers.{layer}."
        tensors |= {prefix + part: tensor for part, tensor in problem.tensors.items()}
        metadata[prefix + "scale"] = repr(problem.score_scale())
        metadata[prefix + "causal"] = str(problem.causal).lower()
        if problem.grid:
            metadata[prefix + "grid"] = "x".join(map(str, problem.grid))
        if problem.sink:
            metadata[prefix + "sink"] = _sinks.spell(problem.sink)
    _save(path, tensors, metadata)


def _save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
    try:
        with _files.replacing(path) as draft:
            save_file(dense, draft, {**metadata, "version": VERSION})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
