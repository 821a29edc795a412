"""MiniMax H3 on a mesh of real processes."""

import pytest
import torch

import fovea
from fovea import Clustered, Config

from ..support import minimax_h3 as h3
from ..support.models import forward, slow
from ..support.modes import error
from .test_models import EXACT, MESHES, on


def _on_rank(axes, config, *, fused=False, compiled=None):
    """The error against one rank, the report's last row, and the share of a block that is kept."""
    torch.compiler.reset()
    model, given = h3.transformer(3), h3.inputs(keyframes=("first",), text=25)
    if fused:
        model.fuse_qkv_projections()
    stock, block = forward(model, given), model.transformer_blocks[1]
    weights = sum(x.numel() for x in block.parameters())
    with fovea.accelerate(model, config):
        alone = forward(model, given)
    with fovea.accelerate(model, config, fovea.parallel.Mesh(**axes)) as handle:
        if compiled:
            getattr(model, compiled)(fullgraph=True, backend="eager")
        out = forward(model, given)
        share = sum(x.numel() for x in block.parameters()) / weights
    assert compiled or torch.equal(forward(model, given), stock)
    return error(out, alone), handle.report().rows[-1], share


@pytest.mark.parametrize("mesh", ["ulysses", "tp", *map(slow, ("ring", "ulysses+tp", "attn2d"))])
def test_matches_one_rank(mesh):
    for wrong, row, share in on(mesh).run(_on_rank, MESHES[mesh], EXACT, fused=mesh == "tp"):
        assert wrong < 3e-6
        assert (row.scheme is None, row.shape[1]) == (mesh == "tp", 25 + 77 + h3.AUDIO + 231)
        assert share == pytest.approx(0.5 if "tp" in mesh else 1, abs=0.01)


def test_clustered_under_ulysses():
    config = Config(sparse=Clustered(0.3), kernel="fovea")
    for wrong, row, _ in on("ulysses").run(_on_rank, MESHES["ulysses"], config):
        assert (wrong < 3e-6, row.kernel[:11]) == (True, "Clustered +")


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["ulysses", "tp"])
@pytest.mark.parametrize("compiled", ["compile", "compile_repeated_blocks"])
def test_compiled(mesh, compiled):
    for wrong, *_ in on(mesh).run(_on_rank, MESHES[mesh], EXACT, compiled=compiled):
        assert wrong < 3e-6


def _on_rank_trained(folder, axes):
    model, given = h3.load(folder), h3.inputs(references=[((7, 4, 5), 6)])
    config = Config("fast", quant=None)
    with fovea.accelerate(model, config):
        alone = forward(model, given)
    handle = fovea.accelerate(model, config, fovea.parallel.Mesh(**axes))
    return error(forward(model, given), alone), handle.report().rows[-1].kernel


@pytest.mark.parametrize("mesh", ["ulysses", "tp", slow("ring")])
def test_trained_checkpoint(mesh, tmp_path):
    contract = {"vsa_sparsity": 0.5, "vsa_tile_size": 64, "vsa_ref_keep_rate": 0.5}
    h3.save_with_gates(tmp_path, contract)
    for wrong, kernel in on(mesh).run(_on_rank_trained, tmp_path, MESHES[mesh]):
        assert (wrong < 3e-6, kernel[:5]) == (True, "Vsa +")
