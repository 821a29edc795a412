"""`fovea.accelerate` beside what a model already has: backends, masks, ControlNets and VAEs."""

import logging
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask

import fovea
from fovea import Config, Sol, _core, _launch
from fovea.integrations._runtime import choice, local, masks

from ..support import models, reference
from ..support.models import (  # noqa: F401
    Calls,
    diffusers,
    forward,
    inputs,
    kernels_fixture,
    kinds,
    prefer_fixture,
    saved_fixture,
    transformer,
)
from ..support.modes import additive, error

dispatch = diffusers.models.attention_dispatch
EXACT = Config(kernel="fovea")
MATH = "_native_math"

pytestmark = [pytest.mark.usefixtures("prefer", "fresh_compiler"), models.UNCHANGED_IS_FINE]


@pytest.fixture
def backend_calls(monkeypatch):
    """The calls that reach the backend `MATH`, which stands in for sage or flash."""
    registry, calls = dispatch._AttentionBackendRegistry, []

    def backend(query, key, value, attn_mask=None, **_):
        if attn_mask is not None:
            raise ValueError("`attn_mask` is not supported")
        calls.append(query.shape)
        return fovea.tuning.Candidate()(query, key, value)

    monkeypatch.setitem(registry._backends, dispatch.AttentionBackendName(MATH), backend)
    # Older versions of diffusers make a model's backend the default too.
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    return calls


def unmasked(name):
    if name == "wan":
        return transformer(name), inputs(name, batch=1)
    model, given = models.other(name)
    return model, given | {"encoder_attention_mask": None}


@pytest.mark.parametrize("name", ["wan", "ltx-video"])
@pytest.mark.parametrize("when", ["before", "after", "default", "compiled"])
def test_what_fovea_does_not_run_goes_to_the_models_backend(name, when, backend_calls, prefer):
    prefer("sdpa")
    model, given = unmasked(name)
    stock = forward(model, given)
    if when == "before":
        model.set_attention_backend(MATH)
    handle = fovea.accelerate(model)
    if when in ("after", "compiled"):
        model.set_attention_backend(MATH)
    if when == "compiled":
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
    with dispatch.attention_backend(MATH if when == "default" else "native"):
        forward(model, given)
        backend_calls.clear()
        assert error(forward(model, given), stock) < 2e-6
    assert len(backend_calls) == 4
    assert {row.kernel for row in handle.report()} == {MATH}
    handle.remove()
    backends = {each._attention_backend for each in model.attn_processors.values()}
    assert backends == {None if when == "default" else MATH}


@pytest.mark.parametrize(("ms", "kernel"), [([1, 2], "exact on cpu"), ([2, 1], MATH)])
def test_fovea_must_beat_the_models_backend(ms, kernel, backend_calls, monkeypatch):
    monkeypatch.setattr(choice, "times", lambda *_: ms)
    model, given = unmasked("wan")
    model.set_attention_backend(MATH)
    handle = fovea.accelerate(model, "exact")
    forward(model, given)
    assert {(row.kernel, row.why) for row in handle.report()} == {(kernel, "fastest, timed here")}


def test_backend_that_refuses_a_call_does_not_get_it(backend_calls, prefer):
    prefer("sdpa")
    model, given = models.other("ltx-video")
    stock = forward(model, given)
    model.set_attention_backend(MATH)
    handle = fovea.accelerate(model)
    assert error(forward(model, given), stock) < 2e-6
    assert [row.kernel for row in handle.report()] == [MATH, "sdpa"]


def test_fovea_is_no_backend_of_diffusers():
    fovea.accelerate(models.other("ltx-video")[0])
    with pytest.raises(ValueError, match="not registered"), dispatch.attention_backend("fovea"):
        pass


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_is_left_or_refused():
    model, qkv = Calls(), tuple(torch.randn(3, 1, 128, 1, 16))
    model.layers[0].processor._attention_backend = "flex"
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, device="cpu")
    (stock,) = model(qkv, attn_mask=mask)
    with fovea.accelerate(model) as handle:
        assert torch.equal(*model(qkv, attn_mask=mask), stock)
    (row,) = handle.report()
    assert (row.kernel, row.why) == ("flex", "left as it was: it is flex attention")
    with fovea.accelerate(model, EXACT), pytest.raises(NotImplementedError, match="flex attention"):
        model(qkv, attn_mask=mask)


