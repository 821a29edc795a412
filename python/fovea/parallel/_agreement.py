"""Makes a fault on one rank an error on all of them, before any waits for data that won't come."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fovea.parallel._group import Group


def compare(
    group: Group, shared: Mapping[str, object] | Exception, own: object = None
) -> list[Any]:
    """Every rank's `own`, if all give the same `shared`. One that failed gives its exception."""
    failed = isinstance(shared, Exception)
    reports: list[Any] = [(str(shared) if failed else shared, own)] * len(group.ranks)
    if group.handle is not None:
        dist.all_gather_object(reports, reports[0], group=group.handle)
    if isinstance(shared, Exception):
        raise shared
    for rank, (theirs, _) in zip(group.ranks, reports, strict=True):
        if isinstance(theirs, str):
            raise ValueError(f"rank {rank} cannot go on: {theirs}")
    first = reports[0][0]
    for rank, (theirs, _) in zip(group.ranks, reports, strict=True):
        for name in first | theirs:
            if repr(theirs.get(name)) != repr(first.get(name)):
                raise ValueError(
                    f"{name} is {theirs.get(name)} on rank {rank} but {first.get(name)} on "
                    f"rank {group.ranks[0]}; it must be the same on every rank"
                )
    return [report[1] for report in reports]


def share_lengths(
    group: Group, shared: Mapping[str, object] | Exception, lengths: Sequence[int] = (0, 0)
) -> list[tuple[int, ...]]:
    """The ranks' query lengths and key lengths: like `compare`, in one small collective."""
    digest = -1 if isinstance(shared, Exception) else zlib.crc32(repr(shared).encode())
    device = "cuda" if group.backends and "cpu:" not in group.backends else "cpu"
    row = torch.tensor([[digest, *lengths]], device=device)
    digests, *columns = group.all_gather(row, [1] * len(group.ranks)).wait().T.tolist()
    if -1 in digests or len(set(digests)) > 1:
        compare(group, shared)
    return [tuple(column) for column in columns]
