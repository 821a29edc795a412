"""The configs that can be measured, and putting one on a model."""

import argparse
import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import fovea
from _models.model import DTYPE, Model
from fovea import Config
from fovea._pretrained import weights
from fovea.integrations import Handle
from fovea.integrations._registry import adapter_for

STOCK = "stock"
CONFIGS = {
    STOCK: None,
    "exact": Config("exact"),
    "8bit": Config("8bit"),
    "fast": Config("fast"),
    # Random weights attend evenly, so the guard would make "fast" dense.
    "fast-sparse": Config("fast", max_quant_error=False, max_sparse_error=False),
    # These are sparse in every layer and step. VSA has random gates.
    "clustered": Config("8bit", sparse=fovea.Clustered()),
    "sol": Config("8bit", sparse=fovea.Sol()),
    "vsa": Config("8bit", sparse=fovea.Vsa(0.9)),
}


@dataclass(frozen=True)
class Setup:
    """A config by its name, as in "clustered:0.1+fp8"."""

    name: str
    config: Config | None = None
    #: Whether torchao has the linear layers in FP8.
    fp8: bool = False

    @classmethod
    def parse(cls, name: str) -> "Setup":
        match = re.fullmatch(r"(clustered:(0?\.[0-9]*[1-9][0-9]*)|[\w-]+)(\+fp8)?", name)
        if not match or not (match[2] or match[1] in CONFIGS):
            raise argparse.ArgumentTypeError(
                f"{name!r} is no config; use one of {', '.join(CONFIGS)} or clustered:DENSITY, "
                "with +fp8 or without"
            )
        if match[2]:
            return cls(
                name, Config("8bit", sparse=fovea.Clustered(float(match[2]))), bool(match[3])
            )
        return cls(name, CONFIGS[match[1]], bool(match[3]))

    @property
    def is_gated(self) -> bool:
        return self.config is not None and isinstance(self.config.sparse, fovea.Vsa)

    @property
    def least_cosine(self) -> float:
        """With stock's output. Sparse attention on random weights has no such bound."""
        if self.config is not None and self.config.sparse is not None:
            return -1
        return 0.99 if self.fp8 else 0.999

    def fits(self, model: Model) -> bool:
        return model.takes_gates or not self.is_gated

    def prepare(self, module: Any) -> int:
        """Changes the model's layers. Returns the bytes of the gates that it adds."""
        if self.fp8:
            weights.quantize(module, None)
        return _add_gates(module) if self.is_gated else 0

    def applied(self, target: Any, *, to_any_length: bool) -> AbstractContextManager[Handle | None]:
        """A dry run has so few tokens that `fast` would leave them dense."""
        if (config := self.config) is None:
            return nullcontext()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sparse is vsa, but no VSA gates")
            is_lifted = to_any_length and config.sparse == "auto"
            return fovea.accelerate(target, replace(config, min_tokens=0) if is_lifted else config)


def _add_gates(module: Any) -> int:
    adapter: Any = adapter_for(module, "transformer")
    total = 0
    for block in getattr(module, adapter.blocks):
        attn = getattr(block, adapter.self_attention)
        gate = attn.to_gate_compress = adapter.empty_gate(attn).to(DTYPE)
        gate.to_empty(device=module.device).requires_grad_(False).reset_parameters()
        total += sum(x.nbytes for x in gate.parameters())
    return total
