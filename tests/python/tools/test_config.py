"""`fovea.Config`: its files, its refusals, and what it means for a call site."""

import dataclasses
import functools
import re
import time
from pathlib import Path

import pytest
import torch

from fovea import BlockSparse, Clustered, Config, Sage, SkipSoftmax, Sol, Vsa
from fovea.config import Calibrated, Override, Parallel
from fovea.config._phases import Moment
from fovea.config._policy import Place, Policy, Setting, Traits

pytestmark = pytest.mark.oldest

TEXT = """\
version: 1
quant: {qk: int8, k_block: 4, rotate: false}
sparse:
  algorithm: sol
  tau: 1.5
  token_order: hilbert
dense_layers: 0,2-4
disabled_until_timestep: 0.6
overrides:
  - roles: [cross, image]
    layers: [1, 5-6]
    quant: true
  - transformer: transformer_2
    phase: late
    sparse: null
parallel: {ulysses: 2, attn2d: [2, 1]}
"""
CONFIG = Config(
    quant=Sage(k_block=4, rotate=False),
    sparse=Sol(1.5, token_order="hilbert"),
    dense_layers=[4, 3, 2, 0, 0],
    disabled_until_timestep=0.6,
    overrides=[
        Override(roles=("cross", "image"), layers=(1, 5, 6), quant=Sage()),
        Override(transformer="transformer_2", phase="late", sparse=None),
    ],
    parallel=Parallel(ulysses=2, attn2d=(2, 1)),
)


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "config.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Config.load(path)

    return load


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.upper(),
        re.sub(r": ([0-9.]+|true|false)\b(?!,2)", r': "\1"', TEXT),
        TEXT.replace("dense_layers: 0,2-4", 'dense-layers: " 0, ,2 - 4, "'),
        "# mine\n---\n" + TEXT.replace("1.5", "15e-1").replace("false", "no").replace("null", "~"),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "upper", "quoted", "blanks", "spellings"],
)
def test_file_as_people_save_it(load, text):
    assert load(text) == CONFIG
    assert CONFIG.dense_layers == (0, 2, 3, 4)


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        Config(),
        Config("fast", max_quant_error=0.1, max_sparse_error=2),
        Config("fast", dense_layers=[], min_tokens=0),
        Config(sparse=Vsa(0.875), kernel="fovea"),
        Config(sparse=SkipSoftmax(1e-5), overrides=[{"layers": 3, "sparse": Calibrated(0.5)}]),
        Config(
            sparse=Calibrated(), overrides=[{"roles": "cross", "kernel": "sdpa", "quant": None}]
        ),
    ],
)
def test_saved_config_loads_equal(config, tmp_path):
    config.save(tmp_path / "saved.yaml")
    assert Config.load(str(tmp_path / "saved.yaml")) == config == dataclasses.replace(config)


def test_presets(load):
    assert Config.load("exact") == Config()
    assert Config.load("8bit") == Config(quant=Sage())
    assert Config.load("FAST") == Config(quant=Sage(), sparse="auto")
    assert load("preset: fast\nquant: false") == Config(sparse="auto")
    with pytest.raises(ValueError, match="did you mean fast"):
        Config.load("fats")
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        Config.load("absent.yaml")
    with pytest.raises(TypeError, match="config must be"):
        Config.load(8)


def test_error_limits(load):
    default = load("version: 1\nquant: true")
    assert (default.max_quant_error, default.max_sparse_error) == (0.06, 0.25)
    assert default.to_yaml() == "version: 1\nquant: true\n"
    config = load("Max-Quant-Error: '0.1'\nmax_sparse_error: 5e-1")
    assert (config.max_quant_error, config.max_sparse_error) == (0.1, 0.5)


OLDER = """\
attention:
  backend: TRTLLM
  sage_attention_config: {num_elts_per_blk_q: 1, num_elts_per_blk_k: 16, qk_int8: true}
"""
NEWER = """\
attention_config:
  backend: TRTLLM
  quant_attention_config:
    {qk_dtype: int8, v_dtype: fp8, q_block_size: 1, k_block_size: 16, v_block_size: 1}
"""


