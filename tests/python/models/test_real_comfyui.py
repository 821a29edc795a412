"""The nodes in a real ComfyUI, on the CPU. They skip unless FOVEA_COMFYUI names its checkout."""

import asyncio
import importlib
import inspect
import shutil
import sys

import pytest
import torch

from fovea import Config
from fovea._sparse import _sinks
from fovea.integrations.comfyui import NODE_CLASS_MAPPINGS

from ..support import reference
from ..support.comfyui import (  # noqa: F401
    PACKAGE,
    SLOT,
    example_workflow,
    launched_fixture,
    patch_fixture,
    report,
)
from ..support.models import kernels_fixture, prefer_fixture  # noqa: F401
from ..support.modes import error
from ..support.real_comfyui import TEXT, WIDTH, Job, build, guide_positions, normal, vace_reference
from ..support.sparsity import EAGERLY

pytestmark = pytest.mark.usefixtures("kernels")


# Each latent has 4 frames of 8 by 12 tokens.
VIDEO, LTX, H3 = [(1, 16, 4, 16, 24)], [(1, 128, 4, 8, 12)], [(1, 24, 4, 16, 24), (1, 32, 2, 10)]
IMAGE = normal(1, 16, 1, 16, 24)
WHOLE = {"attention_mask": torch.ones(1, TEXT, dtype=torch.long)}
PADDED = {"attention_mask": (torch.arange(TEXT) < 9).long()[None]}
GUIDE = {"keyframe_idxs": guide_positions(96)}
KEYFRAME = {"resolved_frame_index": 0, "latent": normal(1, 24, 1, 16, 24)}
REFERENCE = {"kind": "image", "latent_h": 8, "latent_w": 10, "latent": normal(1, 24, 1, 8, 10)}


class Clip:
    def __init__(self, width):
        self.penultimate_hidden_states = self.last_hidden_state = normal(1, 257, width)


JOBS = {
    "wan": Job("wan", VIDEO),
    "wan, odd sizes": Job("wan", [(1, 16, 4, 15, 23)]),
    "wan, from an image": Job("wan-i2v", VIDEO, {"clip_vision_output": Clip(1280)}),
    "wan, phantom": Job("wan", VIDEO, {"time_dim_concat": IMAGE}),
    "wan fun, a reference": Job("wan-fun", VIDEO, {"reference_latents": [IMAGE]}),
    "wan 5b, from an image": Job("wan-5b", [(1, 48, 4, 16, 24)], kept=(0,)),
    "wan vace": Job("wan-vace", VIDEO),
    "wan vace, a reference": Job("wan-vace", VIDEO, vace_reference(VIDEO[0])),
    "wan s2v": Job("wan-s2v", VIDEO, {"reference_latents": [IMAGE]}),
    "wan animate": Job("wan-animate", VIDEO),
    "wan scail": Job(
        "wan-scail",
        VIDEO,
        {"reference_latents": [IMAGE], "pose_video_latent": normal(1, 16, 4, 8, 12)},
    ),
    "hunyuan": Job("hunyuan", VIDEO, WHOLE),
    "hunyuan, padded": Job("hunyuan", VIDEO, PADDED),
    "hunyuan, a reference": Job("hunyuan", VIDEO, {"ref_latent": IMAGE}),
    "hunyuan, from an image": Job("hunyuan", VIDEO, {"guiding_frame_index": 0}, kept=(0,)),
    "hunyuan 1.5": Job(
        "hunyuan-1.5",
        [(1, 32, 4, 8, 12)],
        {"conditioning_byt5small": normal(1, 7, 1472), "clip_vision_output": Clip(1152)},
    ),
    "ltxv": Job("ltxv", LTX, PADDED),
    "ltxv, an image and a guide": Job("ltxv", [(1, 128, 5, 8, 12)], WHOLE | GUIDE, kept=(0, 4)),
    "ltx-2": Job("ltx-2", [*LTX, (1, 8, 10, 16)], text_width=2 * WIDTH),
    "ltx-2, two images": Job("ltx-2", [*LTX, (1, 8, 10, 16)], {}, (0, 2), 2 * WIDTH),
    "h3": Job("h3", H3),
    "h3, a keyframe": Job("h3", H3, {"minimax_keyframes": [KEYFRAME]}),
    "h3, a reference": Job("h3", H3, {"minimax_refs": [REFERENCE]}),
    "flux kontext": Job("flux", [(1, 16, 32, 48)], {"reference_latents": [normal(1, 16, 8, 8)]}),
}
WAN = JOBS["wan"]
every_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def watched(model, see):
    """The model under one more override, which gives `see` each call and a way to make it."""
    model = model.clone()
    options = model.model_options["transformer_options"]
    before = options.get(SLOT, lambda stock, *args, **kwargs: stock(*args, **kwargs))
    options[SLOT] = lambda stock, *args, **kw: see(lambda: before(stock, *args, **kw), *args[:3])
    return model


