"""The saved figures, and their JSON file.

`sections` maps a section to its rows, a row maps each column to a cell, and a cell holds whichever
of `ms`, `us`, `tops`, `error`, `density`, `extra_share`, `wrong` and `refused` it has. A row's
`run` is a key of `runs`, which says where it was measured.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path

import torch

import fovea
from _figures.plan import SECTIONS, Scale
from fovea import _files
from fovea._display import Json
from fovea._files import replacing
from fovea._measure import devices

_HEADER = {"format": "fovea-figures", "version": 1}

#: A section, the name of one of its rows, and that row's cells.
Measured = tuple[str, str, dict[str, Json]]


def rounded(**values: float | None) -> Json:
    """Without those that are unknown or not finite."""
    return {
        name: float(f"{value:.5g}")
        for name, value in values.items()
        if value is not None and math.isfinite(value)
    }


def cell(error: float | None, bound: float, **values: float | None) -> Json:
    """`error` is None or NaN for a result that is not finite."""
    kept = rounded(**values, error=error)
    return kept if error is not None and error <= bound else {**kept, "wrong": True}


def describe_run(device: torch.device, scale: Scale, rivals: Mapping[str, str]) -> Json:
    software = devices.software()
    versions = {"PyTorch": software["torch"].partition("+")[0]}
    if cudnn := software["cudnn"]:
        versions["cuDNN"] = f"{cudnn // 10000}.{cudnn % 10000 // 100}"
    if software["torch_cuda"]:
        versions["CUDA"] = software["torch_cuda"]
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": devices.label(devices.describe(device)),
        "fovea": fovea.__version__,
        "versions": versions | dict(rivals),
        "method": asdict(scale.method),
        "tiny": scale.tiny,
    }


@dataclass
class Figures:
    runs: dict[str, Json] = field(default_factory=dict)
    sections: dict[str, dict[str, Json]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Figures":
        _files.check_readable(path)
        try:
            saved = json.loads(path.read_text())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(saved, dict) or {key: saved.get(key) for key in _HEADER} != _HEADER:
            raise ValueError(f"{path} is no file of figures; it must have {json.dumps(_HEADER)}")
        return cls(saved["runs"], saved["sections"])

    @property
    def has_dry_run(self) -> bool:
        return any(run.get("tiny") for run in self.runs.values())

    def rows(self, section: str) -> dict[str, Json]:
        return self.sections.get(section, {})

    def cell(self, section: str, row: str, column: str) -> Json:
        """Empty if it has not been measured."""
        found: Json = self.rows(section).get(row, {}).get(column, {})
        return found

    def runs_of(self, section: str) -> list[Json]:
        return [self.runs[row["run"]] for row in self.rows(section).values()]

    def add(self, section: str, name: str, cells: Json, run: Json) -> None:
        """Replaces the whole row, so that figures side by side are always from one run."""
        key = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:6]
        self.runs[key] = run
        self.sections.setdefault(section, {})[name] = {**cells, "run": key}
        used = {row["run"] for rows in self.sections.values() for row in rows.values()}
        self.runs = {key: run for key, run in self.runs.items() if key in used}

    def merge(self, newer: "Figures", sections: Sequence[str]) -> None:
        for section in sections:
            for name, row in newer.rows(section).items():
                self.add(section, name, row, newer.runs[row["run"]])

    def save(self, path: Path) -> None:
        sections = {name: _lines(self.rows(name), 2) for name in SECTIONS if self.rows(name)}
        whole = {key: json.dumps(value) for key, value in _HEADER.items()}
        whole |= {"runs": _lines(self.runs, 1), "sections": _object(sections, 1)}
        with replacing(path) as draft:
            draft.write_text(_object(whole, 0) + "\n")


def _lines(items: Mapping[str, Json], depth: int) -> str:
    """One line for each item, which keeps the file short and its diffs readable."""
    return _object({key: json.dumps(item, allow_nan=False) for key, item in items.items()}, depth)


def _object(texts: Mapping[str, str], depth: int) -> str:
    margin = "\n" + " " * depth
    members = ",".join(f"{margin} {json.dumps(key)}: {text}" for key, text in texts.items())
    return f"{{{members}{margin}}}"
