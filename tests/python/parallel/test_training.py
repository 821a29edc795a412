"""Gradients across ranks. The functions named `_on_rank_*` run on each."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fovea
from fovea import Config, Vsa
from fovea.integrations import add_gates
from fovea.integrations._runtime import training

from ..support import minimax_h3, models
from ..support.models import inputs, slow, transformer
from ..support.modes import Random, error
from ..support.ranks import world
from ..support.sharded import even, lopsided, make_mesh, one_group_at_a_time, own_part, ranks_of
from ..support.training import collect, gradients, loss_of, use_checkpoints
from . import test_models  # noqa: F401 (it has the ranks import diffusers before they fork)

GRID, TOKENS = (3, 7, 11), 231
SHARDED = ("q", "k", "v", "gate", "fine_gate")
random = Random(torch.device("cpu"))


def noise(*shape):
    return random.normal(*shape, dtype=torch.float32)


def _differentiate(attend, tensors, weights):
    """The gradients of the results, weighted and summed."""
    tensors = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    results = attend(**tensors)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((x * weight).sum() for x, weight in zip(results, weights, strict=False))
    return dict(zip(tensors, torch.autograd.grad(loss, list(tensors.values())), strict=True))


def _on_rank_gradients(name, tensors, weights, split, options, how):
    mesh, layout = make_mesh(name), options.get("layout", "NHD")
    axis = 1 if layout == "NHD" else 2
    queries, keys = (split(tensors[each].shape[axis], mesh.ulysses) for each in "qk")
    own = {
        key: own_part(x, keys if key in "kv" else queries, mesh, layout) if key in SHARDED else x
        for key, x in tensors.items()
    }
    weights = own_part(weights[0], queries, mesh, layout), mesh.shard(weights[1], queries, 2)
    if how != "asking":
        options = options | {"q_shards": queries, "kv_shards": keys}

    def attend(q, k, v, **more):
        sources = (lambda: q, lambda: k, lambda: v) if how == "async" else (q, k, v)
        return fovea.parallel.attention(*sources, mesh, **more, **options)

    if how == "compiled":
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with one_group_at_a_time():
        return _differentiate(attend, own, weights)


def _dense_in_float64(q, k, v, replicated_k=None, replicated_v=None, sinks=None, **options):
    if replicated_k is not None:
        k, v = torch.cat((replicated_k, k), 1), torch.cat((replicated_v, v), 1)
    if options.get("layout") != "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if options.get("causal"):
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    if "mask" in options:
        scores = scores.masked_fill(~options["mask"], -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks[:, None])
    out = (scores - lse[..., None]).exp() @ v
    out = out if options.get("layout") == "HND" else out.transpose(1, 2)
    return (out, lse) if options.get("return_lse") else out


def check(mesh, tensors, split=lopsided, how="given", **options):
    """A dense call is compared with float64, and any other with fovea on one rank."""
    axis = 2 if options.get("layout") == "HND" else 1
    q = tensors["q"]
    weights = noise(*q.shape).flip(0), noise(len(q), q.shape[3 - axis], q.shape[axis])
    parts = world(ranks_of(mesh)).run(
        _on_rank_gradients, mesh, tensors, weights, split, options, how, limit=200
    )
    is_dense = options.keys().isdisjoint(("sparse", "quant"))
    whole = _dense_in_float64 if is_dense else fovea.attention
    exact = {name: x.double() if is_dense else x for name, x in tensors.items()}
    for name, expected in _differentiate(lambda **x: whole(**x, **options), exact, weights).items():
        own = [each[name] for each in parts]
        assert error(torch.cat(own, axis) if name in SHARDED else sum(own), expected) < 1e-5, name


def qkv(heads=4, kv_heads=4, queries=TOKENS, keys=TOKENS):
    shapes = {"q": (queries, heads), "k": (keys, kv_heads), "v": (keys, kv_heads)}
    return {name: noise(2, *shape, 32) for name, shape in shapes.items()}


@pytest.mark.parametrize("mesh", ["u2", "u3", slow("u4"), slow("u8")])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (6, 2), (5, 1), (1, 1), (10, 5)])
def test_uneven_shards_and_grouped_heads(mesh, heads, kv_heads):
    check(mesh, qkv(heads, kv_heads), causal=True, return_lse=True)


@pytest.mark.parametrize("how", ["asking", "async", slow("compiled")])
def test_each_way_to_call(how):
    tensors = {name: x.transpose(1, 2) for name, x in qkv(4, 2, keys=150).items()}
    check("u2", tensors, how=how, layout="HND", return_lse=True)


def test_few_keys_are_not_gathered():
    check("u3", qkv(3, 3, keys=6), even)


@pytest.mark.parametrize("heads", [4, 1])
def test_what_every_rank_holds_gets_its_gradient_in_parts(heads):
    text = {name: noise(2, 9, 1, 32) for name in ("replicated_k", "replicated_v")}
    mask = random.keep(2, 1, 1, TOKENS + 9)
    check("u3", qkv(heads, 1) | text | {"sinks": noise(heads)}, mask=mask)


@pytest.mark.parametrize("quant", [None, fovea.Sage()])
@pytest.mark.parametrize("mesh", ["u2", "u3"])
def test_vsa_with_gates(mesh, quant):
    gates = {name: noise(2, TOKENS, 4, 32) for name in ("gate", "fine_gate")}
    check(mesh, qkv() | gates, sparse=Vsa(0.6), grid=GRID, quant=quant)


def test_eight_bits_and_a_pattern():
    check("u2", qkv(4, 2), quant=fovea.Sage())
    check("u2", qkv(4, 2), sparse=fovea.BlockSparse(random.keep(2, 4, 4, 4)))


def _on_rank_backward(mesh, **options):
    x = torch.ones(1, 64, 2, 32, requires_grad=True)
    out = fovea.parallel.attention(x, x, x, make_mesh(mesh), **options)
    torch.testing.assert_close(out, x)
    out.sum().backward()


@pytest.mark.parametrize(
    ("mesh", "options", "name"),
    [
        ("r2", {}, "ring"),
        ("a1x2", {}, "attn2d"),
        ("u2", {"scheme": "all_gather"}, "all_gather"),
        ("u2", {"sparse": fovea.Sol()}, "Sol"),
    ],
)
def test_others_raise_in_the_backward_pass(mesh, options, name):
    for raised in world(2).attempt(_on_rank_backward, mesh, **options):
        assert raised.kind == "NotImplementedError"
        assert name in raised.message


def _on_rank_gather():
    mesh, shards = make_mesh("u3"), (2, 0, 3)
    x = torch.ones(2, shards[mesh.sequence_rank], requires_grad=True)
    (mesh.gather(x, shards) * torch.arange(5) * (1 + mesh.sequence_rank)).sum().backward()
    return x.grad


def test_a_gathered_shard_gets_every_ranks_gradient():
    assert torch.cat(world(3).run(_on_rank_gather), 1).tolist() == [[0, 6, 12, 18, 24]] * 2


def _on_rank_model(name, how):
    """The error of the ranks' mean gradient against one rank's, and the report."""
    if name == "h3":
        model, given = minimax_h3.transformer(1), minimax_h3.inputs() | {"return_dict": False}
    else:
        variant = name.removesuffix("-vsa")
        model, given = transformer(variant, num_layers=1), inputs(variant, grid=GRID, batch=1)
    config = Config("fast", kernel="fovea", quant=None, sparse=Vsa(0.6) if "vsa" in name else None)
    if "vsa" in name:
        for x in add_gates(model):
            torch.nn.init.normal_(x, std=0.05, generator=torch.Generator().manual_seed(0))
    if how == "masked":
        mask = random.keep(TOKENS + models.TEXT, TOKENS + models.TEXT)
        given["joint_attention_kwargs"] = {"attention_mask": mask[None, None]}
    with fovea.accelerate(model.requires_grad_(), config):
        expected = gradients(model, given)
    handle = fovea.accelerate(model, config, make_mesh("u2"))
    use_checkpoints(model, how if how in ("plain", "reentrant") else None)
    if how == "compiled":
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    if how == "ddp":
        ours = gradients(torch.nn.parallel.DistributedDataParallel(model), given)
    else:
        ours = gradients(model, given)
        dist.all_reduce(ours)
        ours /= 2
    return error(ours, expected), handle.report().rows


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("wan-vsa", "plain"),
        ("wan-i2v", "ddp"),
        ("flux", "masked"),
        ("ltx2.3", "plain"),
        slow("wan-vsa", "reentrant"),
        slow("wan-vsa", "compiled"),
        slow("flux2", "plain"),
        slow("h3", "plain"),
    ],
)
def test_the_ranks_mean_gradient_is_the_models(name, how):
    for wrong, rows in world(2).run(_on_rank_model, name, how, limit=300):
        assert wrong < 1e-5
        kernels = {row.kernel for row in rows if row.scheme == "ulysses"}
        own = "Vsa + exact on cpu" if "vsa" in name else "exact on cpu"
        assert kernels == {"sdpa" if how == "masked" else own}


def _on_rank_vsa_without_a_kernel():
    model = transformer("wan", num_layers=1, num_attention_heads=1).requires_grad_()
    given = inputs("wan", grid=GRID, batch=1)
    add_gates(model)
    expected = gradients(model, given)
    fovea.accelerate(model, "fast", make_mesh("u2"))
    with mock.patch.object(training, "why_no_backward", lambda call: "this device has none"):
        ours = gradients(model, given)
    dist.all_reduce(ours)
    return error(ours / 2, expected)


def test_rank_with_no_head_keeps_in_step_when_vsa_goes_to_pytorch():
    assert max(world(2).run(_on_rank_vsa_without_a_kernel)) < 1e-5


def _on_rank_other_axis(axis):
    model, given = transformer("wan", num_layers=1), inputs("wan", grid=GRID, batch=1)
    expected = loss_of(use_checkpoints(model.requires_grad_(), "plain"), given)
    fovea.accelerate(model, Config(kernel="fovea"), make_mesh({axis: 2}))
    loss = loss_of(model, given)
    torch.testing.assert_close(loss, expected)
    loss.backward()
    return collect(model)


@pytest.mark.parametrize("axis", ["ring", "tp", "cfg"])
def test_model_on_another_axis_raises_in_the_backward_pass(axis):
    for raised in world(2).attempt(_on_rank_other_axis, axis):
        assert raised.kind == "NotImplementedError", raised
        assert axis in raised.message
