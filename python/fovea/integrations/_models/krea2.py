"""Krea 2."""

from typing import Any

from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._layout import TokenLayout


class Krea2(Adapter):
    models = ("diffusers.Krea2Transformer2DModel",)
    noisiest = 1.0

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        return ("refiner",) if name.startswith("text_fusion.") else ("self",)

    def layout(self, inputs: Inputs) -> TokenLayout:
        """The text, and then the image."""
        text, image = inputs["encoder_hidden_states"].shape[1], inputs["hidden_states"].shape[1]
        return TokenLayout(text + image, sink=(0, text))

    def read_grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        rows, columns = (int(side) + 1 for side in inputs["position_ids"][:, 1:].amax(0).tolist())
        return (1, rows, columns) if rows * columns == inputs["hidden_states"].shape[1] else None