@pytest.mark.oldest
@pytest.mark.parametrize("backend", [None, "aot_eager", models.slow("inductor")])
def test_calls_that_are_left_have_rows(backend):
    model, (q, k, v) = Calls(), torch.randn(3, 1, 40, 2, 16)
    handle = fovea.accelerate(model)
    if backend:
        model.layers[0].compile(fullgraph=True, backend=backend)
    model((q, k, v), dropout_p=0.5)
    model((q, k, v[..., :8]))
    model((q[:, :9], k, v), is_causal=True)
    model((q.double(), k.double(), v.double()))
    rows = handle.report().rows
    assert [(row.kernel, row.layers, row.calls) for row in rows] == [("sdpa", (0,), 1)] * 4
    for row, word in zip(rows, ("dropout", "shapes", "causal", "float64"), strict=True):
        assert word in row.why


class Direct(torch.nn.Module):
    def forward(self, *qkv, **options):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, **options)


@pytest.mark.parametrize("form", ["subclass", "scale", "nested"])
def test_unusual_tensors_are_left(form):
    model, (q, k, v) = Direct(), torch.randn(3, 2, 2, 40, 16)
    options = {
        # Its memory is never written.
        "subclass": {"attn_mask": causal_lower_right(40, 40)},
        "scale": {"scale": torch.tensor(0.3)},
    }.get(form, {})
    if form == "nested":
        parts = [torch.randn(tokens, 2, 16) for tokens in (5, 7)]
        q = k = v = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    stock = model(q, k, v, **options)
    handle = fovea.accelerate(model)
    assert all(map(torch.equal, model(q, k, v, **options).unbind(), stock.unbind()))
    (row,) = handle.report()
    assert form in row.why


@pytest.mark.parametrize("name", ["wan", "pixart"])
@pytest.mark.parametrize("how", ["jvp", "dual", "vmap"])
def test_transformed_model_runs(name, how):
    """Consistency distillation takes the model's derivative in forward mode."""
    model, given = unmasked(name)
    x = given.pop("hidden_states")

    def call(x):
        return model(x, **given)[0]

    @torch.no_grad()
    def run():
        with sdpa_kernel(SDPBackend.MATH):
            if how == "dual":
                with forward_ad.dual_level():
                    return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).tangent
            return (
                torch.func.jvp(call, (x,), (x,))[1] if how == "jvp" else torch.vmap(call)(x[None])
            )

    stock = run()
    handle = fovea.accelerate(model)
    assert torch.equal(run(), stock)
    assert "under a transform" in str(handle.report())


def test_known_model_in_float64():
    model, given = transformer("flux").double(), inputs("flux", dtype=torch.float64, batch=1)
    stock = forward(model, given)
    fovea.accelerate(model)
    assert error(forward(model, given), stock) < 1e-12


def spelt_out(form, keep):
    """From a mask of tokens, [B,S]."""
    keys, queries = keep[:, None, None], keep[:, None, :, None]
    return {
        "heads": lambda: additive(keys, drop=-1e4).repeat(1, 2, 1, 1),
        "rows": lambda: keys.repeat(1, 1, keep.shape[1], 1),
        "HunyuanVideo 1.5": lambda: keys & queries,
        "Chroma": lambda: (keys & queries).bfloat16(),
        "Ideogram 4": lambda: keys == queries,
    }[form]()