def test_tensorrt_llm_in_both_spellings(load):
    older = "parallel: {dit_cfg_size: 2, dit_ulysses_size: 4, dit_attn2d_col_size: 3}"
    newer = "parallel_config: {cfg_size: 2, ulysses_size: 4, attn2d_size: [1, 3]}"
    parallel = Parallel(cfg=2, ulysses=4, attn2d=(1, 3))
    expected = Config(quant=Sage(pv="fp8", k_block=16), parallel=parallel)
    assert load(OLDER + older) == load(NEWER + newer) == expected
    fp8 = OLDER.replace("true", "false").replace("num_elts_per_blk_k: 16, ", "")
    assert load(fp8).quant == Sage("fp8", "fp8", k_block=4)
    assert load("attention: {backend: VANILLA}") == Config()
    with pytest.warns(UserWarning, match="parallel_vae_size has no effect"):
        assert load("parallel_config: {parallel_vae_size: 2}") == Config()


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("algorithm: vsa, vsa_sparsity: 0.8", Config(sparse=Vsa(0.8))),
        (
            "algorithm: sol_attn, tau: 2, disabled_until_timestep: 0.909, dense_layers: [0]",
            Config(sparse=Sol(2), disabled_until_timestep=0.909, dense_layers="0"),
        ),
        ("algorithm: skip_softmax, target_sparsity: 0.5", Config(sparse=Calibrated(0.5))),
        (
            "algorithm: skip_softmax, target_sparsity: 0.5, threshold_scale_factor: 9",
            Config(sparse=SkipSoftmax(9)),
        ),
    ],
)
def test_tensorrt_llm_sparse(load, section, expected):
    assert load(f"attention_config: {{sparse_attention_config: {{{section}}}}}") == expected


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("dense_layer: 0", "'dense_layer' is no key; did you mean dense_layers?"),
        ("quant: {kblock: 4}", "'quant.kblock' is no key; did you mean k_block?"),
        ("quant: {k_block: 3}", "quant: "),
        ("quant: 8bit", "quant is '8bit'"),
        ("sparse: {algorithm: soll}", "sparse.algorithm is 'soll'; did you mean sol?"),
        ("sparse: {tau: 1}", "sparse.algorithm is None"),
        ("sparse: {algorithm: vsa, tau: 1}", "sparse.tau is no setting of vsa"),
        ("sparse: {algorithm: vsa, sparsity: 90}", "sparse.sparsity is '90'"),
        ("sparse:\n  algorithm: sol\n  tau: 1,5", "sparse.tau is '1,5'"),
        ("sparse: {algorithm: clustered, density: 0}", "density is 0"),
        ("sparse: {algorithm: clustered, density: 15}", "sparse.density is '15'"),
        ("sparse: {algorithm: sol, density: 0.1}", "sparse.density is no setting of sol"),
        ("sparse: {algorithm: sol, tau: nan}", "sparse.tau is 'nan'"),
        ("sparse: sol\ndense_layers: 4-2", "dense_layers is '4-2'"),
        ("sparse: sol\ndense_layers: 0-999999999", "layers below 4,096"),
        ("sparse: sol\ndense_layers: [-1]", "dense_layers is ['-1']"),
        ("sparse: sol\ndisabled_until_timestep: 600", "disabled_until_timestep is '600'"),
        ("sparse: sol\ndisabled_until_timestep: 0", "use above 0, or nothing would be sparse"),
        ("sparse: vsa\ndense_layers: 0", "dense_layers is set with vsa"),
        ("disabled_until_timestep: 0.5", "disabled_until_timestep is set but sparse is not"),
        ("max_quant_error: 0", "max_quant_error is '0'; use a number above 0"),
        ("max_sparse_error: 25%", "max_sparse_error is '25%'"),
        ("preset: 8bit\nkernel: sdpa", "kernel is sdpa"),
        ("overrides: {layers: 0}", "use a list"),
        ("overrides: [{}, {roles: cros}]", "overrides[1].roles is 'cros'; did you mean cross?"),
        ("overrides: [{roles: cross, sparse: sol}]", "overrides[0].sparse is Sol"),
        ("overrides: [{layers: [], quant: true}]", "overrides[0].layers is empty"),
        ("overrides: [{phase: late, quant: true}]", "overrides[0].phase needs disabled_until"),
        ("parallel: {ring: 2, attn2d: [2, 1]}", "parallel.ring is 2 and attn2d"),
        ("parallel: {cfg_size: 4}", "parallel.cfg is 4"),
        ("parallel: {ring: 2, async_ulysses: true}", "parallel.async_ulysses needs"),
        ("parallel: {tp: 2, tp_size: 2}", "parallel.tp_size repeats"),
        ("quant: true\n" + OLDER, "attention sets quant"),
        (OLDER.replace("TRTLLM", "FA4"), "attention.backend is FA4"),
        (OLDER.replace("_k: 16", "_k: 0"), "num_elts_per_blk_k is '0'"),
        (NEWER.replace("v_dtype", "vdtype"), "did you mean v_dtype?"),
        ("quant: true\nquant: false", "'quant' is given again on line 2"),
        ("preset: 8bit\nquant:", "quant is blank"),
        ("overrides:\n- layers:\n  quant: true", "overrides[0].layers is blank"),
        ("overrides: [{quant: }]", "overrides[0].quant is blank"),
        ("overrides: [{transformer: ' ', quant: no}]", "overrides[0].transformer is blank"),
        ("overrides: [{layers: none, quant: true}]", "overrides[0].layers is empty"),
        ("overrides:\n-\n", "overrides[0] is ''"),
        ("sparse:\n  algorithm: sol\n  tau:", "sparse.tau is blank"),
        ("preset: fast\ndense_layers:", "dense_layers is blank"),
        ("parallel: {ulysses: }", "parallel.ulysses is blank"),
        ("overrides: [{<<: 3}]", "<< near line 1 takes mappings"),
        ("quant: &self [*self]", "within itself"),
        ("cuda_graph_confg: {}", "did you mean cuda_graph_config?"),
        ("parallel: {enable_paralel_vae: true}", "did you mean enable_parallel_vae?"),
        ("preset:\xa08bit\nkernel: auto", "no-break spaces"),
        ("attention: {sparse_attention_config: {first_dense_steps: 0.5}}", "a whole number"),
        ("attention: {backend: CUDN}", "did you mean cudnn?"),
        ("version: 2\nnovel: 1", "version is 2"),
        ("", "use keys and values"),
        ("quant:\n\tqk: int8", "not readable as YAML"),
        pytest.param("[" * 600, "not readable as YAML", id="deep"),
        pytest.param("#" * 2**18 + "\n", "too large", id="large"),
        ("kernel: !!python/object/apply:os.getcwd []", "kernel is []"),
    ],
)
def test_refusal_names_the_key(load, text, saying):
    with pytest.raises(ValueError, match=rf"config\.yaml: .*{re.escape(saying)}"):
        load(text)


