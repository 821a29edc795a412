"""The figures as Markdown. What has not been measured is blank, or left out."""

from collections.abc import Callable, Sequence

import project_scaling

from _figures import norm_rope, plan, rivals
from _figures.store import Figures
from fovea._display import Json, three_digits

_NOTHING = "Not measured."
_FORMATS: dict[str, Callable[[float], str]] = {
    "ms": three_digits,
    "tops": three_digits,
    "us": "{:.1f}".format,
    "error": "{:.3f}".format,
    "density": "{:.1%}".format,
    "extra_share": "{:.0%}".format,
}
_SPARSE_HEADER = ("VSA", "VSA, 8-bit", "SOL", "SOL, 8-bit")


def _show(cell: Json, key: str = "ms") -> str:
    return _FORMATS[key](cell[key]) if key in cell else ""


def _time(cell: Json, *, key: str = "ms", unit: str = "", rate: bool = False) -> str:
    """A time never appears without its verdict."""
    if "refused" in cell:
        return "refused"
    text = _show(cell, key) + unit * (key in cell)
    text += f" ({_show(cell, 'tops')})" * (rate and "tops" in cell)
    return text + " **wrong**" * ("wrong" in cell)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], *, labels: int = 1) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)

    filled = [line(row) for row in rows if any(row[labels:])]
    return "\n".join([line(header), "|---" * len(header) + "|", *filled]) if filled else _NOTHING


def _chart(figures: Figures, section: str) -> str:
    picture = f"\n\n![Throughput of {section} attention](speed-{section}.png)"
    return picture if figures.rows(section) else ""


def machines(figures: Figures) -> str:
    sections: dict[tuple[str, str], dict[str, None]] = {}
    for section in plan.SECTIONS:
        for run in figures.runs_of(section):
            versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
            software = versions + (f". {run['note']}" if "note" in run else "")
            sections.setdefault((run["device"], software), {})[f"`{section}`"] = None
    rows = [[", ".join(names), *machine] for machine, names in sections.items()]
    return markdown(["Sections", "Device", "Software"], rows)


def dense(figures: Figures) -> str:
    present = [
        r for r in rivals.OPTIONAL if any(r in row for row in figures.rows("dense").values())
    ]
    names = {name: rivals.LABELS[name] for name in ("cudnn", *present)}
    names |= {"exact": "Exact", "8bit": "8-bit"}
    header = [
        f"{label}, ms ({'TOPS' if name in ('sage', '8bit') else 'TFLOPS'})"
        for name, label in names.items()
    ]
    rows = [
        [
            f"`{row}`",
            *(_time(figures.cell("dense", row, name), rate=True) for name in names),
            _show(figures.cell("dense", row, "8bit"), "extra_share"),
        ]
        for row in plan.DENSE
    ]
    table = markdown(["Workload", *header, "8-bit's extra memory, of Q, K and V"], rows)
    return table + _chart(figures, "dense")


def inputs(figures: Figures) -> str:
    cells = {kind: figures.cell("inputs", kind, "8bit") for kind in plan.INPUTS}
    rows = [
        [f"`{kind}`", _time(cell), _show(cell, "tops"), _show(cell, "error")]
        for kind, cell in cells.items()
    ]
    return markdown(["Input", "ms", "TOPS", "Error"], rows)


def recipes(figures: Figures) -> str:
    labels = {
        "8bit": ("INT8 (the default)", "16", "FP8"),
        "int8-k4": ("INT8", "4", "FP8"),
        "int8-k1": ("INT8", "1", "FP8"),
        "fp8-k4": ("FP8", "4", "FP8"),
        "int8-pv16": ("INT8", "16", "16-bit"),
    }
    cells = {mode: figures.cell("recipes", mode, mode) for mode in plan.RECIPES}
    rows = [
        [f"`{mode}`", *labels[mode], _time(cell), _show(cell, "tops"), _show(cell, "error")]
        for mode, cell in cells.items()
    ]
    header = ["Mode", "Q and K", "Keys to a scale", "P and V", "ms", "TOPS", "Error on noise"]
    return markdown(header, rows, labels=4)


def sparse(figures: Figures) -> str:
    def cells(name: str, kind: str, columns: Sequence[str]) -> list[Json]:
        return [figures.cell("sparse", f"{name} {kind}", column) for column in columns]

    times = [
        [
            *(f"`{name}`", f"`{kind}`"),
            *map(_time, cells(name, kind, ("cudnn", *plan.SPARSE_MODES))),
            _show(cells(name, kind, ["sol"])[0], "density"),
        ]
        for name in plan.SPARSE
        for kind in plan.SPARSE_INPUTS
    ]
    memory = [
        [f"`{name}`", *(_show(c, "extra_share") for c in cells(name, "gauss", plan.SPARSE_MODES))]
        for name in plan.SPARSE
    ]
    header = ["Workload", "Input", "cuDNN, dense", *_SPARSE_HEADER, "SOL's density"]
    both = dict.fromkeys(
        (
            markdown(header, times, labels=2),
            markdown(["Extra memory, of Q, K and V", *_SPARSE_HEADER], memory),
        )
    )
    return "\n\n".join(both) + _chart(figures, "sparse")


