"""`fovea.accelerate` on models of transformers, which are compared with themselves without it."""

import copy
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch

import fovea
from fovea import Config
from fovea.integrations._runtime import interface

from ..support import models
from ..support.models import (  # noqa: F401
    kernels_fixture,
    kinds,
    prefer_fixture,
    slow,
    transformers,
)
from ..support.modes import error

pytestmark = [pytest.mark.usefixtures("prefer"), models.UNCHANGED_IS_FINE]
takes_eager = pytest.mark.skipif(
    importlib.util.find_spec("transformers.utils.output_capturing") is None,
    reason="this transformers does not say when attention weights are wanted",
)

EXACT = Config(kernel="fovea")
TOKENS, WORDS = 70, 50
TEXT = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
# Large weights, so that attention is far from uniform.
TEXT |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 64, "bos_token_id": 1, "eos_token_id": 2}
WINDOWED = {**DECODER, "sliding_window": 24}
#: Each model's class and settings.
MODELS = {
    "bert": ("BertModel", TEXT),
    "llama": ("LlamaForCausalLM", DECODER),
    "window": ("MistralForCausalLM", WINDOWED),
    "softcap": ("Gemma2ForCausalLM", {**WINDOWED, "attn_logit_softcapping": 1.0}),
    "sinks": ("GptOssForCausalLM", {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "bias": ("T5Model", {"vocab_size": WORDS, "d_model": 32, "d_ff": 8, "num_layers": 1}),
}


def eager(name, *marks):
    return pytest.param(name, "eager", marks=[takes_eager, *marks])


def build(name, implementation="sdpa", device="cpu"):
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    if name == "bias" and not kind._supports_sdpa:
        pytest.skip("this transformers has a T5 that computes attention itself")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings, attn_implementation=implementation))
        for key, weight in model.named_parameters():
            if key.endswith("sinks") or "relative_attention_bias" in key:
                torch.nn.init.normal_(weight, 2, 2)
    dtype = torch.float32 if str(device) == "cpu" else torch.float16
    return model.eval().requires_grad_(False).to(device, dtype)


def batch(padding=None, device="cpu"):
    ids = torch.randint(3, WORDS, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, {None: slice(0), "left": slice(9), "right": slice(-9, None)}[padding]] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def run(model, given):
    """The outputs of the tokens that are no padding."""
    if model.config.is_encoder_decoder:
        return model(**given, decoder_input_ids=given["input_ids"][:, :40])[0]
    out = model(**given)[0]
    assert out.isfinite().all()
    return out[given["attention_mask"].bool()]


def bound(device):
    return 1e-5 if device.type == "cpu" else 0.03


@pytest.mark.oldest
@pytest.mark.parametrize("config", [EXACT, slow("exact")])
@pytest.mark.parametrize("padding", [None, "left", slow("right")])
@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, "sdpa") for name in ("bert", "llama", "window", "bias")), *map(eager, MODELS)],
)
def test_matches_stock(name, implementation, padding, config, device, kernels):
    model, given = build(name, implementation, device), batch(padding, device)
    stock = run(model, given)
    with fovea.accelerate(model, config) as handle:
        assert error(run(model, given), stock) < bound(device)
    rows = handle.report().rows
    assert {row.kernel.split(" on ")[0] for row in rows} == {"exact"}
    assert sum(row.calls for row in rows) == (3 if name == "bias" else 2) <= len(kernels)
    assert {row.role for row in rows} == ({"self", "cross"} if name == "bias" else {"self"})
    assert torch.equal(run(model, given), stock)


@takes_eager
@pytest.mark.parametrize("name", ["softcap", "sinks"])
def test_modifiers_matter_and_are_kept_in_8_bits(name, kernels):
    model, given = build(name, "eager"), batch("left")
    stock = run(model, given)
    with fovea.accelerate(model, Config("8bit", max_quant_error=0.5)) as handle:
        out = run(model, given)
    assert {row.kernel for row in handle.report()} == {"Sage() on cpu"}
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None
        if name == "sinks":
            layer.self_attn.sinks.fill_(-30)
    assert error(out, stock) < error(run(model, given), stock) / 3


