"""The properties of the battery that depend on the device, for every op."""

import pytest

from opframe.battery import properties
from opframe.battery.checking import SIMULATED_WORK
from opframe.battery.report import Report
from opframe.battery.run import Run
from opframe.battery.worker import Worker
from opframe.schema import catalog
from opframe_kernels.cuda import compat


def pytest_generate_tests(metafunc):
    share, shares = map(int, metafunc.config.getoption("--battery-share").split("/"))
    metafunc.parametrize("op", list(catalog.schemas)[share - 1 :: shares])


def test_battery(op, request):
    names = [name for name, about in properties.PROPERTIES.items() if about.by_device]
    run = Run(catalog.get(op), "cuda", names, Worker(apart=False), ())
    most_work = request.config.getoption("--battery-work") or (SIMULATED_WORK if compat.SIMULATED else None)
    outcomes = run.sample(0, request.config.getoption("--battery-cases"), most_work)
    properties.forget()
    report = Report(op, 0, tuple(outcomes))
    if report.fails(False) or not run.tallies["calls"].held:
        pytest.fail(str(report), pytrace=False)
