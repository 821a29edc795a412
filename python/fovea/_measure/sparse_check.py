"""What a sparse call should give, in float64, for the routes that it chose."""

import math

import torch
from torch import Tensor

from fovea._measure.jobs import Job
from fovea._measure.modes import ROUTERS
from fovea._measure.problem import Grid

_BLOCK = 64
_TILE_SIDE = 4


def reference(job: Job, routes: Tensor, rows: Tensor) -> Tensor:
    """The given query rows, as [B, rows, H, D]. Takes no mask, and SOL in the native order only."""
    problem, router = job.problem, ROUTERS[job.mode.router or ""]
    if problem.mask is not None or job.settings.token_order != "native":
        raise NotImplementedError("the check of a sparse result takes no mask and no token order")
    q, k, v = problem.q, problem.k, problem.v
    if router.is_tiled and problem.grid:
        key_blocks = _tile_numbers(problem.grid, k.device)
        row_blocks = key_blocks[rows]
    else:
        key_blocks, row_blocks = torch.arange(k.shape[1], device=k.device) // _BLOCK, rows // _BLOCK
    sizes = key_blocks.bincount().double()
    future = ~problem.visible(rows) if problem.causal else None
    gates = {name: gate[:, rows].double() for name, gate in job.settings.gates.items()}

    def means(tokens: Tensor) -> Tensor:
        sums = tokens.new_zeros(len(sizes), tokens.shape[1]).index_add_(0, key_blocks, tokens)
        return (sums / sizes[:, None]).to(q.dtype).double()

    def one_head(b: int, h: int) -> Tensor:
        shared = h // (q.shape[2] // k.shape[2])
        keys, values = k[b, :, shared].double(), v[b, :, shared].double()
        queries = q[b, rows, h].double() * problem.score_scale()
        exact = routes[b, h][row_blocks]
        scores = (queries @ keys.T).masked_fill_(~exact[:, key_blocks], -math.inf)
        if future is not None:
            scores.masked_fill_(future, -math.inf)
        if router.has_proxies:
            proxies = (queries @ means(keys).T + sizes.log()).masked_fill_(exact, -math.inf)
            return torch.cat([scores, proxies], 1).softmax(1) @ torch.cat([values, means(values)])
        out = scores.softmax(1) @ values
        if "gate" in job.arguments:
            pooled = means(q[b, :, h].double())[row_blocks] @ means(keys).T / math.sqrt(q.shape[3])
            coarse = pooled.softmax(1) @ means(values)
            return gates["gate"][b, :, h] * coarse + gates["fine_gate"][b, :, h] * out
        return out

    heads = range(q.shape[2])
    return torch.stack([torch.stack([one_head(b, h) for h in heads], 1) for b in range(len(q))])


def _tile_numbers(grid: Grid, device: torch.device) -> Tensor:
    """The VSA tile of each token."""
    t, y, x = (torch.arange(side, device=device) // _TILE_SIDE for side in grid)
    down, across = (math.ceil(side / _TILE_SIDE) for side in grid[1:])
    return ((t[:, None, None] * down + y[:, None]) * across + x).flatten()
