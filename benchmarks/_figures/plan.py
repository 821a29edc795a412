"""What is measured: the sections, their rows, and the sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fovea._measure import timing
from fovea._measure.jobs import Backend
from fovea._measure.workloads import SKIPPABLE, WORKLOADS, Workload

SECTIONS = (
    "dense",
    "inputs",
    "recipes",
    "sparse",
    "clustered",
    "skip",
    "sm80",
    "backward",
    "norm-rope",
    "host",
)

DENSE = ("wan-720p", "wan-480p", "wan-short", "flux", "llm-causal", "head-64", "wan-cross")
INPUTS = ("gauss", "video", "offset", "sink")
RECIPES = ("8bit", "int8-k4", "int8-k1", "fp8-k4", "int8-pv16")
SPARSE = ("wan-720p", "wan-short")
SPARSE_INPUTS = ("gauss", "video")
SPARSE_MODES = ("vsa", "vsa-8bit", "sol", "sol-8bit")
#: Workloads, and their densities.
CLUSTERED = {"wan-720p": 0.1, "wan-480p": 0.15, "long-video": 0.1}
CLUSTERED_MODES = ("8bit", "clustered", "clustered-8bit")
SKIP_INPUTS = ("gauss", SKIPPABLE)
SKIP_MODES = ("exact", "skip", "skip-8bit")
SM80 = ("fa2", "exact", "8bit", "vsa", "vsa-8bit")
#: Those that have a kernel of their own for desktop GPUs.
SM86 = ("exact", "8bit", "vsa-8bit")
#: Workloads, and their modes.
BACKWARD = (("flux", "exact"), ("wan-480p", "exact"), ("wan-480p", "vsa"), ("wan-720p", "vsa"))

#: How many query rows are checked against float64.
CHECKED_ROWS = 64
_TINY_GRID = (4, 8, 16)


@dataclass(frozen=True)
class Scale:
    """The real sizes and method, or those of a dry run."""

    tiny: bool

    @property
    def method(self) -> timing.Budget:
        return timing.Budget(0, 0, min_calls=1) if self.tiny else timing.SUSTAINED

    def fit(self, workload: Workload) -> Workload:
        if not self.tiny:
            return workload
        tokens, grid = math.prod(_TINY_GRID), workload.grid and _TINY_GRID
        return replace(workload, batch=1, heads=2, queries=tokens, keys=tokens, grid=grid)

    def workload(self, name: str) -> Workload:
        return self.fit(WORKLOADS[name])


@dataclass(frozen=True)
class Row:
    """A table's row of attention calls on one input."""

    section: str
    name: str
    workload: str
    input: str
    #: Names of modes and of rivals.
    columns: Sequence[str]
    backend: Backend = Backend.AUTO


def attention_rows(sections: Sequence[str], rivals: Sequence[str]) -> list[Row]:
    rows = [
        Row("dense", name, name, "gauss", ("cudnn", "exact", "8bit", *rivals)) for name in DENSE
    ]
    rows += [Row("inputs", kind, "wan-720p", kind, ("8bit",)) for kind in INPUTS]
    rows += [Row("recipes", mode, "wan-480p", "gauss", (mode,)) for mode in RECIPES]
    for name in SPARSE:
        rows += [
            Row("sparse", f"{name} gauss", name, "gauss", ("cudnn", *SPARSE_MODES)),
            Row("sparse", f"{name} video", name, "video", SPARSE_MODES),
        ]
    rows += [Row("clustered", name, name, "video", CLUSTERED_MODES) for name in CLUSTERED]
    rows += [Row("skip", kind, "wan-720p", kind, SKIP_MODES) for kind in SKIP_INPUTS]
    rows += [Row("sm80", mode, "wan-480p", "gauss", (mode,), Backend.SM80) for mode in SM80]
    rows += [
        Row("sm80", f"{each} sm86", "wan-480p", "gauss", (each,), Backend.SM86) for each in SM86
    ]
    return [row for row in rows if row.section in sections]
