"""Seeing where `fast` is really sparse, in a small model with random weights."""

from contextlib import contextmanager
from unittest import mock

from fovea import Config, _core
from fovea.integrations._runtime import site

from .models import kernel_name, kind

#: `fast`, with its own steps and layers, but at any length, untimed and unguarded.
EAGERLY = Config("fast", min_tokens=0, kernel="fovea")


class SparseCalls:
    def __init__(self):
        self._forwards = []

    def layers(self):
        """For each forward since it was last asked, the layers in which a sparse kernel ran."""
        forwards, self._forwards = self._forwards, []
        return [sorted(layers) for layers in forwards]


@contextmanager
def sparse_calls():
    """Watches the extension's launches, eager or compiled, of any accelerated model."""
    calls, places = SparseCalls(), []
    begin, attention, run = site._Forward.begin, _core.attention, site.attend_locally

    def begin_forward(*arguments):
        calls._forwards.append(set())
        return begin(*arguments)

    def attend(caller, *rest):
        places.append(caller.place)
        try:
            return run(caller, *rest)
        finally:
            places.pop()

    def launch(plan, *rest):
        if places and kind(kernel_name(plan)) not in ("exact", "int8"):
            calls._forwards[-1].add(places[-1].layer)
        return attention(plan, *rest)

    with (
        mock.patch.object(site._Forward, "begin", begin_forward),
        mock.patch.object(site, "attend_locally", attend),
        mock.patch.object(_core, "attention", launch),
    ):
        yield calls
