"""Loading a diffusers pipeline and running it, for `generate`, `tune` and `capture`."""

import inspect
import logging
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from fovea import _display
from fovea._pretrained import check_name, needing_extra

#: The pipeline's argument, and the command's option, for a field of `Request`.
_ARGUMENTS = {
    "prompt": ("prompt", "--prompt"),
    "negative_prompt": ("negative_prompt", "--negative-prompt"),
    "image": ("image", "a picture"),
    "frames": ("num_frames", "--frames"),
    "steps": ("num_inference_steps", "--steps"),
    "guidance": ("guidance_scale", "--guidance"),
    "label": ("class_labels", "--label"),
}


@dataclass(frozen=True)
class Request:
    """What to load, and what to generate. None leaves the pipeline's own default."""

    model: str
    device: torch.device
    dtype: torch.dtype
    offload: bool
    prompt: str | None
    image: Path | None
    size: tuple[int, int] | None
    frames: int | None
    steps: int | None
    seed: int
    label: int | None
    negative_prompt: str | None = None
    guidance: float | None = None


def _is_about_gates(warning: str) -> bool:
    """diffusers calls a VSA checkpoint's gates unused, but `accelerate` loads them."""
    unused = re.search(r"were not used when initializing .*\[(.*)\]", warning)
    return unused is not None and all(".to_gate_" in name for name in unused[1].split(","))


@contextmanager
def libraries(command: str) -> Iterator[None]:
    """Within it, diffusers is there, and its warnings are notes."""
    with needing_extra(command, "diffusers"):
        import diffusers
        import transformers
    transformers.utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
    note_once = cache(_display.note)  # A comparison runs the pipeline four times.

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not _is_about_gates(text := " ".join(record.getMessage().split())):
                note_once(f"diffusers: {text}")

    logger = diffusers.utils.logging.get_logger("diffusers")
    with patch.object(logger, "handlers", [Notes()]), warnings.catch_warnings():
        for kind in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", kind)
        yield


class Pipeline:
    def __init__(self, request: Request, fallbacks: Mapping[str, object] | None = None) -> None:
        """`fallbacks` fill the fields that `request` leaves out, where the pipeline takes them."""
        from fovea._pretrained import media  # It imports Pillow.

        self.name, self.request, self.device = request.model, request, request.device
        self.steps_done = 0
        if request.offload and self.device.type == "cpu":
            raise ValueError("--offload keeps a GPU's idle parts on the CPU; leave it out here")
        picture = next(media.read([request.image], 1)) if request.image else None
        self.pipe = _load(self.name, request.dtype)
        self.parameters = inspect.signature(self.pipe.__call__).parameters
        self.makes_video = "num_frames" in self.parameters
        self._arguments = self._bind({**vars(request), "image": picture}, fallbacks or {})
        self.pipe.set_progress_bar_config(disable=True)
        if request.offload:
            self.pipe.enable_model_cpu_offload(device=self.device)
        else:
            self.pipe.to(self.device)

    @property
    def steps(self) -> int:
        own = getattr(self.parameters.get("num_inference_steps"), "default", None)
        if not isinstance(steps := self._arguments.get("num_inference_steps", own), int):
            raise ValueError(f"{self.name} states no number of steps; give --steps")
        return steps

    def _bind(self, values: dict[str, Any], fallbacks: Mapping[str, object]) -> dict[str, Any]:
        it, arguments = f"{self.name} is a {type(self.pipe).__name__}, which", {}
        for field, (argument, option) in _ARGUMENTS.items():
            parameter = self.parameters.get(argument)
            value = fallbacks.get(field) if values[field] is None else values[field]
            if parameter is None:
                if values[field] is not None:
                    raise ValueError(f"{it} does not take {option}")
            elif value is not None:
                arguments[argument] = [value] if field == "label" else value
            # A prompt's default is None only because its embedding could be given instead.
            elif parameter.default is parameter.empty or field == "prompt":
                raise ValueError(f"{it} needs {option}")
        for name, parameter in self.parameters.items():
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and parameter.default is parameter.empty and name not in arguments:
                raise NotImplementedError(
                    f"{it} needs {name}; no option gives that, "
                    "so call it from Python under fovea.accelerate"
                )
        if self.request.size:
            if not {"width", "height"} <= self.parameters.keys():
                raise ValueError(f"{it} does not take --size")
            arguments["width"], arguments["height"] = self.request.size
        return arguments

    def run(self, label: str, *, seed_offset: int = 0, **changes: Any) -> tuple[Any, float]:
        """The pipeline's output, with pixels from 0 to 1, and its seconds."""
        # On the CPU, so that a seed gives the same noise on every device.
        generator = torch.Generator().manual_seed(self.request.seed + seed_offset)
        arguments = {**self._arguments, "generator": generator, "output_type": "np", **changes}
        steps, self.steps_done = arguments.get("num_inference_steps") or self.steps, 0

        def counted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.steps_done += 1
            with suppress(StopIteration):  # Some schedulers take two turns for a step.
                begin(label if self.steps_done < steps else "decoding")
            return function(*args, **kwargs)

        with _display.progress(steps + 1) as begin, ExitStack() as patches:
            if "callback_on_step_end" in self.parameters:
                callback = partial(counted, lambda pipe, step, timestep, tensors: tensors)
                arguments["callback_on_step_end"] = callback
            else:  # Older pipelines only call their scheduler, whose signature they read.
                scheduler = self.pipe.scheduler
                step = wraps(scheduler.step)(partial(counted, scheduler.step))
                patches.enter_context(patch.object(scheduler, "step", step))
            begin(label)
            began = time.perf_counter()
            output = self.pipe(**arguments)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return output, time.perf_counter() - began


def is_pipeline(name: str) -> bool:
    with suppress(ImportError, OSError, ValueError):  # Loading it then names the cause.
        from transformers.utils.hub import has_file

        return bool(has_file(name, "model_index.json"))
    return False


def _load(name: str, dtype: torch.dtype) -> Any:
    from diffusers import DiffusionPipeline

    check_name(name, "pipeline")
    try:
        index = DiffusionPipeline.load_config(name)
        # Wan's VAE is made for float32, and its pipelines cast the latents for it.
        wide = {"vae": torch.float32} if "AutoencoderKLWan" in index.get("vae", ()) else {}
        # Neither the checkpoint's own code nor a pickle is run.
        return DiffusionPipeline.from_pretrained(
            name, dtype={"default": dtype, **wide}, use_safetensors=True, trust_remote_code=False
        )
    except MemoryError:
        raise
    except Exception as error:  # Each kind of damaged file has its own exception.
        raise ValueError(f"cannot load the diffusers pipeline {name}: {error}") from error