def is_main(q, k):
    return q.shape[-2] == k.shape[-2] > 300


def trace(job, model, launched, **options):
    """A letter for each main self-attention, S if it was sparse, and a word for each forward."""
    letters = []

    def see(call, q, k, _):
        before, out = len(launched), call()
        assert is_main(q, k) or len(launched) == before
        letters.extend(".S"[len(launched) > before] * is_main(q, k))
        return out

    def forward(executor, *args, **kwargs):
        letters.append(" ")
        return executor(*args, **kwargs)

    model = watched(model, see)
    model.add_wrapper("apply_model", forward)
    assert job.sample(model, **options).isfinite().all()
    return "".join(letters).strip()


def generated_tokens(job):
    """Those whose values in stock ComfyUI's first layer depend on the video's noise."""
    values = []

    def see(call, q, k, v):
        values.extend([v.transpose(0, -2).flatten(1).clone()] * is_main(q, k))
        return call()

    firsts = []
    for seed in (1, 2):
        job.sample(watched(build(job.model), see), steps=1, seed=seed)
        firsts.append(values[0])
        values.clear()
    return (firsts[0] != firsts[1]).any(1)


@every_job
def test_exact_matches_stock(job, patch):
    model = patch(build(job.model), Config(kernel="fovea"))
    cfg = 1.0 if job.model == "hunyuan" else 3.0  # ComfyUI cannot batch its mask or its reference.
    stock = job.sample(build(job.model), steps=2, cfg=cfg)
    assert error(job.sample(model, steps=2, cfg=cfg), stock) < 0.02
    assert {row.kernel for row in report(model)} == {"exact on cpu"}


@every_job
def test_sparse_but_for_the_first_step_and_layer(job, patch, launched):
    dense, sparse = "...", ".SS"
    if job.model == "wan-vace":  # Its control block follows the first block.
        source = inspect.getsource(type(build(job.model).model.diffusion_model))
        dense, sparse = "....", "..SS" if "block_index" in source else ".SSS"
    model = patch(build(job.model), EAGERLY)
    assert trace(job, model, launched) == " ".join([dense, sparse, sparse, sparse])


@every_job
def test_all_but_the_generated_video_is_exact(job, patch, launched):
    job.sample(patch(build(job.model), Config(sparse="clustered", kernel="fovea")), steps=1)
    others = ~generated_tokens(job)
    if job.model == "wan-animate" or "vace_frames" in job.conditions:  # The reference has noise.
        others[:96] = True
    assert len(launched) >= 3
    for q, k, v, options, out in launched:
        sink = torch.zeros_like(others)
        for start, stop in _sinks.ranges(options["sparse"].sink):
            sink[start:stop] = True
        assert torch.equal(sink, others)
        exact, _ = reference.attention(q, k, v, mask=options.get("mask"))
        used = others & options["mask"].flatten() if "mask" in options else others
        assert not used.any() or error(out[:, used], exact[:, used]) < 0.01
        assert error(out[:, ~others], exact[:, ~others]) > 0.02


def test_hunyuan_videos_padding_stays_hidden(patch, launched):
    job = JOBS["hunyuan, padded"]
    model = patch(build(job.model), Config(sparse={"algorithm": "clustered", "density": 1}))
    stock = job.sample(build(job.model), steps=1)
    assert (
        error(job.sample(model, steps=1), stock)
        < error(JOBS["hunyuan"].sample(model, 1), stock) / 5
    )
    assert int((~launched[0].options["mask"]).sum()) == TEXT - 9


