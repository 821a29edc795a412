"""Each way into the extension, as a function of q, k and v of [1,S,H,D] that gives one tensor."""

import atexit
import functools

import torch

import fovea
from fovea import compat

# A traced graph needs its mesh to stay alive, and nanobind reports one that outlives Python.
_mesh = functools.cache(fovea.parallel.Mesh)
atexit.register(_mesh.cache_clear)


def _offsets(q):
    return torch.arange(2, dtype=torch.int32, device=q.device) * q.shape[1]


def _varlen(q, k, v):
    limits = {"max_q_len": q.shape[1], "max_kv_len": k.shape[1]}
    return fovea.varlen_attention(q[0], k[0], v[0], _offsets(q), _offsets(k), **limits)


def _paged(q, k, v):
    table, lengths = _offsets(q)[None, :1], _offsets(k)[1:].clamp(max=64)
    limits = {"max_q_len": q.shape[1], "max_kv_len": 64}
    return fovea.paged_attention(q[0], k[:, :64], v[:, :64], table, lengths, _offsets(q), **limits)


def _merge(q, k, v):
    lse = torch.zeros(1, q.shape[2], q.shape[1], device=q.device)
    return fovea.merge([q, k, v], [lse] * 3)[0]


EVERY_CALL = {
    "attention": lambda q, k, v: fovea.attention(q, k, v),
    "out": lambda q, k, v: fovea.attention(q, k, k, out=torch.empty_like(v)),
    "sparse": lambda q, k, v: fovea.attention(q, k, v, sparse=fovea.Sol()),
    "route": lambda q, k, v: fovea.route(q, k, fovea.Sol()),
    "pool": lambda q, k, v: fovea.pool(k)[0],
    "select": lambda q, k, v: fovea.select(q, k, fovea.Sol()),
    "varlen": _varlen,
    "paged": _paged,
    "stages": lambda q, k, v: fovea.attend(q, fovea.prepare(k, v))[0],
    "merge": _merge,
    "norm_rope": lambda q, k, v: fovea.norm_rope(q, weight=k[0, 0, 0]),
    "parallel": lambda q, k, v: fovea.parallel.attention(q, k, v, _mesh()),
    "gather": lambda q, k, v: _mesh().gather(k, [k.shape[1]]),
    "sdpa": lambda q, k, v: compat.scaled_dot_product_attention(q, k, v[..., :32]),
    "sageattn": lambda q, k, v: compat.sageattn(q, k, v, "NHD"),
    "flash": lambda q, k, v: compat.flash_attn_func(q, k, v),
}
