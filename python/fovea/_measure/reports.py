"""What the commands' JSON reports share (see docs/cli.md)."""

from pathlib import Path

import torch

from fovea import _display
from fovea._display import Json
from fovea._files import replacing
from fovea._measure import devices


def header(name: str, device: torch.device) -> Json:
    """The keys that say what a report is, and where it was measured."""
    return {
        "format": name,
        "version": 1,
        "device": devices.describe(device),
        "software": devices.software(),
    }


def save(report: Json, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(_display.to_json(report) + "\n")
