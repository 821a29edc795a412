"""SkipSoftmax.from_checkpoint: where a calibration may stand, and what is refused."""

import json
import math
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fovea import SkipSoftmax

FORMULA = "a * exp(b * target_sparsity)"
CALIBRATION = {"formula": FORMULA, "coefficients": {"a": 1000, "b": 5}}
GROUP = {"algorithm": "skip_softmax", "threshold_scale_factor": CALIBRATION}
AT_HALF = pytest.approx(12_182.49, abs=0.005)


def _flat(section):
    return {"_class_name": "WanTransformer3DModel", "sparse_attention_config": section}


def _grouped(*groups):
    return _flat({"config_groups": {f"group_{i}": group for i, group in enumerate(groups)}})


def _with(**calibration):
    return _grouped(GROUP | {"threshold_scale_factor": calibration})


def _factor(config, target=0.5):
    return SkipSoftmax.from_checkpoint(config, target).threshold_scale_factor


FORMS = {
    "group": _grouped(GROUP),
    "among other groups": _grouped({"algorithm": "vsa"}, GROUP, {"ignore": ["*"]}),
    "flat": _flat(GROUP),
    "flat without an algorithm": _flat({"threshold_scale_factor": CALIBRATION}),
    "flat with no groups": _flat(GROUP | {"config_groups": None}),
    "the section alone": _grouped(GROUP)["sparse_attention_config"],
    "any mapping": types.MappingProxyType(_grouped(GROUP)),
    "other spellings": _grouped(
        {"sparse_algo": "softmax_skip", "threshold_scale_factor": CALIBRATION}
    ),
    "group without an algorithm": _grouped({"threshold_scale_factor": CALIBRATION}),
    "hyphen": _grouped(GROUP | {"algorithm": "skip-softmax"}),
    "class name": _flat(GROUP | {"algorithm": "SkipSoftmax"}),
    "letter case": _grouped(
        {
            "Algorithm": " Softmax_SKIP",
            "THRESHOLD_SCALE_FACTOR": {"Formula": FORMULA, "a": 1e3, "b": 5},
        }
    ),
    "coefficients beside": _with(formula=FORMULA, a=1000, b=5, note="fitted", fit={"r2": 1}),
    "nested ones win": _with(formula=FORMULA, a=1, b=5, coefficients={"a": 1000}),
    "names keep their case": _with(formula="A * exp(a * target_sparsity)", A=1000, a=5),
    "quoted numbers": _with(formula=FORMULA, b=" 5.0 ", coefficients={"a": "1e3"}),
    "model policy": _grouped(GROUP | {"ignore": ["blocks.0.*"], "disabled_until_timestep": 0.9}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_calibration(form):
    assert _factor(FORMS[form]) == AT_HALF


@pytest.mark.parametrize("default", [0.5, "0.5"])
def test_the_callers_target_wins_over_the_checkpoints(default):
    config = _grouped(GROUP | {"target_sparsity": default})
    assert SkipSoftmax.from_checkpoint(config).threshold_scale_factor == AT_HALF
    assert SkipSoftmax.from_checkpoint(config, target_sparsity=0) == SkipSoftmax(1000)
    assert _factor(config, 1) == pytest.approx(1000 * math.exp(5))


def test_a_target_beside_the_groups_is_their_default():
    section = {"target_sparsity": 0.5, "config_groups": {"only": GROUP}}
    assert _factor(_flat(section), None) == AT_HALF
    section["config_groups"] = {"only": GROUP | {"target_sparsity": 0}}
    assert _factor(_flat(section), None) == 1000


@pytest.mark.parametrize("case", ["misspelt", "bare factor", "two groups"])
def test_an_unreadable_calibration_is_refused_without_a_target_too(case):
    config, message = BAD_CONFIGS[case]
    with pytest.raises(ValueError, match=message):
        _factor(config, None)


@pytest.mark.parametrize("config", [{}, _flat(None), _grouped(GROUP)])
def test_without_a_target_nothing_is_skipped(config):
    assert SkipSoftmax.from_checkpoint(config) == SkipSoftmax(0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (_grouped(GROUP | {"target_sparsty": 0.5}), "'target_sparsty'.*mean target_sparsity"),
        (_flat(GROUP | {"targetSparsity": 0.5}), "did you mean target_sparsity"),
        (_flat({"config_group": {"only": GROUP}}), "did you mean config_groups"),
        ({"sparse_attention_confg": GROUP}, "did you mean sparse_attention_config"),
        (_with(**CALIBRATION, target_sparsity=0.5), "move it up"),
    ],
)
def test_a_misspelling_does_not_turn_skipping_off(config, message):
    with pytest.raises(ValueError, match=message):
        SkipSoftmax.from_checkpoint(config)


@pytest.mark.filterwarnings("error")
def test_other_keys_are_named_only_where_they_may_matter():
    config = _grouped(GROUP | {"goal": 0.5, "targets": ["Attention"]})
    assert _factor(config) == _factor(_flat(GROUP | {"target_sparsty": 0})) == AT_HALF
    assert _factor(_flat(GROUP | {"Target-Sparsity": 0.5}), None) == AT_HALF
    assert _factor({"attention_config": {}, "num_layers": 2}, None) == 0
    with pytest.warns(UserWarning, match="nothing is skipped.*'goal'"):
        assert _factor(config, None) == 0
    with pytest.warns(UserWarning, match="did you mean ignore"):
        assert _factor(_flat(GROUP | {"ignored": ["blocks.0.*"]})) == AT_HALF


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files(tmp_path, encoding, newline):
    path = tmp_path / "config.json"
    text = json.dumps(_grouped(GROUP) | {"name": "vidéo"}, indent=2, ensure_ascii=False)
    path.write_text(text, encoding, newline=newline)
    for config in (path, str(path), tmp_path, str(tmp_path)):
        assert _factor(config) == AT_HALF


BAD_CONFIGS = {
    "no section": ({}, r"target_sparsity is 0\.5 but config has no skip-softmax formula"),
    "another algorithm": (_flat({"algorithm": "vsa"}), "no skip-softmax formula"),
    "no such group": (_grouped({"algorithm": "vsa"}), "no skip-softmax formula"),
    "misspelt": (_grouped(GROUP | {"algorithm": "skip_sofmax"}), "algorithm is 'skip_sofmax'"),
    "no formula": (_with(a=1), "no skip-softmax formula"),
    "two groups": (
        _grouped(GROUP, {"sparse_algo": "SOFTMAX_SKIP"}),
        "2 skip-softmax groups.*group_0.*group_1",
    ),
    "section": (_flat("yes"), "sparse_attention_config is 'yes'"),
    "groups": (_flat({"config_groups": [GROUP]}), "config_groups is .*JSON object"),
    "group": (_grouped(3), "group 'group_0' is 3"),
    "algorithm": (_grouped({"algorithm": 3}), "algorithm is 3"),
    "bare factor": (_flat({"threshold_scale_factor": 9}), "threshold_scale_factor is 9"),
    "formula": (_with(formula=3), "formula is 3"),
    "coefficients": (_with(formula=FORMULA, coefficients=[1, 2]), r"coefficients is \[1, 2\]"),
    "missing": (_with(formula=FORMULA, a=1), "uses b, which is neither"),
    "text beside": (_with(formula=FORMULA, a=1, b="five"), "uses b.*with a number"),
    "text": (_with(formula=FORMULA, coefficients={"a": "1,000"}), "'a' is '1,000'"),
    "boolean": (_with(formula=FORMULA, coefficients={"a": True}), "'a' is True"),
    "huge": (_with(formula=FORMULA, coefficients={"a": 10**400}), "'a' is 1000.*fits a float"),
    "nan": (_with(formula=FORMULA, a="nan", b=1), "coefficient a is nan"),
    "overflow": (_with(formula=FORMULA, a=1, b=1e4), "exp gives inf"),
    "constant": (_with(formula="a", a=1), "must use target_sparsity"),
    "long": (_with(formula="target_sparsity" + "+1" * 600), "1215 bytes; the limit is 1024"),
    "deep": (_with(formula="(" * 500), "nested too deeply"),
    "control characters": (_with(formula="\x1b[2J\0"), r"'\\x1b\[2J\\x00'"),
    "half a surrogate pair": (_with(formula="\ud800", **{"\udc00": 1}), "ud800"),
}


@pytest.mark.parametrize("case", BAD_CONFIGS)
def test_bad_config(tmp_path, case):
    config, message = BAD_CONFIGS[case]
    with pytest.raises(ValueError, match=message):
        _factor(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        _factor(tmp_path)


def test_bad_target():
    for target in (-0.1, 1.5, math.nan):
        with pytest.raises(ValueError, match=f"target_sparsity is {target}; expected 0 to 1"):
            _factor(_grouped(GROUP), target)
    for target in ("0.5", True):
        with pytest.raises(TypeError, match="target_sparsity"):
            _factor(_grouped(GROUP), target)
    for default in (50, "50%", [0.5], False):
        with pytest.raises(ValueError, match="target_sparsity is"):
            _factor(_grouped(GROUP | {"target_sparsity": default}), None)


BAD_FILES = {
    "empty": (b"", "JSON"),
    "cut short": (b'{\n"a": ', "JSON.*line 2"),
    "binary": (b"{\xff\xfe\xfd", "JSON"),
    "deep": (b"[" * 100_000, "JSON"),
    "array": (b"[1]", r"config is \[1\]"),
    "large": (b"{}".ljust(2**20 + 1), "limit is 1,048,576 bytes"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_file(tmp_path, case):
    content, message = BAD_FILES[case]
    path = tmp_path / "model.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.json: .*{message}"):
        _factor(path)


def test_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        _factor(tmp_path)
    with pytest.raises(TypeError, match="config must be a mapping"):
        _factor(3)


def test_a_formula_is_never_run(tmp_path):
    witness = tmp_path / "witness"
    with pytest.raises(ValueError, match="calls open"):
        _factor(_with(formula=f"target_sparsity + open({str(witness)!r}, 'w').write('')"))
    assert not witness.exists()


def _combine(parts):
    """Pairs of a fully parenthesised text and its value, in which every step is finite."""
    operations = {"+": float.__add__, "-": float.__sub__, "*": float.__mul__}
    return st.builds(
        lambda a, sign, b: (f"({a[0]} {sign} {b[0]})", operations[sign](a[1], b[1])),
        parts,
        st.sampled_from(list(operations)),
        parts,
    ) | parts.map(lambda a: (f"sqrt(1 + pow({a[0]}, 2))", math.sqrt(1 + a[1] ** 2)))


@settings(derandomize=True, deadline=None, database=None)
@given(st.recursive(st.floats(-9, 9).map(lambda x: (repr(x), x)), _combine, max_leaves=8))
def test_arithmetic(term):
    text, value = term
    assert _factor(_with(formula=f"{text} / target_sparsity")) == pytest.approx(2 * value)
