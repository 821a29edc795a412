"""A mesh is right on a model with a built-in adapter, or is refused. Each rank runs `_on_rank`."""

import pytest
import torch

import fovea
from fovea import Clustered, Config

from ..support import adapted
from ..support.adapted import arguments, forward
from ..support.models import slow
from ..support.modes import error
from ..support.ranks import world

SPARSE = Config(sparse=Clustered(0.3), kernel="fovea")
FORCING = {"enable_diffusion_forcing": True, "timestep": torch.tensor([[100.0, 500, 900]] * 2)}


def _on_rank(name, axis, changes=None):
    """The error against one rank, or the refusal. The calls are two steps with guidance."""
    model, calls = adapted.model(name), []
    for timestep in (0.6, 0.5) if axis == "cfg" else (0.5,):
        calls.append(given := arguments(name, timestep) | (changes or {}))
        if axis == "cfg" and "encoder_hidden_states" in given:
            calls.append(given | {"encoder_hidden_states": -given["encoder_hidden_states"]})
    # The other axes change how products round, which may move a token to another cluster.
    config = SPARSE if axis == "ulysses" else Config(kernel="fovea")
    try:
        with fovea.accelerate(model, config, fovea.parallel.Mesh(**{axis: 2})):
            outs = torch.cat([forward(model, given) for given in calls])
    except NotImplementedError as refusal:
        return str(refusal)
    with fovea.accelerate(model, config):
        return error(outs, torch.cat([forward(model, given) for given in calls]))


@pytest.mark.parametrize(
    ("name", "axis", "changes"),
    [
        ("vace", "ulysses", None),
        slow("vace", "tp", None),
        slow("skyreels", "tp", FORCING),
        *(
            slow(name, axis, None)
            for name in ("skyreels", "chronoedit")
            for axis in ("ulysses", "tp")
        ),
        *(slow(name, "ulysses", None) for name in ("wan-ti2v", "flux-kontext", "ltx2-keyframes")),
        *(
            slow(name, "cfg", None)
            for name in ("animate", "hunyuan15", "cogvideox15", "mochi", "cosmos2", "qwen", "krea2")
        ),
    ],
)
def test_matches_one_rank(name, axis, changes):
    adapted.built(name)  # It skips here if diffusers lacks the model.
    for wrong in world(2).run(_on_rank, name, axis, changes):
        assert wrong < 1e-5


@pytest.mark.parametrize(
    ("name", "axis", "changes", "message"),
    [
        ("animate", "ulysses", None, "face_adapter.0 has a WanAnimateFaceBlockAttnProcessor"),
        ("animate", "tp", None, "which cannot be split; the mesh's cfg axis works"),
        ("skyreels", "ulysses", FORCING, "diffusion forcing cannot run on a sharded sequence"),
        ("vace", "ulysses", {"control_hidden_states": torch.ones(2, 12, 2, 24, 30)}, "them equal"),
        ("hunyuan", "ulysses", None, "HunyuanVideo has no split"),
        ("cogvideox", "tp", None, "CogVideoX has no weight_cuts"),
        ("z-image", "cfg", None, "a ZImageTransformer2DModel cannot run on a mesh"),
    ],
)
def test_is_refused(name, axis, changes, message):
    for refusal in world(2).run(_on_rank, name, axis, changes):
        assert message in refusal
