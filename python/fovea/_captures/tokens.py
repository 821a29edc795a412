"""A problem's settings in options and in files, above all its grid and the sink outside it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fovea._measure.problem import Grid, Problem
from fovea._sparse import _sinks
from fovea.config._values import Number, parse


def parse_grid(text: str, where: str) -> Grid:
    side = r"\s*([0-9]{1,7})\s*"
    match = re.fullmatch(f"(?:{side}[xX])?{side}[xX]{side}", text)
    frames, rows, columns = map(int, match.groups("1")) if match else (0, 0, 0)
    if 0 in (frames, rows, columns):
        raise ValueError(
            f"{where} is {text!r:.40}; use FRAMESxROWSxCOLUMNS or ROWSxCOLUMNS, such as 21x45x80"
        )
    return frames, rows, columns


def _parse_sink(text: str, where: str) -> _sinks.Sink:
    """Without its empty ranges."""
    span = r"\s*[0-9]{1,9}\s*:\s*[0-9]{1,9}\s*"
    is_spelt = re.fullmatch(f"{span}(,{span})*", text)
    edges = [int(edge) for edge in re.split("[:,]", text)] if is_spelt else []
    if not edges or edges != sorted(edges):
        raise ValueError(
            f"{where} is {text!r:.40}; use START:STOP, such as 0:1 for the first token, "
            "or several ascending ranges with commas"
        )
    ranges = tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)
    return ranges[0] if len(ranges) == 1 else ranges or None


def _parse_causal(text: str, where: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{where} is {text!r:.40}; use true or false")
    return text.lower() == "true"


#: For each setting of a `Problem`, from its text and the name of its option or entry.
PARSERS: Mapping[str, Callable[[str, str], Any]] = {
    "scale": lambda text, where: parse(Number, where, text),
    "causal": _parse_causal,
    "grid": parse_grid,
    "sink": _parse_sink,
}


def check(problem: Problem) -> None:
    """Refuses a grid and a sink that do not account for the queries."""
    tokens, sink = problem.q.shape[1], problem.sink
    if any(stop > tokens for _, stop in _sinks.ranges(sink)):
        raise ValueError(f"the sink is {_sinks.spell(sink):.80}, but q has {tokens:,} tokens")
    if (grid := problem.grid) and math.prod(grid) + _sinks.count(sink) != tokens:
        raise ValueError(
            f"the grid {'x'.join(map(str, grid))} has {math.prod(grid):,} tokens and the "
            f"sink {_sinks.count(sink):,}, but q has {tokens:,}; "
            "correct them with --grid and --sink"
        )


def without_sink(problem: Problem) -> Problem:
    """`problem` with the sink's tokens taken out of Q, K, V and the mask."""
    if problem.sink is None:
        return problem
    tokens = problem.q.shape[1]
    if not _sinks.count(problem.sink) < tokens == problem.k.shape[1]:
        raise ValueError("--drop-sink needs as many keys as queries, and tokens outside the sink")
    kept = _sinks.outside(problem.sink, tokens, problem.q.device)
    q, k, v = (tensor[:, kept] for tensor in (problem.q, problem.k, problem.v))
    mask = problem.mask
    for axis in (-2, -1):
        if mask is not None and mask.dim() >= -axis and mask.shape[axis] > 1:
            mask = mask.index_select(axis, kept)
    return replace(problem, q=q, k=k, v=v, mask=mask, sink=None)
