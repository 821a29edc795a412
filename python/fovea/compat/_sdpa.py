"""PyTorch's scaled_dot_product_attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fovea import _torch
from fovea._attention import attention
from fovea._backward import is_wasteful, why_no_kernel
from fovea._checks import MASKS, check_storage
from fovea._key_bias import is_key_mask
from fovea.compat._kernels import has_kernel
from fovea.compat._shared import top_left_causal

_stock = _torch.stock_sdpa()
_MAX_SCALE = torch.finfo(torch.float32).max


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Exact attention over [..., H, S, D], like `torch.nn.functional`'s.

    Leading axes broadcast, `is_causal` aligns to the top left, and autocast is followed. PyTorch
    runs the calls that fovea has no kernel for, such as those with dropout, or those that need a
    gradient and have a mask that varies by head or query.
    """
    if torch.jit.is_scripting():
        return _stock(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if _is_ours(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa):
        return _by_fovea(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return _by_pytorch(query, key, value, attn_mask, dropout_p, is_causal, options)


def _is_causal_bias(mask: object) -> bool:
    """A tensor in type only: its data mean nothing. Importing its class would load the compiler."""
    return type(mask).__name__ == "CausalBias"


def _is_readable(x: Any) -> bool:
    return _torch.is_ordinary(x) and (x.is_cuda or x.is_cpu) and x.dtype in MASKS


def _is_ours(
    query: Any,
    key: Any,
    value: Any,
    mask: object,
    dropout_p: object,
    is_causal: object,
    scale: object,
    enable_gqa: object,
) -> bool:
    """Decided beforehand, since a compiled call cannot catch a refusal."""
    return (
        _is_readable(query)
        and _is_readable(key)
        and _is_readable(value)
        # PyTorch has rules of its own for the shapes of empty tensors.
        and query.numel() * key.numel() * value.numel() > 0
        and (mask is None or _is_causal_bias(mask) or _is_readable(mask))
        and isinstance(dropout_p, (int, float))
        and dropout_p == 0
        and (scale is None or (isinstance(scale, (int, float)) and abs(scale) <= _MAX_SCALE))
        and isinstance(is_causal, bool)
        and isinstance(enable_gqa, bool)
        and query.dim() > 0
        and value.dim() > 0
        and _has_kernels(query, key, value, None if _is_causal_bias(mask) else mask)
    )


def _has_kernels(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> bool:
    """For the forward pass, and for the backward one if autograd records the call."""
    traits = query.device, _autocast(query) or query.dtype, max(query.size(-1), value.size(-1))
    if not has_kernel(*traits):
        return False
    if not _records(query, key, value, mask):
        return True
    if query.dim() > 2 and key.dim() > 2:
        heads = max(math.prod(query.shape[:-2]), math.prod(key.shape[:-2]))
        if is_wasteful(query.device, heads, query.size(-2), key.size(-2)):
            return False
    takes_mask = mask is None or (is_key_mask(mask) and not mask.requires_grad)
    return takes_mask and not _torch.asks_for_math() and why_no_kernel(*traits) is None


def _records(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _autocast(query: Tensor) -> torch.dtype | None:
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _by_pytorch(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, is_causal: bool, options: Any
) -> Tensor:
    if is_causal is True and type(mask) in _torch.PLAIN:  # Only some of its kernels take both.
        later = mask.new_ones(q.size(-2), k.size(-2), dtype=torch.bool).triu(1)
        mask = mask & ~later if mask.dtype == torch.bool else torch.where(later, -math.inf, mask)
        is_causal = False
    arguments = (q, k, v, mask, dropout_p, is_causal)
    if not _is_causal_bias(mask):
        return _stock(*arguments, **options)
    # It answers only to the function that has this name now, which may be a patch.
    named = torch.nn.functional.scaled_dot_product_attention
    out: Tensor = mask.__torch_function__(named, (type(mask),), arguments, options)
    return out


def _by_fovea(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_storage(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} is {list(tensor.shape)}; expected [..., tokens, head size]")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"query's head size is {query.shape[-1]}, but key's is {key.shape[-1]}")

    options: dict[str, Any] = {"scale": None if scale is None else float(scale)}
    if _is_causal_bias(attn_mask):
        bias: Any = attn_mask
        if is_causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is True; give only one")
        attn_mask, is_causal = None, bias.variant.name == "UPPER_LEFT"
        if not is_causal:
            options["causal"] = True
    if attn_mask is not None:
        check_storage("attn_mask", attn_mask)
        if _records(query, key, value):
            attn_mask = _one_row(attn_mask, query, key)

    if (dtype := _autocast(query)) is not None:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)

    rank, channels = max(query.dim(), key.dim(), value.dim()), value.shape[-1]
    if channels != query.shape[-1]:
        if scale is None:
            options["scale"] = 1 / math.sqrt(max(query.shape[-1], 1))
        widest = max(channels, query.shape[-1])
        query, key, value = (_widen(x, widest) for x in (query, key, value))
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    batch = _common_batch(q, k, v)
    q, k, v = (_one_batch_axis(x, batch) for x in (q, k, v))
    if attn_mask is not None and len(batch) > 1:
        attn_mask = _one_batch_axis(_check_mask(attn_mask, batch), batch)

    # PyTorch's kernels lay the output out like the query, and models `view` it on that basis.
    tokens_first = 0 < q.stride(1) < q.stride(2)
    if tokens_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    run = top_left_causal if is_causal else attention
    out: Tensor = run(q, k, v, layout="NHD" if tokens_first else "HND", mask=attn_mask, **options)
    if channels != out.shape[-1]:
        out = out[..., :channels].contiguous()
    if tokens_first:
        out = out.transpose(1, 2)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _one_row(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """A key mask without the axes that it was expanded along, which a copy would fill."""
    if mask.dim() > 1 and mask.shape[-2] == query.shape[-2]:
        mask = mask[..., :1, :]
    if mask.dim() > 2 and any(x.dim() > 2 and x.shape[-3] == mask.shape[-3] for x in (query, key)):
        mask = mask[..., :1, :, :]
    return mask


def _widen(x: Tensor, channels: int) -> Tensor:
    return x if x.shape[-1] == channels else pad(x, (0, channels - x.shape[-1]))


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() >= rank else x[(None,) * (rank - x.dim())]


def _match_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives K and V one head count, which divides Q's."""
    heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if heads == k_heads == v_heads:
        return q, k, v
    if heads == 1 and not grouped:
        heads = v_heads if k_heads == 1 else k_heads
        q = q.expand(*q.shape[:-3], heads, -1, -1)
    for name, count in (("key", k_heads), ("value", v_heads)):
        if count not in (1, heads) and not (grouped and count > 0 and heads % count == 0):
            allowed = f"a divisor of {heads}" if grouped else f"1 or {heads}, or enable_gqa=True"
            raise ValueError(f"{name} has {count} heads; expected {allowed}")
    if k_heads != v_heads:
        k, v = (x.repeat_interleave(heads // max(x.shape[-3], 1), -3) for x in (k, v))
    return q, k, v


def _common_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = q.shape[:-3], k.shape[:-3], v.shape[:-3]
    batch = []
    for sizes in zip(*shapes, strict=True):
        spread = [size for size in sizes if size != 1]
        if any(size != spread[0] for size in spread):
            raise ValueError(
                f"the batch axes of query, key and value are {[list(s) for s in shapes]}, "
                "which do not broadcast"
            )
        batch.append(spread[0] if spread else 1)
    return tuple(batch)


def _check_mask(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Only its batch axes, which `attention` will see as one."""
    full = _with_rank(mask, len(batch) + 3)
    sizes = zip(full.shape, batch, strict=False)
    if full.dim() > len(batch) + 3 or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"attn_mask is {list(mask.shape)}, which does not broadcast to batch axes {list(batch)}"
        )
    return full


def _one_batch_axis(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if x.shape[:-3] != batch:
        x = x.expand(*batch, -1, -1, -1)
    return x if len(batch) == 1 else x.flatten(0, -4)
