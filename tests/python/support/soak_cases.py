"""The soak's random calls. A seed and a number give one call, with its inputs and its check."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch

import fovea

from ..kernels import test_norm_rope, test_norm_rope_backward
from . import reference, soak_backward, sparse_methods
from .modes import MODES, Random, additive, assert_matches, assert_result, modes_on
from .packed import E4M3, Requests, run
from .sparse_methods import Clustered, Pattern, Skip, Sla, Sol, Vsa, in_layout

# The most rows of a tile, and enough tiles for two to five rounds of an H100's 132 thread blocks.
TILE_ROWS, MANY_TILES = 192, (270, 700)
# A reference takes a sample of the rows if it would have more scores than this.
MOST_SCORES = {"cpu": 2**20, "cuda": 2**25}
EDGES = (63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 384, 385)


@dataclass(frozen=True)
class Case:
    description: str
    #: Only starts fovea's work, and never waits for the device.
    call: Callable
    check: Callable


class _OnDevice(Random):
    """Draws on the device, since a copy from the host would wait for it."""

    def __init__(self, device, seed):
        super().__init__(device, seed)
        self._own = self._host if device.type == "cpu" else torch.Generator(device)
        self._own.manual_seed(seed)

    def _generator(self, shape):
        return self._own


@functools.cache
def _backends(device):
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    own = fovea.explain(x, x, x).backend
    return [own, own, own, own, "sm80", "sm86"] if own == "sm90" else [own]


class Draw:
    """One case's choices. `notes` keeps them for its description."""

    def __init__(self, seed, number, device):
        self.dice = random.Random(f"{seed} {number}")
        self.random = _OnDevice(device, self.dice.getrandbits(31))
        self.device, self.notes = device, {}
        self.dtype = self.pick("dtype", torch.bfloat16, torch.float16)

    def pick(self, name, *values):
        self.notes[name] = self.dice.choice(values)
        return self.notes[name]

    def chance(self, share):
        return self.dice.random() < share

    def length(self, most):
        return self.dice.choice(EDGES) if self.chance(0.25) else self.dice.randint(1, most)

    def arithmetic(self):
        recipes = modes_on(self.device)
        self.quant = MODES[self.pick("mode", *recipes, *["exact"] * 4, "int8", "int8")]
        self.backend = self.pick("backend", *_backends(self.device))

    def shape(self, widest):
        """Batch, queries, keys, heads, key heads and head size."""
        dice = self.dice
        size = self.pick("size", *["small"] * 15, *["long"] * 3, "many tiles", "many long tiles")
        batch, kv_heads, group = dice.randint(1, 3), dice.randint(1, 3), dice.choice([1, 1, 2, 3])
        queries, keys = self.length(400), self.length(700)
        if self.chance(0.15):  # Heads share a tile.
            group, queries = dice.choice([4, 6, 7, 8, 16]), dice.randint(1, 40)
        if "long" in size:
            batch, keys = dice.randint(1, 2), dice.randint(2049, 4700)
        if "many" in size:
            row_tiles = dice.choice([1, 3, 4, 5, 7, 9])
            queries = row_tiles * TILE_ROWS - dice.randrange(TILE_ROWS)
            if self.device.type == "cuda":
                group, widest = dice.choice([1, 4, 8]), min(widest, 256)
                kv_heads = math.ceil(dice.randint(*MANY_TILES) / (batch * group * row_tiles))
                keys = min(keys, 2**19 // (batch * kv_heads * group))
        # With fewer channels, one 8-bit score's error can pass the bound on the LSE.
        narrowest, widest = (1, widest) if self.quant is None else (24, min(widest, 256))
        usual = [size for size in (64, 64, 128, 128, 256, 512) if size <= widest]
        others = [dice.randint(narrowest, widest), 8 * dice.randint(3, widest // 8)]
        return batch, queries, keys, kv_heads * group, kv_heads, dice.choice(usual + others)

    def qkv(self, batch, queries, keys, heads, kv_heads, head_dim, make=Random.qkv):
        """Inputs for which the bounds, which are on averages, hold in every one of many calls.

        V's mean keeps a row from cancelling by chance. It shrinks as the noise of an average over
        the keys does, so that it does not hide a fault.
        """
        shape = (batch, queries, heads, head_dim)
        self.notes |= {"q": shape, "keys": keys, "kv_heads": kv_heads}
        q, k, v = make(self.random, *shape, keys=keys, kv_heads=kv_heads, dtype=self.dtype)
        v = v / 4 + 1 if head_dim < 32 else v + min(1, 4 / math.sqrt(keys))
        return q * 0.5, k, v

    def placed(self, *tensors):
        """The layout, and the tensors in it: contiguous, transposed, or off their alignment."""
        layout, memory = self.placement()
        return layout, self.place(tensors, layout, memory)

    def placement(self):
        layout = self.pick("layout", "NHD", "HND")
        return layout, self.pick("memory", "contiguous", "contiguous", "transposed", "misaligned")

    @staticmethod
    def place(tensors, layout, memory):
        tensors = [in_layout(x, layout) for x in tensors]
        if memory == "transposed":
            tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
        elif memory == "misaligned":
            tensors = [torch.cat([x[..., :1], x], -1)[..., 1:] for x in tensors]
        return tensors

    def rows(self, q, k):
        """None for all. A sample has rows in every block of 64."""
        step = min(q[..., 0].numel() * k.shape[1] // MOST_SCORES[self.device.type], 31) | 1
        first = self.dice.randrange(min(step, q.shape[1]))
        return None if step == 1 else torch.arange(first, q.shape[1], step, device=self.device)

    def lengths(self, batch, keys, least=0):
        self.notes["lengths"] = [self.dice.randint(least, keys) for _ in range(batch)]
        return self.random.lengths(*self.notes["lengths"])

    def mask(self, *shape):
        keep = self.random.keep(*shape, share=self.pick("kept", 0.1, 0.5, 0.95))
        dtype = self.dice.choice([torch.bool, torch.bool, self.dtype, torch.float32])
        bias = self.random.normal(
            *shape, std=0.5, dtype=self.dtype if dtype == torch.bool else dtype
        )
        if side := shape[2] > 1 and self.pick("patches", 0, 64, 150, 256):
            # Some patches are hidden, and some left whole.
            rows, columns = (torch.arange(n, device=self.device) // side for n in shape[2:])
            coarse = (*shape[:2], shape[2] // side + 1, shape[3] // side + 1)
            hidden, whole = (self.random.keep(*coarse)[:, :, rows][..., columns] for _ in "ab")
            keep, bias = (keep | whole) & ~hidden, bias * ~whole
        return keep if dtype == torch.bool else additive(keep, dtype) + bias

    def modifiers(self, heads, head_dim):
        dice, options = self.dice, {"causal": self.chance(0.4)}
        if self.chance(0.2):
            options["scale"] = dice.uniform(-1, 1) * head_dim**-0.5
        if self.chance(0.2):
            options["window"] = tuple(dice.choice([-1, 0, self.length(400)]) for _ in range(2))
        if self.chance(0.15):
            options["softcap"] = dice.uniform(0.25, 50)
        if self.chance(0.15):
            options["sinks"] = self.random.normal(heads, mean=2, dtype=torch.float32)
        return options

    def note(self, options):
        for name, x in options.items():
            self.notes[name] = f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x


def _compare(result, expected, quant, layout, rows):
    """`expected` is NHD, and has only `rows`. A gated call has no LSE."""
    out, lse = (result, None) if torch.is_tensor(result) else result
    out = out if layout == "NHD" else out.transpose(1, 2)
    rows = slice(None) if rows is None else rows
    if lse is None:
        assert_matches(out[:, rows], expected[0], quant)
    else:
        assert_result((out[:, rows], lse[..., rows]), expected, quant)


def _dense(draw):
    draw.arithmetic()
    shape = draw.shape(512)
    if draw.device.type == "cuda" and draw.chance(0.02):  # Each round has its own thread blocks.
        queries, heads = draw.pick("waves", (900, 32), (4200, 8))
        shape = (
            1,
            queries + draw.length(400),
            8191 + draw.length(400),
            heads,
            2,
            min(shape[-1], 128),
        )
        draw.notes["size"] = "long"
    batch, queries, keys, heads, _, head_dim = shape
    q, k, v = draw.qkv(*shape)
    options = draw.modifiers(heads, head_dim)
    if draw.chance(0.3):
        options["kv_lengths"] = draw.lengths(batch, keys)
    if draw.chance(0.2):
        options["mask"] = draw.mask(batch, 1, 1, keys)
    elif draw.chance(0.2):
        own_heads = heads if draw.notes["size"] == "small" and draw.chance(0.5) else 1
        options["mask"] = draw.mask(draw.dice.choice([1, batch]), own_heads, queries, keys)
    draw.note(options)
    (layout, inputs), rows = draw.placed(q, k, v), draw.rows(q, k)
    given = {"quant": draw.quant, "backend": draw.backend, "layout": layout, "return_lse": True}

    def check(result):
        expected = reference.attention(q, k, v, rows=rows, **options)
        _compare(result, expected, draw.quant, layout, rows)

    return lambda: fovea.attention(*inputs, **given, **options), check


def _staged(draw):
    draw.arithmetic()
    shape = draw.shape(512)
    if draw.device.type == "cuda" and draw.chance(0.1):  # Enough tiles and keys for a tail.
        queries, heads = draw.pick("tail", (1920, 11), (3840, 12))
        shape = (1, queries + draw.length(380), draw.dice.randint(3000, 9000), heads, 1, 128)
    batch, _, keys, *_ = shape
    q, k, v = draw.qkv(*shape)
    mask = draw.mask(batch, 1, 1, keys) if draw.chance(0.3) else None
    cuts = sorted(draw.dice.randint(0, keys) for _ in range(draw.dice.choice([0, 1, 2, 3, 9])))
    draw.note({"mask": mask, "cuts": cuts})
    (layout, inputs), rows = draw.placed(q, k, v), draw.rows(q, k)
    given = {"quant": draw.quant, "backend": draw.backend, "layout": layout}
    shares_gpu = draw.pick("shares_gpu", False, True)

    def attend(start, stop):
        part = [x.narrow(layout.index("N") + 1, start, stop - start) for x in inputs[1:]]
        own_mask = None if mask is None else mask[..., start:stop]
        prepared = fovea.prepare(*part, mask=own_mask, **given)
        return fovea.attend(inputs[0], prepared, layout=layout, shares_gpu=shares_gpu)

    def call():
        outs, lses = zip(*map(attend, [0, *cuts], [*cuts, keys]), strict=True)
        return fovea.merge(outs, lses, layout=layout, dtype=draw.dtype)

    def check(result):
        expected = reference.attention(q, k, v, rows=rows, mask=mask)
        _compare(result, expected, draw.quant, layout, rows)

    return call, check


def _packed(draw):
    draw.arithmetic()
    dice = draw.dice
    batch, queries, keys, heads, kv_heads, head_dim = draw.shape(512)
    if draw.notes["size"] == "many long tiles":
        keys //= 8  # The reference takes every row.
    others = range(batch - 1 + dice.randint(0, 1))
    lengths = [
        (queries, keys),
        *((dice.randint(0, queries), dice.randint(0, keys)) for _ in others),
    ]
    dice.shuffle(lengths)
    sizes = (heads, head_dim)
    requests = Requests(draw.random, *zip(*lengths, strict=True), *sizes, kv_heads=kv_heads)
    inputs = draw.qkv(1, len(requests.q), len(requests.k), heads, kv_heads, head_dim)
    requests.q, requests.k, requests.v = (x[0] for x in inputs)
    if draw.notes["kind"] == "paged":
        if draw.pick("e4m3", False, False, False, True):
            requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
        arguments = requests.paged(
            draw.pick("page", 1, 5, 16, 32, 48, 64, 128, 256),
            layout=draw.pick("layout", "NHD", "HND"),
            separate=draw.pick("separate", False, True),
        )
    else:
        arguments = requests.varlen()
    if draw.pick("loose", False, True):
        arguments |= {"max_q_len": 2**30, "max_kv_len": 2**30}
        if "block_table" in arguments:
            arguments["total_kv_len"] = len(requests.k)
    options = draw.modifiers(heads, head_dim)
    draw.note({"requests": lengths} | options)
    return (
        lambda: run(arguments, quant=draw.quant, backend=draw.backend, **options),
        lambda result: assert_result(result, requests.expected(**options), draw.quant),
    )


def _grid(draw, tokens):
    """Of about that many tokens."""
    frames = draw.dice.randint(1, 9)
    rows = draw.dice.randint(1, math.isqrt(tokens // frames) + 1)
    return draw.pick("grid", (frames, rows, math.ceil(tokens / (frames * rows))))


def _vsa(draw, q, k, v, grid):
    # A narrow row's two terms could cancel.
    gated = [q.shape[-1] >= 32 and draw.pick(name, False, True) for name in ("gate", "fine_gate")]
    gates = [draw.random.normal(*q.shape, dtype=q.dtype) if has else None for has in gated]
    method = Vsa(grid, draw.pick("sparsity", 0, 0.5, 0.75, 0.9, 1), *gates)
    if draw.pick("prefix", False, True):
        method = replace(method, reference_sparsity=0.7, **sparse_methods.with_prefix(grid))
    return replace(method, tile=draw.pick("tile", (4, 4, 4), (1, 8, 8), (4, 4, 8), (4, 8, 8)))


def _sla(draw, q, k, v, grid):
    block = draw.pick("block", (128, 64), (64, 64), (64, 128), (192, 128))
    return Sla(draw.pick("sparsity", 0, 0.5, 0.85, 1), block)


def _sol(draw, q, k, v, grid):
    order = draw.pick("order", "native", "morton", "hilbert")
    start = draw.dice.randrange(q.shape[1])
    sink = (start, min(start + 77, q.shape[1])) if order == "native" else None
    tau, threshold = draw.pick("tau", -1.0, 0.5, 1.0, 2.0), draw.pick("threshold", "diag", "exact")
    return Sol(tau, threshold, draw.pick("sink", None, sink), order, grid)


def _clustered(draw, q, k, v, grid):
    starts = [draw.dice.randrange(k.shape[1]) for _ in range(draw.dice.choice([0, 0, 1, 3]))]
    sinks = tuple((start, min(start + 77, k.shape[1])) for start in starts)
    return Clustered(draw.pick("density", 0.05, 0.15, 0.5, 1), draw.pick("sinks", sinks))


def _skip(draw, q, k, v, grid):
    return Skip(draw.pick("threshold", 0.25, 0.5, 1.0) * k.shape[1])


def _pattern(draw, q, k, v, grid):
    size = draw.pick("block", 64, 64, 128, 192)
    blocks = sparse_methods.random_pattern(draw.random, q, k, size, draw.pick("share", 0.2, 0.7))
    blocks[0, 0, 0, :1] = True
    summaries = sparse_methods.block_means(k, v, size) if draw.pick("means", False, True) else None
    return Pattern(blocks, size, draw.pick("form", "mask", "bsr", "bits"), summaries)


def _sparse(make_method, draw):
    draw.arithmetic()
    batch, queries, keys, heads, kv_heads, head_dim = draw.shape(128)
    grid = None
    if make_method in (_vsa, _sol) or (make_method is _clustered and draw.chance(0.6)):
        grid = _grid(draw, queries if "many" in draw.notes["size"] else keys)
        queries = keys = math.prod(grid)
    make = sparse_methods.tiered if make_method is _skip else Random.qkv
    q, k, v = draw.qkv(batch, queries, keys, heads, kv_heads, head_dim, make)
    method, options = make_method(draw, q, k, v, grid), {}
    summarised = getattr(method, "summaries", None) is not None
    if make_method not in (_vsa, _sla) and draw.chance(0.3):
        # Summaries are rounded about the mean of the keys that count, which a few would skew.
        options["kv_lengths"] = draw.lengths(batch, keys, keys // 2 if summarised else 0)
    if make_method not in (_vsa, _sla) and draw.chance(0.2):
        options["mask"] = draw.random.keep(batch, 1, 1, keys, share=0.7)
    if make_method in (_skip, _pattern) and not summarised:
        options["causal"] = draw.chance(0.4)
    draw.note(options)
    (layout, inputs), rows = draw.placed(q, k, v), draw.rows(q, k)
    given = method.arguments(layout=layout)
    gates = {name: given.pop(name) for name in ("gate", "fine_gate") if name in given}
    given |= options | {"quant": draw.quant, "layout": layout}
    # Skip-softmax's routes come from the loop itself, and `route` takes no backend.
    posing = draw.backend != _backends(draw.device)[0] and make_method is _skip

    def call():
        result = fovea.attention(
            *inputs, return_lse=not gates, backend=draw.backend, **gates, **given
        )
        with pytest.MonkeyPatch.context() as patch:
            if posing:
                patch.setenv("FOVEA_POSE_AS", "8.9")
            return result, fovea.route(*inputs[:2], **given)

    def check(both):
        result, routes = both
        expected = method.attention(q, k, v, routes, rows=rows, **options)
        _compare(result, expected, draw.quant, layout, rows)

    return call, check


def _norm_rope(draw):
    dice = draw.dice
    head_dim = dice.choice([64, 128, 2 * dice.randint(1, 256)])
    shape = draw.pick("x", (dice.randint(1, 2), draw.length(100), dice.randint(1, 12), head_dim))
    x = draw.random.normal(*shape, dtype=draw.dtype)
    options = test_norm_rope.form(
        draw.pick("model", "wan", "flux", "ltx2", "h3"), draw.random, *shape
    )

    grad = draw.random.normal(*shape, dtype=draw.dtype)

    def call():
        gradients = test_norm_rope_backward.gradients(fovea.norm_rope, grad, x, options)
        return fovea.norm_rope(x, **options), *gradients

    def check(results):
        test_norm_rope.assert_rounded_once(results[0], test_norm_rope.expected(x, **options))
        test_norm_rope_backward.assert_right(results[1:], grad, x, options)

    return call, check


def _backward(walks, draw):
    if _backends(draw.device)[0] in ("sm80", "sm86"):  # They have no backward pass.
        return _dense(draw)
    draw.arithmetic()
    del draw.notes["backend"]
    return getattr(soak_backward, draw.pick("walk", *walks))(draw)


KINDS = {
    "dense": _dense,
    "staged": _staged,
    "varlen": _packed,
    "paged": _packed,
    "vsa": functools.partial(_sparse, _vsa),
    "sla": functools.partial(_sparse, _sla),
    "sol": functools.partial(_sparse, _sol),
    "clustered": functools.partial(_sparse, _clustered),
    "skip": functools.partial(_sparse, _skip),
    "pattern": functools.partial(_sparse, _pattern),
    "norm_rope": _norm_rope,
    "backward": functools.partial(_backward, ["dense", "dense", "packed"]),
    "sparse backward": functools.partial(_backward, ["pattern", "vsa"]),
}
# Cases take these in turn, so that a few have every kind. Their count is odd, so that each kind
# comes to every stream.
_TURNS = [*KINDS, *["dense"] * 6]


def make_case(seed, number, device):
    draw = Draw(seed, number, device)
    call, check = KINDS[draw.pick("kind", _TURNS[number % len(_TURNS)])](draw)
    return Case(", ".join(f"{name}={value}" for name, value in draw.notes.items()), call, check)
