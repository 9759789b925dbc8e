"""The property that a call which breaks one rule of the schema is refused, and with an `of.Error`."""

import math
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
from ml_dtypes import finfo

from opframe.battery.case import Case, Input
from opframe.battery.data import drawn_inputs, limits
from opframe.battery.generation import draw
from opframe.battery.loops import has_written_kernel, refusal
from opframe.battery.oracle import Arrays
from opframe.battery.styles import SMALL
from opframe.battery.trial import Fault, Trial, blamed
from opframe.compiler import eager
from opframe.errors import Error
from opframe.graph.net import Net
from opframe.schema.attributes import LIST_KINDS, Attrs
from opframe.schema.tensor import DTYPES


def _with_input(case: Case, position: int, item: Input) -> Case:
    return case._replace(inputs=(*case.inputs[:position], item, *case.inputs[position + 1 :]))


def _invalid_calls(trial: Trial) -> Iterator[tuple[str, Case]]:
    schema, case = trial.schema, trial.case
    dtypes = {name: allowed[0].name for name, allowed in schema.types.items()}
    for requirement in schema.require:
        broken = draw(schema, SMALL, dtypes, case.attrs.get("order", "NCHW"), Random(case.seed), requirement)
        # A requirement on the sizes of an absent input does not apply.
        if broken and None not in broken.inputs:
            yield f"breaks {requirement}", broken
    for name, attribute in schema.attrs.items():
        ends = [end + step for end, step in ((attribute.minimum, -1), (attribute.maximum, 1)) if end is not None]
        for value in [*filter(math.isfinite, ends), *(["no such choice"] if attribute.choices else [])]:
            given = (value,) if attribute.kind in LIST_KINDS else value
            yield f"has {name} = {given!r}", case._replace(attrs=case.attrs | {name: given})
    for position, (operand, item) in enumerate(schema.by_input(case.inputs)):
        if item is None:
            continue
        allowed = schema.types.get(operand.dtype) or (DTYPES[operand.dtype],)
        for dtype in [name for name, other in DTYPES.items() if other not in allowed][:1]:
            yield f"has {operand.name} as {dtype}", _with_input(case, position, (dtype, item[1]))
        if operand.pattern is not None and not any(dimension.starred for dimension in operand.pattern):
            yield f"has an axis too many in {operand.name}", _with_input(case, position, (item[0], (*item[1], 1)))


def _nearby_calls(case: Case) -> Iterator[Case]:
    """Calls that may or may not be valid."""
    for position, item in enumerate(case.inputs):
        if item is not None:
            dtype, shape = item
            grown = [(*shape[:axis], size + 1, *shape[axis + 1 :]) for axis, size in enumerate(shape)]
            yield from (_with_input(case, position, (dtype, other)) for other in (*grown, shape[1:], (2, *shape)))


def _expect_refusal(trial: Trial, why: str, arrays: Arrays, attrs: Attrs, in_net: bool) -> None:
    key, net = trial.schema.key, Net()
    with blamed(f"a call that {why}"):
        try:
            if in_net:
                blobs = [None if x is None else net.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
                net._add(key, blobs, **attrs)
            else:
                eager.run(key, tuple(arrays), attrs, None, None)
        except Error:
            return
    raise Fault(f"a call that {why} is not refused")


def refusals(trial: Trial) -> None:
    schema = trial.schema
    arrays: list[Any]
    for why, case in _invalid_calls(trial):
        arrays = [item and np.broadcast_to(np.zeros((), item[0]), item[1]) for item in case.inputs]
        for in_net in (True, False):
            _expect_refusal(trial, f"{why}, {case.describe(schema)},", arrays, case.attrs, in_net)
    for case in _nearby_calls(trial.case):
        with blamed(f"in place of an of.ShapeError, inferring {case.describe(schema)}"):
            try:
                case.typed(schema)
            except Error:
                continue
    arrays = drawn_inputs(schema, trial.case, trial.typed)
    if refusal(schema, trial.typed, arrays) and not trial.gives_nothing and not has_written_kernel(schema, "cpu"):
        _expect_refusal(trial, "takes its rule outside a tensor", arrays, trial.case.attrs, in_net=False)
    for position, (operand, x) in enumerate(schema.by_input(trial.arrays)):
        if x is not None and x.size and operand.values and not operand.domain and x.dtype.kind != "b":
            low, high = limits(operand, trial.typed.known, x.dtype)
            room = np.iinfo(x.dtype) if x.dtype.kind in "iu" else finfo(x.dtype)
            for value in (low - 1, high + 1):
                if float(room.min) <= value <= float(room.max):
                    arrays = trial.arrays
                    arrays[position].flat[-1] = value
                    _expect_refusal(trial, f"has {value} in {operand.name}", arrays, trial.case.attrs, in_net=False)
