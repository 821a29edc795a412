"""Finds the skip-softmax calibration in a checkpoint's config. C++ evaluates its formula."""

import difflib
import json
import numbers
import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from fovea import _core
from fovea._checks import to_number, wrong_type
from fovea._words import brief

Config: TypeAlias = Mapping[str, object] | str | os.PathLike[str]

_MAX_FILE_BYTES = 2**20
_ALGORITHMS = ("skipsoftmax", "softmaxskip")
#: The keys without which nothing is skipped, and those that keep some attention dense.
_NEEDED = ("target_sparsity", "threshold_scale_factor", "config_groups")
_LIMITING = ("ignore", "disabled_until_timestep")
_KEYS = (*_NEEDED, *_LIMITING, "algorithm", "sparse_algo")


def checkpoint_threshold(config: Config, target_sparsity: float | None) -> float:
    """The threshold scale factor, or 0 if neither the caller nor the checkpoint has a target."""
    if target_sparsity is not None:
        target_sparsity = to_number("target_sparsity", target_sparsity, "a number or None")
    if isinstance(config, Mapping):
        return _threshold(config, target_sparsity)
    if not isinstance(config, (str, os.PathLike)):
        raise wrong_type("config", config, "a mapping, or the path of a config.json or its folder")
    path = Path(config)
    if path.is_dir():
        path /= "config.json"
    try:
        return _threshold(_read(path), target_sparsity)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(path: Path) -> object:
    with path.open("rb") as file:
        text = file.read(_MAX_FILE_BYTES + 1)
    if len(text) > _MAX_FILE_BYTES:
        raise ValueError(f"config is too large; the limit is {_MAX_FILE_BYTES:,} bytes")
    try:
        # Given bytes, it takes a byte order mark into account.
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"config is not readable as JSON: {error}") from None


def _threshold(config: object, target: float | None) -> float:
    group = _skip_group(config)
    calibration = group.get("threshold_scale_factor")
    formula = _fields("threshold_scale_factor", calibration).get("formula")
    if target is None:
        if group.get("target_sparsity") is None:
            _check_meant_to_be_off(config, group)
            return 0.0
        target = _number("target_sparsity", group["target_sparsity"])
    if formula is None:
        raise ValueError(
            f"target_sparsity is {target} but config has no skip-softmax formula, which "
            "belongs in sparse_attention_config under threshold_scale_factor; use a calibrated "
            "transformer's own config.json, or give SkipSoftmax a threshold_scale_factor"
        )
    if not isinstance(formula, str):
        raise ValueError(f"formula is {brief(formula)}; expected text")
    return _core.calibrated_threshold(_text(formula), _coefficients(calibration), target)


def _check_meant_to_be_off(config: object, group: Mapping[str, object]) -> None:
    """Checkpoints hold other programs' keys too, so only a near miss is certain to be a fault."""
    calibration = _fields("threshold_scale_factor", group.get("threshold_scale_factor"))
    if "target_sparsity" in calibration:
        raise ValueError("target_sparsity is inside threshold_scale_factor; move it up one level")
    section = _misspelt(_fields("config", config), ["sparse_attention_config"], likeness=0.9)
    if message := section or _misspelt(group, _NEEDED):
        raise ValueError(f"{message} As it stands, nothing would be skipped")
    if calibration and (unknown := [key for key in group if key not in _KEYS]):
        warnings.warn(
            "nothing is skipped, since the calibration has no target_sparsity and fovea does not "
            f"read its {brief(unknown)}; give a target_sparsity",
            stacklevel=2,
        )


def _misspelt(keys: Collection[str], known: Iterable[str], likeness: float = 0.8) -> str | None:
    """Names a key that is nearly one of `known`, where that one is absent."""
    others = [key[:100] for key in keys if key not in _KEYS]
    for name in known:
        if name not in keys and (near := difflib.get_close_matches(name, others, 1, likeness)):
            return f"{brief(near[0])} is no key; did you mean {name}?"
    return None


def _skip_group(config: object) -> dict[str, object]:
    """The fields that configure skip-softmax. They are empty if there are none."""
    group = _find_group(config)
    if message := _misspelt(group, _LIMITING):
        warnings.warn(f"in the checkpoint's calibration, {message}", stacklevel=1)
    return group


def _find_group(config: object) -> dict[str, object]:
    section = _fields("config", config).get("sparse_attention_config", config)
    flat = _fields("sparse_attention_config", section)
    groups = _entries("config_groups", flat.get("config_groups"))
    if not groups:
        return flat if _is_for_skipping(flat) or _algorithm(flat) is None else {}
    named = {name: _fields(f"group {brief(name)}", group) for name, group in groups.items()}
    found = [name for name, group in named.items() if _is_for_skipping(group)]
    if len(found) > 1:
        raise ValueError(
            f"config_groups has {len(found)} skip-softmax groups, {brief(found)}; keep one"
        )
    # What stands beside the groups is a default for them.
    return flat | (named[found[0]] if found else {})


def _is_for_skipping(group: Mapping[str, object]) -> bool:
    name = _algorithm(group)
    calibrated = group.get("threshold_scale_factor") is not None
    if name is None:
        return calibrated
    known = re.sub(r"[\s_-]", "", name).lower() in _ALGORITHMS
    if calibrated and not known:
        raise ValueError(
            f"algorithm is {brief(name)} beside a threshold_scale_factor; expected skip_softmax"
        )
    return known


def _algorithm(group: Mapping[str, object]) -> str | None:
    name = group.get("algorithm") or group.get("sparse_algo")
    if name is not None and not isinstance(name, str):
        raise ValueError(f"algorithm is {brief(name)}; expected text, such as skip_softmax")
    return name


def _coefficients(calibration: object) -> dict[str, float]:
    # What stands beside the formula need not be a coefficient, so there a non-number is no fault.
    beside = _entries("threshold_scale_factor", calibration)
    found = {name: x for name, value in beside.items() if (x := _as_number(value)) is not None}
    nested = _fields("threshold_scale_factor", calibration).get("coefficients")
    for name, value in _entries("coefficients", nested).items():
        found[name] = _number(f"coefficient {brief(name)}", value)
    return found


def _entries(name: str, value: object) -> dict[str, object]:
    """A JSON object, for which null counts as empty."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} is {brief(value)}; expected a JSON object")
    return {_text(str(key)).strip(): item for key, item in value.items()}


def _fields(name: str, value: object) -> dict[str, object]:
    """An object whose keys are fixed words, which may be in any letter case, with - for _."""
    return {key.lower().replace("-", "_"): item for key, item in _entries(name, value).items()}


def _as_number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def _number(name: str, value: object) -> float:
    number = _as_number(value)
    if number is None:
        raise ValueError(f"{name} is {brief(value)}; expected a number that fits a float")
    return number


def _text(text: str) -> str:
    """JSON can spell half of a surrogate pair, which has no UTF-8 form."""
    return text.encode(errors="backslashreplace").decode()
