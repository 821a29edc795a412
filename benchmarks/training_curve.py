"""Fine-tunes a pretrained language model with PyTorch's attention and with fovea's.

Every run starts from the same weights and sees the same batches of Python's own reference manual,
in fp32 and without dropout. The script draws the loss curves, and fails unless the report shows
that fovea's kernels ran both passes of every attention call.
"""

import argparse
import json
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fovea
from fovea._display import Json
from fovea._files import check_picture, check_writable, replacing
from fovea._measure import charts, devices

_STOCK = "PyTorch"
#: So few that the loss falls within a short run, by much more than it differs between batches.
_BATCHES = 4
_CONFIGS = {
    _STOCK: None,
    "fovea, exact": fovea.Config("exact", kernel="fovea"),
    "fovea, 8-bit forward": fovea.Config("8bit", kernel="fovea"),
}


def batches(name: str, steps: int, tokens: int) -> Tensor:
    """[steps, 1, tokens]: a few passages drawn at random, in turn."""
    text = " ".join(" ".join(topics.values()).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    runs = ids.unfold(0, tokens, tokens)
    drawn = torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))
    return runs[drawn[torch.arange(steps) % _BATCHES], None]


def fine_tune(model: Any, config: fovea.Config | None, data: Tensor) -> list[float]:
    model.eval().get_input_embeddings().requires_grad_(False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    with fovea.accelerate(model, config) if config else nullcontext() as handle:
        for ids in data.to(model.device):
            optimizer.zero_grad()
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if handle is not None:
            print(handle.report())
            _check_report(handle.report(), len(data) * model.config.num_hidden_layers)
    return losses


def _check_report(report: Any, expected: int) -> None:
    """In the phase "training", a row's kernel is that of both passes."""
    calls: Counter[bool] = Counter()
    for row in report:
        calls[row.phase == "training" and " on " in row.kernel] += row.calls
    if calls != {True: expected}:
        raise SystemExit(f"fovea ran {calls[True]} of the {expected} attention calls")


def draw(report: Json, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    curves = report["losses"]
    stock, steps = curves[_STOCK], range(1, len(curves[_STOCK]) + 1)
    left.plot(steps, stock, color="#C4C9CF", linewidth=5, label=_STOCK)
    others = {name: losses for name, losses in curves.items() if name != _STOCK}
    for (name, losses), colour, line in zip(others.items(), charts.PALETTE, "-:", strict=False):
        style = {"color": colour, "linestyle": line, "linewidth": 1.6}
        left.plot(steps, losses, label=name, **style)
        right.plot(steps, [abs(a - b) for a, b in zip(losses, stock, strict=True)], **style)
    right.set_yscale("symlog", linthresh=1e-6, linscale=0.5)
    right.set_ylim(bottom=0)
    for axes, title in ((left, "Loss of each step's batch"), (right, f"Difference from {_STOCK}")):
        axes.set(title=title, xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
    left.legend(frameon=False, fontsize=9)
    caption = (
        f"{report['model']}, fine-tuned in fp32 on {_BATCHES} passages "
        f"of {report['tokens']} tokens. {devices.label(report['device'])}."
    )
    charts.save(figure, caption, path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--redraw", action="store_true", help="draw the saved report again")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("training-curve.json"), help="the chart's too"
    )
    arguments = parser.parse_args()
    output, chart = arguments.output, arguments.output.with_suffix(".png")
    check_picture(chart)
    if not arguments.redraw:
        check_writable(output)
        data, losses = batches(arguments.model, arguments.steps, arguments.tokens), {}
        for name, config in _CONFIGS.items():
            model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
            losses[name] = fine_tune(model, config, data)
            gap = max(abs(a - b) for a, b in zip(losses[name], losses[_STOCK], strict=True))
            print(f"{name}: last loss {losses[name][-1]:.4f}, at most {gap:.1e} from {_STOCK}'s")
        report = {"model": arguments.model, "tokens": arguments.tokens, "losses": losses}
        with replacing(output) as draft:
            draft.write_text(json.dumps(report | {"device": devices.describe(devices.CPU)}) + "\n")
    draw(json.loads(output.read_text()), chart)


if __name__ == "__main__":
    main()
