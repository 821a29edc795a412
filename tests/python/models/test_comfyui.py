"""The ComfyUI nodes, on a stand-in that does as ComfyUI does in `test_real_comfyui.py`."""

import copy
import runpy
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fovea
from fovea import Clustered, Config, Sage, Sla, Sol
from fovea.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

from ..support import reference
from ..support.comfyui import (  # noqa: F401
    PACKAGE,
    SLOT,
    example_workflow,
    launched_fixture,
    patch_fixture,
    report,
)
from ..support.models import kernels_fixture, kinds, prefer_fixture  # noqa: F401
from ..support.modes import assert_matches, assert_same_bits, error
from ..support.sparsity import EAGERLY

NODE = NODE_CLASS_MAPPINGS["FoveaAttention"]
DECLINED = torch.zeros(())
TEXT = 24

pytestmark = pytest.mark.usefixtures("kernels")


def network(*names, **attributes):
    """An instance of the last of these classes, each of which derives from the one before."""
    kind = object
    for name in names:
        kind = type(name, (kind,), attributes)
    return kind()


def sigma_at(progress, shift=8):
    return shift * (1 - progress) / (1 + (shift - 1) * (1 - progress))


def schedule(steps):
    return [sigma_at(step / steps) for step in range(steps + 1)]


WAN = network("WanModel", patch_size=(1, 2, 2), ref_conv=None)
#: 4 frames of 8 by 12 tokens.
LATENT = (1, 16, 4, 16, 24)


class Model:
    """A ModelPatcher, with the sampler and the model that call what it holds."""

    def __init__(self, network=WAN, **options):
        self.diffusion_model, self.model_options = network, {"transformer_options": options}
        self.attachments, self.wrappers = {}, {"sampler_sample": {}, "apply_model": {}}

    def clone(self):
        return copy.deepcopy(self)

    def set_attachments(self, key, attachment):
        self.attachments[key] = attachment

    def get_attachment(self, key):
        return self.attachments.get(key)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind].setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers[kind].pop(key, None)

    def _wrapped(self, kind, run):
        executor = partial(lambda *_, **__: run())
        for wrapper in self.wrappers[kind].get("fovea", []):
            executor.class_obj = self
            executor = partial(wrapper, executor)
        return executor

    def sample(self, run, sigmas, adds_noise=True):
        model = SimpleNamespace(model_sampling=SimpleNamespace(percent_to_sigma=sigma_at))
        guider, noise = SimpleNamespace(inner_model=model), torch.full(LATENT, float(adds_noise))
        sample = self._wrapped("sampler_sample", run)
        return sample(guider, torch.tensor(sigmas), {}, None, noise, noise, None, True)

    def forward(self, run, sigma=0.5, latent=LATENT, options=None, **conditions):
        inputs = (torch.empty(latent), torch.tensor([sigma]), None, torch.empty(1, TEXT, 8), None)
        return self._wrapped("apply_model", run)(*inputs, options or {}, **conditions)

    def attention(self, *args, options=(), **kwargs):
        """As a model's block calls it."""
        options = {**self.model_options["transformer_options"], **dict(options)}
        kwargs |= {"transformer_options": options, "_inside_attn_wrapper": True}

        def attention_pytorch(*own_args, **own_kwargs):
            assert (own_args, own_kwargs) == (args, kwargs)
            return DECLINED

        return options[SLOT](attention_pytorch, *args, **kwargs)


def test_node(random):
    model = Model(other=1)
    assert NODE_DISPLAY_NAME_MAPPINGS.keys() == NODE_CLASS_MAPPINGS.keys()
    q, k, v = random.qkv(1, 130, 2, 128)
    presets, _ = NODE.INPUT_TYPES()["required"]["preset"]
    assert len({NODE.IS_CHANGED(model=None, preset=preset) for preset in presets}) == 3
    for preset in presets:
        (patched,) = NODE().patch(model, preset)
        out = patched.clone().attention(q.flatten(2), k.flatten(2), v.flatten(2), 2)
        quant = None if preset == "exact" else Sage()
        assert_matches(out.view_as(q), reference.attention(q, k, v)[0], quant)
        (row,) = report(patched)
        assert row.calls == patched.model_options["transformer_options"]["other"] == 1
    assert model.model_options == {"transformer_options": {"other": 1}}
    assert model.wrappers == Model().wrappers


