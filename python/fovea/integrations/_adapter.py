"""What fovea must know of a model's class."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fovea.integrations._processor import Processor
from fovea.integrations._site import Layout

#: A forward's arguments, by name.
Inputs = dict[str, Any]


class Adapter:
    """This base serves a model of which nothing is known."""

    #: The diffusers classes that it serves, and the processors that replace their stock ones.
    models: ClassVar[tuple[str, ...]] = ()
    processors: ClassVar[Mapping[str, type[Processor]]] = {}
    #: What the `timestep` argument is at pure noise.
    noisiest: ClassVar[float] = 1000.0

    def roles(self, name: str, attn: Any) -> tuple[str, ...]:
        """One for each attention call that the module makes."""
        is_cross = getattr(attn, "is_cross_attention", False) or name.endswith("attn2")
        return ("cross",) if is_cross else ("self",)

    def layout(self, model: Any, inputs: Inputs, *, may_wait: bool) -> Layout | None:
        """`may_wait` allows reading from the device, if the grid cannot be had otherwise."""
        return None
