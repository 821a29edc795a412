"""One place in a model where attention is called.

The compiler sees a site's `key`, which spells its role and setting and names no layer, step or
model. So blocks that are set alike share one graph, and a change of phase picks another graph. The
kernel is chosen inside the operator, where the autotuner and the guard can run. The operator knows
the site by the address of its `tag`, which to the compiler is one more input. It is also given the
site's `sizes`, only so that a CUDA graph is never replayed for another layout or other shards.

A call that needs gradients goes another way, which `training.py` describes.
"""

import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fovea import _launch, _ops, _torch
from fovea._attention import explain
from fovea._measure.problem import Problem
from fovea.config._policy import Place, Policy, Routed, Setting
from fovea.integrations._diffusers import SDPA
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime.choice import NO_GATES, Choice, Gates, label
from fovea.integrations._runtime.guarded import Caller, attend
from fovea.integrations._runtime.local import Host, attend_locally
from fovea.integrations._runtime.log import Entry, Log
from fovea.integrations._runtime.training import PHASE, Training
from fovea.integrations._sharding.exchange import Ranks, Sharded, Shares, Source
from fovea.tuning import Candidate

#: Each rank's share of the queries and of the keys, for the roles whose sequences are sharded.
RoleShards = Mapping[str, Shares]

_TAGGED: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()
#: By key, for a graph that has copied its inputs and so lost its tags, as an exported one does.
_STRAYS: dict[str, Caller] = {}
#: Those that any site has had, by their length if every call has it.
_LAYOUTS: dict[int | None, list[object]] = {}


def _number(layout: TokenLayout, *, takes_grid: bool) -> int:
    """Among the layouts of its length, which a graph's shapes do not tell apart.

    The compiler would take the layout's own sizes as constants, and compile for each prompt.
    """
    seen = _LAYOUTS.setdefault(None if layout.droppable else layout.tokens, [])
    if (own := ((layout.grid, layout.videos) if takes_grid else None, layout.sink)) not in seen:
        seen.append(own)
    return seen.index(own)


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


class _Forward(threading.local):
    """The model's call that this thread is in."""

    log: Log | None = None
    #: Ctrl-C skips the hook that ends a call, but it does take this frame off the stack.
    frame: FrameType | None = None

    def begin(self, log: Log) -> None:
        self.log, self.frame = log, next(filter(_torch.is_module_call, _stack()), None)

    def end(self) -> None:
        self.log = self.frame = None

    def check_inside(self, caller: Caller) -> None:
        """A refiner needs no layout, and a ControlNet may borrow it, as Z-Image's does."""
        log = caller.log
        if not log.is_scheduled or caller.place.role == "refiner":
            return
        if log is not self.log or (self.frame and self.frame not in _stack()):
            raise RuntimeError(
                "this config depends on the timestep or the tokens, which are read when the "
                "transformer is called; use transformer(...), not its forward method or a block"
            )


forward = _Forward()


