"""Saying, once, what a generation ran."""

import functools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from fovea.integrations._runtime.log import Log

_logger = logging.getLogger("fovea")
_MAX_REASONS = 3


class Summary:
    def __init__(self, logs: Sequence[Log], *, expects_change: bool) -> None:
        self._logs, self._expects_change = logs, expects_change
        self.is_given = False

    def give(self, *, has_generated: bool = False) -> None:
        """Does nothing the second time, or before anything has run. It waits for no device."""
        if self.is_given:
            return
        entries = [(log.name, entry) for log in self._logs for entry in log.used]
        if not (entries or has_generated):
            return
        self.is_given = True
        calls: Counter[str] = Counter()
        for _, entry in entries:
            calls[entry.choice.name] += entry.calls
        line = ", ".join(f"{count:,} by {name}" for name, count in calls.most_common()) or "none"
        eased = {(name, n) for name, each in entries if any(each.excess) for n in each.layers}
        if any(any(entry.excess) for _, entry in entries):
            line += f"; the accuracy guard made {len(eased) or 1} layer(s) more exact"
        _logger.info("attention calls: %s", line)
        if self._expects_change and not any(e.choice.candidate.backend for _, e in entries):
            reasons = dict.fromkeys(f"{e.choice.name} ({e.why})" for _, e in entries)
            ran = ", ".join(list(reasons)[:_MAX_REASONS]) or "no call that fovea could see"
            warnings.warn(f"fovea changed no attention call. What ran was {ran}", stacklevel=3)

    def follow(self, pipeline: Any, undo: ExitStack) -> None:
        """Gives it when the pipeline first returns. A pipeline has no hooks, hence a subclass."""
        stock = type(pipeline)

        def restore() -> None:
            if type(pipeline) is subclass:
                pipeline.__class__ = stock

        @functools.wraps(stock.__call__)
        def call(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
            out = stock.__call__(pipe, *args, **kwargs)
            restore()
            self.give(has_generated=True)
            return out

        members = {"__call__": call, "__module__": stock.__module__}
        pipeline.__class__ = subclass = type(stock.__name__, (stock,), members)
        undo.callback(restore)
