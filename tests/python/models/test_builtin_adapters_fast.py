"""Where `fast` is really sparse on the models that have built-in adapters."""

import inspect
import itertools

import pytest
import torch
from PIL import Image

import fovea
from fovea import Config
from fovea.integrations._runtime import site

from ..support import adapted, models, zoo
from ..support.adapted import CASES, WORDS, arguments, forward
from ..support.models import diffusers, kernels_fixture, slow  # noqa: F401
from ..support.modes import error
from ..support.sparsity import EAGERLY, sparse_calls

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:In CPU autocast"),
    pytest.mark.filterwarnings("error:.* is not used"),
]

STACKS = ("blocks", "vace_blocks", "transformer_blocks", "single_transformer_blocks", "layers")


def sample(*quick, among=CASES):
    return pytest.mark.parametrize("name", [x if x in quick else slow(x) for x in among])


def two_steps(handle, model, name, device):
    """The last dense step of ten, and the first sparse one."""
    outs = []
    for step in (1, 2):
        with handle.at_step(step, 10):
            outs.append(forward(model, arguments(name, device=device)))
    return outs


@sample("hunyuan15")
@pytest.mark.usefixtures("fresh_compiler")
def test_is_sparse_after_the_first_layer_and_steps(name, device):
    model = adapted.model(name, device)
    stock = forward(model, arguments(name, device=device))
    handle = fovea.accelerate(model, EAGERLY)
    with sparse_calls() as calls:
        eager = two_steps(handle, model, name, device)
        assert calls.layers() == [[], [1]]
        for stack in STACKS:
            for block in getattr(model, stack, ()):
                block.compile(fullgraph=True, backend="eager")
        compiled = two_steps(handle, model, name, device)
        assert calls.layers() == [[], [1]]
    assert error(eager[0], stock) < 0.03
    assert not torch.equal(*eager)
    for ours, theirs in zip(compiled, eager, strict=True):
        assert error(ours, theirs) < (1e-5 if device.type == "cpu" else 0.02)