@pytest.mark.parametrize("config", [Config(), EXACT])
@pytest.mark.parametrize("form", ["heads", "rows", "HunyuanVideo 1.5", "Chroma", "Ideogram 4"])
def test_mask_that_pads_runs_as_a_key_mask(form, config, random, monkeypatch):
    monkeypatch.setattr(masks, "_MIN_GPU_OPERATIONS", 0)
    monkeypatch.setattr(masks, "_CHUNK", 9999)
    model, (q, k, v) = Calls(), random.qkv(2, 200, 2, 64)
    handle = fovea.accelerate(model, config)
    # The last is no key mask, though it has the form of one that was.
    cases = [spelt_out(form, random.keep(2, 200, share=share)) for share in (0.95, 0.92, 1)]
    other = random.keep(*cases[0].shape)
    cases.append(other if cases[0].dtype == torch.bool else additive(other))
    for mask in cases:
        (out,) = model((q, k, v), attn_mask=mask)
        expected, lse = reference.attention(q, k, v, mask=mask)
        if config.kernel == "auto":
            # A query with no key gets what stock gives it, which with cuDNN is not zero.
            stock = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), mask
            )
            expected = torch.where(lse.isinf()[..., None], stock, expected.transpose(1, 2))
            expected = expected.transpose(1, 2)
        assert error(out, expected) < 0.005
    rows = [(row.kernel[:5], row.calls, "as a key mask" in row.why) for row in handle.report()]
    assert rows == [("exact", 3, True), ("exact", 1, False)]


@pytest.mark.parametrize("fastest", ["sdpa", "exact"])
def test_any_mask_is_timed(fastest, random, prefer):
    prefer(fastest)
    model, qkv = Calls(), random.qkv(1, 100, 2, 64)
    handle = fovea.accelerate(model, "exact")
    model(qkv, attn_mask=random.keep(1, 1, 100, 100))
    (row,) = handle.report()
    assert (row.kernel.split()[0], row.why) == (fastest, "fastest, timed here")


@pytest.mark.parametrize(
    ("sparse", "ms", "kernel"),
    [
        ("auto", [1, 2, 3], "Clustered + Sage()"),
        ("auto", [9, 2, 3], "Clustered + exact"),
        ("auto", [9, 4, 3], "sdpa"),
        (Sol(), [9, 4], "Sol + exact"),
        ("vsa", [9, 4], "Vsa + exact"),
    ],
)
@pytest.mark.filterwarnings("ignore:sparse is vsa, but no VSA gates")
def test_sparse_calls_are_timed(sparse, ms, kernel, prefer, monkeypatch):
    prefer("sdpa")
    monkeypatch.setattr(choice, "times", lambda calls, _: ms[: len(calls)])
    model = models.soften(transformer("wan"))
    everywhere = {"min_tokens": 0, "dense_layers": []} if sparse == "auto" else {}
    config = Config("8bit", sparse=sparse, max_sparse_error=9, **everywhere)
    handle = fovea.accelerate(model, config)
    forward(model, inputs("wan", 0.1, batch=1))
    assert handle.report().rows[0].kernel.split(" on ")[0] == kernel


def test_race_finds_the_faster_call(device, monkeypatch):
    monkeypatch.undo()
    x = torch.randn(4096 if device.type == "cuda" else 512, device=device).diag()
    assert choice.winner(choice.times([lambda: x @ x @ x, lambda: x[0] + 1], device)) == 1


@pytest.mark.parametrize("kind", [TypeError, ValueError])
@pytest.mark.parametrize("config", [Config(), Config(sparse=Sol())])
def test_fault_in_foveas_python_is_no_refusal(kind, config, monkeypatch):
    def broken(*_):
        raise kind("a fault")

    model = transformer("wan")
    fovea.accelerate(model, config)
    monkeypatch.setattr(_launch, "_to_core", broken)
    with pytest.raises(kind, match="a fault"):
        forward(model, inputs("wan", batch=1))


def test_only_the_planner_refuses(monkeypatch):
    x = torch.randn(1, 8, 1, 16)
    problem = local.Problem(x, x, x, torch.ones(8, 8))
    assert "mask" in local._refusal(problem, sparse=Sol())
    monkeypatch.setattr(_core, "plan", _core.KvFormat)
    with pytest.raises(TypeError, match="incompatible"):
        local._refusal(problem)


