"""The ways of computing attention that the commands compare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fovea import Clustered, Sage, SkipSoftmax, Sla, Sol, Vsa
from fovea._measure.problem import error_bound
from fovea._sparse import Method


@dataclass(frozen=True)
class Settings:
    """Those of the sparse modes, named as in options and reports. A sink comes from the problem."""

    sparsity: float = Vsa.sparsity
    tau: float = Sol.tau
    thresh_type: str = Sol.thresh_type
    token_order: str = Sol.token_order
    skip_factor: float = 500.0
    density: float = Clustered.density
    #: `gate` and `fine_gate`, for a method that takes them.
    gates: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for router in ROUTERS.values():
            router.method(self)  # Refuses a bad value.

    def describe(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "gates"}
        return {**values, "gated": bool(self.gates)}


@dataclass(frozen=True)
class Router:
    """A sparse method as the commands offer it."""

    method: Callable[[Settings], Method]
    #: Its settings in a few words, as a format for `Settings.describe`.
    label: str
    #: Of its bars in a chart: exact, and then 8-bit.
    colours: tuple[str, str]
    #: For its float64 answer: its blocks are tiles of the grid, and not runs of tokens.
    is_tiled: bool = False
    #: Likewise: a block that is left out stands in as one key, its mean.
    has_proxies: bool = False
    #: Its blocks are no runs of tokens, and their means weigh the keys as the mean query does.
    is_by_content: bool = False
    #: What a reader of its error must know.
    caveat: Sequence[str] = ()


ROUTERS = {
    "vsa": Router(
        lambda given: Vsa(given.sparsity),
        "vsa at sparsity {sparsity:g}{gates}",
        ("#332288", "#9C94D6"),
        is_tiled=True,
        caveat=(
            "VSA is for weights trained with it, and runs here without their gates.",
            "On other weights it is only an approximation, and can be a poor one.",
        ),
    ),
    "sla": Router(
        lambda given: Sla(given.sparsity),
        "sla at sparsity {sparsity:g}",
        ("#555555", "#B4B4B4"),
        caveat=("SLA is for weights trained with it. On others it can be a poor approximation.",),
    ),
    "sol": Router(
        lambda given: Sol(given.tau, given.thresh_type, token_order=given.token_order),
        "sol at tau {tau:g} ({thresh_type}, {token_order} order)",
        ("#882255", "#EE99AA"),
        has_proxies=True,
    ),
    "clustered": Router(
        lambda given: Clustered(given.density),
        "clustered at density {density:g}",
        ("#994F00", "#DDB27C"),
        has_proxies=True,
        is_by_content=True,
    ),
    "skip": Router(
        lambda given: SkipSoftmax(given.skip_factor),
        "skip at factor {skip_factor:g}",
        ("#225555", "#7CC4B8"),
    ),
}


def settings_label(settings: Mapping[str, Any], results: Sequence[Mapping[str, Any]]) -> str:
    """What `Settings.describe` gave, in a few words for each sparse mode among `results`."""
    used = {result.get("router") for result in results}
    labels = "; ".join(router.label for name, router in ROUTERS.items() if name in used)
    return labels.format(**settings, gates=" with both gates" * settings["gated"])


@dataclass(frozen=True)
class Mode:
    name: str
    quant: Sage | None = None
    #: The key in `ROUTERS` of what chooses the blocks to compute. None computes them all.
    router: str | None = None

    @property
    def bound(self) -> float:
        """The relative error above which `bench` calls the result wrong."""
        return error_bound(exact=self.quant is None)

    def judge(self, error: float | None) -> dict[str, Any]:
        passed = error is not None and error <= self.bound
        return {"error": error, "bound": self.bound, "passed": passed}

    def method(self, settings: Settings | None = None) -> Method | None:
        return ROUTERS[self.router].method(settings or Settings()) if self.router else None


EXACT = Mode("exact")
EIGHT_BIT = Mode("8bit", Sage())
_FORMS = (("", None), ("-8bit", Sage()))

MODES = {
    mode.name: mode
    for mode in (
        EXACT,
        EIGHT_BIT,
        Mode("int8-k1", Sage(qk="int8", pv="fp8", k_block=1)),
        Mode("int8-k4", Sage(qk="int8", pv="fp8", k_block=4)),
        Mode("int8-k16", Sage(qk="int8", pv="fp8", k_block=16)),
        Mode("int8-pv16", Sage(qk="int8", pv="16bit")),
        Mode("fp8-k1", Sage(qk="fp8", pv="fp8", k_block=1)),
        Mode("fp8-k4", Sage(qk="fp8", pv="fp8", k_block=4)),
        *(Mode(name + suffix, quant, name) for name in ROUTERS for suffix, quant in _FORMS),
    )
}

GROUPS = {
    "all": list(MODES),
    "dense": [name for name, mode in MODES.items() if not mode.router],
    "sparse": [name for name, mode in MODES.items() if mode.router],
}
