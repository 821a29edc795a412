"""The list of commands."""

from typing import Annotated

import typer

import fovea
from fovea.cli import options
from fovea.cli.bench import bench
from fovea.cli.capture import capture
from fovea.cli.generate import generate
from fovea.cli.help import Command
from fovea.cli.info import info
from fovea.cli.run import demo, run
from fovea.cli.tune import tune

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
        print(f"fovea {fovea.build_info().version}" if version else context.get_help())
        raise typer.Exit


for command in (demo, generate, run, capture, bench, tune, info):
    description = options.declare(command)
    # The whole first sentence, which would otherwise be cut to one line.
    summary = description.removesuffix(".").partition(". ")[0]
    app.command(cls=Command, help=description, short_help=f"{summary}.")(command)
