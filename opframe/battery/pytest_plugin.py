"""The battery under pytest, as one test for each op and property.

    @pytest.mark.opframe("TemporalShift")
    def test_op(battery):
        battery()

Every pytest run imports this file, so the battery itself is imported only by a test that uses it.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opframe.battery.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opframe", "the battery of opframe's ops")
    group.addoption("--opframe-seeds", type=int, metavar="N", help="check each op with the seeds 0 to N - 1")
    group.addoption("--opframe-cases", type=int, metavar="N", help="cases for each op and seed")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "opframe(*ops, device, seeds, cases, strict): the ops for the `battery` fixture; by default, all"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (marker := metafunc.definition.get_closest_marker("opframe")) is None:
        return
    from opframe.battery.properties import PROPERTIES
    from opframe.schema import catalog

    names = [catalog.get(getattr(op, "__name__", op)).name for op in marker.args] or list(catalog.schemas)
    pairs = [(op, name) for op in names for name in PROPERTIES]
    metafunc.parametrize("battery", pairs, ids=[f"{op}-{name.replace(' ', '_')}" for op, name in pairs], indirect=True)


@pytest.fixture(scope="session")
def _opframe_reports() -> Iterator[Callable[..., "Report"]]:
    """An op's properties share their cases, so the first of its tests runs them all."""
    import functools

    from opframe.battery.checking import examine
    from opframe.battery.worker import Worker
    from opframe.schema import catalog

    worker = Worker()
    yield functools.cache(lambda op, device, seed, cases: examine(catalog.get(op), device, seed, cases, worker=worker))
    worker.close()


@pytest.fixture
def battery(request: pytest.FixtureRequest, _opframe_reports: Callable[..., "Report"]) -> Callable[[], None]:
    """Call it to check one property of one op. What could not be checked is a skip, or with `strict` a failure."""
    from opframe.battery.report import FAILED, PASSED, UNCHECKED
    from opframe.errors import suggestion

    if (marker := request.node.get_closest_marker("opframe")) is None:
        pytest.fail("the battery fixture needs @pytest.mark.opframe(*ops) on its test", pytrace=False)
    options: dict[str, Any] = {"device": None, "seeds": 1, "cases": None, "strict": False}
    for unknown in marker.kwargs.keys() - options.keys():
        pytest.fail(f"pytest.mark.opframe has no option {unknown!r}{suggestion(unknown, options)}", pytrace=False)
    options |= marker.kwargs
    seeds, cases = (request.config.getoption(f"opframe_{key}") or options[key] for key in ("seeds", "cases"))
    op, name = request.param

    def check() -> None:
        reports = [_opframe_reports(op, options["device"], seed, cases) for seed in range(seeds)]
        outcomes = [outcome for report in reports for outcome in report.outcomes if outcome.property == name]
        first = {outcome.status: outcome for outcome in reversed(outcomes)}
        if failure := first.get(FAILED) or (options["strict"] and first.get(UNCHECKED)):
            pytest.fail(f"{op}\n{failure}", pytrace=False)
        if UNCHECKED in first or PASSED not in first:
            outcome = first.get(UNCHECKED) or outcomes[0]
            pytest.skip(f"{outcome.status}: {outcome.detail}")

    return check
