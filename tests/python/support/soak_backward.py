"""The soak's backward passes. Each function takes a `Draw`, and gives a call and its check."""

import math

import torch

import fovea

from . import gradients, sparse_reference
from .packed import offsets_of

# The reference keeps every score, several times over.
MOST_SCORES = {"cpu": 2**20, "cuda": 2**26}


def _shape(draw):
    """Large enough for the bounds, which are on averages, and small enough for the reference."""
    batch, queries, keys, heads, kv_heads, head_dim = draw.shape(128)
    queries = max(queries, 24)
    keys = max(min(keys, MOST_SCORES[draw.device.type] // (batch * heads * queries)), 24)
    return batch, queries, keys, heads, kv_heads, max(head_dim, 8)


def _qkv(draw, batch, queries, keys, heads, kv_heads, head_dim):
    shape = (batch, queries, heads, head_dim)
    draw.note({"q": shape, "keys": keys, "kv_heads": kv_heads})
    q, k, v = draw.random.qkv(*shape, keys=keys, kv_heads=kv_heads, dtype=draw.dtype)
    return {"q": q * 0.5, "k": k, "v": v}


def _modifiers(draw, heads, head_dim):
    options = draw.modifiers(heads, head_dim)
    options.pop("softcap", None)
    if "scale" in options:  # Near zero, dQ and dK would be subnormal in fp16.
        options["scale"] += math.copysign(0.02, options["scale"])
    return options


def _case(draw, function, expected, inputs, lse_shape, bound=gradients.EXACT):
    """A row with one key has only its LSE to give Q a gradient, beside the rounding of FP8 values.

    So the LSE's gradient is about as large as dP in every row.
    """
    q = inputs["q"]
    d_outputs = [draw.random.normal(*q.shape, dtype=q.dtype)]
    if lse_shape is not None:
        noise = draw.random.normal(*lse_shape, dtype=torch.float32)
        d_outputs.append((noise + noise.sign() / 2) * q.shape[-1] ** 0.5)
    ordered = draw.pick("deterministic", False, True)

    def call():
        with gradients.deterministic(ordered):
            return gradients.differentiate(function, inputs, d_outputs)()

    def check(found):
        wide = {name: x.double() for name, x in inputs.items()}
        for name, right in gradients.differentiate(expected, wide, d_outputs)().items():
            allowed = bound if draw.quant is None else gradients.EIGHT_BIT
            gradients.assert_gradient(found[name], right, allowed, f"d{name}:")

    return call, check


def _placed(draw, **given):
    """`fovea.attention` on NHD tensors, which it is given in the layout and memory drawn."""
    layout, memory = draw.placement()

    def function(**inputs):
        placed = dict(zip(inputs, draw.place(inputs.values(), layout, memory), strict=True))
        result = fovea.attention(**placed, quant=draw.quant, layout=layout, **given)
        out, *lse = result if isinstance(result, tuple) else (result,)
        return out.transpose(1, 2) if layout == "HND" else out, *lse

    return function


def dense(draw):
    batch, queries, keys, heads, _, head_dim = shape = _shape(draw)
    inputs, options = _qkv(draw, *shape), _modifiers(draw, heads, head_dim)
    if draw.chance(0.3):
        options["kv_lengths"] = draw.lengths(batch, keys)
    if draw.chance(0.3):
        options["mask"] = draw.mask(batch, 1, 1, keys)
    draw.note(options)
    function = _placed(draw, return_lse=True, **options)
    return _case(
        draw,
        function,
        lambda **x: gradients.attention(**x, **options),
        inputs,
        (batch, heads, queries),
    )


def packed(draw):
    batch, queries, keys, heads, kv_heads, head_dim = _shape(draw)
    others = [(draw.dice.randint(0, queries), draw.dice.randint(0, keys)) for _ in range(batch)]
    lengths = draw.dice.sample([(queries, keys), *others], batch + 1)
    rows, columns = (offsets_of(sizes) for sizes in zip(*lengths, strict=True))
    drawn = _qkv(draw, 1, rows[-1], columns[-1], heads, kv_heads, head_dim)
    options = _modifiers(draw, heads, head_dim)
    draw.note({"requests": lengths} | options)
    given = {"cu_seqlens_q": draw.random.lengths(*rows), "max_q_len": queries}
    given |= {"cu_seqlens_k": draw.random.lengths(*columns), "max_kv_len": keys}
    return _case(
        draw,
        lambda **x: fovea.varlen_attention(
            **x, **given, **options, quant=draw.quant, return_lse=True
        ),
        lambda **x: gradients.packed(**x, rows=rows, columns=columns, **options),
        {name: x[0] for name, x in drawn.items()},
        (heads, rows[-1]),
    )


def pattern(draw):
    batch, queries, keys, heads, _, _ = shape = _shape(draw)
    inputs, size = _qkv(draw, *shape), draw.pick("block", 64, 64, 128, 192)
    counts = (sparse_reference.count_blocks(tokens, size) for tokens in (queries, keys))
    routes = draw.random.keep(batch, heads, *counts, share=draw.pick("share", 0.2, 0.7))
    blocks = [sparse_reference.runs(tokens, draw.device, size) for tokens in (queries, keys)]
    options = {"causal": draw.chance(0.4)}
    if draw.chance(0.3):
        options["kv_lengths"] = draw.lengths(batch, keys)
    if draw.chance(0.2):
        options["mask"] = draw.random.keep(batch, 1, 1, keys, share=0.7)
    draw.note(options)
    return _case(
        draw,
        _placed(draw, sparse=fovea.BlockSparse(routes, size), return_lse=True, **options),
        lambda **x: gradients.attention(**x, routes=(routes, *blocks), **options),
        inputs,
        (batch, heads, queries),
    )


def vsa(draw):
    batch, queries, keys, heads, kv_heads, head_dim = _shape(draw)
    frames, rows = draw.dice.randint(2, 9), draw.dice.randint(2, 13)
    columns = max(math.isqrt(queries * keys) // (frames * rows), 6)
    grid = draw.pick("grid", (frames, rows, columns))
    tiles = sparse_reference.tiles(grid, draw.device)
    inputs = _qkv(draw, batch, len(tiles), len(tiles), heads, kv_heads, head_dim)
    for name in ("gate", "fine_gate"):
        if draw.pick(name, False, True):
            inputs[name] = draw.random.normal(*inputs["q"].shape, dtype=draw.dtype)
    sparse = fovea.Vsa(draw.pick("sparsity", 0, 0.5, 0.75, 0.9))

    def expected(**x):
        routes = fovea.route(inputs["q"], inputs["k"], sparse, grid=grid)
        return gradients.gated(**x, routes=(routes, tiles, tiles))

    function = _placed(draw, sparse=sparse, grid=grid)
    return _case(draw, function, expected, inputs, None, gradients.GATED)
