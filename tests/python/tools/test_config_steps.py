"""`dense_steps`, `Auto`, and the `fast` that the changelog keeps within reach."""

import re
from pathlib import Path

import pytest

from fovea import Clustered, Config, Sage, Sol, Vsa
from fovea.config import Auto
from fovea.config._phases import Moment
from fovea.config._policy import Limits, Place, Policy, Setting, Traits


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return Config.load(tmp_path / "config.yaml")

    return load


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, 1) for text in ("1", "'1'", '" 1 "')],
        *[(text, 4) for text in ("4", "4.0", "'4'")],
        *[(text, 0.2) for text in ("0.2", ".2", "'0.2'", "20%", "20 %", "2e-1")],
        *[(text, 0) for text in ("0", "0.0", "0%", "off", "False")],
        ("null", None),
    ],
)
def test_dense_steps_is_a_count_or_a_share(text, value, load):
    config = load(f"preset: fast\nDense-Steps: {text}")
    assert (config.dense_steps, type(config.dense_steps)) == (value, type(value))
    assert load(config.to_yaml()) == config == Config("fast", dense_steps=value)


@pytest.mark.parametrize("value", [1.0, "1.0", "100%"])
def test_a_share_of_1_is_not_taken_for_one_step(value):
    with pytest.raises(ValueError, match=r"dense_steps is .*; use 1 for one step"):
        Config("fast", dense_steps=value)


@pytest.mark.parametrize("value", [-1, 1.5, True, "200%", "%", "nan", "inf", 10**400, [1], "a"])
def test_bad_dense_steps(value):
    with pytest.raises(ValueError, match=r"dense_steps is .*; use a count of steps"):
        Config("fast", dense_steps=value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dense_steps": 2}, "dense_steps is set but sparse is not"),
        ({"dense_steps": 2, "sparse": Vsa()}, "dense_steps is set with vsa"),
        ({"sparse": {"algorithm": "auto", "method": "vsa"}}, "sparse.method is .*no training"),
        ({"sparse": {"algorithm": "auto", "method": "auto"}}, "sparse.method is .*no training"),
        ({"sparse": {"algorithm": "sol", "method": "sol"}}, "sparse.method is no setting of sol"),
        ({"overrides": [{"sparse": Auto(Sol())}]}, "auto, which is for the whole model"),
        ({"max_sparse_error": True}, "max_sparse_error is True; use .* or false"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        Config(**settings)


@pytest.mark.parametrize(
    ("steps", "dense"), [(1, 1), (2, 1), (4, 1), (7, 1), (8, 2), (19, 4), (28, 6), (50, 10)]
)
def test_first_fifth(steps, dense):
    policy = Policy(Config("fast"), Traits())
    phases = [policy.phase(Moment(step, steps)) for step in range(steps)]
    assert phases == ["early"] * dense + ["late"] * (steps - dense)


def test_auto_takes_another_method(load):
    text = "sparse: {algorithm: auto, method: {algorithm: clustered, density: 0.1}}"
    config = load(f"{text}\nmax_quant_error: off\nmax_sparse_error: 0.3")
    assert config == Config(
        sparse=Auto(Clustered(0.1)), max_quant_error=False, max_sparse_error=0.3
    )
    assert load(config.to_yaml()) == config
    policy = Policy(config, Traits())
    setting, _ = policy.setting(Place("self", 1), "late", 8192)
    assert (setting.sparse, policy.limits(setting).sparse) == (Clustered(0.1), 0.3)


def test_fast_runs_sol_where_the_mesh_splits_the_queries():
    policy = Policy(Config("fast"), Traits(splits_queries=True))
    setting, why = policy.setting(Place("self", 1), "late", 8192)
    assert (setting.sparse, why) == (Sol(), "this mesh cannot run Clustered")
    assert policy.limits(setting).sparse == 0.25


def test_first_dense_steps_of_tensorrt_llm(load):
    text = "attention: {sparse_attention_config: {algorithm: sol_attn, first_dense_steps: %s}}"
    assert load(text % "'9'") == Config(sparse=Sol(), dense_steps=9)
    assert load(text % 0) == load(text % "null") == Config(sparse=Sol())


def test_saved_timestep_keeps_its_steps(load):
    """As `Config.save` wrote it before there was a `dense_steps`."""
    text = "version: 1\nquant: true\nsparse: auto\ndisabled_until_timestep: 0.7\n"
    assert (config := load(text)).to_yaml() == text
    moments = (Moment(40, 50, 0.7), Moment(0, 50, 0.69))
    assert list(map(Policy(config, Traits()).phase, moments)) == ["early", "late"]


def test_changelog_gives_the_earlier_fast(load):
    changelog = (Path(__file__).parents[3] / "CHANGELOG.md").read_text()
    config = load(re.search(r"earlier\s+`fast`.*?```yaml\n(.*?)```", changelog, re.DOTALL)[1])
    policy = Policy(config, Traits())
    for steps in (None, 4, 50):
        for timestep in (1, 0.6, 0.599, 0):
            phase = policy.phase(Moment(0, steps, timestep))
            for layer in range(8):
                for tokens in (8191, 8192):
                    is_sparse = timestep < 0.6 and tokens >= 8192 and layer not in (0, 2, 3, 4)
                    setting, _ = policy.setting(Place("self", layer), phase, tokens)
                    assert setting == Setting(Sage(), Sol() if is_sparse else None)
                    assert policy.limits(setting) == Limits(0.06, 0.25 if is_sparse else None)
    trained = Policy(config, Traits(trained_method=lambda: Vsa(0.8)))
    assert trained.phases is None
    assert trained.setting(Place("self", 0), None, 64)[0] == Setting(Sage(), Vsa(0.8))
    assert not Policy(config, Traits(adapted=False)).methods
