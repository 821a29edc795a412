"""Checkpoints that were trained with VSA: the gate layers that diffusers drops as it loads one.

Gates that `accelerate` loads leave with it, unless the model has been trained with them. Those of
`add_gates` and `load_gates` are the model's.
"""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fovea._sparse import Method
from fovea.config._algorithms import read_sparse, spell_method
from fovea.config._values import within
from fovea.integrations._adapter import Adapter
from fovea.integrations._diffusers import RECORD, source_of, weight_of
from fovea.integrations._models._gate_files import Index, Search, Stored, read_tensor
from fovea.integrations._processor import Gate
from fovea.integrations._runtime.choice import Gates

_NAMES = ("to_gate_compress", "to_gate_fine")
#: The model's attribute that says that its gates stay.
_KEEPS = "fovea_keeps_gates"

Placed = dict[tuple[nn.Module, str], Gate]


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

    def released_method(self) -> Method:
        """That of a checkpoint that was not trained with fovea, and so has no `RECORD`."""
        raise NotImplementedError

    def is_trained_sparse(self) -> bool:
        return _KEEPS in vars(self.model) or self.stored_gates is not None

    def trained_method(self) -> Method:
        if (record := self.model.config.get(RECORD)) is None:
            return self.released_method()
        with within(f"the config.json of {self.name}: "):
            return read_gated(RECORD, record)

    def note_training(self, method: Method) -> None:
        if not self.attached_gates():
            return
        vars(self.model)[_KEEPS] = True
        if self.model.config.get(RECORD) != (record := spell_method(method)):
            self.model.register_to_config(**{RECORD: record})

    @property
    def attentions(self) -> list[Any]:
        return [getattr(each, self.self_attention) for each in getattr(self.model, self.blocks)]

    def attached_gates(self) -> Placed:
        places = ((attn, name) for name in _NAMES for attn in self.attentions)
        return {place: gate for place in places if (gate := getattr(*place, None)) is not None}

    def keep_gates(self, gates: Placed, method: Method) -> None:
        """Makes them the model's own, in the place of any that it has."""
        for attn, name in self.attached_gates():
            delattr(attn, name)
        for (attn, name), gate in gates.items():
            setattr(attn, name, gate)
        self.note_training(method)

    @torch.inference_mode(False)
    def zero_gates(self) -> Placed:
        """They add nothing to the output, until they are trained."""
        gates = {}
        for attn in self.attentions:
            gates[attn, _NAMES[0]] = gate = self.empty_gate(attn)
            empty = gate.state_dict().items()
            _fill(gate, attn, {part: torch.zeros_like(x, device="cpu") for part, x in empty})
        return gates

    def gate_tensors(self) -> dict[str, Tensor]:
        """Those of the attached gates, by their keys in a checkpoint."""
        layers = {attn: layer for layer, attn in enumerate(self.attentions)}
        return {
            f"{self.blocks}.{layers[attn]}.{self.self_attention}.{name}.{part}": weight_of(
                gate, part
            )
            for (attn, name), gate in self.attached_gates().items()
            for part in self.empty_gate(attn).state_dict()
        }

    def find_gates(self, path: Path, keys: Iterable[str]) -> Index:
        """Among the keys of a file. A gate is stored in its block, or in the block's attention."""
        holder = rf"{self.blocks}\.([0-9]{{1,4}})\.(?:{self.self_attention}\.)?"
        pattern = re.compile(rf"{holder}({'|'.join(_NAMES)})\.(weight|bias)")
        matches = filter(None, map(pattern.fullmatch, keys))
        return {(int(match[1]), match[2], match[3]): (path, match[0]) for match in matches}

    @functools.cached_property
    def stored_gates(self) -> Stored | None:
        name, _, attribute = self.fingerprint.rpartition(".")
        live = weight_of(self.model.get_submodule(name), attribute)
        search = Search(self.fingerprint, live, self.find_gates)
        return search.run(source_of(self.model), self.name, RECORD in self.model.config)

    def load_gates(self) -> Placed:
        if _KEEPS in vars(self.model):
            return self.attached_gates()
        return {} if self.stored_gates is None else self.read_gates(self.stored_gates.index)

    @torch.inference_mode(False)
    def read_gates(self, index: Index) -> Placed:
        return {
            (attn, name): self._read(index, layer, name, attn)
            for name in sorted({name for _, name, _ in index})
            for layer, attn in enumerate(self.attentions)
        }

    def _read(self, index: Index, layer: int, name: str, attn: Any) -> Gate:
        gate, state = self.empty_gate(attn), {}
        for part, expected in gate.state_dict().items():
            if (layer, name, part) not in index:
                raise ValueError(
                    f"the checkpoint has VSA gates, but no {self.blocks}.{layer}.{name}.{part}; "
                    "use a complete one"
                )
            path, key = index[layer, name, part]
            if (tensor := read_tensor(path, key)).shape != expected.shape:
                raise ValueError(
                    f"{path}: {key} is {list(tensor.shape)}; expected {list(expected.shape)}"
                )
            state[part] = tensor
        return _fill(gate, attn, state)


def read_gated(key: str, value: object) -> Method:
    """A method that takes gates, from what a config's `sparse` may be."""
    method = read_sparse(value, key=key)
    if not (isinstance(method, Method) and method._takes_gates):
        raise ValueError(f"{key} is {value!r:.80}, which takes no gates; use VSA")
    return method


def _fill(gate: Gate, attn: Any, state: dict[str, Tensor]) -> Gate:
    """With frozen weights, of the type and on the device of those of `attn`."""
    like = attn.norm_q.weight
    device = "cpu" if like.is_meta else like.device
    # A copy, since a file's tensor maps the file, which a later save may overwrite.
    placed = {part: x.to(device, like.dtype, copy=True) for part, x in state.items()}
    gate.requires_grad_(False).load_state_dict(placed, assign=True)
    return gate
