"""V-JEPA 2's final features under `fovea.accelerate`, against stock. See docs/quality.md."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer

import fovea
from fovea import Clustered, Config, _display, tuning
from fovea._measure import devices
from fovea._measure.problem import accuracy
from fovea._pretrained import encoders
from fovea.config import Auto
from fovea.integrations._runtime import choice

CONFIGS = {
    "exact": Config("exact"),
    "8bit": Config("8bit"),
    "clustered": Config("8bit", sparse=Clustered(0.15)),
    "guarded": Config("fast", sparse=Auto(Clustered(0.15)), dense_steps=0),
    "fast": Config("fast"),
}


@contextmanager
def untimed() -> Iterator[None]:
    """The least exact kernel that a config allows wins every timing. The guard still runs.

    On a CPU the timing often chooses PyTorch's kernel, and nothing of fovea's would be measured.
    """

    def lookup(shape: object, device: torch.device, allow: list[Any]) -> tuning.Candidate:
        return tuning.Candidate("auto", allow[-1] if isinstance(allow[-1], fovea.Sage) else None)

    with (
        patch.object(tuning, "lookup", lookup),
        patch.object(choice, "times", lambda calls, _: [1.0] * len(calls)),
    ):
        yield


def compare(out: torch.Tensor, stock: torch.Tensor) -> str:
    """Of two [tokens, channels]."""
    by_token = torch.cosine_similarity(out.double(), stock, -1)
    return (
        f"error {accuracy(out, stock)[0]:.2g}, "
        f"a token's cosine {by_token.median():.5f} (median) and {by_token.min():.5f} (least), "
        f"the mean feature's cosine {accuracy(out.mean(0), stock.mean(0))[1]:.5f}"
    )


def what_ran(report: fovea.integrations.Report) -> str:
    calls: Counter[str] = Counter()
    densities = []
    for row in report:
        if " on " not in row.kernel:
            raise RuntimeError(f"{row.kernel} is no kernel of fovea's; it ran since {row.why}")
        calls[row.kernel.partition(" on ")[0]] += row.calls
        densities += [row.density] * row.calls
    layers = ", ".join(f"{count} by {kernel}" for kernel, count in calls.items())
    return f"layers: {layers}; mean density {sum(densities) / len(densities):.2f}"


@torch.no_grad()
def main(
    clip: Path,
    model: str = "facebook/vjepa2-vitl-fpc64-256",
    configs: Annotated[str, typer.Option(help="With commas.")] = ",".join(CONFIGS),
    frames: Annotated[int | None, typer.Option(min=2, help="The default is the model's.")] = None,
    device: str = "auto",
) -> None:
    """Runs the encoder on CLIP, a video, once as it is and once under each config."""
    names, target = configs.split(","), devices.choose(device)
    if unknown := set(names) - CONFIGS.keys():
        raise typer.BadParameter(f"--configs has {min(unknown)}; use any of {', '.join(CONFIGS)}")
    loaded = encoders.load(model, target)
    (pixels,), _ = loaded.read([clip], None, None, frames)
    dtype = torch.float32 if target.type == "cpu" else torch.bfloat16
    encoder, pixels = loaded.model.encoder.to(dtype), pixels.to(target, dtype)
    stock = encoder(pixels).last_hidden_state[0].double()
    _display.say(f"{model}: {len(stock):,} tokens in {dtype}, {devices.describe(target)['name']}")
    for name in names:
        with untimed(), fovea.accelerate(encoder, CONFIGS[name]) as handle:
            out = encoder(pixels).last_hidden_state[0]
        report = handle.report()
        _display.say(
            "", f"{name}: {compare(out, stock)}", what_ran(report), *str(report).split("\n")
        )


if __name__ == "__main__":
    typer.run(main)
