"""The `--layers` option."""

import re
from collections.abc import Collection

from fovea.config._values import spell_layers as spell

__all__ = ["Selection", "spell"]


class Selection:
    """A list such as "0,3-5". None selects every layer."""

    def __init__(self, text: str | None) -> None:
        self.text = text
        self.spans = [] if text is None else [self._span(part) for part in text.split(",")]

    def _span(self, part: str) -> range:
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ValueError(f"--layers is {self.text!r}; use numbers and ranges, such as 0,3-5")
        return span

    def __contains__(self, layer: int) -> bool:
        return not self.spans or any(layer in span for span in self.spans)

    def ends_at(self, layer: int) -> bool:
        return layer == max((span[-1] for span in self.spans), default=None)

    def check(self, present: Collection[int]) -> None:
        """Refuses a selection that names a layer not in `present`."""
        for span in self.spans:
            for layer in span:
                if layer not in present:
                    raise ValueError(
                        f"--layers is {self.text!r}, but there is no layer {layer}; "
                        f"use any of {spell(present)}"
                    )
