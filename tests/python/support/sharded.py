"""Runs one sharded call on real ranks, counts its bytes, and puts the shards together again."""

import functools
import math
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fovea

from . import reference
from .modes import assert_lse_matches, assert_matches, assert_result
from .ranks import world
from .sparse_methods import bounds_for, in_layout

#: Every scheme, and Ulysses around each, on 2, 3, 4 and 8 ranks.
MESHES = {
    "u2": {"ulysses": 2},
    "r2": {"ring": 2},
    "a1x2": {"attn2d": (1, 2)},
    "a2x1": {"attn2d": (2, 1)},
    "u3": {"ulysses": 3},
    "r3": {"ring": 3},
    "a1x3": {"attn2d": (1, 3)},
    "u4": {"ulysses": 4},
    "r4": {"ring": 4},
    "a2x2": {"attn2d": (2, 2)},
    "u2r2": {"ulysses": 2, "ring": 2},
    "u2a1x2": {"ulysses": 2, "attn2d": (1, 2)},
    "u8": {"ulysses": 8},
    "r8": {"ring": 8},
    "a2x4": {"attn2d": (2, 4)},
    "a4x2": {"attn2d": (4, 2)},
    "u4r2": {"ulysses": 4, "ring": 2},
    "u2r4": {"ulysses": 2, "ring": 4},
    "u2a2x2": {"ulysses": 2, "attn2d": (2, 2)},
}
ULYSSES_ONLY = [name for name, axes in MESHES.items() if list(axes) == ["ulysses"]]
#: One for each kind of exchange.
KINDS = ("u3", "r3", "a2x2", "u2r2")


def meshes(*quick, among=MESHES):
    """Parametrizes `mesh` with names: the `quick` ones, and with --exhaustive all the others."""
    marks = {name: () if name in quick else pytest.mark.exhaustive for name in among}
    return pytest.mark.parametrize("mesh", [pytest.param(n, marks=m) for n, m in marks.items()])


def axes_of(mesh):
    return MESHES[mesh] if isinstance(mesh, str) else mesh


def ranks_of(mesh):
    axes = dict(axes_of(mesh))
    return math.prod([*axes.pop("attn2d", ()), *axes.values()])


def scheme_of(mesh):
    return "+".join(axes_of(mesh))


def even(tokens, ranks):
    return [len(part) for part in torch.arange(tokens).tensor_split(ranks)]


