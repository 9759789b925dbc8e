"""The pytest plugin of the check_*.py files, which run in a process of their own.

They use the simulator if NUMBA_ENABLE_CUDASIM is set, the stand-in with --stand-in, and otherwise a card.
"""

import pytest

from opframe.runtime.devices import get_device
from opframe_kernels.cuda import compat


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="replace the CUDA driver")
    parser.addoption("--battery-cases", type=int, default=15)
    parser.addoption("--battery-work", type=int, help="a bound on the size of a case, which leaves out the long axes")
    parser.addoption("--battery-share", default="1/1", help="K/N: the Kth of N shares of the ops")


@pytest.fixture(scope="session", autouse=True)
def cuda(request):
    if request.config.getoption("--stand-in"):
        import stand_in

        stand_in.install()
    get_device("cuda")
    return compat.load()


@pytest.fixture
def scale():
    """Sizes that fill several tiles."""
    return 1 if compat.SIMULATED else 8
