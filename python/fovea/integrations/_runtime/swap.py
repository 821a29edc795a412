"""Putting fovea's attention processors in a model, and giving it back its own."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from fovea import _torch
from fovea.integrations._adapter import Adapter, replacement
from fovea.integrations._processor import Processor
from fovea.integrations._runtime.discovery import has_processor
from fovea.integrations._runtime.redirect import redirect, redirect_module
from fovea.integrations._runtime.site import Site
from fovea.parallel import Mesh

#: Before 2.8 the compiler tells processors apart by their identity, so it traces every block.
TRACES_EACH_BLOCK = torch.__version__ < "2.8"


class _Swapped(NamedTuple):
    module: Any
    stock: Any
    ours: Any
    #: The attributes that `ours` began with.
    attributes: dict[str, object]


class Swap:
    def __init__(self, sites: dict[Any, list[Site]], adapter: Adapter, mesh: Mesh | None) -> None:
        self._adapter, self._mesh = adapter, mesh
        self._sites = {module: own for module, own in sites.items() if has_processor(module)}
        self._plain = {module: own for module, own in sites.items() if module not in self._sites}
        self._swapped: list[_Swapped] = []

    def install(self, undo: ExitStack) -> None:
        undo.callback(self.take_out)
        self.put_in()
        for module, sites in self._plain.items():
            redirect_module(module, sites, undo)
        if TRACES_EACH_BLOCK:
            _torch.allow_compilations(8 * (len(self._sites) + len(self._plain)))

    def put_in(self) -> None:
        twins: dict[int, object] = {}
        for module, sites in self._sites.items():
            stock = module.processor
            if isinstance(stock, Processor) or hasattr(stock, "is_redirected"):
                raise RuntimeError(
                    f"{sites[0].place.module} has the processor of another accelerated model; "
                    "call that handle's remove first"
                )
            ours = self._make(module, sites, twins)
            self._swapped.append(_Swapped(module, stock, ours, dict(vars(ours))))
            _set(module, ours)

    def _make(self, module: Any, sites: list[Site], twins: dict[int, object]) -> Any:
        if (kind := replacement(self._adapter, module)) is None:
            twin = twins.setdefault(id(module.processor), redirect(module.processor))
            module.fovea_sites = tuple(sites)
            return twin
        ours = kind(*sites, stock=module.processor)
        if self._mesh is not None:
            ours.share = (self._mesh.tp_rank, self._mesh.tp)
        return ours

    def is_intact(self) -> bool:
        """Fusing projections, or a pipeline, may have displaced fovea."""
        return len(self._swapped) == len(self._sites) and all(
            each.module.processor is each.ours for each in self._swapped
        )

    def take_out(self) -> None:
        while self._swapped:
            module, stock, ours, attributes = self._swapped.pop()
            vars(module).pop("fovea_sites", None)
            # What was set in the meantime stays set.
            for name, value in vars(ours).items():
                if name not in attributes or value is not attributes[name]:
                    vars(stock)[name] = value
            # Whoever kept it to put it back later, as fusing projections does, now has the stock.
            ours.__class__, ours.__dict__ = type(stock), vars(stock)
            if module.processor is ours:
                _set(module, stock)


def _set(module: Any, processor: Any) -> None:
    """Mochi's attention, for one, has a processor but no method to set it."""
    if hasattr(module, "set_processor"):
        module.set_processor(processor)
    else:
        module.processor = processor
