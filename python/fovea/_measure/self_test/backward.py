"""The cases of `fovea info --check` for the backward pass, which reuse those of attention."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fovea
from fovea import _launch
from fovea._attention import describe_attention
from fovea._measure import gradients
from fovea._measure.self_test.attention import DTYPES, Case, Sample

_HEAD_DIMS = (64, 128)
_VARIANTS = ("plain", "causal with key lengths", "VSA")


@dataclass(frozen=True)
class BackwardCase:
    forward: Case

    def __str__(self) -> str:
        return f"{self.forward}, backward"

    def make(self) -> "BackwardSample":
        sample = self.forward.make()
        q = sample.job.problem.q
        d_out = torch.randn(q.shape, generator=torch.Generator().manual_seed(1)).to(q.dtype)
        return BackwardSample(sample, d_out)


@dataclass
class BackwardSample:
    """A case's call and its output's gradient, on the host. It has one key head."""

    forward: Sample
    d_out: Tensor
    _answer: dict[str, Tensor] = field(default_factory=dict, init=False)

    def gradients(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        d_out = self.d_out.to(arguments["q"].device)
        return gradients.backward_pass(fovea.attention, arguments, d_out)()

    def answer(self, device: torch.device) -> dict[str, Tensor]:
        """In float64. A sparse one follows the blocks that `device` first chose."""
        if not self._answer:
            job, lengths = self.forward.job, self.forward.lengths
            there = {"q": job.problem.q.to(device), "k": job.problem.k.to(device)}
            self._answer = gradients.reference(job, self.d_out, 0, lengths, **there)
        return self._answer


def backward_kernel(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    return _launch.plan_backward(describe_attention(q, k, v, options)[0]).kernel


BACKWARD_CASES = [
    BackwardCase(Case(*each)) for each in itertools.product(DTYPES, _HEAD_DIMS, _VARIANTS)
]
