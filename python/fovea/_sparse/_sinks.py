"""The ranges of tokens that stay exact."""

import itertools
from typing import Any

import torch

from fovea._checks import to_ints, wrong_type

#: A start and a stop.
Range = tuple[int, int]
#: One range, several, or none.
Sink = Range | tuple[Range, ...] | None
#: The start and the (frames, rows, columns) of each range that is a reference video.
Videos = tuple[tuple[int, tuple[int, int, int]], ...]


def to_sink(sink: object) -> tuple[Any, ...] | None:
    """The same ranges, in tuples."""
    if sink is None:
        return None
    if not isinstance(sink, (tuple, list)):
        raise wrong_type("sink", sink, "a tuple (start, stop), a sequence of those, or None")
    if len(sink) > 0 and not isinstance(sink[0], (tuple, list)):
        return to_ints("sink", sink, "start", "stop")
    return tuple(to_ints(f"sink[{i}]", each, "start", "stop") for i, each in enumerate(sink))


def ranges(sink: tuple[Any, ...] | None) -> tuple[Range, ...]:
    return (sink,) if sink and not isinstance(sink[0], tuple) else sink or ()


def count(sink: Sink) -> int:
    """Of its tokens."""
    return sum(stop - start for start, stop in ranges(sink))


def spell(sink: Sink) -> str:
    """Such as "0:5,70:75"."""
    return ",".join(f"{start}:{stop}" for start, stop in ranges(sink))


def outside(sink: Sink, tokens: int, device: torch.device) -> torch.Tensor:
    """The numbers of the other tokens."""
    edges = [0, *itertools.chain(*ranges(sink)), tokens]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return torch.cat([torch.arange(start, stop, device=device) for start, stop in gaps])


def cover(sink: Sink, most: int) -> tuple[Range, ...]:
    """At most so many ranges that hold these ascending ones, and as few other tokens as can be."""
    if len(parts := ranges(sink)) <= most:
        return parts
    gaps = [(before[1], after[0]) for before, after in itertools.pairwise(parts)]
    widest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[: most - 1]
    edges = [parts[0][0], *itertools.chain(*sorted(widest)), parts[-1][1]]
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def hull(sink: Sink) -> Range | None:
    return next(iter(cover(sink, 1)), None)
