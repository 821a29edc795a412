"""The ways of computing dense attention that compete."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from fovea._attention import attention
from fovea._checks import wrong_type
from fovea._measure.problem import Problem
from fovea._sage import Sage
from fovea.tuning._shape import as_nhd

#: "sdpa", "exact" or an 8-bit recipe.
Allowed = str | Sage

EXACT_METHODS = ("sdpa", "exact")

_BACKENDS = {"cpu": ("cpu",), "cuda": ("sm90", "sm80")}


@dataclass(frozen=True)
class Candidate:
    """One way to compute attention. Call it to do so.

    Attributes:
        backend: One of fovea's, or None for PyTorch's `scaled_dot_product_attention`.
        quant: The 8-bit recipe, or None for exact attention.
    """

    backend: str | None = None
    quant: Sage | None = None

    @property
    def name(self) -> str:
        """Such as "sdpa", "exact on cpu" or "Sage(k_block=4) on sm90"."""
        if self.backend is None:
            return "sdpa"
        if self.quant is None:
            return f"exact on {self.backend}"
        values = {field: getattr(self.quant, field.name) for field in fields(Sage)}
        changed = (f"{f.name}={value!r}" for f, value in values.items() if value != f.default)
        return f"Sage({', '.join(changed)}) on {self.backend}"

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layout: str = "NHD",
        scale: float | None = None,
        causal: bool = False,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The arguments mean what they do in `fovea.attention`, for PyTorch's kernel too."""
        if self.backend is None:
            q, k, v = as_nhd(q, layout), as_nhd(k, layout), as_nhd(v, layout)
            return as_nhd(Problem(q, k, v, mask, scale, causal).sdpa()(), layout)
        out: Tensor = attention(
            q,
            k,
            v,
            quant=self.quant,
            layout=layout,
            scale=scale,
            causal=causal,
            mask=mask,
            backend=self.backend,
        )
        return out


def to_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in _BACKENDS:
        raise ValueError(f"device is {device}; use cpu or cuda")
    return device


def candidates(allow: Iterable[Allowed], device: torch.device) -> list[Candidate]:
    """Each allowed method once, in the order given, on each backend for this kind of device."""
    if isinstance(allow, str) or not isinstance(allow, Iterable):
        raise wrong_type("allow", allow, "a list of 'sdpa', 'exact' and fovea.Sage recipes")
    found = []
    for method in allow:
        if method == "sdpa":
            found.append(Candidate())
        elif method == "exact" or isinstance(method, Sage):
            quant = method if isinstance(method, Sage) else None
            found += [Candidate(backend, quant) for backend in _BACKENDS[device.type]]
        else:
            raise ValueError(f"allow holds {method!r:.40}; use 'sdpa', 'exact' or a fovea.Sage")
    if not found:
        raise ValueError("allow is empty; give 'sdpa', 'exact' or a fovea.Sage")
    return list(dict.fromkeys(found))
