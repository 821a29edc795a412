"""torchao's FP8 linear layers on a mesh."""

import pytest
import torch

import fovea

from ..support import fp8
from ..support.models import forward, inputs, slow, transformer
from ..support.modes import error
from ..support.ranks import world


def _on_rank(axis, first, is_fused):
    model, given = transformer("wan").bfloat16(), inputs("wan", dtype=torch.bfloat16, batch=1)
    if is_fused:
        model.fuse_qkv_projections()
    stock, config = forward(model, given), fovea.Config(kernel="fovea", parallel={axis: 2})
    if first == "fp8":
        alone = forward(fp8.quantize(model), given)
    with fovea.accelerate(model, config):
        if first == "fovea":
            fp8.quantize(model)
        out, names = forward(model, given), fp8.quantized(model)
    assert {"blocks.0.attn1.to_q", "blocks.0.attn1.to_out.0", "blocks.1.ffn.net.2"} <= set(names)
    assert first == "fovea" or torch.equal(forward(model, given), alone)
    return error(out, stock)


@pytest.mark.parametrize(
    ("axis", "first", "is_fused"),
    [
        ("tp", "fp8", True),
        slow("tp", "fp8", False),
        slow("tp", "fovea", False),
        slow("ulysses", "fp8", False),
        slow("ulysses", "fovea", True),
    ],
)
def test_either_order(axis, first, is_fused):
    pytest.importorskip("torchao")
    assert max(world(2).run(_on_rank, axis, first, is_fused)) < 0.06
