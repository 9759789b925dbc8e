"""`opframe check`: run the battery."""

import os
from typing import Annotated, NoReturn

import typer

from opframe.cli.output import say
from opframe.cli.plugins import Plugins, load_plugins
from opframe.errors import Error
from opframe.runtime import registry
from opframe.runtime.devices import DEVICES, check_device, get_device
from opframe.schema import catalog


def _leave(status: int, message: object) -> NoReturn:
    say(str(message), error=True)
    raise typer.Exit(status)


def _state() -> dict[str, object]:
    """By op, all that a plugin can add or change."""
    return {
        name: (schema, dict(vars(schema.rules)), [registry.registered(schema.key, device) for device in DEVICES])
        for name, schema in catalog.schemas.items()
    }


def check(
    ops: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="By default the plugins' ops, or else every op.")
    ] = None,
    plugin: Plugins = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. By default, every device at hand.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other cases.")] = 0,
    cases: Annotated[int | None, typer.Option(min=1, help="Cases for each op; 60 by default.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail for what could not be checked.")] = False,
) -> None:
    """Check ops against their schemas and references. Exits with 0, 1 for a failure, or 2 for a wrong call."""
    # The checks run in a forked process, which Numba's OpenMP layer does not survive.
    os.environ.setdefault("NUMBA_THREADING_LAYER", "forksafe")
    from opframe.battery.checking import examine
    from opframe.battery.worker import Worker

    paths = plugin or []
    try:
        check_device(device or "cpu")
    except Error as error:
        _leave(2, error)
    get_device("cpu")
    catalog.load_installed_plugins()
    before = _state()
    try:
        load_plugins(paths)
    except Error as error:
        _leave(1, error)
    touched = [name for name, state in _state().items() if not paths or state != before.get(name)]
    if not (names := ops or touched):
        _leave(2, "the plugins define no op; name the ops to check")
    try:
        schemas = [catalog.get(name) for name in dict.fromkeys(names)]
    except Error as error:
        _leave(2, error)
    worker, reports = Worker(), []
    try:
        for schema in schemas:
            reports.append(examine(schema, device, seed, cases, [str(path.resolve()) for path in paths], worker=worker))
            say(str(reports[-1]))
    finally:
        worker.close()
    failed = [report.op for report in reports if report.fails(strict)]
    if len(reports) > 1:
        partly = sum(bool(report.unchecked) and not report.fails(strict) for report in reports)
        listed = f": {', '.join(failed)}" if failed else ""
        whole = len(reports) - len(failed) - partly
        say(f"\nOf {len(reports)} ops, {whole} passed, {partly} were checked in part, {len(failed)} failed{listed}")
    raise typer.Exit(1 if failed else 0)
