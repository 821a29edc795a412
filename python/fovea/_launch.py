"""Runs the C++ stages on real tensors: allocates with torch, and passes its current stream."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, contiguous_format, empty_like, uint8
from torch.utils.dlpack import to_dlpack

from fovea import _core
from fovea._call import Call
from fovea._checks import FP8, check_reach
from fovea._torch import current_stream as _stream


def empty_output(q: Tensor, dtype: torch.dtype | None) -> Tensor:
    return empty_like(q, dtype=dtype, memory_format=contiguous_format)


def empty_lse(q: Tensor, layout: str) -> Tensor:
    # Slices, so that a wrong rank gets as far as the check in C++.
    size = q.shape
    rows = size[:3] if layout == "HND" else (*size[:1], *size[2:3], *size[1:2])
    return q.new_empty(rows, dtype=torch.float32)


def empty_call_lse(call: Call) -> Tensor:
    q = call.q
    if "cu_seqlens_q" in call.tensors:
        return q.new_empty((*q.shape[1:2], *q.shape[:1]), dtype=torch.float32)
    return empty_lse(q, call.options["layout"])


def read_header(header: str) -> _core.KvFormat:
    return _core.KvFormat(bytes.fromhex(header))


def _optional(x: Tensor | None) -> object:
    return None if x is None else to_dlpack(x)


def _maybe_fp8(x: Tensor) -> object:
    """E4M3 crosses to C++ as uint8, since older versions of PyTorch put it in no capsule."""
    return to_dlpack(x.view(uint8) if x.dtype is FP8 else x)


def _converter(call: Call) -> Callable[[Tensor], object]:
    """Only a paged call has E4M3, and the others save the time to ask each tensor."""
    return _maybe_fp8 if "block_table" in call.tensors else to_dlpack


def _paged_options(call: Call) -> dict[str, object]:
    """A plan reads no data, but lengths on the host can give it their total without a wait."""
    lengths = call.tensors["kv_lengths"]
    if "total_kv_len" in call.options or not lengths.is_cpu:
        return call.options
    return call.options | {"total_kv_len": int(lengths.clamp(min=0).sum())}


def _to_core(call: Call) -> _core.Call:
    """It holds while the call's tensors live."""
    convert, capsules = _converter(call), {}
    for name, x in call.tensors.items():
        check_reach(name, x)
        capsules[name] = convert(x)
    return _core.Call(capsules, _paged_options(call) if "block_table" in capsules else call.options)


def _workspace(plan: _core.Plan, q: Tensor) -> object:
    # The caching allocator reuses it only for later work on the same stream.
    size = plan.workspace_bytes
    return to_dlpack(q.new_empty(size, dtype=uint8)) if size else None


def plan(call: Call) -> _core.Plan:
    return _core.plan(_to_core(call))


