"""A function of the user's as a config's `sparse`."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from fovea import _torch
from fovea._sparse import BlockSparse
from fovea.config._policy import Routed
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime import race
from fovea.integrations._runtime.guarded import Caller


@dataclass(frozen=True)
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


def ask_router(who: Caller, q: Tensor, k: Tensor) -> tuple[Caller, BlockSparse | None]:
    routed, now = who.setting.sparse, who.log.moment
    assert isinstance(routed, Routed) and now and who.router is not None and who.layout
    context = RouterContext(who.log.name, who.place.layer, now.step, now.timestep, who.layout)
    ask = partial(who.router, q, k, context)
    if _torch.can_wait():
        pattern, routing = race.timed(ask, q.device)
        who = replace(who, routing=routing)
    elif now.is_given:
        pattern = ask()
    else:
        raise RuntimeError(
            f"{routed.key} is the function {routed.name}, which a CUDA graph's replays would not "
            "call; compile without CUDA graphs, or capture inside `with handle.at_timestep(t):`"
        )
    if not isinstance(pattern, BlockSparse | None):
        raise TypeError(
            f"{routed.key} is the function {routed.name}, which returned a {type(pattern).__name__}"
            f" for {who.place.module}; it must return a fovea.BlockSparse or None"
        )
    return (who if pattern else who.dense(f"{routed.name} returned None")), pattern
