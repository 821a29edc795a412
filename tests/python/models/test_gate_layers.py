"""VSA's gates: adding them, training them, and getting them back from a file."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fovea
from fovea import Config, Vsa
from fovea.integrations import add_gates, load_gates, save_gates

from ..support import minimax_h3, models
from ..support.models import (  # noqa: F401
    diffusers,
    forward,
    inputs,
    kernels_fixture,
    saved_fixture,
    transformer,
)
from ..support.training import backwards_fixture, loss_of, use_checkpoints  # noqa: F401

FAST = Config("fast", kernel="fovea")

pytestmark = pytest.mark.usefixtures("kernels", "backwards")


def train(model, given, config=FAST):
    """One step. Returns the model's output after it."""
    with fovea.accelerate(model, config):
        loss_of(model, given).backward()
        torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-2).step()
        return forward(model, given)


def run_fast(model, given):
    for x in model.parameters():  # A product's last bits depend on how a file aligns its weights.
        x.data = x.data.clone()
    with fovea.accelerate(model, FAST) as handle:
        return forward(model, given), {r.why for r in handle.report() if "Vsa" in r.kernel}


def test_new_gates_change_nothing_until_they_are_trained():
    model, given = transformer("wan"), inputs("wan", batch=1)
    with pytest.warns(UserWarning, match="no VSA gates"):
        handle = fovea.accelerate(model, Config("8bit", sparse=Vsa(), kernel="fovea"))
    without = forward(model, given)
    handle.remove()
    parameters = add_gates(model)
    assert parameters == [x for x in model.parameters() if x.requires_grad]
    out, whys = run_fast(model, given)
    assert (torch.equal(out, without), whys) == (True, {"sparsity 0.9"})
    assert not torch.equal(train(model, given), without)
    assert all(x.any() for x in parameters)
    assert add_gates(model) == parameters


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["wan", "h3"])
def test_saved_model_runs_at_the_sparsity_that_it_was_last_trained_at(name, tmp_path):
    model, given = transformer("wan"), inputs("wan", batch=1)
    if name == "h3":
        model, given = minimax_h3.transformer(1), minimax_h3.inputs() | {"return_dict": False}
    add_gates(model.requires_grad_(), Vsa(0.3))
    trained = train(model, given, Config("8bit", sparse=Vsa(0.6), kernel="fovea"))
    model.save_pretrained(tmp_path, max_shard_size="2MB")
    out, whys = run_fast(type(model).from_pretrained(tmp_path), given)
    assert torch.equal(out, trained)
    assert [why.startswith("sparsity 0.6") for why in whys] == [True]


def test_released_checkpoint_is_trained_on_from_its_own_gates(saved, tmp_path):
    load, given = diffusers.WanTransformer3DModel.from_pretrained, inputs("wan", batch=1)
    model = load(saved("wan-vsa"), subfolder="transformer")
    released, _ = run_fast(model, given)
    add_gates(model)
    assert torch.equal(run_fast(model, given)[0], released)
    trained = train(model, given)
    model.save_pretrained(tmp_path)  # Its name no longer says how it was trained.
    out, whys = run_fast(load(tmp_path), given)
    assert (torch.equal(out, trained), whys) == (True, {"sparsity 0.9"})


def gated(seed=0):
    model, generator = transformer("wan"), torch.Generator().manual_seed(seed)
    for x in add_gates(model, Vsa(0.6)):
        torch.nn.init.normal_(x, std=0.05, generator=generator)
    return model


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def test_gates_that_accelerate_loaded_stay_once_the_model_has_trained(tmp_path):
    """Its weights then no longer match the files, so they could not be found again."""
    model, given = reloaded(gated(), tmp_path / "before"), inputs("wan", batch=1)
    with torch.inference_mode():
        fovea.accelerate(model, FAST)
    loss_of(model, given).backward()
    trained = train(model.requires_grad_(), given)
    assert torch.equal(run_fast(model, given)[0], trained)
    assert torch.equal(run_fast(reloaded(model, tmp_path / "after"), given)[0], trained)


def test_a_frozen_model_keeps_no_gates(tmp_path):
    model, given = reloaded(gated(), tmp_path).requires_grad_(False), inputs("wan", batch=1)
    keys = model.state_dict().keys()
    given["hidden_states"].requires_grad_()
    with fovea.accelerate(model, FAST):
        loss_of(model, given).backward()
    assert model.state_dict().keys() == keys


