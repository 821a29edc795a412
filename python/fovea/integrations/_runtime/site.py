"""One place in a model where attention is called.

The compiler sees a site's `key`, which spells its role and setting and names no layer, step or
model. So blocks that are set alike share one graph, and a change of phase picks another graph. The
kernel is chosen inside the operator, where the autotuner and the guard can run. The operator knows
the site by the address of its `tag`, which to the compiler is one more input. It is also given the
site's `sizes`, only so that a CUDA graph is never replayed for another grid or other shards.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fovea import _launch, _ops, _torch
from fovea._measure.problem import Problem
from fovea.config._policy import Place, Policy, Routed, Setting
from fovea.integrations import _diffusers
from fovea.integrations._diffusers import SDPA
from fovea.integrations._layout import TokenLayout
from fovea.integrations._router import ask_router
from fovea.integrations._runtime import forward
from fovea.integrations._runtime.choice import NO_GATES, Choice, Extras, Gates, Host, label
from fovea.integrations._runtime.guarded import Caller, attend
from fovea.integrations._runtime.local import attend_locally
from fovea.integrations._runtime.log import Entry, Log
from fovea.integrations._sharding.exchange import Ranks, Sharded, Shares, Source
from fovea.tuning import Candidate

#: Each rank's share of the queries and of the keys, for the roles whose sequences are sharded.
RoleShards = Mapping[str, Shares]
#: The arguments of PyTorch's attention in their order, which diffusers' backends name alike.
ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")

_TAGGED: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()
#: By key, for a graph that has copied its inputs and so lost its tags, as an exported one does.
_STRAYS: dict[str, Caller] = {}


class Site:
    def __init__(self, place: Place, log: Log) -> None:
        self.place, self.log = place, log
        #: Sees each call's inputs, outside compiled code.
        self.observer: Callable[[Site, Problem], None] | None = None
        self.ranks: Ranks | None = None
        #: Whether the model is being trained, so that a checkpoint may run its blocks again.
        self.trains = False
        self.tag: Tensor | None = None

    def assign(
        self,
        policy: Policy,
        setting: Setting,
        note: str,
        layout: TokenLayout | None,
        shares: Shares | None = None,
        *,
        is_scheduled: bool,
    ) -> None:
        """It must come before the first call."""
        sparse, limits, role = setting.sparse, policy.limits(setting), self.place.role
        # A site's graph must depend on no more of the layout than its method does.
        takes_grid = sparse is not None and sparse._reads_tokens
        takes_sink = sparse is not None and sparse._takes_sink and role == "self"
        layout = layout if takes_grid or takes_sink else None
        router = policy.routers[sparse] if isinstance(sparse, Routed) else None
        self.key = key = repr((role, setting, limits, is_scheduled))
        about = (key, setting, limits, is_scheduled)
        self.caller = Caller(self.log, self.place, self, *about, (note,), layout, router)
        if key not in _STRAYS:
            _STRAYS[key] = Caller(Log(""), Place(role, None), key, *about)
        # The compiler guards on what it reads, so it reads these and not the caller.
        self.shares, self.is_ordered = shares, router is not None or shares is not None
        self.is_required = setting.kernel == "fovea"
        self.is_gated = sparse is not None and sparse._is_trained
        tokens = (layout.grid if takes_grid else None, layout.sink) if layout else ()
        parts = (*tokens, *(shares or ()))
        self.sizes = tuple(size for part in parts for size in part or ())

    def move(self, device: torch.device) -> None:
        """A tag on another device than the model's would keep Inductor from its CUDA graphs."""
        if self.tag is not None:
            _TAGGED.pop(self.tag.data_ptr(), None)
        with torch.inference_mode(False):
            self.tag = torch.empty(1, dtype=torch.uint8, device=device)
        _torch.mark_static(self.tag)
        _TAGGED[self.tag.data_ptr()] = self

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        gates: Gates = NO_GATES,
        scale: float | None = None,
        causal: bool = False,
        host: str | Host = SDPA,
    ) -> Tensor:
        """Takes and returns [B,S,H,D]. A `host` that is text names a backend of diffusers."""
        # Under autocast a norm leaves Q and K in fp32.
        q, k = q.to(v.dtype), k.to(v.dtype)
        if torch.compiler.is_compiling():
            operator: Callable[..., Tensor] = _attend_in_order if self.is_ordered else _attend
            options = (self.key, self.sizes, scale, causal, host)
            return operator(self.tag, q, k, v, mask, *gates, *options)
        if self.shares is not None:
            return self.exchange((q, k, v), mask, gates)
        problem = Problem(q, k, v, mask, scale, causal)
        if self.observer is not None:
            self.observer(self, problem)
        return _run(_checked(self.caller), problem, gates, host)

    def exchange(self, sources: Sequence[Source], mask: Tensor | None, gates: Gates) -> Tensor:
        """For a sharded sequence, outside compiled code."""
        assert self.ranks is not None and self.shares is not None
        who = _checked(self.caller)
        return attend(who, Sharded(self.ranks, self.shares, who.layout, sources, mask, gates))

    def leave(self, shape: Sequence[int], host: str, why: str) -> None:
        """Records a call that runs as it would without fovea."""
        if torch.compiler.is_compiling():
            _note(self.tag, list(shape), host, why)
            return
        batch, queries, keys, heads, size = shape
        key = (self.log.phase, self.place.role, *shape, host, why)
        if (entry := self.log.entries.get(key)) is None:
            choice = Choice(Candidate(), f"left as it was: {why}", host=host)
            sizes = (batch, queries, keys, heads, size)
            entry = self.log.entries[key] = Entry(self.place.role, self.log.phase, sizes, choice)
        entry.count(self.place)