def test_blank_values_in_python():
    for name in ("transformer", "layers", "phase", "quant", "sparse"):
        with pytest.raises(ValueError, match=name):
            Override(**{name: ""})


def test_inherit_in_any_case(load):
    text = "overrides: [{layers: 1, quant: Inherit, sparse: INHERIT, kernel: Inherit}]"
    assert load(text).overrides == (Override(layers=[1]),)
    assert load("preset: fast\nquant: Inherit\nsparse: inherit") == Config("fast")


def top_k(q, k, place, keep=1):
    return None


@pytest.mark.parametrize("router", [top_k, functools.partial(top_k, keep=2), torch.nn.Identity()])
def test_router_is_held_as_it_is_and_never_saved(router, tmp_path):
    config = Config(sparse=router, dense_layers=[0], overrides=[{"layers": 1, "sparse": router}])
    assert config.sparse is config.overrides[0].sparse is router
    assert dataclasses.replace(config) == config
    with pytest.raises(ValueError, match=r"^overrides\[0\]\.sparse is the Python function"):
        dataclasses.replace(config, sparse=None).save(tmp_path / "saved.yaml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "saying"),
    [
        ({"sparse": top_k, "kernel": "sdpa"}, "kernel is sdpa"),
        ({"sparse": top_k, "disabled_until_timestep": 0}, "use above 0"),
        ({"overrides": [{"roles": "cross", "sparse": top_k}]}, "only on the role self"),
        ({"sparse": "tests.python.tools.test_config.top_k"}, "use one of auto, vsa"),
        ({"sparse": Clustered(sink=(0, 5))}, "the model gives it"),
        ({"sparse": Sol}, "sparse is the class Sol"),
        ({"sparse": BlockSparse(torch.ones(1, 1, 1, 1, dtype=torch.bool))}, "give a function"),
    ],
)
def test_router_refusals(settings, saying):
    with pytest.raises(ValueError, match=saying):
        Config(**settings)