class Site:
    def __init__(self, place: Place, log: Log, recall: Callable[[], bool] = lambda: False) -> None:
        """`recall` sets the sites for a block that a checkpoint runs again, if they were not."""
        self.place, self.log, self.recall = place, log, recall
        #: Sees each call's inputs, outside compiled code.
        self.observer: Callable[[Site, Problem], None] | None = None
        self.ranks: Ranks | None = None
        self.shares: Shares | None = None
        #: Whether the forward needs gradients. A checkpoint may still run a block without them.
        self.trains = False
        self.tag = torch.empty(0)

    def assign(
        self, policy: Policy, setting: Setting, note: str, layout: TokenLayout | None
    ) -> None:
        """It must come before the first call, and after a change of `shares`."""
        sparse, limits, role = setting.sparse, policy.limits(setting), self.place.role
        # A site's graph must depend on no more of the layout than its method does.
        takes_grid = sparse is not None and sparse._reads_tokens
        takes_sink = sparse is not None and sparse._takes_sink and role == "self"
        if not takes_grid:
            layout = layout._gridless if layout and takes_sink else None
        router = policy.routers[sparse] if isinstance(sparse, Routed) else None
        fewest = policy.call_min_tokens(setting)
        self.key = key = repr((role, setting, limits, fewest, self.log.is_scheduled))
        about = (key, setting, limits)
        self.caller = Caller(self.log, self.place, self, *about, (note,), layout, router, fewest)
        if key not in _STRAYS:
            log = Log("", is_scheduled=self.log.is_scheduled)
            _STRAYS[key] = Caller(log, Place(role, None), key, *about, min_tokens=fewest)
        # The compiler guards on what it reads, so it reads these and not the caller.
        self.is_ordered, self.has_router = self.shares is not None, router is not None
        self.training, notes = Training.of(setting, layout)
        self._training_notes, self._must_be_called = (note, *notes), policy.trained is not None
        self.is_required = setting.kernel == "fovea"
        self.is_gated = sparse is not None and sparse._takes_gates
        number = _number(layout, takes_grid=takes_grid) if layout else 0
        self.sizes = (number, *(size for part in self.shares or () for size in part))

    def move(self, device: torch.device) -> None:
        """A tag on another device than the model's would keep Inductor from its CUDA graphs."""
        _TAGGED.pop(self.tag.data_ptr(), None)
        with torch.inference_mode(False):
            self.tag = torch.empty(1, dtype=torch.uint8, device=device)
        _torch.mark_static(self.tag)
        _TAGGED[self.tag.data_ptr()] = self

    def is_training(self, *tensors: Tensor) -> bool:
        """Whether a call with these tensors goes the way that has gradients."""
        if not torch.is_grad_enabled():
            return self.trains
        if not torch.compiler.is_compiling():
            self.recall()
        return self.trains or any(x.requires_grad for x in tensors)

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
        if self.is_training(*(x for x in (q, k, v, mask, *gates) if x is not None)):
            return self._train(Problem(q, k, v, mask, scale, causal), gates)
        if torch.compiler.is_compiling():
            local = _attend_by_router if self.has_router else _attend
            operator: Callable[..., Tensor] = _attend_in_order if self.is_ordered else local
            options = (self.key, self.sizes, scale, causal, host)
            return operator(self.tag, q, k, v, mask, *gates, *options)
        if self.shares is not None:
            return self.exchange((q, k, v), mask, gates)
        forward.check_inside(self.caller)
        problem = Problem(q, k, v, mask, scale, causal)
        if self.observer is not None:
            self.observer(self, problem)
        return attend_locally(self.caller, problem, gates, host)

    def _train(self, problem: Problem, gates: Gates) -> Tensor:
        batch, queries, heads, size = problem.q.shape
        keys = problem.k.shape[1]
        if self.shares is not None:
            queries, keys = sum(self.shares[0]), sum(self.shares[1])
        shape = [batch, queries, keys, heads, size]
        is_compiled = torch.compiler.is_compiling()
        tell = (
            partial(_note_training, self.tag, shape) if is_compiled else partial(self.count, shape)
        )
        if self.shares is None:
            return self.training.attend(problem, gates, tell)
        assert self.ranks is not None
        return self.training.exchange(problem, gates, tell, self.ranks.mesh, self.shares)

    def count(self, shape: Sequence[int], kind: str, why: str) -> None:
        """Records a call that needs gradients, unless a checkpoint is running it again."""
        if _torch.running_node_number() is not None:
            return
        if self._must_be_called or self.shares is not None:
            forward.check_inside(self.caller)
        log, role = self.log, self.place.role
        if (key := (PHASE, self.key, *shape, kind, why)) not in log.entries:
            log.entries[key] = Entry(role, PHASE, tuple(shape), self._trained_by(kind, why))
        log.entries[key].count(self.place, *self._training_notes)

    def _trained_by(self, kind: str, why: str) -> Choice:
        sparse, mesh = self.training.sparse, self.ranks.mesh if self.ranks else None
        scheme = "ulysses" if self.shares and mesh and mesh.ulysses == mesh.sequence_size else None
        if kind == SDPA:
            if sparse is not None:
                warnings.warn(f"{label(sparse)} is not used for gradients: {why}", stacklevel=1)
            return Choice(Candidate(), why if sparse is None else f"dense: {why}", scheme=scheme)
        with _torch.untraced():
            x = self.tag.new_empty(1, 1, 1, 64, dtype=torch.bfloat16)
            kernel = Candidate(explain(x, x, x).backend, self.training.quant)
        return Choice(kernel, why, sparse if kind == "sparse" else None, scheme=scheme)

    def exchange(self, sources: Sequence[Source], mask: Tensor | None, gates: Gates) -> Tensor:
        """For a sharded sequence, outside compiled code."""
        assert self.ranks is not None and self.shares is not None
        forward.check_inside(self.caller)
        who = self.caller
        return attend(who, Sharded(self.ranks, self.shares, who.layout, sources, mask, gates))

    def leave(self, shape: Sequence[int], host: str, why: str) -> None:
        """Records a call that runs as it would without fovea."""
        if torch.compiler.is_compiling():
            _note(self.tag, list(shape), host, why)
            return
        if _torch.running_node_number() is not None:
            return
        log, role = self.log, self.place.role
        phase = PHASE if self.trains else log.phase
        if (key := (phase, role, *shape, host, why)) not in log.entries:
            choice = Choice(Candidate(), f"left as it was: {why}", host=host)
            log.entries[key] = Entry(role, phase, tuple(shape), choice)
        log.entries[key].count(self.place)


