"""The values of a config's `sparse`. Each algorithm has a class here, with its keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from torch import Tensor

from fovea._sparse import BlockSparse, SkipSoftmax, Sol, Vsa
from fovea.config import _values as read
from fovea.config._values import HERE, Fraction, Number, one_of


@dataclass(frozen=True)
class Calibrated:
    """Skip-softmax, with the factor that the checkpoint's own formula gives.

    Attributes:
        target_sparsity: From 0 to 1. None is the checkpoint's.
    """

    target_sparsity: Fraction | None = None

    def __post_init__(self) -> None:
        read.parse_fields(self, vars(self))


#: A user's function of Q, K and the call's place.
Router: TypeAlias = Callable[[Tensor, Tensor, Any], BlockSparse | None]
Method: TypeAlias = Vsa | Sol | SkipSoftmax | Calibrated | Router | Literal["auto"]


class Algorithm(read.Section):
    """A subclass's fields are its keys, of which the first says how sparse it is.

    The class attributes' defaults describe a `Router`, which has no keys.
    """

    #: The types that stand for it in Python. The keys build the first.
    types: ClassVar[tuple[type, ...]] = ()
    #: Whether it serves roles other than "self", whose tokens have no known layout.
    any_role: ClassVar[bool] = False
    #: Whether the weights are trained with it, in every layer and step.
    trained: ClassVar[bool] = False

    def build(self) -> Any:
        return self.types[0](**dict(self))


class _Auto(Algorithm):
    def build(self) -> str:
        return "auto"


class _Vsa(Algorithm):
    types, trained = (Vsa,), True
    sparsity: Fraction = Vsa.sparsity


class _Sol(Algorithm):
    types = (Sol,)
    tau: Number = Sol.tau
    thresh_type: Annotated[str, one_of("diag", "exact")] = Sol.thresh_type
    token_order: Annotated[str, one_of("native", "morton", "hilbert")] = Sol.token_order


class _SkipSoftmax(Algorithm):
    types, any_role = (SkipSoftmax, Calibrated), True
    threshold_scale_factor: Number | None = None
    target_sparsity: Fraction | None = None

    def build(self) -> SkipSoftmax | Calibrated:
        factor = self.threshold_scale_factor
        return Calibrated(self.target_sparsity) if factor is None else SkipSoftmax(factor)


ALGORITHMS: Mapping[str, type[Algorithm]] = {
    "auto": _Auto,
    "vsa": _Vsa,
    "sol": _Sol,
    "skip_softmax": _SkipSoftmax,
}
KEYS = ("algorithm", *(key for each in ALGORITHMS.values() for key in each.model_fields))
#: TensorRT-LLM's spellings of the keys, and of the algorithms.
ALIASES = {"vsa_sparsity": "sparsity", "sparse_algo": "algorithm"}
_SYNONYMS = {"sol_attn": "sol", "softmax_skip": "skip_softmax"}


def name_of(method: object) -> str | None:
    """None unless `method` is of an algorithm's types."""
    return next((name for name, each in ALGORITHMS.items() if isinstance(method, each.types)), None)


def algorithm_of(method: Method) -> type[Algorithm]:
    return ALGORITHMS.get(name_of(method) or "", Algorithm)


def read_sparse(value: Any, *, key: str = HERE) -> Any:
    """A `Method` or None, from itself, an algorithm's name, or a mapping."""
    if isinstance(value, type):
        raise ValueError(f"{key} is the class {value.__name__}; give an instance of it")
    if isinstance(value, BlockSparse):
        raise ValueError(f"{key} is a BlockSparse of one shape; give a function that returns it")
    if name_of(value) and getattr(value, "sink", None) is not None:
        raise ValueError(f"{key}.sink is {value.sink}; leave it out, since the model gives it")
    if name_of(value) or callable(value):
        return value
    if read.is_nothing(value) or read.truth(value) is False:
        return None
    value = {"algorithm": value} if isinstance(value, str) else value
    values = read.given(read.keys(key, value, KEYS, ALIASES))
    name = read.word(f"{key}.algorithm", values.pop("algorithm", None), [*ALGORITHMS, *_SYNONYMS])
    name = _SYNONYMS.get(name, name)
    if foreign := [each for each in values if each not in ALGORITHMS[name].model_fields]:
        raise ValueError(f"{key}.{foreign[0]} is no setting of {name}; leave it out")
    settings = read.parse(ALGORITHMS[name], key, values)
    with read.within(f"{key}: "):
        return settings.build()
