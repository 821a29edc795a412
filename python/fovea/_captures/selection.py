"""The `--layers` and `--heads` options."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from fovea._measure.problem import Problem
from fovea.config._values import spell_layers


class Selection:
    """A list such as "0,3-5". None selects every layer, or every head."""

    def __init__(self, text: str | None, noun: str = "layer") -> None:
        self.noun = noun
        self._given = f"--{noun}s is {text!r:.80}"
        self.spans = [] if text is None else [self._span(part) for part in text.split(",")]

    def _span(self, part: str) -> range:
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ValueError(f"{self._given}; use numbers and ranges, such as 0,3-5")
        return span

    def __contains__(self, number: int) -> bool:
        return not self.spans or any(number in span for span in self.spans)

    def ends_at(self, number: int) -> bool:
        return number == max((span[-1] for span in self.spans), default=None)

    def check(self, present: Collection[int]) -> None:
        """Refuses a selection that names a number not in `present`."""
        for span in self.spans:
            for number in span:
                if number not in present:
                    raise ValueError(
                        f"{self._given}, but there is no {self.noun} {number}; "
                        f"use any of {spell_layers(present)}"
                    )

    def numbers(self) -> list[int]:
        """Those named, in order. Call `check` first, since a range may be huge."""
        return sorted({number for span in self.spans for number in span})


def take_heads(
    problem: Problem, heads: Selection, numbers: Sequence[int] | None = None
) -> tuple[Problem, list[int]]:
    """The selected heads and their numbers in the model, where `problem` has those of `numbers`."""
    count = problem.q.shape[2]
    numbers = range(count) if numbers is None else numbers
    heads.check(set(numbers))
    kept = [index for index in range(count) if numbers[index] in heads]
    if len(kept) < count:
        # A part of a group cannot share its K and V evenly, so each head gets its own.
        shared = [index * problem.k.shape[2] // count for index in kept]
        k, v, mask = problem.k[:, :, shared], problem.v[:, :, shared], problem.mask
        if mask is not None and mask.dim() >= 3 and mask.shape[-3] > 1:
            mask = mask[..., kept, :, :]
        problem = replace(problem, q=problem.q[:, :, kept], k=k, v=v, mask=mask)
    return problem, [numbers[index] for index in kept]
