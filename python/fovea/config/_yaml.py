"""Reading a YAML file as mappings, lists and text, and writing a config as one."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml

from fovea._sage import Sage
from fovea._sparse import Method
from fovea.config._algorithms import Auto, Calibrated
from fovea.config._values import fold, spell_layers

_MAX_BYTES = 2**18
_MAX_EXPANDED = 2**20


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text, so quoting changes nothing and no tag builds an object."""

    def construct_document(self, node: yaml.Node) -> object:
        if _expanded_size(node, {}) > _MAX_EXPANDED:
            raise ValueError(
                f"the file is too large with its aliases written out; the limit is "
                f"{_MAX_EXPANDED:,} characters"
            )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"{key.value!r:.80} is given again on line {line}; keep one")
            seen.add(key.value)
        # A merge key brings in other mappings' entries. This one's win, then the earliest.
        merged = mapping.pop("<<", [])
        taken = set(map(fold, mapping))
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                line = node.start_mark.line + 1
                raise ValueError(f"<< near line {line} takes mappings, such as *name")
            mapping |= {key: value for key, value in other.items() if fold(key) not in taken}
            taken |= set(map(fold, other))
        return mapping


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """Visits each node once, however many aliases it has."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [each for pair in node.value for each in pair] if is_mapping else node.value
        known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]


def load(path: Path) -> object:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise ValueError(f"the file is too large; the limit is {_MAX_BYTES:,} bytes")
    try:
        # Given bytes, it takes a byte order mark into account.
        return yaml.load(text, _Loader)
    except RecursionError:
        raise ValueError("not readable as YAML: it nests too deeply, or within itself") from None
    except yaml.YAMLError as error:
        words = (f"{word:.80}" for word in str(error).split())
        # Text pasted from a web page has them, and they look like any other.
        hint = "; replace its no-break spaces with plain ones" * ("\xa0".encode() in text)
        raise ValueError(f"not readable as YAML: {' '.join(words)}{hint}") from None


def dump(config: object, version: int) -> str:
    return yaml.safe_dump({"version": version, **_changes("", config)}, sort_keys=False)


def _changes(prefix: str, section: Any) -> dict[str, object]:
    """The fields of a dataclass that are not at their defaults, ready to write."""
    return {
        field.name: _plain(prefix + field.name, value)
        for field in fields(section)
        if (value := getattr(section, field.name)) != field.default
    }


def _plain(key: str, value: Any) -> object:
    if callable(value):
        raise ValueError(
            f"{key} is the Python function {getattr(value, '__name__', type(value).__name__)}, "
            "which a file cannot hold; save the config without it and set it in code"
        )
    if key.endswith("layers"):
        return spell_layers(value) or []
    if isinstance(value, tuple):
        return [_plain(f"{key}[{index}]", item) for index, item in enumerate(value)]
    if not is_dataclass(value):
        return value
    changed = _changes(f"{key}.", value)
    if isinstance(value, (Method, Calibrated, Auto)):
        # The amount is written even at its default, since it is what a reader looks for.
        amount = {value._amount: getattr(value, value._amount)} if value._amount else {}
        return {"algorithm": value._name, **amount, **changed}
    return (changed or True) if isinstance(value, Sage) else changed
