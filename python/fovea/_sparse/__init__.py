"""The sparse methods. Each module holds all that Python knows of one."""

from fovea._checks import wrong_type
from fovea._sparse._block_sparse import BlockSparse
from fovea._sparse._clustered import Clustered
from fovea._sparse._method import Method
from fovea._sparse._skip_softmax import SkipSoftmax
from fovea._sparse._sla import Sla
from fovea._sparse._sol import Sol
from fovea._sparse._vsa import Vsa

__all__ = [
    "METHODS",
    "BlockSparse",
    "Clustered",
    "Method",
    "SkipSoftmax",
    "Sla",
    "Sol",
    "Vsa",
    "to_method",
]

METHODS: dict[str, type[Method]] = {
    method._name: method for method in (Vsa, Sla, Sol, Clustered, SkipSoftmax, BlockSparse)
}


def to_method(name: str, value: object, alternative: str = "None or ") -> Method:
    if not isinstance(value, Method):
        *others, last = (method.__name__ for method in METHODS.values())
        raise wrong_type(name, value, f"{alternative}a fovea.{', '.join(others)} or {last}")
    return value
