"""One place in a model where attention is called.

The compiler sees a site's `key`, which spells its role and setting and names no layer, step or
model. So blocks that are set alike share one graph, and a change of phase picks another graph. The
kernel is chosen inside the operator, where the autotuner and the guard can run. The operator knows
the site by the address of its `tag`, which to the compiler is one more input.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fovea import _launch, _ops
from fovea._measure.problem import Grid, Problem, Span
from fovea._sparse import Vsa
from fovea.config._policy import Limits, Place, Setting
from fovea.integrations._runtime import forward
from fovea.integrations._runtime.choice import NO_GATES, SDPA, Choice, Gates, Host
from fovea.integrations._runtime.guarded import Caller, Spec, attend_locally
from fovea.integrations._runtime.log import Entry, Log
from fovea.tuning import Candidate

#: Each rank's share of a sequence.
Lengths = tuple[int, ...]


class Layout(NamedTuple):
    """The tokens of a forward's main self-attention."""

    tokens: int
    grid: Grid | None = None
    sink: Span | None = None


_SPECS: dict[str, Spec] = {}
_TAGGED: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()
# For a graph that has copied its inputs, as an exported one does.
_STRAY = Log("")


class Site:
    def __init__(self, place: Place, log: Log) -> None:
        self.place, self.log = place, log
        #: Sees each call's inputs, outside compiled code.
        self.observer: Callable[[Site, Problem], None] | None = None
        #: Of the queries and of the keys, if they are sharded.
        self.shards: tuple[Lengths, Lengths] | None = None
        #: Whether the model is being trained, so that a checkpoint may run its blocks again.
        self.trains = False
        self.tag: Tensor | None = None
        self.assign(Setting(), Limits(), "", None, is_scheduled=False)

    def assign(
        self,
        setting: Setting,
        limits: Limits,
        note: str,
        layout: Layout | None,
        *,
        is_scheduled: bool,
    ) -> None:
        spec = Spec(self.place.role, setting, limits, is_scheduled)
        self.key, self.note, self.setting = repr(spec), note, setting
        _SPECS[self.key] = spec
        self.is_gated, self.is_required = isinstance(setting.sparse, Vsa), setting.kernel == "fovea"
        # A dense site's graph must not depend on the grid.
        used = layout is not None and setting.sparse is not None
        self.grid, self.sink = (layout.grid, layout.sink) if layout and used else (None, None)

    def move(self, device: torch.device) -> None:
        """A tag on another device than the model's would keep Inductor from its CUDA graphs."""
        if self.tag is not None:
            _TAGGED.pop(self.tag.data_ptr(), None)
        with torch.inference_mode(False):
            self.tag = torch.empty(1, dtype=torch.uint8, device=device)
        torch._dynamo.mark_static_address(self.tag, guard=False)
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
            out: Tensor = _attend(self.tag, *arguments)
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
    problem = Problem(q, k, v, mask, scale, causal, *to_tokens(grid, sink))
    if host == SDPA:
        return attend_locally(caller(site, key), problem, (gate, fine_gate), None)
    if isinstance(host, str):
        from fovea.integrations._runtime.scope import as_host  # It imports diffusers.

        host = as_host(host, problem)
    return attend_locally(caller(site, key), problem, (gate, fine_gate), host)


def _run_note(tag: Tensor | None, shape: Sequence[int], host: str, why: str) -> None:
    if (site := tagged(tag)) is not None:
        site.leave(shape, host, why)


_attend = _ops.define(
    "model_attention(Tensor? tag, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate,"
    " Tensor? fine_gate, str key, SymInt[]? grid, SymInt[]? sink, float? scale, bool causal,"
    " str host) -> Tensor",
    lambda tag, q, *rest: _run(tagged(tag), q, *rest).to(q.dtype).contiguous(),
    lambda tag, q, *rest: _launch.empty_output(q, None),
)

_ops.library.define("model_note(Tensor? tag, SymInt[] shape, str host, str why) -> ()")
_ops.library.impl("model_note", _run_note, "CompositeExplicitAutograd")
torch.library.register_fake("fovea::model_note", lambda *_: None, lib=_ops.library)
_note = torch.fx.node.has_side_effect(torch.ops.fovea.model_note.default)