def clustered(figures: Figures) -> str:
    rows = []
    for name, density in plan.CLUSTERED.items():
        cells = [figures.cell("clustered", name, mode) for mode in plan.CLUSTERED_MODES]
        rows.append(
            [f"`{name}`", f"{density:g}", *map(_time, cells), _show(cells[-1], "extra_share")]
        )
    modes = ["Dense, 8-bit", "Clustered", "Clustered, 8-bit"]
    return markdown(
        ["Workload", "Density", *modes, "Its extra memory, of Q, K and V"], rows, labels=2
    )


def skip(figures: Figures) -> str:
    rows = [
        [label, *(_time(figures.cell("skip", kind, mode)) for mode in plan.SKIP_MODES)]
        for kind, label in zip(plan.SKIP_INPUTS, ("None", "Three in four"), strict=True)
    ]
    header = ["Tiles skipped", "Exact dense, ms", "Skip-softmax, ms", "Skip-softmax in 8 bits, ms"]
    return markdown(header, rows)


def sm80(figures: Figures) -> str:
    labels = {
        "fa2": "PyTorch's FlashAttention-2",
        "exact": "Exact",
        "8bit": "8-bit",
        "vsa": "VSA 0.9",
        "vsa-8bit": "VSA 0.9, 8-bit",
    }
    baseline, rows = figures.cell("sm80", "fa2", "fa2").get("ms"), []
    for mode in plan.SM80:
        cell = figures.cell("sm80", mode, mode)
        gain = f"{baseline / cell['ms']:.2f}x" if baseline and "ms" in cell else ""
        desktop = figures.cell("sm80", f"{mode} sm86", mode)
        rows.append([labels[mode], _time(cell), gain * (mode != "fa2"), _show(cell, "error")])
        rows[-1] += [_time(desktop), _show(desktop, "error")]
    columns = ["`sm80`, ms", "Over FlashAttention-2", "Error on noise", "`sm86`, ms", "Its error"]
    return markdown(["Call", *columns], rows)


def backward(figures: Figures) -> str:
    labels = {"exact": "Exact", "vsa": "VSA 0.9, with a gate"}
    rows = []
    for name, mode in plan.BACKWARD:
        cudnn, default, ordered = (
            figures.cell("backward", f"{name} {mode}", column)
            for column in ("cudnn", "default", "deterministic")
        )
        times = [_time(cudnn, rate=True), _time(default, rate=True), _time(ordered)]
        rows.append([f"`{name}`", labels[mode], *times, _show(default, "error")])
    columns = ["cuDNN, ms (TFLOPS)", "fovea, ms (TFLOPS)", "Deterministic, ms", "Largest error"]
    return markdown(["Workload", "Call", *columns], rows, labels=2)


def norm_and_rope(figures: Figures) -> str:
    rows = [
        [f"`{call}`", *(_time(figures.cell("norm-rope", name, call)) for name in norm_rope.FORMS)]
        for call in ("norm_rope", "clone")
    ]
    return markdown(["ms", *(form.label for form in norm_rope.FORMS.values())], rows)


def host(figures: Figures) -> str:
    times = [_time(figures.cell("host", "attention", mode), key="us") for mode in ("exact", "8bit")]
    return markdown(["\N{MICRO SIGN}s", "Exact", "8-bit"], [["`fovea.attention`", *times]])


def headline(figures: Figures) -> str:
    def times(section: str, row: str, *columns: str) -> list[str]:
        return [_time(figures.cell(section, row, column), unit=" ms") for column in columns]

    dense, sparse = ("dense", "wan-720p"), ("sparse", "wan-720p gauss")
    by_content = ("clustered", "wan-720p")
    rows = [
        ["PyTorch's cuDNN attention", *times(*dense, "cudnn"), ""],
        [rivals.LABELS["fa3"], *times(*dense, "fa3"), ""],
        [rivals.LABELS["sage"], "", *times(*dense, "sage")],
        ["fovea, dense", *times(*dense, "exact", "8bit")],
        [
            "fovea, clustered at density 0.1; for any model, with no training",
            *times(*by_content, "clustered", "clustered-8bit"),
        ],
        ["fovea, SOL at tau 1, on noise; needs no training", *times(*sparse, "sol", "sol-8bit")],
        [
            "fovea, VSA at sparsity 0.9; for checkpoints trained with it",
            *times(*sparse, "vsa", "vsa-8bit"),
        ],
    ]
    shown = (figures.rows(section).get(row) for section, row in (dense, by_content, sparse))
    devices = dict.fromkeys(figures.runs[row["run"]]["device"] for row in shown if row)
    return markdown([" and ".join(devices), "16-bit", "8-bit"], rows)


def scaling(figures: Figures) -> str:
    return project_scaling.table(figures.rows("dense"))
