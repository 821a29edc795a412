"""Putting fovea's attention processors in a model, and giving it back its own."""

from typing import Any, NamedTuple

from fovea.integrations._adapter import Adapter, diffusers_name
from fovea.integrations._processor import Processor
from fovea.integrations._site import Site
from fovea.parallel import Mesh

_BACKEND = "_attention_backend"


class _Swapped(NamedTuple):
    module: Any
    stock: Any
    ours: Any
    #: The attributes that `ours` began with.
    attributes: dict[str, object]


class Swap:
    def __init__(self, sites: dict[Any, list[Site]], adapter: Adapter, mesh: Mesh | None) -> None:
        self._sites, self._adapter, self._mesh = sites, adapter, mesh
        self._swapped: list[_Swapped] = []

    def replacement(self, module: Any) -> type[Processor] | None:
        """Only for an exact match: a variant, such as an IP-Adapter's, computes something else."""
        return self._adapter.processors.get(diffusers_name(type(module.processor)) or "")

    def put_in(self) -> None:
        for module, sites in self._sites.items():
            stock = module.processor
            if isinstance(stock, Processor) or hasattr(stock, "fovea_site"):
                raise RuntimeError(
                    f"{sites[0].place.module} has the processor of another accelerated model; "
                    "call that handle's remove first"
                )
            ours = self._make(module, sites)
            self._swapped.append(_Swapped(module, stock, ours, dict(vars(ours))))
            module.set_processor(ours)

    def _make(self, module: Any, sites: list[Site]) -> Any:
        if (kind := self.replacement(module)) is None:
            from fovea.integrations._backend import redirect  # It imports diffusers.

            return redirect(module.processor, sites[0])
        ours = kind(*sites)
        if self._mesh is not None:
            ours.share = (self._mesh.tp_rank, self._mesh.tp)
        return ours

    def is_intact(self) -> bool:
        """Fusing projections, a pipeline or `set_attention_backend` may have displaced fovea."""
        return len(self._swapped) == len(self._sites) and all(
            module.processor is ours and vars(ours).get(_BACKEND) is attributes.get(_BACKEND)
            for module, _, ours, attributes in self._swapped
        )

    def take_out(self) -> None:
        while self._swapped:
            module, stock, ours, attributes = self._swapped.pop()
            # What was set in the meantime stays set, such as an IP-Adapter's scale.
            for name, value in vars(ours).items():
                if name not in attributes or value is not attributes[name]:
                    vars(stock)[name] = value
            # Whoever kept it to put it back later, as fusing projections does, now has the stock.
            ours.__class__, ours.__dict__ = type(stock), vars(stock)
            if module.processor is ours:
                module.set_processor(stock)
