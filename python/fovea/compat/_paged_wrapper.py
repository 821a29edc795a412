"""FlashInfer's planned prefill over a paged cache."""

from typing import Any

import torch
from torch import Tensor

from fovea._packed import paged_attention
from fovea.compat._batches import PagedBatch, read_paged
from fovea.compat._conversions import Output
from fovea.compat._flashinfer import Cache, split_cache, to_sparse, with_lse
from fovea.compat._shared import refuse, to_host
from fovea.compat._wrapper import Wrapper, check_planned, positive, read_lse_form, read_settings


class BatchPrefillWithPagedKVCacheWrapper(Wrapper[PagedBatch]):
    """Exact attention over a paged cache: `plan` once for each batch, then `run` for each layer."""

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
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, batch_invariant=batch_invariant,
            jit_args=jit_args, jit_kwargs=jit_kwargs or None, variant_owns_mask=variant_owns_mask,
        )  # fmt: skip
        self._most_rows, self._most_pages = max_total_num_rows, 0
        if use_cuda_graph:
            if not isinstance(paged_kv_indices_buf, Tensor):
                raise ValueError("use_cuda_graph=True needs paged_kv_indices_buf, for its size")
            self._most_pages = paged_kv_indices_buf.numel()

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
            "has no multi-item scoring",
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
        )
        refuse(
            "has one scale for each cache",
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        if head_dim_vo not in (None, head_dim_qk):
            raise NotImplementedError(
                f"head_dim_vo is {head_dim_vo}; over pages it must equal head_dim_qk, {head_dim_qk}"
            )
        settings = read_settings(
            num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, causal=causal,
            pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, o_data_type=o_data_type,
        )  # fmt: skip
        lists = (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        batch = read_paged(*lists, positive("page_size", page_size), seq_lens, block_tables)
        self._keep(
            settings, batch, custom_mask=custom_mask, packed_custom_mask=packed_custom_mask,
            seq_lens_q=seq_lens_q, most_queries=max_token_per_sequence or self._most_rows,
            most_keys=max_sequence_kv or min(self._most_pages * batch.page_size, 2**30),
        )  # fmt: skip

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
        plan, form = self._planned(q, args, kv_cache_sf), read_lse_form(lse_base, lse_layout)
        refuse("drops no single scores", uses_spcompress=uses_spcompress)
        settings, batch = plan.settings, plan.batch
        k, v = split_cache("paged_kv_cache", paged_kv_cache)
        page = (batch.page_size, settings.kv_heads)[:: 1 if self._layout == "NHD" else -1]
        for name, x in (("paged_kv_cache's K", k), ("paged_kv_cache's V", v)):
            check_planned(name, x, None, *page, settings.head_dim)
        scale = settings.score_scale(q_scale, k_scale)
        options: dict[str, Any] = {
            "window": (settings.window_left if window_left is None else window_left, -1),
            "softcap": settings.softcap,
            "sinks": sinks,
        }

        def attend(return_lse: bool) -> Any:
            if plan.masked is not None:
                caches = (k, v) if self._layout == "NHD" else (k.transpose(1, 2), v.transpose(1, 2))
                output = Output(q, settings.value_dim, v_scale, out, settings.out_dtype)
                return plan.masked.attend(
                    q, *caches, output, return_lse, scale=to_host(scale), **options
                )
            # A graph that held the total would be compiled again for every plan.
            total = None if torch.compiler.is_compiling() else batch.total_kv_len
            return paged_attention(
                q, k, v, batch.block_table, batch.kv_lengths, batch.cu_seqlens_q,
                max_q_len=batch.max_q_len, max_kv_len=batch.max_kv_len, causal=settings.causal,
                scale=1.0, k_scale=scale, v_scale=v_scale, out=out, out_dtype=settings.out_dtype,
                sparse=to_sparse(skip_softmax_threshold_scale_factor, q), layout=self._layout,
                total_kv_len=total, return_lse=return_lse, **options,
            )  # fmt: skip

        return with_lse(attend, q, lse, return_lse, **form)

    def run_return_lse(self, q: Tensor, paged_kv_cache: Cache, *args: Any, **kwargs: Any) -> Any:
        """`run` with `return_lse=True`."""
        kwargs.setdefault("return_lse", True)
        return self.run(q, paged_kv_cache, *args, **kwargs)
