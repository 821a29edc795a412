"""Clustered attention."""

from dataclasses import dataclass
from typing import Any

from fovea._checks import to_number
from fovea._sparse._method import Method


@dataclass(frozen=True)
class Clustered(Method):
    density: float = 0.15
    sink: Any = None

    _name = "clustered"

    def _settings(self) -> dict[str, Any]:
        return {"density": to_number("density", self.density), "sink": self.sink}