def test_merge_keys(load):
    text = """
    overrides:
      - &first {layers: 0, quant: &recipe {k_block: 4, rotate: false}}
      - &second {<<: *first, Layers: 1, kernel: fovea}
      - <<: [{layers: 2}, *second]
        quant: {<<: *recipe, k-block: 1}
    """
    assert load(text).overrides == (
        Override(layers=[0], quant=Sage(k_block=4, rotate=False)),
        Override(layers=[1], quant=Sage(k_block=4, rotate=False), kernel="fovea"),
        Override(layers=[2], quant=Sage(k_block=1, rotate=False), kernel="fovea"),
    )


def nested(levels, opening="[", closing="]"):
    """Each level holds nine aliases of the one before."""
    lists = [f"&n{i + 1} {opening}{', '.join([f'*n{i}'] * 9)}{closing}" for i in range(levels)]
    return f"teacache: [&n0 {{a: b}}, {', '.join(lists)}]\nkernel: *n{levels}"


RANGES = ",".join(["0-4095"] * 4096)
HEAVY = {
    "ranges": (f"overrides: [&a {{layers: '{RANGES}'}}{', *a' * 1023}]", "aliases written out"),
    "nested": (nested(30), "aliases written out"),
    "merged": (nested(30, "{<<: [", "]}"), "aliases written out"),
    "nested within the limit": (nested(5), "kernel is"),
    "long alias": ("quant: *" + "a" * 50_000, "undefined alias"),
}


@pytest.mark.parametrize("case", HEAVY)
def test_refusal_is_quick_and_short(load, case):
    text, saying = HEAVY[case]
    began = time.process_time()
    with pytest.raises(ValueError, match=saying) as refusal:
        load(text)
    assert time.process_time() - began < 2
    assert len(str(refusal.value)) < 500


def test_most_ranges_that_a_file_holds_load_quickly(load):
    began = time.process_time()
    config = load(f"overrides: [&a {{layers: '{RANGES}'}}{', *a' * 31}]")
    assert config.to_yaml().count("layers: 0-4095") == 32
    assert time.process_time() - began < 3


PIPELINES = {
    "newer": (
        """
        quant_config: {quant_algo: FP8, dynamic: true, ignore: }
        attention_config: {backend: CUDNN}
        parallel_config: {cfg_size: 2, ulysses_size: 2, parallel_vae_size: 4}
        torch_compile_config: {enable: true}
        cuda_graph_config:
        compilation_config: {resolutions: [[480, 832]]}
        """,
        "quant_config, torch_compile_config, cuda_graph_config, compilation_config, "
        "parallel_config.parallel_vae_size have",
    ),
    "older": (
        """
        teacache: {enable_teacache: true}
        parallel: {dit_cfg_size: 2, dit_ulysses_size: 2, dit_dp_size: 1, enable_parallel_vae: true}
        cuda_graph: {enable_cuda_graph: false}
        """,
        "teacache, cuda_graph, parallel.enable_parallel_vae have",
    ),
}


