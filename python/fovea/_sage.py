"""The 8-bit recipe."""

from dataclasses import dataclass
from typing import Any

from fovea._checks import to_bool, to_str, wrong_type
from fovea._record import Record


@dataclass(frozen=True)
class Sage(Record):
    """An 8-bit recipe, after SageAttention (arXiv 2410.02367 and 2411.10958).

    Attributes:
        qk: The format of Q and K: "int8" or "fp8".
        pv: The format of the probabilities and V: "fp8", "16bit", or "auto" for the backend's
            fastest.
        q_block: Consecutive queries that share a scale: 1.
        k_block: Consecutive keys that share a scale: 1, 4 or 16 for INT8; 1 or 4 for FP8. None
            is the largest.
        v_block: Channels of V that share a scale: 1.
        smooth: Subtract the means of K and V before rounding, and account for them afterwards.
            V's is subtracted only as far as that makes no value larger.
        rotate: Rotate Q and K by a Hadamard matrix, which spreads large channels over all of them.
    """

    qk: str = "int8"
    pv: str = "auto"
    q_block: int = 1
    k_block: int | None = None
    v_block: int = 1
    smooth: bool = True
    rotate: bool = True

    _option = "quant"
    _name = "sage"

    def _settings(self) -> dict[str, Any]:
        return {
            "qk": to_str("qk", self.qk),
            "pv": to_str("pv", self.pv),
            "q_block": _to_block("q_block", self.q_block),
            "k_block": None if self.k_block is None else _to_block("k_block", self.k_block),
            "v_block": _to_block("v_block", self.v_block),
            "smooth": to_bool("smooth", self.smooth),
            "rotate": to_bool("rotate", self.rotate),
        }


def _to_block(name: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, int):
        raise wrong_type(name, size, "an int")
    if abs(size) >= 2**31:
        raise ValueError(f"{name} is {size}; blocks hold 1, 4 or 16")
    return size


def to_recipe(name: str, value: object) -> Sage:
    if not isinstance(value, Sage):
        raise wrong_type(name, value, "None or a fovea.Sage")
    return value
