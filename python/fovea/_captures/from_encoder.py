"""Recording a Hugging Face model of pictures or clips."""

from functools import partial

import torch
from torch import Tensor

from fovea import _display
from fovea._captures import recorder
from fovea._captures.selection import Selection
from fovea._measure.problem import Problem
from fovea._pretrained import encoders
from fovea._pretrained.clip_model import ClipModel
from fovea._pretrained.vision_model import VisionModel


def load(name: str, device: torch.device) -> VisionModel | ClipModel:
    with _display.progress(1) as begin:
        begin(f"loading {name}")
        config = encoders.load_config(name)
        kind = ClipModel if encoders.frames_per_clip(config) else VisionModel
        return kind(name, config, device)


def record(
    model: VisionModel | ClipModel,
    batch: list[Tensor],
    layers: Selection,
    heads: Selection,
    dtype: torch.dtype,
) -> dict[int, Problem]:
    runs = []
    with _display.progress(len(batch)) as begin:
        for pixels in batch:
            begin("recording")
            calls = recorder.record(partial(model, pixels), layers, dtype, heads)
            runs.append({layer: model.place(call, pixels) for layer, call in calls.items()})
    return recorder.concatenate(runs)