def _site_of(tag: Tensor) -> Site | None:
    """From inside a graph, which was picked by how the site was set."""
    site = _TAGGED.get(tag.data_ptr())
    if site is not None and site.recall():
        raise RuntimeError(
            f"a checkpoint runs the compiled {site.place.module} again, but the model has since "
            "been called in another way, and this backward pass did not come through its output; "
            "run the backward pass before the next call, or do not compile the blocks"
        )
    return site


def _run_operator(
    tag: Tensor,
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
    if (site := _site_of(tag)) is not None and site.shares is not None:
        return site.exchange((q, k, v), mask, (gate, fine_gate))
    who = _STRAYS[key] if site is None else site.caller
    forward.check_inside(who)
    out = attend_locally(who, Problem(q, k, v, mask, scale, causal), (gate, fine_gate), host)
    return out.to(q.dtype).contiguous()


def _run_note(tag: Tensor, shape: Sequence[int], host: str, why: str) -> None:
    if (site := _site_of(tag)) is not None:
        site.leave(shape, host, why)


def _run_training_note(tag: Tensor, shape: Sequence[int], kind: str, why: str) -> None:
    if (site := _site_of(tag)) is not None:
        site.count(shape, kind, why)


def _fake(tag: Tensor, q: Tensor, *_: object) -> Tensor:
    return _launch.empty_output(q, None)


_SCHEMA = (
    "(Tensor tag, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate, Tensor? fine_gate,"
    " str key, SymInt[] sizes, float? scale, bool causal, str host) -> Tensor"
)
_attend = _ops.define(f"model_attention{_SCHEMA}", _run_operator, _fake)
# A router must run at every step. Inductor would overlook that tag on an ordered operator.
_attend_by_router = _ops.define(
    f"model_routed_attention{_SCHEMA}", _run_operator, _fake, *_ops.UNCAPTURED
)
# The compiler must not drop or reorder a collective.
_attend_in_order = _ops.define_ordered(f"model_ordered_attention{_SCHEMA}", _run_operator, _fake)


def _define_note(name: str, run: Callable[..., None]) -> Any:
    _ops.library.define(f"{name}(Tensor tag, SymInt[] shape, str kernel, str why) -> ()")
    _ops.library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fovea::{name}", lambda *_: None, lib=_ops.library)
    return torch.fx.node.has_side_effect(getattr(torch.ops.fovea, name).default)


_note = _define_note("model_note", _run_note)
_note_training = _define_note("model_training_note", _run_training_note)
