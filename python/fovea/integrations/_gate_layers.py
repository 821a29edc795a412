"""Adding VSA's gate layers to a model that is to be trained, and keeping them in a file."""

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from fovea import _torch
from fovea._checks import check_type
from fovea._files import check_readable, replacing
from fovea._sparse import Vsa
from fovea.config._algorithms import spell_method
from fovea.integrations._diffusers import RECORD
from fovea.integrations._models._gates import GatedAdapter, read_gated
from fovea.integrations._registry import adapter_for
from fovea.integrations._runtime.transformer import is_accelerated


def add_gates(model: nn.Module, sparse: Vsa | None = None) -> list[nn.Parameter]:
    """Gives a transformer gates that can be trained, and returns their parameters.

    They are those that it or its checkpoint has, or else zeros. From then on they are the model's
    own: `fast` runs VSA, and `save_pretrained` stores the gates and how they were trained. Call it
    before `accelerate`, and after adding a LoRA, which freezes every other weight.

    Args:
        sparse: The default is what the gates were trained with, or `Vsa()` for new ones.
    """
    adapter = _adapter_to_change(model)
    if sparse is not None:
        check_type("sparse", sparse, Vsa)
        method = read_gated("sparse", sparse)
    else:
        method = adapter.trained_method() if adapter.is_trained_sparse() else Vsa()
    gates = adapter.load_gates() or adapter.zero_gates()
    adapter.keep_gates(gates, method)
    return [x for gate in gates.values() for x in gate.requires_grad_().parameters()]


def save_gates(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the gates alone, and how they were trained, to a safetensors file beside a LoRA's."""
    adapter = _adapter(model)
    if not (tensors := adapter.gate_tensors()):
        raise ValueError("the model has no gates; call add_gates first")
    metadata = {"format": "pt", RECORD: json.dumps(spell_method(adapter.trained_method()))}
    with replacing(Path(path)) as draft:
        save_file({key: x.detach().contiguous() for key, x in tensors.items()}, draft, metadata)


def load_gates(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Gives a transformer the gates of `save_gates`, frozen. Call it before `accelerate`."""
    adapter, path = _adapter_to_change(model), Path(path)
    check_readable(path)
    try:
        with safe_open(path, "pt") as file:
            index, metadata = adapter.find_gates(path, file.keys()), file.metadata() or {}
        record = json.loads(metadata.get(RECORD, "null"))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is no file of save_gates: {error}") from None
    if record is None or not index:
        raise ValueError(f"{path} is no file of save_gates for a {type(adapter.model).__name__}")
    if (stored := 1 + max(layer for layer, _, _ in index)) != len(adapter.attentions):
        raise ValueError(
            f"{path} has gates for {stored} layers, but the model has {len(adapter.attentions)}"
        )
    adapter.keep_gates(adapter.read_gates(index), read_gated(f"{path}: {RECORD}", record))


def _adapter(model: nn.Module) -> GatedAdapter:
    check_type("model", model, nn.Module)
    adapter = adapter_for(_torch.uncompiled(model), "transformer")
    if not isinstance(adapter, GatedAdapter):
        raise NotImplementedError(
            f"fovea has no VSA gates for a {type(adapter.model).__name__}; give the transformer "
            "of a model that has, such as Wan, from inside any wrapper"
        )
    return adapter


def _adapter_to_change(model: nn.Module) -> GatedAdapter:
    adapter = _adapter(model)
    if is_accelerated(adapter.model):
        raise RuntimeError(
            "the model is accelerated, and its config was fitted to the gates that it had then; "
            "call the handle's remove first, and accelerate again afterwards"
        )
    return adapter
