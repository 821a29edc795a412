"""What a sparse call should give, in float64, for the order and the routes that it chose."""

import math
from typing import Any

import torch
from torch import Tensor

from fovea._measure.jobs import BLOCK, Job
from fovea._measure.modes import ROUTERS
from fovea._measure.problem import Grid, Problem
from fovea._sparse import _sinks

_TILE_SIDE = 4
#: The most queries that clustered attention takes its mean query from.
_SAMPLES = 1024


def reference(job: Job, routes: Tensor, rows: Tensor, **changes: Any) -> Tensor:
    """The given query rows, as [B, rows, H, D]. `changes` are those that `routes` was made with."""
    problem, router = job.problem, ROUTERS[job.mode.router or ""]
    if problem.mask is not None:
        raise NotImplementedError("the check of a sparse result takes no mask")
    q, k, v = problem.q, problem.k, problem.v
    if router.is_tiled and problem.grid:
        tiles = _tile_numbers(problem.grid, k.device)
        q_blocks, k_blocks = (tiles.expand(len(x), x.shape[2], -1) for x in (q, k))
    else:
        q_blocks, k_blocks = (each.to(k.device) for each in job.blocks(**changes))
    leans = _mean_queries(problem) if router.is_by_content else None
    future = ~problem.visible(rows) if problem.causal else None
    gates = {name: gate[:, rows].double() for name, gate in job.settings.gates.items()}

    def one_head(b: int, h: int) -> Tensor:
        shared = h // (q.shape[2] // k.shape[2])
        keys, values = k[b, :, shared].double(), v[b, :, shared].double()
        row_blocks, key_blocks = q_blocks[b, h, rows], k_blocks[b, shared]
        tilts = keys.new_zeros(len(keys)) if leans is None else keys @ leans[b, shared]
        shares = _softmax_within(key_blocks, tilts * problem.score_scale())

        def means(tokens: Tensor) -> Tensor:
            return _reduce(key_blocks, shares[:, None] * tokens, "sum").to(q.dtype).double()

        queries = q[b, rows, h].double() * problem.score_scale()
        exact = routes[b, h][row_blocks]
        scores = (queries @ keys.T).masked_fill_(~exact[:, key_blocks], -math.inf)
        if future is not None:
            scores.masked_fill_(future, -math.inf)
        if router.has_proxies:
            # With equal shares, this is the log of the block's size.
            entropies = _reduce(key_blocks, -shares.xlogy(shares), "sum")
            proxies = (queries @ means(keys).T + entropies).masked_fill_(exact, -math.inf)
            return torch.cat([scores, proxies], 1).softmax(1) @ torch.cat([values, means(values)])
        out = scores.softmax(1) @ values
        if "gate" in job.arguments:
            pooled = means(q[b, :, h].double())[row_blocks] @ means(keys).T / math.sqrt(q.shape[3])
            coarse = pooled.softmax(1) @ means(values)
            return gates["gate"][b, :, h] * coarse + gates["fine_gate"][b, :, h] * out
        return out

    heads = range(q.shape[2])
    return torch.stack([torch.stack([one_head(b, h) for h in heads], 1) for b in range(len(q))])


def _reduce(blocks: Tensor, tokens: Tensor, how: str) -> Tensor:
    """Over each block's tokens, which run along the first axis."""
    index = blocks.view(-1, *[1] * (tokens.dim() - 1)).expand_as(tokens)
    empty = tokens.new_zeros(int(blocks.max()) + 1, *tokens.shape[1:])
    return empty.scatter_reduce_(0, index, tokens, how, include_self=False)


def _softmax_within(blocks: Tensor, scores: Tensor) -> Tensor:
    weights = (scores - _reduce(blocks, scores, "amax")[blocks]).exp()
    return weights / _reduce(blocks, weights, "sum")[blocks]


def _mean_queries(problem: Problem) -> Tensor:
    """[B,Hkv,D], over the sample that src/core/sparse/clusters.hpp defines."""
    q, kv_heads = problem.q, problem.k.shape[2]
    tokens = torch.arange(q.shape[1], device=q.device)
    if problem.sink and q.shape[1] == problem.k.shape[1]:
        others = _sinks.outside(problem.sink, len(tokens), q.device)
        tokens = others[-_sinks.count(problem.sink) % BLOCK :]
    count = min(len(tokens), _SAMPLES)
    i = torch.arange(count, device=q.device)
    jitter = i * 0x9E3779B9 % 2**32 * len(tokens) >> 32
    picked = tokens[(i * len(tokens) + jitter) // max(count, 1)]
    groups: Tensor = q.unflatten(2, (kv_heads, -1))
    return groups[:, picked, :, i % groups.shape[3]].double().sum(0) / max(count, 1)


def _tile_numbers(grid: Grid, device: torch.device) -> Tensor:
    """The VSA tile of each token."""
    t, y, x = (torch.arange(side, device=device) // _TILE_SIDE for side in grid)
    down, across = (math.ceil(side / _TILE_SIDE) for side in grid[1:])
    return ((t[:, None, None] * down + y[:, None]) * across + x).flatten()
