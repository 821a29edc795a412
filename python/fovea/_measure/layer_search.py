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

from fovea import Clustered, Config, Sage, Sol, accelerate
from fovea._measure.problem import Problem, accuracy
from fovea._pretrained.pipeline import Pipeline
from fovea.config import Override
from fovea.config._phases import Phases
from fovea.config._policy import Setting
from fovea.config._sections import PHASES
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime.choice import timed
from fovea.integrations._runtime.local import Local
from fovea.integrations._runtime.schedule import Schedule
from fovea.integrations._runtime.site import Site

EXACT = "exact"
#: The one phase of a model without an adapter, or a ControlNet. It gets no sparse setting.
ALL_STEPS = "all"
_TAUS = (0, 0.5, 1, 1.5, 2)
_DENSITIES = (0.05, 0.1, 0.15, 0.25, 0.35, 0.5)
_METHODS = {
    **{f"sol{tau}": Sol(tau, token_order="hilbert") for tau in _TAUS},
    **{f"clustered{density}": Clustered(density) for density in _DENSITIES},
}
_RECIPES = {EXACT: None, "8bit": Sage(), "8bit-fine": Sage(pv="16bit", k_block=4)}
SETTINGS = {
    **{name: Setting(quant, None, "fovea") for name, quant in _RECIPES.items()},
    **{
        name + suffix: Setting(quant, method, "fovea")
        for suffix, quant in (("", None), ("-8bit", Sage()))
        for name, method in _METHODS.items()
    },
}
#: The share of the bound that a choice may use, since other seeds give other errors.
MARGIN = 0.9
#: The most seeds on which the choices are checked.
_CHECKS = 3


@dataclass(frozen=True)
class Goal:
    max_error: float
    #: None for a model that can have no phases, and no sparse attention.
    phases: Phases | None
    rows: int

    def __post_init__(self) -> None:
        if not 0 < self.max_error < math.inf:
            raise ValueError(f"--max-error is {self.max_error}; use a number above 0, such as 0.05")
        if self.phases and (cutoff := self.phases.cutoff) is not None and not 0 < cutoff <= 1:
            raise ValueError(f"--cutoff is {cutoff}; use a timestep above 0 and at most 1")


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


def _layout(model: Schedule, problem: Problem) -> TokenLayout | None:
    """That of a call's keys, if it is known."""
    keys = problem.k.shape[1]
    layout = model.state.layout and model.state.layout._cut_to(keys)
    return layout if layout and layout.tokens == keys else None


@contextmanager
def observing(
    pipe: Any, config: Config, see: Callable[[Schedule, int, Problem], None]
) -> Iterator[list[Schedule]]:
    """Accelerates `pipe`, and shows `see` the layer and the inputs of each self-attention."""

    def relay(model: Schedule, site: Site, problem: Problem) -> None:
        if (layout := _layout(model, problem)) and layout.tokens == problem.q.shape[1]:
            problem = replace(problem, grid=layout.grid, sink=layout.sink)
        see(model, site.place.layer or 0, problem)

    with accelerate(pipe, config) as handle:
        models = [each.schedule for each in handle._transformers]
        for model in models:
            model.needs_grid = model.needs_conditions = True
            for site in model.every_site:
                site.observer = partial(relay, model) if site.place.role == "self" else None
        yield models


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

    def see(model: Schedule, layer: int, problem: Problem) -> None:
        cell = Cell(model.name, model.log.phase or ALL_STEPS, layer)
        sample, layout = problem.sample_rows(rows), _layout(model, problem)
        reference = problem.reference(sample)
        for name in names(cell):
            is_gridless = (method := SETTINGS[name].sparse) and not method._reads_tokens
            work = Local(problem, layout=layout._gridless if layout and is_gridless else layout)
            try:
                choice = work.choose(SETTINGS[name])
            except (NotImplementedError, ValueError):
                if name == EXACT:
                    raise
                continue
            out, timer = timed(partial(work.run, choice), problem.q.device)
            error = accuracy(out[:, sample], reference)[0] if out.isfinite().all() else math.inf
            del out
            entry = table[cell][name]
            entry.error = max(entry.error, math.inf if math.isnan(error) else error)
            entry.timers.append(timer)
            entry.densities.append(work.density(choice))

    with torch.no_grad(), observing(pipe, config, see):
        run()
    return dict(sorted(table.items()))


def fastest(table: Table, bound: float) -> dict[Cell, str]:
    """Exact attention needs no margin, and is what remains if nothing is within the bound."""
    # Only SOL's density depends on the layer. For another setting, all of its calls say how long.
    pooled = defaultdict(list)
    for cell, entries in table.items():
        for name, entry in entries.items():
            pooled[cell.transformer, name].append(entry.ms)

    def cost(cell: Cell, name: str) -> float:
        if isinstance(SETTINGS[name].sparse, Sol):
            return table[cell][name].ms
        return statistics.median(pooled[cell.transformer, name])

    return {
        cell: min(
            (name for name, e in entries.items() if name == EXACT or e.error <= MARGIN * bound),
            key=partial(cost, cell),
        )
        for cell, entries in table.items()
    }


def _parted(config: Config, phases: Phases, *overrides: Override) -> Config:
    steps = phases.dense_steps if phases.dense_steps or phases.cutoff is None else None
    return replace(
        config, dense_steps=steps, disabled_until_timestep=phases.cutoff, overrides=overrides
    )


def to_config(chosen: Mapping[Cell, str], phases: Phases | None, kernel: str = "auto") -> Config:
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
    if phases and overrides:
        return _parted(Config(kernel=kernel), phases, *overrides)
    return Config(kernel=kernel, overrides=overrides)


def search(pipeline: Pipeline, goal: Goal) -> tuple[Table, dict[Cell, str], Table]:
    """All that was measured, the choices, and their errors on another seed."""

    def names(chosen: Mapping[Cell, str], cell: Cell) -> list[str]:
        if chosen:
            return [chosen[cell]]
        is_dense = cell.phase == ALL_STEPS
        return [name for name, setting in SETTINGS.items() if not (is_dense and setting.sparse)]

    def generate(label: str, seed: int, chosen: Mapping[Cell, str]) -> Table:
        config = to_config(chosen, goal.phases, "fovea")
        if goal.phases:  # An override that changes nothing, so that each model knows its phase.
            config = _parted(config, goal.phases, *config.overrides, Override(phase=PHASES[0]))
        run = partial(pipeline.run, label, seed_offset=seed, output_type="latent")
        return measure(pipeline.pipe, run, config, goal.rows, partial(names, chosen))

    table = generate("measuring", 0, {})
    if not table:
        raise NotImplementedError(f"{pipeline.name} ran no self-attention that fovea could measure")
    for seed in range(1, _CHECKS + 1):
        chosen = fastest(table, goal.max_error)
        checked = generate("checking on another seed", seed, chosen)
        errors = {cell: checked[cell][name].error for cell, name in chosen.items() if name != EXACT}
        over = [cell for cell, error in errors.items() if error > goal.max_error]
        if not over:
            break
        for cell in over:
            table[cell][chosen[cell]].error = errors[cell]
    return table, chosen | dict.fromkeys(over, EXACT), checked
