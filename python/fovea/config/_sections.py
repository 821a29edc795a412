"""The parts of a config: an 8-bit recipe, an override, and the sizes of a mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from fovea._sage import Sage
from fovea.config import _values as read
from fovea.config._algorithms import is_auto, is_for_self_alone, read_sparse
from fovea.config._values import HERE, Count, Flag, Size, one_of

ROLES = (
    "self",
    "cross",
    "image",
    "audio_self",
    "audio_cross",
    "audio_to_video",
    "video_to_audio",
    "refiner",
)
PHASES = ("early", "late")
KERNELS = ("auto", "fovea", "sdpa")


class _Recipe(read.Section):
    qk: Annotated[str, one_of("int8", "fp8")] = Sage.qk
    pv: Annotated[str, one_of("auto", "fp8", "16bit")] = Sage.pv
    q_block: Count = Sage.q_block
    k_block: Count | None = Sage.k_block
    v_block: Count = Sage.v_block
    smooth: Flag = Sage.smooth
    rotate: Flag = Sage.rotate


def read_quant(value: object) -> Sage | None:
    if isinstance(value, Sage):
        return value
    if read.is_nothing(value) or isinstance(read.truth(value), bool):
        return Sage() if read.truth(value) is True else None
    if not isinstance(value, Mapping):
        raise read.bad(HERE, value, "true, false, or a recipe such as {qk: int8, k_block: 4}")
    recipe = read.parse(_Recipe, HERE, value)
    with read.within(f"{HERE}: "):
        return Sage(**dict(recipe))


def _transformer(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise read.bad(HERE, value, "a name, such as transformer_2")
    return value.strip().lower()


def _roles(value: object) -> tuple[str, ...]:
    return tuple(read.word(HERE, role, ROLES) for role in read.items(value))


def _layers(value: object) -> tuple[int, ...] | None:
    if read.says(value, "none"):
        return ()  # The word says no layers, where null says all of them.
    return None if read.is_nothing(value) else read.layers(HERE, value)


def _or_all(reader: Callable[[Any], object]) -> PlainValidator:
    return PlainValidator(lambda value: None if read.is_nothing(value) else reader(value))


def _or_inherit(reader: Callable[[Any], object]) -> PlainValidator:
    return PlainValidator(lambda value: "inherit" if read.says(value, "inherit") else reader(value))


@dataclass(frozen=True, kw_only=True)
class Override:
    """Other settings for the call sites that match all of the first four fields.

    Attributes:
        transformer: A pipeline's component, such as "transformer_2". None matches all.
        roles: The kinds of attention. The default is "self" alone.
        layers: A list, or text such as "0,2-4". None matches all.
        phase: "early" or "late". None matches both.
        quant, sparse, kernel: As in `Config`. "inherit" leaves the setting as it is.
    """

    transformer: Annotated[str | None, _or_all(_transformer)] = None
    roles: Annotated[Any, PlainValidator(_roles)] = ("self",)
    layers: Annotated[Any, PlainValidator(_layers)] = None
    phase: Annotated[str | None, _or_all(partial(read.word, HERE, known=PHASES))] = None
    quant: Annotated[Any, _or_inherit(read_quant)] = "inherit"
    sparse: Annotated[Any, _or_inherit(read_sparse)] = "inherit"
    kernel: Annotated[str, one_of(*KERNELS, "inherit")] = "inherit"

    def __post_init__(self) -> None:
        read.parse_fields(self, vars(self))
        for name in ("roles", "layers"):
            if getattr(self, name) == ():
                raise ValueError(f"{name} is empty, so nothing matches; name some or leave it out")
        if is_auto(self.sparse):
            raise ValueError("sparse is auto, which is for the whole model; name an algorithm")
        if is_for_self_alone(self.sparse) and set(self.roles) != {"self"}:
            raise ValueError(
                f"sparse is {type(self.sparse).__name__} and roles is {list(self.roles)}, but it "
                "works only on the role self; use clustered or skip_softmax for the others"
            )
        check_kernel(self.kernel, self.quant, self.sparse)


def check_kernel(kernel: str, quant: object, sparse: object) -> None:
    for name, value in (("quant", quant), ("sparse", sparse)):
        if kernel == "sdpa" and value not in (None, "inherit"):
            raise ValueError(
                f"kernel is sdpa, which is exact and dense, but {name} is set; leave out one"
            )


def read_override(value: object) -> Override:
    if isinstance(value, Override):
        return value
    names = [field.name for field in fields(Override)]
    settings = read.keys(HERE, value, names, {"role": "roles", "layer": "layers"})
    with read.within(f"{HERE}."):
        return Override(**settings)


_Sides = Annotated[
    tuple[Size, Size], BeforeValidator(read.items), read.expecting("[rows, columns], each from 1")
]


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """The sizes of a `fovea.parallel.Mesh`, and whether Ulysses overlaps the projections."""

    ulysses: Size = 1
    ring: Size = 1
    attn2d: _Sides = (1, 1)
    tp: Size = 1
    cfg: Size = 1
    async_ulysses: Flag = False

    def __post_init__(self) -> None:
        read.parse_fields(self, vars(self))
        if self.cfg > 2:
            raise read.bad("cfg", self.cfg, "1 or 2")
        if self.ring > 1 and self.attn2d != (1, 1):
            sides = list(self.attn2d)
            raise ValueError(f"ring is {self.ring} and attn2d is {sides}; use one of them")
        if self.async_ulysses and (self.ring > 1 or (self.ulysses == 1 and self.ranks > 1)):
            raise ValueError("async_ulysses needs ulysses above 1 and ring at 1")

    @property
    def ranks(self) -> int:
        return self.ulysses * self.ring * math.prod(self.attn2d) * self.tp * self.cfg