@pytest.mark.parametrize("config", [EXACT, "exact"])
@pytest.mark.parametrize(
    ("name", "implementation", "cache", "padding"),
    [
        ("llama", "sdpa", "dynamic", "left"),
        ("llama", "sdpa", "static", None),
        ("window", "sdpa", "dynamic", None),
        pytest.param("sinks", "eager", "dynamic", "left", marks=takes_eager),
    ],
)
def test_generation(name, implementation, cache, padding, config):
    model = build(name, implementation)

    def generate():
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": cache}
        out = model.generate(
            **batch(padding), **options, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(out.logits)

    stock = generate()
    with fovea.accelerate(model, config) as handle:
        assert error(generate(), stock) < 1e-5
    rows = [(row.kernel, row.calls) for row in handle.report()]
    if config == "exact":  # The steps of decoding share a row.
        assert rows == [("exact on cpu", 2), (implementation, 6)]
    else:
        assert {kernel for kernel, _ in rows} == {"exact on cpu"}


def test_many_tokens_after_a_cache(kernels):
    model, ids = build("llama"), batch()["input_ids"]
    stock = model(ids).logits[:, 30:]
    fovea.accelerate(model, "exact")
    cache = model(ids[:, :30]).past_key_values
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    assert error(model(ids[:, 30:], **{name: cache}).logits, stock) < 1e-5
    assert kinds(kernels) == {"exact": 4}


@takes_eager
@pytest.mark.parametrize("how", ["argument", "config", "hook"])
def test_attention_weights_are_given(how):
    model, given, seen = build("sinks", "eager"), batch("left"), []
    stock = model(**given, output_attentions=True).attentions[0]
    handle = fovea.accelerate(model, EXACT)
    run(model, given)
    model.config.output_attentions = how == "config"
    if how == "hook":
        model.model.layers[0].self_attn.register_forward_hook(lambda *a: seen.append(a[2][1]))
    out = model(**given, **({"output_attentions": True} if how == "argument" else {}))
    assert torch.equal((seen or out.attentions)[0], stock)
    assert [row.kernel for row in handle.report()] == ["exact on cpu", "eager"]
    assert "weights may be read" in handle.report().rows[1].why


@pytest.mark.parametrize("why", ["float64", "kernel is sdpa", "dropout", "gradients"])
@takes_eager
def test_what_fovea_does_not_run_goes_to_the_eager_function(why, kernels):
    model, given = build("softcap", "eager"), batch()
    model.to(torch.float64 if why == "float64" else torch.float32)
    model.train(why == "dropout").requires_grad_(why == "gradients")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    with torch.random.fork_rng([]):
        stock = run(model, given)
    handle = fovea.accelerate(model, Config(kernel="sdpa" if "sdpa" in why else "auto"))
    assert torch.equal(run(model, given), stock)
    ((kernel, reason),) = {(row.kernel, row.why) for row in handle.report()}
    assert kernel == "eager" and why in reason and not kernels


@takes_eager
@pytest.mark.parametrize("change", ["formula", "keyword"])
def test_eager_function_with_terms_of_its_own_is_left(change, monkeypatch):
    llama = transformers.models.llama.modeling_llama
    stock = llama.eager_attention_forward

    def changed(module, query, key, value, attention_mask, scaling, **kwargs):
        factor = 2 if change == "formula" else kwargs.get("sharpness", 1)
        return stock(module, query, key, value, attention_mask, scaling=scaling * factor)

    monkeypatch.setattr(llama, "eager_attention_forward", changed)
    model, given = build("llama", "eager"), batch() | {"sharpness": 2}
    expected = run(model, given)
    handle = fovea.accelerate(model, EXACT)
    assert torch.equal(run(model, given), expected)
    assert "terms of its own" in str(handle.report())


@pytest.mark.exhaustive
def test_the_librarys_eager_functions_are_recognised():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    pattern = re.compile(r"^def (?:eager_attention_forward|repeat_kv)\(.*?\n\n\n", re.S | re.M)
    known = {}
    for path in files:
        if "def eager_attention_forward" in (text := "".join(pattern.findall(path.read_text()))):
            names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
            names["maybe_autocast"] = torch.autocast
            exec(f"from __future__ import annotations\n{text}", names)
            known[path.parent.name] = interface._read_by(names["eager_attention_forward"])
    assert sum(reads is None for reads in known.values()) < len(known) / 20
    assert "module.sinks" in known["gpt_oss"] - known["llama"]
    assert "attention_mask" in known["llama"] - known["vjepa2"]


@pytest.mark.oldest
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_nothing_else_changes(implementation, kernels, tmp_path):
    model, given = build("llama", implementation), batch("left")
    twin = copy.deepcopy(model)
    for each in twin.modules():  # As two models that are made from one config do.
        each.config = model.config
    stock, classes = run(twin, given), [type(each) for each in model.modules()]
    model.save_pretrained(tmp_path / "stock")
    with fovea.accelerate(model, EXACT):
        assert torch.equal(run(twin, given), stock) and not kernels
        model.save_pretrained(tmp_path / "ours")
    saved = [{f.name: f.read_bytes() for f in each.iterdir()} for each in tmp_path.glob("[so]*")]
    assert saved[0] == saved[1] and "config.json" in saved[0]
    assert [type(each) for each in model.modules()] == classes
    assert torch.equal(run(copy.deepcopy(model), given), stock)


@takes_eager
def test_implementation_can_be_changed_afterwards():
    model, given = build("llama", "eager"), batch("left")
    stock, handle = run(model, given), fovea.accelerate(model, EXACT)
    for implementation in ("sdpa", "eager"):
        model.set_attn_implementation(implementation)
        assert error(run(model, given), stock) < 1e-5
    assert [(row.kernel, row.calls) for row in handle.report()] == [("exact on cpu", 2)] * 2


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this PyTorch cannot compile transformers")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_compiled(implementation, device, kernels):
    model, given = build("llama", implementation, device), batch("left", device)
    given["use_cache"] = False
    stock, handle = run(model, given), fovea.accelerate(model, EXACT)
    model.compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error(run(model, given), stock) < bound(device)
    (row,) = handle.report()
    assert (row.calls, row.layers) == (2, (0, 1))
    assert kinds(kernels) == ({"exact": 2} if implementation == "sdpa" else {})


def test_layers_are_numbered_for_the_config(kernels):
    model = build("bert")
    handle = fovea.accelerate(
        model, Config(kernel="fovea", overrides=[{"layers": 1, "quant": True}])
    )
    run(model, batch())
    rows = [(row.layers, row.kernel) for row in handle.report()]
    assert rows == [((0,), "exact on cpu"), ((1,), "Sage() on cpu")]


@pytest.mark.parametrize("method", ["clustered", "skip"])
def test_sparse_when_asked(method, kernels):
    """`get_vision_features` calls `forward` itself, and so skips the model's hooks."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "crop_size": 128}
    model = transformers.VJEPA2Model(transformers.VJEPA2Config(**sizes, pred_num_hidden_layers=1))
    clip = torch.randn(1, 16, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    sparse = fovea.Clustered(0.5) if method == "clustered" else fovea.SkipSoftmax(1.0)
    with torch.no_grad():
        stock = model.eval().get_vision_features(clip)
        fovea.accelerate(
            model, Config(sparse=sparse, min_tokens=0, dense_layers=[0], kernel="fovea")
        )
        assert error(model.get_vision_features(clip), stock) < 0.05
    assert kinds(kernels) == {"exact": 1, method: 1}


@pytest.mark.filterwarnings("ignore:Clustered is not used")
@pytest.mark.parametrize(
    ("name", "implementation"), [("llama", "sdpa"), eager("sinks"), eager("softcap")]
)
def test_causal_attention_stays_dense(name, implementation):
    model, given = build(name, implementation), batch()
    stock = run(model, given)
    handle = fovea.accelerate(model, Config(sparse=fovea.Clustered(0.1), min_tokens=0))
    assert error(run(model, given), stock) < 1e-5
    assert {row.kernel for row in handle.report()} == {"exact on cpu"}
