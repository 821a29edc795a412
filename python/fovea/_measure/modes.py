"""The ways of computing attention that the commands compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fovea import Sage
from fovea._measure.problem import error_bound

Router = Literal["vsa", "sol", "skip"]


@dataclass(frozen=True)
class Mode:
    name: str
    quant: Sage | None = None
    #: What chooses the blocks to compute. None computes them all.
    router: Router | None = None

    @property
    def bound(self) -> float:
        """The relative error above which `bench` calls the result wrong."""
        return error_bound(exact=self.quant is None)


EXACT = Mode("exact")
EIGHT_BIT = Mode("8bit", Sage())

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
        Mode("vsa", None, "vsa"),
        Mode("vsa-8bit", Sage(), "vsa"),
        Mode("sol", None, "sol"),
        Mode("sol-8bit", Sage(), "sol"),
        Mode("skip", None, "skip"),
        Mode("skip-8bit", Sage(), "skip"),
    )
}

GROUPS = {
    "all": list(MODES.values()),
    "dense": [mode for mode in MODES.values() if not mode.router],
    "sparse": [mode for mode in MODES.values() if mode.router],
}
NAMES = ", ".join([*MODES, *GROUPS])


def select(names: Sequence[str]) -> list[Mode]:
    """The modes that `--mode` names, each once and in the order given."""
    chosen = []
    for name in map(str.strip, ",".join(names).split(",")):
        if name not in MODES and name not in GROUPS:
            raise ValueError(f"--mode is {name!r}; use any of {NAMES}")
        chosen += GROUPS.get(name) or [MODES[name]]
    return list(dict.fromkeys(chosen))
