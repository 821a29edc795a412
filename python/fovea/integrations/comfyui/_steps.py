"""Which step of a generation a forward belongs to, from the sampler's sigmas."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

#: A sigma this near a step's own, as a share of the step before, is that one after rounding.
_TOLERANCE = 0.02
#: A model's schedule is searched at this many points.
_POINTS = 10_000


@dataclass(frozen=True)
class Stage:
    """One sampler's part of a generation, which several samplers may make in turn."""

    sigmas: Sequence[float]
    #: The steps that other samplers make.
    before: int = 0
    after: int = 0

    @classmethod
    def of(
        cls, sigmas: Sequence[float], sigma_at: Callable[[float], float], *, adds_noise: bool
    ) -> "Stage":
        """A sampler that adds no noise continues another, and one that leaves noise is continued.

        ComfyUI does not show their steps. They are taken to be as long as this sampler's, along the
        model's own schedule, `sigma_at`, which runs from noise at 0 to the result at 1. Nothing is
        remembered from the other sampler, since ComfyUI may take its result from a cache.
        """

        def progress(sigma: float) -> float:
            point = bisect.bisect_left(range(_POINTS), -sigma, key=lambda i: -sigma_at(i / _POINTS))
            return point / _POINTS

        first, last = progress(sigmas[0]), progress(sigmas[-1])
        if last <= first:  # An inversion, which runs towards noise.
            return cls(sigmas)
        pace = (len(sigmas) - 1) / (last - first)
        return cls(sigmas, 0 if adds_noise else round(first * pace), round((1 - last) * pace))

    @property
    def steps(self) -> int:
        """Those of the whole generation."""
        return self.before + len(self.sigmas) - 1 + self.after

    def step(self, sigma: float) -> int:
        """A sampler of higher order also calls the model between two steps' sigmas."""
        starts = itertools.pairwise(self.sigmas[:-1])
        return self.before + sum(sigma <= own + _TOLERANCE * (last - own) for last, own in starts)
