"""Times diffusers' transformers under `fovea.accelerate`, against stock diffusers in the same run.

The models have their full sizes and random bfloat16 weights, so nothing is downloaded. A forward
has batch 1 and is in the late phase. The exit status is 1 if a result fails its check.
"""

import argparse
import gc
import json
import math
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from matplotlib.figure import Figure
from torch import Tensor

import fovea
import fovea.integrations
from fovea import Config, _display, _files
from fovea._display import Json, three_digits
from fovea._files import replacing
from fovea._measure import charts, devices, reports, timing
from fovea.integrations._processor import Gate

DTYPE = torch.bfloat16
STOCK = "stock"
CONFIGS = {
    STOCK: None,
    "exact": Config("exact"),
    "8bit": Config("8bit"),
    "fast": Config("fast"),
    # Both are sparse in every layer and step. VSA runs on Wan alone, with random gates.
    "sol": Config("8bit", sparse=fovea.Sol()),
    "vsa": Config("8bit", sparse=fovea.Vsa(0.9)),
    # Where random weights give SOL a large error, the guard makes "fast" dense, but not this.
    "fast-sparse": Config("fast", max_sparse_error=1e9),
}
MODES = ("eager", "compiled")
#: The least cosine with stock's output. Sparse attention on random weights has no such bound.
LIKENESS = {"exact": 0.999, "8bit": 0.999}
#: A forward that takes longer is timed once.
SLOW_SECONDS = 2


@dataclass(frozen=True)
class Model:
    label: str
    kind: str
    #: What differs from the class's defaults.
    settings: dict[str, Any]
    #: The frames, rows and columns of tokens.
    grid: tuple[int, int, int]
    text: int = 512

    @property
    def is_wan(self) -> bool:
        return self.kind.startswith("Wan")


MODELS = {
    "wan-1.3b": Model(
        "Wan 1.3B, 480p",
        "WanTransformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
        (21, 30, 52),
    ),
    "wan-14b": Model("Wan 14B, 720p", "WanTransformer3DModel", {"num_layers": 40}, (21, 45, 80)),
    "flux1": Model(
        "FLUX.1, 1024\N{SUPERSCRIPT TWO}",
        "FluxTransformer2DModel",
        {"guidance_embeds": True, "num_layers": 19, "num_single_layers": 38},
        (1, 64, 64),
    ),
    "flux2": Model(
        "FLUX.2, 1024\N{SUPERSCRIPT TWO}",
        "Flux2Transformer2DModel",
        {"num_layers": 8, "num_single_layers": 48},
        (1, 64, 64),
    ),
    "ltx2": Model(
        "LTX-2, 1088\N{MULTIPLICATION SIGN}1920",
        "LTX2VideoTransformer3DModel",
        {"rope_type": "split", "num_layers": 48},
        (16, 34, 60),
        text=1024,
    ),
}
AUDIO_TOKENS = 126


