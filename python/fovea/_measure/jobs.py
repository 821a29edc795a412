"""A mode applied to a problem: its arguments, whether it applies, and its routes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any

from torch import Tensor

import fovea
from fovea import SkipSoftmax, Sol, Vsa
from fovea._display import Json
from fovea._measure.modes import Mode
from fovea._measure.problem import Problem

SKIP_FACTOR = 500.0


class Backend(str, Enum):
    AUTO = "auto"
    CPU = "cpu"
    SM90 = "sm90"
    SM80 = "sm80"


@dataclass(frozen=True)
class Settings:
    """Those of the sparse modes. SOL's sink comes from the problem."""

    vsa: Vsa = field(default_factory=Vsa)
    sol: Sol = field(default_factory=Sol)
    skip: SkipSoftmax = field(default_factory=lambda: SkipSoftmax(SKIP_FACTOR))
    #: VSA's `gate` and `fine_gate`.
    gates: Mapping[str, Tensor] = field(default_factory=dict)

    def describe(self) -> Json:
        return {
            "sparsity": self.vsa.sparsity,
            "gated": bool(self.gates),
            "tau": self.sol.tau,
            "thresh_type": self.sol.thresh_type,
            "token_order": self.sol.token_order,
            "skip_factor": self.skip.threshold_scale_factor,
        }


def settings_label(settings: Json, results: Sequence[Json]) -> str:
    """What `Settings.describe` gave, in a few words for each sparse mode among `results`."""
    labels = {
        "vsa": f"vsa at sparsity {settings['sparsity']:g}" + " with both gates" * settings["gated"],
        "sol": f"sol at tau {settings['tau']:g} "
        f"({settings['thresh_type']}, {settings['token_order']} order)",
        "skip": f"skip at factor {settings['skip_factor']:g}",
    }
    routers = {result["router"] for result in results}
    return "; ".join(label for router, label in labels.items() if router in routers)


@dataclass(frozen=True)
class Job:
    problem: Problem
    mode: Mode
    settings: Settings
    backend: Backend = Backend.AUTO

    @cached_property
    def sparse(self) -> Vsa | Sol | SkipSoftmax | None:
        match self.mode.router:
            case "vsa":
                return self.settings.vsa
            case "sol":
                return replace(self.settings.sol, sink=self.problem.sink)
            case "skip":
                return self.settings.skip
        return None

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Those of `fovea.attention`."""
        arguments = {**self.problem.arguments, "quant": self.mode.quant}
        if self.backend != Backend.AUTO:  # Sharded attention takes no such argument.
            arguments["backend"] = self.backend.value
        if self.sparse is not None:
            arguments |= {"sparse": self.sparse, "grid": self.problem.grid}
        if isinstance(self.sparse, Vsa):
            arguments |= self.settings.gates
        return arguments

    def obstacle(self) -> str | None:
        """Why a sparse mode does not apply to the problem. A dense one raises instead."""
        problem, sparse = self.problem, self.sparse
        on_curve = isinstance(sparse, Sol) and sparse.token_order != "native"
        if (isinstance(sparse, Vsa) or on_curve) and problem.grid is None:
            return "the tokens' grid is not known"
        if isinstance(sparse, Vsa) and problem.sink:
            return "VSA takes no tokens outside its grid; --drop-sink leaves them out"
        try:
            fovea.explain(**self.arguments)
        except (ValueError, NotImplementedError) as error:
            if sparse is None:
                raise type(error)(f"mode {self.mode.name}: {error}") from error
            return str(error)
        return None

    def routes(self) -> Tensor:
        """Boolean [B,H,Nq,Nk]: the blocks that a sparse mode computes exactly."""
        assert self.sparse is not None
        return self._route(self.sparse)

    def density(self, routes: Tensor) -> float:
        """The share of `routes` among the blocks that hold a visible key."""
        visible = routes.numel()
        if self.problem.causal or self.problem.mask is not None:
            sparse = self.sparse
            densest = replace(sparse, tau=-1e30) if isinstance(sparse, Sol) else SkipSoftmax(0)
            visible = int(self._route(densest).count_nonzero())
        return int(routes.count_nonzero()) / max(visible, 1)

    def _route(self, sparse: Vsa | Sol | SkipSoftmax) -> Tensor:
        problem = self.problem
        return fovea.route(
            problem.q,
            problem.k,
            sparse,
            grid=problem.grid,
            scale=problem.scale,
            causal=problem.causal,
            mask=problem.mask,
            quant=self.mode.quant,
        )


def applicable(
    problem: Problem, modes: Sequence[Mode], settings: Settings, backend: Backend = Backend.AUTO
) -> tuple[list[Job], list[Json]]:
    """The calls to make, and the modes to skip with their reasons. Runs no kernel."""
    # Bad tensors or a wrong backend are an error, and no reason to skip.
    fovea.explain(**problem.arguments, backend=backend.value)
    calls, skipped = [], []
    for mode in modes:
        call = Job(problem, mode, settings, backend)
        if reason := call.obstacle():
            skipped.append({"mode": mode.name, "reason": reason})
        else:
            calls.append(call)
    return calls, skipped


def skipped_lines(skipped: Sequence[Json]) -> list[str]:
    """One line for each reason."""
    modes: dict[str, dict[str, None]] = {}
    for each in skipped:
        modes.setdefault(each["reason"], {})[each["mode"]] = None
    return [f"Skipped {', '.join(names)}: {reason}" for reason, names in modes.items()]
