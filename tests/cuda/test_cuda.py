"""The CUDA device without a card. Numba picks the simulator at import, so most checks run in another process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opframe.runtime.registry import kernels_for
from opframe.schema import catalog

HERE = Path(__file__).parent
needs_extra = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs the cuda extra")


def python(*arguments, simulated=False, **variables):
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(simulated)), "PYTHONPATH": path} | variables
    return subprocess.run([sys.executable, *arguments], cwd=HERE, env=environment, capture_output=True, text=True)


def check(*arguments, simulated):
    options = ["-p", "backend", "-p", "no:cacheprovider", *([] if simulated else ["--stand-in"])]
    done = python("-m", "pytest", "-q", *options, *arguments, simulated=simulated)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_built_in_op_has_a_kernel_or_a_composition():
    schemas = map(catalog.get, catalog.built_in)
    assert [s.name for s in schemas if not (s.view or s.rules.composition or kernels_for(s.name, "cuda"))] == []


@pytest.mark.parametrize(
    ("hidden", "message"),
    [("numba_cuda", "needs the 'cuda' extra"), pytest.param("nothing", "GPU and its driver", marks=needs_extra)],
)
def test_without_the_extra_or_a_gpu_kernels_are_listed_and_compiling_says_why(hidden, message):
    script = f"""
import sys, opframe as of
from opframe.runtime.registry import kernels_for
sys.modules[{hidden!r}] = None
print(len(kernels_for("Conv", "cuda")))
of.compile(of.Net("any"), device="cuda")
"""
    done = python("-c", script, CUDA_VISIBLE_DEVICES="")
    assert int(done.stdout) > 0
    assert "DeviceError: the device 'cuda' needs" in done.stderr and message in done.stderr


@needs_extra
def test_on_the_simulator():
    check("check_ops.py", "check_loops.py", "check_device.py", "check_card.py", simulated=True)


@needs_extra
def test_on_the_stand_in():
    check("check_driver.py", "check_compiled.py", simulated=False)


@needs_extra
@pytest.mark.slow
def test_more_on_the_simulator():
    check("check_ops.py", "check_loops.py", "-m", "slow", simulated=True)


@needs_extra
@pytest.mark.slow
def test_the_battery_on_the_simulator():
    check("check_battery.py", "--battery-cases", "3", simulated=True)


@needs_extra
@pytest.mark.slow
def test_the_battery_on_the_cards_code():
    check("check_battery.py", "--battery-cases", "3", "--battery-work", "2000", simulated=False)


@needs_extra
@pytest.mark.slow
def test_the_cards_code_gives_the_right_results():
    check("check_ops.py", "check_loops.py", "check_device.py", "-m", "slow or not slow", simulated=False)


@needs_extra
@pytest.mark.slow
def test_every_variant_compiles():
    check("check_compiled.py", "-m", "slow", simulated=False)
