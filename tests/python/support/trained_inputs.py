"""Inputs with what trained models put into attention and noise lacks: sinks, offsets and faint
backgrounds. Each function returns fp32 Q, K and V as [1,S,heads,D], drawn from torch's generator.
"""

import torch


def _noise(keys, queries, heads, head_dim):
    """Channel 0 steers the scores: a key's value there is its score, in nats, with every query."""
    q, k, v = (torch.randn(1, tokens, heads, head_dim) for tokens in (queries, keys, keys))
    q[..., 0], k[..., 0] = 4, 0
    return q, k, v


def _score(k, at, nats, lean=4):
    k[:, at, :, 0] = nats * k.shape[3] ** 0.5 / lean


def sink(keys, lead, at=slice(0, 1), *, size=0.01, spread=1, queries=128, heads=2, head_dim=128):
    """Values with a common offset. The keys `at` score `lead` more; `size` scales their values."""
    q, k, v = _noise(keys, queries, heads, head_dim)
    k *= spread
    v += torch.randn(head_dim)
    k[:, at] = 0
    _score(k, at, lead)
    v[:, at] *= size
    return q, k, v


def faint(keys, lead, at, *, queries=128, heads=2, head_dim=128):
    """V's mean is zero, and so are the sinks' values. The queries prefer the even keys, which
    have an offset in common: the output comes from the small weights alone."""
    q, k, v = _noise(keys, queries, heads, head_dim)
    q[..., 0] = 8
    k *= 0.5
    offset = torch.randn(head_dim)
    v[:, 0::2] += offset
    v[:, 1::2] -= offset
    _score(k, slice(1, None, 2), -6, lean=8)
    k[:, at], v[:, at] = 0, 0
    _score(k, at, lead, lean=8)
    return q, k, v


def kinds(keys, offset, seen, *, own_offset=1, queries=128, heads=2, head_dim=128):
    """The queries look at the keys `seen`. The others' values have an offset of this size."""
    q, k, v = _noise(keys, queries, heads, head_dim)
    q[..., 0] = 8
    _score(k, seen, 12, lean=8)
    offsets = (offset * torch.randn(head_dim)).repeat(keys, 1)
    offsets[seen] = own_offset * torch.randn(head_dim)
    return q, k, v + offsets[:, None]


def drifting(keys, lead, at, **options):
    """A sink, among values whose offset turns round along the sequence."""
    q, k, v = sink(keys, lead, at, **options)
    angle = torch.linspace(0, 4 * torch.pi, keys)[:, None, None]
    first, second = 3 * torch.randn(2, v.shape[3])
    drift = first * angle.cos() + second * angle.sin()
    drift[at] = 0
    return q, k, v + drift


def every(period, first=0):
    return slice(first, None, period)