def dense_forwards(job, model, launched, **options):
    """How many forwards were dense, which must be the first, and how many there were."""
    is_sparse = ["S" in word for word in trace(job, model, launched, **options).split()]
    assert is_sparse == sorted(is_sparse)
    return is_sparse.count(False), len(is_sparse)


def shifted(model, shift):
    nodes = importlib.import_module("comfy_extras.nodes_model_advanced")
    return nodes.ModelSamplingSD3().patch(model, shift)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sampler": "uni_pc"}, (2, 10)),
        ({"sampler": "dpmpp_2m_sde"}, (2, 10)),
        ({"sampler": "lcm", "scheduler": "beta"}, (2, 10)),
        # Its second call of a step has the next step's sigma.
        ({"sampler": "heun"}, (3, 19)),
        ({"sampler": "dpmpp_sde"}, (4, 19)),
        ({"cfg": 3.0}, (2, 10)),
        ({"denoise": 0.5}, (2, 10)),
        ({"start_step": 5}, (1, 5)),
    ],
    ids=str,
)
def test_steps_of_one_sampler_twice(patch, launched, options, expected):
    model = patch(build("wan"), EAGERLY)
    for _ in range(2):
        assert dense_forwards(WAN, model, launched, steps=10, **options) == expected


@pytest.mark.parametrize(
    ("steps", "switch", "shift", "dense"),
    [(4, 2, 5, (1, 0)), (20, 10, 8, (4, 0)), (20, 3, 8, (3, 1))],
)
def test_steps_of_wan_22s_two_models(patch, launched, steps, switch, shift, dense):
    high, low = (shifted(patch(build("wan"), EAGERLY), shift) for _ in range(2))
    # The second runs first, as it does when ComfyUI has cached the other's result.
    second = dense_forwards(WAN, low, launched, steps=steps, start_step=switch, seed=None)
    first = dense_forwards(WAN, high, launched, steps=steps, last_step=switch)
    assert (first, second) == ((dense[0], switch), (dense[1], steps - switch))


