"""`fovea.accelerate` on whole pipelines, from a folder to pixels."""

import pytest
import torch

import fovea
from fovea import Config, Sol

from ..support.models import (  # noqa: F401
    FAMILIES,
    generate,
    kernels_fixture,
    kinds,
    load,
    on,
    saved_fixture,
    slow,
)
from ..support.modes import cosine, error
from ..tools.test_config import NEWER, OLDER

pytestmark = pytest.mark.usefixtures("kernels")


def recorded(pipe, **options):
    """The pixels, and the transformer's first output."""
    outputs = []
    with pipe.transformer.register_forward_hook(lambda _, __, out: outputs.append(out[0])):
        return generate(pipe, **options), outputs[0].double()


@pytest.mark.parametrize("name", [*FAMILIES, "wan2.2", "wan-i2v"])
def test_matches_stock(name, device, saved, kernels):
    pipe = on(device, saved(name))
    picture = torch.rand(1, 3, 128, 144, generator=torch.Generator().manual_seed(0))
    options = {"steps": 2, **({"image": picture} if name == "wan-i2v" else {})}
    pixels, output = recorded(pipe, **options)
    assert pixels.std() > 0.01
    with fovea.accelerate(pipe, Config(kernel="fovea")) as handle:
        exact, _ = recorded(pipe, **options)
    assert (exact - pixels).abs().mean() < (1e-5 if device.type == "cpu" else 0.02)
    assert kinds(kernels) == {"exact": sum(row.calls for row in handle.report())}
    with fovea.accelerate(pipe, Config("8bit", kernel="fovea")) as handle:
        assert cosine(recorded(pipe, **options)[1], output) > 0.999
    assert kinds(kernels)["int8"] == sum(row.calls for row in handle.report() if row.role == "self")


@pytest.mark.parametrize("name", [*FAMILIES, "wan2.2"])
def test_each_step_has_its_phase(name, device, saved, kernels):
    pipe, steps = on(device, saved(name)), []

    def note(_, index, timestep, tensors):
        steps.append((timestep.item() < 600, "clustered+int8" in kinds(kernels)))
        return tensors

    settings = {"min_tokens": 0, "dense_layers": [], "disabled_until_timestep": 0.6}
    fovea.accelerate(pipe, Config("fast", **settings, kernel="fovea"))
    assert generate(pipe, callback_on_step_end=note).isfinite().all()
    assert set(steps) == {(False, False), (True, True)}


def test_two_transformers_have_their_own_settings(saved):
    pipe = load(saved("wan2.2"))
    override = {"transformer": "transformer_2", "layers": 1, "sparse": Sol()}
    handle = fovea.accelerate(pipe, Config(kernel="fovea", overrides=[override]))
    generate(pipe, steps=2)
    rows = [row for row in handle.report() if row.role == "self"]
    assert [(row.transformer, row.layers, row.kernel) for row in rows] == [
        ("transformer", (0, 1), "exact on cpu"),
        ("transformer_2", (0,), "exact on cpu"),
        ("transformer_2", (1,), "Sol + exact on cpu"),
    ]


def test_tensorrt_llm_file(saved, kernels, tmp_path):
    pipe, results = load(saved("flux")), []
    for text in (OLDER, NEWER):
        (tmp_path / "config.yaml").write_text(text + "kernel: fovea")
        with fovea.accelerate(pipe, tmp_path / "config.yaml"):
            results.append(generate(pipe, steps=2))
    assert len(kernels) == 8
    assert all("int8" in name and "fp8" in name for name in kernels)
    assert torch.equal(*results)
    assert 0 < error(results[0], generate(pipe, steps=2)) < 0.01


def test_lora(saved, kernels, tmp_path):
    pytest.importorskip("peft")
    pipe, generator = load(saved("flux")), torch.Generator().manual_seed(0)
    lora = {
        f"transformer_blocks.0.attn.{name}.lora_{part}.weight": torch.randn(
            size, generator=generator
        )
        / 4
        for name in ("to_q", "to_v", "add_k_proj", "to_out.0")
        for part, size in (("A", (4, 256)), ("B", (256, 4)))
    }
    pipe.save_lora_weights(tmp_path / "lora", transformer_lora_layers=lora)
    handle = fovea.accelerate(pipe, Config(kernel="fovea"))
    plain = generate(pipe, steps=2)
    pipe.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    options = {"steps": 2, "joint_attention_kwargs": {"scale": 0.5}}
    out = generate(pipe, **options)
    handle.remove()
    assert kinds(kernels) == {"exact": 8}
    assert error(out, generate(pipe, **options)) < 1e-5 < 1e-3 < error(out, plain)


def offload_model(pipe, device):
    pipe.enable_model_cpu_offload(device=device)


def offload_layers(pipe, device):
    pytest.importorskip("accelerate").cpu_offload(pipe.transformer, device)


def offload_groups(pipe, device):
    pipe.transformer.enable_group_offload(device, num_blocks_per_group=1)


@pytest.mark.parametrize("offload", [offload_model, offload_layers, offload_groups])
@pytest.mark.parametrize("offload_first", [slow(False), True])
def test_vsa_checkpoint_with_offloading(offload, offload_first, device, saved, kernels):
    config, options = Config("fast", kernel="fovea"), {"steps": 1, "guidance_scale": 1}
    pipe = load(saved("wan-vsa"), torch.bfloat16).to(device)
    # An offloaded norm runs on its own, and so rounds before RoPE. Any hook makes it do that.
    for module in pipe.transformer.modules():
        if offload is offload_layers and isinstance(module, torch.nn.RMSNorm):
            module.register_forward_pre_hook(lambda *_: None)
    with fovea.accelerate(pipe, config):
        expected = generate(pipe, **options)
    steps = [lambda: fovea.accelerate(pipe, config), lambda: offload(pipe, device)]
    for step in steps[:: -1 if offload_first else 1]:
        step()
    assert error(generate(pipe, **options), expected) < 1e-5
    assert kinds(kernels) == {"vsa+int8": 4, "exact": 4}
