"""The ComfyUI node, against ComfyUI's calling convention. ComfyUI itself is not run."""

import copy
import sys

import pytest
import torch

import fovea
from fovea import Config, Sage, Sol
from fovea.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

from ..support import reference
from ..support.models import kernels_fixture, kinds, prefer_fixture  # noqa: F401
from ..support.modes import assert_matches, assert_same_bits, error

SLOT = "optimized_attention_override"
DECLINED = torch.zeros(())

pytestmark = pytest.mark.usefixtures("kernels")


class Model:
    """What the node uses of a ModelPatcher."""

    def __init__(self, **options):
        self.model_options = {"transformer_options": options}

    def clone(self):
        return copy.deepcopy(self)

    def attention(self, *args, options=(), **kwargs):
        """As a model's block calls it."""
        options = {**self.model_options["transformer_options"], **dict(options)}
        kwargs |= {"transformer_options": options, "_inside_attn_wrapper": True}

        def attention_pytorch(*own_args, **own_kwargs):
            assert (own_args, own_kwargs) == (args, kwargs)
            return DECLINED

        return options[SLOT](attention_pytorch, *args, **kwargs)


@pytest.fixture
def patch(tmp_path):
    def patch(config, model=None):
        config.save(tmp_path / "node.yaml")
        node = NODE_CLASS_MAPPINGS["FoveaAttention"]()
        inputs = {"model": model or Model(), "preset": "exact"}
        (patched,) = getattr(node, node.FUNCTION)(**inputs, config_file=f'"{tmp_path}/node.yaml"')
        return patched

    return patch


def test_node(random, tmp_path):
    node, model = NODE_CLASS_MAPPINGS["FoveaAttention"], Model(other=1)
    assert NODE_DISPLAY_NAME_MAPPINGS.keys() == NODE_CLASS_MAPPINGS.keys()
    q, k, v = random.qkv(1, 130, 2, 128)
    presets, _ = node.INPUT_TYPES()["required"]["preset"]
    assert len({node.IS_CHANGED(model=None, preset=preset) for preset in presets}) == 3
    for preset in presets:
        (patched,) = node().patch(model, preset)
        out = patched.clone().attention(q.flatten(2), k.flatten(2), v.flatten(2), 2)
        quant = None if preset == "exact" else Sage()
        assert_matches(out.view_as(q), reference.attention(q, k, v)[0], quant)
        (row,) = patched.model_options["transformer_options"][SLOT].report()
        assert row.calls == patched.model_options["transformer_options"]["other"] == 1
    assert model.model_options == {"transformer_options": {"other": 1}}
    assert "comfy" not in sys.modules


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [(2, 70), (2, 2, 70), (2, 1, 1, 70)])
def test_layouts_and_masks(patch, random, kernels, skip_reshape, skip_output_reshape, mask_shape):
    # The batch, the queries and the key heads are all 2, so a misread mask would still broadcast.
    q, k, v = random.qkv(2, 2, 4, 64, keys=70, kv_heads=2)
    mask = random.keep(*mask_shape)
    given = [x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in (q, k, v)]
    model = patch(Config(kernel="fovea"))
    out = model.attention(*given, 4, mask, None, skip_reshape, skip_output_reshape, scale=0.2)
    assert out.shape == ((2, 4, 2, 64) if skip_output_reshape else (2, 2, 256))
    whole = mask[:, None] if mask.dim() == 3 else mask
    expected, _ = reference.attention(q, k, v, mask=whole.expand(2, 4, 2, 70), scale=0.2)
    assert_matches(out.transpose(1, 2) if skip_output_reshape else out.view_as(q), expected, None)
    assert kinds(kernels) == {"exact": 1}


