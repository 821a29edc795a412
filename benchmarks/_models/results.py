"""Saved reports, and the words for a result."""

import json
import sys
from pathlib import Path

from fovea import _display
from fovea._display import Json, three_digits
from fovea._measure import devices

#: The most that a model's peak memory may be, over stock's.
_MOST_MEMORY = 1.05


def model_of(result: Json) -> str:
    is_cut = result["layers"] < result["all_layers"]
    return str(result["label"]) + f", {result['layers']} of {result['all_layers']} layers" * is_cut


def title(result: Json) -> str:
    return model_of(result) + f", {result['steps']} steps" * bool(result["steps"])


def generation(result: Json) -> Json | None:
    """The steps, ms and speed-up of a whole generation: run, or summed from forwards."""
    if result["steps"]:
        return {key: result[key] for key in ("steps", "ms", "speedup")} | {"is_summed": False}
    return result["sum"] | {"is_summed": True} if "sum" in result else None


def line(result: Json) -> str:
    if "guard_share" in result:
        return (
            f"{title(result)}, {result['config']}: the guard's {result['guard_checks']} checks "
            f"took {result['guard_ms']:.0f} of {result['ms']:,.0f} ms, "
            f"or {result['guard_share']:.2%}"
        )
    rows = result["attention"]
    kernels = {row["kernel"]: row["density"] for row in rows if row["role"] == "self"}
    return "  ".join(
        [
            f"{title(result):<42} {result['mode']:<9}{result['config']:<17}",
            f"{three_digits(result['ms']):>7} ms  {result['speedup']:.2f}x",
            *([f"summed {result['sum']['speedup']:.2f}x"] if "sum" in result else []),
            f"memory {_display.figure(result['memory_ratio'], '.3f', 'x')}",
            f"cosine {_display.figure(result['cosine'], '.5f')}",
            *(f"[{name}, {_display.figure(share, '.0%')}]" for name, share in kernels.items()),
            *["SLOWER"] * (result["speedup"] < 1),
            *["MORE MEMORY"] * ((result["memory_ratio"] or 0) > _MOST_MEMORY),
            *["FAILED"] * (not result["passed"]),
        ]
    )


def join(files: list[Path]) -> Json:
    """A later result replaces an earlier one of the same model, mode and config."""
    saved = [json.loads(path.read_text()) for path in files]
    if len({devices.label(each["device"]) for each in saved}) > 1:
        sys.exit("the reports are from different devices; draw them apart")
    every = (result for each in saved for result in each["results"])
    latest = {(title(result), result["mode"], result["config"]): result for result in every}
    return {**saved[-1], "results": list(latest.values())}