def test_saved_workflows_find_their_widgets_in_place():
    inputs = NODE.INPUT_TYPES()
    assert list(inputs["required"]) == ["model", "preset"]
    assert list(inputs["optional"]) == ["config_file", "density", "dense_steps"]
    (saved,) = (node for node in example_workflow()["nodes"] if node["type"] == "FoveaAttention")
    defaults = [options["default"] for _, options in inputs["optional"].values()]
    assert saved["widgets_values"] == ["fast", *defaults]


def test_package(monkeypatch):
    assert runpy.run_path(PACKAGE / "__init__.py")["NODE_CLASS_MAPPINGS"] is NODE_CLASS_MAPPINGS
    assert f'version = "{fovea.__version__}"' in (PACKAGE / "pyproject.toml").read_text()
    monkeypatch.setitem(sys.modules, "fovea.integrations.comfyui", None)
    with pytest.raises(ImportError, match="in a checkout of fovea, run"):
        runpy.run_path(PACKAGE / "__init__.py")


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [(2, 70), (2, 2, 70), (2, 1, 1, 70)])
def test_layouts_and_masks(patch, random, kernels, skip_reshape, skip_output_reshape, mask_shape):
    # The batch, the queries and the key heads are all 2, so a misread mask would still broadcast.
    q, k, v = random.qkv(2, 2, 4, 64, keys=70, kv_heads=2)
    mask = random.keep(*mask_shape)
    given = [x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in (q, k, v)]
    model = patch(Model(), Config(kernel="fovea"))
    out = model.attention(*given, 4, mask, None, skip_reshape, skip_output_reshape, scale=0.2)
    assert out.shape == ((2, 4, 2, 64) if skip_output_reshape else (2, 2, 256))
    whole = mask[:, None] if mask.dim() == 3 else mask
    expected, _ = reference.attention(q, k, v, mask=whole.expand(2, 4, 2, 70), scale=0.2)
    assert_matches(out.transpose(1, 2) if skip_output_reshape else out.view_as(q), expected, None)
    assert kinds(kernels) == {"exact": 1}


def test_precision_that_the_model_asks_for(patch, random, kernels):
    x = random.normal(1, 70, 128)
    model = patch(Model(), Config("8bit", kernel="fovea"))
    model.attention(x, x, x, heads=1)
    model.attention(x, x, x, heads=1, low_precision_attention=False)
    assert model.attention(x, x, x, heads=1, attn_precision=torch.float32) is DECLINED
    assert kinds(kernels) == {"int8": 1, "exact": 1}
    chained = patch(Model(**{SLOT: lambda stock, *args, **kw: stock(*args, **kw) + 1}), Config())
    assert chained.attention(x, x, x, 1, attn_precision=torch.float32) == 1


def frames_kept(frames, *kept):
    mask = torch.ones(1, 1, frames, 2, 2)
    mask[:, :, list(kept)] = 0.3
    return mask


def control(*references):
    """VACE's two latents and its mask, for a video whose second frame is given."""
    context = torch.ones(1, 1, 96, 4, 16, 24)
    context[:, :, 32:, 1] = 0
    context[:, :, 16:, list(references)] = 0
    return context


VACE = network("WanModel", "VaceWanModel", ref_conv=None, patch_size=(1, 2, 2))
IMAGE = torch.empty(1, 16, 1, 16, 24)
PATCH = {"patch_size": (1, 2, 2)}
HUNYUAN = network("HunyuanVideo", double_blocks=[object()], **PATCH)
OLD_HUNYUAN = network(
    "HunyuanVideo", double_blocks=[SimpleNamespace(flipped_img_txt=True)], **PATCH
)
LTX = network("LTXVModel", "LTXAVModel")
LTX_SHAPES = {"latent": (1, 1, 9), "latent_shapes": [(1, 128, 5, 8, 12), (1, 8, 10, 16)]}
GUIDED = {"keyframe_idxs": torch.empty(1, 3, 96, 2), "denoise_mask": frames_kept(5, 0, 2, 4)}

