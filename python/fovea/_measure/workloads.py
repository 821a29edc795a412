"""The named shapes that `bench` times, their inputs, and the sparse modes' settings on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from fovea._measure import synthetic
from fovea._measure.modes import EXACT, Mode, Settings
from fovea._measure.problem import Grid, Problem

#: How many keys, the last ones, the key-padding mask drops.
PADDING = 100

#: The input on which skip-softmax skips three tiles of keys in four.
SKIPPABLE = "skippable"
_SKIP_TILE = 128
#: How far those tiles score below the others. The threshold lies halfway, beyond the noise.
_SKIP_GAP = 8.0
#: Skips nothing on noise, but is above zero so that the kernel tests every tile.
_TINY_FACTOR = 1e-3
#: The deviation of the channels' offsets in V. The first is as in a trained video encoder.
_OFFSETS = {"offset": 0.3, "sink": 1.0}
#: How far the sink scores above the other keys, and its value's size beside theirs.
_SINK_LEAD, _SINK_SIZE = 11.0, 0.01


class Input(str, Enum):
    GAUSS = "gauss"
    VIDEO = "video"
    OFFSET = "offset"
    SINK = "sink"


@dataclass(frozen=True)
class Workload:
    heads: int
    queries: int
    keys: int
    batch: int = 1
    head_dim: int = 128
    causal: bool = False
    grid: Grid | None = None
    vsa_sparsity: float = 0.9

    def make(self, kind: str, device: torch.device) -> Problem:
        """An `Input` or `SKIPPABLE`, in bfloat16, drawn on the device."""
        if kind == Input.VIDEO:
            assert self.grid
            q, k, v = synthetic.make("video", self.grid, self.heads, self.head_dim, device=device)
        else:
            q, k, v = self._noise([self.queries, self.keys, self.keys], device, seed=0)
        if kind in _OFFSETS:
            v += _OFFSETS[kind] * self._noise([1], device, seed=2)[0]
        if kind == Input.SINK:
            q[..., 0], k[..., 0], k[:, 0] = 4, 0, 0
            k[:, 0, :, 0] = _SINK_LEAD * math.sqrt(self.head_dim) / 4
            v[:, 0] *= _SINK_SIZE
        if kind == SKIPPABLE:
            size = math.sqrt(_SKIP_GAP * math.sqrt(self.head_dim))
            low = torch.arange(self.keys, device=device) // _SKIP_TILE % 4 != 0
            q[..., 0] = size
            k[..., 0] = -size * low[:, None]
        return Problem(q, k, v, causal=self.causal, grid=self.grid)

    def settings(self, kind: str, device: torch.device, modes: Sequence[Mode]) -> Settings:
        factor = self.keys * math.exp(-_SKIP_GAP / 2) if kind == SKIPPABLE else _TINY_FACTOR
        gates = {}
        if self.grid and any(each and each._takes_gates for each in map(Mode.method, modes)):
            gates["gate"], gates["fine_gate"] = self._noise([self.queries] * 2, device, seed=1)
        return Settings(self.vsa_sparsity, skip_factor=factor, gates=gates)

    def _noise(self, lengths: Sequence[int], device: torch.device, seed: int) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        shapes = [(self.batch, tokens, self.heads, self.head_dim) for tokens in lengths]
        draw = partial(torch.randn, dtype=torch.bfloat16, device=device, generator=generator)
        return list(map(draw, shapes))


WORKLOADS = {
    "flux": Workload(heads=24, queries=4608, keys=4608),
    "wan-short": Workload(
        heads=40, queries=10800, keys=10800, grid=(3, 45, 80), vsa_sparsity=0.875
    ),
    "wan-480p": Workload(heads=12, queries=32760, keys=32760, grid=(21, 30, 52)),
    "wan-720p": Workload(heads=40, queries=75600, keys=75600, grid=(21, 45, 80)),
    "wan-cross": Workload(heads=40, queries=75600, keys=512),
    "llm-causal": Workload(heads=32, queries=16384, keys=16384, batch=4, causal=True),
    "head-64": Workload(heads=32, queries=16384, keys=16384, head_dim=64),
    "long-video": Workload(heads=56, queries=200000, keys=200000, grid=(50, 50, 80)),
    "cpu-video": Workload(heads=2, queries=16384, keys=16384, grid=(16, 32, 32)),
}


def select(
    names: Sequence[str] | None, device: torch.device, *, needs_grid: bool
) -> dict[str, Workload]:
    gridded = [name for name, workload in WORKLOADS.items() if workload.grid]
    if not names and device.type == "cuda":
        by_name = ("long-video", "cpu-video")
        names = [name for name in (gridded if needs_grid else WORKLOADS) if name not in by_name]
    elif not names:
        # The others take from minutes to hours on a CPU.
        names = ["cpu-video" if needs_grid else "flux"]
    for name in names:
        if name not in WORKLOADS:
            raise ValueError(f"WORKLOAD is {name!r}; use any of {', '.join(WORKLOADS)}")
    return {name: WORKLOADS[name] for name in names}


def modes_by_input(chosen: Sequence[Mode], inputs: Sequence[Input]) -> dict[str, list[Mode]]:
    """Skip-softmax has two inputs of its own, and is timed beside the exact call on both."""
    skipping = [mode for mode in chosen if mode.router == "skip"]
    others = [mode for mode in chosen if mode not in skipping]
    plan = {kind.value: others for kind in inputs if others}
    if skipping:
        for kind in (Input.GAUSS.value, SKIPPABLE):
            plan[kind] = list(dict.fromkeys([EXACT, *plan.get(kind, []), *skipping]))
    return plan


def padded(problem: Problem) -> Problem:
    """`problem` under a boolean [B,1,1,Sk] mask that drops the last `PADDING` keys."""
    batch, keys = problem.k.shape[:2]
    mask = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=problem.k.device)
    mask[..., -PADDING:] = False
    # So few keys barely move the result. Large values make a kernel that reads them fail its check.
    v = problem.v.clone()
    v[:, -PADDING:] = 1000
    return replace(problem, v=v, mask=mask)
