"""What users and diffusers do to a model after `fovea.accelerate`."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fovea
from fovea import Config, Sol

from ..support import models
from ..support.models import diffusers, forward, inputs, kernels_fixture, kinds, transformer  # noqa: F401
from ..support.modes import error

EXACT, EIGHT_BIT = Config(kernel="fovea"), Config("8bit", kernel="fovea")
PHASED = Config(sparse=Sol(), disabled_until_timestep=0.6, kernel="fovea")

pytestmark = [pytest.mark.usefixtures("kernels"), models.UNCHANGED_IS_FINE]


def model_and_inputs(name):
    return models.other(name) if name in models.OTHERS else (transformer(name), inputs(name))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copy_is_refused_until_remove(duplicate):
    model = transformer("wan")
    with fovea.accelerate(model, PHASED), pytest.raises(TypeError, match="remove first"):
        duplicate(model)
    assert duplicate(model)


def gradients(model, given):
    model.zero_grad()
    with torch.enable_grad():
        model(**given)[0].square().sum().backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "config", "targets", "has_checkpoints"),
    [
        ("wan", Config(kernel="sdpa"), ["to_q", "to_v"], False),
        ("wan", Config("8bit"), ["to_k"], True),
        # The first block's attention needs no gradient, but a checkpoint runs it again.
        ("wan", PHASED, ["ffn.net.2"], True),
        ("flux", EIGHT_BIT, ["add_k_proj"], False),
        ("pixart", EIGHT_BIT, ["to_q"], True),
        ("ltx-video", EIGHT_BIT, ["to_v"], False),
    ],
)
def test_lora_trains(name, config, targets, has_checkpoints, kernels):
    peft = pytest.importorskip("peft")
    model, given = model_and_inputs(name)
    lora = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(lora, model)
    if has_checkpoints:
        model.enable_gradient_checkpointing()
    expected = gradients(model, given)
    handle = fovea.accelerate(model, config)
    # After an 8-bit forward, the bound is that of attention's own gradients.
    bound = 0.06 if config.kernel == "fovea" and config.quant else 1e-5
    assert error(gradients(model, given), expected) < bound
    assert {row.phase for row in handle.report()} == {"training"}
    assert any(" on " in row.kernel for row in handle.report()) == (config.kernel != "sdpa")
    kernels.clear()
    forward(model, given)
    assert bool(kernels) == (config.kernel != "sdpa")


def test_gradient_of_the_input_alone():
    model, given = transformer("wan"), inputs("wan", batch=1)
    latents = given["hidden_states"].requires_grad_()
    (expected,) = torch.autograd.grad(model(**given)[0].sum(), latents)
    fovea.accelerate(model, Config(kernel="fovea"))
    assert error(torch.autograd.grad(model(**given)[0].sum(), latents)[0], expected) < 1e-5


def test_call_after_ctrl_c_has_its_own_phase(kernels):
    model, early = transformer("wan"), inputs("wan", 0.9, batch=1)
    fovea.accelerate(model, PHASED)
    expected = forward(model, early)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.blocks[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        forward(model, inputs("wan", 0.1, batch=1))
    assert "sol" in kinds(kernels)
    with pytest.raises(RuntimeError, match="not its forward method"):
        model.forward(**early)
    assert torch.equal(forward(model, early), expected)
    assert kinds(kernels) == {"exact": 4}


def overlap(model, first, second):
    """Runs all of `second` in another thread, between the two blocks of `first`."""
    results, here = [], threading.current_thread()

    def interrupt(*_):
        if threading.current_thread() is here:
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(forward, model, second).result())

    with model.blocks[1].register_forward_pre_hook(interrupt):
        return forward(model, first), *results


@pytest.mark.parametrize(
    ("config", "other", "is_refused"),
    [
        (PHASED, {"timestep": 0.9}, True),
        (PHASED, {"timestep": 0.1, "grid": (3, 11, 8)}, True),
        (PHASED, {"timestep": 0.2}, False),
        (EIGHT_BIT, {"timestep": 0.9, "grid": (3, 11, 8)}, False),
    ],
)
def test_overlapping_forwards_are_right_or_refused(config, other, is_refused):
    model = transformer("wan")
    given = inputs("wan", 0.1, batch=1), inputs("wan", **other, batch=1)
    fovea.accelerate(model, config)
    expected = [forward(model, each) for each in given]
    if is_refused:
        with pytest.raises(RuntimeError, match="one forward at a time"):
            overlap(model, *given)
    else:
        assert all(map(torch.equal, overlap(model, *given), expected))
    assert torch.equal(forward(model, given[0]), expected[0])


def test_at_timestep_is_for_this_thread_and_this_handle(kernels):
    model = transformer("wan")
    replaced, handle = fovea.accelerate(model, PHASED), fovea.accelerate(model, PHASED)
    with handle.at_timestep(0.1), ThreadPoolExecutor(1) as pool:
        pool.submit(forward, model, inputs("wan", 0.9, batch=1)).result()
    assert kinds(kernels) == {"exact": 4}
    with pytest.raises(RuntimeError, match="removed or replaced"), replaced.at_timestep(0.1):
        pass


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("hook_comes_first", [False, True])
def test_perturbed_attention_guidance(hook_comes_first, is_compiled, kernels):
    skip = diffusers.LayerSkipConfig([0], skip_attention=False, skip_attention_scores=True)
    (stock, given), (model, _) = models.other("pixart"), models.other("pixart")
    plain = forward(stock, given)
    diffusers.hooks.apply_layer_skip(stock, skip)
    steps = [
        lambda: fovea.accelerate(model, EXACT),
        lambda: diffusers.hooks.apply_layer_skip(model, skip),
    ]
    for step in reversed(steps) if hook_comes_first else steps:
        step()
    if is_compiled:
        for block in model.transformer_blocks:
            block.attn1.compile(fullgraph=True, backend="eager")
    out = forward(model, given)
    assert error(out, forward(stock, given)) < 2e-6 < 1e-3 < error(out, plain)
    assert kinds(kernels) == {"exact": 3}


def test_ip_adapters_scale_outlasts_the_handle():
    kind = diffusers.models.attention_processor.SD3IPAdapterJointAttnProcessor2_0
    sizes = {"num_layers": 1, "num_attention_heads": 1, "caption_projection_dim": 64}
    model = diffusers.SD3Transformer2DModel(16, **sizes, pos_embed_max_size=8)
    stock = kind(64, 64, 64, 8, scale=1.0)
    model.set_attn_processor(stock)
    pipe = diffusers.StableDiffusion3Pipeline(model, *[None] * 8)
    fovea.accelerate(pipe, "8bit")
    pipe.set_ip_adapter_scale(0.2)
    with fovea.accelerate(pipe, "exact"):
        assert [each.scale for each in model.attn_processors.values()] == [0.2]
    assert (list(model.attn_processors.values()), stock.scale) == ([stock], 0.2)


@pytest.mark.parametrize("runs_while_fused", [False, True])
def test_fusing_after_accelerate_and_unfusing_after_remove(runs_while_fused, kernels):
    model, given = models.other("pixart")
    stock = forward(model, given)
    with fovea.accelerate(model, EIGHT_BIT):
        model.fuse_qkv_projections()
        if runs_while_fused:
            assert error(forward(model, given), stock) < 1e-3
            assert kinds(kernels) == {"int8": 2, "exact": 2}
    model.unfuse_qkv_projections()
    assert torch.equal(forward(model, given), stock)
    assert not kernels


@pytest.mark.parametrize("name", ["wan", *models.OTHERS])
def test_processors_that_are_set_and_set_back(name, kernels):
    model, given = model_and_inputs(name)
    stock, originals = forward(model, given), model.attn_processors
    with fovea.accelerate(model, EIGHT_BIT):
        expected, ours = forward(model, given), model.attn_processors
        for processors in (originals, ours):
            kernels.clear()
            model.set_attn_processor(dict(processors))
            assert torch.equal(forward(model, given), expected)
            assert kinds(kernels) == {"int8": 2, "exact": 2}
    model.set_attn_processor(ours)
    assert torch.equal(forward(model, given), stock)
    assert not kernels


@pytest.mark.parametrize("name", ["wan", *models.OTHERS])
def test_another_backend_does_not_displace_fovea(name, kernels):
    model, given = model_and_inputs(name)
    with fovea.accelerate(model, EIGHT_BIT):
        for change in (
            lambda: model.set_attention_backend("native"),
            model.reset_attention_backend,
        ):
            change()
            forward(model, given)
            assert kinds(kernels) == {"int8": 2, "exact": 2}
    forward(model, given)
    assert not kernels


@pytest.mark.parametrize("name", ["wan", "pixart"])
def test_another_models_processors_are_refused(name):
    (model, given), (other, _) = model_and_inputs(name), model_and_inputs(name)
    fovea.accelerate(model, EXACT)
    fovea.accelerate(other, EIGHT_BIT)
    model.set_attn_processor(other.attn_processors)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="another accelerated model"):
            forward(model, given)


def test_vsa_says_when_a_processor_displaces_it(kernels):
    model = transformer("wan")

    class Variant(type(model.blocks[0].attn1.processor)):
        pass

    with pytest.warns(UserWarning, match="no VSA gates"):
        fovea.accelerate(model, Config(sparse="vsa", kernel="fovea"))
    model.blocks[0].attn1.set_processor(Variant())
    with pytest.warns(UserWarning, match="Vsa is not used where the processor is a Variant"):
        forward(model, inputs("wan", batch=1))
    assert kinds(kernels) == {"vsa": 1, "exact": 3}


@models.UNCHANGED_IS_FINE
@pytest.mark.parametrize("when", ["before", "after"])
def test_processor_that_the_user_holds_keeps_its_state(when):
    """Self-attention guidance reads what its processor stored, and editors count the layers."""

    class Counting(models.diffusers.models.attention_processor.AttnProcessor2_0):
        calls, gain = 0, 1

        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            self.calls += 1
            out = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)
            return self.gain * self.calls * out

    (model, given), held = models.other("pixart"), Counting()
    if when == "after":
        handle = fovea.accelerate(model, "exact")
    model.set_attn_processor(held)
    if when == "before":
        handle = fovea.accelerate(model, "exact")
    forward(model, given)
    assert held.calls == len(model.attn_processors) == sum(row.calls for row in handle.report())
    held.calls, held.gain = 0, 3
    out = forward(model, given)
    handle.remove()
    assert all(each is held for each in model.attn_processors.values())
    assert not any(hasattr(module, "fovea_sites") for module in model.modules())
    held.calls = 0
    assert error(out, forward(model, given)) < 1e-5


def test_result_can_be_viewed_like_pytorchs():
    class Viewing:
        def __call__(self, attn, q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v).view(-1, 64)

    model, qkv = models.Calls(), torch.randn(3, 2, 4, 50, 64).unbind()
    model.layers[0].processor = Viewing()
    (expected,) = model(qkv)
    with torch.no_grad(), fovea.accelerate(model, fovea.Config(kernel="fovea")) as handle:
        assert error(model(qkv)[0], expected) < 1e-5
        assert [row.kernel.split()[0] for row in handle.report()] == ["exact"]
