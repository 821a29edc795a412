"""What the tests of the ComfyUI nodes share, whether ComfyUI is real or a stand-in."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
from torch import Tensor

from fovea.integrations._runtime import local
from fovea.integrations.comfyui import NODE_CLASS_MAPPINGS

SLOT = "optimized_attention_override"
PACKAGE = Path(__file__).parents[3] / "comfyui"


def example_workflow():
    (path,) = (PACKAGE / "example_workflows").glob("*.json")
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(name="patch")
def patch_fixture(tmp_path):
    """Passes a model through the node, with a config file."""

    def patch(model, config):
        config.save(tmp_path / "node.yaml")
        node = NODE_CLASS_MAPPINGS["FoveaAttention"]()
        inputs = {"model": model, "preset": "exact", "config_file": f'"{tmp_path}/node.yaml"'}
        (patched,) = getattr(node, node.FUNCTION)(**inputs)
        return patched

    return patch


class SparseCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict
    out: Tensor


@pytest.fixture(name="launched")
def launched_fixture(monkeypatch):
    """The calls that really ran a sparse kernel."""
    calls, attention = [], local.attention

    def spy(q, k, v, **options):
        out = attention(q, k, v, **options)
        if options.get("sparse"):
            calls.append(SparseCall(q.clone(), k.clone(), v.clone(), options, out.clone()))
        return out

    monkeypatch.setattr(local, "attention", spy)
    return calls


def report(model):
    return model.get_attachment("fovea").report()
