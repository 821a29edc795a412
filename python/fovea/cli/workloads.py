"""The named shapes that `bench` times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fovea.cli.problem import Problem

#: How many keys, the last ones, the key-padding mask drops.
PADDING = 100


@dataclass(frozen=True)
class Workload:
    heads: int
    queries: int
    keys: int
    batch: int = 1
    head_dim: int = 128
    causal: bool = False

    def make(self, device: torch.device) -> Problem:
        """N(0,1) bfloat16 inputs, drawn on the device."""
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(
                (self.batch, tokens, self.heads, self.head_dim),
                dtype=torch.bfloat16,
                device=device,
                generator=generator,
            )
            for tokens in (self.queries, self.keys, self.keys)
        )
        return Problem(q, k, v, causal=self.causal)


WORKLOADS = {
    "flux": Workload(heads=24, queries=4608, keys=4608),
    "wan-short": Workload(heads=40, queries=10800, keys=10800),
    "wan-480p": Workload(heads=12, queries=32760, keys=32760),
    "wan-720p": Workload(heads=40, queries=75600, keys=75600),
    "wan-cross": Workload(heads=40, queries=75600, keys=512),
    "llm-causal": Workload(heads=32, queries=16384, keys=16384, batch=4, causal=True),
    "head-64": Workload(heads=32, queries=16384, keys=16384, head_dim=64),
}


def select(names: Sequence[str] | None, device: torch.device) -> dict[str, Workload]:
    if not names:
        # The others take from minutes to hours on a CPU.
        names = list(WORKLOADS) if device.type == "cuda" else ["flux"]
    for name in names:
        if name not in WORKLOADS:
            raise ValueError(f"WORKLOAD is {name!r}; use any of {', '.join(WORKLOADS)}")
    return {name: WORKLOADS[name] for name in names}


def padded(problem: Problem) -> Problem:
    """`problem` under a boolean [B,1,1,Sk] mask that drops the last `PADDING` keys."""
    batch, keys = problem.k.shape[:2]
    mask = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=problem.k.device)
    mask[..., -PADDING:] = False
    # So few keys barely move the result. Large values make a kernel that reads them fail its check.
    v = problem.v.clone()
    v[:, -PADDING:] = 1000
    return replace(problem, v=v, mask=mask)
