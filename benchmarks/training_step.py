"""Times a training step of Wan 1.3B at 480p: stock, with exact attention, and with VSA.

A step is a forward with gradient checkpointing, a backward pass and AdamW, on random bfloat16
weights that are all trained. The exit status is 1 if the gradients of `exact` differ from stock's.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from _models.catalog import MODELS
from torch import Tensor

import fovea
from fovea._display import Json
from fovea._files import check_writable, replacing
from fovea._measure import devices
from fovea.integrations import add_gates
from fovea.integrations._runtime.choice import timed

#: Both sides round to bfloat16 at every layer, so they agree only this well.
_MAX_DIFFERENCE = 0.05


def stepper(model: Any, given: dict[str, Any]) -> Callable[[], None]:
    # With no learning rate the optimiser does all of its work, and every run has the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        out = model(**given).sample
        (out.float() - given["hidden_states"]).square().mean().backward()
        optimizer.step()

    return step


def measure(
    model: Any, given: dict[str, Any], config: str | None, steps: int
) -> tuple[Json, Tensor]:
    """With the gradient of the first Q projection, which has come through every attention."""
    device, step = model.device, stepper(model, given)
    with fovea.accelerate(model, config) if config else nullcontext() as handle:
        step()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        ms = statistics.median(timed(step, device)[1]() for _ in range(steps))
        kernels = {row.role: row.kernel for row in handle.report()} if handle else {}
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    gradient = model.blocks[0].attn1.to_q.weight.grad.double()
    return {"ms": ms, "peak_bytes": peak, "kernels": kernels}, gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sparsity", type=float, default=0.9, help="VSA's")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--tiny", action="store_true", help="a dry run, which the CPU can do")
    parser.add_argument("-o", "--output", type=Path, help="a JSON report")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; it must be at least 1")
    if arguments.output:
        check_writable(arguments.output)
    device, sparse = devices.choose(arguments.device), fovea.Vsa(arguments.sparsity)
    wan = MODELS["wan-1.3b"].shrunk(None, tiny=arguments.tiny)
    model, given = wan.build(device)
    model.train().requires_grad_().enable_gradient_checkpointing()

    results = {}
    results["stock"], expected = measure(model, given, None, arguments.steps)
    results["exact"], gradient = measure(model, given, "exact", arguments.steps)
    difference = ((gradient - expected).norm() / expected.norm()).item()
    add_gates(model, sparse)
    results[f"VSA {sparse.sparsity:g}"], _ = measure(model, given, "fast", arguments.steps)

    print(f"{wan.label}, on {devices.label(devices.describe(device))}\n")
    print("| | Step, s | Speed-up | Peak memory, GiB | Kernels |\n|---|---|---|---|---|")
    for name, each in results.items():
        peak = "-" if each["peak_bytes"] is None else f"{each['peak_bytes'] / 2**30:.1f}"
        kernels = ", ".join(f"{role}: {kernel}" for role, kernel in each["kernels"].items())
        speedup = results["stock"]["ms"] / each["ms"]
        print(f"| {name} | {each['ms'] / 1e3:.2f} | {speedup:.2f} | {peak} | {kernels} |")
    print(f"\nThe first layer's gradient under exact differs from stock's by {difference:.4f}.")
    if arguments.output:
        report = {"device": devices.describe(device), "software": devices.software()}
        report |= {"results": results, "difference": difference}
        with replacing(arguments.output) as draft:
            draft.write_text(json.dumps(report, indent=1))
    sys.exit(0 if difference <= _MAX_DIFFERENCE else 1)


if __name__ == "__main__":
    main()
