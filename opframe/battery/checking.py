"""`of.check`: an op's whole test battery, made from its schema."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opframe import system
from opframe.battery import properties
from opframe.battery.case import Case
from opframe.battery.data import KINDS
from opframe.battery.properties import PROPERTIES
from opframe.battery.report import FAILED, UNCHECKED, CheckError, Outcome, Report
from opframe.battery.run import Run
from opframe.battery.worker import Died, Worker
from opframe.errors import Error, SchemaError
from opframe.runtime import registry
from opframe.runtime.devices import DEVICES, check_device, get_device
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema

CASES = 60
# The simulator runs about a thousand threads a second.
SIMULATED_CASES, SIMULATED_BUILT_IN_CASES = 24, 6  # the built-in kernels have tiles, and so many more threads
SIMULATED_WORK = 300


def check(
    op: str | Callable[..., object],
    *,
    device: str | None = None,
    seed: int = 0,
    cases: int | None = None,
    strict: bool = False,
    case: Mapping[str, Any] | None = None,
) -> Report:
    """Run the battery on an op, given by its name or its function. Gives a report, or raises an `of.Error` with it.

    With no `device`, every device at hand is checked. `strict` also raises for what could not be checked.
    `case` runs the one call that a failure's snippet names.
    """
    report = examine(catalog.get(getattr(op, "__name__", op)), device, seed, cases, case=case)  # type: ignore[arg-type]
    if report.fails(strict):
        raise CheckError(report)
    return report


def examine(
    schema: OpSchema,
    device: str | None = None,
    seed: int = 0,
    cases: int | None = None,
    plugins: Sequence[str] = (),
    case: Mapping[str, Any] | None = None,
    worker: Worker | None = None,
) -> Report:
    """Do what `check` does, but give the report whatever it says.

    `plugins` are the files that a failure's snippet must load. One `worker` can serve many ops, if all of them are
    defined before it starts.
    """
    for name, value, least in (("seed", seed, 0), ("cases", CASES if cases is None else cases, 1)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise Error(f"check needs {name} to be an integer of {least} or more, but it is {value!r}")
    replayed = None if case is None else _parsed(schema, case)
    get_device("cpu")  # before the fork, so that every worker has it
    outcomes: list[Outcome] = []
    for turn, name in enumerate(DEVICES if device is None else [check_device(device)]):
        names = [key for key, about in PROPERTIES.items() if about.by_device or turn == 0]
        if name == "cuda" and not (_is_simulated() or system.has_gpu()):
            if device or schema.is_built_in or registry.registered(schema.key, name):
                why = "there is no GPU; NUMBA_ENABLE_CUDASIM=1 checks CUDA kernels on the simulator"
                outcomes.append(Outcome("kernels", name, UNCHECKED, why))
            continue
        is_simulated = name == "cuda" and _is_simulated()
        # Once a process has used the driver, its forked children cannot.
        apart = name == "cpu" or is_simulated or not system.is_loaded("libcuda.so.1")
        own = worker if worker and name == "cpu" else Worker(apart)
        run = Run(schema, name, names, own, plugins or _defining_files(schema))
        try:
            few = SIMULATED_BUILT_IN_CASES if schema.is_built_in else SIMULATED_CASES
            count = cases or (few if is_simulated else CASES)
            most_work = SIMULATED_WORK if is_simulated else None
            outcomes += run.replay(replayed) if replayed else run.sample(seed, count, most_work)
        except (SchemaError, Died) as error:
            outcomes.append(Outcome("shapes", name, FAILED, str(error)))
        except Exception as error:  # generating cases calls the op's shape rule
            if schema.rules.shape is None:
                raise
            outcomes.append(Outcome("shapes", name, FAILED, f"its shape rule raised {error!r}, not an of.ShapeError"))
        finally:
            properties.forget()
            if own is not worker or run.open != names:  # a faulty kernel may have damaged the process
                own.close()
    return Report(schema.name, seed, tuple(outcomes))


def _parsed(schema: OpSchema, given: Mapping[str, Any]) -> Case:
    try:
        case = Case(**given)
        case = case._replace(inputs=tuple(item and (item[0], tuple(item[1])) for item in case.inputs))
        KINDS.index(case.data)
    except (TypeError, ValueError, IndexError):
        raise Error(f"check needs case= as a failure's snippet gives it, but it is {given!r:.200}") from None
    case.typed(schema)
    return case


def _defining_files(schema: OpSchema) -> list[str]:
    """The module of the op's Python rule, if importing it is what registers the rule."""
    rules = schema.rules
    rule = rules.reference or rules.pointwise or rules.indexed or rules.composition
    scope = getattr(rule, "__globals__", {})
    on_import = scope.get("__name__") != "__main__" and "<locals>" not in getattr(rule, "__qualname__", "")
    return [scope["__file__"]] if on_import and "__file__" in scope and not schema.is_built_in else []


def _is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")
