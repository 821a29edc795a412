"""The accuracy guard: what is approximate is compared with exact attention on a few real rows."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fovea._measure.problem import Problem, hide
from fovea.config._policy import Limits, Setting

#: A head's error on noise varies by about 2% between samples of this many rows.
ROWS = 128
#: Heads with fewer rows are judged over the whole batch, or chance would condemn one of many.
_FEW_ROWS = 32
#: Calls from one check to the next. They are odd, so that both branches of guidance get a turn.
_GAPS = (9, 27, 81)
#: A sparse method is made denser by a multiple of this many halvings of its error.
_LEAST_HALVING = 0.5


class Errors(NamedTuple):
    """Those of the worst head. Each is 0 if it was not measured."""

    quant: float = 0.0
    #: With that of the 8 bits, if the call has both.
    sparse: float = 0.0


@dataclass
class Watch:
    """What the guard knows of one call site in one phase. A remedy is never taken back."""

    #: The errors that were past their limits, and by how many halvings the method is denser.
    excess: Errors = Errors()  # noqa: RUF009 (it is a tuple)
    halvings: float = 0.0
    checks: int = 0
    _calls_left: int = 0
    #: The checks that had nothing to measure, since exact attention gave only zeros or NaN.
    _blanks: int = 0
    #: The kinds of call that graph capture may run as they are set.
    trusted: set[Hashable] = field(default_factory=set)

    def remedy(self, setting: Setting) -> Setting:
        if self.excess.quant:
            setting = replace(setting, quant=None)
        if self.halvings and setting.sparse is not None:
            setting = replace(setting, sparse=setting.sparse._denser(self.halvings))
        return setting

    def is_due(self, shape: Hashable) -> bool:
        """Counts a call."""
        self._calls_left -= 1
        return self._calls_left <= 0 or shape not in self.trusted

    def passes(self, errors: Errors, limits: Limits, shape: Hashable) -> bool:
        """If not, `remedy` now gives more, and the next call is due too."""
        self._calls_left = 0
        if limits.quant and errors.quant > limits.quant:
            self.excess = self.excess._replace(quant=errors.quant)
        elif limits.sparse and errors.sparse > limits.sparse:
            self.excess = self.excess._replace(sparse=max(self.excess.sparse, errors.sparse))
            # A try costs a whole call, so this skips those that are bound to fail.
            halvings = math.log2(min(errors.sparse / limits.sparse, 2**10))
            self.halvings += _LEAST_HALVING * math.ceil(halvings / _LEAST_HALVING)
        else:
            if any(errors):
                self._calls_left = _GAPS[min(self.checks, len(_GAPS) - 1)]
                self.checks += 1
            else:
                self._blanks += 1
                self._calls_left = min(self._blanks, _GAPS[-1])
            self.trusted.add(shape)
            return True
        return False


def safe(setting: Setting, limits: Limits) -> Setting:
    """Without all that would need a check."""
    setting = replace(setting, quant=None) if limits.quant else setting
    return replace(setting, sparse=None) if limits.sparse else setting


def sample(queries: int, turn: int, count: int = ROWS) -> slice:
    """At least `count` rows, spread over all. Each turn has others."""
    # An even step could keep to a few columns of the grid.
    step = max((queries // count - 1) | 1, 1)
    return slice(turn * 37 % step, queries, step)


def mask_rows(mask: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return mask if mask is None or mask.dim() < 2 or mask.shape[-2] == 1 else mask[..., rows, :]


def part(problem: Problem, rows: slice | Tensor) -> Problem:
    """The same attention for some of the queries."""
    mask = mask_rows(problem.mask, rows)
    if problem.causal:
        visible = problem.visible(torch.arange(problem.q.shape[1], device=problem.q.device)[rows])
        mask = visible if mask is None else hide(mask, ~visible)
    return Problem(problem.q[:, rows].contiguous(), problem.k, problem.v, mask, problem.scale)


def worst_heads(
    outs: Sequence[Tensor], exact: Tensor, rows: int, add_ranks: Callable[[Tensor], Tensor]
) -> list[float]:
    """The relative error of each of `outs`, [B,rows,H,D], in its worst head. It waits for them.

    Overall error would hide one bad head among many, and the more so if its values are small.
    """
    # NaN that exact attention gives too comes from the inputs, and is no fault of the kernel's.
    terms = torch.stack((exact, *outs)).float().masked_fill_(~exact.isfinite(), 0)
    terms[1:] -= terms[0]
    squares = add_ranks(terms.square_().sum((2, 4))).cpu()
    if rows < _FEW_ROWS:
        squares = squares.sum(1, keepdim=True)
    ratios = torch.where(squares[1:] == 0, 0, squares[1:] / squares[0]).sqrt()
    worst: list[float] = ratios.nan_to_num(math.inf, math.inf).amax((1, 2)).tolist()
    return worst
