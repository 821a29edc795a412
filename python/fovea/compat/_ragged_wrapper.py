"""FlashInfer's planned prefill over keys that are packed end to end."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fovea._checks import FP8, to_number
from fovea._packed import varlen_attention
from fovea.compat._batches import RaggedBatch, check_repeats, read_ragged
from fovea.compat._conversions import Output, widen
from fovea.compat._flashinfer import with_lse
from fovea.compat._shared import refuse, to_host
from fovea.compat._wrapper import Wrapper, check_planned, read_lse_form, read_settings


def _with_channels(x: Tensor, channels: int) -> Tensor:
    """Zeros change neither the scores nor the output's other channels."""
    return x if x.shape[2] == channels else pad(x, (0, channels - x.shape[2]))


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper[RaggedBatch]):
    """Exact attention over packed keys: `plan` once for each batch, then `run` for each layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, batch_invariant=batch_invariant,
            jit_args=jit_args, jit_kwargs=jit_kwargs or None, variant_owns_mask=variant_owns_mask,
        )  # fmt: skip
        #: Where the planned queries end, and the keys.
        self._ends = (0, 0)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Copies the offsets, from the host or the device, and the mask. It synchronises."""
        refuse(
            "has no multi-item scoring",
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
        )
        refuse("has one scale for each tensor", use_token_head_sf=use_token_head_sf)
        settings = read_settings(
            num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, causal=causal,
            pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, o_data_type=o_data_type,
        )  # fmt: skip
        batch = read_ragged(qo_indptr, kv_indptr)
        check_repeats("seq_lens", seq_lens, batch.key_counts(), "the steps of kv_indptr")
        check_repeats("v_indptr", v_indptr, batch.cu_seqlens_k, "kv_indptr")
        check_repeats("o_indptr", o_indptr, batch.cu_seqlens_q, "qo_indptr")
        self._keep(
            settings, batch, custom_mask=custom_mask, packed_custom_mask=packed_custom_mask,
            seq_lens_q=seq_lens_q, most_queries=max_token_per_sequence,
            most_keys=max_sequence_kv or 2**30,
        )  # fmt: skip
        self._ends = (int(batch.cu_seqlens_q[-1]), int(batch.cu_seqlens_k[-1]))

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Tensor | tuple[Tensor, Tensor] | None = None,
    ) -> Any:
        """The output for packed [T,H,D] queries, or (output, LSE [T,H] in base 2).

        `q_scale` and `k_scale` multiply the scores, and `v_scale` / `o_scale` the output.
        """
        plan, form = self._planned(q, args, kv_cache_sf), read_lse_form(lse_base, lse_layout)
        settings = plan.settings
        axes = (None, settings.kv_heads) if self._layout == "NHD" else (settings.kv_heads, None)
        check_planned("k", k, *axes, settings.head_dim)
        check_planned("v", v, *axes, settings.value_dim)
        if self._layout == "HND":
            k, v = k.transpose(0, 1), v.transpose(0, 1)
        for name, x, end in zip("qkv", (q, k, v), (*self._ends, self._ends[1]), strict=True):
            if len(x) < end:
                raise ValueError(f"{name} has {len(x)} tokens; the plan's offsets end at {end}")

        if o_scale is not None:
            divisor = to_number("o_scale", to_host(o_scale))
            if divisor == 0:
                raise ValueError("o_scale is 0; it divides the output")
            v_scale = (1.0 if v_scale is None else v_scale) / divisor
        dtype = settings.out_dtype
        if dtype is None and out is None and q.dtype == FP8:
            dtype = torch.bfloat16
        output = Output(q, settings.value_dim, v_scale, out, dtype)
        channels = max(settings.head_dim, settings.value_dim)
        rows, keys, values = (_with_channels(x, channels) for x in widen(q, k, v))
        options: dict[str, Any] = {
            "scale": to_host(settings.score_scale(q_scale, k_scale)),
            "window": (settings.window_left, -1),
            "softcap": settings.softcap,
        }

        def attend(return_lse: bool) -> Any:
            if plan.masked is not None:
                return plan.masked.attend(rows, keys, values, output, return_lse, **options)
            result = varlen_attention(
                rows, keys, values, **vars(plan.batch), causal=settings.causal,
                out=output.target(rows), return_lse=return_lse, **options,
            )  # fmt: skip
            return (output.finish(result[0]), result[1]) if return_lse else output.finish(result)

        return with_lse(attend, q, lse, return_lse, **form)

    def run_return_lse(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`run` with `return_lse=True`."""
        kwargs.setdefault("return_lse", True)
        return self.run(q, k, v, *args, **kwargs)
