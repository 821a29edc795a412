"""What the processors of all the known models share: QK-norm, RoPE and the call itself."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fovea._checks import FLOATS
from fovea._norm_rope import norm_rope
from fovea._torch import has_hooks, is_ordinary
from fovea.integrations._diffusers import StandIn, backend_of, refuse_to_be_made_anew, takes_backend
from fovea.integrations._runtime.choice import NO_GATES, Gates
from fovea.integrations._runtime.scope import Scope, as_mask
from fovea.integrations._runtime.site import Site

_DIFFUSERS_NORMS = "diffusers.models.normalization"
#: diffusers' projections, by the name of the layer that they can be fused into.
_PROJECTIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


class Rope(NamedTuple):
    """Tables that broadcast to [B,S,H,D/2], with one angle for each pair of channels."""

    cos: Tensor
    sin: Tensor
    #: The pairs are (i, i + D/2) and not (2i, 2i + 1).
    is_split: bool = False

    def part(self, lengths: list[int], index: int) -> "Rope":
        """For one of the runs of tokens that have these lengths."""
        cos, sin = (table.split_with_sizes(lengths, -3)[index] for table in (self.cos, self.sin))
        return Rope(cos, sin, self.is_split)


class Stream(NamedTuple):
    """Tokens that become Q, K or V."""

    x: Tensor
    #: None if `x` is already projected.
    project: Callable[[Tensor], Tensor] | None = None
    #: An RMS norm over one head or over all of them, as its size says.
    norm: nn.Module | None = None


class Operand(NamedTuple):
    """Q, K or V before it is computed. Its streams, such as text and image, follow one another."""

    streams: Sequence[Stream]
    head_dim: int
    rope: Rope | None = None

    def compute(self) -> Tensor:
        """Returns [B,S,H,D]. Every model's QK-norm and RoPE are applied here."""
        # The modules are called, so that LoRA, quantised weights and offloading keep working.
        parts = [s.x if s.project is None else s.project(s.x) for s in self.streams]
        if len(parts) == 1:
            return self._finish(parts[0], self.streams[0].norm, self.rope, None)
        lengths, (batch, _, width) = [x.shape[1] for x in parts], parts[0].shape
        out = parts[0].new_empty(batch, sum(lengths), width // self.head_dim, self.head_dim)
        for index, (x, stream) in enumerate(zip(parts, self.streams, strict=True)):
            rope = self.rope and self.rope.part(lengths, index)
            self._finish(x, stream.norm, rope, out.narrow(1, sum(lengths[:index]), lengths[index]))
        return out

    def _finish(self, x: Tensor, norm: Any, rope: Rope | None, out: Tensor | None) -> Tensor:
        x = x.unflatten(-1, (-1, self.head_dim))
        options: dict[str, Any] = {}
        if _is_plain(norm):
            options = {"weight": norm.weight, "eps": norm.eps}
        elif norm is not None:
            size = norm.normalized_shape if hasattr(norm, "normalized_shape") else norm.dim
            is_by_head = size == (self.head_dim,)
            # Under autocast a norm gives fp32.
            x = norm(x if is_by_head else x.flatten(2)).reshape(x.shape).to(x.dtype)
        if rope is not None:
            options["cos"], options["sin"] = rope.cos.to(x.device), rope.sin.to(x.device)
            options["pairs"] = "split" if rope.is_split else "interleaved"
        return norm_rope(x, **options, out=out) if options or out is not None else x


def _is_plain(norm: Any) -> bool:
    """Whether its weight says all that it does. Offloading replaces `forward` to fetch that."""
    kind = type(norm)
    is_diffusers = kind.__name__ == "RMSNorm" and kind.__module__ == _DIFFUSERS_NORMS
    return (
        (kind is nn.RMSNorm or (is_diffusers and norm.bias is None))
        and norm.weight is not None
        and norm.eps is not None
        and not ("forward" in norm.__dict__ or has_hooks(norm))
    )


class Gate(nn.Linear):
    """A layer that `Adapter.load_gates` adds to a model."""

    def forward(self, input: Tensor) -> Tensor:
        # Offloading that was set up before the gate was added does not bring it to the device.
        bias = None if self.bias is None else self.bias.to(input)
        return nn.functional.linear(input, self.weight.to(input), bias)


def streams(attn: Any, x: Tensor, fused: str, *norms: nn.Module | None) -> list[Stream]:
    """`x` through the layer `fused`, or through each of those that it would stand for."""
    if attn.fused_projections and hasattr(attn, fused):
        parts = getattr(attn, fused)(x).chunk(len(norms), -1)
        return [Stream(part, None, norm) for part, norm in zip(parts, norms, strict=True)]
    layers = [getattr(attn, name) for name in _PROJECTIONS[fused]]
    return [Stream(x, layer, norm) for layer, norm in zip(layers, norms, strict=True)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernel(device: str) -> bool:
    return device.startswith(("cpu", "cuda")) and _try_norm(device)


@cache
def _try_norm(device: str) -> bool:
    x = torch.ones(1, 1, 1, 8, device=device)
    try:
        return norm_rope(x, weight=x[0, 0, 0]) is not None
    except NotImplementedError:
        return False


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    parts = (value if isinstance(value, tuple) else (value,) for value in values)
    return [x for part in parts for x in part if isinstance(x, Tensor)]


def _or_stock(fused: Callable[..., Any]) -> Callable[..., Any]:
    # Attention modules pass on only the keywords that the signature names.
    @wraps(fused)
    def call(self: "Processor", attn: Any, *args: Any, **kwargs: Any) -> Any:
        self.sites[0].is_training()  # A checkpoint needs the sites as they were.
        # The stock processor would see only this rank's tokens or heads.
        is_split = self.sites[0].shares is not None or self.share[1] > 1
        if is_split or self.can_fuse(attn, _tensors((*args, *kwargs.values()))):
            return fused(self, attn, *args, **kwargs)
        calls_pytorch = not takes_backend(self.stock)
        return Scope(self.sites, None).run(self.stock, (attn, *args), kwargs, calls_pytorch)

    return call


class Processor(StandIn):
    """The base of an attention processor that takes the place of a model's own, `stock`.

    A subclass defines `__call__` with the stock one's signature, and calls `attend` from it.

    Attributes:
        share: Under tensor parallelism, this rank's place and the number of ranks.
    """

    def __init_subclass__(cls) -> None:
        cls.__call__ = _or_stock(cls.__call__)  # type: ignore[method-assign]

    def __init__(self, *sites: Site, stock: Any = None) -> None:
        if not sites:
            refuse_to_be_made_anew(self)
        self.sites, self.stock, self.share = sites, stock, (0, 1)

    def can_fuse(self, attn: Any, tensors: list[Tensor]) -> bool:
        """If not, the stock processor runs, and only its attention call is redirected."""
        if not all(is_ordinary(x) for x in tensors):
            return False
        x, host = tensors[0], backend_of(self.stock)
        if self.sites[0].is_training(*tensors) and self.sites[0].training.why_left(host):
            return False
        return x.dtype in FLOATS and host != "flex" and _has_kernel(str(x.device))

    def attend(
        self,
        q: Operand | Tensor,
        k: Operand,
        v: Operand | Tensor,
        mask: Tensor | None = None,
        gates: Gates = NO_GATES,
        *,
        role: str | None = None,
    ) -> Tensor:
        """Returns [B,S,H*D]. The default `role` is the module's first."""
        own = self.sites[0]
        for site in self.sites[1:]:
            own = site if site.place.role == role else own
        if own.shares is not None:
            mask = as_mask(mask, len(k.streams[0].x), sum(own.shares[1]))
            if (
                not (torch.compiler.is_compiling() or own.trains)
                and own.ranks
                and own.ranks.is_async
            ):
                sources = [partial(_computed, x) for x in (q, k, v)]
                return own.exchange(sources, mask, gates).flatten(2)
        query, key, value = (_computed(x) for x in (q, k, v))
        mask = mask if own.shares else as_mask(mask, key.shape[0], key.shape[1])
        return own(query, key, value, mask, gates, None, False, backend_of(self.stock)).flatten(2)


def _computed(x: Operand | Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else x.compute()


def project_out(attn: Any, x: Tensor) -> Tensor:
    for layer in attn.to_out:
        x = layer(x)
    return x
