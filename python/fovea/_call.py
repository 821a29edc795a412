"""The one description of a call, which every layer carries from the public functions to C++.

A new argument needs a line in one of the two tables here, and one in bindings/call.cpp.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea import _torch
from fovea._checks import (
    FLOATS,
    FLOATS_OR_FP8,
    INDICES,
    MASKS,
    check_storage,
    to_bool,
    to_int,
    to_ints,
    to_number,
    to_str,
    to_view,
)
from fovea._record import Record
from fovea._sage import Sage, to_recipe
from fovea._sparse import METHODS, to_method

#: The arguments that are tensors, and their dtypes.
_TENSORS: dict[str, tuple[torch.dtype, ...]] = {
    "q": FLOATS,
    "k": FLOATS,
    "v": FLOATS,
    "x": FLOATS,
    "mask": MASKS,
    "kv_lengths": INDICES,
    "sinks": (torch.float32,),
    "gate": FLOATS,
    "fine_gate": FLOATS,
    # Sharded attention joins these to K and V itself, so C++ never gets them.
    "replicated_k": FLOATS,
    "replicated_v": FLOATS,
    "cu_seqlens_q": INDICES,
    "cu_seqlens_k": INDICES,
    "k_cache": FLOATS_OR_FP8,
    "v_cache": FLOATS_OR_FP8,
    "block_table": INDICES,
    "k_scale": (torch.float32,),
    "v_scale": (torch.float32,),
}
#: The other arguments, and what checks each one's type. A name in both tables may be either.
_OPTIONS: dict[str, Callable[[str, object], object]] = {
    "quant": to_recipe,
    "sparse": to_method,
    "layout": to_str,
    "scale": lambda name, value: to_number(name, value, "a number or None"),
    "causal": to_bool,
    "window": lambda name, value: to_ints(name, value, "left", "right"),
    "softcap": lambda name, value: to_number(name, value, "a number or None"),
    "grid": lambda name, value: to_ints(name, value, "frames", "rows", "columns"),
    "backend": to_str,
    "deterministic": to_bool,
    "shares_gpu": to_bool,
    "max_q_len": to_int,
    "max_kv_len": to_int,
    "total_kv_len": to_int,
    "k_scale": lambda name, value: to_number(name, value, "a number, a tensor or None"),
    "v_scale": lambda name, value: to_number(name, value, "a number, a tensor or None"),
    "fp8_output": to_bool,
}

#: A call as an operator's arguments, which `Call.flatten` gives. Only the tensors that are there
#: go in the list: under PyTorch 2.6, one that holds a None loses its gradient without a word.
SCHEMA = "Tensor[] tensors, SymInt[]? sizes, float[]? numbers, str form"


@dataclass
class Call:
    """The arguments that were given, by their public names, with their types checked.

    C++ supplies the defaults and checks shapes and values. A call is never changed in place.
    """

    tensors: dict[str, Tensor]
    options: dict[str, Any]

    @property
    def q(self) -> Tensor:
        return self.tensors["q"]

    def given(self, *names: str) -> dict[str, Tensor]:
        """Those of these tensors that it has."""
        return {name: self.tensors[name] for name in names if name in self.tensors}

    def replace(self, **changes: Any) -> "Call":
        """With these arguments, unchecked, in place of its own. None leaves one out."""
        call = Call({**self.tensors}, {**self.options})
        for name, value in changes.items():
            call.tensors.pop(name, None)
            call.options.pop(name, None)
            if value is not None:
                (call.tensors if isinstance(value, Tensor) else call.options)[name] = value
        return call

    def flatten(self) -> tuple[list[Tensor], list[int] | None, list[float] | None, str]:
        """The arguments of `SCHEMA`.

        An operator takes no objects, so the tensors' names and the options cross as JSON: the
        `form`. Its ints and floats are blanks, which `sizes` and `numbers` fill in order. A
        compiled graph thus holds the form as a constant, and still serves every size.
        """
        sizes: list[int] = []
        numbers: list[float] = []
        form = _to_json([list(self.tensors), _blanked(self.options, sizes, numbers)])
        # None costs the dispatcher less than an empty list.
        return list(self.tensors.values()), sizes or None, numbers or None, form

    @staticmethod
    def unflatten(
        tensors: list[Tensor], sizes: list[int] | None, numbers: list[float] | None, form: str
    ) -> "Call":
        counts = tuple(sizes or ())
        # A symbolic size has no hash.
        read = _read_form.__wrapped__ if torch.SymInt in map(type, counts) else _read_form
        names, options = read(form, counts, tuple(numbers or ()))
        return Call(dict(zip(names, tensors, strict=True)), options)


def describe(needed: dict[str, Any], /, **optional: Any) -> Call:
    """The call with these arguments of a public function. Raises for one of a wrong type.

    An optional argument that is None is left out.
    """
    tensors: dict[str, Tensor] = {}
    options: dict[str, Any] = {}
    for arguments, may_be_none in ((needed, False), (optional, True)):
        for name, value in arguments.items():
            if value is None and may_be_none:
                continue
            if name in _TENSORS and (name not in _OPTIONS or isinstance(value, Tensor)):
                tensors[name] = to_view(name, value, _TENSORS[name])
            else:
                options[name] = _OPTIONS[name](name, value)
    if "sparse" in options:
        for name, x in options["sparse"]._tensors().items():
            # It was checked when the method was made, and may have been offloaded since.
            check_storage("a tensor of sparse", x)
            tensors[name] = x
    return Call(tensors, options)


def _blanked(value: Any, sizes: list[int], numbers: list[float]) -> object:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, Record):
        return _blanked({"record": value._name, **value._settings()}, sizes, numbers)
    if isinstance(value, dict):
        return {name: _blanked(item, sizes, numbers) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_blanked(item, sizes, numbers) for item in value]
    if isinstance(value, float):
        numbers.append(value)
        return 0.0
    sizes.append(value)
    return 0


@_torch.constant_result
def _to_json(form: object) -> str:
    return json.dumps(form)


@functools.lru_cache(maxsize=256)
def _read_form(form: str, sizes: tuple[int, ...], numbers: tuple[float, ...]) -> Any:
    ints, floats = iter(sizes), iter(numbers)
    return json.loads(
        form,
        parse_int=lambda _: next(ints),
        parse_float=lambda _: next(floats),
        object_hook=_read_object,
    )


def _read_object(entries: dict[str, Any]) -> object:
    def frozen(value: object) -> object:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    values = {name: frozen(value) for name, value in entries.items() if name != "record"}
    if "record" not in entries:
        return values
    kinds: dict[str, type[Record]] = {Sage._name: Sage, **METHODS}
    return kinds[entries["record"]]._restore(values)
