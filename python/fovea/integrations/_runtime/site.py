"""One place in a model where attention is called.

The compiler sees a site's `key`, which spells its role and setting and names no layer, step or
model. So blocks that are set alike share one graph, and a change of phase picks another graph. The
kernel is chosen inside the operator, where the autotuner and the guard can run. The operator knows
the site by the address of its `tag`, which to the compiler is one more input.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fovea import _launch, _ops, _torch
from fovea._measure.problem import Grid, Problem, Span
from fovea._sparse import BlockSparse
from fovea.config._algorithms import Router
from fovea.config._policy import Place, Policy, Routed, Setting
from fovea.integrations import _diffusers
from fovea.integrations._diffusers import SDPA
from fovea.integrations._layout import TokenLayout
from fovea.integrations._router import RouterContext
from fovea.integrations._runtime import forward, race
from fovea.integrations._runtime.choice import NO_GATES, Choice, Extras, Gates, Host, label
from fovea.integrations._runtime.guarded import Caller, Spec
from fovea.integrations._runtime.local import attend_locally
from fovea.integrations._runtime.log import Entry, Log
from fovea.parallel import Mesh
from fovea.tuning import Candidate

#: Each rank's share of the queries and of the keys, for the roles whose sequences are sharded.
RoleShards = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]
#: The arguments of PyTorch's attention in their order, which diffusers' backends name alike.
ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


@dataclass
class Ranks:
    """What a sharded call must know before its Q, K and V are computed."""

    mesh: Mesh
    is_async: bool
    batch: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)


_SPECS: dict[str, Spec] = {}
_TAGGED: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()
# For a graph that has copied its inputs, as an exported one does.
_STRAY = Log("")


class Site:
    def __init__(self, place: Place, log: Log) -> None:
        self.place, self.log = place, log
        #: Sees each call's inputs, outside compiled code.
        self.observer: Callable[[Site, Problem], None] | None = None
        self.ranks: Ranks | None = None
        self.shards: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        #: Whether the model is being trained, so that a checkpoint may run its blocks again.
        self.trains = False
        self.tag: Tensor | None = None

    def assign(
        self,
        policy: Policy,
        setting: Setting,
        note: str,
        layout: TokenLayout | None,
        *,
        is_scheduled: bool,
    ) -> None:
        """It must come before the first call."""
        spec = Spec(self.place.role, setting, policy.limits(setting), is_scheduled)
        self.key, self.note, self.setting = repr(spec), note, setting
        _SPECS[self.key] = spec
        sparse = setting.sparse
        self.router: Router | None = policy.routers[sparse] if isinstance(sparse, Routed) else None
        # The compiler guards on what it reads, so it reads these and not the setting.
        self.is_routed, self.is_required = self.router is not None, setting.kernel == "fovea"
        self.is_gated = sparse is not None and sparse._is_trained
        # A site's graph must depend on no more of the layout than its method does.
        takes_grid = sparse is not None and sparse._reads_tokens
        takes_sink = sparse is not None and sparse._takes_sink and self.place.role == "self"
        self.layout = own = layout if takes_grid or takes_sink else None
        self.grid = own.grid if own is not None and takes_grid else None
        self.sink = None if own is None else own.sink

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
        arguments = (q, k, v, mask, *gates, self.key, self.grid, self.sink, scale, causal, host)
        if torch.compiler.is_compiling():
            out: Tensor = (_attend_routed if self.is_routed else _attend)(self.tag, *arguments)
            return out
        if self.observer is not None:
            self.observer(self, Problem(q, k, v, mask, scale, causal))
        return _run(self, *arguments)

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


def tagged(tag: Tensor | None) -> Site | None:
    return None if tag is None else _TAGGED.get(tag.data_ptr())


def caller(site: Site | None, key: str) -> Caller:
    spec = _SPECS[key]
    if spec.is_scheduled and not (site and forward.is_inside(site.log)):
        raise RuntimeError(
            "this config depends on the timestep or the tokens, which are read when the "
            "transformer is called; use transformer(...), not its forward method or a block"
        )
    if site is None:
        return Caller(_STRAY, Place(spec.role, None), key, spec, (), key)
    return Caller(site.log, site.place, key, spec, (site.note,), site)


def to_tokens(
    grid: Sequence[int] | None, sink: Sequence[int] | None
) -> tuple[Grid | None, Span | None]:
    """An operator gets lists."""
    sides = None if grid is None else (grid[0], grid[1], grid[2])
    return sides, None if sink is None else (sink[0], sink[1])


def _run(
    site: Site | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    gate: Tensor | None,
    fine_gate: Tensor | None,
    key: str,
    grid: Sequence[int] | None,
    sink: Sequence[int] | None,
    scale: float | None,
    causal: bool,
    host: str | Host,
) -> Tensor:
    who, pattern = caller(site, key), None
    problem = Problem(q, k, v, mask, scale, causal, *to_tokens(grid, sink))
    if site is not None and site.layout is not None:
        if not q.shape[1] == k.shape[1] == site.layout.tokens:
            who = _off_layout(who, site.layout, problem)
        elif site.router is not None:
            who, pattern = _ask_router(who, site.router, site.layout, problem)
    if isinstance(host, str):
        own = None if host == SDPA else Host(host, partial(_run_backend, host, problem))
    else:
        own = host
    return attend_locally(who, problem, Extras((gate, fine_gate), own, pattern))


def _off_layout(who: Caller, layout: TokenLayout, problem: Problem) -> Caller:
    """The grid and the sink would fall on the wrong tokens."""
    sparse = who.spec.setting.sparse
    assert sparse is not None
    why = (
        f"the adapter's layout has {layout.tokens:,} tokens, but the call has "
        f"{problem.q.shape[1]:,} queries and {problem.k.shape[1]:,} keys"
    )
    if who.spec.setting.insists:
        raise ValueError(f"{label(sparse)} cannot run in {who.place.module}: {why}")
    warnings.warn(f"{label(sparse)} is not used: {why}", stacklevel=1)
    return who.dense(why)


def _ask_router(
    who: Caller, router: Router, layout: TokenLayout, problem: Problem
) -> tuple[Caller, BlockSparse | None]:
    routed, now = who.spec.setting.sparse, who.log.moment
    assert isinstance(routed, Routed) and now is not None
    context = RouterContext(
        transformer=who.log.name,
        layer=who.place.layer,
        step=now.step,
        timestep=now.timestep,
        layout=layout,
    )
    ask = partial(router, problem.q, problem.k, context)
    if _torch.can_wait():
        pattern, routing = race.timed(ask, problem.q.device)
        who = replace(who, routing=routing)
    elif now.is_given:
        pattern = ask()
    else:
        raise RuntimeError(
            f"{routed.key} is the function {routed.name}, which a CUDA graph's replays would not "
            "call; compile without CUDA graphs, or capture inside `with handle.at_timestep(t):`"
        )
    if pattern is None:
        return who.dense(f"{routed.name} returned None"), None
    if not isinstance(pattern, BlockSparse):
        raise TypeError(
            f"{routed.key} is the function {routed.name}, which returned a {type(pattern).__name__}"
            f" for {who.place.module}; it must return a fovea.BlockSparse or None"
        )
    return who, pattern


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


def _run_note(tag: Tensor | None, shape: Sequence[int], host: str, why: str) -> None:
    if (site := tagged(tag)) is not None:
        site.leave(shape, host, why)


def _define(name: str, define: Callable[..., Callable[..., Tensor]]) -> Callable[..., Tensor]:
    return define(
        f"{name}(Tensor? tag, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate,"
        " Tensor? fine_gate, str key, SymInt[]? grid, SymInt[]? sink, float? scale, bool causal,"
        " str host) -> Tensor",
        lambda tag, q, *rest: _run(tagged(tag), q, *rest).to(q.dtype).contiguous(),
        lambda tag, q, *rest: _launch.empty_output(q, None),
    )


_attend = _define("model_attention", _ops.define)
# A router is Python that may keep state, so the compiler must not drop, reorder or capture it.
_attend_routed = _define("model_routed_attention", _ops.define_ordered)

_ops.library.define("model_note(Tensor? tag, SymInt[] shape, str host, str why) -> ()")
_ops.library.impl("model_note", _run_note, "CompositeExplicitAutograd")
torch.library.register_fake("fovea::model_note", lambda *_: None, lib=_ops.library)
_note = torch.fx.node.has_side_effect(torch.ops.fovea.model_note.default)
