"""`fovea tune`."""

import re
from dataclasses import asdict, replace
from enum import Enum
from pathlib import Path

from fovea import Sage, _display, tuning
from fovea._display import Json, figure, three_digits
from fovea._measure import devices, modes, reports, timing, workloads
from fovea._measure.layer_search import Goal
from fovea._measure.problem import shape_label
from fovea._measure.workloads import Workload
from fovea._pretrained.pipeline import Request, libraries
from fovea.cli import options
from fovea.cli.tune_model import tune_model
from fovea.config import _values
from fovea.config._phases import Phases
from fovea.config._policy import AUTO_DENSE_STEPS
from fovea.tuning._shape import Shape, describe

_METHODS: dict[str, str | Sage] = {
    "sdpa": "sdpa",
    **{name: modes.MODES[name].quant or "exact" for name in modes.GROUPS["dense"]},
}
_DEFAULT = ("sdpa", "exact", "8bit")


class Mask(str, Enum):
    BOOLEAN = "boolean"
    ADDITIVE = "additive"


def tune(
    subjects: list[str] | None = None,
    *,
    shape: list[str] | None = None,
    keys: int | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    dtype: options.Dtype = options.Dtype.BF16,
    mask: Mask | None = None,
    allow: list[str] | None = None,
    quick: bool = False,
    max_error: float | None = None,
    output: Path | None = None,
    dense_steps: str | None = None,
    cutoff: float | None = None,
    rows: int = 256,
    prompt: str | None = None,
    label: int | None = None,
    image: Path | None = None,
    size: str | None = None,
    frames: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    offload: bool = False,
    device: str = "auto",
    as_json: bool = False,
) -> None:
    """Find and cache each shape's fastest kernel, or a model's fastest config within an error.

    Args:
        subjects: Any of {workloads}. Without --shape, the default is all but cpu-video on a GPU,
            and flux on the CPU. With --max-error, a diffusers pipeline's hub name or folder.
        shape: Q's shape, such as 1x4096x24x128. Repeat for more.
        keys: For --shape: the length of K and V.
        kv_heads: For --shape: the heads of K and V.
        causal: For --shape: mask causally.
        dtype: The type of Q, K and V, or of the model.
        mask: Tune under a key mask of this kind.
        allow: What may win, repeated or with commas: sdpa, {dense}, all. The default is
            sdpa,exact,8bit.
        quick: Time each candidate for 0.2 s instead of 1.5 s.
        max_error: Write MODEL's fastest config within this relative error.
        output: For MODEL. By default, fovea.yaml.
        dense_steps: For MODEL: the steps of the early phase, such as 2 or 20%. The default is that
            of the preset fast, unless you give --cutoff.
        cutoff: For MODEL: the early phase also lasts until the timestep falls below this.
        rows: For MODEL: query rows to check; 0 is all.
        prompt: For MODEL: one like your own.
    """
    names = subjects or []
    if max_error is not None:
        if len(names) != 1 or any((shape, keys, kv_heads, causal, mask, allow, quick)):
            raise ValueError("--max-error takes one MODEL, and none of the options for shapes")
        goal = Goal(max_error, _phases(dense_steps, cutoff), rows)
        asked = (prompt or None, image, options.parse_size(size), frames, steps, seed, label)
        request = Request(names[0], devices.choose(device), dtype.as_torch(), offload, *asked)
        with libraries("tune"):
            tune_model(request, goal, output or Path("fovea.yaml"), as_json=as_json)
        return
    is_model = any("/" in name or Path(name, "model_index.json").is_file() for name in names)
    for_a_model = (output, prompt, image, size, frames, steps, seed, offload, label is not None)
    if is_model or any(for_a_model) or (dense_steps, cutoff) != (None, None):
        raise ValueError("tuning a MODEL needs --max-error, such as --max-error 0.05")
    if not shape and (keys or kv_heads or causal):
        raise ValueError("--keys, --kv-heads and --causal describe a --shape; give one")
    allowed = options.parse_names("--allow", allow or _DEFAULT, _METHODS, {"all": list(_METHODS)})
    own = {text: _parse_shape(text, keys, kv_heads, causal=causal) for text in shape or []}
    target = devices.choose(device, needs_kernel=False)
    named = workloads.select(names, target, needs_grid=False) if names or not own else {}
    shapes = {name: _shape_of(workload) for name, workload in named.items()} | own
    report: Json = {
        **reports.header("fovea-tune", target),
        "method": asdict(timing.BRIEF if quick else timing.SUSTAINED),
        "cache": str(tuning.cache_folder()),
        "allow": allowed,
        "shapes": [],
    }
    if not as_json:
        _display.say(devices.label(report["device"]))
    for position, (name, plain) in enumerate(shapes.items(), 1):
        wanted = replace(plain, dtype=dtype.as_torch(), mask=mask.value if mask else None)
        with _display.progress(1) as begin:
            begin(f"{name} ({position} of {len(shapes)})")
            result = tuning.tune(wanted, target, [_METHODS[each] for each in allowed], quick=quick)
        entry = {
            "name": name,
            **describe(wanted),
            "winner": result.winner and result.winner.name,
            "exact_winner": result.exact_winner and result.exact_winner.name,
            "cache_error": result.cache_error,
            "trials": [trial.describe() for trial in result.trials],
        }
        report["shapes"].append(entry)
        if not as_json:
            _print(entry)
    if as_json:
        print(_display.to_json(report))
    _check(report["shapes"])
    _display.note(f"saved in {report['cache']}")


