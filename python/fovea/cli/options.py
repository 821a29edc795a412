"""The commands' options.

A command is a plain function. Its positional parameters are its arguments, and its keyword-only
ones its options. Each takes its form from `_FORMS`, so that a name means the same in every command,
and its help from the command's `Args:`, or else from `_FORMS` too.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Annotated, NamedTuple

import torch
import typer

from fovea._measure.modes import GROUPS, MODES, Mode
from fovea._measure.workloads import WORKLOADS

_MAX_SIDE = 8192


class _Form(NamedTuple):
    metavar: str | None = None
    help: str = ""
    #: The default is the parameter's name.
    flags: Sequence[str] = ()
    min: int | None = None
    max: int | None = None


_FORMS = {
    # Arguments.
    "file": _Form("FILE"),
    "model": _Form("MODEL"),
    "inputs": _Form("INPUT..."),
    "names": _Form("WORKLOAD..."),
    "subjects": _Form("WORKLOAD... | MODEL"),
    # Where to run, and what to write.
    "device": _Form("NAME", "auto, cpu, cuda or cuda:N.", ["--device", "-d"]),
    "meshes": _Form("AXES", flags=["--mesh"]),
    "output": _Form("FILE", flags=["--output", "-o"]),
    "routes": _Form("PICTURE", "Draw the first layer's routes as .png, .svg or .pdf."),
    "as_json": _Form(None, "Print JSON and nothing else.", ["--json"]),
    # What to measure.
    "mode": _Form(
        "NAMES",
        f"Modes to compare, repeated or with commas: {', '.join([*MODES, *GROUPS])}. "
        "The default is exact,8bit for bench, and exact,8bit,sparse elsewhere.",
        ["--mode", "-m"],
    ),
    "layers": _Form("LIST", "Layers, such as 0,3-5. The default is all."),
    "heads": _Form("LIST", "Heads, such as 0,3-5. The default is all."),
    "kinds": _Form(flags=["--input"]),
    "scale": _Form("X"),
    "grid": _Form("TxYxX"),
    "sink": _Form("START:STOP"),
    "ignore": _Form("NAMES"),
    "rows": _Form("N", min=0),
    "shape": _Form("BxSxHxD"),
    "keys": _Form("N", min=1),
    "kv_heads": _Form("N", min=1),
    "allow": _Form("NAMES"),
    "max_error": _Form("E"),
    "dense_steps": _Form("N"),
    "cutoff": _Form("T"),
    # The sparse modes' settings.
    "sparsity": _Form("X", "VSA and SLA: the share of blocks left out, from 0 to 1."),
    "tau": _Form("X", "SOL: the threshold, in deviations. Larger is sparser."),
    "thresh_type": _Form("NAME", "SOL: diag or exact."),
    "token_order": _Form("NAME", "SOL: native, or morton or hilbert with a grid."),
    "density": _Form("X", "Clustered: the share of blocks that are exact, above 0 and at most 1."),
    "skip_factor": _Form("X", "Skip-softmax: the threshold scale factor. Larger is sparser."),
    # Running a model.
    "config": _Form("NAME"),
    "sage": _Form(flags=["--enable_sage_attention", "--enable-sage-attention"]),
    "prompt": _Form("TEXT"),
    "negative_prompt": _Form("TEXT"),
    "label": _Form("N", "The class, for a pipeline that takes one, such as DiT.", min=0),
    "image": _Form("PICTURE", "For a pipeline that starts from a picture."),
    "size": _Form("WxH", "Pixels, such as 1280x720. The default is the pipeline's."),
    "tokens": _Form("N", min=1, max=2**18),
    "frames": _Form("N", "The video's frames.", min=1, max=10_000),
    "fps": _Form("N", min=1, max=240),
    "steps": _Form("N", "The denoising steps.", min=1, max=1000),
    "step": _Form("N", min=0),
    "guidance": _Form("X"),
    "seed": _Form("N", "Of the noise.", min=0, max=2**62),
    "loras": _Form("NAME[:SCALE]", flags=["--lora"]),
    "second_loras": _Form("NAME[:SCALE]", flags=["--lora-2"]),
    "assignments": _Form("NAME=VALUE", flags=["--arg"]),
    "compiles": _Form(flags=["--compile"]),
    "offload": _Form(None, "Keep the pipeline's idle parts in host memory."),
}


def declare(command: Callable[..., None]) -> str:
    """Annotates `command`'s parameters for typer, and returns its description."""
    description, _, args = (inspect.getdoc(command) or "").partition("\n\nArgs:\n")
    args = args.format(workloads=", ".join(WORKLOADS), dense=", ".join(GROUPS["dense"]))
    helps = dict(re.findall(r"(\w+): (.*)", re.sub(r"\n {8}", " ", args)))
    for name, parameter in inspect.signature(command).parameters.items():
        form = _FORMS.get(name, _Form())._asdict()
        flags, form["help"] = form.pop("flags"), helps.get(name, form["help"])
        if parameter.default is False:  # A switch, which needs no --no- form.
            flags = flags or [f"--{name.replace('_', '-')}"]
        kind = typer.Option if parameter.kind is parameter.KEYWORD_ONLY else typer.Argument
        command.__annotations__[name] = Annotated[parameter.annotation, kind(*flags, **form)]
    return description


class Dtype(str, Enum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"

    def as_torch(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[self.value]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE):
        raise ValueError(
            f"--size is {text!r}; use a side or WIDTHxHEIGHT of 1 to {_MAX_SIDE} pixels, "
            "such as 896 or 1280x720"
        )
    return width, height


def parse_names(
    option: str, given: Sequence[str], known: Collection[str], groups: Mapping[str, list[str]]
) -> list[str]:
    """The names in an option that is repeated or has commas, each once and in the order given."""
    chosen = []
    for name in map(str.strip, ",".join(given).split(",")):
        if name not in known and name not in groups:
            raise ValueError(f"{option} is {name!r:.40}; use any of {', '.join([*known, *groups])}")
        chosen += groups.get(name, [name])
    return list(dict.fromkeys(chosen))


def parse_modes(given: Sequence[str]) -> list[Mode]:
    return [MODES[name] for name in parse_names("--mode", given, MODES, GROUPS)]
