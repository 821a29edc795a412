"""`fovea.accelerate` together with torchao's FP8 linear layers."""

from dataclasses import replace

import pytest
import torch

import fovea
from fovea import Config

from ..support import fp8, models
from ..support.models import (  # noqa: F401
    forward,
    kernels_fixture,
    kinds,
    saved_fixture,
    slow,
)
from ..support.modes import error
from ..support.sparsity import EAGERLY, sparse_calls

pytestmark = pytest.mark.usefixtures("kernels", "fresh_compiler")

EXACT = Config(kernel="fovea")
BF16 = torch.bfloat16
#: A last bit of difference can move an activation to the next FP8 value, so two runs that round
#: differently may differ by as much as FP8 does from bf16.
FP8_NOISE = 0.06


def build(name, device):
    """In bf16, with a forward's arguments. PixArt has no adapter, and calls PyTorch itself."""
    if name == "pixart":
        model, given = models.other(name)
        given = {
            key: x.to(device, BF16 if x.is_floating_point() else x.dtype)
            for key, x in given.items()
            if isinstance(x, torch.Tensor)
        }
        return model.to(device, BF16), given | {"return_dict": False}
    if name == "h3":
        from ..support import minimax_h3

        return minimax_h3.transformer().to(device, BF16), minimax_h3.inputs(device=device)
    model = models.transformer(name.removesuffix("-fused")).to(device, BF16)
    if name.endswith("-fused"):
        model.fuse_qkv_projections()
    return model, models.inputs(name.removesuffix("-fused"), dtype=BF16, device=device, batch=1)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("wan", "row"),
        ("wan-fused", "row"),
        ("pixart", "row"),
        *(slow(name, "row") for name in ("wan-i2v", "flux", "flux-fused", "flux2", "ltx2", "h3")),
        slow("wan", "tensor"),
        slow("wan", "weights"),
    ],
)
def test_either_order(name, recipe, device, kernels):
    (first, given), (second, _) = build(name, device), build(name, device)
    stock = forward(fp8.quantize(first, recipe), given)
    handles = [fovea.accelerate(model, EXACT) for model in (first, second)]
    unquantized = forward(second, given)  # Nothing of the layers may be kept from a first call.
    fp8.quantize(second, recipe)
    kernels.clear()
    out = forward(first, given)
    assert kinds(kernels) == {"exact": sum(row.calls for row in handles[0].report())}
    assert torch.equal(forward(second, given), out) and not torch.equal(out, unquantized)
    assert error(out, stock) < FP8_NOISE
    for handle in handles:
        handle.remove()
    assert torch.equal(forward(second, given), stock)


@pytest.mark.parametrize("first", ["fp8", slow("fovea")])
@pytest.mark.parametrize("name", ["wan", slow("wan-fused"), slow("pixart")])
@pytest.mark.parametrize("whole", [False, slow(True)])
def test_compiled(name, first, whole, device, kernels):
    """With Inductor on a GPU. On a CPU that would take minutes."""
    model, given = build(name, device)
    config = EXACT if name == "pixart" else replace(EAGERLY, dense_steps=0)
    steps = [lambda: fp8.quantize(model), lambda: fovea.accelerate(model, config)]
    for step in steps[:: 1 if first == "fp8" else -1]:
        step()
    eager, ran = forward(model, given), kinds(kernels)
    assert name == "pixart" or ran == {"clustered+int8": 1, "int8": 1, "exact": 2}
    options = {"fullgraph": True, "backend": "aot_eager" if device.type == "cpu" else "inductor"}
    for part in [model] if whole else getattr(model, "blocks", None) or model.transformer_blocks:
        part.compile(**options)
    assert error(forward(model, given), eager) < 2 * FP8_NOISE
    assert kinds(kernels) == ran


@pytest.mark.parametrize("first", ["fp8", "fovea"])
def test_vsa_checkpoint(first, device, saved):
    """Gates that are loaded before `quantize_` are quantised with the rest."""
    model = models.load(saved("wan-vsa"), BF16).transformer.to(device)
    given = models.inputs("wan", dtype=BF16, device=device, batch=1)
    config = Config("fast", kernel="fovea", dense_steps=0)

    def run():
        """The output, and that of the first gate, which the output hardly shows."""
        seen, gate = [], model.blocks[0].attn1.to_gate_compress
        with gate.register_forward_hook(lambda _, __, out: seen.append(out)):
            return forward(model, given), *seen

    with fovea.accelerate(model, config):
        expected = run()
    steps = [lambda: fp8.quantize(model), lambda: fovea.accelerate(model, config)]
    for step in steps[:: 1 if first == "fp8" else -1]:
        step()
    assert any("to_gate" in name for name in fp8.quantized(model)) == (first == "fovea")
    with sparse_calls() as calls:
        outs = run()
    assert calls.layers() == [[0, 1]]
    assert len(outs) == 2 and max(map(error, outs, expected)) < FP8_NOISE


def test_layers_that_are_replaced_afterwards_are_used():
    """`convert_to_float8_training` makes new modules, where `quantize_` changes the weights."""
    float8 = pytest.importorskip("torchao.float8")
    (first, given), (second, _) = build("wan", "cpu"), build("wan", "cpu")
    fovea.accelerate(second, EXACT)
    before = forward(second, given)
    for model in (first, second):
        config = float8.Float8LinearConfig(emulate=True)
        float8.convert_to_float8_training(model.blocks, config=config)
    fovea.accelerate(first, EXACT)
    out = forward(second, given)
    assert torch.equal(out, forward(first, given)) and not torch.equal(out, before)
