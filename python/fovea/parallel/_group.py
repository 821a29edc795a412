"""The two collectives that every scheme is made of. Both start at once and are awaited later."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Transfer:
    """A collective under way. It keeps its buffers, which another stream or thread is using."""

    work: Any
    source: Tensor
    target: Tensor
    device: torch.device

    def wait(self) -> Tensor:
        """What arrived. Under NCCL it is the current stream that waits, and not the host."""
        if self.work is not None:
            self.work.wait()
        return self.target.to(self.device)


class Group:
    """The ranks along one axis of a mesh. Without a process group, there is only this one."""

    def __init__(self, handle: "dist.ProcessGroup | None", ranks: Sequence[int], rank: int) -> None:
        self.handle = handle
        self.ranks = tuple(ranks)
        self.index = self.ranks.index(rank)
        #: Such as "cpu:gloo,cuda:nccl".
        self.backends = "" if handle is None else str(dist.get_backend_config(handle))

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Transfer:
        """Sends the members `sent` of the contiguous `rows` each, in order."""
        size = math.prod(rows.shape[1:]) * rows.element_size()
        splits = [[count * size for count in counts] for counts in (received, sent)]
        return self._start(dist.all_to_all_single, rows, sum(received), *splits)

    def all_gather(self, rows: Tensor, lengths: Sequence[int]) -> Transfer:
        """Every member's contiguous `rows`, end to end."""
        if len(set(lengths)) == 1:
            return self._start(dist.all_gather_into_tensor, rows, sum(lengths))
        # An all-gather would pad every shard to the longest.
        return self.all_to_all(
            torch.cat([rows] * len(lengths)), [len(rows)] * len(lengths), lengths
        )

    def pass_on(self, rows: Tensor, arriving: int) -> Transfer:
        """Sends `rows` to the next member, and receives `arriving` rows from the one before."""
        sent, received = ([0] * len(self.ranks) for _ in range(2))
        sent[(self.index + 1) % len(sent)], received[self.index - 1] = len(rows), arriving
        return self.all_to_all(rows, sent, received)

    def _start(
        self, collective: Callable[..., Any], rows: Tensor, arriving: int, *splits: list[int]
    ) -> Transfer:
        if self.handle is None:
            return Transfer(None, rows, rows, rows.device)
        source = rows.cpu() if "cuda:gloo" in self.backends else rows
        target = source.new_empty(arriving, *rows.shape[1:])
        buffers = _as_bytes(target), _as_bytes(source)
        work = collective(*buffers, *splits, group=self.handle, async_op=True)
        return Transfer(work, source, target, rows.device)


def _as_bytes(x: Tensor) -> Tensor:
    """Every backend can move bytes. A contiguous tensor of one element may have any stride."""
    assert x.is_contiguous()
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
