"""`of.check`, `opframe check` and the pytest plugin, as their users meet them."""

import itertools
import re
import subprocess
import sys

import pytest
from zoo import defined

import opframe as of
from opframe import ops
from opframe.battery.generation import generate
from opframe.schema import catalog

SCHEMAS = """
Flip:
  types: {T: float}
  inputs: {X: "T[N, L]"}
  outputs: {Y: "T[N, L]"}
Crash:
  types: {T: float}
  inputs: {X: "T[N]"}
  outputs: {Y: "T[N]"}
Mirror:
  types: {T: float}
  inputs: {X: "T[N, L]"}
  outputs: {Y: "T[N, L]"}
  gradient: {X: Mirror(dY)}
"""
PLUGIN = """
import ctypes
from pathlib import Path
import numba
import opframe as of

of.load_ops(Path(__file__).with_name("my ops.yaml"))
for op in ("Flip", "Crash", "Mirror"):
    of.reference(op)(lambda X: X[..., ::-1])

@of.kernel("Flip")
def flip(X, Y):
    Y[...] = X if X.shape[1] > 8 else X[:, ::-1]

@of.kernel("Crash")
def crash(X, Y):
    ctypes.string_at(0)

@of.kernel("Mirror", dtypes=["float32"])
def mirror(X, Y):
    mirror_rows(X.copy(), Y)

@numba.njit(parallel=True)
def mirror_rows(X, Y):
    for n in numba.prange(X.shape[0]):
        for i in range(X.shape[1]):
            Y[n, i] = X[n, -1 - i]
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "my ops.yaml").write_text(SCHEMAS)
    (tmp_path / "my_ops.py").write_text(PLUGIN)
    return tmp_path / "my_ops.py"


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    return done.returncode, done.stdout + done.stderr


def test_the_command_goes_on_after_a_crash_and_prints_a_small_case_that_reproduces(plugin):
    status, text = python("-m", "opframe", "check", "--plugin", plugin, "--cases", 15)
    assert status == 1
    assert "SIGSEGV" in text
    assert "in Flip(X: float32[1, 9])" in text or "in Flip(X: float64[1, 9])" in text
    assert text.rstrip().endswith("1 passed, 0 were checked in part, 2 failed: Flip, Crash")
    status, text = python("-c", re.search(r"^import opframe.*?^of\.check.*?$", text, re.M | re.S)[0])
    assert status == 1
    assert re.search(r"kernels +FAILED +the kernel .*flip", text)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["Tranpose"], 2, "did you mean 'Transpose'"),
        (["--plugin", "absent.py"], 2, "absent.py"),
        (["Reshape", "--device", "gpu"], 2, "no device 'gpu'"),
        (["--plugin", "bad.py"], 1, "no op 'Absent'"),
        (["--plugin", "bare.py", "--cases", "3"], 0, "no gradient is written for X"),
        (["--plugin", "bare.py", "--cases", "3", "--strict"], 1, "no gradient is written for X"),
    ],
)
def test_exit_statuses(tmp_path, arguments, status, said):
    (tmp_path / "bad.py").write_text("import opframe as of\nof.reference('Absent')")
    (tmp_path / "bare.yaml").write_text("Same: {inputs: {X: 'float32[N]'}, outputs: {Y: 'float32[N]'}}")
    (tmp_path / "bare.py").write_text(
        "import opframe as of\nof.load_ops('bare.yaml')\nof.reference('Same')(lambda X: X)"
    )
    found, text = python("-m", "opframe", "check", *arguments, cwd=tmp_path)
    assert (found, said in text) == (status, True), text


def test_a_prange_kernel_that_has_already_run_is_checked(plugin):
    script = "import my_ops, numpy, opframe as of; of.ops.Mirror(numpy.ones((9, 9), 'f'));"
    script += "print(of.check('Mirror', cases=3))"
    status, text = python("-c", script, cwd=plugin.parent)
    assert status == 0 and re.search("kernels +passed", text), text


def test_the_pytest_plugin_gives_a_test_for_each_op_and_property(plugin):
    test = "import pytest, my_ops\n@pytest.mark.opframe('Flip', cases=15)\ndef test_op(battery):\n    battery()"
    (plugin.parent / "test_mine.py").write_text(test)
    status, text = python("-m", "pytest", "-v", "-p", "no:hypothesispytest", "test_mine.py", cwd=plugin.parent)
    assert status == 1
    for line in ("[Flip-shapes] PASSED", "[Flip-kernels] FAILED", "[Flip-gradient] SKIPPED"):
        assert line in text


def test_what_is_not_checked_is_never_a_pass(tmp_path):
    with defined("LogRatio") as op:
        catalog.get(op).rules.reference = None
        report = of.check(getattr(ops, op), cases=4)
        assert {outcome.property for outcome in report.unchecked} == {"shapes", "kernels", "calls"}
        assert re.search("gradient +passed", str(report))
        with pytest.raises(of.Error, match="has no reference"):
            of.check(op, cases=4, strict=True)


@pytest.mark.parametrize("options", [{"seed": -1}, {"cases": 0}, {"device": "tpu"}, {"case": {"shape": 3}}])
def test_a_wrong_call_is_refused(options):
    with pytest.raises(of.Error, match=next(iter(options))):
        of.check("Relu", **options)


def test_cases_are_seeded_and_varied():
    def sample(seed):
        return list(itertools.islice(generate(catalog.get("Conv"), seed), 60))

    cases = sample(0)
    assert cases == sample(0) != sample(1)
    assert len({(case.inputs[0][0], case.attrs.get("order")) for case in cases}) == 4
    assert {len(case.inputs[0][1]) for case in cases} == {3, 4, 5}
    assert {case.inputs[2] is None for case in cases} == {case.is_empty for case in cases} == {True, False}
    assert sum(case.attrs.get("group", 1) > 1 for case in cases) > 20
    assert any(len(set(case.attrs.get("stride", ()))) > 1 for case in cases)