def _phases(dense_steps: str | None, cutoff: float | None) -> Phases:
    if dense_steps is not None:
        return Phases(_values.steps("--dense-steps", dense_steps), cutoff)
    return Phases(AUTO_DENSE_STEPS if cutoff is None else 0, cutoff)


def _parse_shape(text: str, keys: int | None, kv_heads: int | None, *, causal: bool) -> Shape:
    match = re.fullmatch("[xX,]".join([r"\s*([0-9]{1,9})\s*"] * 4), text)
    if not match:
        raise ValueError(
            f"--shape is {text!r:.40}; use BATCHxTOKENSxHEADSxSIZE, such as 1x4096x24x128"
        )
    batch, queries, heads, head_dim = map(int, match.groups())
    return _shape_of(Workload(heads, queries, keys or queries, batch, head_dim, causal), kv_heads)


def _shape_of(workload: Workload, kv_heads: int | None = None) -> Shape:
    names = ("batch", "queries", "keys", "heads", "head_dim", "causal")
    shared = {name: getattr(workload, name) for name in names}
    return Shape(**shared, kv_heads=kv_heads or workload.heads)


def _print(entry: Json) -> None:
    label = shape_label({**entry, "masked": entry["mask"], "grid": None, "sink": None})
    _display.say("", f"{entry['name']}: {label}")
    timed = [trial for trial in entry["trials"] if trial["status"] == "ok"]
    sdpa = next((trial["ms"] for trial in timed if trial["candidate"] == "sdpa"), None)
    rows = []
    for trial in timed:
        ms, speedup = three_digits(trial["ms"]), figure(sdpa and sdpa / trial["ms"], ".2f", "x")
        rows.append([trial["candidate"], ms, speedup, figure(trial["error"], ".4f")])
    if rows:
        _display.table(["candidate", "ms", "speed-up", "error"], rows)
    for trial in entry["trials"]:
        if trial["reason"]:
            _display.say(f"{trial['candidate']} is {trial['status']}: {trial['reason']}")
    _display.say(f"Choice: {entry['winner'] or 'none'}")
    if entry["exact_winner"] not in (None, entry["winner"]):
        _display.say(f"Choice without 8 bits: {entry['exact_winner']}")


def _check(entries: list[Json]) -> None:
    """Fails for the first shape with a wrong result or without a saved choice."""
    for entry in entries:
        if wrong := [each["candidate"] for each in entry["trials"] if each["status"] == "wrong"]:
            raise RuntimeError(f"{entry['name']}: wrong against float64: {', '.join(wrong)}")
        if entry["winner"] is None:
            raise RuntimeError(f"{entry['name']}: no candidate can run; allow others, such as sdpa")
        if entry["cache_error"]:
            raise OSError(f"{entry['cache_error']}; FOVEA_CACHE_DIR names another folder")