def test_precision_that_the_model_asks_for(patch, random, kernels):
    x = random.normal(1, 70, 128)
    model = patch(Config("8bit", kernel="fovea"))
    model.attention(x, x, x, heads=1)
    model.attention(x, x, x, heads=1, low_precision_attention=False)
    assert model.attention(x, x, x, heads=1, attn_precision=torch.float32) is DECLINED
    assert kinds(kernels) == {"int8": 1, "exact": 1}
    chained = patch(Config(), Model(**{SLOT: lambda stock, *args, **kw: stock(*args, **kw) + 1}))
    assert chained.attention(x, x, x, 1, attn_precision=torch.float32) == 1


def test_sparse_follows_the_step_the_layer_and_the_tokens(patch, random):
    sol = Sol(token_order="hilbert")
    model = patch(Config(sparse=sol, dense_layers="0", disabled_until_timestep=0.6, kernel="fovea"))
    q, k, v = random.qkv(1, 384, 1, 128)
    dense = fovea.attention(q, k, v)
    wan = {"block_index": 1, "grid_sizes": (2, 12, 16), "sigmas": torch.tensor([0.5])}
    flux = {"block_index": 0, "total_blocks": 19, "sigmas": wan["sigmas"]}
    single = {**flux, "block_type": "single", "img_slice": [64, 384]}
    for options, expected in [
        (wan, fovea.attention(q, k, v, sparse=sol, grid=(2, 12, 16))),
        ({**wan, "sigmas": torch.tensor([0.5, 0.7])}, dense),
        ({**wan, "sigmas": None}, dense),
        ({**wan, "block_index": 0}, dense),
        ({**wan, "block_index": None}, dense),
        ({**wan, "grid_sizes": (1, 12, 16)}, fovea.attention(q, k, v, sparse=Sol())),
        ({**flux, "block_type": "double", "block_index": 1}, dense),
        (single, fovea.attention(q, k, v, sparse=Sol(sink=(0, 64)))),
    ]:
        out = model.attention(q.flatten(2), k.flatten(2), v.flatten(2), 1, options=options)
        assert_same_bits(out.view_as(q), expected)
        assert expected is dense or error(expected, dense) > 0.1


@pytest.mark.parametrize("is_flat", [False, True])
def test_what_fovea_does_not_run_goes_to_the_earlier_override(patch, random, prefer, is_flat):
    prefer("sdpa")
    q, k, v = (x.flatten(2) for x in random.qkv(1, 70, 2, 64))
    theirs = random.normal(1, 70, 128) if is_flat else random.normal(1, 2, 70, 64)
    model = patch(Config("8bit"), Model(**{SLOT: lambda *_, **__: theirs}))
    assert torch.equal(model.attention(q, k, v, 2, skip_output_reshape=not is_flat), theirs)
    (row,) = model.model_options["transformer_options"][SLOT].report()
    assert row.kernel == "the earlier override"


def test_training_is_left_to_comfyui(patch, random):
    x = random.normal(1, 70, 128).requires_grad_()
    assert patch(Config(kernel="fovea")).attention(x, x, x, 1) is DECLINED


def test_guard_tells_layers_apart_that_have_no_index(patch, random, prefer, caplog):
    model, (q, k, v) = patch(Config("8bit")), random.qkv(1, 300, 1, 128)
    caplog.set_level("INFO", "fovea")
    for sigma in (0.9, 0.8, 0.7):
        options = {"sigmas": torch.tensor([sigma])}
        for queries in (q, 50 * q):
            out = model.attention(*(x.flatten(2) for x in (queries, k, v)), 1, options=options)
            assert error(out.view_as(q), reference.attention(queries, k, v)[0]) < 0.06
    rows = model.model_options["transformer_options"][SLOT].report()
    assert [(row.kernel[:4], row.calls) for row in rows] == [("Sage", 3), ("exac", 3)]
    assert len(caplog.messages) == 1


def test_refused_configs(patch):
    with pytest.raises(NotImplementedError, match="sparse is vsa"):
        patch(Config(sparse="vsa"))
    with pytest.raises(ValueError, match="roles has audio_self"):
        patch(Config(overrides=[{"roles": "audio_self", "quant": True}]))