def lopsided(tokens, ranks):
    """Lengths that all differ, and of which one is 0 on more than two ranks."""
    weights = [3, 1] if ranks == 2 else [2, 0, *range(3, ranks + 1)]
    stops = [tokens * sum(weights[:i]) // sum(weights) for i in range(ranks + 1)]
    return [stops[i + 1] - stops[i] for i in range(ranks)]


@functools.cache
def _mesh(**axes):
    return fovea.parallel.Mesh(**axes)


def make_mesh(mesh):
    """On a rank."""
    return _mesh(**axes_of(mesh))


@contextmanager
def counting():
    """On a rank: lists the bytes that each collective sends to other ranks."""
    sent = []
    all_to_all, all_gather = dist.all_to_all_single, dist.all_gather_into_tensor

    def counted_all_to_all(output, source, output_sizes, sizes, group, **options):
        sent.append(source.nbytes - sizes[dist.get_rank(group)] * source.element_size())
        return all_to_all(output, source, output_sizes, sizes, group=group, **options)

    def counted_all_gather(output, source, group, **options):
        sent.append(source.nbytes * (dist.get_world_size(group) - 1))
        return all_gather(output, source, group=group, **options)

    with (
        mock.patch.object(dist, "all_to_all_single", counted_all_to_all),
        mock.patch.object(dist, "all_gather_into_tensor", counted_all_gather),
    ):
        yield sent


@contextmanager
def one_group_at_a_time():
    """On a rank: under NCCL, a group's work must be waited for before another group is used."""
    in_flight = []

    def watched(collective):
        def start(*arguments, group, async_op=False, **options):
            assert all(other is group for other in in_flight), "two groups have work in flight"
            work = collective(*arguments, group=group, async_op=async_op, **options)
            if not async_op:
                return work
            in_flight.append(group)
            return SimpleNamespace(wait=lambda: (work.wait(), in_flight.remove(group)))

        return start

    names = ("all_to_all_single", "all_gather_into_tensor", "all_reduce")
    with mock.patch.multiple(dist, **{name: watched(getattr(dist, name)) for name in names}):
        yield
    assert not in_flight, "a collective was never waited for"


def moved(value, device):
    if isinstance(value, fovea.BlockSparse):
        pattern = fovea.BlockSparse(torch.ones(1, dtype=torch.bool), value.block_size)
        pattern._pattern = {name: x.to(device) for name, x in value._pattern.items()}
        return pattern
    return value.to(device) if torch.is_tensor(value) else value


def own_part(x, shards, mesh, layout="NHD"):
    return x.split(list(shards), 1 if layout == "NHD" else 2)[mesh.sequence_rank]


def _attend(mesh, tensors, shards, options, given, callables, device):
    mesh, layout = make_mesh(mesh), options.get("layout", "NHD")
    options = {name: moved(value, device) for name, value in options.items()}
    for name in {"gate", "fine_gate"} & set(options):
        options[name] = own_part(options[name], shards[0], mesh, layout)
    inputs = [
        None if x is None else own_part(x.to(device), lengths, mesh, layout)
        for x, lengths in zip(tensors, (shards[0], shards[1], shards[1]), strict=True)
    ]
    copies = [None if x is None else x.clone() for x in inputs]
    sources = [lambda x=x: x for x in inputs] if callables else inputs
    if given:
        options |= {"q_shards": shards[0], "kv_shards": shards[1]}
    plan = fovea.parallel.explain(*sources, mesh, **options)
    with one_group_at_a_time(), counting() as sent:
        result = fovea.parallel.attention(*sources, mesh, **options)
    out, lse = result if options.get("return_lse") else (result, None)
    assert (out.shape, out.dtype, out.device) == (
        inputs[0].shape,
        inputs[0].dtype,
        inputs[0].device,
    )
    assert out.is_contiguous()
    for x, copy in zip(inputs, copies, strict=True):
        assert x is None or torch.equal(x.nan_to_num(), copy.nan_to_num())
    # Without the lengths, the first collective carries them.
    return out.cpu(), moved(lse, "cpu"), plan, sent if given else sent[1:]


@dataclass
class Sharded:
    out: torch.Tensor
    lse: torch.Tensor | None
    #: For each rank: what `explain` said, and the bytes that each of its collectives sent.
    plans: list
    sent: list

    @property
    def scheme(self):
        return self.plans[0].scheme


def sharded(
    mesh, q, k, v, *, split=even, given=True, callables=False, device="cpu", on=None, **options
):
    """`fovea.parallel.attention` on shards of these tensors. The bytes must be those explained.

    Args:
        split: Makes the shards' lengths from the tokens and the ranks.
        given: The ranks are told each other's lengths.
        on: The world, if not the shared one over gloo.
    """
    ranks, dim = ranks_of(mesh), 2 if options.get("layout") == "HND" else 1
    shards = [split(0 if x is None else x.shape[dim], ranks) for x in (q, k)]
    arguments = (mesh, (q, k, v), shards, options, given, callables, device)
    outs, lses, plans, sent = zip(*(on or world(ranks)).run(_attend, *arguments), strict=True)
    assert len({plan.scheme for plan in plans}) == 1
    assert [plan.bytes_sent for plan in plans] == [sum(each) for each in sent]
    lse = None if lses[0] is None else torch.cat(lses, 2)
    return Sharded(torch.cat(outs, dim), lse, plans, sent)


_OF_REFERENCE = ("layout", "scale", "causal", "window", "mask", "kv_lengths", "softcap", "sinks")


def check(mesh, q, k, v, quant=None, *, scheme="mesh", **options):
    """Compares a dense call's output and LSE with float64."""
    result = sharded(mesh, q, k, v, quant=quant, scheme=scheme, return_lse=True, **options)
    if scheme != "auto":
        assert result.scheme == (scheme_of(mesh) if scheme == "mesh" else scheme)
    if "replicated_k" in options:
        dim = 2 if options.get("layout") == "HND" else 1
        k, v = (
            options[name] if x is None else torch.cat([options[name], x], dim)
            for name, x in (("replicated_k", k), ("replicated_v", v))
        )
    k, v = k.nan_to_num(), v.nan_to_num()  # Padding may be NaN, which the reference would read.
    expected = reference.attention(
        q, k, v, **{n: options[n] for n in _OF_REFERENCE if n in options}
    )
    assert_result((result.out, result.lse), expected, quant, f"{mesh} {result.scheme}")
    return result


def check_sparse(mesh, method, q, k, v, quant=None, *, layout="NHD", **options):
    """Compares a sparse call with float64, on the routes that one device chooses."""
    given = method.arguments(layout=layout)
    shared = {name: options[name] for name in _OF_REFERENCE if name in options}
    device = options.get("device", "cpu")
    routes = fovea.route(
        *(moved(x, device) for x in (q, k, method.arguments()["sparse"])),
        grid=given.get("grid"),
        quant=quant,
        **{name: moved(value, device) for name, value in shared.items()},
    ).cpu()
    assert 0 < routes.float().mean() < 1
    gated = "gate" in given or "fine_gate" in given
    inputs = (in_layout(x, layout) for x in (q, k, v))
    options |= {"layout": layout, "quant": quant, "return_lse": not gated}
    result = sharded(mesh, *inputs, **given, **options)
    expected, lse = method.attention(q, k, v, routes, **shared)
    out = result.out if layout == "NHD" else result.out.transpose(1, 2)
    assert_matches(out, expected, quant, f"{mesh} {result.scheme}", bounds_for(quant, gauss=False))
    if not gated:
        assert_lse_matches(result.lse, lse, quant)
    return result
