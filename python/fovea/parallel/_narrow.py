"""What the arguments of the whole call come to for some of its heads, queries or keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fovea import _core
from fovea._call import Call

Spans = Sequence[_core.Range | slice]

#: The forms of a pattern, and how many axes each has when none is left out.
_PATTERNS = {"block_mask": 4, "bits": 4, "indptr": 3}
#: These are like K, with a token for each block.
SUMMARIES = ("k_summary", "v_summary")


def for_heads(call: Call, q: _core.Range | slice, kv: _core.Range | slice) -> Call:
    """For these query and key heads."""
    changes = {name: _join(x, 2, [kv]) for name, x in call.given(*SUMMARIES).items()}
    for name, x in _pattern(call).items():
        changes[name] = _take(x, 1, [q if x.shape[1] == call.q.shape[2] else kv])
    if "sinks" in call.tensors:
        changes["sinks"] = _join(call.tensors["sinks"], 0, [q])
    return call.replace(**changes, mask=mask_for(call, 1, [q]))


def for_queries(call: Call, rows: _core.Range) -> Call:
    """Under a pattern, they must be whole blocks."""
    changes = {}
    for name, x in _pattern(call).items():
        span = _blocks(call, rows)
        # Offsets have one more entry than rows.
        stop = span.stop + (name == "indptr")
        changes[name] = _take(x, 2, [span]) if name == "block_mask" else x[:, :, span.start : stop]
    return call.replace(**changes, mask=mask_for(call, 2, [rows]))


def for_keys(call: Call, spans: Spans, keys: int, *, sinks: bool) -> Call:
    """For ascending spans of the `keys`. Of a query's parts, only one may count the sinks.

    A pattern must be a mask, unless the spans hold every key.
    """
    call = call if sinks else call.replace(sinks=None)
    if sum(span.stop - span.start for span in spans) == keys:
        return call
    changes = {}
    for name, x in (_pattern(call) | call.given(*SUMMARIES)).items():
        columns = [_blocks(call, span) for span in spans]
        changes[name] = _join(x, 1 if name in SUMMARIES else 3, columns)
    if (lengths := call.tensors.get("kv_lengths")) is not None:
        inside = sum((lengths.clamp(span.start, span.stop) - span.start for span in spans), 0)
        # A length that is out of range stays so, and gives NaN as it does on one device.
        changes["kv_lengths"] = torch.where(lengths == lengths.clamp(0, keys), inside, lengths)
    return call.replace(**changes, mask=mask_for(call, 3, spans))


def mask_for(call: Call, dim: int, spans: Spans) -> Tensor | None:
    """The call's mask with four axes, for these spans of one of them."""
    if "mask" not in call.tensors:
        return None
    mask = _with_dims(call.tensors["mask"], 4)
    # An expanded axis is not copied, and an expanded key mask stays a key mask.
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return _take(mask, dim, spans)


def _pattern(call: Call) -> dict[str, Tensor]:
    return {name: _with_dims(x, _PATTERNS[name]) for name, x in call.given(*_PATTERNS).items()}


def _with_dims(x: Tensor, dims: int) -> Tensor:
    return x[(None,) * (dims - x.dim())]


def _blocks(call: Call, span: _core.Range | slice) -> slice:
    size = call.options["sparse"]._block_size
    return slice(-(-span.start // size), -(-span.stop // size))


def _join(x: Tensor, dim: int, spans: Spans) -> Tensor:
    parts = [x.narrow(dim, span.start, span.stop - span.start) for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _take(x: Tensor, dim: int, spans: Spans) -> Tensor:
    """`_join` along an axis that may be broadcast."""
    return x if x.shape[dim] == 1 else _join(x, dim, spans)