def test_compiled(patch, launched, fresh_compiler):
    compiler = importlib.import_module("comfy_api.torch_helpers")
    model = patch(build("wan"), EAGERLY)
    eager, compiled = WAN.sample(model), model.clone()
    compiler.set_torch_compile_wrapper(compiled, "eager")
    assert error(WAN.sample(compiled), eager) < 1e-3
    assert len(launched) == 2 * 6


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    """ComfyUI's registry of nodes, with folders of this test's own."""
    _, nodes, paths = map(importlib.import_module, ("server", "nodes", "folder_paths"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # The loader adds to it.
    monkeypatch.setattr(nodes, "NODE_CLASS_MAPPINGS", dict(nodes.NODE_CLASS_MAPPINGS))
    monkeypatch.setattr(paths, "output_directory", str(tmp_path / "output"))
    monkeypatch.setattr(paths, "filename_list_cache", {})
    for name in ("custom_nodes", "diffusion_models", "text_encoders", "vae"):
        (tmp_path / name).mkdir()
        _, suffixes = paths.folder_names_and_paths[name]
        monkeypatch.setitem(paths.folder_names_and_paths, name, ([str(tmp_path / name)], suffixes))
    return nodes


def test_one_line_file_and_a_prompt_without_the_newer_widgets(nodes, tmp_path):
    (tmp_path / "custom_nodes" / "fovea_node.py").write_text(
        "from fovea.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS"
    )
    (tmp_path / "diffusion_models" / "wan.safetensors").touch()
    asyncio.run(nodes.init_external_custom_nodes())
    loader = {"unet_name": "wan.safetensors", "weight_dtype": "default"}
    inputs = {"model": ["1", 0], "preset": "fast", "config_file": ""}
    prompt = {
        "1": {"class_type": "UNETLoader", "inputs": loader},
        "2": {"class_type": "FoveaAttention", "inputs": inputs},
    }
    validate = importlib.import_module("execution").validate_inputs
    assert asyncio.run(validate("id", prompt, "2", {}))[:2] == (True, [])


def as_prompt(workflow, classes):
    """What ComfyUI's page sends for a workflow: links and widgets, by their inputs' names."""
    links = {link: [str(source), slot] for link, source, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        inputs = {each["name"]: links.get(each["link"]) for each in node["inputs"]}
        declared = classes[node["type"]].INPUT_TYPES()
        names = [*declared["required"], *declared.get("optional", ())]
        values = [value for value in node["widgets_values"] if value != "randomize"]
        widgets = dict(zip((name for name in names if name not in inputs), values, strict=False))
        linked = {name: link for name, link in inputs.items() if link}
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": linked | widgets}
    return prompt


class Server:
    """What the executor and the nodes tell the page."""

    client_id = last_node_id = None

    def __init__(self):
        self.texts = {}

    def send_progress_text(self, text, node):
        self.texts[node] = text

    def send_sync(self, *_):
        pass


class TextEncoder:
    def tokenize(self, text):
        return len(text)

    def encode_from_tokens_scheduled(self, tokens):
        return [[normal(1, TEXT, WIDTH) * tokens / 50, {}]]


class Vae:
    def decode(self, latent):
        return latent[:, :3].sigmoid().permute(0, 2, 3, 4, 1)


def test_example_workflow(nodes, monkeypatch, tmp_path, prefer):
    """With other loaders, fewer steps and fewer frames, but `fast` as it is."""
    shutil.copytree(PACKAGE, tmp_path / "custom_nodes" / "fovea")
    asyncio.run(nodes.init_external_custom_nodes())
    for name in ("model_advanced", "hunyuan", "video"):
        path = importlib.import_module(f"comfy_extras.nodes_{name}").__file__
        assert asyncio.run(nodes.load_custom_node(path, module_parent="comfy_extras"))
    assert NODE_CLASS_MAPPINGS.items() <= nodes.NODE_CLASS_MAPPINGS.items()
    prompt = as_prompt(example_workflow(), nodes.NODE_CLASS_MAPPINGS)
    ids = {node["class_type"]: key for key, node in prompt.items()}
    for kind, folder, loaded in [
        ("UNETLoader", "diffusion_models", build("wan")),
        ("CLIPLoader", "text_encoders", TextEncoder()),
        ("VAELoader", "vae", Vae()),
    ]:
        (tmp_path / folder / next(iter(prompt[ids[kind]]["inputs"].values()))).touch()
        loader = nodes.NODE_CLASS_MAPPINGS[kind]
        monkeypatch.setattr(loader, loader.FUNCTION, lambda _, loaded=loaded, **__: (loaded,))
    prompt[ids["KSampler"]]["inputs"]["steps"] = 2
    prompt[ids["EmptyHunyuanLatentVideo"]]["inputs"]["length"] = 21

    execution, server = importlib.import_module("execution"), Server()
    page = importlib.import_module("server").PromptServer
    monkeypatch.setattr(page, "instance", server, raising=False)
    is_valid, _, outputs, errors = asyncio.run(execution.validate_prompt("id", prompt, None))
    assert is_valid and not errors
    executor = execution.PromptExecutor(server, cache_args={"lru": 0, "ram": 0, "ram_inactive": 0})
    executor.execute(prompt, "id", {}, outputs)
    assert executor.success, executor.status_messages
    assert list((tmp_path / "output").rglob("*.mp4"))
    text = server.texts[ids["FoveaReport"]]
    assert executor.history_result["outputs"][ids["FoveaReport"]] == {"text": [text]}
    assert "Steps 1 to 2 of 2" in text and "layers 1-2, late steps: Clustered + Sage()" in text, (
        text
    )


def test_metadata():
    parser = importlib.import_module("comfy_config.config_parser")
    found = parser.extract_node_configuration(str(PACKAGE))
    assert (found.project.name, found.tool_comfy.display_name) == ("fovea", "fovea")
    assert found.project.supported_os == ["POSIX :: Linux"]
