"""Measuring `fovea.norm_rope` in each model's form, beside a copy of the same tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fovea
from _figures.plan import CHECKED_ROWS, Scale
from _figures.store import Measured, cell, rounded
from fovea._display import Json
from fovea._measure import timing
from fovea._measure.problem import accuracy, error_bound
from fovea._measure.self_test.norm_rope import reference

_HEAD_DIM = 128
_EPS = 1e-6


@dataclass(frozen=True)
class Form:
    label: str
    tokens: int
    heads: int
    norm_by_head: bool = False
    #: LTX-2's: split pairs, and angles for each head. The others hold each angle twice.
    split: bool = False
    table_dtype: torch.dtype = torch.float32


FORMS = {
    "wan-14b": Form("Wan 14B, 720p", 75600, 40, table_dtype=torch.bfloat16),
    "wan-1.3b": Form("Wan 1.3B, 480p", 32760, 12, table_dtype=torch.bfloat16),
    "flux1": Form("FLUX.1", 4608, 24, norm_by_head=True),
    "ltx2": Form("LTX-2", 32640, 32, split=True),
}


def measure(scale: Scale, device: torch.device) -> Iterator[Measured]:
    for name, form in FORMS.items():
        yield "norm-rope", name, _one(form, scale, device)


def _one(form: Form, scale: Scale, device: torch.device) -> dict[str, Json]:
    tokens, heads = (2 * CHECKED_ROWS, 2) if scale.tiny else (form.tokens, form.heads)
    x, arguments = _inputs(form, tokens, heads, device)
    call = partial(fovea.norm_rope, x, **arguments)
    rows = torch.linspace(0, tokens - 1, CHECKED_ROWS).round().long().to(device)
    tables = {name: arguments[name][:, rows] for name in ("cos", "sin")}
    error, _ = accuracy(call()[:, rows], reference(x[:, rows], **arguments | tables))
    ms, copy_ms = (1e3 * timing.median_time(f, device, scale.method)[0] for f in (call, x.clone))
    bound = error_bound(exact=True)
    return {"norm_rope": cell(error, bound, ms=ms), "clone": rounded(ms=copy_ms)}


def _inputs(
    form: Form, tokens: int, heads: int, device: torch.device
) -> tuple[Tensor, dict[str, Any]]:
    """With the strides and types that diffusers has them in."""
    noise = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    x = noise(1, tokens, heads, _HEAD_DIM, dtype=torch.bfloat16)
    weight = 1 + 0.3 * noise(_HEAD_DIM * (1 if form.norm_by_head else heads), dtype=x.dtype)
    shape = (1, heads, tokens, _HEAD_DIM // 2) if form.split else (1, tokens, 1, _HEAD_DIM)
    angles = 3 * noise(shape)
    tables = (table.to(form.table_dtype) for table in (angles.cos(), angles.sin()))
    cos, sin = (table.transpose(1, 2) if form.split else table[..., ::2] for table in tables)
    pairs = "split" if form.split else "interleaved"
    return x, {"weight": weight, "eps": _EPS, "cos": cos, "sin": sin, "pairs": pairs}
