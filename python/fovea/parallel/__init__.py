"""Attention over a sequence that is sharded across the ranks of torch.distributed."""

from fovea.parallel._attention import Plan, attention, explain
from fovea.parallel._mesh import Mesh

__all__ = ["Mesh", "Plan", "attention", "explain"]
