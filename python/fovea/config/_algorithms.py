"""The values of a config's `sparse`: an algorithm with its keys, or a function."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from torch import Tensor

from fovea._sparse import METHODS, BlockSparse, Method
from fovea.config import _values as read
from fovea.config._values import HERE, Fraction, Number, one_of, sizes

#: The type of each key of each algorithm. The keys are the arguments of its class in `METHODS`.
ALGORITHMS: Mapping[str, Mapping[str, object]] = {
    "auto": {"method": Any},
    "vsa": {
        "sparsity": Fraction,
        "tile": Annotated[tuple[int, ...], sizes(4, 4, 8)],
        "reference_sparsity": Fraction,
    },
    "sla": {"sparsity": Fraction, "block": Annotated[tuple[int, ...], sizes(128, 64)]},
    "sol": {
        "tau": Number,
        "thresh_type": Annotated[str, one_of("diag", "exact")],
        "token_order": Annotated[str, one_of("native", "morton", "hilbert")],
    },
    "clustered": {"density": Fraction},
    "skip_softmax": {"threshold_scale_factor": Number, "target_sparsity": Fraction},
}
KEYS = ("algorithm", *dict.fromkeys(key for keys in ALGORITHMS.values() for key in keys))
#: TensorRT-LLM's and LightX2V's spellings of the keys, and of the algorithms.
ALIASES = {"vsa_sparsity": "sparsity", "sparsity_ratio": "sparsity", "sparse_algo": "algorithm"}
_SYNONYMS = {"sol_attn": "sol", "softmax_skip": "skip_softmax"}

#: A user's function of Q, K and the call's place.
Router: TypeAlias = Callable[[Tensor, Tensor, Any], BlockSparse | None]


@dataclass(frozen=True)
class Calibrated:
    """Skip-softmax, with the factor that the checkpoint's own formula gives.

    Attributes:
        target_sparsity: From 0 to 1. None is the checkpoint's.
    """

    target_sparsity: Fraction | None = None

    _name, _amount = "skip_softmax", None

    def __post_init__(self) -> None:
        read.parse_fields(self, vars(self))


@dataclass(frozen=True)
class Auto:
    """`sparse="auto"`, with another method for weights that were not trained with one.

    Attributes:
        method: Such as `fovea.Clustered(0.1)`. The guard and the dense steps and layers apply.
    """

    method: Any

    _name, _amount = "auto", None

    def __post_init__(self) -> None:
        # Its own keys alone, so that it cannot nest.
        method = _read("method", self.method, [key for key in KEYS if key != "method"])
        if not isinstance(method, Method) or method._is_trained:
            raise read.bad("method", self.method, "one that needs no training, such as sol")
        object.__setattr__(self, "method", method)


def is_auto(sparse: object) -> bool:
    return isinstance(sparse, Auto) or sparse == "auto"


def is_for_self_alone(sparse: object) -> bool:
    """Whether it needs the layout of the tokens, which only self-attention has."""
    return callable(sparse) or is_auto(sparse) or getattr(sparse, "_reads_tokens", False)


def is_trained(sparse: object) -> bool:
    return isinstance(sparse, Method) and sparse._is_trained


def read_sparse(value: Any, *, key: str = HERE) -> Any:
    """A method, a `Calibrated`, a `Router`, an `Auto`, "auto" or None."""
    return _read(key, value, KEYS)


def spell_method(method: Method) -> dict[str, object]:
    """With every key, so that `read_sparse` gives it back whatever the defaults then are."""
    values = {key: getattr(method, key) for key in ALGORITHMS[method._name]}
    listed = {key: list(x) if isinstance(x, tuple) else x for key, x in values.items()}
    return {"algorithm": method._name} | {key: x for key, x in listed.items() if x is not None}


def _read(key: str, value: Any, keys: Collection[str]) -> Any:
    if isinstance(value, type):
        raise ValueError(f"{key} is the class {value.__name__}; give an instance of it")
    if isinstance(value, BlockSparse):
        raise ValueError(f"{key} is a BlockSparse of one shape; give a function that returns it")
    for name in ("sink", "prefix") if isinstance(value, Method) else ():
        if tokens := getattr(value, name, None):
            raise ValueError(f"{key}.{name} is {tokens}; leave it out, since the model gives it")
    if isinstance(value, (Method, Calibrated, Auto)) or callable(value):
        return value
    if read.is_nothing(value) or read.truth(value) is False:
        return None
    value = {"algorithm": value} if isinstance(value, str) else value
    values = read.given(read.keys(key, value, keys, ALIASES))
    name = read.word(f"{key}.algorithm", values.pop("algorithm", None), [*ALGORITHMS, *_SYNONYMS])
    name = _SYNONYMS.get(name, name)
    if foreign := [each for each in values if each not in ALGORITHMS[name]]:
        raise ValueError(f"{key}.{foreign[0]} is no setting of {name}; leave it out")
    values = {k: read.parse(ALGORITHMS[name][k], f"{key}.{k}", v) for k, v in values.items()}
    if name == "auto":
        with read.within(f"{key}."):
            return Auto(**values) if values else name
    target = values.pop("target_sparsity", None)  # A factor wins over it.
    with read.within(f"{key}: "):
        is_calibrated = name == Calibrated._name and not values
        return Calibrated(target) if is_calibrated else METHODS[name](**values)
