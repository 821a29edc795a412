"""FlashInfer's planned paged prefill (github.com/flashinfer-ai/flashinfer, version 0.7)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fovea._checks import check_layout, check_type, to_int, to_number
from fovea.compat._flashinfer import LOG2_E, Cache, prefill, split_cache, to_sparse
from fovea.compat._page_lists import Batch, host_list, read_lists
from fovea.compat._shared import refuse, to_host

_LSE_FACTORS = {"log2": LOG2_E, "ln": 1.0}


@dataclass(frozen=True)
class _Plan:
    batch: Batch
    #: The trailing axes of Q, and of K.
    q_shape: tuple[int, ...]
    page_shape: tuple[int, ...]
    scale: float
    window_left: int
    #: The arguments of `paged_attention` that `run` passes on as they are.
    options: dict[str, Any]


def _positive(name: str, value: object) -> int:
    count = to_int(name, value)
    if count < 1:
        raise ValueError(f"{name} is {count}; it must be at least 1")
    return count


class BatchPrefillWithPagedKVCacheWrapper:
    """Exact attention over a paged cache: `plan` once for each batch, then `run` for each layer.

    The workspace only says which device to use. With `use_cuda_graph`, each plan overwrites the
    first one's tables, so that a captured `run` sees the new requests.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        check_type("float_workspace_buffer", float_workspace_buffer, Tensor)
        check_layout("kv_layout", kv_layout)
        refuse(
            "compiles no custom variants",
            jit_args=jit_args,
            jit_kwargs=jit_kwargs or None,
            variant_owns_mask=variant_owns_mask,
        )
        refuse("may round a request differently in another batch", batch_invariant=batch_invariant)
        self._device, self._layout = float_workspace_buffer.device, kv_layout
        self._most_rows = max_total_num_rows
        #: None unless graphs are in use.
        self._most_pages: int | None = None
        if use_cuda_graph:
            if not isinstance(paged_kv_indices_buf, Tensor):
                raise ValueError("use_cuda_graph=True needs paged_kv_indices_buf, for its size")
            self._most_pages = paged_kv_indices_buf.numel()
        self._plan: _Plan | None = None

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Reads the lists, on the host or the device, into a page table. It synchronises."""
        refuse(
            "has no masks over pages",
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
        )
        refuse(
            "has one scale for each cache",
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        if pos_encoding_mode != "NONE":
            raise NotImplementedError(
                f"pos_encoding_mode is {pos_encoding_mode!r}; encode the positions first, and "
                "use 'NONE'"
            )
        if head_dim_vo not in (None, head_dim_qk):
            raise NotImplementedError(
                f"head_dim_vo is {head_dim_vo}; it must equal head_dim_qk, {head_dim_qk}"
            )
        check_type("causal", causal, bool)
        heads = _positive("num_qo_heads", num_qo_heads)
        head_dim = _positive("head_dim_qk", head_dim_qk)
        page = (_positive("page_size", page_size), _positive("num_kv_heads", num_kv_heads))
        scale = 1 / math.sqrt(head_dim) if sm_scale is None else to_number("sm_scale", sm_scale)
        left = to_int("window_left", window_left)
        uncapped = logits_soft_cap is None or to_number("logits_soft_cap", logits_soft_cap) <= 0
        cap = None if uncapped else logits_soft_cap
        if isinstance(o_data_type, str):
            o_data_type = getattr(torch, o_data_type, o_data_type)

        lists = (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        batch = read_lists(*lists, page_size, seq_lens, block_tables)
        if seq_lens_q is not None:
            queries = host_list("seq_lens_q", seq_lens_q.flatten())
            if not queries.equal(batch.cu_seqlens_q.diff()):
                raise ValueError(f"seq_lens_q is {queries}; it must be the steps of qo_indptr")
        if self._most_pages is None:
            batch = batch.to(self._device)
        else:
            if self._plan is None:
                rows = max_token_per_sequence or self._most_rows or batch.cu_seqlens_q[-1]
                keys = max_sequence_kv or min(self._most_pages * page_size, 2**30)
                fixed = batch.with_room(to_host(rows), to_host(keys), page_size).to(self._device)
            else:
                fixed = self._plan.batch
            fixed.overwrite(batch)
            batch = fixed
        page_shape = (*(page if self._layout == "NHD" else page[::-1]), head_dim)
        options = {"causal": causal, "softcap": cap, "out_dtype": o_data_type}
        self._plan = _Plan(batch, (heads, head_dim), page_shape, scale, left, options)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        *args: Any,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Cache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """The output for packed [T,H,D] queries, or (output, LSE [T,H] in base 2)."""
        plan = self._plan
        if plan is None:
            raise ValueError("run was called before plan; call plan first")
        if args:
            raise NotImplementedError(
                f"run got {len(args)} more positional arguments, but fovea has no custom "
                "variants or scales for each head; give q_scale, k_scale and v_scale by name"
            )
        refuse("has no NVFP4", kv_cache_sf=kv_cache_sf)
        refuse("drops no single scores", uses_spcompress=uses_spcompress)
        if lse_base not in _LSE_FACTORS:
            raise ValueError(f"lse_base is {lse_base!r}; use 'log2' or 'ln'")
        if lse_layout not in ("NH", "HN"):
            raise ValueError(f"lse_layout is {lse_layout!r}; use 'NH' or 'HN'")
        check_type("q", q, Tensor)
        k, v = split_cache("paged_kv_cache", paged_kv_cache)
        for name, x, shape in (("q", q, plan.q_shape), ("paged_kv_cache's K", k, plan.page_shape)):
            if x.shape[1:] != shape:
                raise ValueError(
                    f"{name} is {list(x.shape)}; the plan needs it to end in {list(shape)}"
                )

        score_scale: float | Tensor = plan.scale
        for factor in (q_scale, k_scale):
            if factor is not None:
                score_scale = score_scale * factor
        return prefill(
            q,
            k,
            v,
            **vars(plan.batch),
            **plan.options,
            window=(plan.window_left if window_left is None else window_left, -1),
            k_scale=score_scale,
            v_scale=v_scale,
            sinks=sinks,
            sparse=to_sparse(skip_softmax_threshold_scale_factor, q),
            layout=self._layout,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_factor=_LSE_FACTORS[lse_base],
            heads_first=lse_layout == "HN",
        )

    def run_return_lse(self, q: Tensor, paged_kv_cache: Cache, *args: Any, **kwargs: Any) -> Any:
        """`run` with `return_lse=True`."""
        kwargs.setdefault("return_lse", True)
        return self.run(q, paged_kv_cache, *args, **kwargs)
