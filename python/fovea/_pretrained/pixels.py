"""Writing generated pictures and videos, and comparing two of them."""

import importlib.util
import io
import math
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fovea import _display
from fovea._files import replacing

PICTURES = (".png", ".jpg", ".jpeg", ".webp")
VIDEOS = (".mp4", ".mkv", ".mov")


def of(batch: Any) -> Tensor:
    """A pipeline's first video, or all of its pictures, as [frames, height, width, 3], 0 to 1."""
    frames: Tensor = torch.as_tensor(batch[0]).float()
    if frames.dim() < 4:
        frames = torch.stack([torch.as_tensor(each) for each in batch]).float()
    if not frames.isfinite().all():
        raise RuntimeError("the pipeline gave NaN or infinity; try --dtype bf16 or fp32")
    return frames.expand(-1, -1, -1, 3) if frames.shape[3] == 1 else frames


def _sheet(pictures: Tensor) -> Tensor:
    """In rows, as near to a square as they come. What is left over is black."""
    count, height, width, channels = pictures.shape
    columns = math.ceil(math.sqrt(count))
    filled = torch.cat((pictures, pictures.new_zeros(-count % columns, height, width, channels)))
    rows = filled.view(-1, columns, height, width, channels)
    return rows.transpose(1, 2).reshape(-1, columns * width, channels)


def check_writer(path: Path, *, is_video: bool) -> None:
    kind, suffixes = ("videos", VIDEOS) if is_video else ("pictures", PICTURES)
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"the pipeline makes {kind}; end {path} in {' or '.join(suffixes)}")
    if is_video and importlib.util.find_spec("av") is None:
        raise RuntimeError("writing a video needs PyAV; install fovea-attention[diffusers]")


@dataclass(frozen=True)
class Made:
    frames: Tensor
    fps: int
    #: [channels, samples], and its rate.
    sound: tuple[Tensor, int] | None
    #: How long it took to make.
    seconds: float

    def write(self, path: Path) -> None:
        from diffusers.utils.export_utils import encode_video
        from PIL import Image

        levels = (self.frames * 255).round().clamp(0, 255).to(torch.uint8)
        with replacing(path) as draft:
            if path.suffix.lower() in PICTURES:
                Image.fromarray(_sheet(levels).numpy()).save(draft, quality=95)
                return
            with redirect_stderr(io.StringIO()):  # It draws a progress bar of its own.
                encode_video(levels, self.fps, str(draft), *(self.sound or ()))


def psnr(frames: Tensor, reference: Tensor) -> float | None:
    """In decibels, over all frames together. None if they are identical."""
    squared = sum(
        (a - b).double().square().mean().item() for a, b in zip(frames, reference, strict=True)
    )
    return -10 * math.log10(squared / len(frames)) if squared else None


def lpips(frames: Tensor, reference: Tensor, device: torch.device) -> float | None:
    """The mean over frames, with AlexNet. None without the lpips package or its weights."""
    try:
        with redirect_stdout(io.StringIO()):
            network = importlib.import_module("lpips").LPIPS(net="alex", verbose=False).to(device)
    except ImportError:
        _display.note("install lpips to measure LPIPS too")
        return None
    except OSError as error:
        _display.note(f"LPIPS is not measured, since its weights cannot be loaded: {error}")
        return None
    total = 0.0
    with torch.no_grad():
        for pair in zip(frames, reference, strict=True):
            total += network(*(2 * x.permute(2, 0, 1)[None].to(device) - 1 for x in pair)).item()
    return total / len(frames)
