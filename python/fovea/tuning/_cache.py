"""The choices on disk.

Each key has a file of its own, which is replaced whole. So writers need no lock and lose none of
each other's entries, and damage costs one entry.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from fovea._checks import check_type
from fovea._files import replacing
from fovea._info import build_info
from fovea._measure import devices
from fovea.tuning import _candidates
from fovea.tuning._candidates import EXACT_METHODS, Allowed, Candidate, Trial
from fovea.tuning._shape import Shape, describe, shape_class

_FORMAT = "fovea-tuning"
_VERSION = 1
_MAX_BYTES = 2**20


def cache_folder() -> Path:
    """`tuning` in FOVEA_CACHE_DIR, which defaults to `fovea` in the user's cache folder."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = os.environ.get("FOVEA_CACHE_DIR") or user / "fovea"
    # Path.expanduser raises for a user with no home, as in many containers.
    return Path(os.path.expanduser(root), "tuning")  # noqa: PTH111


def lookup(
    shape: Shape, device: torch.device | str, allow: Iterable[Allowed] = EXACT_METHODS
) -> Candidate | None:
    """The winner that `tune` saved for this class of shapes, or None. It runs no kernel."""
    check_type("shape", shape, Shape)
    device = _candidates.to_device(device)
    allowed = _candidates.candidates(allow, device)
    key = _key(shape, device, allowed)
    try:
        entry = _read(_path(key))
    except OSError:
        return None
    if (entry.get("format"), entry.get("version"), entry.get("key")) != (_FORMAT, _VERSION, key):
        return None
    # The file only picks among the caller's candidates, so it cannot bring in another.
    return next((each for each in allowed if each.name == entry.get("winner")), None)


def save(shape: Shape, device: torch.device, trials: Sequence[Trial]) -> str | None:
    """Records the fastest of `trials`. Returns what prevented that, or None."""
    winner = _candidates.fastest(trials)
    key = _key(shape, device, [trial.candidate for trial in trials])
    path = _path(key)
    entry = {
        "format": _FORMAT,
        "version": _VERSION,
        "key": key,
        # Written even if none passed, since an earlier winner may just have failed its check.
        "winner": winner.name if winner else None,
        "shape": describe(shape),
        "trials": [trial.describe() for trial in trials],
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        version = _read(path).get("version")
        if isinstance(version, int | float) and version > _VERSION:
            return f"{path} is in a later format than version {_VERSION}, so it is left alone"
        with replacing(path) as draft:
            draft.write_text(json.dumps(entry, indent=2) + "\n")
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None


def _key(shape: Shape, device: torch.device, allowed: Iterable[Candidate]) -> dict[str, Any]:
    build, hardware = build_info(), devices.describe(device)
    return {
        # Like cards share their entries, wherever they are plugged in.
        "device": {name: hardware[name] for name in hardware if name not in ("id", "memory_bytes")},
        "shape_class": shape_class(shape),
        "candidates": sorted(candidate.name for candidate in allowed),
        "fovea": build.version,
        # Another build of the same version may lack the winner's kernel.
        "kernels": [build.cpu_kernel] if device.type == "cpu" else list(build.gpu_architectures),
        "torch": str(torch.__version__),
    }


def _path(key: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder() / f"{digest[:32]}.json"


def _read(path: Path) -> dict[str, Any]:
    """Empty for a file that is absent or damaged."""
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        return {}
    try:
        entry = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}
