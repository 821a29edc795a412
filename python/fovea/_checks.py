"""The checks that only Python can make: of types and storage. C++ checks shapes and values."""

import numbers
import operator
from typing import cast

import torch
from torch import Tensor, strided

from fovea import _torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn
FLOATS_OR_FP8 = (*FLOATS, FP8)
MASKS = (torch.bool, *FLOATS)
INDICES = (torch.int32,)


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    shown = repr(value) if isinstance(value, (str, int, float)) else type(value).__name__
    return TypeError(f"{name} must be {expected}, not {shown}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise wrong_type(name, value, f"a {kind.__name__}")


def check_dtype(name: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; use {' or '.join(map(str, allowed))}")


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    check_storage(name, to_view(name, value, dtypes))


def to_view(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Refuses what cannot be described to C++ as a strided view."""
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")
    if value.dtype not in dtypes:
        check_dtype(f"{name}'s dtype", value.dtype, dtypes)
    if value.is_nested or value.layout is not strided:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} is a {kind} tensor; use a dense one")
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on the {value.device} device; use cpu or cuda")
    if _torch.is_differentiated_by_transform(value):
        raise NotImplementedError(
            f"{name} is differentiated by torch.func; fovea has gradients only for torch.autograd"
        )
    check_no_tangent(name, value)
    return value


def check_no_tangent(name: str, x: Tensor) -> None:
    """PyTorch would drop it without a word."""
    if _torch.has_tangent(x):
        raise NotImplementedError(f"{name} has a forward gradient; fovea has only a backward pass")


def check_storage(name: str, x: Tensor) -> None:
    """Offloading frees a storage with `resize_(0)`, and its views keep their shapes and offsets."""
    if _torch.is_real(x):
        check_reach(name, x)


def check_reach(name: str, x: Tensor) -> None:
    """`check_storage` for a tensor that is known to be real."""
    needed: int | torch.SymInt = x.nbytes
    if not needed:
        return
    if not x.is_contiguous():
        strides = x.stride()
        needed = (1 + sum(map(operator.mul, x.shape, strides)) - sum(strides)) * x.itemsize
    if start := x.storage_offset():
        needed += start * x.itemsize
    held = x.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name} reaches byte {needed} of a storage that holds {held}; "
            "its memory has been freed or shrunk"
        )


def check_layout(name: str, layout: object) -> None:
    """For code that must know the layout before C++ has seen it."""
    check_type(name, layout, str)
    if layout not in ("NHD", "HND"):
        raise ValueError(f"{name} is {layout!r}; use 'NHD' or 'HND'")


def check_copy(out: Tensor, q: Tensor, name: str = "q") -> None:
    """C++ never sees an `out` that is filled by `copy_`, which would broadcast and convert."""
    if out.shape != q.shape or out.device != q.device:
        raise ValueError(
            f"out is {list(out.shape)} on {out.device}; "
            f"it must be like {name}, {list(q.shape)} on {q.device}"
        )


def to_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "a bool")
    return value


def to_str(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a str")
    return value


def to_number(name: str, value: object, expected: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise wrong_type(name, value, expected)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float; it must be finite") from None


def to_int(name: str, value: object) -> int:
    """A count of tokens. One that the compiler has made symbolic stays so."""
    if isinstance(value, torch.SymInt):
        return cast(int, value)
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise wrong_type(name, value, "an int")
    count = value if isinstance(value, int) else int(value)
    if not torch.compiler.is_compiling() and abs(count) >= 2**31:
        raise ValueError(f"{name} is {count}; a count of tokens must be from 0 to 2**31 - 1")
    return count


def to_ints(name: str, values: object, *parts: str) -> tuple[int, ...]:
    """One int for each of `parts`."""
    if not isinstance(values, (tuple, list)):
        raise wrong_type(name, values, f"a tuple ({', '.join(parts)})")
    if len(values) != len(parts):
        raise ValueError(f"{name} has {len(values)} entries; expected ({', '.join(parts)})")
    return tuple(to_int(f"{name}[{index}]", value) for index, value in enumerate(values))
