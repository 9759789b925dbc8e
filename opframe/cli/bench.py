"""`opframe bench`: the command. What it times is imported only when it runs."""

import ast
import math
from pathlib import Path
from typing import Annotated

import typer

from opframe.cli.inputs import parse_inputs
from opframe.cli.opening import Init
from opframe.cli.plugins import Plugins, load_plugins
from opframe.schema import catalog

_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}


def bench(
    op: Annotated[str, typer.Argument(metavar="OP|MODEL", help="An op's name, or a model file.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=SHAPE[:DTYPE]", help="As in X=8x64x56x56. May be repeated."),
    ] = None,
    attrs: Annotated[
        list[str] | None, typer.Option("--attr", metavar="NAME=VALUE", help="As in axes=0,2,3,1. May be repeated.")
    ] = None,
    init: Init = None,
    plugin: Plugins = None,
) -> None:
    """Time an op's kernels against its reference and a copy, or each step of a model against the machine's peak."""
    from opframe.cli.bench_model import bench_model
    from opframe.cli.bench_op import bench_op

    load_plugins(plugin)
    if op.isidentifier():
        bench_op(catalog.get(op), parse_inputs(inputs), dict(map(_attribute, attrs or ())))
    elif attrs or not Path(op).is_file():
        raise typer.BadParameter("a model takes no --attr" if attrs else f"there is no file {op!r}")
    else:
        bench_model(Path(op), init, parse_inputs(inputs))


def _attribute(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"write a name and a value, as in group=4, but not {text!r}", param_hint="--attr")
    try:
        return name, _WORDS[value] if value in _WORDS else ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        return name, value  # a string, such as NHWC
