"""The battery on an op whose data decide a size."""

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.battery import checking
from opframe.cli.bench_op import bench_op
from opframe.schema import catalog

POSITIVE = """
Positive:
  types: {T: float}
  inputs: {X: "T[R]"}
  outputs: {Y: "T[2, K]", keep: "int64[K]"}
  require: K <= R
"""


def define(flaw):
    @of.reference("Positive")
    def reference(X):
        keep = np.flatnonzero(X > 0)
        keep = np.tile(keep, 3) if flaw == "reference past the bound" else keep
        return np.stack([X[keep], 2 * X[keep]]), keep[1:] if flaw == "reference with two sizes" else keep

    @of.kernel("Positive")
    def kernel(X, Y, keep):
        places = np.flatnonzero(X > 0)
        count = len(places)
        keep[:count], Y[0, :count] = places, X[places]
        if flaw == "packed rows":
            Y.reshape(-1)[count : 2 * count] = 2 * X[places]
        else:
            Y[1, :count] = 2 * X[places]
        wrong = {"one too few": max(count - 1, 0), "the bound": len(X), "past the bound": len(X) + 1, "no count": None}
        return (wrong | {"two counts": (count, count)}).get(flaw, count)

    @of.gradient("Positive")
    def gradient(op, dY, dkeep, wanted):
        weights = np.array([[1], [1 if flaw == "gradient" else 2]], dY.dtype)
        return {"X": ops.GatherGradient(ops.ReduceSum(dY * weights, axes=0, keepdims=False), op.outputs[1], *op.inputs)}


def test_a_right_op_passes_and_is_timed(capsys):
    with declared(POSITIVE):
        define(None)
        report = of.check("Positive", device="cpu", cases=15, strict=True)
        bench_op(catalog.get("Positive"), {"X": (100,)}, {})
    passed = {outcome.property for outcome in report.outcomes if outcome.status == "passed"}
    assert passed >= {"shapes", "memory", "kernels", "calls", "layouts", "refusals", "gradient", "second gradient"}
    assert "kernel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flaw", "caught_by", "words"),
    [
        ("reference past the bound", "shapes", "the reference must give K, from 0 to"),
        ("reference with two sizes", "shapes", "the reference gives Y as"),
        ("packed rows", "memory", "elements of Y unwritten"),
        ("the bound", "memory", "elements of Y unwritten"),
        ("past the bound", "memory", "must give K, from 0 to"),
        ("no count", "memory", "but gives None"),
        ("two counts", "memory", "must return K"),
        ("one too few", "kernels", "Y has the shape"),
        ("gradient", "gradient", "finite differences"),
    ],
)
def test_a_wrong_op_is_caught(flaw, caught_by, words):
    with declared(POSITIVE):
        define(flaw)
        first, *_ = checking.examine(catalog.get("Positive"), "cpu", cases=6).failures
    assert first.property == caught_by and words in str(first)