#: A model, a forward's inputs, the tokens of its self-attention, and those that must be exact.
LAYOUTS = {
    "wan": (WAN, {"latent": (1, 16, 4, 15, 23)}, 384, None),
    "wan 5b": (WAN, {"denoise_mask": frames_kept(4, 0)}, 384, (0, 96)),
    "wan, all of it masked": (WAN, {"denoise_mask": frames_kept(4, 0, 1, 2, 3)}, 384, None),
    "wan fun": (
        network("WanModel", ref_conv=object(), **PATCH),
        {"reference_latent": IMAGE[:, :, 0]},
        480,
        (0, 96),
    ),
    "wan s2v": (
        network("WanModel", "WanModel_S2V", ref_conv=None, **PATCH),
        {"reference_latent": IMAGE},
        480,
        (384, 480),
    ),
    "wan vace": (VACE, {"vace_context": control(0)}, 384, (0, 96)),
    "wan vace, no reference": (VACE, {"vace_context": control()}, 384, None),
    "wan animate": (network("WanModel", "AnimateWanModel", **PATCH), {}, 384, (0, 96)),
    "wan scail": (
        network("WanModel", "SCAILWanModel", **PATCH),
        {"reference_latent": IMAGE},
        576,
        ((0, 96), (480, 576)),
    ),
    "hunyuan": (HUNYUAN, {"ref_latent": IMAGE}, 504, (0, 120)),
    "hunyuan, from an image": (HUNYUAN, {"guiding_frame_index": 0}, 408, (0, 120)),
    "older hunyuan": (OLD_HUNYUAN, {"ref_latent": IMAGE}, 504, ((0, 96), (480, 504))),
    "ltx": (LTX, LTX_SHAPES | GUIDED, 450, ((0, 96), (192, 288), (384, 450))),
    "h3": (
        network("MiniMaxH3Model", **PATCH),
        {"latent": (1, 1, 9), "latent_shapes": [(1, 24, 4, 16, 24), (1, 32, 2, 10)]},
        524,
        (0, 140),
    ),
    "flux": (
        network("Flux", patch_size=2),
        {"latent": (1, 16, 32, 48)},
        424,
        ((0, 24), (408, 424)),
    ),
}


@pytest.mark.parametrize(("net", "inputs", "tokens", "sink"), LAYOUTS.values(), ids=LAYOUTS)
def test_all_but_the_generated_video_is_exact(patch, random, net, inputs, tokens, sink):
    model = patch(Model(net), Config(sparse="clustered", kernel="fovea"))
    q, k, v = random.qkv(1, tokens, 1, 128)
    out = model.forward(partial(model.attention, *(x.flatten(2) for x in (q, k, v)), 1), **inputs)
    assert_same_bits(out.view_as(q), fovea.attention(q, k, v, sparse=Clustered(sink=sink)))


@pytest.mark.parametrize("shown", [9, TEXT])
def test_hunyuan_videos_additive_key_mask(patch, random, shown):
    model = patch(Model(HUNYUAN), Config(sparse="clustered", kernel="fovea"))
    q, k, v = random.qkv(1, 408, 1, 128)
    mask = q.new_zeros(1, 1, 408)
    mask[..., shown:TEXT] = -torch.finfo(q.dtype).max
    out = model.forward(partial(model.attention, *(x.flatten(2) for x in (q, k, v)), 1, mask))
    expected = fovea.attention(q, k, v, mask=mask[None] == 0, sparse=Clustered(sink=(0, TEXT)))
    assert_same_bits(out.view_as(q), expected)


def test_sol_follows_the_timestep_the_layer_and_the_tokens(patch, random):
    sol = Sol(token_order="hilbert")
    config = Config(sparse=sol, dense_layers="0", disabled_until_timestep=0.6, kernel="fovea")
    q, k, v = random.qkv(1, 384, 1, 128)
    dense, chroma = fovea.attention(q, k, v), network("Chroma")
    double = {"block_index": 1, "total_blocks": 19, "block_type": "double"}
    single = {"block_index": 0, "block_type": "single", "img_slice": [64, 384]}
    for net, sigma, blocks, expected in [
        (WAN, 0.5, [{"block_index": 1}], fovea.attention(q, k, v, sparse=sol, grid=(4, 8, 12))),
        (WAN, 0.7, [{"block_index": 1}], dense),
        (WAN, 0.5, [{"block_index": 0}], dense),
        (WAN, 0.5, [{}], dense),
        (network("WanModel", "CausalWanModel"), 0.5, [{"block_index": 1}], dense),
        (chroma, 0.5, [double], dense),
        (chroma, 0.5, [single], dense),
        (chroma, 0.5, [double, single], fovea.attention(q, k, v, sparse=Sol(sink=(0, 64)))),
    ]:
        model = patch(Model(net), config)
        attend = partial(model.attention, *(x.flatten(2) for x in (q, k, v)), 1)
        *_, out = model.forward(lambda: [attend(options=each) for each in blocks], sigma)  # noqa: B023
        assert_same_bits(out.view_as(q), expected)
        assert expected is dense or error(expected, dense) > 0.1


