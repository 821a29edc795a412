"""Wans that were trained with VSA: their sparsity, and the gate layers that diffusers drops."""

import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fovea._sparse import Vsa
from fovea.integrations._adapter import Adapter
from fovea.integrations._diffusers import source_of, weight_of
from fovea.integrations._processor import Gate
from fovea.integrations._runtime.choice import Gates

_NAMES = ("to_gate_compress", "to_gate_fine")
# A model that is saved while accelerated has them under attn1.
_KEY = re.compile(rf"blocks\.([0-9]{{1,4}})\.(?:attn1\.)?({'|'.join(_NAMES)})\.(weight|bias)")
# Small, and different in every checkpoint. No LoRA or quantiser touches it.
_FINGERPRINT = "scale_shift_table"
# FastVideo's checkpoints do not record the sparsity that they were trained with. These are each
# size's heads and layers, and that sparsity.
_SIZES = {"1.3B": ((12, 30), 0.8), "5B": ((24, 30), 0.8), "14B": ((40, 40), 0.9)}

#: The file and key of each (layer, gate, part).
Index = dict[tuple[int, str, str], tuple[Path, str]]


def apply(attn: Any, x: Tensor, head_dim: int) -> Gates:
    layers = (getattr(attn, name, None) for name in _NAMES)
    coarse, fine = (None if g is None else g(x).unflatten(-1, (-1, head_dim)) for g in layers)
    return coarse, fine


class GatedAdapter(Adapter):
    """The part of Wan's adapter that is about such checkpoints."""

    def is_trained_sparse(self) -> bool:
        return bool(self._index)

    def trained_method(self) -> Vsa:
        config, source = self.model.config, source_of(self.model)
        size = (config.num_attention_heads, config.num_layers)
        for name, (known, sparsity) in _SIZES.items():
            if size == known or re.search(rf"(?i)FastWan[^/]*-{re.escape(name)}", source):
                return Vsa(sparsity)
        raise ValueError(
            f"{self.name} has VSA gates, but is no FastWan 1.3B, 5B or 14B; give the sparsity "
            "that it was trained with, as in sparse: {algorithm: vsa, sparsity: 0.8}"
        )

    @functools.cached_property
    def _index(self) -> Index:
        """The gates in the files that the model came from. It reads little but their headers."""
        unverified = None
        for folder in _folders(source_of(self.model), self.name):
            index: Index = {}
            stored = None
            # The shortest names first, since a variant such as fp16 adds to them.
            for path in sorted(folder.glob("*.safetensors"), key=lambda p: (len(p.name), p)):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no dict)
                        if match := _KEY.fullmatch(key):
                            index.setdefault((int(match[1]), match[2], match[3]), (path, key))
                        elif key == _FINGERPRINT and stored is None:
                            stored = file.get_tensor(key)
            if stored is not None and _is_same(weight_of(self.model, _FINGERPRINT), stored):
                return index
            unverified = unverified or (folder if index else None)
        if unverified:
            message = f"the VSA gates in {unverified} are not used: the model has other weights"
            warnings.warn(message, stacklevel=2)
        return {}

    def load_gates(self) -> dict[tuple[nn.Module, str], Gate]:
        return {
            (block.attn1, name): _load(self._index, layer, name, block.attn1)
            for name in sorted({name for _, name, _ in self._index})
            for layer, block in enumerate(self.model.blocks)
        }


def _folders(source: str, component: str) -> Iterator[Path]:
    """diffusers does not record the subfolder that a model came from, so each is a guess."""
    if not source:
        return
    for subfolder in dict.fromkeys(("", component, "transformer", "transformer_2")):
        if Path(source).is_dir():
            yield Path(source, subfolder)
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(source, str(Path(subfolder, "config.json")))
            if isinstance(cached, str):
                yield Path(cached).parent


def _is_same(live: Tensor, stored: Tensor) -> bool:
    if live.is_meta or live.shape != stored.shape:
        return False
    return torch.allclose(live.float().cpu(), stored.float(), rtol=0.01, atol=1e-6)


def _load(index: Index, layer: int, name: str, attn: Any) -> Gate:
    width, like = attn.inner_dim, attn.norm_q.weight
    state = {}
    for part, shape in (("weight", [width, width]), ("bias", [width])):
        if (layer, name, part) not in index:
            raise ValueError(
                f"the checkpoint has VSA gates, but no blocks.{layer}.{name}.{part}; "
                "use a complete one"
            )
        path, key = index[layer, name, part]
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(key)
        if list(tensor.shape) != shape:
            raise ValueError(f"{path}: {key} is {list(tensor.shape)}; expected {shape}")
        state[part] = tensor.to("cpu" if like.is_meta else like.device, like.dtype)
    gate = Gate(width, width, device="meta").requires_grad_(False)
    gate.load_state_dict(state, assign=True)
    return gate