@pytest.mark.usefixtures("fresh_compiler")
def test_other_conditions_of_one_length_get_another_graph():
    """A CUDA graph holds its sink, and knows a call only by its shapes and constants."""
    model, given, graphs = adapted.model("wan-ti2v"), arguments("wan-ti2v"), []
    fovea.accelerate(model, Config(sparse=fovea.Clustered(), kernel="fovea"))
    model.blocks[1].attn1.compile(fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    counts = []
    for timestep in (given["timestep"], given["timestep"].flip(1), given["timestep"]):
        forward(model, given | {"timestep": timestep})
        counts.append(len(graphs))
    assert counts == [1, 2, 2]


@sample("qwen", among=["qwen", "hunyuan"])
@pytest.mark.usefixtures("fresh_compiler")
def test_another_prompts_length_compiles_nothing(name, monkeypatch):
    monkeypatch.setattr(site, "_LAYOUTS", {})
    model, graphs = adapted.model(name), []
    handle = fovea.accelerate(model, EAGERLY)
    blocks = getattr(model, "single_transformer_blocks", model.transformer_blocks)
    blocks[-1].attn.compile(fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    counts = []
    with sparse_calls() as calls, handle.at_step(5, 10):
        for words in (21, 19, 17):
            given = arguments(name)
            for key in itertools.chain(*CASES[name].padded.items()):
                given[key] = given[key][:, :words].contiguous()
            forward(model, given)
            counts.append(len(graphs))
        assert calls.layers() == [[1]] * 3
    assert counts == [1, 2, 2]


def _flow(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def _prompts(mask=None, shape=(WORDS, zoo.TEXT)):
    """The negative one is the shorter."""
    given = {}
    for sign, keep in zip(("", "negative_"), adapted.keep(), strict=True):
        given[f"{sign}prompt_embeds"] = torch.randn(1, *shape)
        given |= {f"{sign}{mask}": keep[None]} if mask else {}
    return given


def _video(frames=9):
    return {"num_frames": frames, "height": 192, "width": 240}


def _picture():
    return {"height": 320, "width": 416}


def _hunyuan():
    pooled = {f"{sign}pooled_prompt_embeds": torch.randn(1, zoo.TEXT) for sign in ("", "negative_")}
    return _prompts("prompt_attention_mask") | _video() | pooled | {"true_cfg_scale": 2}


def _z_image():
    captions = {name: list(x) for name, x in _prompts().items()}
    return captions | _picture()


#: Each has its class, its scheduler, its arguments, and the forwards that a step makes.
PIPELINES = {
    "mochi": (
        "MochiPipeline",
        lambda: _flow(invert_sigmas=True),
        lambda: _prompts("prompt_attention_mask") | _video(13),
        1,
    ),
    "cogvideox": (
        "CogVideoXPipeline",
        lambda: diffusers.CogVideoXDDIMScheduler(timestep_spacing="trailing"),
        lambda: _prompts() | _video(),
        1,
    ),
    "hunyuan": ("HunyuanVideoPipeline", lambda: _flow(shift=7), _hunyuan, 2),
    "skyreels": (
        "SkyReelsV2Pipeline",
        lambda: diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8
        ),
        lambda: _prompts() | _video(),
        2,
    ),
    "z-image": ("ZImagePipeline", lambda: _flow(shift=3), _z_image, 1),
    "qwen": (
        "QwenImagePipeline",
        lambda: _flow(use_dynamic_shifting=True),
        lambda: _prompts("prompt_embeds_mask") | _picture(),
        2,
    ),
    "krea2": (
        "Krea2Pipeline",
        lambda: _flow(use_dynamic_shifting=True),
        lambda: _prompts("prompt_embeds_mask", (WORDS, 2, zoo.TEXT)) | _picture(),
        2,
    ),
}


def pipeline(kind, **parts):
    """Without the text encoders, and without a VAE unless one is given."""
    if (cls := getattr(diffusers, kind, None)) is None:
        pytest.skip(f"diffusers {diffusers.__version__} has no {kind}")
    given = inspect.signature(cls).parameters.values()
    pipe = cls(**{each.name: None for each in given if each.default is each.empty} | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, steps, given):
    generator = torch.Generator().manual_seed(0)
    return pipe(**given, num_inference_steps=steps, generator=generator, output_type="latent")[0]


@sample("mochi", among=PIPELINES)
def test_pipelines_are_sparse_on_three_steps_of_four(name):
    kind, scheduler, given, passes = PIPELINES[name]
    pipe = pipeline(kind, transformer=adapted.model(name), scheduler=scheduler())
    fovea.accelerate(pipe, EAGERLY)
    with sparse_calls() as calls:
        assert generate(pipe, 4, given()).isfinite().all()
        assert calls.layers() == [[]] * passes + [[1]] * 3 * passes


@pytest.mark.exhaustive
@pytest.mark.parametrize("references", [0, 2])
def test_vace_pipelines_references_are_its_conditions(references):
    settings = CASES["vace"].settings | {"vace_in_channels": 72, "vace_layers": [0]}
    model, layouts = zoo.instance("WanVACETransformer3DModel", settings), []
    parts = {"vae": models._wan_parts()["vae"], "scheduler": _flow()}
    pipe = pipeline("WanVACEPipeline", transformer=model, **parts)
    fovea.accelerate(pipe, Config(sparse=lambda q, k, context: layouts.append(context.layout)))
    pictures = [Image.new("RGB", (48, 32), "red")] * references or None
    given = {"reference_images": pictures, "num_frames": 5, "height": 32, "width": 48}
    generate(pipe, 1, _prompts() | given)
    assert {(each.grid, each.conditions) for each in layouts} == {
        ((2 + references, 2, 3), ((0, 6 * references),) if references else ())
    }


def test_z_images_controlnet_may_call_its_refiners():
    model, given = adapted.model("z-image"), arguments("z-image")
    settings = {"dim": 256, "control_layers_places": [0], "control_in_dim": 4}
    controlnet = zoo.instance("ZImageControlNetModel", settings)
    parts = {"transformer": model, "controlnet": controlnet, "scheduler": _flow()}
    pipe = pipeline("ZImageControlNetPipeline", **parts)

    def hints():
        with torch.no_grad():
            return controlnet(**given, control_context=given["x"])[0]

    stock = hints()
    fovea.accelerate(pipe, EAGERLY)
    assert error(hints(), stock) < 0.03


def test_subclass_that_passes_its_arguments_on():
    model = adapted.model("cogvideox")

    class Logged(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model.__class__, given = Logged, arguments("cogvideox")
    leading = [given.pop(name) for name in ("hidden_states", "encoder_hidden_states", "timestep")]
    fovea.accelerate(model, EAGERLY)
    with torch.no_grad(), sparse_calls() as calls:
        model(*leading, **given)
    assert calls.layers() == [[1]]
