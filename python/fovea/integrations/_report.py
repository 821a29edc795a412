"""What ran where, and why."""

from collections.abc import Iterator
from dataclasses import dataclass

from fovea.config._values import spell_layers

_LABELS = ("transformer", "role", "layers", "phase", "shape", "kernel")
_HEADER = (*_LABELS, "calls", "ms", "density", "error")


@dataclass(frozen=True)
class Row:
    """The call sites of one transformer, role and phase that share a setting and a shape.

    Attributes:
        phase: "early", "late", or None if the config has no phases. "training" for a forward that
            needs gradients: the kernel then runs the backward pass too, and nothing is measured.
        shape: The batch, queries, keys, heads and head size. Zeros if the model attends by itself.
        kernel: Such as "sdpa", "exact on sm90" or "Sol + Sage() on sm90".
        calls: A CUDA graph's replays are not counted.
        ms: The median time of a sample of the calls, or None if none could be timed.
        density: The mean share of blocks computed exactly in that sample, or None.
        scheme, bytes_sent: For a sharded sequence, as in `fovea.parallel.explain`, for one call.
        error: The largest that the guard measured in these calls, or None.
    """

    transformer: str
    role: str
    layers: tuple[int, ...]
    phase: str | None
    shape: tuple[int, ...]
    kernel: str
    why: str
    calls: int
    ms: float | None
    density: float | None
    scheme: str | None = None
    bytes_sent: int = 0
    error: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `Handle.report`. It prints as a table, and iterates over its rows."""

    rows: tuple[Row, ...]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        if not self.rows:
            return "No attention has run yet."
        lines = [_HEADER, *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = ["<" if column < len(_LABELS) else ">" for column in range(len(_HEADER))]
        return "\n".join(
            "  ".join([*map("{:{}{}}".format, line, sides, widths), why])
            for line, why in zip(lines, ["why", *(row.why for row in self.rows)], strict=True)
        )


def _cells(row: Row) -> tuple[str, ...]:
    return (
        row.transformer,
        row.role,
        spell_layers(row.layers) or "-",
        row.phase or "-",
        "x".join(map(str, row.shape)) if any(row.shape) else "-",
        row.kernel + (f", {row.scheme}" if row.scheme else ""),
        str(row.calls),
        "-" if row.ms is None else f"{row.ms:.2f}",
        "-" if row.density is None else f"{row.density:.0%}",
        "-" if row.error is None else f"{row.error:.3f}",
    )
