"""Mistakes in a rule, and places outside a tensor."""

import inspect
import math

import numpy as np
import pytest
from declaring import declared
from loops import wrong_rules
from loops.comparing import assert_like_the_interpreter, backward, interpreted, typed_call
from loops.defining import defined, gradients, in_a_net

import opframe as of
from opframe import ops
from opframe.loops import nodes
from opframe.loops.rules import loop_of
from opframe.schema import catalog
from opframe.schema.size import substitute

X = np.float32([[1, 2, 3], [6, 5, 4]])

MISTAKES = {
    "the index column, which is left over": lambda X, row, column: X[row, column].tensor(row),
    "X has 2 axes, but is given 1 places": lambda X, row, column: X[row],
    "no slices": lambda X, row, column: X[row, :],
    "needs an integer on axis 1": lambda X, row, column: X[row, column / 2],
    "cannot branch": lambda X, row, column: max(X[row, column], 0),
    "cannot branch on a value or a size": lambda X, row, column: 1 if X.shape[0] > 1 else 0,
    "not those of math": lambda X, row, column: math.exp(X[row, column]),
    "Python cannot count to it": lambda X, row, column: range(X.shape[0]),
    "uses the whole tensor X": lambda X, row, column: X * 2,
    "index it first": lambda X, row, column: np.exp(X),
    "uses the whole tensor": lambda X, row, column: X[row, column] + X,
    "single elements": lambda X, row, column: X.sum(row),
    "takes indices as of.indices gave them": lambda X, row, column: X[row, column].sum(0),
    "needs the indices to reduce over": lambda X, row, column: X[row, column].sum(),
    "as in v.sum": lambda X, row, column: np.sum(X[row, column]),
    "one index twice": lambda X, row, column: X[row, row].tensor(row, row),
    "takes sizes": lambda X, row, column: of.indices(X.shape[0] / 2),
    "but is given an index": lambda X, row, column: of.indices(row),
    "a table of numbers must be an input": lambda X, row, column: X[row, column] * np.ones(3),
    "look it up in a list": lambda X, row, column: [1, 2][row],
    "cannot combine by 'mean'": lambda X, row, column: of.scatter(1, row, 2, combine="mean"),
    "has 2 axes, but is given 1": lambda X, row, column: of.scatter(1, row, X.shape),
    "does not depend on its index row": lambda X, row, column: of.scan(lambda h: h, row, X[row, 0]),
    "a state like `initial`": lambda X, row, column: of.scan(lambda h: (h, h), row),
    "depends on the state": lambda X, row, column: of.scan(lambda h: h.tensor(row)[row], row),
    "only pointwise ops": lambda X, row, column: ops.Softmax(X[row, column]),
    "cannot be indexed": lambda X, row, column: X[row, column][0],
    "raised ZeroDivisionError": lambda X, row, column: 1 // 0,
    "uses the whole tensor X float32": lambda X, row, column: np.where(X == 0, 1, X[row, column]),
    "but uses the whole tensor X": lambda X, row, column: X[row, column] != X,
    "elements, but uses the whole": lambda X, row, column: X // 2,
    "with `is None`": lambda X, row, column: X or 0,
    "a condition and two values": lambda X, row, column: np.where(row > 0, X[row, column]),
    "as in (i,) = of.indices(n)": lambda X, row, column: X[of.indices(2), column],
    "as in *X.shape": lambda X, row, column: of.indices(X.shape),
    "has no exp; write np.exp(v)": lambda X, row, column: X[row, column].exp(),
    "multiply and sum": lambda X, row, column: X[row, 0] @ X[0, column],
    "with where= needs out=": lambda X, row, column: np.sqrt(X[row, column], where=row > 0),
    "real numbers, but uses None": lambda X, row, column: X[row, column] + None,
    f"compares int64 with {2**63}": lambda X, row, column: row < 2**63,
    "does not fit 64 bits": lambda X, row, column: row * 10**30,
    "cannot compute in complex128": lambda X, row, column: X[row, column].astype(complex),
    "cannot compute in float16": lambda X, row, column: X[row, column].astype("float16").sum(row),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_told_at_the_authors_line(words):
    mistake = MISTAKES[words]
    with defined(lambda X: mistake(X, *of.indices(*X.shape))) as op, pytest.raises(of.Error) as caught:
        op(X)
    assert words in str(caught.value) and str(caught.value).startswith("Rule")
    assert f"test_refusals.py:{inspect.getsourcelines(mistake)[1]}" in str(caught.value)


def test_an_index_that_is_left_over_in_the_result_is_named():
    def rule(X):
        row, column = of.indices(*X.shape)
        return X[row, column].sum(row)

    with defined(rule) as op, pytest.raises(of.Error, match=r"(?s)must return tensors.*test_refusals\.py"):
        op(X)


def test_a_rule_cannot_use_what_is_not_of_its_call():
    kept = []

    def keeping(X):
        kept.append(X[0, 0])
        return kept[0]

    with defined(keeping) as op:
        assert op(X) == 1
        with pytest.raises(of.SchemaError, match="kept from another rule or another call"):
            op(X.astype(np.float64))
    with defined(lambda X: X[of.Size("M"), 0]) as op, pytest.raises(of.SchemaError, match="the size M, which comes"):
        op(X)


def is_huge(schema, inputs):
    """A slip such as `2**31` can give a valid rule that would fill the machine's memory."""
    loop, sizes = loop_of(schema, typed_call(schema, inputs, {}))
    steps = nodes.walk([*loop.outputs, *(root for check in loop.checks for root in check.roots)])
    lengths = [size for step in steps if nodes.is_tensor(step) for size in step.shape]
    lengths += [step.extent for step in steps if step.op == "Index"]
    return max(substitute(tuple(lengths), sizes), default=0) > 1000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("seeds", "compiles"), [(range(300), False), pytest.param(range(300, 900), True, marks=pytest.mark.slow)]
)
def test_a_mistyped_rule_is_refused_or_runs(seeds, compiles):
    run, refused = assert_like_the_interpreter if compiles else interpreted, 0
    for seed in seeds:
        text, rng = wrong_rules.source(seed), np.random.default_rng(seed)
        with declared(wrong_rules.SCHEMA):
            of.indexed("WrongRule")(wrong_rules.rule_of(text))
            schema, inputs = catalog.get("WrongRule"), wrong_rules.inputs(rng)
            try:
                if is_huge(schema, inputs):
                    continue
                run(schema, inputs, {})
                run(*backward(schema, inputs, {}, rng), {})
            except of.Error as error:
                assert str(error).startswith("WrongRule"), text
                refused += 1
    assert 0.7 < refused / len(seeds) < 0.95


