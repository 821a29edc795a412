"""A call whose queries and keys are all on this rank."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from fovea import _torch
from fovea._measure.problem import Problem
from fovea.config._policy import Setting
from fovea.integrations._runtime import guard, masks
from fovea.integrations._runtime.choice import Choice, Extras, choose
from fovea.integrations._runtime.guarded import Caller, Work, attend
from fovea.integrations._runtime.log import Entry
from fovea.tuning import Candidate


class Local(Work):
    def __init__(self, problem: Problem, extras: Extras) -> None:
        self.problem, self.extras = problem, extras
        q, k, mask = problem.q, problem.k, problem.mask
        self.device, self.queries = q.device, q.shape[1]
        form = None if mask is None else (mask.shape, mask.stride(), mask.dtype)
        tokens = (problem.causal, problem.grid, problem.sink)
        others = (extras.host and extras.host.name, extras.pattern and extras.pattern.block_size)
        self.kind = (q.shape, k.shape, q.dtype, q.device, form, tokens, others)

    def entry(self, caller: Caller, setting: Setting, *, must_be_exact: bool) -> Entry:
        q, k, limits, extras = self.problem.q, self.problem.k, caller.limits, self.extras
        # SageAttention's scores are 8-bit too.
        if must_be_exact and extras.host and "sage" in extras.host.name:
            extras = extras._replace(host=None)
        choice = choose(setting, self.problem, extras, may_be_dense=bool(limits.sparse))
        shape = (q.shape[0], q.shape[1], k.shape[1], q.shape[2], q.shape[3])
        return Entry(caller.place.role, caller.log.phase, shape, choice, limits)

    def run(self, choice: Choice) -> Tensor:
        return choice(self.problem, self.extras)

    def density(self, choice: Choice) -> float:
        return choice.density(self.problem, self.extras)

    def sample(self, turn: int) -> tuple[slice, Callable[..., Tensor]]:
        rows = guard.sample(self.queries, turn)
        part = guard.part(self.problem, rows).arguments
        return rows, lambda quant: Candidate("auto", quant)(**part)


def attend_locally(caller: Caller, problem: Problem, extras: Extras) -> Tensor:
    """Under a key mask, if that is what the model's mask spells out for most of the queries."""
    work, setting = Local(problem, extras), caller.setting
    if (
        setting.kernel == "sdpa"
        or setting.sparse is not None
        or not (masks.may_split(problem) and _torch.can_wait())
        or (caller.key, work.kind) in caller.log.whole_masks
    ):
        return attend(caller, work)
    if (split := masks.split(problem)) is None:
        caller.log.whole_masks.add((caller.key, work.kind))
        return attend(caller, work)
    out = attend(caller.noting("as a key mask"), Local(split.most, extras))
    if len(split.odd):
        odd = replace(problem, q=problem.q[:, split.odd])
        odd = replace(odd, mask=guard.mask_rows(problem.mask, split.odd))
        exact = Candidate("auto" if setting.kernel == "fovea" else None)
        out[:, split.odd] = exact(**odd.arguments)
    return out
