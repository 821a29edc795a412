"""Attention in float64, straight from its definition. It shares no code with fovea."""

import math

import torch

# Elements in a chunk of scores: few enough for the cache, or enough to fill a GPU.
_CHUNK = {"cpu": 2**21, "cuda": 2**25}


def attention(
    q,
    k,
    v,
    *,
    rows=None,
    layout="NHD",
    scale=None,
    causal=False,
    window=None,
    mask=None,
    kv_lengths=None,
    softcap=None,
    sinks=None,
):
    """The output, in `layout`, and the [B,H,rows] LSE of the given query rows (default: all)."""
    if layout == "NHD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    batch, heads, queries, head_dim = q.shape
    keys, group = k.shape[2], heads // k.shape[1]
    rows = torch.arange(queries, device=q.device) if rows is None else torch.as_tensor(rows)
    rows = rows.to(q.device)
    scale = head_dim**-0.5 if scale is None else scale
    lengths = [keys] * batch if kv_lengths is None else kv_lengths.tolist()
    if mask is not None:
        mask = mask.expand(batch, heads, queries, keys)

    out = q.new_zeros(batch, heads, len(rows), v.shape[3], dtype=torch.float64)
    lse = q.new_full((batch, heads, len(rows)), -math.inf, dtype=torch.float64)
    for b, length in enumerate(lengths):
        if length == 0 or len(rows) == 0:
            continue
        for h in _chunks(heads, length * max(head_dim, len(rows)), q.device):
            kv_heads = torch.arange(heads, device=q.device)[h] // group
            kh, vh = k[b, kv_heads, :length].double(), v[b, kv_heads, :length].double()
            for r in _chunks(len(rows), length * len(kv_heads), q.device):
                scores = scale * (q[b, h][:, rows[r]].double() @ kh.mT)
                if softcap is not None:
                    scores = softcap * (scores / softcap).tanh()
                if mask is not None:
                    scores = _masked(scores, mask[b, h][:, rows[r], :length])
                if causal or window is not None:
                    scores = _masked(scores, visible(rows[r], queries, length, causal, window))
                lse[b, h, r] = scores.logsumexp(-1)
                no_keys = lse[b, h, r, None] == -math.inf
                out[b, h, r] = (scores.softmax(-1) @ vh).masked_fill(no_keys, 0)
    if sinks is not None:
        total = torch.logaddexp(lse, sinks.double()[:, None])
        out *= (lse - total).exp().masked_fill(lse == -math.inf, 0)[..., None]
        lse = total
    return (out.transpose(1, 2) if layout == "NHD" else out), lse


def visible(rows, queries, keys, causal=False, window=None):
    """Boolean [rows, keys]. The last query stands at the last key."""
    ahead = torch.arange(keys, device=rows.device) - (rows[:, None] + keys - queries)
    left, right = (keys + queries if side == -1 else side for side in window or (-1, -1))
    return (ahead >= -left) & (ahead <= (0 if causal else right))


def _chunks(count, elements_each, device):
    step = max(1, _CHUNK[device.type] // elements_each)
    return [slice(start, start + step) for start in range(0, count, step)]


def _masked(scores, mask):
    if mask.dtype == torch.bool:
        return scores.masked_fill(~mask, -math.inf)
    return scores + mask.double()
