"""FastH3's and LightX2V's checkpoints under `fovea.accelerate`."""

import json
import re
from dataclasses import replace

import pytest
import torch

import fovea
from fovea import Config, Sla, Vsa
from fovea.integrations import TokenLayout, _registry

from ..support import minimax_h3 as h3
from ..support import models
from ..support.minimax_h3 import AUDIO, GRID, TEXT
from ..support.models import forward, kernels_fixture, replace_dispatch, slow  # noqa: F401
from ..support.modes import error
from ..support.sparsity import sparse_calls

pytestmark = pytest.mark.usefixtures("kernels")

V2 = {"attention_backend": "VIDEO_SPARSE_ATTN_H3", "vsa_sparsity": 0.8, "vsa_tile_size": 64}
OMNI = {"vsa_sparsity": 0.5, "vsa_tile_size": 128, "vsa_ref_keep_rate": 0.25}
CLIP = (7, 4, 9)
IN_16_BITS = Config("fast", quant=None)


def method_of(model):
    return _registry.adapter_for(model, "transformer").trained_method()


@pytest.mark.parametrize(
    ("contract", "options", "method"),
    [
        (V2, {}, Vsa(0.8, prefix=(TEXT, AUDIO))),
        (V2, {"keyframes": ("first", "last")}, Vsa(0.8, prefix=(TEXT, 2 * 77, AUDIO))),
        (
            OMNI,
            {"references": [((1, 4, 5), 0), (CLIP, 6)]},
            Vsa(0.5, (4, 4, 8), (TEXT, 20, 6, CLIP, AUDIO), 0.75),
        ),
    ],
)
def test_fast_runs_vsa_as_it_was_trained(contract, options, method, tmp_path, monkeypatch):
    gates = h3.save_with_gates(tmp_path, contract)
    model, given = h3.load(tmp_path), h3.inputs(1, **options)
    dense = forward(model, given)
    with fovea.accelerate(model, IN_16_BITS), sparse_calls() as calls:
        out = forward(model, given)
    assert calls.layers() == [[0, 1]]
    assert not any("gate" in key for key in model.state_dict())
    seen = []
    for block, weight in zip(model.transformer_blocks, gates, strict=True):
        block.attn.register_forward_pre_hook(lambda _, x, w=weight: seen.append(x[0] @ w.T))

    def attend(q, k, v):
        return fovea.attention(q, k, v, sparse=method, grid=GRID, gate=seen[-1].view_as(q))

    replace_dispatch(monkeypatch, model, attend)
    assert error(out, forward(model, given)) < 2e-6 < 1e-3 < error(out, dense)


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_every_step_of_the_pipeline_is_sparse(compiled, device, tmp_path, fresh_compiler):
    h3.save_with_gates(tmp_path, V2)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    pipe = h3.pipeline(h3.load(tmp_path, dtype).to(device))
    with fovea.accelerate(pipe, IN_16_BITS):
        expected = h3.generate(pipe, 2)
    fovea.accelerate(pipe, "fast")
    if compiled:
        pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with sparse_calls() as calls:
        assert error(h3.generate(pipe, 2), expected) < 0.05
    assert calls.layers() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("FastVideo-FastH3-8-Step-V2", Vsa(0.8, reference_sparsity=0)),
        ("FastVideo-FastH3-4-step-Preview-v1-VSA-DataFree", Vsa(0.9, reference_sparsity=0)),
        ("FastVideo-FastH3-Omni-8-Step-V1", Vsa(0.9, (4, 4, 8), reference_sparsity=0.9)),
    ],
)
def test_a_release_is_known_by_its_name_without_its_contract(name, method, tmp_path):
    h3.save_with_gates(tmp_path / name, None)
    assert method_of(h3.load(tmp_path / name)) == method


def test_contract_as_people_save_it(tmp_path):
    h3.save_with_gates(tmp_path, None)
    model, path = h3.load(tmp_path), tmp_path / "fastvideo_inference.json"
    with pytest.raises(ValueError, match=r"no fastvideo_inference\.json says how it was trained"):
        fovea.accelerate(model, "fast")
    path.write_bytes(b'\xef\xbb\xbf{\r\n"VSA_sparsity": "0.7", "VSA_tile_size": "256"}\r\n')
    assert method_of(model) == Vsa(0.7, (4, 8, 8), reference_sparsity=0)
    for text, says in (
        (json.dumps(V2 | {"vsa_tile_size": 96}), "vsa_tile_size is 96; expected 64, 128 or 256"),
        (json.dumps(V2 | {"vsa_sparsity": 80}), "vsa_sparsity is 80"),
        ("{", "config is not readable as JSON"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=re.escape(f"{path}: {says}")):
            fovea.accelerate(model, "fast")


def test_the_other_transformer_of_a_repository_has_no_gates(tmp_path):
    h3.save_with_gates(tmp_path, V2, "transformer_ref")
    h3.transformer(seed=1).save_pretrained(tmp_path / "transformer")
    for subfolder in ("transformer", "transformer_ref"):
        adapter = _registry.adapter_for(h3.load(tmp_path, subfolder=subfolder), "transformer")
        assert adapter.is_trained_sparse() == (subfolder == "transformer_ref")


@pytest.mark.parametrize("name", ["h3", "wan"])
def test_sla_is_chosen_by_config_for_every_layer_and_step(name, tmp_path, monkeypatch, recwarn):
    if name == "h3":
        model, given = h3.transformer(), h3.inputs(1, keyframes=("first",))
    else:
        model, given = models.transformer("wan"), models.inputs("wan", 1, batch=1)
    dense = forward(model, given)
    (tmp_path / "sla.yaml").write_text("sparse: {algorithm: sla, sparsity: 0.5}")
    with fovea.accelerate(model, tmp_path / "sla.yaml"):
        out = forward(model, given)
    assert not [each for each in recwarn if "gates" in str(each.message)]
    replace_dispatch(monkeypatch, model, lambda *x: fovea.attention(*x, sparse=Sla(0.5)))
    assert error(out, forward(model, given)) < 2e-6 < 1e-3 < error(out, dense)


def test_a_reference_video_is_one_of_the_sinks_ranges():
    layout = TokenLayout(40, (1, 2, 8), ((0, 8), (8, 24)), videos=[(8, [2, 2, 4])])
    assert layout.videos == ((8, (2, 2, 4)),)
    with pytest.raises(ValueError, match=r"videos has .* but sink has no range from 0 to 16"):
        replace(layout, videos=[(0, (2, 2, 4))])
