"""One rank's arguments, their checks, and the schedule that follows from all the ranks' shapes."""

import functools
import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fovea import _core
from fovea._attention import plan_attention
from fovea._call import Call
from fovea._record import Record
from fovea.parallel._agreement import share_lengths
from fovea.parallel._mesh import Mesh
from fovea.parallel._narrow import SUMMARIES

_log = logging.getLogger("fovea.parallel")

_MAX_SCHEDULES = 256
REPLICATED = ("replicated_k", "replicated_v")
GATES = ("gate", "fine_gate")
#: The tensors of which a rank holds some tokens. It has all the others whole.
SHARDED = ("q", "k", "v", *GATES)


class Schedule:
    """The core's schedule, with its tables as tensors."""

    def __init__(self, core: _core.Schedule, keys: int) -> None:
        self.core = core
        #: In the whole call, with the replicated ones.
        self.keys = keys
        self._table = functools.cache(functools.partial(_host_table, core))

    def table(self, name: str, device: torch.device) -> Tensor:
        """It is copied on each call, on that call's stream, and the host does not wait."""
        return self._table(name, device.type == "cuda").to(device, non_blocking=True)


def _host_table(core: _core.Schedule, name: str, pinned: bool) -> Tensor:
    table = torch.from_numpy(np.frombuffer(bytearray(getattr(core, name)), np.int64))
    return table.pin_memory() if pinned else table


@dataclass(frozen=True)
class Shard:
    """One rank's arguments of `fovea.parallel.attention`."""

    call: Call
    mesh: Mesh
    q_shards: tuple[int, ...] | None
    kv_shards: tuple[int, ...] | None
    scheme: str
    return_lse: bool

    def in_nhd(self) -> "Shard":
        """The same, on views."""
        if self.call.options["layout"] == "NHD":
            return self
        like_k = self.call.given(*SHARDED, *REPLICATED, *SUMMARIES)
        turned = {name: x.transpose(1, 2) for name, x in like_k.items() if x.dim() == 4}
        return replace(self, call=self.call.replace(layout="NHD", **turned))

    def schedule(self) -> Schedule:
        """For a call in NHD. Unless all lengths are given, the ranks first compare their calls."""
        mesh, q_shards, kv_shards = self.mesh, self.q_shards, self.kv_shards
        shared = self._shared()
        if q_shards is None or kv_shards is None:
            group = mesh._groups["sequence"]
            try:
                self.check_shapes()
            except (TypeError, ValueError) as error:
                share_lengths(group, error)
            own = [x.shape[1] for x in self.call.given("q", "k").values()]
            q_shards, kv_shards = share_lengths(group, shared, own)
        else:
            self.check_shapes()
        key = (*shared.items(), q_shards, kv_shards, self.call.q.device)
        schedule: Schedule | None = mesh._schedules.get(key)
        if schedule is None:
            schedule = self._plan(q_shards, kv_shards)
            if len(mesh._schedules) >= _MAX_SCHEDULES:
                mesh._schedules.pop(next(iter(mesh._schedules)))
            mesh._schedules[key] = schedule
        return schedule

    def _shared(self) -> dict[str, object]:
        """All that the schedule depends on but the shards' lengths."""
        call = self.call
        shared: dict[str, object] = {"the device": call.q.device.type}
        for name, x in call.tensors.items():
            if name in SHARDED:
                sizes = (len(x), *x.shape[2:], x.dtype)
                shared[f"{name}'s (batch, heads, head size, dtype)"] = sizes
            else:
                shared[f"{name}'s (shape, dtype)"] = (tuple(x.shape), x.dtype)
        if (mask := call.tensors.get("mask")) is not None:
            axes = zip(mask.shape, mask.stride(), strict=True)
            shared["where mask varies"] = tuple(size > 1 and stride != 0 for size, stride in axes)
        for name, value in call.options.items():
            is_record = isinstance(value, Record)
            shared[name] = f"{value._name} {value._settings()}" if is_record else value
        given = {"q_shards": self.q_shards, "kv_shards": self.kv_shards}
        return shared | given | {"return_lse": self.return_lse, "scheme": self.scheme}

    def check_shapes(self) -> None:
        """What could be wrong on this rank alone. The core checks the rest, on the whole call."""
        q, k, v = self.call.given("q", "k", "v").values()
        for name, x in self.call.tensors.items():
            if x.device != q.device:
                raise ValueError(f"{name} is on {x.device} but q is on {q.device}; use one device")
        if v.shape[1] != k.shape[1]:
            raise ValueError(
                f"v has {v.shape[1]} tokens but k has {k.shape[1]}; they must be equal"
            )
        for name, gate in self.call.given(*GATES).items():
            check_like(name, gate, "q", q.shape, q.dtype)
        replicated = self.call.given(*REPLICATED)
        if len(replicated) == 1:
            raise ValueError("only one of replicated_k and replicated_v is given; give both")
        for name, x in replicated.items():
            check_like(name, x, "k", (len(k), self._replicated_keys(), *k.shape[2:]), k.dtype)
        if self.q_shards is not None:
            self.mesh._check_own("q_shards", self.q_shards, "q", q.shape[1])
        if self.kv_shards is not None:
            self.mesh._check_own("kv_shards", self.kv_shards, "k", k.shape[1])

    def _replicated_keys(self) -> int:
        return sum(x.shape[1] for x in self.call.given("replicated_k").values())

    def _plan(self, q_shards: tuple[int, ...], kv_shards: tuple[int, ...]) -> Schedule:
        mesh, queries, keys = self.mesh, sum(q_shards), self._replicated_keys() + sum(kv_shards)
        stand_ins = {
            name: stand_in(x, keys if name in ("k", "v") else queries)
            for name, x in self.call.given(*SHARDED).items()
        }
        call = self.call.replace(**stand_ins, replicated_k=None, replicated_v=None)
        whole = plan_attention(call, self.return_lse)
        sharding = (q_shards, kv_shards, self._replicated_keys(), self.return_lse, self.scheme)
        core = _core.Schedule(whole, mesh._core, *sharding, mesh.sequence_rank)
        if core.fallback:
            message = "%d queries and %d keys on %r fall back to %s. %s"
            _log.warning(message, queries, keys, mesh, core.name, core.reason)
        return Schedule(core, keys)


def stand_in(x: Tensor, tokens: int, heads: int | None = None) -> Tensor:
    """A tensor like the NHD `x` to plan with. It holds one element."""
    batch, _, own_heads, channels = x.shape
    return x.new_empty(()).expand(batch, tokens, own_heads if heads is None else heads, channels)


def check_like(
    name: str, x: Tensor, other: str, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    if x.dtype != dtype:
        raise TypeError(f"{name} has dtype {x.dtype}; it needs that of {other}, {dtype}")
    if x.shape != shape:
        raise ValueError(
            f"{name} has shape {list(x.shape)}; to match {other} it needs {list(shape)}"
        )
