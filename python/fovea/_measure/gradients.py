"""A job's backward pass: how to run it alone, and its gradients by float64 autograd."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fovea._backward import DIFFERENTIABLE
from fovea._measure.jobs import Job

#: The most float64 scores of one chunk of queries (256 MiB).
_MAX_SCORES = 2**25


def bound(job: Job) -> float:
    """The largest relative error of a gradient that passes, on N(0,1) inputs."""
    return 0.02 if "gate" in job.arguments else 0.01


def backward_pass(
    forward: Callable[..., Tensor], arguments: Mapping[str, Any], d_out: Tensor
) -> Callable[[], dict[str, Tensor]]:
    """Runs `forward` once. Each call of the result gives the gradients of its tensors anew."""
    learned = {
        name: x.detach().requires_grad_() for name, x in arguments.items() if name in DIFFERENTIABLE
    }
    out = forward(**{**arguments, **learned})

    def run() -> dict[str, Tensor]:
        found = torch.autograd.grad(out, list(learned.values()), d_out, retain_graph=True)
        return dict(zip(learned, found, strict=True))

    return run


def of_head(job: Job, x: Tensor, kv_head: int) -> Tensor:
    """The part of a tensor like Q or K that goes with one key head."""
    heads = x.shape[2] // job.problem.k.shape[2]
    return x[:, :, kv_head * heads : (kv_head + 1) * heads]


def reference(
    job: Job, d_out: Tensor, kv_head: int, lengths: Sequence[int] | None = None, **changes: Any
) -> dict[str, Tensor]:
    """The gradients `of_head`, for a job with no mask that is dense or VSA.

    `changes` are as for `Job.routes`.
    """
    inputs = {
        name: of_head(job, x, kv_head).double().requires_grad_()
        for name, x in job.arguments.items()
        if name in DIFFERENTIABLE
    }
    batch, _, heads, _ = inputs["q"].shape
    routes = blocks = None
    if job.sparse is not None:
        routes, blocks = (
            x.to(d_out.device) for x in (job.routes(**changes), job.blocks(**changes)[0])
        )
    for b in range(batch):
        length = lengths[b] if lengths else job.problem.k.shape[1]
        for h in range(heads):
            head = kv_head * heads + h
            own = {name: x[b, :, h] for name, x in inputs.items() if name not in ("k", "v")}
            own |= {name: inputs[name][b, :length, 0] for name in ("k", "v")}
            route = None if routes is None or blocks is None else (routes[b, head], blocks[b, head])
            _add_gradients(job, own, d_out[b, :, head].double(), route)
    return {name: x.grad for name, x in inputs.items() if x.grad is not None}


def _add_gradients(
    job: Job, head: Mapping[str, Tensor], d_out: Tensor, route: tuple[Tensor, Tensor] | None
) -> None:
    """For one head's [tokens, channels]. `route` is its routes, and the block of each token."""
    q, k, v = head["q"], head["k"], head["v"]
    if route is not None and "gate" in head:
        blocks = route[1]
        sizes = blocks.bincount()[:, None]
        means = [
            x.new_zeros(len(sizes), x.shape[1]).index_add(0, blocks, x) / sizes for x in (q, k, v)
        ]
        coarse = (means[0] @ means[1].T / math.sqrt(q.shape[1])).softmax(1) @ means[2]
        torch.autograd.backward(head["gate"] * coarse[blocks], d_out, retain_graph=True)
    ahead = len(k) - len(q)
    # A causal query before this one has no keys.
    first = max(-ahead, 0) if job.problem.causal else 0
    keys = torch.arange(len(k), device=k.device)
    for rows in torch.arange(first, len(q), device=q.device).split(max(_MAX_SCORES // len(k), 1)):
        scores = (q[rows] * job.problem.score_scale()) @ k.T
        if job.problem.causal:
            scores = scores.masked_fill(keys > rows[:, None] + ahead, -math.inf)
        if route is not None:
            routes, blocks = route
            scores = scores.masked_fill(~routes[blocks[rows]][:, blocks], -math.inf)
        out = scores.softmax(1) @ v
        if "fine_gate" in head:
            out = out * head["fine_gate"][rows]
        torch.autograd.backward(out, d_out[rows], retain_graph=True)
