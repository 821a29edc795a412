"""TensorRT-LLM's `attention` and `parallel` sections, in the older and the newer spelling."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fovea._options import Sage
from fovea.config import _values as read
from fovea.config._sections import SPARSE_ALIASES, SPARSE_KEYS, Parallel, read_sparse

_BACKENDS = ("vanilla", "trtllm", "fa4", "cutedsl", "flashinfer")
_OLD_SAGE = {"num_elts_per_blk_q": 1, "num_elts_per_blk_k": 4, "num_elts_per_blk_v": 1}
_NEW_SAGE = {"q_block_size": 0, "k_block_size": 0, "v_block_size": 0}
_SCHEDULE = ("dense_layers", "disabled_until_timestep")

_AXES = ("ulysses", "ring", "tp", "cfg")
_SIDES = ("dit_attn2d_row_size", "dit_attn2d_col_size")
_VAE = ("parallel_vae_size", "parallel_vae_split_dim")
_PARALLEL_ALIASES = {
    "attn2d_size": "attn2d",
    **{f"{prefix}{axis}_size": axis for axis in _AXES for prefix in ("", "dit_")},
}


def read_attention(key: str, value: object) -> dict[str, object]:
    """The fields of `Config` that the section sets."""
    recipes = {"sage_attention_config": _old_recipe, "quant_attention_config": _new_recipe}
    values = read.given(read.section(key, value, ("backend", *recipes, "sparse_attention_config")))
    backend = read.word(f"{key}.backend", values.get("backend", "vanilla"), _BACKENDS)
    found: dict[str, object] = {}
    for name in recipes.keys() & values.keys():
        if found:
            raise ValueError(f"{key} has both {' and '.join(recipes)}; keep one")
        found["quant"] = recipes[name](f"{key}.{name}", values[name])
        if backend != "trtllm":
            raise ValueError(
                f"{key}.backend is {backend.upper()}, which cannot run this {name}; use TRTLLM"
            )
    if "sparse_attention_config" in values:
        where = f"{key}.sparse_attention_config"
        known = (*SPARSE_KEYS, *_SCHEDULE)
        sparse = read.section(where, values["sparse_attention_config"], known, SPARSE_ALIASES)
        found |= read.given({name: sparse.pop(name, None) for name in _SCHEDULE})
        found["sparse"] = read_sparse(where, sparse)
    return found


def _old_recipe(key: str, value: object) -> Sage:
    values = read.given(read.section(key, value, (*_OLD_SAGE, "qk_int8")))
    is_int8 = read.boolean(f"{key}.qk_int8", values.get("qk_int8", True))
    return _recipe(key, values, _OLD_SAGE, "int8" if is_int8 else "fp8")


def _new_recipe(key: str, value: object) -> Sage:
    values = read.given(read.section(key, value, (*_NEW_SAGE, "qk_dtype", "v_dtype", "smooth_k")))
    formats = ("int8", "fp8", "bf16", "mxfp8", "nvfp4")
    qk = read.word(f"{key}.qk_dtype", values.get("qk_dtype", "bf16"), formats)
    v = read.word(f"{key}.v_dtype", values.get("v_dtype", "fp8"), ("fp8", "nvfp4"))
    if qk not in ("int8", "fp8"):
        raise NotImplementedError(f"{key}.qk_dtype is {qk}; fovea has int8 and fp8")
    if v != "fp8":
        raise NotImplementedError(f"{key}.v_dtype is {v}; fovea has fp8")
    return _recipe(key, values, _NEW_SAGE, qk)


def _recipe(key: str, values: Mapping[str, object], defaults: Mapping[str, int], qk: str) -> Sage:
    sizes = [read.integer(f"{key}.{name}", values.get(name, defaults[name])) for name in defaults]
    smooth = read.boolean(f"{key}.smooth_k", values.get("smooth_k", True))
    spelled = ", ".join(f"{name} is {size}" for name, size in zip(defaults, sizes, strict=True))
    with read.within(f"{key}: {spelled}, but "):
        return Sage(qk, "fp8", sizes[0], sizes[1], sizes[2], smooth)


def read_parallel(key: str, value: object) -> Parallel:
    """Takes fovea's own names too."""
    if isinstance(value, Parallel):
        return value
    known = (*(field.name for field in fields(Parallel)), *_SIDES, *_VAE)
    values: dict[str, Any] = read.given(read.section(key, value, known, _PARALLEL_ALIASES))
    if values.keys() & _SIDES:
        if "attn2d" in values:
            raise ValueError(f"{key} gives the size of Attention2D twice; keep one spelling")
        values["attn2d"] = [read.integer(f"{key}.{s}", values.pop(s, 1), 1) for s in _SIDES]
    values.pop("parallel_vae_split_dim", None)
    if read.integer(f"{key}.parallel_vae_size", values.pop("parallel_vae_size", 1), 1) > 1:
        message = f"{key}.parallel_vae_size has no effect: each rank runs the whole VAE"
        warnings.warn(message, stacklevel=2)
    with read.within(f"{key}."):
        return Parallel(**values)
