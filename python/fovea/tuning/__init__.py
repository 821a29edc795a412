"""Finding the fastest way to compute a shape of dense attention, and remembering it.

`fovea.attention` never reads these choices.
"""

from fovea.tuning._cache import cache_folder, lookup
from fovea.tuning._candidates import Candidate, Trial
from fovea.tuning._shape import Shape
from fovea.tuning._tune import Result, can_tune, tune

__all__ = ["Candidate", "Result", "Shape", "Trial", "cache_folder", "can_tune", "lookup", "tune"]