def attention(
    call: Call, dtype: torch.dtype | None, return_lse: bool, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    core, q = _to_core(call), call.q
    chosen = _core.plan(core)
    out = empty_output(q, dtype) if out is None else out
    lse = empty_call_lse(call) if return_lse else None
    results = _converter(call)(out), _optional(lse)
    _core.attention(chosen, core, *results, _workspace(chosen, q), _stream(q))
    return out, lse


def forward(
    call: Call, dtype: torch.dtype | None, keep_routes: bool, keep_ungated: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    core, q = _to_core(call), call.q
    chosen = _core.plan(core)
    out, lse = empty_output(q, dtype), empty_call_lse(call)
    routes = q.new_empty(_core.route_bits_shape(chosen), dtype=torch.int32) if keep_routes else None
    ungated = empty_output(q, None) if keep_ungated else None
    results = _converter(call)(out), to_dlpack(lse), _optional(routes), _optional(ungated)
    _core.forward(chosen, core, results, _workspace(chosen, q), _stream(q))
    return out, lse, routes, ungated


def plan_backward(call: Call) -> _core.Plan:
    return _core.plan_backward(_to_core(call))


def backward(
    call: Call,
    out: Tensor,
    lse: Tensor,
    routes: Tensor | None,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    core, q = _to_core(call), call.q
    chosen = _core.plan_backward(core)
    gates = call.given("gate", "fine_gate")
    inputs = call.given("q", "k", "v", *(name for name in gates if name in wanted))
    found = {name: empty_output(x, None) for name, x in inputs.items()}
    # An output may have been asked for in fp32.
    result = to_dlpack(out.to(q.dtype))
    outputs = result, to_dlpack(lse), _optional(routes), result if gates else None
    d_outputs = to_dlpack(d_out.to(q.dtype)), _optional(d_lse)
    dq, dk, dv = (to_dlpack(found[name]) for name in "qkv")
    d_inputs = dq, dk, dv, _optional(found.get("gate")), _optional(found.get("fine_gate"))
    _core.backward(chosen, core, outputs, d_outputs, d_inputs, _workspace(chosen, q), _stream(q))
    return found


def route(call: Call) -> Tensor:
    core, q = _to_core(call), call.q
    chosen = _core.plan_route(core)
    routes = q.new_empty(_core.route_shape(chosen), dtype=torch.bool)
    _core.route(chosen, core, to_dlpack(routes), _workspace(chosen, q), _stream(q))
    return routes


def pool(call: Call, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    core, x = _to_core(call), call.tensors["x"]
    chosen = _core.plan_pool(core)
    means = x.new_empty(_core.pool_shape(chosen), dtype=dtype)
    blocks = means.shape[2 if call.options["layout"] == "HND" else 1]
    counts = x.new_empty(len(x), blocks, dtype=torch.int32)
    _core.pool(chosen, core, to_dlpack(means), to_dlpack(counts), _workspace(chosen, x), _stream(x))
    return means, counts


def select(call: Call, counts: Tensor | None, first_block: int) -> Tensor:
    core, q, sizes = _to_core(call), call.q, _optional(counts)
    chosen = _core.plan_select(core, sizes, first_block)
    routes = q.new_empty(_core.route_shape(chosen), dtype=torch.bool)
    _core.select(chosen, core, sizes, to_dlpack(routes), _workspace(chosen, q), _stream(q))
    return routes


def order(call: Call) -> tuple[Tensor, Tensor]:
    core, q = _to_core(call), call.q
    chosen = _core.plan_route(core)
    queries, keys = (q.new_empty(shape, dtype=torch.int32) for shape in _core.order_shapes(chosen))
    arrays = to_dlpack(queries), to_dlpack(keys)
    _core.order(chosen, core, *arrays, _workspace(chosen, q), _stream(q))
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
    arrays = to_dlpack(x), _optional(weight), _optional(cos), _optional(sin), to_dlpack(out)
    _core.norm_rope(*arrays, eps, pairs, layout, _stream(x))
    return out


def norm_rope_backward(
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    pairs: str,
    layout: str,
    dtype: torch.dtype,
    wants_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    x_grad, weight_grad, workspace = empty_output(x, dtype), None, None
    if weight is not None and wants_weight:
        weight_grad = empty_output(weight, None)
        size = _core.norm_rope_backward_bytes(to_dlpack(x), layout)
        workspace = x.new_empty(size, dtype=uint8) if size else None
    inputs = to_dlpack(x), _optional(weight), _optional(cos), _optional(sin), to_dlpack(out_grad)
    outputs = to_dlpack(x_grad), _optional(weight_grad), _optional(workspace)
    _core.norm_rope_backward(*inputs, *outputs, eps, pairs, layout, _stream(x))
    return x_grad, weight_grad


def plan_prepare(call: Call) -> str:
    """The header that `prepare` will write, in hexadecimal, since an operator takes no bytes."""
    return _core.plan_prepare(_to_core(call)).header().hex()


def prepare(call: Call, header: str) -> Tensor:
    kv_format, k = read_header(header), call.tensors["k"]
    buffer = k.new_empty(kv_format.nbytes, dtype=uint8)
    _core.prepare(kv_format, _to_core(call), to_dlpack(buffer), _stream(k))
    return buffer


def attend(call: Call, prepared: Tensor, header: str) -> tuple[Tensor, Tensor]:
    core, q = _to_core(call), call.q
    # A C++ buffer does not say where it lies.
    if prepared.device != q.device:
        raise ValueError(f"prepared is on {prepared.device} and q on {q.device}; use one device")
    check_reach("prepared", prepared)
    chosen = _core.plan_attend(read_header(header), core)
    out, lse = empty_output(q, torch.float32), empty_call_lse(call)
    arrays = to_dlpack(prepared), to_dlpack(out), to_dlpack(lse)
    _core.attend(chosen, core, *arrays, _workspace(chosen, q), _stream(q))
    return out, lse


def merge(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], layout: str, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    out, lse = empty_output(outputs[0], dtype), empty_lse(outputs[0], layout)
    parts = [(to_dlpack(a), to_dlpack(b)) for a, b in zip(outputs, lses, strict=True)]
    _core.finish(parts, to_dlpack(out), to_dlpack(lse), layout, _stream(out))
    return out, lse
