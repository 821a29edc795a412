from collections.abc import Mapping, Sequence
from typing import TypeAlias

# A DLPack capsule, which the call consumes.
_Array: TypeAlias = object

__version__: str
HEADER_BYTES: int

class Sage:
    def __init__(
        self,
        qk: str,
        pv: str,
        q_block: int,
        k_block: int | None,
        v_block: int,
        smooth: bool,
        rotate: bool,
    ) -> None: ...

class Vsa:
    def __init__(self, sparsity: float, /) -> None: ...

class Sol:
    def __init__(
        self, tau: float, thresh_type: str, start: int, stop: int, token_order: str, /
    ) -> None: ...

class SkipSoftmax:
    def __init__(self, threshold_scale_factor: float, /) -> None: ...

class BlockSparse:
    def __init__(self, block_size: int, masked_summaries: bool, /) -> None: ...

_Sparse: TypeAlias = Vsa | Sol | SkipSoftmax | BlockSparse

class Options:
    def __init__(
        self,
        quant: Sage | None,
        layout: str,
        scale: float | None,
        causal: bool,
        backend: str,
        sparse: _Sparse | None,
        grid: Sequence[int] | None,
        window: Sequence[int] | None,
        softcap: float | None,
    ) -> None: ...

class Inputs:
    def __init__(
        self,
        q: _Array | None,
        k: _Array | None,
        v: _Array | None,
        mask: _Array | None,
        kv_lengths: _Array | None,
    ) -> None: ...
    def set_sparse(
        self,
        gate: _Array | None,
        fine_gate: _Array | None,
        blocks: _Array | None,
        indices: _Array | None,
        k_summary: _Array | None,
        v_summary: _Array | None,
    ) -> None: ...
    def set_sinks(self, sinks: _Array, /) -> None: ...
    def set_requests(
        self,
        cu_seqlens_q: _Array,
        cu_seqlens_k: _Array | None,
        block_table: _Array | None,
        k_factor: _Array | None,
        v_factor: _Array | None,
        max_q_len: int,
        max_kv_len: int,
        k_scale: float,
        v_scale: float,
        fp8_output: bool,
    ) -> None: ...

class Plan:
    backend: str
    kernel: str
    reason: str
    workspace_bytes: int

class KvFormat:
    nbytes: int
    batch: int
    tokens: int
    heads: int
    head_dim: int
    dtype: str
    backend: str
    quantized: bool
    qk: str
    pv: str
    k_block: int
    smooth: bool
    rotate: bool
    def __init__(self, header: bytes, /) -> None: ...
    def header(self) -> bytes: ...

class BuildInfo:
    version: str
    compiler: str
    cuda_version: str
    gpu_architectures: list[str]
    cpu_kernels: list[str]
    cpu_kernel: str

def build_info() -> BuildInfo: ...
def calibrated_threshold(
    formula: str, coefficients: Mapping[str, float], target_sparsity: float, /
) -> float: ...
def plan(inputs: Inputs, options: Options, /) -> Plan: ...
def plan_prepare(inputs: Inputs, options: Options, /) -> KvFormat: ...
def plan_attend(format: KvFormat, inputs: Inputs, options: Options, /) -> Plan: ...
def plan_route(inputs: Inputs, options: Options, /) -> Plan: ...
def route_shape(plan: Plan, /) -> list[int]: ...
def route(
    plan: Plan, inputs: Inputs, routes: _Array, workspace: _Array | None, stream: int
) -> None: ...
def attention(
    plan: Plan,
    inputs: Inputs,
    out: _Array,
    lse: _Array | None,
    workspace: _Array | None,
    stream: int,
) -> None: ...
def norm_rope(
    x: object,
    weight: object,
    cos: object,
    sin: object,
    out: object,
    eps: float,
    pairs: str,
    layout: str,
    stream: int,
) -> None: ...
def prepare(
    format: KvFormat, inputs: Inputs, layout: str, prepared: _Array, stream: int, /
) -> None: ...
def attend(
    plan: Plan,
    inputs: Inputs,
    prepared: _Array,
    out: _Array,
    lse: _Array,
    workspace: _Array | None,
    stream: int,
) -> None: ...
def finish(
    parts: Sequence[tuple[_Array, _Array]], out: _Array, lse: _Array, layout: str, stream: int, /
) -> None: ...

class Mesh:
    def __init__(self, sizes: Sequence[int], ranks: int, /) -> None: ...
    def group(self, axis: str, rank: int, /) -> list[int]: ...

class Range:
    start: int
    stop: int

class HeadShares:
    q: list[Range]
    kv: list[Range]

class Schedule:
    name: str
    reason: str
    fallback: bool
    ulysses: bool
    context: str
    fused: bool
    prepared: bool
    resharded: bool
    routed: bool
    member: int
    heads: HeadShares
    q_tokens: list[int]
    kv_tokens: list[int]
    place: int
    q_spans: list[Range]
    kv_spans: list[Range]
    q_sources: list[int]
    kv_sources: list[int]
    rows: Range
    replicated: Range
    reordered: bool
    sent: list[int]
    received: list[int]
    picks: bytes
    places: bytes
    slot_tokens: bytes
    token_blocks: bytes
    always_exact: bytes
    nbytes: int
    def __init__(
        self,
        whole: Plan,
        mesh: Mesh,
        q: Sequence[int],
        kv: Sequence[int],
        replicated: int,
        return_lse: bool,
        scheme: str,
        shard: int,
        /,
    ) -> None: ...

def deal_heads(heads: int, kv_heads: int, members: int, /) -> HeadShares: ...
def head_runs(shares: Sequence[Range], /) -> list[list[int]]: ...
