"""Checkpoints that were trained with VSA: the gate layers that diffusers drops as it loads one."""

import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fovea.integrations._adapter import Adapter
from fovea.integrations._diffusers import source_of, weight_of
from fovea.integrations._processor import Gate
from fovea.integrations._runtime.choice import Gates

_NAMES = ("to_gate_compress", "to_gate_fine")


class Stored(NamedTuple):
    """The gates in the files that a model came from."""

    folder: Path
    #: The file and key of each (layer, gate, part).
    index: dict[tuple[int, str, str], tuple[Path, str]]


def gates_of(attn: Any, x: Tensor, head_dim: int) -> Gates:
    layers = (getattr(attn, name, None) for name in _NAMES)
    coarse, fine = (None if g is None else g(x).unflatten(-1, (-1, head_dim)) for g in layers)
    return coarse, fine


class GatedAdapter(Adapter):
    """The part of an adapter that finds and loads the gates."""

    #: The names of the list of blocks, and of a block's self-attention.
    blocks: ClassVar[str]
    self_attention: ClassVar[str]
    #: A small weight that differs in every checkpoint, and that no LoRA or quantiser touches.
    fingerprint: ClassVar[str]

    def empty_gate(self, attn: Any) -> Gate:
        """A gate of this attention module, on the meta device."""
        raise NotImplementedError

    def is_trained_sparse(self) -> bool:
        return self.stored_gates is not None

    @functools.cached_property
    def stored_gates(self) -> Stored | None:
        """It reads little but the files' headers."""
        # A gate is stored in its block, or in the block's attention.
        holder = rf"{self.blocks}\.([0-9]{{1,4}})\.(?:{self.self_attention}\.)?"
        pattern = re.compile(rf"{holder}({'|'.join(_NAMES)})\.(weight|bias)")
        name, _, attribute = self.fingerprint.rpartition(".")
        owner, unverified = self.model.get_submodule(name), None
        for folder in _folders(source_of(self.model), self.name):
            found, fingerprint = Stored(folder, {}), None
            # The shortest names first, since a variant such as fp16 adds to them.
            for path in sorted(folder.glob("*.safetensors"), key=lambda p: (len(p.name), p)):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no dict)
                        if match := pattern.fullmatch(key):
                            found.index.setdefault((int(match[1]), match[2], match[3]), (path, key))
                        elif key == self.fingerprint and fingerprint is None:
                            fingerprint = file.get_tensor(key)
            if fingerprint is not None and _is_same(weight_of(owner, attribute), fingerprint):
                return found if found.index else None
            unverified = unverified or (folder if found.index else None)
        if unverified:
            message = f"the VSA gates in {unverified} are not used: the model has other weights"
            warnings.warn(message, stacklevel=2)
        return None

    def load_gates(self) -> dict[tuple[nn.Module, str], Gate]:
        if (stored := self.stored_gates) is None:
            return {}
        attentions = [
            getattr(block, self.self_attention) for block in getattr(self.model, self.blocks)
        ]
        return {
            (attn, name): self._load(stored, layer, name, attn)
            for name in sorted({name for _, name, _ in stored.index})
            for layer, attn in enumerate(attentions)
        }

    def _load(self, stored: Stored, layer: int, name: str, attn: Any) -> Gate:
        gate, like, state = self.empty_gate(attn), attn.norm_q.weight, {}
        for part, expected in gate.state_dict().items():
            if (layer, name, part) not in stored.index:
                raise ValueError(
                    f"the checkpoint has VSA gates, but no {self.blocks}.{layer}.{name}.{part}; "
                    "use a complete one"
                )
            path, key = stored.index[layer, name, part]
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(key)
            if tensor.shape != expected.shape:
                raise ValueError(
                    f"{path}: {key} is {list(tensor.shape)}; expected {list(expected.shape)}"
                )
            state[part] = tensor.to("cpu" if like.is_meta else like.device, like.dtype)
        gate.requires_grad_(False).load_state_dict(state, assign=True)
        return gate


def _folders(source: str, component: str) -> Iterator[Path]:
    """diffusers does not record the subfolder that a model came from, so each is a guess."""
    if not source:
        return
    for subfolder in dict.fromkeys(
        ("", component, "transformer", "transformer_2", "transformer_ref")
    ):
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
