"""Following a pipeline's calls. It has no hooks, so it becomes a subclass of itself."""

import functools
import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple

from fovea.integrations._runtime.clock import Clock
from fovea.integrations._runtime.log import Summary
from fovea.integrations._runtime.swap import subclass

_ATTRIBUTE = "fovea_followers"


class Follower(NamedTuple):
    """The clock is told of each call, and the summary is given after the first."""

    clock: Clock
    summary: Summary


def follow(pipeline: Any, follower: Follower, undo: ExitStack) -> None:
    """`undo` lives as long as a model does, so it must not keep the pipeline's other parts."""
    vars(pipeline).setdefault(_ATTRIBUTE, []).append(follower)
    pipeline.__class__ = _followed(_stock(type(pipeline)))
    undo.callback(_unfollow, weakref.ref(pipeline), follower)


def _unfollow(pipeline: "weakref.ref[Any]", follower: Follower) -> None:
    if (pipe := pipeline()) is None:
        return
    if follower in (followers := vars(pipe).get(_ATTRIBUTE, [])):
        followers.remove(follower)
    if not followers:
        _restore(pipe)


def _restore(pipeline: Any) -> None:
    vars(pipeline).pop(_ATTRIBUTE, None)
    pipeline.__class__ = _stock(type(pipeline))


def _stock(kind: type) -> type:
    stock: type = vars(kind).get("fovea_stock", kind)
    return stock


@functools.cache
def _followed(stock: Any) -> type:
    @functools.wraps(stock.__call__)
    def call(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        followers = dict.fromkeys(vars(pipe).get(_ATTRIBUTE, ()))
        with ExitStack() as stack:
            for each in followers:
                stack.enter_context(each.clock.following(pipe))
            out = stock.__call__(pipe, *args, **kwargs)
        if not any(each.clock.counts_steps for each in followers):
            _restore(pipe)
        for each in followers:
            each.summary.give(has_generated=True)
        return out

    return subclass(stock, __call__=call, __doc__=stock.__doc__, fovea_stock=stock)
