"""Each sparse method beside its reference, inputs that exercise it, and the check of a call."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch.nn.functional import pad

import fovea

from . import sparse_reference as reference
from .modes import EIGHT_BIT, EXACT, assert_lse_matches, assert_matches

# Between them these take every path: a token order, gates, proxies, blocks wider than 64.
RING_METHODS = ("vsa", "vsa-gated", "sol", "sol-hilbert", "skip", "pattern", "pattern-summaries")
# Those that take a key mask and lengths.
MASKED_METHODS = (*RING_METHODS[2:], "clustered")
# The last three need all of a head's queries on one rank.
METHODS = (*RING_METHODS, "clustered", "vsa-prefix", "sla")


def _unmoved(x):
    return x


def in_layout(x, layout):
    return x if layout == "NHD" else x.transpose(1, 2).contiguous()


@dataclass(frozen=True)
class Vsa:
    grid: tuple
    sparsity: float = 0.6
    gate: torch.Tensor | None = None
    fine_gate: torch.Tensor | None = None
    tile: tuple = reference.TILE
    prefix: tuple = ()
    reference_sparsity: float | None = None

    @property
    def _settings(self):
        return self.sparsity, self.tile, self.prefix, self.reference_sparsity

    def blocks(self, q):
        return reference.tiles(self.grid, q.device, self.tile, self.prefix)

    def arguments(self, put=_unmoved, layout="NHD"):
        gates = {"gate": self.gate, "fine_gate": self.fine_gate}
        gates = {name: put(in_layout(x, layout)) for name, x in gates.items() if x is not None}
        return {"sparse": fovea.Vsa(*self._settings), "grid": self.grid, **gates}

    def routes(self, q, k, quant, **options):
        return reference.vsa_routes(q, k, self.grid, *self._settings)

    def attention(self, q, k, v, routes, **options):
        gates = (self.gate, self.fine_gate)
        return reference.vsa_attention(q, k, v, routes, self.blocks(q), *gates, **options)


@dataclass(frozen=True)
class Sla:
    sparsity: float = 0.6
    block: tuple = (128, 64)

    def arguments(self, put=_unmoved, layout="NHD"):
        return {"sparse": fovea.Sla(self.sparsity, self.block)}

    def routes(self, q, k, quant, **options):
        return reference.sla_routes(q, k, self.sparsity, self.block)

    def attention(self, q, k, v, routes, **options):
        sizes = zip((q, k), self.block, strict=True)
        blocks = (reference.runs(x.shape[1], x.device, size) for x, size in sizes)
        return reference.routed_attention(q, k, v, routes, *blocks, **options)


@dataclass(frozen=True)
class Sol:
    tau: float = 0.5
    thresh_type: str = "diag"
    sink: tuple | None = None
    token_order: str = "native"
    grid: tuple | None = None

    def arguments(self, put=_unmoved, layout="NHD"):
        sparse = fovea.Sol(self.tau, self.thresh_type, self.sink, self.token_order)
        return {"sparse": sparse, "grid": self.grid}

    def blocks(self, q):
        return reference.sol_blocks(q.shape[1], q.device, self.token_order, self.grid, self.sink)

    def routes(self, q, k, quant, **options):
        settings = (self.tau, self.thresh_type, self.sink)
        return reference.sol_routes(q, k, self.blocks(q), *settings, **options)

    def attention(self, q, k, v, routes, **options):
        return reference.sol_attention(q, k, v, routes, self.blocks(q), **options)


@dataclass(frozen=True)
class Clustered:
    density: float = 0.4
    sinks: tuple = ()
    #: Those that fovea chose, if it ran on other tensors than the reference gets.
    orders: tuple | None = None

    def arguments(self, put=_unmoved, layout="NHD"):
        return {"sparse": fovea.Clustered(self.density, self.sinks or None)}

    def _orders(self, q, k, rows=None, **options):
        orders = self.orders or fovea.order(q, k, **self.arguments(), **options)
        return [x.to(q.device).long() for x in orders]

    def assert_rules(self, routes, q, k, label, **options):
        """No reference predicts the order, but it has its parts, and each route its size."""
        orders = self._orders(q, k, **options)
        options.pop("scale", None)
        parts = reference.cluster_parts(q, k, self.sinks, **options)
        for x, order, part in zip((q, k), orders, parts, strict=True):
            tokens = torch.arange(x.shape[1], device=x.device).expand(len(x), x.shape[2], -1)
            assert torch.equal(order.sort().values, tokens), f"{label} no permutation"
            assert (part[:, None].take_along_dim(order, 2).diff() >= 0).all(), f"{label} parts"
        sizes = [reference.count_blocks(x.shape[1]) for x in (q, k)]
        assert (routes.dtype, routes.shape) == (torch.bool, (len(q), q.shape[2], *sizes)), label
        for own, queries, keys in zip(routes, *parts, strict=True):
            marks = (queries == reference.SINK, keys == reference.SINK, keys != reference.PADDING)
            dense, sinks, filled = (reference.count_blocks(x.sum().item()) for x in marks)
            kept = sinks + math.ceil(Fraction(str(self.density)) * (filled - sinks))
            assert own[..., :sinks].all(), f"{label} a sink is left out"
            assert own[:, :dense, :filled].all(), f"{label} a sink's queries are not dense"
            assert not own[..., filled:].any(), f"{label} a block of padding is visited"
            assert (own[:, dense:].sum(-1) == kept).all(), f"{label} rows do not keep {kept}"

    def attention(self, q, k, v, routes, **options):
        orders = self._orders(q, k, **options)
        return reference.clustered_attention(q, k, v, routes, orders, self.sinks, **options)


@dataclass(frozen=True)
class Skip:
    factor: float

    def arguments(self, put=_unmoved, layout="NHD"):
        return {"sparse": fovea.SkipSoftmax(self.factor)}

    def routes(self, q, k, quant, **options):
        # It decides on the kernel's own scores: in 8 bits, allow six deviations of their error.
        noise = 1e-3 if quant is None else {"int8": 0.1, "fp8": 0.3}[quant.qk]
        return reference.skip_routes(q, k, self.factor, noise=noise, **options)

    def attention(self, q, k, v, routes, **options):
        return reference.pattern_attention(q, k, v, routes, **options)


@dataclass(frozen=True)
class Pattern:
    block_mask: torch.Tensor
    block_size: int = 64
    form: str = "mask"
    summaries: tuple | None = None

    def arguments(self, put=_unmoved, layout="NHD"):
        if self.form == "mask":
            make, tensors = fovea.BlockSparse, [put(self.block_mask)]
        elif self.form == "bsr":
            make, tensors = fovea.BlockSparse.from_bsr, map(put, to_bsr(self.block_mask))
        else:
            make, tensors = fovea.BlockSparse.from_bits, [put(to_bits(self.block_mask))]
        k_summary, v_summary = None, None
        if self.summaries is not None:
            k_summary, v_summary = (put(in_layout(x, layout)) for x in self.summaries)
        return {"sparse": make(*tensors, self.block_size, k_summary=k_summary, v_summary=v_summary)}

    def routes(self, q, k, quant, **options):
        return reference.pattern_routes(q, k, self.block_mask, self.block_size)

    def attention(self, q, k, v, routes, **options):
        settings = (self.block_size, self.summaries)
        return reference.pattern_attention(q, k, v, routes, *settings, **options)


def to_bsr(block_mask):
    """indptr and indices of a [B,H,Nq,Nk] pattern."""
    counts = block_mask.sum(-1)
    stops = counts.flatten().cumsum(0).view(counts.shape)
    indptr = torch.cat([stops[..., :1] - counts[..., :1], stops], -1)
    return indptr.int(), block_mask.nonzero()[:, -1].int().contiguous()


def to_bits(block_mask):
    """The int32 words of a pattern. Spare bits are set, since they must be ignored."""
    bits = pad(block_mask.long(), (0, -block_mask.shape[-1] % 32), value=1).unflatten(-1, (-1, 32))
    values = torch.tensor([2**bit for bit in range(31)] + [-(2**31)], device=bits.device)
    return (bits * values).sum(-1).int()


def block_means(k, v, block_size=64):
    blocks = reference.runs(k.shape[1], k.device, block_size)
    return tuple(reference.pool(x, blocks)[0].to(x.dtype) for x in (k, v))


def random_pattern(random, q, k, block_size=64, share=0.5):
    blocks = (reference.count_blocks(x.shape[1], block_size) for x in (q, k))
    return random.keep(len(q), q.shape[2], *blocks, share=share)


def with_prefix(grid):
    """The same tokens, with a third of the frames as a reference video between dense segments."""
    frames, rows, columns = grid
    dense = min(frames - 1, 1) * rows * columns
    video = (frames // 3, rows, columns)
    rest = frames - min(frames - 1, 1) - video[0]
    return {"prefix": (dense // 3, video, dense - dense // 3), "grid": (rest, rows, columns)}


def make_method(name, random, q, k, v, grid=None):
    """One of `METHODS`, set up for these inputs. VSA and SOL need `grid`."""
    if name == "vsa":
        return Vsa(grid)
    if name == "vsa-gated":
        return Vsa(grid, 0.6, *(random.normal(*q.shape, dtype=q.dtype) for _ in range(2)))
    if name == "vsa-prefix":
        return Vsa(tile=(4, 4, 8), reference_sparsity=0.8, **with_prefix(grid))
    if name == "sla":
        return Sla()
    if name == "sol":
        return Sol()
    if name == "sol-hilbert":
        return Sol(thresh_type="exact", token_order="hilbert", grid=grid)
    if name == "clustered":
        return Clustered()
    if name == "skip":
        return Skip(0.5 * k.shape[1])
    block_size = {"pattern": 64, "pattern-summaries": 128}[name]
    block_mask = random_pattern(random, q, k, block_size)
    block_mask[..., :1] = True
    if name == "pattern":
        return Pattern(block_mask, form="bits")
    return Pattern(block_mask, block_size, "bsr", block_means(k, v, block_size))


def make_inputs(name, random, *shape, **options):
    """Gaussian inputs, except for skip-softmax, which skips next to nothing of those."""
    return tiered(random, *shape, **options) if name == "skip" else random.qkv(*shape, **options)


def tiered(random, *shape, dtype=torch.bfloat16, **options):
    """Inputs in which each tile of 64 queries by 128 keys has its own level, from -3 to 3."""
    q, k, v = random.qkv(*shape, dtype=dtype, **options)
    head_dim = q.shape[-1]
    plane = torch.ones(2, head_dim, device=q.device)
    plane[1, 1::2] = -1
    plane *= (3 / math.sqrt(head_dim)) ** 0.5

    def tilt(x, size):
        batch, tokens, heads, _ = x.shape
        count = reference.count_blocks(tokens, size)
        direction = random.normal(batch, count, heads, 2, dtype=torch.float32)
        direction = (direction / direction.norm(dim=-1, keepdim=True))[..., None]
        offsets = (direction * plane).sum(-2)
        return (0.6 * x + offsets[:, reference.runs(tokens, x.device, size)]).to(dtype)

    return tilt(q, 64), tilt(k, 128), v


def clustered(random, x, blocks):
    """x, with half of its variance shared by the tokens of each block."""
    offsets = random.normal(len(x), blocks.max().item() + 1, *x.shape[2:], dtype=x.dtype)
    return 0.7 * (x + offsets[:, blocks])


def bounds_for(quant, gauss):
    bounds = EXACT if quant is None else EIGHT_BIT
    # With FP8 scores, dense attention is itself at 0.05.
    if not gauss or (quant is not None and quant.qk == "fp8"):
        return bounds
    return replace(bounds, overall=0.004 if quant is None else 0.05)


def assert_same_routes(routes, expected, label=""):
    assert (routes.dtype, routes.shape) == (torch.bool, expected.shape), label
    wrong = (routes != expected).nonzero()
    assert len(wrong) == 0, (
        f"{label} {len(wrong)} of {routes.numel()} routes differ, first {wrong[:6].tolist()}; "
        f"{routes.sum().item()} are exact, and {expected.sum().item()} should be"
    )


def assert_routes(routes, expected, doubtful_share, label=""):
    """Equal to the reference wherever rounding cannot decide, which is nearly everywhere."""
    assert (routes.dtype, routes.shape) == (torch.bool, expected.exact.shape), label
    doubtful = expected.doubtful
    wrong = ((routes != expected.exact) & ~doubtful).nonzero()
    if len(wrong):
        first = [tuple(index) for index in wrong[:6].tolist()]
        shown = [
            f"{at} margin {expected.margin[at].item():.3g} (doubt {expected.doubt[at].item():.2g})"
            for at in first
        ]
        raise AssertionError(
            f"{label} {len(wrong)} of {routes.numel()} routes differ; {routes.sum().item()} are "
            f"exact, and {expected.exact.sum().item()} should be; first {', '.join(shown)}"
        )
    count = doubtful.sum().item()
    assert count <= 8 + doubtful_share * routes.numel(), (
        f"{label} {count} of {routes.numel()} routes are too close to call"
    )


def check_routes(method, q, k, quant=None, *, close_calls=False, label="", **options):
    """Compares `fovea.route` with the reference, and returns the routes."""
    given = method.arguments()
    routes = fovea.route(q, k, given["sparse"], grid=given.get("grid"), quant=quant, **options)
    _judge_routes(method, routes, q, k, quant, close_calls, label, options)
    return routes


def _judge_routes(method, routes, q, k, quant, close_calls, label, options):
    if isinstance(method, Clustered):
        method.assert_rules(routes, q, k, label, **options)
        return
    expected = method.routes(q, k, quant, **options)
    share = 0.2 if quant is not None and isinstance(method, Skip) else 0.02
    assert_routes(routes, expected, 1 if close_calls else share, label)
    if isinstance(method, (Vsa, Sla)):
        counts, kept = routes.sum(-1), expected.exact.sum(-1)
        assert torch.equal(counts, kept), (
            f"{label} rows keep {counts.unique()}, not {kept.unique()}"
        )


def check(
    method,
    q,
    k,
    v,
    quant,
    *,
    gauss=True,
    close_calls=False,
    layout="NHD",
    put=_unmoved,
    rows=None,
    out=None,
    label="",
    **options,
):
    """Checks a call's routes, then its output and LSE for those routes. Returns output and routes.

    Tensors are given and returned as NHD, whatever `layout` the call uses.

    Args:
        gauss: The inputs are standard normal, for which the bounds are tighter.
        close_calls: The inputs put many routes within rounding error of their boundary.
        put: Makes the tensor that fovea gets from the one that the reference gets.
    """
    given = method.arguments(put, layout)
    inputs = [put(in_layout(x, layout)) for x in (q, k, v)]
    shared = {name: put(x) if torch.is_tensor(x) else x for name, x in options.items()}
    shared |= {"layout": layout, "quant": quant, "grid": given.pop("grid", None)}
    routes = fovea.route(*inputs[:2], given["sparse"], **shared).to(q.device)
    if isinstance(method, Clustered):
        method = replace(method, orders=fovea.order(*inputs[:2], given["sparse"], **shared))
    _judge_routes(method, routes, q, k, quant, close_calls, label, options)

    gated = "gate" in given or "fine_gate" in given
    result = fovea.attention(*inputs, return_lse=not gated, out=out, **given, **shared)
    result, lse = (result, None) if gated else result
    assert (result.shape, result.dtype) == (inputs[0].shape, (q if out is None else out).dtype)
    assert result is out or result.is_contiguous()
    result = result.to(q.device)
    result = result if layout == "NHD" else result.transpose(1, 2)

    expected, expected_lse = method.attention(q, k, v, routes, rows=rows, **options)
    rows = slice(None) if rows is None else rows
    assert_matches(result[:, rows], expected, quant, label, bounds_for(quant, gauss))
    if lse is not None:
        assert_lse_matches(lse.to(q.device)[..., rows], expected_lse, quant, label)
    return result, routes


def density(routes):
    return routes.float().mean().item()