@pytest.mark.parametrize("place", ["subfolder", "variant"])
def test_a_moving_average_beside_the_model_gets_its_own_gates(place, tmp_path):
    model, average, given = gated(0), gated(1), inputs("wan", batch=1)
    average.scale_shift_table.data *= 1.001
    model.save_pretrained(tmp_path / "transformer")
    if place == "subfolder":
        average.save_pretrained(tmp_path / "ema")
    else:
        average.save_pretrained(tmp_path / "transformer", variant="ema", max_shard_size="2MB")
    for saved, where in ((model, {}), (average, {place: "ema"})):
        loaded = type(model).from_pretrained(tmp_path, **{"subfolder": "transformer"} | where)
        assert torch.equal(run_fast(loaded, given)[0], run_fast(saved, given)[0])


def test_gates_that_cannot_be_told_apart_warn(tmp_path):
    for seed, name in enumerate(["transformer", "ema"]):
        gated(seed).save_pretrained(tmp_path / name)
    model = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, subfolder="ema")
    with pytest.warns(UserWarning, match="ema.* the same weights and other gates"):
        fovea.accelerate(model, FAST)


def test_gates_that_are_not_found_warn(tmp_path):
    gated().save_pretrained(tmp_path, safe_serialization=False)
    model = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, use_safetensors=False)
    with pytest.warns(UserWarning, match="was trained with VSA, but no safetensors file"):
        fovea.accelerate(model, FAST)


@pytest.mark.parametrize("checkpoints", ["plain", "reentrant"])
def test_checkpoints_cannot_repeat_an_attention_that_was_removed(checkpoints):
    model = use_checkpoints(gated().requires_grad_(), checkpoints)
    with fovea.accelerate(model, FAST):
        loss = loss_of(model, inputs("wan", batch=1))
    with pytest.raises(RuntimeError, match="call backward before remove"):
        loss.backward()


@pytest.mark.oldest
def test_gates_beside_a_lora(tmp_path):
    peft = pytest.importorskip("peft")
    model, given = transformer("wan"), inputs("wan", batch=1)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_v"]))
    add_gates(model, Vsa(0.6))
    trained = train(model, given)
    model.save_lora_adapter(tmp_path)
    save_gates(model, tmp_path / "gates.safetensors")

    fresh = transformer("wan")
    fresh.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    load_gates(fresh, tmp_path / "gates.safetensors")
    out, whys = run_fast(fresh, given)
    assert (torch.equal(out, trained), whys) == (True, {"sparsity 0.6"})
    assert not fresh.blocks[0].attn1.to_gate_compress.weight.requires_grad


def test_refusals(tmp_path):
    model, path = transformer("wan"), tmp_path / "gates.safetensors"
    with pytest.raises(ValueError, match="has no gates; call add_gates"):
        save_gates(model, path)
    with pytest.raises(TypeError, match="sparse"):
        add_gates(model, 0.9)
    with pytest.raises(NotImplementedError, match="no VSA gates for a FluxTransformer2DModel"):
        add_gates(transformer("flux"))
    with fovea.accelerate(model), pytest.raises(RuntimeError, match="remove first"):
        add_gates(model)
    add_gates(model)
    model.register_to_config(_fovea_sparse={"algorithm": "vsa", "sparsity": 9})
    with pytest.raises(ValueError, match=r"config\.json of transformer: _fovea_sparse\.sparsity"):
        fovea.accelerate(model, "fast")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("text", "no file of save_gates"),
        ("no record", "no file of save_gates for a WanTransformer3DModel"),
        ("other method", "takes no gates"),
        ("depth", "gates for 2 layers, but the model has 1"),
        ("width", r"is \[256, 256\]; expected \[128, 128\]"),
        ("missing", "no blocks.0.to_gate_compress.bias"),
    ],
)
def test_wrong_file_changes_nothing(fault, message, tmp_path):
    source, path = transformer("wan"), tmp_path / "gates.safetensors"
    add_gates(source)
    save_gates(source, path)
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    if fault == "missing":
        del tensors["blocks.0.attn1.to_gate_compress.bias"]
    record = json.dumps("sol" if fault == "other method" else "vsa")
    save_file(tensors, path, None if fault == "no record" else {"_fovea_sparse": record})
    if fault == "text":
        path.write_text("sparsity: 0.9")
    changes = {"depth": {"num_layers": 1}, "width": {"num_attention_heads": 1}}
    model = transformer("wan", **changes.get(fault, {}))
    with pytest.raises(ValueError, match=message):
        load_gates(model, path)
    assert not any("gate" in key for key in model.state_dict())


@models.UNCHANGED_IS_FINE
def test_the_examples_loss_falls(device, tmp_path, backwards, capsys):
    example = runpy.run_path(Path(__file__).parents[3] / "examples/train_vsa.py")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        losses = example["fine_tune"](tmp_path, 25, device.type)
        again = example["evaluate"](tmp_path, device.type)
    assert max(*losses[-5:], again) < 0.6 * losses[0]
    assert len(backwards) == 25 * 4
    assert capsys.readouterr().out.count("sparsity 0.5") == 2
