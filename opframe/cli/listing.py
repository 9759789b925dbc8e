"""`opframe list` and `opframe show`: what is declared, and what serves it."""

from typing import Annotated

import typer

from opframe.cli.output import print_table, say
from opframe.cli.plugins import Plugins, load_plugins
from opframe.ops.describing import call_text, docstring, facts, gradient_kind
from opframe.runtime.devices import DEVICES, KERNEL_PACKAGE
from opframe.runtime.reference import has_reference
from opframe.runtime.registry import Kernel, kernels_for
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema


def list_ops(plugin: Plugins = None) -> None:
    """List the ops, with their devices, orders and gradients."""
    catalog.load_installed_plugins()
    load_plugins(plugin)
    rows = [
        (name, *(_served_by(schema, device) for device in DEVICES), _orders(schema), gradient_kind(schema))
        for name, schema in sorted(catalog.schemas.items())
    ]
    print_table(("op", *DEVICES, "orders", "gradient"), rows)


def show(op: Annotated[str, typer.Argument(metavar="OP", help="The op's name.")], plugin: Plugins = None) -> None:
    """Print one op's schema, and its kernels."""
    catalog.load_installed_plugins()
    load_plugins(plugin)
    schema = catalog.get(op)
    kernels = [_kernel_text(schema, kernel) for device in DEVICES for kernel in kernels_for(schema.key, device)]
    others = [f"{device}: {way}" for device in DEVICES if (way := _served_by(schema, device)) not in ("kernel", "rule")]
    say(f"{call_text(schema)}\n\n{docstring(schema)}")
    for title, lines in {**facts(schema), "Runs on": kernels + others, "Declared at": [schema.source]}.items():
        say("\n    ".join([f"\n{title}:", *lines]))


def _served_by(schema: OpSchema, device: str) -> str:
    if schema.view:
        return "view"
    if kernels := kernels_for(schema.key, device):
        return "rule" if schema.rules.indexed and kernels[0].is_generic else "kernel"
    if schema.rules.composition:
        return "composition"
    return "reference" if device == "cpu" and has_reference(schema) else "missing"


def _orders(schema: OpSchema) -> str:
    return "NCHW, NHWC" if schema.ordered else ""


def _kernel_text(schema: OpSchema, kernel: Kernel) -> str:
    if kernel.is_generic:
        return f"{kernel.device}: generated from its {'indexed' if schema.rules.indexed else 'pointwise'} rule"
    limits = [*([kernel.order] if kernel.order else []), *(dtype.name for dtype in kernel.dtypes or ())]
    return f"{kernel.device}: {kernel.name.removeprefix(f'{KERNEL_PACKAGE}.')}" + (
        f" ({', '.join(limits)})" if limits else ""
    )
