"""Attention in stages: prepare K and V once, attend to them, and merge partial results."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fovea import _core, _launch, _ops, _torch
from fovea._call import Call, describe
from fovea._checks import FLOATS, check_dtype, check_tensor, check_type, wrong_type
from fovea._sage import Sage


@dataclass(frozen=True, eq=False, repr=False)
class PreparedKV:
    """Keys and values in the form that a kernel reads. Made by `prepare` or `from_buffer`."""

    #: One uint8 tensor that describes itself, so it can be kept, copied or sent to another rank.
    buffer: Tensor
    #: A host copy of the buffer's header, so that `attend` need not wait for the device.
    _header: str
    _autograd_link: Tensor | None = None

    @classmethod
    def from_buffer(cls, buffer: Tensor) -> "PreparedKV":
        """Wraps a copy of some `PreparedKV.buffer`. It reads the header, which synchronises."""
        check_tensor("buffer", buffer, (torch.uint8,))
        if buffer.dim() != 1:
            raise ValueError(f"buffer has shape {list(buffer.shape)}; it must have one dimension")
        header = bytes(buffer[: _core.HEADER_BYTES].tolist())
        size = _core.KvFormat(header).nbytes
        if len(buffer) < size:
            raise ValueError(f"buffer has {len(buffer)} bytes, but its header describes {size}")
        return cls(buffer, header.hex())

    @property
    def shape(self) -> torch.Size:
        """[B,Sk,Hkv,D] of the keys, whichever layout they came in."""
        kv = _launch.read_header(self._header)
        return torch.Size((kv.batch, kv.tokens, kv.heads, kv.head_dim))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that K and V had, and that Q must have."""
        return cast(torch.dtype, getattr(torch, _launch.read_header(self._header).dtype))

    @property
    def backend(self) -> str:
        """The backend that can read the buffer."""
        return _launch.read_header(self._header).backend

    @property
    def quant(self) -> Sage | None:
        """The recipe, with `pv` and `k_block` filled in; None for exact attention."""
        kv = _launch.read_header(self._header)
        if not kv.quantized:
            return None
        return Sage(kv.qk, kv.pv, k_block=kv.k_block, smooth=kv.smooth, rotate=kv.rotate)

    def __repr__(self) -> str:
        return (
            f"PreparedKV(shape={list(self.shape)}, dtype={self.dtype}, quant={self.quant}, "
            f"backend={self.backend!r}, {len(self.buffer):,} bytes on {self.buffer.device})"
        )


def _traced_header(call: Call) -> str:
    # `index` fixes a symbolic size: the buffer's size is no formula that the compiler could follow.
    tensors, sizes, numbers, form = call.flatten()
    kinds = [([operator.index(size) for size in x.shape], x.dtype, x.device) for x in tensors]
    return _plan_on_stand_ins(kinds, [operator.index(size) for size in sizes or ()], numbers, form)


@_torch.constant_result
def _plan_on_stand_ins(kinds: list[Any], *rest: Any) -> str:
    """Traced tensors may hold no data. Each stand-in holds one element."""
    with _torch.untraced():
        tensors = [
            torch.empty((), dtype=dtype, device=device).expand(shape)
            for shape, dtype, device in kinds
        ]
        return _launch.plan_prepare(Call.unflatten(tensors, *rest))


def prepare(
    k: Tensor,
    v: Tensor,
    *,
    quant: Sage | None = None,
    layout: str = "NHD",
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    backend: str = "auto",
) -> PreparedKV:
    """Copies or quantises K and V, with their key mask and lengths, for any number of `attend`s.

    The arguments are those of `attention`, but `mask` must broadcast to [B,1,1,Sk].
    """
    call = describe(
        {"k": k, "v": v, "layout": layout, "backend": backend},
        quant=quant, mask=mask, kv_lengths=kv_lengths,
    )  # fmt: skip
    if _ops.can_bypass(*call.tensors.values()):
        header = _launch.plan_prepare(call)
        return PreparedKV(_launch.prepare(call, header), header)
    header = _traced_header(call)
    buffer, link = _prepare(*call.flatten(), header)
    return PreparedKV(buffer, header, link)


# Bytes carry no gradient. The empty `link` ties attend's results to K and V for autograd.
_prepare = _ops.define(
    "prepare(Call call, str header) -> (Tensor buffer, Tensor link)",
    lambda call, header: (_launch.prepare(call, header), call.tensors["k"].new_empty(0)),
    lambda call, header: (
        call.tensors["k"].new_empty(_launch.read_header(header).nbytes, dtype=torch.uint8),
        call.tensors["k"].new_empty(0),
    ),
)


def attend(
    q: Tensor,
    prepared: PreparedKV,
    *,
    layout: str = "NHD",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    shares_gpu: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attends to prepared keys and values. Returns the fp32 output and its LSE, ready for `merge`.

    The arguments are those of `attention`. `mask` applies on top of the one given to `prepare`,
    and needs values that were not smoothed: exact, or `Sage(smooth=False)`. `softcap` needs keys
    that were not. Give `sinks` to only one of the parts that are merged. Set `shares_gpu` if
    another stream's kernel, such as a transfer, runs meanwhile.
    """
    call = describe(
        {"q": q, "layout": layout, "causal": causal, "shares_gpu": shares_gpu},
        scale=scale, mask=mask, window=window, softcap=softcap, sinks=sinks,
    )  # fmt: skip
    check_type("prepared", prepared, PreparedKV)
    buffer, link = prepared.buffer, prepared._autograd_link
    if _ops.can_bypass(buffer, link, *call.tensors.values()):
        return _launch.attend(call, buffer, prepared._header)
    out, lse = _attend(*call.flatten(), buffer, prepared._header, link)
    return out, lse


_attend = _ops.define(
    "attend(Call call, Tensor prepared, str header, Tensor? link) -> (Tensor, Tensor)",
    lambda call, prepared, header, link: _launch.attend(call, prepared, header),
    lambda call, *_: (_launch.empty_output(call.q, torch.float32), _launch.empty_call_lse(call)),
)


def _check_parts(name: str, parts: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(parts, (list, tuple)):
        raise wrong_type(name, parts, "a list or tuple of tensors")
    for index, part in enumerate(parts):
        check_tensor(f"{name}[{index}]", part, dtypes)


def merge(
    outputs: Sequence[Tensor],
    lses: Sequence[Tensor],
    *,
    layout: str = "NHD",
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges results over disjoint sets of keys into the (output, lse) over their union.

    Args:
        outputs: 1 to 256 outputs of one shape; bf16, fp16 or fp32.
        lses: The fp32 [B,H,Sq] LSE of each. A row whose LSE is -inf adds nothing.
        layout: "NHD" or "HND".
        dtype: That of the merged output. The default is that of `outputs[0]`.
    """
    _check_parts("outputs", outputs, FLOATS)
    _check_parts("lses", lses, (torch.float32,))
    check_type("layout", layout, str)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOATS)
    if len(outputs) != len(lses) or not outputs:
        raise ValueError(
            f"outputs has {len(outputs)} tensors and lses {len(lses)}; "
            "give at least one output, and an LSE for each"
        )
    run = _launch.merge if _ops.can_bypass(*outputs, *lses) else _merge
    out, lse = run(outputs, lses, layout, dtype)
    return out, lse


_merge = _ops.define(
    "merge(Tensor[] outputs, Tensor[] lses, str layout, ScalarType? dtype) -> (Tensor, Tensor)",
    _launch.merge,
    lambda outputs, lses, layout, dtype: (
        _launch.empty_output(outputs[0], dtype),
        _launch.empty_lse(outputs[0], layout),
    ),
)
