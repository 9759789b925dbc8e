"""Timing one call of an op on each of its CPU kernels, on its reference, and as a copy of as many bytes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from random import Random

import numpy as np

import opframe as of
from opframe.battery.case import Case, Input
from opframe.battery.data import inputs_of
from opframe.battery.generation import draw
from opframe.battery.guards import is_generated
from opframe.battery.loops import interpreted_elements, is_indexed
from opframe.battery.oracle import Arrays
from opframe.battery.styles import LARGE
from opframe.battery.trial import Fault, NotApplicable, Trial, Undefined, blamed
from opframe.cli.inputs import Given, shape_of, wrong_input
from opframe.cli.output import print_table, say
from opframe.compiler.prepared import Prepared
from opframe.compiler.profiling import best_seconds
from opframe.errors import suggestion
from opframe.ops import built_in
from opframe.runtime.devices import KERNEL_PACKAGE
from opframe.runtime.reference import has_reference, run_reference
from opframe.runtime.registry import kernels_for
from opframe.runtime.selection import Request, array_type, candidates, select
from opframe.schema import window
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import complete_attributes, flops
from opframe.schema.tensor import DTYPES

_STYLE = LARGE._replace(most_work=4_000_000, usual=0.9)
_MOST_DRAWS, _CHOICES = 200, 20
_COPY, _SERIAL_COPY, _REFERENCE = "copy", "serial copy", "reference"
_MOST_INTERPRETED = 1 << 27  # elements, all of which the interpreter keeps in memory


def bench_op(schema: OpSchema, shapes: Mapping[str, Given], attrs: dict[str, object]) -> None:
    if shapes:
        case = Case(_inputs(schema, shapes), attrs, seed=0)
        # The arrays of an op's own cases would not have these shapes.
        schema = dataclasses.replace(schema, rules=dataclasses.replace(schema.rules, cases=None))
    else:
        case = _large_case(schema, attrs)
    trial = Trial(schema, case, "cpu")
    say(f"{case.describe(schema)} on {of.get_num_threads()} threads\n")
    is_interpreted = is_indexed(schema) and not schema.rules.reference
    is_compared = not is_interpreted or interpreted_elements(schema, trial.typed) <= _MOST_INTERPRETED
    if not is_compared:
        say("The call is too large to run its rule in NumPy, so the results are not compared.\n")
    try:
        arrays = trial.arrays if is_compared else inputs_of(schema, case, trial.typed)
        contenders = _kernels(trial, arrays)
        for name, run in contenders.items():
            with blamed(name):
                results = as_tuple(run())
                if is_compared:
                    trial.expect(results, f"{name} differs from the reference")
    except (Fault, NotApplicable, Undefined) as error:
        raise of.Error(f"{schema.name} is not timed: {error}") from None
    except MemoryError as error:
        raise of.DeviceError(f"{schema.name} is not timed: {error}") from None
    if has_reference(schema) and is_compared:
        # A reference may return a view, which has yet to do the work.
        contenders[_REFERENCE] = lambda: [np.asarray(y, order="C") for y in run_reference(schema, trial.typed, arrays)]
    read = [tensor for operand, tensor in schema.by_input(trial.typed.inputs) if tensor and not operand.shape_only]
    written = results if schema.decides else trial.typed.outputs
    moved = sum(array_type(tensor).nbytes for tensor in (*read, *written))
    seconds = best_seconds(contenders | _copies(moved // 2))
    seconds[_COPY] = min(seconds[_COPY], seconds.pop(_SERIAL_COPY))
    _report(seconds, moved, flops(schema, trial.typed))


def _inputs(schema: OpSchema, shapes: Mapping[str, Given]) -> tuple[Input, ...]:
    """The tensors of a variadic input are any names that start with its own, as in Xs0 and Xs1."""
    last = schema.inputs[-1]
    names = [operand.name for operand in schema.inputs if not operand.variadic]
    names += [name for name in shapes if last.variadic and name.startswith(last.name) and name not in names]
    for name, value in shapes.items():
        if isinstance(value, np.ndarray) or not all(isinstance(size, int) for size in shape_of(value)):
            raise wrong_input("an op is timed on shapes of plain numbers, as in X=8x64x56x56")
        if name not in names:
            raise wrong_input(f"{schema.name} has no input {name!r}{suggestion(name, [o.name for o in schema.inputs])}")
    given = [(operand, shapes[name]) for operand, name in schema.by_input(names) if name in shapes]
    dtypes = _usual_dtypes(schema) | {o.dtype: value.dtype.name for o, value in given if hasattr(value, "dtype")}
    return tuple(
        (dtypes.get(operand.dtype, operand.dtype), shape_of(shapes[name])) if name in shapes else None  # type: ignore[misc]
        for operand, name in schema.by_input(names)
    )


def _usual_dtypes(schema: OpSchema) -> dict[str, str]:
    return {
        name: "float32" if DTYPES["float32"] in allowed else allowed[0].name for name, allowed in schema.types.items()
    }


def _large_case(schema: OpSchema, attrs: dict[str, object]) -> Case:
    """Of those that the battery draws and the given attributes suit, the most like a layer of a real net."""
    attrs = window.merge_aliases(attrs) if schema.window else attrs
    served = {kernel.order for kernel in kernels_for(schema.key, "cpu")}
    order = "NHWC" if attrs.get("order", "NHWC" if served == {"NHWC"} else "") == "NHWC" else "NCHW"
    rng, valid, refusal = Random(0), list[Case](), "the battery could draw none"
    for _ in range(_MOST_DRAWS):
        if len(valid) == _CHOICES or (drawn := draw(schema, _STYLE, _usual_dtypes(schema), order, rng)) is None:
            break
        case = drawn._replace(attrs=drawn.attrs | attrs)
        try:
            complete_attributes(schema, case.attrs)
        except of.ShapeError as error:  # no shape would mend that
            raise of.ShapeError(f"{schema.name} {error}") from None
        try:
            case.typed(schema)
            valid.append(case)
        except of.ShapeError as error:
            refusal = str(error)
    if not valid:
        raise of.ShapeError(f"no large call of {schema.name} was found; give one with --input and --attr\n  {refusal}")
    return max(valid, key=_likeness_to_a_layer)


def _likeness_to_a_layer(case: Case) -> tuple[bool, int]:
    shape = max((item[1] for item in case.inputs if item), key=math.prod)
    return len(shape) == 4, math.prod(shape) * min(shape[1:], default=1)


def _kernels(trial: Trial, arrays: Arrays) -> dict[str, Callable[[], object]]:
    """Each kernel that takes the call or, if none does, whatever else serves it."""
    schema, typed, device = trial.schema, trial.typed, trial.device
    request = Request(schema, typed, device.name)
    outputs = None if schema.decides else [device.empty(array_type(tensor)) for tensor in typed.outputs]
    runs: dict[str, Callable[[], object]] = {}
    for kernel in candidates(schema, typed, device.name):
        if select(request, [kernel]):
            name = "rule" if is_generated(schema, kernel) else kernel.name.removeprefix(f"{KERNEL_PACKAGE}.")
            runs[name] = functools.partial(
                Prepared(schema, arrays, trial.case.attrs, device.name, [kernel]), arrays, outputs
            )
    op = getattr(of.ops, schema.name)
    return runs or {f"ops.{schema.name}": lambda: op(*arrays, **trial.case.attrs, out=outputs)}


def _copies(size: int) -> dict[str, Callable[[], object]]:
    """A copy on one thread and a copy on all. The faster one stands for the machine's limit."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return {_SERIAL_COPY: lambda: np.copyto(target, source), _COPY: lambda: built_in.Identity(source, out=target)}


def _report(seconds: Mapping[str, float], moved: int, work: int) -> None:
    rows = [
        (
            name,
            f"{taken * 1e3:.4f}",
            f"{moved / taken / 1e9:.1f}",
            f"{work / taken / 1e9:.1f}" if work and name != _COPY else "",
            f"{seconds[_REFERENCE] / taken:.2f}×" if _REFERENCE in seconds else "",
            f"{seconds[_COPY] / taken:.0%}",
        )
        for name, taken in seconds.items()
    ]
    headings = ("", "ms", "GB/s", "GFLOP/s", "speed-up", "of copy")
    print_table(headings, rows, numeric=headings[1:])
