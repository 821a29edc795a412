"""Ulysses under autograd: attention on one rank, between two exchanges that are each other's
adjoint.

So the ranks together get the gradient of the sum of their losses. A tensor that they all hold, such
as `replicated_k`, gets a part of it on each.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fovea import _attention, _core, _ops, _torch
from fovea._call import Call
from fovea.parallel import _ulysses, _wire
from fovea.parallel._mesh import MESHES
from fovea.parallel._narrow import for_heads
from fovea.parallel._shard import REPLICATED, SHARDED, Shard

#: Differentiable attention on one rank. It returns the output, and the LSE if that was asked for.
Local = Callable[[Call], Sequence[Tensor]]


def applies(shard: Shard) -> bool:
    """Whether the call needs gradients and can have them."""
    needs = torch.is_grad_enabled() and any(x.requires_grad for x in shard.call.tensors.values())
    return needs and is_possible(shard)


def is_possible(shard: Shard) -> bool:
    """A tracer must know the size of what arrives, so it cannot ask the ranks for their lengths."""
    is_ulysses = shard.mesh.ulysses == shard.mesh.sequence_size and shard.scheme in ("auto", "mesh")
    has_lengths = shard.q_shards is not None and shard.kv_shards is not None
    return is_ulysses and (has_lengths or not _torch.is_tracing())


def run(given: Shard, local: Local | None = None) -> tuple[Tensor, Tensor | None]:
    """The results of `_run.run`. The default `local` is `fovea.attention`."""
    shard = given.in_nhd()
    call, mesh = shard.call, shard.mesh
    q_tokens, kv_tokens = _checked_lengths(shard)
    heads, kv_heads = (operator.index(x.shape[2]) for x in call.given("q", "k").values())
    exchanged = {}
    for name, x in call.given(*SHARDED).items():
        is_keys = name in ("k", "v")
        tokens = kv_tokens if is_keys else q_tokens
        exchanged[name] = _scatter(x, mesh._name, heads, kv_heads, is_keys, tokens).transpose(0, 1)

    first, stop, kv_first, kv_stop = _own_heads(heads, kv_heads, mesh.ulysses, mesh.sequence_rank)
    for name, text in call.given(*REPLICATED).items():
        exchanged[name[-1]] = torch.cat((text[:, :, kv_first:kv_stop], exchanged[name[-1]]), 1)
    own = for_heads(call, slice(first, stop), slice(kv_first, kv_stop))
    own = own.replace(**exchanged, replicated_k=None, replicated_v=None)
    if first == stop:
        results = _nothing(own, given.return_lse)
    elif local is not None:
        results = local(own)
    else:
        result = _attention.run(own, given.return_lse, None)
        results = result if given.return_lse else [result]

    way_back = (mesh._name, heads, kv_heads, False, q_tokens)
    out = _restore(results[0].transpose(0, 1), *way_back)
    if given.call.options["layout"] == "HND":
        out = out.transpose(1, 2).contiguous()
    if not given.return_lse:
        return out, None
    lse = _restore(results[1].permute(2, 0, 1)[..., None], *way_back)
    return out, lse[..., 0].transpose(1, 2).contiguous()


def _checked_lengths(shard: Shard) -> tuple[Sequence[int], Sequence[int]]:
    if not _torch.is_tracing():
        core = shard.schedule().core
        return core.q_tokens, core.kv_tokens
    shard.check_shapes()
    assert shard.q_shards is not None and shard.kv_shards is not None
    return shard.q_shards, shard.kv_shards


def _nothing(call: Call, return_lse: bool) -> Sequence[Tensor]:
    """The results of a rank that has no heads. Its backward pass must still join every exchange."""
    link = sum(x.sum() for x in call.tensors.values() if x.requires_grad)
    out = call.q + link
    return [out, out.float().sum(3).transpose(1, 2)][: 1 + return_lse]


@_torch.constant_result
def _own_heads(heads: int, kv_heads: int, members: int, member: int) -> tuple[int, int, int, int]:
    dealt = _core.deal_heads(heads, kv_heads, members)
    q, kv = dealt.q[member], dealt.kv[member]
    return q.start, q.stop, kv.start, kv.stop


def _shares(mesh: str, heads: int, kv_heads: int, is_keys: bool) -> _ulysses.Shares:
    dealt = _core.deal_heads(heads, kv_heads, MESHES[mesh].ulysses)
    return dealt.kv if is_keys else dealt.q


def _run_scatter(x: Tensor, mesh: str, *rest: Any) -> Tensor:
    """From an NHD shard to the rows of every token, with this rank's heads."""
    *heads, tokens = rest
    group = MESHES[mesh]._groups["ulysses"]
    (arrived,) = _ulysses.Scatter(group, [x], _shares(mesh, *heads), tokens).wait()
    return _wire.to_rows(arrived)


def _empty_rows(x: Tensor, mesh: str, *rest: Any) -> Tensor:
    *heads, tokens = rest
    own = _shares(mesh, *heads)[MESHES[mesh].sequence_rank]
    return x.new_empty(sum(tokens), x.shape[0], own.stop - own.start, x.shape[3])


def _run_restore(rows: Tensor, mesh: str, *rest: Any) -> Tensor:
    *heads, tokens = rest
    group, out = MESHES[mesh]._groups["ulysses"], _empty_shard(rows, mesh, *rest)
    _ulysses.restore(group, rows.transpose(0, 1), _shares(mesh, *heads), tokens, out)
    return out


def _empty_shard(
    rows: Tensor, mesh: str, heads: int, kv_heads: int, is_keys: bool, tokens: Sequence[int]
) -> Tensor:
    own = tokens[MESHES[mesh].sequence_rank]
    return rows.new_empty(rows.shape[1], own, kv_heads if is_keys else heads, rows.shape[3])


def _gradient(adjoint: Callable[..., Tensor]) -> _ops.Gradient:
    def save(ctx: Any, inputs: Sequence[object], output: Tensor) -> None:
        ctx.way = inputs[1:]

    def backward(ctx: Any, grad: Tensor) -> tuple[object, ...]:
        return adjoint(grad, *ctx.way), *[None] * len(ctx.way)

    return _ops.Gradient(save, backward)


_SCHEMA = "(Tensor x, str mesh, int heads, int kv_heads, bool is_keys, SymInt[] tokens) -> Tensor"
_scatter: Callable[..., Tensor] = _ops.define_ordered(
    f"ulysses_scatter{_SCHEMA}", _run_scatter, _empty_rows, _gradient(lambda *way: _restore(*way))
)
_restore: Callable[..., Tensor] = _ops.define_ordered(
    f"ulysses_restore{_SCHEMA}", _run_restore, _empty_shard, _gradient(_scatter)
)
