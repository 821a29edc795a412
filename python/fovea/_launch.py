"""Runs the C++ stages on real tensors: allocates with torch, and passes its current stream."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fovea import _core
from fovea._call import Call
from fovea._checks import FP8, check_reach
from fovea._torch import current_stream as _stream


def empty_output(q: Tensor, dtype: torch.dtype | None) -> Tensor:
    return torch.empty_like(q, dtype=dtype, memory_format=torch.contiguous_format)


def empty_lse(q: Tensor, layout: str) -> Tensor:
    # Slices, so that a wrong rank gets as far as the check in C++.
    size = q.shape
    rows = size[:3] if layout == "HND" else (*size[:1], *size[2:3], *size[1:2])
    return q.new_empty(rows, dtype=torch.float32)


def empty_packed_lse(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[1:2], *q.shape[:1]), dtype=torch.float32)


def empty_call_lse(call: Call) -> Tensor:
    if "cu_seqlens_q" in call.tensors:
        return empty_packed_lse(call.q)
    return empty_lse(call.q, call.options["layout"])


def read_header(header: str) -> _core.KvFormat:
    return _core.KvFormat(bytes.fromhex(header))


def _capsule(x: Tensor) -> Any:
    """E4M3 crosses to C++ as uint8, since older versions of PyTorch put it in no capsule."""
    return to_dlpack(x.view(torch.uint8) if x.dtype is FP8 else x)


def _optional(x: Tensor | None) -> Any:
    return None if x is None else _capsule(x)


def _to_core(call: Call) -> _core.Call:
    """It holds while the call's tensors live."""
    capsules = {}
    for name, x in call.tensors.items():
        check_reach(name, x)
        capsules[name] = _capsule(x)
    return _core.Call(capsules, call.options)


def _workspace(plan: _core.Plan, q: Tensor) -> Any:
    # The caching allocator reuses it only for later work on the same stream.
    size = plan.workspace_bytes
    return to_dlpack(q.new_empty(size, dtype=torch.uint8)) if size else None


def plan(call: Call) -> _core.Plan:
    return _core.plan(_to_core(call))


def attention(
    call: Call, dtype: torch.dtype | None, return_lse: bool, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    core, q = _to_core(call), call.q
    chosen = _core.plan(core)
    out = empty_output(q, dtype) if out is None else out
    lse = empty_call_lse(call) if return_lse else None
    _core.attention(chosen, core, _capsule(out), _optional(lse), _workspace(chosen, q), _stream(q))
    return out, lse


def route(call: Call) -> Tensor:
    core, q = _to_core(call), call.q
    chosen = _core.plan_route(core)
    routes = q.new_empty(_core.route_shape(chosen), dtype=torch.bool)
    _core.route(chosen, core, _capsule(routes), _workspace(chosen, q), _stream(q))
    return routes


def order(call: Call) -> tuple[Tensor, Tensor]:
    core, q = _to_core(call), call.q
    chosen = _core.plan_route(core)
    queries, keys = (q.new_empty(shape, dtype=torch.int32) for shape in _core.order_shapes(chosen))
    _core.order(chosen, core, _capsule(queries), _capsule(keys), _workspace(chosen, q), _stream(q))
    return queries, keys


def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    pairs: str,
    layout: str,
    dtype: torch.dtype | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    out = empty_output(x, dtype) if out is None else out
    arrays = _capsule(x), _optional(weight), _optional(cos), _optional(sin), _capsule(out)
    _core.norm_rope(*arrays, eps, pairs, layout, _stream(x))
    return out


def plan_prepare(call: Call) -> str:
    """The header that `prepare` will write, in hexadecimal, since an operator takes no bytes."""
    return _core.plan_prepare(_to_core(call)).header().hex()


def prepare(call: Call, header: str) -> Tensor:
    kv_format, k = read_header(header), call.tensors["k"]
    buffer = k.new_empty(kv_format.nbytes, dtype=torch.uint8)
    _core.prepare(kv_format, _to_core(call), _capsule(buffer), _stream(k))
    return buffer


def attend(call: Call, prepared: Tensor, header: str) -> tuple[Tensor, Tensor]:
    core, q = _to_core(call), call.q
    # A C++ buffer does not say where it lies.
    if prepared.device != q.device:
        raise ValueError(f"prepared is on {prepared.device} and q on {q.device}; use one device")
    check_reach("prepared", prepared)
    chosen = _core.plan_attend(read_header(header), core)
    out, lse = empty_output(q, torch.float32), empty_call_lse(call)
    arrays = _capsule(prepared), _capsule(out), _capsule(lse)
    _core.attend(chosen, core, *arrays, _workspace(chosen, q), _stream(q))
    return out, lse


def merge(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], layout: str, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    out, lse = empty_output(outputs[0], dtype), empty_lse(outputs[0], layout)
    parts = [(_capsule(a), _capsule(b)) for a, b in zip(outputs, lses, strict=True)]
    _core.finish(parts, _capsule(out), _capsule(lse), layout, _stream(out))
    return out, lse
