"""Where there is no fork, as on Windows and macOS, a fresh interpreter is sent the ops."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import opframe as of
from opframe import system
from opframe.battery import shipping, worker
from opframe.cli.plugins import load_plugins
from opframe.runtime import registry
from opframe.schema import catalog

DOUBLE = 'Twice: {types: {T: [float32]}, inputs: {X: "T[N]"}, outputs: {Y: "T[N]"}, gradient: none}'
CASE = {"inputs": [("float32", (3,))], "attrs": {}, "seed": 0}
SCRIPT = f"""
import numpy as np
import opframe as of
from opframe import system
from opframe.battery import worker

system.CAN_FORK, worker.CPU_SECONDS = False, 0.5
print("started")
of.declare({DOUBLE!r})
of.reference("Twice")(lambda X: 2 * X)


@of.kernel("Twice")
def kernel(X, Y):
    while fault == "hang":
        pass
    np.lib.stride_tricks.as_strided(X, (4,))[3]  # on the guard page


for fault in ("crash", "hang"):
    try:
        of.check("Twice", device="cpu", case={CASE!r})
    except of.Error as error:
        print(error.report.failures[0].detail)
"""


@pytest.fixture(autouse=True)
def no_fork(monkeypatch):
    """With a catalog and a registry of its own, apart from other tests' plugins."""
    registry.load_kernels("cpu")
    built_in = {place: [k for k in found if k.is_built_in] for place, found in registry._kernels.items()}
    with monkeypatch.context() as patch:
        patch.setattr(system, "CAN_FORK", False)
        patch.setattr(catalog, "schemas", dict(catalog.built_in))
        patch.setattr(registry, "_kernels", built_in)
        catalog.changed()
        yield
        catalog.changed()
    catalog.changed()


def test_a_script_with_no_guard_survives_a_crash_and_a_hang(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "-W", "error::RuntimeWarning", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    started, crash, hang = done.stdout.splitlines()
    assert started == "started" and "outside an array" in crash and hang.startswith("it hangs")


PLUGIN = """
import numba
import opframe as of
from opframe.ops import Add

of.declare('Scaled: {types: {T: float}, inputs: {X: "T[N]"}, outputs: {Y: "T[N]"}, attrs: {by: {type: int}}}')
Twice = of.ops.Twice
of.composition("Scaled")(lambda X, by: Add(Twice(X), of.ops.Neg(X)) * by)
of.reference("Scaled")(lambda X, by: X * by)


@of.kernel("Twice")
@numba.njit
def twice(X, Y):
    for i in range(len(X)):
        Y[i] = 2 * X[i]


@of.kernel("Neg")
def marked(X, Y):
    Y[...] = -X + 100
"""


def test_the_worker_gets_a_plugin_file_that_it_could_not_import(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "not a name.py").write_text(PLUGIN)
    of.declare(DOUBLE)
    load_plugins([file])
    apart, x = worker.Worker(), np.ones(1, "float32")

    def there(call):
        return apart.run(eval, f"__import__('opframe').ops.{call}.tolist()", {"x": x})

    try:
        assert [there(call) for call in ("Neg(x)", "Twice(x)", "Scaled(x, by=3)")] == [[99], [2], [303]]
        with pytest.raises(worker.Died, match=r"needs.* by"):
            there("Scaled(x)")
        assert apart.apart
    finally:
        apart.close()


def test_built_in_ops_are_not_sent():
    rules, _, _ = pickle.loads(shipping.pack()[1])
    assert not rules.keys() & catalog.built_in.keys()


def test_what_cannot_be_sent_is_checked_here_with_a_warning():
    lock = threading.Lock()

    def reference(X):
        with lock:
            return 2 * X

    of.declare(DOUBLE)
    of.reference("Twice")(reference)
    with pytest.warns(RuntimeWarning, match="cannot pickle"):
        assert not of.check("Twice", device="cpu", case=CASE).failures
