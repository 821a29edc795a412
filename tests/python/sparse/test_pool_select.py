"""Routing in two stages: `pool` against float64, and `select` against it and against `route`."""

import math

import pytest
import torch

import fovea

from ..support import sparse_reference as reference
from ..support.modes import assert_matches, assert_same_bits, fovea_operator_calls
from ..support.sparse_methods import Sol, Vsa, assert_routes, clustered, in_layout

#: 18 tiles, most of them partial; or 7 blocks of 64 and one of 2.
GRID, TOKENS = (5, 9, 10), 450
ROUTERS = {
    "vsa": Vsa(GRID),
    "vsa-prefix": Vsa((3, 9, 10), tile=(4, 4, 8), prefix=(20, (1, 9, 10), 70)),
    "sol": Sol(),
    "sol-hilbert": Sol(thresh_type="exact", token_order="hilbert", grid=GRID),
    "sol-sink": Sol(-0.5, sink=(60, 150), token_order="morton", grid=(4, 9, 10)),
}
every_router = pytest.mark.parametrize("method", ROUTERS.values(), ids=ROUTERS)


def _blocks(method, x):
    if method is None:
        return reference.runs(x.shape[1], x.device)
    return method.blocks(x)


def _assert_pooled(pooled, x, blocks, present=None):
    """Each mean is rounded once, from a sum in fp32."""
    means, counts = pooled
    expected, sizes = reference.pool(x, blocks, present)
    assert (counts.dtype, counts.tolist()) == (torch.int32, sizes.tolist())
    assert means.shape == expected.shape
    summing = 2**-21 * reference.pool(x.abs(), blocks, present)[0]
    step = torch.finfo(means.dtype).eps * expected.abs().clamp(min=torch.finfo(means.dtype).tiny)
    assert ((means - expected).abs() <= summing + step / 2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("means_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "head_dim"), [(1, 64), (64, 24), (TOKENS, 128)])
def test_runs_of_64(random, dtype, means_dtype, tokens, head_dim):
    x = random.normal(2, tokens, 2, 3, head_dim, dtype=dtype)[:, :, 1]
    pooled = fovea.pool(x, dtype=means_dtype)
    assert pooled[0].dtype == (means_dtype or dtype)
    _assert_pooled(pooled, x, _blocks(None, x))


@every_router
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_blocks_of_a_method(random, method, layout):
    x = random.normal(2, TOKENS, 3, 64)
    means, counts = fovea.pool(in_layout(x, layout), layout=layout, **method.arguments())
    _assert_pooled((in_layout(means, layout), counts), x, _blocks(method, x))


@pytest.mark.parametrize("method", [None, ROUTERS["sol-hilbert"]], ids=["runs", "curve"])
def test_hidden_tokens_enter_no_mean(random, method):
    x, lengths = random.normal(3, TOKENS, 2, 64), random.lengths(TOKENS, 100, 0)
    mask = random.keep(3, 1, 1, TOKENS)
    present = reference.key_bias(x, mask, lengths) == 0
    x[~present] = math.nan
    pooled = fovea.pool(x, mask=mask, kv_lengths=lengths, **(method.arguments() if method else {}))
    _assert_pooled(pooled, x, _blocks(method, x), present)


def test_length_out_of_range_gives_nan(random):
    x = random.normal(2, 100, 2, 64)
    means, counts = fovea.pool(x, kv_lengths=random.lengths(101, 70))
    assert means[0].isnan().all() and means[1].isfinite().all()
    assert counts.tolist() == [[0, 0], [64, 6]]


def test_no_tokens(random):
    x = random.normal(2, 0, 3, 64)
    means, counts = fovea.pool(x)
    assert (means.shape, counts.shape) == ((2, 0, 3, 64), (2, 0))
    keys = random.normal(2, 5, 3, 64)
    assert fovea.select(means, keys, fovea.Sol(), first_block=5).shape == (2, 3, 0, 5)


def _in_stages(q, k, sparse, grid, layout="NHD", scale=None, **hidden):
    order = {"sparse": sparse, "grid": grid, "layout": layout}
    q_means, _ = fovea.pool(q, dtype=torch.float32, **order)
    k_means, counts = fovea.pool(k, **order, **hidden)
    return fovea.select(q_means, k_means, sparse, counts=counts, layout=layout, scale=scale)


def _inputs(random, method, tokens=TOKENS):
    q, k, _ = random.qkv(2, tokens, 4, 64, kv_heads=2)
    return [clustered(random, x, _blocks(method, x)) for x in (q, k)]


@every_router
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_stages_give_the_routes_of_one_call(random, method, layout):
    q, k = _inputs(random, method)
    given = {"q": in_layout(q, layout), "k": in_layout(k, layout), "layout": layout}
    routes = _in_stages(**given, **method.arguments())
    assert_routes(routes, method.routes(q, k, None), doubtful_share=0.05)
    assert_same_bits(routes, fovea.route(**given, **method.arguments()))


@pytest.mark.parametrize("name", ["sol", "sol-sink"])
def test_stages_with_padding_and_a_scale(random, name):
    method = ROUTERS[name]
    q, k = _inputs(random, method)
    mask, lengths = random.keep(2, 1, 1, TOKENS, share=0.7), random.lengths(TOKENS, 200)
    options = {"mask": mask, "kv_lengths": lengths, "scale": 0.2}
    routes = _in_stages(q, k, **method.arguments(), **options)
    assert_routes(routes, method.routes(q, k, None, **options), doubtful_share=0.05)
    assert_same_bits(routes, fovea.route(q, k, **method.arguments(), **options))


@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
@pytest.mark.parametrize("tau", [-0.5, 1.0])
def test_some_query_blocks_get_their_rows_of_the_routes(random, thresh_type, tau):
    """As on a rank of a sharded call. The keys' common offset must not move the threshold."""
    method, sparse = Sol(tau, thresh_type), fovea.Sol(tau, thresh_type)
    q, k = _inputs(random, method, 4000)
    k = k + 3
    keys, _ = fovea.pool(k)
    parts = [
        fovea.select(fovea.pool(rows, dtype=torch.float32)[0], keys, sparse, first_block=25 * index)
        for index, rows in enumerate(q.split(25 * 64, 1))
    ]
    assert_routes(torch.cat(parts, 2), method.routes(q, k, None), doubtful_share=0.05)
    assert_same_bits(torch.cat(parts, 2), fovea.route(q, k, sparse))


def test_stages_and_a_pattern_make_up_sol(random):
    method = ROUTERS["sol"]
    (q, k), v = _inputs(random, method), random.normal(2, TOKENS, 2, 64)
    hidden = {"kv_lengths": random.lengths(TOKENS, 200), "mask": random.keep(TOKENS, share=0.3)}
    routes = _in_stages(q, k, **method.arguments(), **hidden)
    summaries = {"k_summary": fovea.pool(k, **hidden)[0], "v_summary": fovea.pool(v, **hidden)[0]}
    pattern = fovea.BlockSparse(routes, **summaries, masked_summaries=True)
    out = fovea.attention(q, k, v, sparse=pattern, **hidden)
    assert_matches(out, method.attention(q, k, v, routes, **hidden)[0], None)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_one_graph_serves_every_grid_and_first_block(random, fresh_compiler):
    def call(video, first):
        q, grid = video.flatten(1, 3), video.shape[1:4]
        means, counts = fovea.pool(q.transpose(1, 2), layout="HND")
        rest = fovea.select(
            means[:, :, first:], means, fovea.Sol(), first_block=first, layout="HND"
        )
        tiled = _in_stages(q, q, fovea.Vsa(0.5), grid)
        # Code that follows sees the symbolic shapes.
        return [x.flatten() for x in (means, counts, rest, tiled)]

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for grid, first in [((7, 9, 11), 3), ((5, 13, 10), 4), ((6, 7, 17), 2)]:
            video = random.normal(1, *grid, 2, 64)
            for ours, eager in zip(compiled(video, first), call(video, first), strict=True):
                assert_same_bits(ours, eager)


@every_router
def test_operator_registrations(random, method):
    q, k = _inputs(random, method)
    calls = fovea_operator_calls(lambda: _in_stages(q, k, **method.arguments()))
    assert len(calls) == 3
    for operator, args in calls:
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        torch.library.opcheck(operator, args, test_utils=checks)


def test_backward_raises(random):
    means, _ = fovea.pool(random.normal(1, 70, 2, 64).requires_grad_())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        means.sum().backward()


@pytest.mark.gpu
def test_replay_reads_the_current_inputs(random):
    method = ROUTERS["sol-hilbert"]
    q, k = _inputs(random, method)
    _in_stages(q, k, **method.arguments())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routes = _in_stages(q, k, **method.arguments())
    for x, new in zip((q, k), _inputs(random, method), strict=True):
        x.copy_(new)
    graph.replay()
    assert_same_bits(routes, fovea.route(q, k, **method.arguments()))


_SOL = fovea.Sol()
# The error, what its message holds, and a call on x: [2,16,4,64].
REFUSALS = {
    "x type": (TypeError, "x must be a torch.Tensor", lambda x: fovea.pool([1.0])),
    "x rank": (ValueError, "x.*4 dimensions", lambda x: fovea.pool(x[0])),
    "x rank 5": (ValueError, "x has 5 dimensions", lambda x: fovea.pool(x[None])),
    "dtype": (TypeError, "dtype is torch.float16", lambda x: fovea.pool(x, dtype=torch.float16)),
    "bias": (TypeError, "mask.*bool", lambda x: fovea.pool(x, mask=x.new_zeros(16))),
    "mask": (ValueError, "mask has shape", lambda x: fovea.pool(x, mask=x[0, :, 0, :16] > 0)),
    "no grid": (ValueError, "grid is missing", lambda x: fovea.pool(x, fovea.Vsa())),
    "no means": (ValueError, "by block means", lambda x: fovea.pool(x, fovea.SkipSoftmax(1))),
    "no method": (TypeError, "sparse must be a fovea", lambda x: fovea.select(x, x, None)),
    "no rule": (ValueError, "by block means", lambda x: fovea.select(x, x, fovea.SkipSoftmax(1))),
    "heads": (ValueError, "3 heads", lambda x: fovea.select(x[:, :, :3], x, _SOL)),
    "past": (ValueError, "first_block is 1", lambda x: fovea.select(x, x, _SOL, first_block=1)),
    "before": (ValueError, "first_block is -1", lambda x: fovea.select(x, x, _SOL, first_block=-1)),
    "first": (TypeError, "first_block", lambda x: fovea.select(x, x, _SOL, first_block=0.0)),
    "counts dtype": (TypeError, "counts.*int32", lambda x: fovea.select(x, x, _SOL, counts=x)),
    "counts shape": (
        ValueError,
        "counts has shape",
        lambda x: fovea.select(x, x, _SOL, counts=x[:, :15, 0, 0].int()),
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
@pytest.mark.parametrize("through_operator", [False, True])
def test_refusals(random, case, through_operator):
    kind, message, call = REFUSALS[case]
    with pytest.raises(kind, match=message):
        call(random.normal(2, 16, 4, 64).requires_grad_(through_operator))
