"""The `opframe` command. It exits with 0, with 1 for a failure, or with 2 for a wrong call."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import opframe
from opframe.cli import bench, check, gradcheck, listing, models, new
from opframe.cli.output import say
from opframe.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"opframe {opframe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Write, check and time tensor operators, and inspect and run models."""


_COMMANDS: dict[str, Callable[..., None]] = {
    "new": new.new,
    "check": check.check,
    "list": listing.list_ops,
    "show": listing.show,
    "bench": bench.bench,
    "shapes": models.shapes,
    "draw": models.draw,
    "run": models.run,
    "gradcheck": gradcheck.gradcheck,
    "convert": models.convert,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opframe")
    except Error as error:
        kind = next(base for base in type(error).__mro__ if base.__module__ == Error.__module__)
        say(f"{kind.__name__}: {error}", error=True)
        sys.exit(1)
    except OSError as error:
        say(f"Error: {error}", error=True)
        sys.exit(1)
