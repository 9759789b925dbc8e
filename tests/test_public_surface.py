"""What programs may rely on. A release adds to tests/data/public_surface.txt, and never takes from it."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

import opframe as of
from opframe.battery.report import Outcome, Report
from opframe.cli.main import app
from opframe.compiler.compiled import Compiled
from opframe.grad.checker import GradientReport
from opframe.graph.nodes import Op
from opframe.ops.describing import call_text
from opframe.runtime.call import Call
from opframe.runtime.context import Context
from opframe.schema import catalog, loader
from opframe.schema.attributes import LIST_KINDS, SCALAR_KINDS
from opframe.schema.window import Window

MODULES = ["opframe", "opframe.optim", *(f"opframe.interop.{name}" for name in ("mpi", "onnx", "torch"))]
HANDED_OUT = [Op, Compiled, Call, Context, Window, Report, Outcome, GradientReport]


def call_of(function):
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(plain))


def members_of(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in sorted({*vars(kind), *fields, *(dir(kind()) if kind is of.Net else ())}):
        if not name.startswith("_") or name == "__call__":
            member = getattr(kind, name, None)
            yield f"{kind.__name__}.{name}{call_of(member) if inspect.isroutine(member) else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            is_called = inspect.isfunction(value) or value in (of.Net, of.Size, of.TensorType, of.ConvGeometry)
            yield f"{module.__name__}.{name}{call_of(value) if is_called else ''}"
            yield from members_of(value) if inspect.isclass(value) else ()
    for kind in HANDED_OUT:
        yield from members_of(kind)
    for name in sorted(catalog.built_in):
        yield f"ops.{call_text(catalog.get(name))} -> {', '.join(y.name for y in catalog.get(name).outputs)}"
    yield from (f"ops.{name}{call_of(getattr(of.ops, name))}" for name in ("If", "Loop", "Scan"))
    fields = {"op": loader._OP_FIELDS, "input": loader._INPUT_FIELDS, "output": loader._OUTPUT_FIELDS}
    fields |= {"attribute": loader._ATTRIBUTE_FIELDS, "attribute type": [*SCALAR_KINDS, *LIST_KINDS]}
    for owner, names in fields.items():
        yield f"schema {owner}: {' '.join(sorted(names))}"
    for name, command in typer.main.get_command(app).commands.items():
        yield f"opframe {name}: {' '.join(option for parameter in command.params for option in parameter.opts)}"


def test_the_public_surface_changes_only_on_purpose():
    kept = (Path(__file__).parent / "data" / "public_surface.txt").read_text(encoding="utf-8")
    assert list(surface()) == kept.splitlines()
