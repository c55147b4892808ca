"""The `dien` command: a thin wrapper around `dien_ctr`."""

import sys
from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option, Typer

from dien_cli import evaluation, serving, training, versioning
from dien_core.progress import interface
from dien_ctr.errors import Error, translate_errors

app = Typer(
    help="Train DIEN on behaviour logs, and serve click-through rates from Redis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (training, serving, versioning, evaluation):
    for command in module.COMMANDS:
        app.command()(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"dien {version('dien-ctr')}")
        raise Exit


@app.callback()
def _add_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the release.")] = False,
) -> None: ...


def main() -> None:
    interface.is_cli = True
    try:
        translate_errors(app)()
    except Error as error:
        sys.exit(f"Error: {error.cli_message}")
    except OSError as error:
        sys.exit(f"Error: {error}")