def _checked(who: Caller) -> Caller:
    if who.is_scheduled and not forward.is_inside(who.log):
        raise RuntimeError(
            "this config depends on the timestep or the tokens, which are read when the "
            "transformer is called; use transformer(...), not its forward method or a block"
        )
    return who


def _run(who: Caller, problem: Problem, gates: Gates, host: str | Host) -> Tensor:
    pattern = None
    if (layout := who.layout) is not None:
        problem = replace(problem, grid=layout.grid, sink=layout.sink)
        if not problem.q.shape[1] == problem.k.shape[1] == layout.tokens:
            who = _off_layout(who, layout, problem)
        elif who.router is not None:
            who, pattern = ask_router(who, problem.q, problem.k)
    if isinstance(host, str):
        host = Host(host, partial(_run_backend, host, problem))
    return attend_locally(who, problem, Extras(gates, None if host.name == SDPA else host, pattern))


def _off_layout(who: Caller, layout: TokenLayout, problem: Problem) -> Caller:
    """The grid and the sink would fall on the wrong tokens."""
    sparse = who.setting.sparse
    assert sparse is not None
    why = (
        f"the adapter's layout has {layout.tokens:,} tokens, but the call has "
        f"{problem.q.shape[1]:,} queries and {problem.k.shape[1]:,} keys"
    )
    if who.setting.insists:
        raise ValueError(f"{label(sparse)} cannot run in {who.place.module}: {why}")
    warnings.warn(f"{label(sparse)} is not used: {why}", stacklevel=1)
    return who.dense(why)


def _run_backend(name: str, problem: Problem) -> Tensor:
    """As diffusers' dispatcher would."""
    backend, taken = _diffusers.stock_backend(name)
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    if mask is not None and "attn_mask" not in taken:
        raise NotImplementedError("it takes no mask")
    if mask is not None and "varlen" in name and mask.shape[1:3] == (1, 1):
        mask = mask[:, 0, 0]
    values = (q, k, v, mask, 0.0, problem.causal, problem.scale, q.shape[2] != k.shape[2])
    out: Tensor = backend(**{n: x for n, x in zip(ARGUMENTS, values, strict=True) if n in taken})
    return out


def _tagged(tag: Tensor | None) -> Site | None:
    return None if tag is None else _TAGGED.get(tag.data_ptr())


def _run_operator(
    tag: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    gate: Tensor | None,
    fine_gate: Tensor | None,
    key: str,
    sizes: Sequence[int],
    scale: float | None,
    causal: bool,
    host: str,
) -> Tensor:
    if (site := _tagged(tag)) is not None and site.shares is not None:
        return site.exchange((q, k, v), mask, (gate, fine_gate))
    who = _checked(_STRAYS[key] if site is None else site.caller)
    out = _run(who, Problem(q, k, v, mask, scale, causal), (gate, fine_gate), host)
    return out.to(q.dtype).contiguous()


def _run_note(tag: Tensor | None, shape: Sequence[int], host: str, why: str) -> None:
    if (site := _tagged(tag)) is not None:
        site.leave(shape, host, why)


def _fake(tag: Tensor | None, q: Tensor, *_: object) -> Tensor:
    return _launch.empty_output(q, None)


_SCHEMA = (
    "(Tensor? tag, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate, Tensor? fine_gate,"
    " str key, SymInt[] sizes, float? scale, bool causal, str host) -> Tensor"
)
_attend = _ops.define(f"model_attention{_SCHEMA}", _run_operator, _fake)
# The compiler must not drop, reorder or capture a collective, nor a router, which may keep state.
_attend_in_order = _ops.define_ordered(f"model_ordered_attention{_SCHEMA}", _run_operator, _fake)

_ops.library.define("model_note(Tensor? tag, SymInt[] shape, str host, str why) -> ()")
_ops.library.impl("model_note", _run_note, "CompositeExplicitAutograd")
torch.library.register_fake("fovea::model_note", lambda *_: None, lib=_ops.library)
_note = torch.fx.node.has_side_effect(torch.ops.fovea.model_note.default)
