"""A problem's settings in options and in files, above all its grid and the sink outside it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from fovea._measure.problem import Grid, Problem, Span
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


def _parse_sink(text: str, where: str) -> Span | None:
    """None for an empty range."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*([0-9]{1,9})\s*", text)
    if not match or int(match[1]) > int(match[2]):
        raise ValueError(
            f"{where} is {text!r:.40}; use START:STOP, such as 0:1 for the first token"
        )
    start, stop = map(int, match.groups())
    return (start, stop) if start < stop else None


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
    tokens = problem.q.shape[1]
    start, stop = problem.sink or (0, 0)
    if stop > tokens:
        raise ValueError(f"the sink is {start}:{stop}, but q has {tokens:,} tokens")
    if (grid := problem.grid) and math.prod(grid) + stop - start != tokens:
        raise ValueError(
            f"the grid {'x'.join(map(str, grid))} has {math.prod(grid):,} tokens and the "
            f"sink {stop - start:,}, but q has {tokens:,}; correct them with --grid and --sink"
        )


def without_sink(problem: Problem) -> Problem:
    """`problem` with the sink's tokens taken out of Q, K, V and the mask."""
    if problem.sink is None:
        return problem
    (start, stop), tokens = problem.sink, problem.q.shape[1]
    if not stop - start < tokens == problem.k.shape[1]:
        raise ValueError("--drop-sink needs as many keys as queries, and tokens outside the sink")
    kept = torch.arange(tokens - (stop - start), device=problem.q.device)
    kept[start:] += stop - start
    q, k, v = (tensor[:, kept] for tensor in (problem.q, problem.k, problem.v))
    mask = problem.mask
    for axis in (-2, -1):
        if mask is not None and mask.dim() >= -axis and mask.shape[axis] > 1:
            mask = mask.index_select(axis, kept)
    return replace(problem, q=q, k=k, v=v, mask=mask, sink=None)
