import inspect
import re
import textwrap

import numpy as np
import pytest
from declaring import declared
from hypothesis import given
from hypothesis import strategies as st

import opframe as of
from opframe import ops
from opframe.schema import catalog, document

CLEAN = """\
Scale:
  doc: Multiply.
  types: {T: float}
  inputs:
    X: T[N, C, *S]
  outputs:
    Y: T[N, C * 2, *S]
  ordered: [X, Y]
  attrs:
    factor: {type: float, default: 1e-5, min: 0}
    on: {type: string, default: no}
  require:
    - C % 2 == 0
  gradient:
    X: dY * factor
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("# café\n---\n" + CLEAN.replace("\n", "  # why\n\n") + "...\n").encode(),
        CLEAN.replace("  ", "    ").rstrip().encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "comments", "wide"],
)
def test_a_file_as_people_save_it(saved):
    with declared(saved):
        assert str(inspect.signature(ops.Scale)).startswith("(X, /, *, factor=1e-05, on='no', order='NCHW', out=None")
        assert "Multiply." in ops.Scale.__doc__ and "C % 2 == 0" in ops.Scale.__doc__
        assert ops.Scale(of.Net().input("x", ("N", 5, 4)), order="NHWC").shape == (of.Size("N"), 5, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  require:", "  requires:", r":12: Scale: .*'requires'; did you mean 'require'"),
        ("    on:", "    factor:", r":11: 'factor' is named twice, here and on line 10"),
        ("    X: T[N, C, *S]", "\tX: T[N, C, *S]", r":5: .*tab"),
        ("C * 2", "D", r":7: Scale: .*uses D, which no input or attribute binds"),
        ("C % 2 == 0", "C / 2 == 0", r":13: Scale: .*write //"),
        ("C % 2 == 0", "open('f')", r":13: Scale: .*only functions"),
        ("default: 1e-5", "default: -1", r":10: Scale: needs factor >= 0"),
        ("default: 1e-5", "default: big", r":10: Scale: .*must be a number"),
        ("{T: float}", "{T: flaot}", r":3: Scale: .*did you mean 'float'"),
        ("[X, Y]", "[X, Z]", r":8: Scale: ordered names 'Z'"),
        ("dY * factor", "dZ * factor", r":15: Scale: .*uses dZ"),
        ("    on:", "    out:", r":11: Scale: an attribute cannot be called 'out'"),
        ("Scale:", "```yaml\nScale:", r":1: .*Markdown fence"),
        ("X: T[N, C, *S]", "X:\xa0T[N, C, *S]", r":4: Scale: inputs must be a mapping .*X:\\xa0T"),
        pytest.param(CLEAN, "# nothing\n", " declares no op", id="empty"),
        ("  gradient:", "Scale:\n  gradient:", r":14: 'Scale' is named twice"),
    ],
)
def test_a_fault_is_reported_with_file_line_and_op(old, new, message):
    with pytest.raises(of.SchemaError, match=r"my ops é\.yaml" + message), declared(CLEAN.replace(old, new)):
        pass
    assert not hasattr(ops, "Scale")


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 100_000,
        "a: &a0 [x, x]\n" + "".join(f"b{i}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
        "# " + "x" * (9 << 20),
        CLEAN.replace("C * 2", "C" + " + 1" * 4000),
        "a: &a " + "x" * (1 << 20) + "\nb: [" + "*a, " * 100 + "]",
    ],
    ids=["nesting", "aliases", "size", "expression", "aliases of a long text"],
)
def test_a_file_past_a_limit_is_refused(text):
    with pytest.raises(of.SchemaError, match=r"limit|maximum nesting|cannot read the expression"), declared(text):
        pass


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("{dY: T, <<: *first}", "dY: T, X: T, W: T"),
        ("{<<: *first, dY: T}", "X: T, W: T, dY: T"),
        ("{a: T, <<: [*first, *second], z: T}", "a: T, X: T, W: T, b: T, z: T"),
        ("{<<: *second, m: T, <<: *first}", "b: T, W: int8, m: T, X: T"),
        ("{<<: *first, X: bool}", "X: bool, W: T"),
        ("{W: bool, <<: *first}", "X: T, W: bool"),
    ],
)
def test_merged_keys_are_in_the_order_written(inputs, expected):
    text = f"""
    First: &op {{types: {{T: float}}, inputs: &first {{X: T, W: T}}, outputs: {{Y: "T[1]"}}}}
    Second: {{<<: *op, inputs: &second {{b: T, W: int8}}}}
    Merged: {{<<: *op, inputs: {inputs}}}
    """
    with declared(text):
        assert ", ".join(f"{operand.name}: {operand.text}" for operand in catalog.get("Merged").inputs) == expected


def test_many_merges_do_not_copy_what_is_merged_so_far(monkeypatch):
    copied = []

    class Counted(dict):
        def __or__(self, other):
            copied.append(len(other))
            return dict(self) | other

    fields = document.YamlNode.fields
    monkeypatch.setattr(document.YamlNode, "fields", lambda *arguments: Counted(fields(*arguments)))
    merges = "".join(f"    <<: {{a{i}: int}}\n" for i in range(3000))
    with declared(CLEAN.replace("  attrs:\n", "  attrs:\n" + merges)):
        assert list(catalog.get("Scale").attrs)[:3000] == [f"a{i}" for i in range(3000)]
    assert sum(copied) <= 3000


@pytest.mark.parametrize(
    ("start", "line", "refused_by"),
    [("", "- 1\n", 200_001), ("a: &a {" + "".join(f"k{i}: 1, " for i in range(5000)) + "}\nb:\n", "- <<: *a\n", 102)],
    ids=["a list", "merges of a large mapping"],
)
def test_reading_stops_at_the_line_that_passes_a_limit(start, line, refused_by):
    with pytest.raises(of.SchemaError, match="past the limit") as caught, declared((start + line * 800_000).encode()):
        pass
    assert int(re.search(r"yaml:(\d+):", str(caught.value))[1]) <= refused_by


PIECES = ["", "[", "]", "{", "}", ":", ",", "*", "&a", "*a", "-", "none", "T", "X", "1", "\n", " ", '"', "<<: ", "~"]
WORDS = textwrap.dedent(CLEAN).replace("\n", " \n ").split(" ")


@given(st.lists(st.tuples(st.integers(0, len(WORDS) - 1), st.sampled_from(PIECES + WORDS)), min_size=1, max_size=3))
def test_a_damaged_file_works_or_gives_an_error(edits):
    words = [dict(edits).get(index, word) for index, word in enumerate(WORDS)]
    try:
        with declared(" ".join(words).replace(" \n ", "\n").encode()) as names:
            for name in names:
                net = of.Net()
                x = net.input("x", (2, 4, "H"))
                y = net.add(name, [x])
                assert of.grad(y, x, seed=y).type == x.type
    except of.Error as error:
        assert str(error)


def test_an_op_with_only_a_reference_runs_in_both_orders():
    with declared(CLEAN):
        with pytest.raises(of.DeviceError, match="Scale has no kernel, composition or reference"):
            ops.Scale(np.ones((1, 2, 3)))
        with pytest.raises(of.SchemaError, match="takes 'facter', which is not an attribute; did you mean 'factor'"):
            of.reference("Scale")(lambda X, *, facter: X)
        of.reference("Scale")(lambda X, *, factor: np.concatenate([X, X * factor], 1))
        assert ops.Scale(np.array([[[1.0, 2]]]), factor=3, order="NHWC").tolist() == [[[1, 2, 3, 6]]]