def test_sla_runs_in_the_first_step_and_layer_too(patch, random):
    model, (q, k, v) = patch(Model(), Config(sparse=Sla(0.5))), random.qkv(1, 384, 1, 128)
    out = model.forward(partial(model.attention, *(x.flatten(2) for x in (q, k, v)), 1), 1.0)
    assert_same_bits(out.view_as(q), fovea.attention(q, k, v, sparse=Sla(0.5)))


def test_another_model_is_sparse_only_if_a_config_asks(patch, random, launched):
    model = Model(network("Other"))
    for config, expected in [(EAGERLY, []), (Config(sparse="clustered", kernel="fovea"), [2048])]:
        patched = patch(model, config)
        for x in (random.normal(1, tokens, 64) for tokens in (300, 2048)):
            patched.forward(partial(patched.attention, x, x, x, 1))
        assert [call.q.shape[1] for call in launched] == expected


def test_layers_and_roles_without_an_index(patch, random):
    """LTX-2, whose guidance leaves out the self-attention of some blocks."""
    model = patch(Model(LTX), Config("fast", min_tokens=1, kernel="fovea", dense_layers="0,3"))
    video, audio, text = (random.normal(1, tokens, 128) for tokens in (480, 10, TEXT))

    def blocks():
        for _ in (0, 1, 3, 4):
            for q, k in [(video, video), (video, text), (audio, audio), (audio, video)]:
                model.attention(q, k, k, 1)

    model.forward(blocks, options={"stg_self_attn_blocks": [2]}, **LTX_SHAPES)
    assert {(row.role, row.layers, row.kernel.split(" on ")[0]) for row in report(model)} == {
        ("self", (0, 3), "Sage()"),
        ("self", (1, 4), "Clustered + Sage()"),
        ("cross", (0, 1, 3, 4), "exact"),
        ("audio_self", (0, 1, 3, 4), "exact"),
    }


def test_text_is_never_taken_for_the_video(patch, random, launched):
    config, text = Config("8bit", sparse="clustered", kernel="fovea"), random.normal(1, TEXT, 128)
    for net, role in [(HUNYUAN, "refiner"), (WAN, "self")]:
        model = patch(Model(net), config)
        model.forward(partial(model.attention, text, text, text, 1), latent=(1, 16, 1, 8, 12))
        assert [row.role for row in report(model)] == [role]
    assert not launched


def generate(model, x, launched, sigmas, called_at=None, **options):
    """A letter for each forward of a model of two layers: S if one of them was sparse."""

    def forward(sigma):
        launched.clear()
        model.forward(lambda: [model.attention(x, x, x, 1) for _ in range(2)], sigma)
        return ".S"[len(launched)]

    return model.sample(lambda: "".join(map(forward, called_at or sigmas[:-1])), sigmas, **options)


TEN = schedule(10)


@pytest.mark.parametrize(
    ("sigmas", "options", "expected"),
    [
        (schedule(4), {}, ".SSS"),
        (TEN, {}, "..SSSSSSSS"),
        # A sampler that rounds its sigmas, and one that calls the model between them.
        (TEN, {"called_at": [sigma + 1e-5 for sigma in TEN[:4]]}, "..SS"),
        (TEN, {"called_at": [sigma_at(i / 20) for i in range(6)]}, "....SS"),
        # From an image, and then Wan 2.2's two models, with two places to switch.
        (TEN[5:], {}, ".SSSS"),
        (TEN[:6], {}, "..SSS"),
        (TEN[5:], {"adds_noise": False}, "SSSSS"),
        (TEN[:2], {}, "."),
        (TEN[1:], {"adds_noise": False}, ".SSSSSSSS"),
        # An inversion, whose first step has the least noise.
        (schedule(4)[::-1], {"called_at": [0.0, 1.0], "adds_noise": False}, "S."),
    ],
)
def test_steps(patch, random, launched, sigmas, options, expected):
    model, x = patch(Model(), EAGERLY), random.normal(1, 384, 128)
    for _ in range(2):
        assert generate(model, x, launched, sigmas, **options) == expected
        assert sum(row.calls for row in report(model)) == 2 * len(expected)


@pytest.mark.parametrize(
    ("dense_steps", "expected"), [("2", "..S"), (" 34% ", ".SS"), ("0", "SSS")]
)
def test_widgets(random, prefer, launched, monkeypatch, dense_steps, expected):
    monkeypatch.setattr("fovea.config._policy._AUTO_MIN_TOKENS", 1)
    (model,) = NODE().patch(Model(), "fast", "", 0.5, dense_steps)
    smooth = 1 + random.normal(1, 384, 128) / 8
    generate(model, smooth, launched, schedule(3))
    (row,) = (row for row in report(model) if "Clustered" in row.kernel)
    assert (row.layers, row.calls, row.density) == ((1,), expected.count("S"), 0.5)
    assert row.error < 0.25


