"""A function of the user's as a config's `sparse`."""

from dataclasses import dataclass

from fovea.integrations._layout import TokenLayout


@dataclass(frozen=True, kw_only=True)
class RouterContext:
    """Where and when a router is called: `router(q, k, context)`.

    Q and K are [B,S,H,D], after any QK-norm and RoPE. It returns a `BlockSparse`, or None for dense
    attention.

    Attributes:
        transformer: The pipeline's component, such as "transformer_2".
        layer: As in `dense_layers`.
        step: Counted from 0. A forward with a lower timestep than the last begins the next step,
            and one with a higher timestep begins another generation.
        timestep: From 1, which is noise, to 0.
        layout: Where the tokens lie.
    """

    transformer: str
    layer: int | None
    step: int
    timestep: float
    layout: TokenLayout
