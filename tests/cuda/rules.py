"""Calls of indexed rules and of their gradients, and their comparison with the interpreter."""

from typing import NamedTuple

import numpy as np
from calls import data

from benchmarks import vision_rules  # noqa: F401, as it declares the eight ops
from opframe.loops.gradients import Derivative, gradient_schema
from opframe.runtime.devices import get_device
from opframe.runtime.reference import run_interpreter
from opframe.runtime.selection import Request, select
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import infer
from opframe.schema.tensor import ArrayType, TensorType


class RuleCall(NamedTuple):
    schema: OpSchema
    inputs: list  # arrays or, for a call that is only planned, their types
    attrs: dict

    @property
    def typed(self):
        return infer(self.schema, [TensorType(x.shape, x.dtype) for x in self.inputs], self.attrs)

    def backward(self, make=data):
        """From every float output to every float input."""
        outputs = self.typed.outputs
        seeded, wanted = (tuple(k for k, x in enumerate(xs) if x.dtype.kind == "f") for xs in (outputs, self.inputs))
        schema = gradient_schema(self.schema, Derivative(len(self.inputs), seeded, wanted))
        seeds = [make(*outputs[k].shape, dtype=outputs[k].dtype) for k in seeded]
        return RuleCall(schema, [*self.inputs, *seeds], self.attrs)

    def planned(self, wanted=()):
        return select(Request(self.schema, self.typed, "cuda", wanted))

    def results(self, wanted=()):
        device, planned, types = get_device("cuda"), self.planned(wanted), self.typed.outputs
        pairs = zip(types, wanted or [True] * len(types))
        outputs = [device.empty(ArrayType(y.shape, y.dtype)) if is_wanted else None for y, is_wanted in pairs]
        extras = [device.empty(extra.type) for extra in planned.extras]
        planned.launch(*(device.adopt(x, "an input") for x in self.inputs), *outputs, *extras)
        return [None if y is None else device.to_host(y) for y in outputs]

    def assert_like_the_interpreter(self, wanted=()):
        for found, expected in zip(self.results(wanted), run_interpreter(self.schema, self.typed, self.inputs)):
            if found is not None and found.dtype.kind == "f":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(found, expected, 0, scale * (1e-4 if found.itemsize == 4 else 1e-10))
            elif found is not None:
                np.testing.assert_array_equal(found, expected)


def vision_calls(n):
    """`n` scales the sizes: 1 suits the simulator."""
    yield "Correlation", [data(2, 2 * n, 3, 4), data(2, 2 * n, 3, 4)], {"radius": 1}
    yield "DeformColumns", [data(1, 2 * n, 3, 2), data(1, 9, 2, 3, 2), data(1, 9, 3, 2)], {}
    yield "BoxPool", [data(2, 2 * n, 4, 3), 2 * np.abs(data(2, 1, 4))], {"size": 2, "samples": 2}
    yield "BilateralSlice", [data(1, 2 * n, 3, 2, 2), np.abs(data(1, 3, 4)) % 1], {}
    shapes = [(2, 4, 3 * n), (2, 4, 3 * n), (3 * n, 5), (2, 4, 5), (2, 4, 5)]
    yield "SelectiveScan", [np.tanh(data(*shape)) for shape in shapes], {}
    yield "SegmentSoftmax", [np.round(data(9 * n, 3)), np.arange(9 * n) ** 2 % 5], {"nodes": 6}
    yield "Splat", [data(2, 2 * n, 3, 4), data(2, 2, 3, 4)], {}
    yield "NearestDistance", [data(2, 3, 6), data(2, 11 * n, 6)], {}


VISION = [name for name, _, _ in vision_calls(1)]


def vision_call(name, scale):
    return next(RuleCall(catalog.get(op), inputs, attrs) for op, inputs, attrs in vision_calls(scale) if op == name)
