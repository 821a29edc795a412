"""One place in a model where attention is called.

The compiler sees only a site's `key`, which spells its role and setting and names no layer, step or
model. So blocks that are set alike share one graph, and a change of phase picks another graph. The
kernel is chosen inside the operator, where the autotuner can run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fovea import _launch, _ops
from fovea._problem import Grid, Problem, Span
from fovea._sparse import Vsa
from fovea.config._policy import Place, Setting
from fovea.integrations._choice import choose
from fovea.integrations._log import Entry, Log, current

Gates = tuple[Tensor | None, Tensor | None]
NO_GATES: Gates = (None, None)
#: Each rank's share of a sequence.
Lengths = tuple[int, ...]


class Layout(NamedTuple):
    """The tokens of a forward's main self-attention."""

    tokens: int
    grid: Grid | None = None
    sink: Span | None = None


@dataclass(frozen=True)
class Spec:
    role: str
    setting: Setting
    #: Whether the setting depends on what the model's hook reads.
    is_scheduled: bool


SPECS: dict[str, Spec] = {}
# For blocks that are called on their own.
_STRAY = Log("")


class Site:
    def __init__(self, place: Place) -> None:
        self.place = place
        #: Sees each call's inputs, outside compiled code.
        self.observer: Callable[[Site, Problem], None] | None = None
        #: Of the queries and of the keys, if they are sharded.
        self.shards: tuple[Lengths, Lengths] | None = None
        self.assign(Setting(), "", None, is_scheduled=False)

    def assign(
        self, setting: Setting, note: str, layout: Layout | None, *, is_scheduled: bool
    ) -> None:
        spec = Spec(self.place.role, setting, is_scheduled)
        self.key, self.note, self.setting = repr(spec), note, setting
        SPECS[self.key] = spec
        self.is_gated = isinstance(setting.sparse, Vsa)
        # A dense site's graph must not depend on the grid.
        used = layout is not None and setting.sparse is not None
        self.grid, self.sink = (layout.grid, layout.sink) if layout and used else (None, None)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        gates: Gates = NO_GATES,
        scale: float | None = None,
        causal: bool = False,
    ) -> Tensor:
        """Takes and returns [B,S,H,D]."""
        # Under autocast a norm leaves Q and K in fp32.
        q, k = q.to(v.dtype), k.to(v.dtype)
        arguments = (q, k, v, mask, *gates, self.key, self.grid, self.sink, scale, causal)
        if torch.compiler.is_compiling():
            out: Tensor = _attend(*arguments)
            return out
        if self.observer is not None:
            self.observer(self, Problem(q, k, v, mask, scale, causal))
        return _run(*arguments, self)


def _run(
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
    site: Site | None = None,
) -> Tensor:
    sides, span = to_tokens(grid, sink)
    problem = Problem(q, k, v, mask, scale, causal, sides, span)
    form = None if mask is None else (mask.shape, mask.stride(), mask.dtype)
    log = active_log(key)
    kind = (log.phase, key, q.shape, k.shape, q.dtype, q.device, form, causal, sides, span)
    if (entry := log.entries.get(kind)) is None:
        spec = SPECS[key]
        choice = choose(spec.setting, problem)
        shape = (q.shape[0], q.shape[1], k.shape[1], q.shape[2], q.shape[3])
        entry = Entry(spec.role, log.phase, shape, q.device, choice)
        log.entries[kind] = entry
    credit(entry, log, key, site)
    return entry.run(problem, (gate, fine_gate))


def to_tokens(
    grid: Sequence[int] | None, sink: Sequence[int] | None
) -> tuple[Grid | None, Span | None]:
    """An operator gets lists."""
    sides = None if grid is None else (grid[0], grid[1], grid[2])
    return sides, None if sink is None else (sink[0], sink[1])


def active_log(key: str) -> Log:
    if current.log is None and SPECS[key].is_scheduled:
        raise RuntimeError(
            "this config depends on the timestep or the tokens, which are read when the "
            "transformer is called; use transformer(...), not its forward method or a block. "
            "Gradient checkpointing calls blocks too, but fovea has no backward pass"
        )
    return current.log or _STRAY


def credit(entry: Entry, log: Log, key: str, site: Site | None) -> None:
    """Adds the layers and notes that a call stands for."""
    if site is not None:
        entry.notes.add(site.note)
        if site.place.layer is not None:
            entry.layers.add(site.place.layer)
    elif key in log.planned:
        entry.layers |= log.planned[key][0]
        entry.notes |= log.planned[key][1]


_attend = _ops._define(
    "model_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? gate, Tensor? fine_gate,"
    " str key, SymInt[]? grid, SymInt[]? sink, float? scale, bool causal) -> Tensor",
    lambda q, *rest: _run(q, *rest).to(q.dtype).contiguous(),
    lambda q, *rest: _launch.empty_output(q, None),
)
