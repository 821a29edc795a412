"""The types of a config's values, which are text in a file and typed in Python.

pydantic validates them. This module adds the spellings that people use, and words each refusal as
the key's path, the value, and what would work.
"""

import difflib
import functools
import itertools
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, WrapValidator

from fovea._words import brief

MAX_LAYERS = 4096
#: In a validator's message, it stands for the value's path, such as `overrides[2].layers`.
HERE = "<here>"

_NOTHING = ("~", "null", "none")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def parse(kind: Any, key: str, value: object) -> Any:
    """`value` as the type `kind`. The first fault raises `ValueError`, with its path from `key`."""
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as faults:
        fault = faults.errors()[0]
        path = key + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in fault["loc"])
        raise ValueError(str(fault["ctx"]["error"]).replace(HERE, path, 1)) from None


def parse_fields(instance: Any, values: Mapping[str, object]) -> None:
    """Sets fields of a frozen dataclass to `values`, each parsed as its annotation says."""
    for field in fields(instance):
        if (value := values.get(field.name, field.default)) is not field.default:
            object.__setattr__(instance, field.name, parse(field.type, field.name, value))


def bad(key: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{key} is {brief(value)}; use {expected}")


def expecting(expected: str) -> WrapValidator:
    """Words any failure of the validators before it."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except (pydantic.ValidationError, OverflowError):
            raise bad(HERE, value, expected) from None

    return WrapValidator(validate)


@contextmanager
def within(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the message of a refusal, which begins with a field's name."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{prefix}{error}") from None
    except NotImplementedError as error:
        raise NotImplementedError(f"{prefix}{error}") from None


def fold(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def says(value: object, *words: str) -> bool:
    return isinstance(value, str) and fold(value) in words


def is_nothing(value: object) -> bool:
    return value is None or says(value, *_NOTHING)


def truth(value: object) -> object:
    """The boolean that `value` spells, or else `value` itself."""
    return _TRUTH.get(fold(value), value) if isinstance(value, str) else value


def _advice(word: str, known: Collection[str], unlisted: Collection[str] = ()) -> str:
    near = difflib.get_close_matches(word[:100], [*known, *unlisted], n=1)
    return f"did you mean {near[0]}?" if near else f"use one of {', '.join(known)}"


def keys(
    key: str,
    value: object,
    known: Collection[str],
    aliases: Mapping[str, str] | None = None,
    unread: Collection[str] = (),
) -> dict[str, Any]:
    """A mapping with no other keys than `known`, under which it files their `aliases`.

    It may also have those of `unread`, which belong to another program and may hold anything.
    """
    if is_nothing(value):
        return {}
    if not isinstance(value, Mapping):
        raise bad(key, value, "a mapping of keys to values")
    names = {name: name for name in known} | dict(aliases or {})
    found, prefix = {}, f"{key}." if key else ""
    for spelled, item in value.items():
        name = fold(str(spelled))
        if name in unread:
            found[name] = item
        elif name not in names:
            advice = _advice(name, names, unread)
            raise ValueError(f"{prefix + str(spelled)!r:.80} is no key; {advice}")
        elif names[name] in found:
            raise ValueError(f"{prefix}{name} repeats an earlier key's setting; keep one")
        elif says(item, ""):
            raise ValueError(f"{prefix}{name} is blank; give it a value, or leave the key out")
        else:
            found[names[name]] = item
    return found


def given(values: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not is_nothing(value)}


class Section(pydantic.BaseModel, defer_build=True):
    """A mapping in a config. A key that is null counts as left out."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _spelled(cls, value: object) -> object:
        return given(keys(HERE, value, cls.model_fields))


def word(key: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str):
        raise bad(key, value, f"one of {', '.join(known)}")
    if fold(value) not in known:
        raise ValueError(f"{key} is {brief(value)}; {_advice(fold(value), known)}")
    return fold(value)


def one_of(*known: str) -> PlainValidator:
    return PlainValidator(lambda value: word(HERE, value, known))


def _to_float(value: object) -> float:
    """pydantic alone would take True for 1, and refuse "1e3" as a whole number."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise ValueError
    return float(value)


_Finite = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_to_float)]
_Whole = Annotated[int, Field(lt=2**31), BeforeValidator(_to_float)]

Flag = Annotated[pydantic.StrictBool, BeforeValidator(truth), expecting("true or false")]
Number = Annotated[_Finite, expecting("a finite number, such as 0.9")]
Positive = Annotated[_Finite, Field(gt=0), expecting("a number above 0, such as 0.1")]
Fraction = Annotated[_Finite, Field(ge=0, le=1), expecting("a number from 0 to 1, such as 0.9")]
Count = Annotated[_Whole, Field(ge=0), expecting("a whole number from 0 to 2**31 - 1")]
Size = Annotated[_Whole, Field(ge=1), expecting("a whole number from 1 to 2**31 - 1")]
#: The guard's limit for an error. False is none.
Limit = Annotated[float, PlainValidator(lambda value: truth(value) is not False and _limit(value))]
Steps = Annotated[float, PlainValidator(lambda value: steps(HERE, value))]

fraction: Callable[[str, object], float] = functools.partial(parse, Fraction)


def _limit(value: object) -> float:
    try:
        limit: float = parse(Positive, HERE, value)
    except ValueError:
        raise bad(HERE, value, "a number above 0, such as 0.1, or false for no limit") from None
    return limit


def steps(key: str, value: object) -> float:
    """A count, as an int, or a share, as a float between 0 and 1."""
    if truth(value) is False:
        return 0
    is_percentage = isinstance(value, str) and value.strip().endswith("%")
    try:
        number = _to_float(str(value).strip()[:-1]) / 100 if is_percentage else _to_float(value)
    except (ValueError, OverflowError):
        number = math.nan
    if 0 < number < 1:
        return number
    if number == 1 and not str(value).strip().lstrip("+").isdigit():
        raise bad(key, value, "1 for one step, or else turn sparse off to keep every step dense")
    if 0 <= number < 2**31 and number.is_integer() and not (is_percentage and number):
        return int(number)
    raise bad(key, value, "a count of steps, such as 4, or a share below 1, such as 0.2 or 20%")


def items(value: object) -> list[object]:
    """The entries of a list, or of text with commas. Anything else is a list of one."""
    if isinstance(value, str):
        return [part for part in value.split(",") if part.strip()]
    return list(value) if isinstance(value, (Sequence, set, frozenset)) else [value]


def sizes(*example: int) -> PlainValidator:
    """As many as `example` has, from a list or from text such as "4x4x8"."""

    def validate(value: object) -> tuple[int, ...]:
        entries = (
            re.split("[,xX\N{MULTIPLICATION SIGN}]", value) if isinstance(value, str) else value
        )
        with suppress(ValueError):
            if isinstance(entries, (list, tuple)) and len(entries) == len(example):
                return tuple(parse(Size, HERE, entry) for entry in entries)
        raise bad(HERE, value, f"{len(example)} whole numbers above 0, such as {list(example)}")

    return PlainValidator(validate)


def layers(key: str, value: object) -> tuple[int, ...]:
    """Sorted, from a list or from text such as "0,2-4"."""
    found = bytearray(MAX_LAYERS)
    entries = items(value)
    if len(entries) > MAX_LAYERS:
        raise ValueError(f"{key} has {len(entries):,} entries; the limit is {MAX_LAYERS:,}")
    for entry in entries:
        text = str(entry) if isinstance(entry, (str, numbers.Integral)) else ""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", text)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[-1] >= MAX_LAYERS:
            raise bad(key, value, f'layers below {MAX_LAYERS:,}, such as [0, 2, 3, 4] or "0,2-4"')
        found[span.start : span.stop] = b"\1" * len(span)
    return tuple(itertools.compress(range(MAX_LAYERS), found))


def spell_layers(layers: Collection[int]) -> str:
    """Such as "0,2-4"."""
    layers = set(layers)
    starts = sorted(layer for layer in layers if layer - 1 not in layers)
    stops = sorted(layer for layer in layers if layer + 1 not in layers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))