def shrunk(model: Model, layers: int | None, *, tiny: bool) -> Model:
    """FLUX keeps the ratio of its two kinds of block, with at least one of each."""
    settings = dict(model.settings)
    stacks = [name for name in settings if name.endswith("layers")]
    share = min(1, (layers or math.inf) / count_layers(model))
    settings |= {name: max(1, round(share * settings[name])) for name in stacks}
    if not tiny:
        return Model(model.label, model.kind, settings, model.grid, model.text)
    settings["num_attention_heads"] = 2
    if model.is_wan:
        settings["ffn_dim"] = 64
    if model.kind.startswith("LTX2"):
        settings |= {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
        settings["cross_attention_dim"] = 256
    return Model(f"Tiny {model.label}", model.kind, settings, (model.grid[0] // 8 + 1, 8, 12), 16)


def count_layers(model: Model) -> int:
    return sum(count for name, count in model.settings.items() if name.endswith("layers"))


def build(model: Model, device: torch.device) -> Any:
    """With the types that `from_pretrained` gives."""
    torch.manual_seed(0)
    torch.set_default_dtype(DTYPE)
    with device:
        module = getattr(diffusers, model.kind)(**model.settings)
    torch.set_default_dtype(torch.float32)
    wide = set(module._keep_in_fp32_modules or ())
    for name, x in module.named_parameters():
        if wide & set(name.split(".")):
            x.data = x.data.float()
    return module.eval().requires_grad_(False)


def arguments(model: Model, module: Any, device: torch.device) -> dict[str, Any]:
    config, (frames, rows, columns) = module.config, model.grid
    noise = partial(torch.randn, 1, dtype=DTYPE, device=device)
    half = torch.tensor([0.5], device=device)
    if model.is_wan:
        return {
            "hidden_states": noise(config.in_channels, frames, 2 * rows, 2 * columns),
            "encoder_hidden_states": noise(model.text, config.text_dim),
            "timestep": 1000 * half,
        }
    given = {"hidden_states": noise(math.prod(model.grid), config.in_channels)}
    if model.kind.startswith("Flux"):
        sides = (*model.grid, 1)[: len(config.axes_dims_rope)]
        ids = torch.cartesian_prod(*map(torch.arange, sides)).to(device)
        given["encoder_hidden_states"] = noise(model.text, config.joint_attention_dim)
        if "pooled_projection_dim" in config:
            given["pooled_projections"] = noise(config.pooled_projection_dim)
        text_ids = ids.new_zeros(model.text, len(sides))
        return given | {"timestep": half, "guidance": 8 * half, "img_ids": ids, "txt_ids": text_ids}
    for stream in ("", "audio_"):
        given[f"{stream}encoder_hidden_states"] = noise(model.text, config.caption_channels)
        given[f"{stream}encoder_attention_mask"] = torch.ones(1, model.text, device=device)
    return given | {
        "audio_hidden_states": noise(AUDIO_TOKENS, config.audio_in_channels),
        "audio_num_frames": AUDIO_TOKENS,
        "timestep": 1000 * half,
        "num_frames": frames,
        "height": rows,
        "width": columns,
    }


@contextmanager
def configured(module: Any, name: str) -> Iterator[fovea.integrations.Handle | None]:
    torch.compiler.reset()  # Or the configs together would pass the limit on compilations.
    if (config := CONFIGS[name]) is None:
        yield None
        return
    gated = [block.attn1 for block in module.blocks] if name == "vsa" else []
    for attn in gated:
        width = attn.inner_dim
        attn.to_gate_compress = Gate(width, width, dtype=DTYPE, device=module.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sparse is vsa, but no VSA gates")
        handle = fovea.accelerate(module, config)
    with handle:
        yield handle
    for attn in gated:
        del attn.to_gate_compress


def once(call: Callable[[], Any], device: torch.device) -> tuple[Any, float, int | None]:
    """The result, the seconds, and on a GPU the peak of all allocated bytes."""
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    result = call()
    if is_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return result, seconds, torch.cuda.max_memory_allocated() if is_gpu else None


def time_forward(module: Any, given: dict[str, Any], method: timing.Budget) -> tuple[Tensor, Json]:
    """The first forward tunes and compiles, and the second gives the peak."""
    device = module.device

    def call() -> Tensor:
        out: Tensor = module(**given, return_dict=False)[0]
        return out

    first_seconds, first_peak = once(call, device)[1:]
    out, seconds, peak = once(call, device)
    out, calls = out.cpu(), 1
    if seconds < SLOW_SECONDS:
        seconds, calls = timing.median_time(call, device, method, warmed_seconds=seconds)
    figures = {"ms": 1e3 * seconds, "calls": calls, "peak_bytes": peak}
    return out, figures | {"first_ms": 1e3 * first_seconds, "first_peak_bytes": first_peak}


def mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextmanager
def timing_guard(module: Any, handle: fovea.integrations.Handle) -> Iterator[Json]:
    """How much longer the blocks that the guard checks take than in the next two forwards.

    That counts the checks, the tries that they turn down, and the device's idle time after each.
    """
    log, device = handle._transformers[0].schedule.log, module.device
    log.watches.clear()  # The warm-up has made the first checks.
    runs: dict[object, list[list[Any]]] = defaultdict(list)

    def checks(block: Any) -> int:
        return log.watches[block.attn1.processor.sites[0], log.phase].checks

    def begin(block: Any, _: object) -> None:
        runs[block, log.phase].append([checks(block), mark(device)])

    def end(block: Any, *_: object) -> None:
        run = runs[block, log.phase][-1]
        run[:] = checks(block) - run[0], run[1], mark(device)

    figures: Json = {}
    with ExitStack() as hooks:
        for block in module.blocks:
            hooks.enter_context(block.register_forward_pre_hook(begin))
            hooks.enter_context(block.register_forward_hook(end))
        yield figures
    extra = []
    for calls in runs.values():
        ms = [1e3 * (b - a) if device.type == "cpu" else a.elapsed_time(b) for _, a, b in calls]
        plain = [index for index, (checked, *_) in enumerate(calls) if not checked]
        for index in set(range(len(calls))) - set(plain):
            nearest = sorted(plain, key=lambda other: abs(other - index - 1.5))[:2]
            extra.append(ms[index] - statistics.fmean(ms[other] for other in nearest))
    figures |= {"guard_checks": len(extra), "guard_ms": sum(extra)}


def time_denoising(
    module: Any, given: dict[str, Any], steps: int, guarded: fovea.integrations.Handle | None
) -> tuple[Tensor, Json]:
    """Wan's own pipeline, with guidance, and with no text encoder or VAE."""
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    pipe = diffusers.WanPipeline(None, None, None, scheduler, module)
    pipe.set_progress_bar_config(disable=True)
    latents, text = given["hidden_states"], given["encoder_hidden_states"]
    frames, height, width = latents.shape[2:]
    size = {"num_frames": 4 * frames - 3, "height": 8 * height, "width": 8 * width}
    prompts = {"prompt_embeds": text, "negative_prompt_embeds": -text}
    for timestep in (900, 500):  # Tunes and compiles each phase, as the pipeline will call it.
        module(latents, torch.tensor([timestep], device=module.device), text)
    call = partial(pipe, **prompts, **size, latents=latents.float(), num_inference_steps=steps)
    with timing_guard(module, guarded) if guarded else nullcontext({}) as guard:
        result, seconds, peak = once(partial(call, output_type="latent"), module.device)
    return result.frames.cpu(), {"ms": 1e3 * seconds, "calls": 1, "peak_bytes": peak, **guard}


def measure_guard(args: argparse.Namespace, device: torch.device) -> Iterator[Json]:
    """One denoising loop for each config, and none of stock."""
    (name,) = args.models
    model = shrunk(MODELS[name], args.layers or (2 if args.tiny else None), tiny=args.tiny)
    module = build(model, device)
    given = arguments(model, module, device)
    for config in args.configs:
        with configured(module, config) as handle:
            assert handle is not None
            _, result = time_denoising(module, given, args.denoise, handle)
        share = result["guard_ms"] / result["ms"]
        print(handle.report())
        print(
            f"{model.label}, {args.denoise} steps, {config}: the guard's {result['guard_checks']} "
            f"checks took {result['guard_ms']:.0f} of {result['ms']:,.0f} ms, or {share:.2%}",
            flush=True,
        )
        about = {"model": name, "steps": args.denoise, "config": config, "guard_share": share}
        yield about | result | {"attention": [asdict(row) for row in handle.report()]}


def measure(name: str, args: argparse.Namespace, device: torch.device) -> Iterator[Json]:
    model = shrunk(MODELS[name], args.layers or (2 if args.tiny else None), tiny=args.tiny)
    module = build(model, device)
    given = arguments(model, module, device)
    weights = sum(x.nbytes for x in module.parameters())
    about = {"model": name, "label": model.label, "steps": args.denoise, "weight_bytes": weights}
    about |= {"layers": count_layers(model), "all_layers": count_layers(MODELS[name])}
    wanted = [each for each in args.configs if model.is_wan or each != "vsa"]
    for mode in (mode for mode in MODES if mode in args.modes):
        if mode == "compiled":
            module.compile_repeated_blocks(fullgraph=True, backend=args.backend)
        for config in dict.fromkeys([STOCK, *wanted]):
            with configured(module, config) as handle:
                if args.denoise:
                    out, result = time_denoising(module, given, args.denoise, None)
                else:
                    method = timing.BRIEF if args.tiny else timing.SUSTAINED
                    out, result = time_forward(module, given, method)
                result["gate_bytes"] = sum(x.nbytes for x in module.parameters()) - weights
            if config == STOCK:
                expected, stock = out.double().flatten(), result
            cosine = torch.cosine_similarity(out.double().flatten(), expected, 0).item()
            # Over many steps, a random model magnifies any difference.
            bound = -1 if args.denoise else LIKENESS.get(config, -1)
            peak = result["peak_bytes"]
            yield {
                **about,
                "mode": mode,
                "config": config,
                **result,
                "speedup": stock["ms"] / result["ms"],
                "memory_ratio": peak and (peak - result["gate_bytes"]) / stock["peak_bytes"],
                "cosine": cosine if math.isfinite(cosine) else None,
                "passed": cosine > bound,
                "attention": [asdict(row) for row in handle.report()] if handle else [],
            }


def title(result: Json) -> str:
    is_cut = result["layers"] < result["all_layers"]
    layers = f", {result['layers']} of {result['all_layers']} layers" * is_cut
    return str(result["label"]) + layers + f", {result['steps']} steps" * bool(result["steps"])


def line(result: Json) -> str:
    kernels = {
        row["kernel"]: row["density"] for row in result["attention"] if row["role"] == "self"
    }
    return "  ".join(
        [
            f"{title(result):<34} {result['mode']:<9}{result['config']:<11}",
            f"{three_digits(result['ms']):>7} ms  {result['speedup']:.2f}x",
            f"memory {_display.figure(result['memory_ratio'], '.3f', 'x')}",
            f"cosine {_display.figure(result['cosine'], '.5f')}",
            *(f"[{name}, {_display.figure(share, '.0%')}]" for name, share in kernels.items()),
            *["FAILED"] * (not result["passed"]),
        ]
    )


def draw(report: Json, path: Path) -> None:
    """A panel for each mode, and in it a group of bars for each model. Stock is a line."""
    results = report["results"]
    places: dict[tuple[str, str], float] = {}
    for gap, name in enumerate(dict.fromkeys(map(title, results))):
        for config in list(CONFIGS)[1:]:
            if any((title(each), each["config"]) == (name, config) for each in results):
                places[name, config] = len(places) + 1.2 * gap
    modes = [mode for mode in MODES if any(each["mode"] == mode for each in results)]
    figure = Figure(figsize=(11, 1.5 + 1.4 * len(modes)), layout="constrained")
    panels = figure.subplots(len(modes), 1, sharex=True, sharey=True, squeeze=False)[:, 0]
    colours = dict(zip(list(CONFIGS)[1:], charts.PALETTE, strict=False))
    legend = {}
    for mode, axes in zip(modes, panels, strict=True):
        for each in results:
            if each["mode"] == mode and (config := each["config"]) != STOCK:
                bar = axes.bar(places[title(each), config], each["speedup"], color=colours[config])
                text = f"{each['speedup']:.2f}" if each["passed"] else "wrong"
                axes.bar_label(bar, [text], padding=2, size=9)
                legend[config] = bar
        legend[STOCK] = axes.axhline(1, color=charts.FAINT, linewidth=0.8, linestyle="--", zorder=0)
        axes.set_ylabel(mode.capitalize(), weight="bold")
        axes.spines[:].set_visible(False)
        axes.tick_params(bottom=False, labelsize=9)
    groups = {name: [x for key, x in places.items() if key[0] == name] for name, _ in places}
    labels = [name.replace(", ", "\n", 1) for name in groups]
    panels[-1].set_xticks([statistics.mean(group) for group in groups.values()], labels)
    panels[-1].set(yticks=[], ylim=(0, 1.15 * max(each["speedup"] for each in results)))
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    heading = f"Speed-up over stock diffusers on {devices.label(report['device'])}"
    figure.suptitle(heading, size=13, weight="bold", color=charts.INK)
    note = "Random bfloat16 weights. One forward in the late phase, unless steps are given."
    figure.supxlabel(note, size=8.5, color=charts.FAINT)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=140, facecolor="white")


def join(files: list[Path]) -> Json:
    """A later result replaces an earlier one of the same model, mode and config."""
    saved = [json.loads(path.read_text()) for path in files]
    if len({devices.label(each["device"]) for each in saved}) > 1:
        sys.exit("the reports are from different devices; draw them apart")
    every = (result for each in saved for result in each["results"])
    latest = {(title(result), result["mode"], result["config"]): result for result in every}
    return {**saved[-1], "results": list(latest.values())}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--configs", nargs="+", choices=list(CONFIGS)[1:], default=["8bit", "fast"])
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--layers", type=int, choices=range(1, 100), metavar="N", help="cut each model to about N")
    add("--denoise", type=int, choices=range(1, 1000), metavar="STEPS", help="time Wan's pipeline")
    add("--guard", action="store_true", help="with --denoise, time the accuracy guard's share")
    add("--tiny", action="store_true", help="two heads and a few hundred tokens, for a dry run")
    add("--backend", default="inductor", help="torch.compile's")
    add("--device", default="auto")
    add("--redraw", nargs="+", type=Path, metavar="REPORT", help="join saved reports; time nothing")
    add("-o", "--output", type=Path, default=Path("fovea-models.json"), help="the chart is a .png")
    args = parser.parse_args(argv)
    if args.denoise and not all(MODELS[name].is_wan for name in args.models):
        parser.error("--denoise is for Wan; add --models wan-1.3b")
    if args.guard and (len(args.models) > 1 or (args.denoise or 0) < 2):
        parser.error("--guard needs one model, and --denoise with 2 steps or more")
    return args


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    picture = args.output.with_suffix(".png")
    _files.check_writable(args.output)
    _files.check_picture(picture)
    if args.redraw:
        report = join(args.redraw)
        reports.save(report, args.output)
        draw(report, picture)
        return 0
    device = devices.choose(args.device)
    if device.type == "cpu" and not (args.tiny or args.device == "cpu"):
        sys.exit("there is no GPU; use --tiny for a dry run, or insist with --device cpu")
    report = reports.header("fovea-bench-models", device) | {"backend": args.backend, "results": []}
    report["software"]["diffusers"] = diffusers.__version__
    if args.guard:
        results = list(measure_guard(args, device))
        reports.save(report | {"format": "fovea-bench-guard", "results": results}, args.output)
        return 0
    for name in args.models:
        for result in measure(name, args, device):
            print(line(result), flush=True)
            report["results"].append(result)
            # After each result, so that a run that is cut short keeps what it has.
            reports.save(report, args.output)
        # The last model must not count in the next one's memory.
        torch.compiler.reset()
        gc.collect()
    draw(report, picture)
    return int(not all(result["passed"] for result in report["results"]))


if __name__ == "__main__":
    sys.exit(main())
