"""Measuring each setting on each layer's own tensors, and choosing the fastest within an error."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from fovea import Config, Sage, Sol, accelerate
from fovea._measure.problem import Problem, accuracy
from fovea.config import Override
from fovea.config._policy import Setting
from fovea.config._sections import PHASES
from fovea.integrations._runtime.choice import choose
from fovea.integrations._runtime.race import timed
from fovea.integrations._runtime.site import Site
from fovea.integrations._runtime.transformer import Transformer

EXACT = "exact"
#: The one phase of a model whose timestep fovea cannot read.
ALL_STEPS = "all"
_TAUS = (0, 0.5, 1, 1.5, 2)
_RECIPES = {EXACT: None, "8bit": Sage(), "8bit-fine": Sage(pv="16bit", k_block=4)}
SETTINGS = {
    **{name: Setting(quant, None, "fovea") for name, quant in _RECIPES.items()},
    **{
        f"sol{tau}{suffix}": Setting(quant, Sol(tau, token_order="hilbert"), "fovea")
        for suffix, quant in (("", None), ("-8bit", Sage()))
        for tau in _TAUS
    },
}
#: The share of the bound that a choice may use, since other seeds give other errors.
MARGIN = 0.9


class Cell(NamedTuple):
    transformer: str
    phase: str
    layer: int


@dataclass
class Measurement:
    """One setting in one cell, over all of its steps."""

    error: float = 0.0
    timers: list[Callable[[], float]] = field(default_factory=list)
    densities: list[float] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return statistics.median(timer() for timer in self.timers)


Table = dict[Cell, dict[str, Measurement]]


@contextmanager
def observing(
    pipe: Any, config: Config, see: Callable[[Transformer, int, Problem], None]
) -> Iterator[list[Transformer]]:
    """Accelerates `pipe`, and shows `see` the layer and the inputs of each self-attention."""

    def relay(model: Transformer, site: Site, problem: Problem) -> None:
        if (layout := model.schedule.layout) is not None and layout.tokens == problem.q.shape[1]:
            problem = replace(problem, grid=layout.grid, sink=layout.sink)
        see(model, site.place.layer or 0, problem)

    with accelerate(pipe, config) as handle:
        for model in handle._transformers:
            model.schedule.needs_grid = True
            for site in model.every_site:
                site.observer = partial(relay, model) if site.place.role == "self" else None
        yield handle._transformers


def can_be_sparse(pipe: Any) -> bool:
    """Sparse attention and phases need an adapter, without which `accelerate` refuses them."""
    try:
        with accelerate(pipe, Config(sparse=Sol())):
            return True
    except NotImplementedError:
        return False


def measure(
    pipe: Any,
    run: Callable[[], object],
    config: Config,
    rows: int,
    names: Callable[[Cell], Sequence[str]],
) -> Table:
    """Generates under `config`, and tries the named settings at each call on the way."""
    table: Table = defaultdict(lambda: defaultdict(Measurement))

    def see(model: Transformer, layer: int, problem: Problem) -> None:
        phased = config.disabled_until_timestep is not None
        cell = Cell(model.name, (model.log.phase or PHASES[-1]) if phased else ALL_STEPS, layer)
        sample = problem.sample_rows(rows)
        reference = problem.reference(sample)
        for name in names(cell):
            try:
                choice = choose(SETTINGS[name], problem)
            except (NotImplementedError, ValueError):
                if name == EXACT:
                    raise
                continue
            out, timer = timed(partial(choice, problem), problem.q.device)
            error = accuracy(out[:, sample], reference)[0] if out.isfinite().all() else math.inf
            del out
            entry = table[cell][name]
            entry.error = max(entry.error, math.inf if math.isnan(error) else error)
            entry.timers.append(timer)
            entry.densities.append(choice.density(problem))

    with torch.no_grad(), observing(pipe, config, see):
        run()
    return dict(sorted(table.items()))


def fastest(table: Table, bound: float) -> dict[Cell, str]:
    """Exact attention needs no margin, and is what remains if nothing is within the bound."""
    # A dense kernel takes the same time in every layer, so all of its calls say how long.
    pooled = defaultdict(list)
    for cell, entries in table.items():
        for name, entry in entries.items():
            pooled[cell.transformer, name].append(entry.ms)

    def cost(cell: Cell, name: str) -> float:
        is_dense = SETTINGS[name].sparse is None
        return (
            statistics.median(pooled[cell.transformer, name]) if is_dense else table[cell][name].ms
        )

    return {
        cell: min(
            (name for name, e in entries.items() if name == EXACT or e.error <= MARGIN * bound),
            key=partial(cost, cell),
        )
        for cell, entries in table.items()
    }


def to_config(chosen: Mapping[Cell, str], cutoff: float | None, kernel: str = "auto") -> Config:
    """What is not chosen stays exact."""
    layers = defaultdict(list)
    for cell, name in chosen.items():
        if name != EXACT:
            layers[cell.transformer, cell.phase, name].append(cell.layer)
    overrides = [
        Override(
            transformer=transformer,
            layers=each,
            phase=None if phase == ALL_STEPS else phase,
            quant=SETTINGS[name].quant or "inherit",
            sparse=SETTINGS[name].sparse or "inherit",
        )
        for (transformer, phase, name), each in layers.items()
    ]
    return Config(
        disabled_until_timestep=cutoff if overrides else None, kernel=kernel, overrides=overrides
    )


def with_phases(config: Config, cutoff: float | None) -> Config:
    """The same settings, but every transformer knows its phase."""
    if cutoff is None:
        return config
    overrides = (*config.overrides, Override(phase=PHASES[0]))
    return replace(config, disabled_until_timestep=cutoff, overrides=overrides)
