"""Sharded attention as one call, and the explanation of how it would run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from fovea import _core, _launch, _ops
from fovea._attention import describe_attention
from fovea._checks import check_layout, check_storage, check_tensor, check_type
from fovea.parallel import _gradient, _run
from fovea.parallel._agreement import share_lengths
from fovea.parallel._context import ring_headers
from fovea.parallel._mesh import Mesh
from fovea.parallel._shard import REPLICATED, SHARDED, Shard, check_like
from fovea.parallel._ulysses import Scatter

#: A shard, or what computes it.
Source = Tensor | Callable[[], Tensor]


@dataclass
class _Request:
    """The arguments besides Q, K and V, as they were given."""

    mesh: Mesh
    q_shards: Sequence[int] | None = None
    kv_shards: Sequence[int] | None = None
    replicated_k: Tensor | None = None
    replicated_v: Tensor | None = None
    scheme: str = "auto"

    def shard(self, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Shard:
        """Computes the tensors and checks the types. Ranks that compare calls hear of a fault."""
        mesh, kv_shards = self.mesh, self.kv_shards
        check_type("mesh", mesh, Mesh)
        if k is None and v is None and kv_shards is None:
            kv_shards = (0,) * mesh.sequence_size
        try:
            q, k, v = (x() if callable(x) else x for x in (q, k, v))
            return self._shard(q, k, v, kv_shards, options)
        except Exception as error:
            if (self.q_shards is None or kv_shards is None) and not torch.compiler.is_compiling():
                share_lengths(mesh._groups["sequence"], error)
            raise

    def _shard(self, q: Any, k: Any, v: Any, kv_shards: object, options: dict[str, Any]) -> Shard:
        if k is None and v is None and (keys := self.replicated_k) is not None:
            check_tensor("replicated_k", keys)
            k = v = keys[:, :, :0] if options.get("layout") == "HND" else keys[:, :0]
        replicated = {"replicated_k": self.replicated_k, "replicated_v": self.replicated_v}
        call, return_lse, out = describe_attention(q, k, v, options, **replicated)
        for name, x in call.tensors.items():
            check_storage(name, x)
            if name in (*SHARDED, *REPLICATED) and x.dim() != 4:
                raise ValueError(f"{name} has shape {list(x.shape)}; it needs four dimensions")
        check_layout("layout", call.options["layout"])
        check_type("scheme", self.scheme, str)
        check_type("return_lse", return_lse, bool)
        if out is not None:
            check_tensor("out", out)
            check_like("out", out, "q", q.shape, q.dtype)
            if out.device != q.device:
                raise ValueError(f"out is on {out.device} but q is on {q.device}; use one device")
        mesh = self.mesh
        queries = None if self.q_shards is None else mesh._lengths("q_shards", self.q_shards)
        lengths = None if kv_shards is None else mesh._lengths("kv_shards", kv_shards)
        shard = Shard(call, mesh, queries, lengths, self.scheme, return_lse)
        # An all-gather has no backward pass.
        return replace(shard, scheme="mesh") if _gradient.applies(shard) else shard

    def overlaps(self, *sources: object) -> bool:
        """Whether exchanges can start before all three tensors are computed."""
        return (
            not torch.compiler.is_compiling()
            and all(callable(source) for source in sources)
            and isinstance(self.mesh, Mesh)
            # A projection may reduce over tp, and two groups may not have work in flight at once.
            and self.mesh.tp == 1
            and self.q_shards is not None
            and self.kv_shards is not None
            and (self.scheme == "mesh" or (self.scheme == "auto" and self.mesh.ulysses > 1))
        )

    def overlap(
        self, sources: Sequence[Any], options: dict[str, Any], started: _run.Started | None
    ) -> Shard:
        """Async Ulysses: computes each tensor while the exchange of the one before is under way.

        The order is V, Q, K if queries and keys are sharded alike, and otherwise Q, K, V.
        """
        mesh, makers = self.mesh, dict(zip("qkv", sources, strict=True))
        q_shards = mesh._lengths("q_shards", self.q_shards)
        alike = q_shards == mesh._lengths("kv_shards", self.kv_shards)
        first, second, last = "vqk" if alike else "qkv"
        tensors = {first: makers[first]()}
        if alike:
            self._start_values(tensors["v"], q_shards, options.get("layout", "NHD"), started)
        tensors[second] = makers[second]()
        # K and V are alike, so the one stands in for the other.
        keys = tensors["v" if alike else "k"]
        check_tensor("v" if alike else "k", keys)
        if started is not None and _ops.can_bypass(*tensors.values()):
            early = self.shard(tensors["q"], keys, keys, options).in_nhd()
            core = early.schedule().core
            if core.ulysses:
                _run.start(early, core, (first, second), started)
        tensors[last] = makers[last]()
        return self.shard(tensors["q"], tensors["k"], tensors["v"], options)

    def _start_values(
        self, v: Tensor, shards: Sequence[int], layout: str, started: _run.Started | None
    ) -> None:
        """Commits to Ulysses before Q is known, if V's share of heads cannot depend on Q's."""
        mesh, group = self.mesh, self.mesh._groups["ulysses"]
        check_tensor("v", v)
        check_layout("layout", layout)
        if v.dim() != 4 or v.shape[2 if layout == "NHD" else 1] < mesh.ulysses:
            return
        if mesh.ulysses == 1 and mesh.sequence_size > 1:
            return
        self.scheme = "mesh"
        v = v if layout == "NHD" else v.transpose(1, 2)
        mesh._check_own("kv_shards", shards, "v", v.shape[1])
        if started is not None and _ops.can_bypass(v):
            shares = _core.deal_heads(v.shape[2], v.shape[2], mesh.ulysses).kv
            tokens = shards[mesh.sequence_rank - group.index :][: mesh.ulysses]
            started["v"] = Scatter(group, [v], shares, tokens)


def attention(
    q: Source,
    k: Source | None,
    v: Source | None,
    mesh: Mesh,
    *,
    q_shards: Sequence[int] | None = None,
    kv_shards: Sequence[int] | None = None,
    replicated_k: Tensor | None = None,
    replicated_v: Tensor | None = None,
    scheme: str = "auto",
    **options: Any,
) -> Any:
    """This rank's shard of `fovea.attention` over the whole sequence. Every rank must call it.

    Under Ulysses it has gradients. Every rank must then require the same ones, and run the backward
    pass.

    Args:
        q, k, v: This rank's contiguous shard of each, of any length. Three callables that compute
            them run as async Ulysses. `k` and `v` may be None if all keys are replicated.
        mesh: The ranks.
        q_shards, kv_shards: Every rank's length, on the host. Without both, the ranks first
            exchange and check their shapes, which synchronises.
        replicated_k, replicated_v: Keys and values, such as text, that every rank has. They come
            before the sharded ones, and count once.
        scheme: "auto" takes the mesh's scheme unless an all-gather of K and V moves fewer bytes.
            "mesh" and "all_gather" ask for one of the two.
        **options: Those of `fovea.attention`. The gates and `out` are shards like `q`. All the
            others, such as `mask`, describe the whole call, and are the same on every rank.

    Returns:
        The output, shaped like `q`, or with `return_lse` also the LSE of these queries.
    """
    request = _Request(mesh, q_shards, kv_shards, replicated_k, replicated_v, scheme)
    started: _run.Started = {}
    if request.overlaps(q, k, v):
        shard = request.overlap((q, k, v), options, started)
    else:
        shard = request.shard(q, k, v, options)
    result, lse = _run.dispatch(shard, started)
    if options.get("out") is not None:
        result = options["out"].copy_(result)
    return (result, lse) if shard.return_lse else result


@dataclass(frozen=True)
class Plan:
    """The result of `explain`, for one rank."""

    #: "local", "ulysses", "ring", "attn2d" or "all_gather"; or one such as "ulysses+ring".
    scheme: str
    #: How Ulysses sends Q, K and V: "fused", "separate" or "async". None without Ulysses.
    form: str | None
    #: The scheme is not the one that the mesh's axes name.
    fallback: bool
    reason: str
    #: The query heads, and the key heads, that this rank computes with.
    heads: range
    kv_heads: range
    #: To other ranks, in one call.
    bytes_sent: int

    def __str__(self) -> str:
        return (
            f"scheme: {self.scheme}{f' ({self.form})' if self.form else ''}\n"
            f"heads:  {len(self.heads)} of Q, {len(self.kv_heads)} of K and V\n"
            f"sent:   {self.bytes_sent:,} bytes\n"
            f"reason: {self.reason}"
        )


def explain(q: Source, k: Source | None, v: Source | None, mesh: Mesh, **options: Any) -> Plan:
    """Says how `attention` would run on this rank, or raises what it would raise.

    It reads no tensor's data. With `q_shards` and `kv_shards` it involves no other rank.
    """
    names = [field.name for field in fields(_Request)]
    request = _Request(mesh, **{name: options.pop(name) for name in names if name in options})
    overlaps = request.overlaps(q, k, v)
    given = (
        request.overlap((q, k, v), options, None) if overlaps else request.shard(q, k, v, options)
    )
    shard = given.in_nhd()
    schedule = shard.schedule()
    core = schedule.core
    heads, kv_heads = core.heads.q[core.member], core.heads.kv[core.member]
    sent = core.nbytes
    if core.prepared and heads.stop > heads.start:
        call = shard.call.replace(replicated_k=None, replicated_v=None)
        headers = ring_headers(schedule, call.tensors["k"], call)
        sent += sum(_launch.read_header(header).nbytes for header in headers[:-1])
    form = "async" if overlaps else "fused" if core.fused else "separate"
    form = "separate" if _gradient.applies(given) else form
    return Plan(
        core.name,
        form if core.ulysses else None,
        core.fallback,
        core.reason,
        range(heads.start, heads.stop),
        range(kv_heads.start, kv_heads.stop),
        sent,
    )
