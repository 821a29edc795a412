"""Loading a diffusers pipeline and running it, for `generate`, `tune` and `capture`."""

import inspect
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fovea.cli import display, paths

#: The pipeline's argument, and the command's option, for each field of `Request`.
_ARGUMENTS = {
    "prompt": ("prompt", "--prompt"),
    "negative_prompt": ("negative_prompt", "--negative-prompt"),
    "image": ("image", "a picture"),
    "frames": ("num_frames", "--frames"),
    "steps": ("num_inference_steps", "--steps"),
    "guidance": ("guidance_scale", "--guidance"),
}


@dataclass(frozen=True)
class Request:
    """What to generate. None leaves the pipeline's own default."""

    prompt: str
    negative_prompt: str | None = None
    image: Path | None = None
    size: tuple[int, int] | None = None
    frames: int | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int = 0


@contextmanager
def libraries(command: str) -> Iterator[None]:
    """Within it, diffusers is there and quiet, and a warning is a note."""
    try:
        import diffusers
        import transformers
    except ImportError as error:
        raise RuntimeError(
            f"{command} needs more packages ({error}); install fovea-attention[diffusers]"
        ) from error
    for logging in (diffusers.utils.logging, transformers.utils.logging):
        logging.set_verbosity_error()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
    with warnings.catch_warnings():
        for kind in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", kind)
        warnings.showwarning = lambda message, *_, **__: display.note(str(message))
        yield


class Pipeline:
    def __init__(
        self,
        name: str,
        request: Request,
        device: torch.device,
        dtype: torch.dtype,
        *,
        offload: bool,
    ) -> None:
        self.name, self.request, self.device = name, request, device
        self.steps_done = 0
        if offload and device.type == "cpu":
            raise ValueError("--offload keeps a GPU's idle parts on the CPU; leave it out here")
        picture = _picture(request.image)
        self.pipe = _load(name, dtype)
        self.parameters = inspect.signature(self.pipe.__call__).parameters
        self.makes_video = "num_frames" in self.parameters
        self._arguments = self._bind({**vars(request), "image": picture})
        self.pipe.set_progress_bar_config(disable=True)
        if offload:
            self.pipe.enable_model_cpu_offload(device=device)
        else:
            self.pipe.to(device)

    @property
    def steps(self) -> int:
        return int(self.request.steps or self.parameters["num_inference_steps"].default)

    def _bind(self, values: dict[str, Any]) -> dict[str, Any]:
        kind, arguments = type(self.pipe).__name__, {}
        for field, (argument, option) in _ARGUMENTS.items():
            parameter = self.parameters.get(argument)
            if values[field] is not None:
                if parameter is None:
                    raise ValueError(f"{self.name} is a {kind}, which does not take {option}")
                arguments[argument] = values[field]
            elif parameter is not None and parameter.default is parameter.empty:
                raise ValueError(f"{self.name} is a {kind}, which needs {option}")
        if self.request.size:
            arguments["width"], arguments["height"] = self.request.size
        return arguments

    def run(self, label: str, *, seed_offset: int = 0, **changes: Any) -> tuple[Any, float]:
        """The pipeline's output, with pixels from 0 to 1, and its seconds."""
        # On the CPU, so that a seed gives the same noise on every device.
        generator = torch.Generator().manual_seed(self.request.seed + seed_offset)
        arguments = {**self._arguments, "generator": generator, "output_type": "np", **changes}
        steps, self.steps_done = arguments.get("num_inference_steps", self.steps), 0
        with display.progress(steps + 1) as begin:

            def step_done(_: object, step: int, timestep: object, tensors: Any) -> Any:
                self.steps_done = step + 1
                with suppress(StopIteration):  # Some schedulers take two turns for a step.
                    begin(label if step + 1 < steps else "decoding")
                return tensors

            if "callback_on_step_end" in self.parameters:
                arguments["callback_on_step_end"] = step_done
            begin(label)
            began = time.perf_counter()
            output = self.pipe(**arguments)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return output, time.perf_counter() - began


def _picture(path: Path | None) -> Any:
    if path is None:
        return None
    from fovea.cli import media  # It imports Pillow.

    paths.check_readable(path)
    return next(media.read([path], 1))


def _load(name: str, dtype: torch.dtype) -> Any:
    from diffusers import DiffusionPipeline

    if Path(name).is_file() or (name.startswith((".", "/")) and not Path(name).is_dir()):
        raise ValueError(
            f"MODEL is {name}, which is no folder; give a pipeline's folder or hub name"
        )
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
