"""The blocks that a sparse call computes exactly."""

from collections.abc import Sequence

from torch import Tensor

from fovea import _ops
from fovea._checks import check_keys, check_tensor, check_type, to_scale, wrong_type
from fovea._options import SPARSE_MODES, Sage, to_mode, to_pattern, to_recipe
from fovea._sparse import Sparse


def route(
    q: Tensor,
    k: Tensor,
    sparse: Sparse,
    *,
    grid: Sequence[int] | None = None,
    layout: str = "NHD",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    quant: Sage | None = None,
) -> Tensor:
    """Says which blocks `attention` computes exactly with these arguments.

    Returns:
        Boolean [B,H,Nq,Nk], over the query heads. The blocks are `Vsa`'s tiles, runs of 64 tokens
        in `Sol`'s token order, runs of 64 for `SkipSoftmax`, and `BlockSparse`'s own. Only the
        routes of `SkipSoftmax` depend on `quant`.
    """
    check_tensor("q", q)
    check_keys(k, k, mask, kv_lengths)
    if sparse is None:
        raise wrong_type("sparse", sparse, SPARSE_MODES)
    check_type("layout", layout, str)
    check_type("causal", causal, bool)
    mode = to_mode(sparse, grid)
    blocks, indices, _, _ = to_pattern(sparse)
    tensors = (q, k, mask, kv_lengths, blocks, indices)
    run = _ops.run_route if _ops.can_bypass(*tensors) else _ops.route
    routes: Tensor = run(*tensors, to_recipe(quant), to_scale(scale), causal, layout, *mode)
    return routes
