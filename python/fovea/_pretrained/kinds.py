"""diffusers' two kinds of pipeline, which differ in how they load, take arguments and answer."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fovea._pretrained import check_name

#: The default of an argument that has none.
NEEDED = inspect.Parameter.empty
_INDEX, _MODULAR_INDEX = "model_index.json", "modular_model_index.json"
#: It is made for float32, and its pipelines cast the latents for it.
_WIDE_VAE = "AutoencoderKLWan"


class Result(NamedTuple):
    #: A batch of videos or pictures.
    pixels: Any
    audio: Any = None
    sampling_rate: int | None = None


class Kind(ABC):
    pipe: Any
    #: Each argument of a call, with its default.
    defaults: dict[str, Any]
    makes_video: bool
    #: Whether a call takes keywords besides those.
    is_open = False
    #: The parts that hold the guidance scale, where a call does not take it.
    guiders: tuple[str, ...] = ()

    def complete(self, arguments: Mapping[str, object]) -> None:  # noqa: B027 (most need nothing)
        """Loads the parts that a call with these arguments uses."""

    @abstractmethod
    def offload(self, device: torch.device) -> None: ...

    @abstractmethod
    def result(self, output: Any) -> Result: ...

    def _vocoder_rate(self) -> int | None:
        vocoder = getattr(self.pipe, "vocoder", None)
        return None if vocoder is None else int(vocoder.config.output_sampling_rate)


class _Standard(Kind):
    def __init__(self, name: str, index: Mapping[str, Any], dtype: torch.dtype) -> None:
        from diffusers import DiffusionPipeline

        wide = {"vae": torch.float32} if _WIDE_VAE in index.get("vae", ()) else {}
        self.pipe = DiffusionPipeline.from_pretrained(
            name, dtype={"default": dtype, **wide}, use_safetensors=True, trust_remote_code=False
        )
        every = inspect.signature(self.pipe.__call__).parameters.values()
        named = (each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        self.defaults = {each.name: each.default for each in named}
        self.is_open = any(each.kind is each.VAR_KEYWORD for each in every)
        self.makes_video = not self.defaults.keys().isdisjoint(("num_frames", "video"))

    def offload(self, device: torch.device) -> None:
        self.pipe.enable_model_cpu_offload(device=device)

    def result(self, output: Any) -> Result:
        return Result(output[0], getattr(output, "audio", None), self._vocoder_rate())


class _Modular(Kind):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        from diffusers import ModularPipeline

        self._name, self._dtype = name, dtype
        self.pipe = ModularPipeline.from_pretrained(name, trust_remote_code=False)
        self.defaults = {n: x for n, x in self.pipe.default_call_parameters.items() if n}
        self.makes_video = "videos" in self.pipe.blocks.output_names
        self.guiders = tuple(n for n in ("guider", "guider_2") if n in self.pipe.components)

    def complete(self, arguments: Mapping[str, object]) -> None:
        """Its other blocks may need a second transformer, which is not loaded."""
        with _loading(self._name):
            blocks = self.pipe.blocks.get_execution_blocks(**arguments)
            self.pipe = pipe = type(self.pipe)(blocks, self._name)
            # `load_components` would only log a part that fails.
            specs = [pipe.get_component_spec(name) for name in pipe.pretrained_component_names]
            stored = [spec for spec in specs if spec.pretrained_model_name_or_path]
            pipe.update_components(**{spec.name: self._load(spec) for spec in stored})

    def _load(self, spec: Any) -> Any:
        kind, source = spec.type_hint, str(spec.pretrained_model_name_or_path)
        if (Path(source).is_file() or "://" in source) and not source.endswith(".safetensors"):
            raise ValueError(f"its {spec.name} is {source}, and fovea loads no pickle")
        options: dict[str, Any] = {"trust_remote_code": False}
        options["dtype"] = torch.float32 if kind and kind.__name__ == _WIDE_VAE else self._dtype
        if kind is None or issubclass(kind, nn.Module) or kind.__name__.startswith("AutoModel"):
            options["use_safetensors"] = True
        return spec.load(**options)

    def offload(self, device: torch.device) -> None:
        from diffusers import ComponentsManager

        manager: Any = ComponentsManager()
        for name, part in self.pipe.components.items():
            if isinstance(part, nn.Module):
                manager.add(name, part)
        manager.enable_auto_cpu_offload(device)
        self._manager = manager

    def result(self, output: Any) -> Result:
        pixels = output.get("videos" if self.makes_video else "images")
        rate = output.get("sampling_rate") or self._vocoder_rate()
        return Result(pixels, output.get("audio"), rate)


def _has_file(name: str, file: str) -> bool:
    with suppress(ImportError, OSError, ValueError):  # Loading it then names the cause.
        from transformers.utils.hub import has_file

        return bool(has_file(name, file))
    return False


def is_pipeline(name: str) -> bool:
    return _has_file(name, _INDEX) or _has_file(name, _MODULAR_INDEX)


def load(name: str, dtype: torch.dtype | None, device: torch.device, *, modular: bool) -> Kind:
    """Neither the checkpoint's own code nor a pickle is run. The default `dtype` is bfloat16."""
    from diffusers import DiffusionPipeline

    check_name(name, "pipeline")
    with _loading(name):
        modular = modular or (_has_file(name, _MODULAR_INDEX) and not _has_file(name, _INDEX))
        index = {} if modular else DiffusionPipeline.load_config(name)
        if modular or any(str(each).endswith("ModularPipeline") for each in index.values()):
            return _Modular(name, dtype or torch.bfloat16)
        # A lone UNet, as in DDPM, hands its pixels to NumPy, which has no bfloat16.
        if dtype is None and {n for n in index if not n.startswith("_")} == {"unet", "scheduler"}:
            dtype = torch.float16 if device.type == "cuda" else torch.float32
        return _Standard(name, index, dtype or torch.bfloat16)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each kind of damaged file has its own exception.
        raise ValueError(f"cannot load the diffusers pipeline {name}: {error}") from error