def test_widgets_that_are_refused():
    with pytest.raises(ValueError, match="dense_steps is 'some'"):
        NODE().patch(Model(), "fast", dense_steps="some")
    with pytest.raises(ValueError, match="density is 0"):
        NODE().patch(Model(), "fast", density=0)


def test_a_later_node_takes_the_place_of_an_earlier(patch, random, prefer):
    prefer("sdpa")
    first = patch(Model(), EAGERLY)
    model, x = patch(first, Config()), random.normal(1, 384, 128)
    model.forward(partial(model.attention, x, x, x, 1))
    assert [row.kernel for row in report(model)] == ["sdpa"] and not list(report(first))
    assert len(model.wrappers["apply_model"]["fovea"]) == 1


def test_each_thread_counts_its_own_layers(patch, random):
    model, x = patch(Model(), Config(kernel="fovea")), random.normal(1, 384, 128)
    attend = partial(model.attention, x, x, x, 1)
    other = threading.Thread(target=model.forward, args=[attend])

    def blocks():
        attend()
        other.start()
        other.join()
        attend()

    model.forward(blocks)
    assert [(row.layers, row.calls) for row in report(model)] == [((0, 1), 3)]


def test_report_node(patch, random, launched, monkeypatch):
    shown = {}
    server = SimpleNamespace(send_progress_text=lambda text, node: shown.update({node: text}))
    module = SimpleNamespace(PromptServer=SimpleNamespace(instance=server))
    monkeypatch.setitem(sys.modules, "server", module)

    def show(model):
        given = NODE_CLASS_MAPPINGS["FoveaReport"]().show(model, "the latent", "7")
        assert given == {"ui": {"text": (shown["7"],)}, "result": ("the latent", shown["7"])}
        return shown["7"]

    model = patch(Model(), EAGERLY)
    assert "has not passed through" in show(Model())
    assert "No attention call reached fovea" in show(model)
    generate(model, random.normal(1, 384, 128), launched, TEN[5:], adds_noise=False)
    heading, sparse, _ = show(model).split("\n\n")
    assert heading == "Steps 6 to 10 of 10"
    assert sparse.startswith("self attention, layers 1, late steps: Clustered + Sage() on")
    assert "5 calls of 384 by 384 tokens" in sparse and "density 17%" in sparse


@pytest.mark.parametrize("is_flat", [False, True])
def test_what_fovea_does_not_run_goes_to_the_earlier_override(patch, random, prefer, is_flat):
    prefer("sdpa")
    q, k, v = (x.flatten(2) for x in random.qkv(1, 70, 2, 64))
    theirs = random.normal(1, 70, 128) if is_flat else random.normal(1, 2, 70, 64)
    model = patch(Model(**{SLOT: lambda *_, **__: theirs}), Config("8bit"))
    assert torch.equal(model.attention(q, k, v, 2, skip_output_reshape=not is_flat), theirs)
    (row,) = report(model)
    assert row.kernel == "the earlier override"


def test_training_is_left_to_comfyui(patch, random):
    x = random.normal(1, 70, 128).requires_grad_()
    assert patch(Model(), Config(kernel="fovea")).attention(x, x, x, 1) is DECLINED


def test_guard_tells_layers_apart_and_judges_each_generation(patch, random, prefer, caplog):
    model, (q, k, v) = patch(Model(network("Other")), Config("8bit")), random.qkv(1, 300, 1, 128)
    caplog.set_level("INFO", "fovea")

    def blocks(*factors):
        for queries in (factor * q for factor in factors):
            given = (x.flatten(2) for x in (queries, k, v))
            out = model.attention(*given, 1, options={"block_index": 0})
            assert error(out.view_as(q), reference.attention(queries, k, v)[0]) < 0.06

    for factors, expected in [((1, 50), [("Sage", 3), ("exac", 3)]), ((1, 1), [("Sage", 6)])]:
        forward = partial(model.forward, partial(blocks, *factors))
        model.sample(partial(list, map(forward, TEN[:3])), TEN[:4])
        assert [(row.kernel[:4], row.calls) for row in report(model)] == expected
    assert len(caplog.messages) == 2


def test_refused_configs(patch):
    with pytest.raises(NotImplementedError, match="sparse is vsa"):
        patch(Model(), Config(sparse="vsa"))
    with pytest.raises(ValueError, match="roles has audio_cross"):
        patch(Model(), Config(overrides=[{"roles": "audio_cross", "quant": True}]))
