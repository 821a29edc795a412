"""Gradients of attention by float64 autograd, and what it means for fovea's to match them."""

import contextlib
import math

import pytest
import torch

import fovea

from . import reference
from .modes import assert_same_bits

#: The relative error of a gradient: in 16 bits, with VSA's gates, and after an 8-bit forward pass.
EXACT, GATED, EIGHT_BIT = 0.01, 0.02, 0.06
#: No token's gradient is further off than this many times that, of its own size or the typical.
_WORST_ROW = 8


def skip_without_backward(device):
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    if fovea.explain(x, x, x).backend in ("sm80", "sm86"):
        pytest.skip("this GPU's backend has no backward pass")


@contextlib.contextmanager
def deterministic(on=True):
    """It also fills every new tensor with NaN, so an element that is not written shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def leaves(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def _softmax(scores, v, sink=None):
    """The output and the LSE. A row that sees nothing gives zeros and -inf, and no NaN."""
    if sink is not None:
        scores = torch.cat([scores, sink.expand(len(scores), 1)], 1)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = scores.softmax(-1)[:, : len(v)] @ v
    return out.masked_fill(blind, 0), scores.logsumexp(-1).masked_fill(blind[:, 0], -math.inf)


def attention(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    window=None,
    mask=None,
    kv_lengths=None,
    sinks=None,
    routes=None,
):
    """The output and the LSE for float64 [B,S,H,D], in operations that autograd follows.

    `routes` is a boolean [B,H,Nq,Nk], and the block of each query and of each key.
    """
    batch, queries, heads, head_dim = q.shape
    keys, group = k.shape[1], heads // k.shape[2]
    scale = head_dim**-0.5 if scale is None else scale
    rows, columns = (torch.arange(count, device=q.device) for count in (queries, keys))
    outs, lses = [], []
    for b, length in enumerate([keys] * batch if kv_lengths is None else kv_lengths.tolist()):
        bias = q.new_zeros(keys)
        if mask is not None:
            own = mask.expand(batch, heads, queries, keys)[b, 0, 0]
            bias = bias.masked_fill(~own, -math.inf) if own.dtype == torch.bool else own.double()
        present = columns[:length][bias[:length] != -math.inf]
        seen = reference.visible(rows, queries, length, causal, window)[:, present]
        for h in range(heads):
            scores = scale * q[b, :, h] @ k[b, present, h // group].T + bias[present]
            kept = seen
            if routes is not None:
                kept = seen & routes[0][b, h][routes[1]][:, routes[2][present]]
            sink = None if sinks is None else sinks[h]
            out, lse = _softmax(
                scores.masked_fill(~kept, -math.inf), v[b, present, h // group], sink
            )
            outs.append(out)
            lses.append(lse)
    out, lse = (torch.stack(parts).unflatten(0, (batch, heads)) for parts in (outs, lses))
    return out.transpose(1, 2), lse


def coarse_term(q, k, v, blocks):
    """Dense attention among the means of the `blocks`, for each token."""
    sizes = blocks.bincount()[:, None, None]
    means = (
        x.new_zeros(len(x), len(sizes), *x.shape[2:]).index_add(1, blocks, x) / sizes
        for x in (q, k, v)
    )
    return attention(*means)[0][:, blocks]


def gated(q, k, v, gate=None, fine_gate=1, *, routes, scale=None):
    out = attention(q, k, v, routes=routes, scale=scale)[0] * fine_gate
    return out if gate is None else out + gate * coarse_term(q, k, v, routes[1])


def packed(q, k, v, *, rows, columns, lengths=None, **options):
    """`attention` for each request, whose queries and keys start at these `rows` and `columns`."""
    out, lse = torch.zeros_like(q), q.new_zeros(q.shape[1], len(q))
    for i in range(len(rows) - 1):
        end = columns[i + 1] if lengths is None else columns[i] + lengths[i]
        own, span = slice(rows[i], rows[i + 1]), slice(columns[i], end)
        part = attention(q[None, own], k[None, span], v[None, span], **options)
        out[own], lse[:, own] = part[0][0], part[1][0]
    return out, lse


def assert_gradient(found, expected, bound, label=""):
    """Within the bound overall, and nearly so for every token."""
    assert found.shape == expected.shape, label
    if expected.numel() == 0:
        return
    wrong, size = (found.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    overall = torch.where(wrong.norm() == 0, 0, wrong.norm() / size.norm()).item()
    by_row = torch.where(wrong == 0, 0, wrong / size.clamp(min=size.square().mean().sqrt()))
    bad = (~(by_row <= _WORST_ROW * bound)).nonzero()
    assert overall <= bound and len(bad) == 0, (
        f"{label} error {overall:.4g} (bound {bound}), worst row {by_row.max().item():.4g}; "
        f"{len(bad)} of {by_row.numel()} rows are far off, first {bad[:4].tolist()}, last "
        f"{bad[-2:].tolist()}; {(~found.isfinite()).sum().item()} values are not finite"
    )


def differentiate(function, inputs, d_outputs):
    """A function that gives the gradients anew, by name."""
    learned = dict(zip(inputs, leaves(*inputs.values()), strict=True))
    results = function(**learned)
    results = results if isinstance(results, tuple) else (results,)
    used = [(x, d.to(x.dtype)) for x, d in zip(results, d_outputs, strict=False) if d is not None]
    outputs, grads = zip(*used, strict=True)
    options = {"retain_graph": True, "materialize_grads": True}
    return lambda: dict(
        zip(
            learned,
            torch.autograd.grad(outputs, [*learned.values()], grads, **options),
            strict=True,
        )
    )


def check(function, expected_function, inputs, d_outputs, bound=EXACT, label=""):
    """Compares the gradients of two functions of the named `inputs`, and returns the first's.

    The first is differentiated in both modes, and must repeat its bits in the deterministic one.
    """
    skip_without_backward(next(iter(inputs.values())).device)
    wide = {name: x.double() for name, x in inputs.items()}
    expected = differentiate(expected_function, wide, d_outputs)()
    run = differentiate(function, inputs, d_outputs)
    default = run()
    with deterministic():
        ordered, again = run(), run()
    for name, x in inputs.items():
        assert default[name].dtype == x.dtype
        assert_gradient(default[name], expected[name], bound, f"{label} d{name}:")
        assert_gradient(ordered[name], expected[name], bound, f"{label} deterministic d{name}:")
        assert_same_bits(again[name], ordered[name])
    return default


def check_dense(random, q, k, v, *, quant=None, d_out=None, d_lse=None, sinks=None, **options):
    inputs = {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks})
    d_out = random.normal(*q.shape, dtype=q.dtype) if d_out is None else d_out
    return check(
        lambda **x: fovea.attention(**x, quant=quant, return_lse=True, **options),
        lambda **x: attention(**x, **options),
        inputs,
        (d_out, d_lse),
        EXACT if quant is None else EIGHT_BIT,
    )
