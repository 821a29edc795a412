"""Sharded attention under torch.compile and autograd."""

import pytest
import torch
import torch.distributed as dist

import fovea

from ..support.modes import Random, assert_matches, assert_same_bits
from ..support.ranks import world
from ..support.sharded import counting, make_mesh, meshes, ranks_of


def _block(mesh, backend, device, lengths, **options):
    """For each length, the gathered result of a block, compiled and eager; and the graphs made."""
    mesh, random = make_mesh(mesh), Random(torch.device(device))
    into, back = random.normal(128, 384, std=1 / 11), random.normal(128, 128, std=1 / 11)

    def block(x):
        shards = mesh.split(x.shape[1])
        qkv = (mesh.shard(x) @ into).unflatten(-1, (3, 2, 64))
        sources = (lambda: qkv[:, :, 0], lambda: qkv[:, :, 1], lambda: qkv[:, :, 2])
        out = fovea.parallel.attention(*sources, mesh, q_shards=shards, kv_shards=shards, **options)
        return mesh.gather(out.flatten(2) @ back, shards)

    graphs = []

    def keep(graph, inputs):
        # A backend may raise to have the trace restarted, and that makes no graph.
        graphs.append(torch._dynamo.lookup_backend(backend)(graph, inputs))
        return graphs[-1]

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=keep)
    inputs = [random.normal(1, tokens, 128) for tokens in lengths]
    return [(compiled(x).cpu(), block(x).cpu()) for x in inputs], len(graphs)


def check_block(mesh, backend, device="cpu", on=None, **options):
    arguments = (mesh, backend, device, (256, 1000, 257))
    for pairs, graphs in (on or world(ranks_of(mesh))).run(
        _block, *arguments, **options, limit=300
    ):
        for compiled, eager in pairs:
            assert_matches(compiled, eager, None)
        assert graphs == 1


@meshes("u2", "r2", among=["u2", "r2", "a2x2", "u2r2"])
def test_one_graph_serves_every_length(mesh):
    check_block(mesh, "aot_eager", quant=fovea.Sage())


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["u2", "r2"])
def test_with_generated_code(mesh):
    check_block(mesh, "inductor", sparse=fovea.Sol())


def _every_option(mesh):
    mesh, random = make_mesh(mesh), Random(torch.device("cpu"))
    q, k, v = (mesh.shard(x).transpose(1, 2) for x in random.qkv(2, 192, 4, 32))
    text = random.normal(2, 4, 8, 32)
    cases = [
        {"replicated_k": text, "replicated_v": -text, "mask": random.keep(200), "scale": 0.3},
        {"sinks": torch.arange(4.0), "softcap": 2, "kv_lengths": random.lengths(9, 192)},
        {"sparse": fovea.Vsa(0.5), "grid": (3, 8, 8), "gate": k, "fine_gate": v},
        {"sparse": fovea.Sol(0.1, "exact", (0, 64), "morton"), "grid": (2, 8, 8)},
        {"sparse": fovea.SkipSoftmax(100.0), "quant": fovea.Sage("fp8", k_block=1, rotate=False)},
        {"sparse": fovea.BlockSparse(random.keep(3, 3)), "scheme": "all_gather"},
    ]

    def calls(q):
        results = []
        for case in cases:
            lse = "gate" not in case
            result = fovea.parallel.attention(q, k, v, mesh, layout="HND", return_lse=lse, **case)
            results += result if lse else [result]
        return results

    torch.compiler.reset()
    return torch.compile(calls, fullgraph=True, backend="aot_eager")(q), calls(q)


def test_every_option_passes_through_the_operator():
    for compiled, eager in world(2).run(_every_option, "r2"):
        for ours, theirs in zip(compiled, eager, strict=True):
            assert_same_bits(ours, theirs)


def _unused_result(backend):
    mesh, x = make_mesh("u2"), torch.ones(1, 0 if dist.get_rank() else 9, 2, 8)

    def call(x):
        fovea.parallel.attention(x, x, x, mesh, q_shards=(9, 0), kv_shards=(9, 0), scheme="mesh")
        return x + 1

    torch.compiler.reset()
    with counting() as sent:
        torch.compile(call, fullgraph=True, backend=backend)(x)
    return len(sent)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_rank_that_needs_no_result_still_takes_part(backend):
    assert world(2).run(_unused_result, backend, limit=300) == [2, 2]
