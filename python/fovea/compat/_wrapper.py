"""What FlashInfer's two planned wrappers share (github.com/flashinfer-ai/flashinfer, 0.7)."""

import math
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from fovea._checks import FLOATS_OR_FP8, check_layout, check_type, to_int, to_number, to_view
from fovea.compat._batches import AnyBatch, check_repeats
from fovea.compat._custom_mask import MaskedRequests
from fovea.compat._flashinfer import LOG2_E
from fovea.compat._shared import refuse, to_host

_LSE_FACTORS = {"log2": LOG2_E, "ln": 1.0}


def positive(name: str, value: object) -> int:
    count = to_int(name, value)
    if count < 1:
        raise ValueError(f"{name} is {count}; it must be at least 1")
    return count


@dataclass(frozen=True)
class Settings:
    """All of a plan but its requests."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool
    window_left: int
    softcap: float | None
    scale: float
    out_dtype: torch.dtype | None

    def score_scale(self, *factors: float | Tensor | None) -> float | Tensor:
        scale: float | Tensor = self.scale
        for factor in factors:
            if factor is not None:
                scale = scale * factor
        return scale


def read_settings(
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim_qk: int,
    head_dim_vo: int | None,
    *,
    causal: bool,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    o_data_type: Any,
) -> Settings:
    if pos_encoding_mode != "NONE":
        raise NotImplementedError(
            f"pos_encoding_mode is {pos_encoding_mode!r}; encode the positions first, and use "
            "'NONE'"
        )
    check_type("causal", causal, bool)
    head_dim = positive("head_dim_qk", head_dim_qk)
    uncapped = logits_soft_cap is None or to_number("logits_soft_cap", logits_soft_cap) <= 0
    if isinstance(o_data_type, str):
        o_data_type = getattr(torch, o_data_type, o_data_type)
    return Settings(
        heads=positive("num_qo_heads", num_qo_heads),
        kv_heads=positive("num_kv_heads", num_kv_heads),
        head_dim=head_dim,
        value_dim=head_dim if head_dim_vo is None else positive("head_dim_vo", head_dim_vo),
        causal=causal,
        window_left=to_int("window_left", window_left),
        softcap=None if uncapped else logits_soft_cap,
        scale=1 / math.sqrt(head_dim) if sm_scale is None else to_number("sm_scale", sm_scale),
        out_dtype=o_data_type,
    )


def read_lse_form(lse_base: str, lse_layout: str) -> dict[str, Any]:
    """As arguments of `with_lse`."""
    if lse_base not in _LSE_FACTORS:
        raise ValueError(f"lse_base is {lse_base!r}; use 'log2' or 'ln'")
    if lse_layout not in ("NH", "HN"):
        raise ValueError(f"lse_layout is {lse_layout!r}; use 'NH' or 'HN'")
    return {"lse_factor": _LSE_FACTORS[lse_base], "heads_first": lse_layout == "HN"}


def check_planned(name: str, x: Tensor, *shape: int | None) -> None:
    """None stands for a size that the plan leaves open."""
    to_view(name, x, FLOATS_OR_FP8)
    fits = x.dim() == len(shape) and all(
        wanted is None or size == wanted for size, wanted in zip(x.shape, shape, strict=True)
    )
    if not fits:
        sizes = ", ".join("any" if wanted is None else str(wanted) for wanted in shape)
        raise ValueError(f"{name} is {list(x.shape)}; the plan needs [{sizes}]")


@dataclass(frozen=True)
class Plan(Generic[AnyBatch]):
    settings: Settings
    #: On the device.
    batch: AnyBatch
    masked: MaskedRequests | None


class Wrapper(Generic[AnyBatch]):
    """The workspace only says which device to use.

    With graphs, each plan overwrites the first one's lists, so that a captured `run` sees the new
    requests.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        *,
        batch_invariant: bool,
        **variant: Any,
    ) -> None:
        check_type("float_workspace_buffer", float_workspace_buffer, Tensor)
        check_layout("kv_layout", kv_layout)
        refuse("compiles no custom variants", **variant)
        refuse("may round a request differently in another batch", batch_invariant=batch_invariant)
        self._device, self._layout = float_workspace_buffer.device, kv_layout
        self._uses_graphs = use_cuda_graph
        self._plan: Plan[AnyBatch] | None = None

    def _keep(
        self,
        settings: Settings,
        batch: AnyBatch,
        *,
        custom_mask: Tensor | None,
        packed_custom_mask: Tensor | None,
        seq_lens_q: Tensor | None,
        most_queries: int | None,
        most_keys: int,
    ) -> None:
        """`batch` is on the host. The limits are those that a graph's first plan fixes."""
        check_repeats("seq_lens_q", seq_lens_q, batch.cu_seqlens_q.diff(), "the steps of qo_indptr")
        masked = None
        if self._uses_graphs:
            refuse(
                "cannot replay a graph with other masks under use_cuda_graph=True",
                custom_mask=custom_mask,
                packed_custom_mask=packed_custom_mask,
            )
            if self._plan is None:
                rows = to_host(most_queries or batch.cu_seqlens_q[-1])
                placed = batch.with_room(rows, to_host(most_keys)).to(self._device)
            else:
                placed = self._plan.batch
            placed.overwrite(batch)
        else:
            placed = batch.to(self._device)
            if custom_mask is not None or packed_custom_mask is not None:
                masked = MaskedRequests(batch, custom_mask, packed_custom_mask, self._device)
        self._plan = Plan(settings, placed, masked)

    def _planned(self, q: Tensor, args: tuple[Any, ...], kv_cache_sf: object) -> Plan[AnyBatch]:
        """The plan, for a `run` with these arguments."""
        if self._plan is None:
            raise ValueError("run was called before plan; call plan first")
        if args:
            raise NotImplementedError(
                f"run got {len(args)} more positional arguments, but fovea has no custom "
                "variants or scales for each head; give q_scale, k_scale and v_scale by name"
            )
        refuse("has no NVFP4", kv_cache_sf=kv_cache_sf)
        check_planned("q", q, None, self._plan.settings.heads, self._plan.settings.head_dim)
        return self._plan
