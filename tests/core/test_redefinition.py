"""`of.declare`, and declaring an op or its rule again, as a notebook does."""

import numpy as np
import pytest
from declaring import forgetting_new_ops

import opframe as of
from opframe import ops

SCALE = """
    Scale:
      types: {T: float}
      inputs: {X: "T[N]"}
      outputs: {Y: T}
      attrs: {by: {type: float, default: %s}%s}
    """
X = np.float32([1, 2])


@pytest.fixture(autouse=True)
def clean_catalog():
    with forgetting_new_ops():
        yield


def compiled_with_gradient():
    net = of.Net()
    net.output("y", y := ops.Scale(x := net.input("x", ("N",))))
    net.output("dx", of.grad(ops.ReduceSum(y), x))
    run = of.compile(net)
    return lambda: [result.tolist() for result in run({"x": X}).values()]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_indented_text_declares_an_op_and_sizes_can_be_summed(newline):
    text = """
        Join:
          inputs: {X: "float32[*S]"}

          outputs: {Y: "float32[sum(S) + sum(1, 2)]"}
        """
    assert of.declare(text.replace("\n", newline)) == ["Join"]
    assert ops.Join(of.Net().input("x", ("N", 4))).shape == ("N + 7",)


def test_a_new_rule_and_a_new_declaration_reach_calls_nets_and_gradients():
    of.declare(SCALE % (2, ""))
    of.elementwise("Scale")(lambda X, *, by: X * by)
    scale, run = ops.Scale, compiled_with_gradient()
    assert (scale(X).tolist(), run()) == ([2, 4], [[2, 4], [2, 2]])
    of.elementwise("Scale")(lambda X, *, by: X * X * by)
    assert (scale(X).tolist(), run()) == ([2, 8], [[2, 8], [4, 8]])
    of.declare(SCALE % (3, ", shift: {type: float, default: 10}"))
    assert scale(X).tolist() == [3, 12]
    of.elementwise("Scale")(lambda X, *, by, shift: X * by + shift)
    assert (scale(X).tolist(), run()) == ([13, 16], [[12, 14], [2, 2]])  # the net keeps the `by` that it was given


def test_a_rule_after_a_new_declaration_drops_the_old_kernel_and_gradient():
    of.declare(SCALE % (2, ""))
    of.composition("Scale")(lambda X: -X)
    of.kernel("Scale")(lambda X, Y: Y.fill(7))
    of.gradient("Scale")(lambda op, dY, wanted: {"X": dY * 0})
    of.declare(SCALE % (2, ""))
    of.reference("Scale")(reference := lambda X, *, by: X * by)
    of.elementwise("Scale")(reference)
    assert compiled_with_gradient()() == [[2, 4], [2, 2]]
    assert of.schema.catalog.get("Scale").rules.reference is reference


def test_a_net_refuses_an_op_whose_result_has_changed_its_shape():
    of.declare(SCALE % (2, ""))
    of.indexed("Scale")(lambda X: X[i := of.indices(*X.shape)[0]].tensor(i))
    net = of.Net()
    net.output("y", ops.Scale(net.input("x", (2,))))
    (run := of.compile(net))({"x": X})
    of.indexed("Scale")(lambda X: X[i := of.indices(*X.shape)[0]].tensor(i, *of.indices(50)))
    with pytest.raises(of.GraphError, match=r"(?s)defined again.*\[2, 50\].*build the net again.*test_redefinition"):
        run({"x": X})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ops.yaml", "load_ops reads a file"),
        (None, "as a string"),
        ("", "declares no op"),
        ("\nA: {imputs: 1}", ":2: A"),
    ],
)
def test_bad_text_says_why(text, message):
    with pytest.raises(of.SchemaError, match=message):
        of.declare(text)