def test_the_rule_must_agree_with_its_schema():
    with defined(lambda X: X, outputs="{Y: 'T[5]'}") as op, pytest.raises(of.Error, match="where the schema says"):
        op(X)
    with defined(lambda X: (X, X)) as op, pytest.raises(of.Error, match="2 results, for 1 outputs"):
        op(X)


def test_the_language_works_only_inside_a_rule():
    with pytest.raises(of.Error, match=r"only inside a rule of of\.indexed"):
        of.indices(3)


OUTSIDE = {
    "reads axis 1 of X at 3": lambda X, ids, i: X[0, i + 1],
    "reads axis 1 of X at -1": lambda X, ids, i: X[0, i - 1],
    "reads axis 0 of X at -1": lambda X, ids, i: X[-1, i],
    "reads axis 0 of X at 2": lambda X, ids, i: X[ids[i], i],
    "reads axis 1 of X at 4": lambda X, ids, i: X[0, i * i],
    f"reads axis 1 of X at {2**63 - 1}": lambda X, ids, i: X[0, (X[0, i] * 1e30).astype(int)],
    "reads axis 0 of a tensor at 3": lambda X, ids, i: X[0, i].tensor(i)[ids[i] + 1],
    "reads axis 1 of X at 6": lambda X, ids, i: of.scan(lambda h: (h[0] + 3, X[0, h[0]]), i, (0, 0))[1],
    "scatters into axis 0 of a tensor at 3": lambda X, ids, i: of.scatter(X[0, i], ids[i] + 1, 3)[i],
    "scatters into axis 0 of a tensor at -2": lambda X, ids, i: of.scatter(X[0, i], -i, 3, "max")[i],
}


@pytest.mark.parametrize("words", OUTSIDE)
def test_a_place_outside_is_refused_before_anything_is_written(words):
    def rule(X, ids):
        (i,) = of.indices(X.shape[1])
        return OUTSIDE[words](X, ids, i).tensor(i)

    ids, out = np.int64([0, 2, 1]), np.full(3, 9, np.float32)
    with defined(rule) as op:
        for run in (lambda: op(X, ids, out=out), lambda: in_a_net(op, X, ids), lambda: gradients(op, X, ids)):
            with pytest.raises(of.ShapeError, match=rf"(?s)Rule.*{words},.*test_refusals\.py"):
                run()
    assert out.tolist() == [9] * 3


def test_each_call_checks_its_own_data():
    def rule(X, ids):
        k, j = of.indices(*ids.shape, X.shape[1])
        return X[ids[k], j].tensor(k, j)

    with defined(rule) as op:
        for _ in range(3):
            assert op(X, np.int64([1])).tolist() == [[6, 5, 4]]
            with pytest.raises(of.ShapeError):
                op(X, np.int64([-(2**63)]))
        assert op(X[:0], np.int64([])).shape == (0, 3)


def test_a_negative_size_is_refused():
    def rule(X):
        (i,) = of.indices(X.shape[0] - 3)
        return X[i, 0].tensor(i)

    with defined(rule) as op:
        for run in (op, lambda x: in_a_net(op, x)):
            with pytest.raises(of.ShapeError, match="-1"):
                run(X)