def test_controlnet_is_taken():
    sizes = {**models.HEADS, **models.VARIANTS["flux"][1], "num_single_layers": 0}
    parts = models.pipeline("flux").components
    net = diffusers.FluxControlNetModel(**sizes).eval()
    for block in net.controlnet_blocks:
        torch.nn.init.normal_(block.weight, std=0.05)
    pipe = diffusers.FluxControlNetPipeline(**parts, controlnet=[net])

    def generate():
        torch.manual_seed(0)
        options = {"control_image": [torch.rand(1, 3, 24, 24)]}
        return models.generate(pipe, steps=1, controlnet_conditioning_scale=[1.0], **options)

    stock = generate()
    # The layers, the phases and the sparsity are the transformer's.
    overrides = [{"layers": 1, "quant": True}]
    settings = {"sparse": Sol(), "dense_layers": [0, 1], "disabled_until_timestep": 0.5}
    with fovea.accelerate(pipe, Config(**settings, overrides=overrides)) as handle:
        assert error(generate(), stock) < 0.01
    (row,) = (row for row in handle.report() if row.transformer == "controlnet")
    assert (row.kernel, row.calls) == ("exact on cpu", 1)
    assert type(net.transformer_blocks[0].attn.processor).__module__.startswith("diffusers")


@pytest.mark.parametrize("name", ["picture", "video", "offloaded"])
def test_vae_is_reported(name):
    if name == "picture":
        vae, latents = diffusers.AutoencoderKL(norm_num_groups=1), torch.randn(1, 4, 8, 8)
    else:
        vae, latents = models.pipeline("wan").vae, torch.randn(1, 4, 1, 8, 8)
    if name == "offloaded":
        pytest.importorskip("accelerate").cpu_offload(vae, torch.device("cpu"))
        hooks = pytest.importorskip("accelerate.hooks")
        hooks.add_hook_to_module(vae.decoder.mid_block.attentions[0], hooks.ModelHook())
    before = [type(module) for module in vae.modules()]
    with torch.no_grad():
        stock = vae.decode(latents).sample
        with fovea.accelerate(vae, "exact") as handle:
            assert error(vae.decode(latents).sample, stock) < 1e-5
        assert torch.equal(vae.decode(latents).sample, stock)
    assert [(row.kernel, row.calls) for row in handle.report()] == [("exact on cpu", 1)]
    assert [type(module) for module in vae.modules()] == before


def test_one_line_says_what_the_first_generation_ran(saved, caplog):
    pipe = models.load(saved("wan"))
    models.spoil(models.soften(pipe.transformer), 1)
    caplog.set_level(logging.INFO, "fovea")
    with fovea.accelerate(pipe), warnings.catch_warnings():
        warnings.filterwarnings("error", "fovea")
        for _ in range(2):
            models.generate(pipe, steps=2, output_type="latent")
            assert type(pipe) is diffusers.WanPipeline
    assert [record.getMessage() for record in caplog.records if record.name == "fovea"] == [
        "attention calls: 12 by exact on cpu, 4 by Sage() on cpu; "
        "the accuracy guard made 1 layer(s) more exact"
    ]


def test_model_on_its_own_says_so_in_its_last_phase(caplog):
    model = transformer("wan")
    caplog.set_level(logging.INFO, "fovea")
    fovea.accelerate(model, Config(sparse=Sol(), disabled_until_timestep=0.6))
    for timestep, lines in ((0.9, 0), (0.5, 1), (0.1, 1)):
        forward(model, inputs("wan", timestep, batch=1))
        assert len(caplog.messages) == lines
    assert "2 by Sol + exact on cpu" in caplog.text


@pytest.mark.parametrize("preset", ["exact", "8bit", "fast"])
def test_preset_that_changes_nothing_warns_once(preset, saved, prefer):
    prefer("sdpa")
    pipe = models.load(saved("flux"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for config in (preset, Config(kernel="sdpa")):
            with fovea.accelerate(pipe, config):
                for _ in range(2):
                    models.generate(pipe, steps=1, output_type="latent")
    (message,) = (str(each.message) for each in caught if "fovea" in str(each.message))
    assert message.startswith("fovea changed no attention call")
    assert "sdpa" in message and "fastest" in message
