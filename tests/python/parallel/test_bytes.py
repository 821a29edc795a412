"""The bytes really sent, and the choice of scheme. A needless all-gather gives right results."""

import logging.handlers

import pytest
import torch

import fovea
from fovea import Sage

from ..support.modes import Random
from ..support.ranks import world
from ..support.sharded import MESHES, check, counting, make_mesh, meshes, ranks_of, sharded

MIB = 2**20


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


def _formula(mesh, q, k):
    axes, ranks = MESHES[mesh], ranks_of(mesh)
    ulysses, ring = axes.get("ulysses", 1), axes.get("ring", 1)
    rows, columns = axes.get("attn2d", (1, 1))
    lse = 4 * q[..., 0].numel()
    return (
        (ulysses - 1) * 2 * (q.nbytes + k.nbytes) / ulysses
        + (ring - 1) * 2 * k.nbytes
        + (columns - 1) * (2 * q.nbytes + lse)
        + (rows - 1) * 2 * k.nbytes
    ) / ranks


@meshes(*MESHES)
@pytest.mark.parametrize("keys", [48, 120])
def test_bytes_equal_the_formulas(mesh, random, keys):
    q, k, v = random.qkv(2, 48, 24, 8, keys=keys)
    result = sharded(mesh, q, k, v)
    assert not result.plans[0].fallback
    assert {sum(sent) for sent in result.sent} == {_formula(mesh, q, k)}
    ranks, gathered = ranks_of(mesh), sharded(mesh, q, k, v, scheme="all_gather")
    assert {sum(sent) for sent in gathered.sent} == {(ranks - 1) * 2 * k.nbytes / ranks}


@pytest.mark.parametrize(
    ("options", "callables", "form", "collectives"),
    [
        ({}, False, "fused", 2),
        ({"keys": 128}, False, "separate", 4),
        ({"kv_heads": 4}, False, "separate", 4),
        ({}, True, "async", 4),
    ],
)
def test_forms_of_ulysses(random, options, callables, form, collectives):
    q, k, v = random.qkv(1, 64, 8, 16, **options)
    result = sharded("u4", q, k, v, callables=callables)
    assert (result.plans[0].form, len(result.sent[0])) == (form, collectives)
    assert sum(result.sent[0]) == _formula("u4", q, k)


def _ltx2(ranks, queries, keys, scheme):
    mesh = make_mesh({"ulysses": ranks})
    q, k = (torch.zeros(1, n // ranks, 32, 64, dtype=torch.bfloat16) for n in (queries, keys))
    options = {"q_shards": mesh.split(queries), "kv_shards": mesh.split(keys), "scheme": scheme}
    with counting() as sent:
        fovea.parallel.attention(q, k, k, mesh, **options)
    plan = fovea.parallel.explain(q, k, k, mesh, **options)
    return plan.scheme, len(plan.heads), plan.bytes_sent / MIB, sum(sent) / MIB


@pytest.mark.parametrize(
    ("ranks", "ulysses", "video_gathered", "audio_gathered"),
    [
        (2, 30.25, 60, 0.5),
        pytest.param(4, 22.6875, 90, 0.75, marks=pytest.mark.exhaustive),
        pytest.param(8, 13.234375, 105, 0.875, marks=pytest.mark.exhaustive),
    ],
)
def test_ltx2_cross_attention(ranks, ulysses, video_gathered, audio_gathered):
    """Audio queries on video keys take Ulysses, and video queries gather the audio keys."""
    for call, scheme, heads, size in [
        ((128, 15360, "auto"), "ulysses", 32 // ranks, ulysses),
        ((128, 15360, "all_gather"), "all_gather", 32, video_gathered),
        ((15360, 128, "auto"), "all_gather", 32, audio_gathered),
    ]:
        assert world(ranks).run(_ltx2, ranks, *call) == [(scheme, heads, size, size)] * ranks


@pytest.mark.parametrize(("queries", "scheme"), [(116, "ulysses"), (124, "all_gather")])
def test_choice_turns_where_the_bytes_cross(random, queries, scheme):
    result = check("u4", *random.qkv(1, queries, 4, 16, keys=40), scheme="auto")
    assert (result.scheme, result.plans[0].fallback) == (scheme, scheme == "all_gather")


@meshes("r2", "u2r2", among=[name for name in MESHES if "ring" in MESHES[name]])
def test_ring_passes_8_bit_keys(mesh, random):
    q, k, v = random.qkv(1, 64, 4, 128, keys=2048 * MESHES[mesh]["ring"])
    exact, fp8 = (sharded(mesh, q, k, v, quant=quant) for quant in (None, Sage(pv="fp8")))
    ring = slice(3, -1) if "ulysses" in MESHES[mesh] else slice(None)
    for ours, theirs in zip(fp8.sent, exact.sent, strict=True):
        assert 0.5 < sum(ours[ring]) / sum(theirs[ring]) <= 0.55


def _logged(keys):
    mesh, handler = fovea.parallel.Mesh(ulysses=2), logging.handlers.BufferingHandler(10)
    q, k = torch.zeros(1, 50, 2, 8), torch.zeros(1, keys, 2, 8)
    logging.getLogger("fovea.parallel").addHandler(handler)
    for _ in range(3):
        fovea.parallel.attention(q, k, k, mesh)
    logging.getLogger("fovea.parallel").removeHandler(handler)
    plan = fovea.parallel.explain(q, k, k, mesh)
    return [record.getMessage() for record in handler.buffer], plan


def test_fallback_is_logged_once():
    for (message,), plan in world(2).run(_logged, 5):
        assert "fall back to all_gather" in message and plan.reason in message
        assert "3520 bytes under ulysses, and 640 under all_gather" in plan.reason
        assert "all_gather" in str(plan) and "640 bytes" in str(plan)
    assert [messages for messages, _ in world(2).run(_logged, 50)] == [[], []]


def _events(mesh, keys):
    """The order in which tensors are computed, and collectives started and awaited."""
    mesh, events = make_mesh(mesh), []
    patch, transfer = pytest.MonkeyPatch(), fovea.parallel._group.Transfer

    def noting(name, function):
        return lambda *args, **kwargs: (events.append(name), function(*args, **kwargs))[1]

    patch.setattr(transfer, "__init__", noting("start", transfer.__init__))
    patch.setattr(transfer, "wait", noting("wait", transfer.wait))
    patch.setattr(fovea._core, "attention", noting("attend", fovea._core.attention))
    lengths = {"q": 8, "k": keys, "v": keys}
    sources = [noting(name, lambda n=n: torch.zeros(1, n, 2, 8)) for name, n in lengths.items()]
    shards = {"q_shards": [8] * mesh.sequence_size, "kv_shards": [keys] * mesh.sequence_size}
    fovea.parallel.attention(*sources, mesh, **shards)
    patch.undo()
    return " ".join(events)


@pytest.mark.parametrize(
    ("mesh", "keys", "events"),
    [
        ("u2", 8, "v start q start k start wait wait wait attend start wait"),
        ("u2", 32, "q k start start v start wait wait wait attend start wait"),
        ("r3", 8, "q k v start attend wait start attend wait attend"),
    ],
)
def test_transfers_overlap_the_work(mesh, keys, events):
    assert set(world(ranks_of(mesh)).run(_events, mesh, keys)) == {events}
