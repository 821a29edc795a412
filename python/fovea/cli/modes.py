"""The ways of computing attention that the commands compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fovea import Sage


@dataclass(frozen=True)
class Mode:
    name: str
    #: The relative error on N(0,1) inputs above which `bench` calls the result wrong.
    bound: float
    #: Keyword arguments of `fovea.attention`.
    options: Mapping[str, Any]


EXACT = Mode("exact", 0.005, {})

MODES = {
    mode.name: mode
    for mode in (
        EXACT,
        Mode("8bit", 0.055, {"quant": Sage()}),
        Mode("int8-k1", 0.055, {"quant": Sage(qk="int8", pv="fp8", k_block=1)}),
        Mode("int8-k4", 0.055, {"quant": Sage(qk="int8", pv="fp8", k_block=4)}),
        Mode("int8-k16", 0.055, {"quant": Sage(qk="int8", pv="fp8", k_block=16)}),
        Mode("fp8-k1", 0.055, {"quant": Sage(qk="fp8", pv="fp8", k_block=1)}),
        Mode("fp8-k4", 0.055, {"quant": Sage(qk="fp8", pv="fp8", k_block=4)}),
    )
}

DEFAULT = ("exact", "8bit")


def select(names: Sequence[str] | None) -> list[Mode]:
    """The modes that `--mode` names, each once and in the order given."""
    chosen: dict[str, Mode] = {}
    for name in map(str.strip, ",".join(names or DEFAULT).split(",")):
        if name == "all":
            chosen |= MODES
        elif name in MODES:
            chosen[name] = MODES[name]
        else:
            raise ValueError(f"--mode is {name!r}; use all, or any of {', '.join(MODES)}")
    return list(chosen.values())
