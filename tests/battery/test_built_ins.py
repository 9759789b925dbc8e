"""Every built-in op goes through the battery. `--opframe-seeds` and `--opframe-cases` ask for more."""

import pytest

import opframe as of
from opframe.runtime.reference import has_reference
from opframe.runtime.registry import kernels_for
from opframe.schema import catalog
from opframe.schema.tensor import DTYPES

FLOAT = DTYPES["float32"]
BUILT_IN = [name for name in catalog.schemas if name in catalog.built_in]


@pytest.mark.opframe(*BUILT_IN, device="cpu", cases=5)
def test_sample(battery):
    battery()


@pytest.mark.slow
@pytest.mark.opframe(*BUILT_IN, device="cpu")
def test_in_full(battery):
    battery()


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_op_lacks_nothing(name):
    schema = catalog.get(name)
    rules = schema.rules
    assert has_reference(schema)
    assert schema.view or rules.composition or kernels_for(name, "cpu")
    # A fused backward op may stop at the first gradient: differentiating it is refused with a message that says so.
    lines = [line for other in catalog.schemas.values() for line in (other.gradient or {}).values() if line]
    is_backward = name.endswith("Gradient") and any(name in line.callees for line in lines)
    # So is differentiating through a quantized tensor, where `none` would give zeros in silence.
    ends = [schema.types.get(o.dtype) or [DTYPES.get(o.dtype, FLOAT)] for o in (schema.inputs[0], schema.outputs[0])]
    is_integer = any(all(dtype.kind in "iu" for dtype in dtypes) for dtypes in ends)
    is_written = schema.gradient is not None or rules.gradient or rules.composition or schema.has_loop
    assert is_written or is_backward or is_integer


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "seed"),
    [
        (
            "GridSampleGradient",
            [(4, 4, 4, 4), (4, 1, 1, 4), (4, 4, 4, 2)],
            {"mode": "cubic", "padding_mode": "reflection", "order": "NHWC"},
            1032765067,
        ),
        ("InstanceNormalization", [(22, 2, 2, 1), (2,), (2,)], {}, 318426081),
        ("InstanceNormalization", [(73, 1, 2, 3), (3,), (3,)], {"order": "NHWC"}, 1652236206),
        ("SpatialBNTrain", [(2, 129), *[(129,)] * 4], {}, 635955048),
    ],
)
def test_a_result_that_cancels_to_nearly_nothing_raises_no_alarm(name, shapes, attrs, seed):
    case = {"inputs": tuple(("float32", shape) for shape in shapes), "attrs": attrs, "seed": seed, "data": "normal"}
    statuses = {outcome.property: outcome.status for outcome in of.check(name, device="cpu", case=case).outcomes}
    assert statuses["calls"] == "passed" and (statuses["gradient"] == "passed" or name.endswith("Gradient"))
