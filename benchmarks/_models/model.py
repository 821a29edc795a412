"""A transformer at its real width, with random weights, and the arguments of one forward."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import diffusers
import torch
from torch import Tensor

DTYPE = torch.bfloat16
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Scene:
    """What a forward's arguments are made from. New tensors are on the model's device."""

    config: Any
    grid: tuple[int, int, int]
    text: int

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    def noise(self, *shape: int) -> Tensor:
        """With a batch of one."""
        return torch.randn(1, *shape, dtype=DTYPE)


@dataclass(frozen=True)
class Model:
    label: str
    #: The class in diffusers.
    kind: str
    arguments: Callable[[Scene], Arguments]
    #: The settings that count its blocks, at their real values.
    stacks: dict[str, int]
    #: The frames, rows and columns of tokens.
    grid: tuple[int, int, int]
    text: int = 512
    #: What else differs from the class's defaults, and what differs from that in a dry run.
    settings: dict[str, Any] = field(default_factory=dict)
    tiny: dict[str, Any] = field(default_factory=lambda: {"num_attention_heads": 2})
    #: The settings that follow from the number of blocks.
    by_depth: Callable[[int], dict[str, Any]] = lambda layers: {}
    #: Whether there are checkpoints of it for VSA.
    takes_gates: bool = False

    @property
    def layers(self) -> int:
        return sum(self.stacks.values())

    def shrunk(self, layers: int | None, *, tiny: bool) -> "Model":
        """Two kinds of block keep their ratio, with at least one of each."""
        share = min(1, (layers or (2 if tiny else math.inf)) / self.layers)
        stacks = {name: max(1, round(share * count)) for name, count in self.stacks.items()}
        if not tiny:
            return replace(self, stacks=stacks)
        grid, settings = (min(self.grid[0], 3), 8, 12), self.settings | self.tiny
        label = f"Tiny {self.label}"
        return replace(self, label=label, stacks=stacks, grid=grid, text=16, settings=settings)

    def build(self, device: torch.device) -> tuple[Any, Arguments]:
        """With the types that `from_pretrained` gives. Each call gives the same values."""
        settings = self.settings | self.stacks | self.by_depth(self.layers)
        torch.manual_seed(0)
        torch.set_default_dtype(DTYPE)
        try:
            with device:
                module = getattr(diffusers, self.kind)(**settings)
        finally:
            torch.set_default_dtype(torch.float32)
        wide = set(module._keep_in_fp32_modules or ())
        for name, x in module.named_parameters():
            if wide & set(name.split(".")):
                x.data = x.data.float()
        # A table that was made with NumPy is still on the host.
        torch.nn.Module.to(module, device)
        with device:
            given = self.arguments(Scene(module.config, self.grid, self.text))
        return module.eval().requires_grad_(False), given
