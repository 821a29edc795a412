"""The `fovea` command."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer
from typer.core import TyperCommand

from fovea import _display, build_info
from fovea.cli import bench, capture, generate, info, options, run, tune

_WORDS = {
    r"([0-9]+)<=x<=([0-9]{1,9})\b": r"\1 to \2",
    r"([0-9]+)<=x<=[0-9]+": r"\1 or more",
    r"x>=([0-9]+)": r"\1 or more",
    r"<(?:list\[)?([a-z0-9]+\|[a-z0-9|]+)\]?>": r"\1",
}


class _Command(TyperCommand):
    """Its `--help` is in the user's words. typer would show Python's types and inequalities."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return [
            "[OPTIONS]",
            *(str(each.metavar) if each.required else f"[{each.metavar}]" for each in arguments),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                name = str(parameter.metavar) if is_argument else _plain(record[0])
                rows = sections.setdefault("Arguments" if is_argument else "Options", [])
                rows.append((name, _plain(record[1])))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def _plain(text: str) -> str:
    for pattern, words in _WORDS.items():
        text = re.sub(pattern, words, text)
    return text


app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    # Plain help wraps in a narrow terminal, where rich's tables cut the options' names.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    *,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Exact, 8-bit and sparse attention for video and image diffusion. Start with 'fovea demo'."""
    if version or context.invoked_subcommand is None:
        print(f"fovea {build_info().version}" if version else context.get_help())
        raise typer.Exit


for command in (
    run.demo,
    generate.generate,
    run.run,
    capture.capture,
    bench.bench,
    tune.tune,
    info.info,
):
    description = options.declare(command)
    # The whole first sentence, which would otherwise be cut to one line.
    summary = description.removesuffix(".").partition(". ")[0]
    app.command(cls=_Command, help=description, short_help=f"{summary}.")(command)


def main(args: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. A failure is one line on standard error."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _display.note(str(message))
            return app(args, prog_name="fovea", standalone_mode=False) or 0
    except Exception as error:
        if os.environ.get("FOVEA_TRACEBACK") == "1":
            raise
        # Usage errors come from click or from typer's own copy of it, by typer's version.
        if hasattr(error, "format_message"):
            _display.note(f"error: {error.format_message()} (see --help)")
            return 2
        _display.note(f"error: {_describe(error)}")
        return 1


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    # PyTorch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text:
        return "out of memory; use a smaller input, or another --device"
    # Some older pipelines hand their result to NumPy as it is.
    if "unsupported ScalarType BFloat16" in text:
        return "this pipeline cannot give its result in bfloat16; use --dtype fp16 or fp32"
    if isinstance(error, ValueError | TypeError | RuntimeError | OSError):
        return text
    return f"{type(error).__name__}: {text} (FOVEA_TRACEBACK=1 shows where)"