@pytest.mark.parametrize("spelling", PIPELINES)
def test_tensorrt_llm_pipeline_loads_with_one_warning(load, spelling):
    text, named = PIPELINES[spelling]
    with pytest.warns(UserWarning, match=f"TensorRT-LLM's {named} no effect") as caught:
        assert load(text) == Config(parallel=Parallel(cfg=2, ulysses=2))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("backend", "recipe", "expected"),
    [
        ("TRTLLM", "int8, q_block_size: 2, k_block_size: 16, v_block_size: 1", ("int8", 16)),
        ("TRTLLM", "int8, k_block_size: 8, smooth_k: true, smooth_v: false", ("int8", 4)),
        ("TRTLLM", "fp8, q_block_size: 128, k_block_size: 16, v_block_size: 4", ("fp8", 4)),
        ("CUDNN", "fp8, v_dtype: fp8", ("fp8", 4)),
    ],
)
def test_tensorrt_llm_blocks_become_finer(load, backend, recipe, expected):
    section = f"{{backend: {backend}, quant_attention_config: {{qk_dtype: {recipe}}}}}"
    config = load(f"attention_config: {section}\nparallel: {{enable_parallel_vae: false}}")
    assert config == Config(quant=Sage(expected[0], "fp8", k_block=expected[1]))


def test_format_that_fovea_lacks(load):
    with pytest.raises(NotImplementedError, match=r"quant_attention_config\.qk_dtype is nvfp4"):
        load(NEWER.replace("int8", "nvfp4"))


def sparse_layers(policy, phase, tokens=10_000):
    places = [Place("self", layer, f"blocks.{layer}.attn1") for layer in range(6)]
    return [place.layer for place in places if policy.setting(place, phase, tokens)[0].sparse]


def test_fast_follows_the_model():
    stock = Policy(Config("fast"), Traits())
    assert [stock.phase(Moment(step, 10)) for step in (0, 1, 2)] == ["early", "early", "late"]
    assert sparse_layers(stock, "late") == [1, 2, 3, 4, 5]
    assert sparse_layers(stock, "early") == sparse_layers(stock, "late", 4608) == []
    assert stock.setting(Place("self", 1), "late", 10_000)[0] == Setting(Sage(), Clustered(0.15))
    assert stock.setting(Place("cross", 1), "late", 10_000)[0] == Setting()
    gated = Policy(Config("fast"), Traits(trained_method=lambda: Vsa(0.9)))
    assert gated.phases is None
    assert gated.setting(Place("self", 0), None, 64)[0] == Setting(Sage(), Vsa(0.9))
    assert sparse_layers(Policy(Config("fast"), Traits(adapted=False)), None) == []


def test_override_reaches_dense_layers_and_steps_only_by_naming_them():
    def policy(**override):
        overrides = [{"sparse": Sol(2), **override}]
        config = Config(dense_layers="0-3", disabled_until_timestep=0.5, overrides=overrides)
        return Policy(config, Traits())

    assert (sparse_layers(policy(), "early"), sparse_layers(policy(), "late")) == ([], [4, 5])
    assert sparse_layers(policy(phase="early"), "early") == [4, 5]
    assert sparse_layers(policy(layers=[0]), "late") == [0]
    assert sparse_layers(policy(transformer="transformer_2"), "late") == []


CALIBRATION = {
    "ignore": ["transformer.blocks.5.*"],
    "config_groups": {
        "group_0": {
            "algorithm": "skip_softmax",
            "threshold_scale_factor": {
                "formula": "a * exp(b * target_sparsity)",
                "a": 1000,
                "b": 5,
            },
            "target_sparsity": 0.5,
            "disabled_until_timestep": "0.8",
            "ignore": ["blocks.[01].attn1"],
        }
    },
}


def test_checkpoint_gives_the_defaults_of_skip_softmax():
    traits = Traits(checkpoint={"sparse_attention_config": CALIBRATION})
    policy = Policy(Config(sparse="skip_softmax"), traits)
    (method,) = policy.methods
    assert method.threshold_scale_factor == pytest.approx(12182.49)
    assert (policy.phases.cutoff, sparse_layers(policy, "late")) == (0.8, [2, 3, 4])
    own = Policy(Config(sparse=Calibrated(0), disabled_until_timestep=0.3), traits)
    assert (own.methods, own.phases.cutoff) == ({SkipSoftmax(1000)}, 0.3)
    with pytest.raises(ValueError, match=r"config\.json of transformer: target_sparsity is 0.5"):
        Policy(Config(sparse=Calibrated(0.5)), Traits())


def test_every_example_in_the_docs_loads(load):
    page = Path(__file__).parents[3] / "docs" / "config.md"
    examples = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(examples) >= 3
    assert all(load(example) != Config() for example in examples)
