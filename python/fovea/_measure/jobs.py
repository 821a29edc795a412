"""A mode applied to a problem: its arguments, whether it applies, and its routes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

from torch import Tensor

import fovea
from fovea._display import Json
from fovea._measure.modes import Mode, Settings
from fovea._measure.problem import Problem
from fovea._sparse import Method
from fovea._words import prefixing

#: Tokens to a block of the kernels.
BLOCK = 64


class Backend(str, Enum):
    AUTO = "auto"
    CPU = "cpu"
    SM90 = "sm90"
    SM80 = "sm80"
    SM86 = "sm86"


@dataclass(frozen=True)
class Job:
    problem: Problem
    mode: Mode
    settings: Settings
    backend: Backend = Backend.AUTO

    @cached_property
    def sparse(self) -> Method | None:
        method = self.mode.method(self.settings)
        if method and method._takes_sink:
            # It may take fewer ranges than the problem has.
            fitted: Any = method._fit(self.problem.grid, self.problem.sink, ())[0]
            return replace(method, sink=fitted.sink)  # type: ignore[type-var]
        return method

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Those of `fovea.attention`."""
        arguments = {**self.problem.arguments, "quant": self.mode.quant}
        if self.backend != Backend.AUTO:  # Sharded attention takes no such argument.
            arguments["backend"] = self.backend.value
        if self.sparse is not None:
            arguments |= {"sparse": self.sparse, "grid": self.problem.grid}
        if self.sparse and self.sparse._takes_gates:
            arguments |= self.settings.gates
        return arguments

    def obstacle(self) -> str | None:
        """Why a sparse mode does not apply to the problem. A dense one raises instead."""
        problem, sparse = self.problem, self.sparse
        if sparse is None:
            with prefixing(f"mode {self.mode.name}: "):
                fovea.explain(**self.arguments)
            return None
        if sparse._needs_grid and problem.grid is None:
            return "the tokens' grid is not known"
        if sparse._needs_grid and problem.sink and not sparse._takes_sink:
            name = sparse._name.upper()
            return f"{name} takes no tokens outside its grid; --drop-sink leaves them out"
        try:
            fovea.explain(**self.arguments)
        except (ValueError, NotImplementedError) as error:
            return str(error)
        return None

    def routes(self, **changes: Any) -> Tensor:
        """Boolean [B,H,Nq,Nk]: the blocks that a sparse mode computes exactly."""
        return fovea.route(**self._route_arguments | changes)

    def blocks(self, **changes: Any) -> tuple[Tensor, Tensor]:
        """The block of `routes` that each token is in: [B,H,Sq] and [B,Hkv,Sk]."""
        queries, keys = fovea.order(**self._route_arguments | changes)
        down, across = (self.sparse or Method())._block_shape
        # The slots that hold no token sort first.
        return (
            queries.argsort()[..., -self.problem.q.shape[1] :] // down,
            keys.argsort()[..., -self.problem.k.shape[1] :] // across,
        )

    @property
    def _route_arguments(self) -> dict[str, Any]:
        unused = ("v", "backend", *self.settings.gates)
        return {name: value for name, value in self.arguments.items() if name not in unused}

    def density(self, routes: Tensor) -> float:
        """The share of `routes` among the blocks that hold a visible key."""
        visible = routes.numel()
        if self.sparse and (self.problem.causal or self.problem.mask is not None):
            visible = int(self.routes(sparse=self.sparse._densest()).count_nonzero())
        return int(routes.count_nonzero()) / max(visible, 1)


def applicable(
    problem: Problem, modes: Sequence[Mode], settings: Settings, backend: Backend = Backend.AUTO
) -> tuple[list[Job], list[Json]]:
    """The jobs to run, and the modes to skip with their reasons. Runs no kernel."""
    # Bad tensors or a wrong backend are an error, and no reason to skip.
    fovea.explain(**problem.arguments, backend=backend.value)
    jobs = [Job(problem, mode, settings, backend) for mode in modes]
    reasons = {job.mode.name: job.obstacle() for job in jobs}
    skipped = [{"mode": name, "reason": reason} for name, reason in reasons.items() if reason]
    return [job for job in jobs if not reasons[job.mode.name]], skipped


def skipped_lines(skipped: Sequence[Json]) -> list[str]:
    """One line for each reason."""
    modes: dict[str, dict[str, None]] = {}
    for each in skipped:
        modes.setdefault(each["reason"], {})[each["mode"]] = None
    return [f"Skipped {', '.join(names)}: {reason}" for reason, names in modes.items()]
