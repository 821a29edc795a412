"""CUDA tensors: two processes that share one GPU over gloo, and NCCL with a single rank."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import fovea
from fovea import Sage
from fovea.parallel._group import Group, Transfer

from ..support.modes import Random, assert_same_bits, why_no_fp8
from ..support.ranks import world
from ..support.sharded import check, check_sparse, lopsided, make_mesh, moved, own_part, sharded
from ..support.sparse_methods import RING_METHODS, Sol, clustered, make_inputs, make_method
from .test_compile import check_block

pytestmark = pytest.mark.gpu

GRID, TOKENS = (5, 9, 10), 450
two_ranks = pytest.mark.parametrize("mesh", ["u2", "r2", "a1x2", "a2x1"])
one_rank = pytest.mark.parametrize("scheme", ["mesh", "all_gather"])


@pytest.fixture
def random():
    """Inputs are drawn and checked on the host, and each rank moves its own."""
    return Random(torch.device("cpu"))


@two_ranks
@pytest.mark.parametrize("scheme", ["mesh", "all_gather"])
def test_self_and_cross_attention(device, mesh, random, basic_quant, scheme):
    options = {"device": device, "scheme": scheme}
    check(mesh, *random.qkv(2, 301, 3, 128), basic_quant, **options)
    q, k, v = random.qkv(2, 77, 4, 64, keys=333, kv_heads=1)
    check(mesh, q, k, v, basic_quant, split=lopsided, given=False, **options)
    check(mesh, *random.qkv(1, 1, 1, 64), basic_quant, callables=True, **options)


@two_ranks
def test_every_recipe_with_text_and_padding(device, mesh, random, quant):
    if quant and "fp8" in (quant.qk, quant.pv) and why_no_fp8(device):
        pytest.skip(why_no_fp8(device))
    text = {name: random.normal(2, 51, 2, 128) for name in ("replicated_k", "replicated_v")}
    masks = {"mask": random.keep(2, 1, 1, 351), "kv_lengths": random.lengths(351, 140)}
    q, k, v = random.qkv(2, 300, 4, 128, kv_heads=2)
    check(mesh, q, k, v, quant, device=device, callables=True, **text, **masks)


@two_ranks
@pytest.mark.parametrize("name", RING_METHODS)
def test_sparse(device, mesh, random, basic_quant, name):
    q, k, v = make_inputs(name, random, 2, TOKENS, 2, 128)
    method = make_method(name, random, q, k, v, GRID)
    check_sparse(mesh, method, q, k, v, basic_quant, device=device, split=lopsided)


def test_clustered_gives_the_bits_of_one_device(device, random, basic_quant):
    q, k, v = random.qkv(2, TOKENS, 2, 128)
    options = {"sparse": fovea.Clustered(0.3, (10, 80)), "quant": basic_quant}
    alone = fovea.attention(*(x.to(device) for x in (q, k, v)), **options)
    assert_same_bits(sharded("u2", q, k, v, device=device, **options).out.cpu(), alone.cpu())


@pytest.mark.parametrize("order", ["native", "morton"])
def test_sol_with_padding_on_a_ring(device, random, basic_quant, order):
    q, k, v = random.qkv(2, 70 + TOKENS, 2, 128)
    method = Sol(1.0, sink=(0, 70), token_order=order, grid=GRID)
    masks = {"mask": random.keep(2, 1, 1, 520, share=0.3), "kv_lengths": random.lengths(520, 333)}
    k = clustered(random, k, method.blocks(q))
    check_sparse("r2", method, q, k, v, basic_quant, device=device, **masks)


def test_ring_passes_8_bit_keys(device, random):
    if why_no_fp8(device):
        pytest.skip(why_no_fp8(device))
    q, k, v = random.qkv(1, 64, 2, 128, keys=2 * 9450)
    exact, fp8 = (sharded("r2", q, k, v, device=device, quant=x) for x in (None, Sage(pv="fp8")))
    assert sum(fp8.sent[0]) <= 0.55 * sum(exact.sent[0])


def _unwatched(function):
    def call(*args):
        torch.cuda.set_sync_debug_mode("default")
        result = function(*args)
        torch.cuda.set_sync_debug_mode("error")
        return result

    return call


def _without_waiting(mesh, tensors, cases, staged):
    """On a side stream, where it is an error for the host to wait, unless gloo makes it."""
    mesh, results = make_mesh(mesh), []
    shards = mesh.split(TOKENS)
    for case in cases:
        options = {name: moved(value, "cuda") for name, value in case.items()}
        for name in {"gate", "fine_gate"} & set(options):
            options[name] = own_part(options[name], shards, mesh)
        inputs = [own_part(x.cuda(), shards, mesh) for x in tensors]
        options |= {"q_shards": shards, "kv_shards": shards}
        expected = fovea.parallel.attention(*inputs, mesh, **options)
        late = [torch.zeros_like(x) for x in inputs]
        torch.cuda.synchronize()
        with ExitStack() as stack, torch.cuda.stream(torch.cuda.Stream()):
            for kind, name in [(Group, "_start"), (Transfer, "wait")] * staged:
                stack.enter_context(mock.patch.object(kind, name, _unwatched(getattr(kind, name))))
            torch.cuda._sleep(10**7)
            sources = [lambda a=a, b=b: a.copy_(b) for a, b in zip(late, inputs, strict=True)]
            torch.cuda.set_sync_debug_mode("error")
            out = fovea.parallel.attention(*sources, mesh, **options)
            torch.cuda.set_sync_debug_mode("default")
            results.append((out.cpu(), expected.cpu()))
    return results


def _check_no_waiting(on, mesh, random, scheme, staged):
    q, k, v = random.qkv(1, TOKENS, 2, 128)
    padding = {"mask": random.keep(TOKENS), "kv_lengths": random.lengths(400)}
    cases = [{}, {"quant": Sage(), **padding}]
    cases += [make_method(name, random, q, k, v, GRID).arguments() for name in RING_METHODS]
    cases.append(Sol(token_order="hilbert", grid=GRID).arguments() | padding)
    cases = [case | {"scheme": scheme} for case in cases]
    for pairs in on.run(_without_waiting, mesh, (q, k, v), cases, staged):
        for out, expected in pairs:
            assert_same_bits(out, expected)


@two_ranks
def test_only_gloo_makes_the_host_wait(device, mesh, random):
    _check_no_waiting(world(2), mesh, random, "mesh", staged=True)


@one_rank
def test_nccl_never_makes_the_host_wait(device, random, scheme):
    _check_no_waiting(world(1, "nccl"), {"ulysses": 1}, random, scheme, staged=False)


@one_rank
@pytest.mark.parametrize("given", [True, False])
def test_nccl(device, random, basic_quant, scheme, given):
    options = {"on": world(1, "nccl"), "device": device, "scheme": scheme, "given": given}
    mesh = {"ulysses": 1}
    assert check(mesh, *random.qkv(2, 301, 3, 128), basic_quant, **options).sent[0]
    check(mesh, *random.qkv(2, 77, 4, 64, keys=333), basic_quant, callables=True, **options)
    for name in ("vsa-gated", "sol-hilbert"):
        q, k, v = random.qkv(1, TOKENS, 2, 128)
        check_sparse(
            mesh, make_method(name, random, q, k, v, GRID), q, k, v, basic_quant, **options
        )


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_nccl_under_the_compiler(device, backend):
    check_block({"ulysses": 1}, backend, device, world(1, "nccl"), scheme="mesh", quant=Sage())
