"""What the processors of all the known models share: QK-norm, RoPE and the call itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fovea._norm_rope import norm_rope
from fovea.integrations import _exchange
from fovea.integrations._site import NO_GATES, Gates, Site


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
            is_by_head = norm.normalized_shape == (self.head_dim,)
            # Under autocast a norm gives fp32.
            x = norm(x if is_by_head else x.flatten(2)).reshape(x.shape).to(x.dtype)
        if rope is not None:
            options["cos"], options["sin"] = rope.cos.to(x.device), rope.sin.to(x.device)
            options["pairs"] = "split" if rope.is_split else "interleaved"
        return norm_rope(x, **options, out=out) if options or out is not None else x


def _is_plain(norm: nn.Module | None) -> bool:
    """Whether its weight says all that it does. Offloading replaces `forward` to fetch that."""
    return (
        type(norm) is nn.RMSNorm
        and norm.weight is not None
        and norm.eps is not None
        and not ("forward" in vars(norm) or norm._forward_pre_hooks or norm._forward_hooks)
    )


def streams(
    attn: Any, x: Tensor, names: Sequence[str], fused: str, norms: Sequence[nn.Module | None]
) -> list[Stream]:
    """`x` through each of the named projections, or through the one that they were fused into."""
    if attn.fused_projections and hasattr(attn, fused):
        parts = getattr(attn, fused)(x).chunk(len(names), -1)
        return [Stream(part, None, norm) for part, norm in zip(parts, norms, strict=True)]
    return [Stream(x, getattr(attn, name), norm) for name, norm in zip(names, norms, strict=True)]


def own_streams(attn: Any, x: Tensor) -> list[Stream]:
    """Q, K and V of self-attention."""
    return streams(attn, x, ("to_q", "to_k", "to_v"), "to_qkv", (attn.norm_q, attn.norm_k, None))


def as_mask(mask: Tensor | None, batch: int, keys: int) -> Tensor | None:
    """diffusers reads [B,Sk] as a mask of keys, where PyTorch would read [Sq,Sk]."""
    if mask is not None and mask.shape == (batch, keys):
        return mask[:, None, None]
    return mask


def refuse_to_be_made_anew(processor: object) -> None:
    """diffusers' IP-Adapter loaders call each processor's class, which would give it no site."""
    raise RuntimeError(
        f"fovea's {type(processor).__name__} cannot be made anew, as when an IP-Adapter is loaded "
        "or unloaded; call the handle's remove first, and accelerate again afterwards"
    )


class Processor:
    """The base of the attention processors that take the place of a model's own."""

    def __init__(self, *sites: Site) -> None:
        if not sites:
            refuse_to_be_made_anew(self)
        self.sites = sites
        #: Under tensor parallelism, this rank's place and the number of ranks.
        self.share = (0, 1)

    def attend(
        self,
        q: Operand | Tensor,
        k: Operand,
        v: Operand | Tensor,
        mask: Tensor | None = None,
        gates: Gates = NO_GATES,
        *,
        site: int = 0,
    ) -> Tensor:
        """Returns [B,S,H*D]."""
        own = self.sites[site]
        if own.shards is not None:
            makers = [partial(_computed, x) for x in (q, k, v)]
            mask = as_mask(mask, len(k.streams[0].x), sum(own.shards[1]))
            return _exchange.attend(own, makers, mask, gates).flatten(2)
        query, key, value = (_computed(x) for x in (q, k, v))
        mask = as_mask(mask, key.shape[0], key.shape[1])
        return own(query, key, value, mask, gates).flatten(2)


def _computed(x: Operand | Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else x.compute()


def project_out(attn: Any, x: Tensor) -> Tensor:
    for layer in attn.to_out:
        x = layer(x)
    return x
