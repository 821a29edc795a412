"""Loading a diffusers pipeline and running it, for `generate`, `tune` and `capture`."""

import difflib
import logging
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from fovea import _display
from fovea._pretrained import arguments, kinds, needing_extra, weights
from fovea._pretrained.kinds import Result
from fovea.integrations._accelerate import denoisers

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
_RESERVED = ("generator", "output_type", "return_dict", "callback_on_step_end")
_SCHEDULES = ("sigmas", "timesteps")
# Enough for the tuner and for loading the kernels. Some schedules have no form with one step.
_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Request:
    """What to load, and what to generate. None leaves the pipeline's own default."""

    model: str
    device: torch.device
    dtype: torch.dtype | None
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
    #: More of the pipeline's own, as `arguments.parse` gives them.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    loras: Sequence[weights.Lora] = ()
    fp8: bool = False
    #: Whether to take the modular form of a pipeline that has both.
    modular: bool = False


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
        if request.fp8:
            weights.check_fp8(self.device, request.dtype)
        picture = next(media.read([request.image], 1)) if request.image else None
        extra = {
            name: arguments.read(name, value, self.device) if isinstance(value, Path) else value
            for name, value in request.arguments.items()
        }
        self._kind = kind = kinds.load(
            self.name, request.dtype, self.device, modular=request.modular
        )
        self.defaults, self.makes_video = kind.defaults, kind.makes_video
        self._arguments = self._bind({**vars(request), "image": picture}, extra, fallbacks or {})
        kind.complete(self._arguments)
        self.pipe = kind.pipe
        self._prepare()

    def _prepare(self) -> None:
        pipe, request = self.pipe, self.request
        if request.guidance is not None and "guidance_scale" not in self.defaults:
            guiders = {name: getattr(pipe, name) for name in self._kind.guiders}
            scale = {"guidance_scale": request.guidance}
            pipe.register_components(**{name: each.new(**scale) for name, each in guiders.items()})
        pipe.set_progress_bar_config(disable=True)
        weights.merge_loras(pipe, request.loras)
        for model in denoisers(pipe).values() if request.fp8 else ():
            weights.quantize(model, None if request.offload else self.device)
        if request.offload:
            self._kind.offload(self.device)
        else:
            pipe.to(self.device)

    @property
    def steps(self) -> int:
        for name in _SCHEDULES:
            if isinstance(schedule := self._arguments.get(name), list):
                return len(schedule)
        own = self.defaults.get("num_inference_steps")
        if not isinstance(steps := self._arguments.get("num_inference_steps", own), int):
            raise ValueError(f"{self.name} states no number of steps; give --steps")
        return steps

    def _bind(
        self, values: dict[str, Any], extra: dict[str, Any], fallbacks: Mapping[str, object]
    ) -> dict[str, Any]:
        it, defaults = f"{self.name} is a {type(self._kind.pipe).__name__}, which", self.defaults
        bound = {}
        for key, (argument, option) in _ARGUMENTS.items():
            value = fallbacks.get(key) if values[key] is None else values[key]
            if argument not in defaults:
                if values[key] is not None and not (key == "guidance" and self._kind.guiders):
                    raise ValueError(f"{it} does not take {option}")
            elif value is not None:
                bound[argument] = [value] if key == "label" else value
            elif argument in extra or (key == "prompt" and "prompt_embeds" in extra):
                continue
            # A prompt's default is None only because its embedding could be given instead.
            elif defaults[argument] is kinds.NEEDED or key == "prompt":
                raise ValueError(f"{it} needs {option}")
        if self.request.size:
            if not {"width", "height"} <= defaults.keys():
                raise ValueError(f"{it} does not take --size")
            bound["width"], bound["height"] = self.request.size
        for name in extra:
            if name in bound or name in _RESERVED:
                setter = "another option gives" if name in bound else "the command sets"
                raise ValueError(f"--arg gives {name}, which {setter}; leave it out")
            if name not in defaults and not (self._kind.is_open and _is_new(name, defaults)):
                known = ", ".join(each for each in defaults if each not in _RESERVED)
                raise ValueError(f"{it} does not take --arg {name}; it takes {known}")
        for name, default in defaults.items():
            if default is kinds.NEEDED and name not in bound | extra:
                raise ValueError(f"{it} needs {name}; give it to generate as --arg {name}=VALUE")
        return bound | extra

    def given(self, name: str) -> Any:
        """The value that a call has for this argument, if any."""
        return self._arguments.get(name, self.defaults.get(name))

    def run(self, label: str, *, seed_offset: int = 0, **changes: Any) -> tuple[Result, float]:
        """The pipeline's output, with pixels from 0 to 1, and its seconds."""
        # On the CPU, so that a seed gives the same noise on every device.
        generator = torch.Generator().manual_seed(self.request.seed + seed_offset)
        # A pipeline may change a list or a tensor in place, and a comparison calls it again.
        given = {**deepcopy(self._arguments), "generator": generator, "output_type": "np"}
        given |= changes
        steps, self.steps_done = changes.get("num_inference_steps") or self.steps, 0

        def counted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.steps_done += 1
            with suppress(StopIteration):  # Some schedulers take two turns for a step.
                begin(label if self.steps_done < steps else "decoding")
            return function(*args, **kwargs)

        with _display.progress(steps + 1) as begin, ExitStack() as patches:
            if "callback_on_step_end" in self.defaults:
                callback = partial(counted, lambda pipe, step, timestep, tensors: tensors)
                given["callback_on_step_end"] = callback
            else:  # Other pipelines only call their scheduler, whose signature they read.
                scheduler = self.pipe.scheduler
                step = wraps(scheduler.step)(partial(counted, scheduler.step))
                patches.enter_context(patch.object(scheduler, "step", step))
            begin(label)
            began = time.perf_counter()
            output = self.pipe(**given)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return self._kind.result(output), time.perf_counter() - began

    def warm_up(self, label: str, **changes: Any) -> None:
        """A schedule that was spelt out cannot be shortened, and is short."""
        if not any(self._arguments.get(name) for name in _SCHEDULES):
            # Starting from a picture or a video, a pipeline runs only this share of its steps.
            share = self.given("strength")
            share = share if isinstance(share, float) and 0 < share < 1 else 1
            changes["num_inference_steps"] = math.ceil(_WARM_UP_STEPS / share)
        self.run(f"{label}, warming up", **changes)


def _is_new(name: str, known: Collection[str]) -> bool:
    """A call that takes any keyword would swallow a misspelt one."""
    return not difflib.get_close_matches(name, known, cutoff=0.85)
