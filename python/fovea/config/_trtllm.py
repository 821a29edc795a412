"""TensorRT-LLM's pipeline files, in the older and the newer spelling."""

from dataclasses import fields
from typing import Annotated, Any

from fovea._sage import Sage
from fovea.config import _algorithms
from fovea.config import _values as read
from fovea.config._sections import Parallel
from fovea.config._values import Count, Flag, Size, one_of

#: What its files set besides attention and parallelism.
OTHER_SECTIONS = (
    *("model", "checkpoint_path", "text_encoder_path", "revision", "device", "dtype"),
    *("skip_components", "skip_warmup", "enable_layerwise_nvtx_marker"),
    *("quant_config", "dynamic_weight_quant", "force_dynamic_quantization"),
    *("compilation", "compilation_config", "torch_compile", "torch_compile_config"),
    *("cuda_graph", "cuda_graph_config", "pipeline", "pipeline_config"),
    *("teacache", "cache", "cache_config", "cpu_offload_config", "runtime_lora_config"),
)

_QUANTISING_BACKENDS = ("trtllm", "cudnn", "cutedsl", "flashinfer")
_BACKENDS = ("vanilla", "fa4", "te", *_QUANTISING_BACKENDS)
_K_BLOCKS = {"int8": (16, 4, 1), "fp8": (4, 1)}
_SCHEDULE = ("dense_layers", "disabled_until_timestep")

_AXES = ("ulysses", "ring", "tp", "cfg")
_SIDES = ("dit_attn2d_row_size", "dit_attn2d_col_size")
#: Ways to divide the work that fovea lacks. At a size of 1 they ask for nothing.
_OTHER_SIZES = (
    *("parallel_vae_size", "t5_fsdp_size", "dit_dp_size", "dit_cp_size", "dit_fsdp_size"),
    *(f"refiner_dit_{axis}_size" for axis in (*_AXES, "dp", "cp", "fsdp")),
)
_OTHER_PARALLEL = (*_OTHER_SIZES, "enable_parallel_vae", "parallel_vae_split_dim")
_PARALLEL_ALIASES = {
    "attn2d_size": "attn2d",
    **{f"{prefix}{axis}_size": axis for axis in _AXES for prefix in ("", "dit_")},
}


class _OldRecipe(read.Section):
    num_elts_per_blk_q: Size = 1
    num_elts_per_blk_k: Size = 4
    num_elts_per_blk_v: Size = 1
    qk_int8: Flag = True
    smooth_k: Flag = True
    smooth_v: Flag = True

    def build(self) -> Sage:
        return _recipe("int8" if self.qk_int8 else "fp8", self.num_elts_per_blk_k, self.smooth_k)


class _NewRecipe(read.Section):
    #: A size of 0 is one scale for the whole tensor.
    q_block_size: Count = 0
    k_block_size: Count = 0
    v_block_size: Count = 0
    qk_dtype: Annotated[str, one_of("int8", "fp8", "bf16", "mxfp8", "nvfp4")] = "bf16"
    v_dtype: Annotated[str, one_of("fp8", "mxfp8", "nvfp4")] = "fp8"
    smooth_k: Flag = True
    smooth_v: Flag = True

    def build(self) -> Sage:
        if self.qk_dtype not in _K_BLOCKS:
            raise NotImplementedError(f"qk_dtype is {self.qk_dtype}; fovea has int8 and fp8")
        if self.v_dtype != "fp8":
            raise NotImplementedError(f"v_dtype is {self.v_dtype}; fovea has fp8")
        return _recipe(self.qk_dtype, self.k_block_size, self.smooth_k)


def _recipe(qk: str, keys: int, smooth: bool) -> Sage:
    """With the largest blocks that fovea has within those asked for."""
    k_block = next(size for size in _K_BLOCKS[qk] if size <= keys or keys == 0)
    return Sage(qk, "fp8", k_block=k_block, smooth=smooth)


class _Attention(read.Section):
    backend: Annotated[str, one_of(*_BACKENDS)] = "vanilla"
    sage_attention_config: _OldRecipe | None = None
    quant_attention_config: _NewRecipe | None = None
    sparse_attention_config: Any = None


def read_attention(key: str, value: object) -> dict[str, object]:
    """The fields of `Config` that the section sets."""
    section = read.parse(_Attention, key, value)
    recipes = {name: each for name, each in section if isinstance(each, _OldRecipe | _NewRecipe)}
    if len(recipes) > 1:
        raise ValueError(f"{key} has both {' and '.join(recipes)}; keep one")
    found: dict[str, object] = {}
    for name, recipe in recipes.items():
        with read.within(f"{key}.{name}."):
            found["quant"] = recipe.build()
        if section.backend not in _QUANTISING_BACKENDS:
            raise ValueError(
                f"{key}.backend is {section.backend.upper()}, which cannot run this {name}; "
                "use TRTLLM"
            )
    if section.sparse_attention_config is not None:
        found |= _read_sparse(f"{key}.sparse_attention_config", section.sparse_attention_config)
    return found


def _read_sparse(key: str, value: object) -> dict[str, object]:
    known = (*_algorithms.KEYS, *_SCHEDULE, "first_dense_steps")
    values = read.given(read.keys(key, value, known, _algorithms.ALIASES))
    schedule = read.given({name: values.pop(name, None) for name in _SCHEDULE})
    if count := read.parse(Count, f"{key}.first_dense_steps", values.pop("first_dense_steps", 0)):
        schedule["dense_steps"] = count
    return {**schedule, "sparse": _algorithms.read_sparse(values, key=key)}


def read_parallel(key: str, value: object) -> tuple[Parallel, list[str]]:
    """Takes fovea's own names too. Also returns the keys that ask for what fovea lacks."""
    if isinstance(value, Parallel):
        return value, []
    known = (*(field.name for field in fields(Parallel)), *_SIDES)
    values = read.given(read.keys(key, value, known, _PARALLEL_ALIASES, _OTHER_PARALLEL))
    if values.keys() & _SIDES:
        if "attn2d" in values:
            raise ValueError(f"{key} gives the size of Attention2D twice; keep one spelling")
        values["attn2d"] = [read.parse(Size, f"{key}.{s}", values.pop(s, 1)) for s in _SIDES]
    values.pop("parallel_vae_split_dim", None)
    unused = [s for s in _OTHER_SIZES if read.parse(Size, f"{key}.{s}", values.pop(s, 1)) > 1]
    if read.parse(Flag, f"{key}.enable_parallel_vae", values.pop("enable_parallel_vae", False)):
        unused.append("enable_parallel_vae")
    with read.within(f"{key}."):
        return Parallel(**values), [f"{key}.{name}" for name in unused]
