"""Changing a loaded pipeline's weights: merging LoRAs, and torchao's FP8 linear layers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fovea import _files
from fovea._pretrained import needing_extra
from fovea._words import brief

_SUFFIX = ".safetensors"
_FP8_CAPABILITY = (8, 9)
#: An FP8 product needs sides that are multiples of this.
_FP8_ALIGNMENT = 16


class Lora(NamedTuple):
    #: A folder or a hub name.
    source: str
    #: The file within it, if it was named.
    file: str | None
    scale: float
    #: Whether it is for the pipeline's `transformer_2`.
    is_second: bool

    @classmethod
    def parse(cls, text: str, *, is_second: bool = False) -> "Lora":
        """From "NAME" or "NAME:SCALE"."""
        name, scale = text, 1.0
        if ":" in text and not Path(text).exists():
            name, _, number = text.rpartition(":")
            try:
                scale = float(number)
            except ValueError:
                scale = math.nan
        if not math.isfinite(scale):
            raise ValueError(f"--lora is {brief(text)}; after a colon, give its scale, such as 0.8")
        if (path := Path(name).expanduser()).is_dir():
            return cls(str(path), None, scale, is_second)
        hub = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?", name)
        if path.exists() or hub is None or hub[1].endswith(_SUFFIX):
            _files.check_readable(path)
            source, file = str(path.parent), path.name
        else:
            source, file = hub[1], hub[2]
        if file is not None and not file.endswith(_SUFFIX):
            raise ValueError(f"the LoRA {name} is no {_SUFFIX} file, and fovea loads no pickle")
        return cls(source, file, scale, is_second)

    @property
    def name(self) -> str:
        return str(Path(self.source, self.file or ""))

    def files(self) -> list[Path]:
        """Those on this machine that it may be read from."""
        return [Path(self.name)] if self.file else list(Path(self.source).glob(f"*{_SUFFIX}"))


def merge_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    """Into the weights, so that they cost no time, and can be quantised and sharded."""
    if not loras:
        return
    with needing_extra("--lora", "diffusers"):
        import peft  # noqa: F401
    it = f"a {type(pipe).__name__}"
    if not hasattr(pipe, "load_lora_weights"):
        raise ValueError(f"{it} does not take --lora")
    if any(lora.is_second for lora in loras) and getattr(pipe, "transformer_2", None) is None:
        raise ValueError(f"--lora-2 is for a second transformer, but {it} has only one")
    names = [f"lora{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        options = {"load_into_transformer_2": True} if lora.is_second else {}
        try:
            pipe.load_lora_weights(
                lora.source,
                weight_name=lora.file,
                adapter_name=name,
                use_safetensors=True,
                **options,
            )
        except MemoryError:
            raise
        except Exception as error:  # Each kind of damaged file has its own exception.
            raise ValueError(f"cannot load the LoRA {lora.name}: {error}") from error
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise ValueError(f"the LoRA {lora.name} has no weights for {it}")
    pipe.set_adapters(names, [lora.scale for lora in loras])
    changed = list(pipe.get_list_adapters())
    pipe.fuse_lora(components=changed)
    # The pipeline's own method would also take back the norms that some of FLUX's LoRAs replace.
    for part in (getattr(pipe, name) for name in changed):
        if hasattr(part, "unload_lora"):
            part.unload_lora()


def check_fp8(device: torch.device, dtype: torch.dtype | None) -> None:
    """Before the slow loading."""
    if dtype not in (None, torch.bfloat16):
        raise ValueError("--fp8 needs --dtype bf16")
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _FP8_CAPABILITY:
        raise ValueError(f"--fp8 needs a GPU of compute capability 8.9 or more, not {device}")
    with needing_extra("--fp8", "fp8"):
        import torchao  # noqa: F401


def quantize(model: nn.Module, device: torch.device | None) -> None:
    """The linear layers of its blocks, with a scale for each row of weights and of activations.

    Each moves to `device` first, which so never holds the whole model in 16 bits.
    """
    from torchao import quantization

    def is_taken(module: nn.Module, name: str) -> bool:
        # The embeddings and the last projection lie in no list of blocks. They cost little.
        return (
            isinstance(module, nn.Linear)
            and re.search(r"(blocks|layers)\.[0-9]+\.", name) is not None
            and module.weight.dtype == torch.bfloat16
            and not any(side % _FP8_ALIGNMENT for side in module.weight.shape)
        )

    if not any(is_taken(module, name) for name, module in model.named_modules()):
        raise ValueError(f"a {type(model).__name__} has no linear layers that --fp8 can take")
    # Left to itself, torchao would also lower the precision of every float32 product.
    recipe = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(), set_inductor_config=False
    )
    quantization.quantize_(model, recipe, is_taken, device)
