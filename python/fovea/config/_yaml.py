"""A YAML file as mappings, lists and text."""

from pathlib import Path
from typing import Any

import yaml

_MAX_BYTES = 2**18


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text, so quoting changes nothing and no tag builds an object."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"{key.value!r:.80} is given again on line {line}; keep one")
            seen.add(key.value)
        return mapping


def load(path: Path) -> object:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise ValueError(f"the file is too large; the limit is {_MAX_BYTES:,} bytes")
    try:
        # Given bytes, it takes a byte order mark into account.
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"not readable as YAML: {' '.join(str(error).split())}") from None


def dump(config: object) -> str:
    return yaml.safe_dump(config, sort_keys=False)
