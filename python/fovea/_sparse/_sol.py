"""Sol-Attn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fovea._checks import to_ints, to_number, to_str
from fovea._sparse._method import Method
from fovea._sparse._sinks import Sink, Videos, count, hull


@dataclass(frozen=True)
class Sol(Method):
    """Sol-Attn (arXiv 2607.24027), which needs no training.

    Blocks of 64 keys that score above a threshold are exact. Each of the others stands in as one
    key, its mean.

    Attributes:
        tau: The threshold, in standard deviations above the mean block score. Larger is sparser.
        thresh_type: Whose spread counts: "diag" for each channel's alone, or "exact" for that of
            the scores themselves.
        sink: The (start, stop) of tokens, such as text, that are always exact: as keys and as
            queries.
        token_order: How tokens are cut into blocks: "native", "morton" or "hilbert". The curves
            need `grid`, which covers the tokens outside the sink.
    """

    tau: float = 1.0
    thresh_type: str = "diag"
    sink: tuple[int, int] | None = None
    token_order: str = "native"

    _name = "sol"
    _has_backward = False
    _amount = "tau"
    _reads_tokens = True
    _takes_sink = True
    _has_proxies = True

    def __post_init__(self) -> None:
        Method.__post_init__(self)
        if not torch.compiler.is_compiling():  # A list would not hash.
            object.__setattr__(self, "sink", self._settings()["sink"])

    def _settings(self) -> dict[str, Any]:
        return {
            "tau": to_number("tau", self.tau),
            "thresh_type": to_str("thresh_type", self.thresh_type),
            "sink": None if self.sink is None else to_ints("sink", self.sink, "start", "stop"),
            "token_order": to_str("token_order", self.token_order),
        }

    @property
    def _needs_grid(self) -> bool:
        return self.token_order != "native"

    def _fit(self, grid: Sequence[int] | None, sink: Sink, videos: Videos) -> tuple[Method, str]:
        fitted, why = replace(self, sink=hull(sink)), f"tau {self.tau:g}"
        # Its one range may take in tokens of the grid.
        if self._needs_grid and (grid is None or count(fitted.sink) != count(sink)):
            why += ", in native order, since the tokens are not one grid"
            return replace(fitted, token_order="native"), why
        return fitted, why

    def _denser(self, halvings: float) -> Method | None:
        # Below a tau of 0 most blocks are kept.
        return replace(self, tau=self.tau - halvings) if self.tau >= halvings else None

    def _densest(self) -> Method:
        return replace(self, tau=-1e30)
