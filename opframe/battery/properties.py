"""The list of properties, and the jobs that a worker does for a run."""

import itertools
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opframe.battery import facts, forward, gradients, overflow, races, refusals
from opframe.battery.case import Case
from opframe.battery.generation import generate
from opframe.battery.styles import EQUAL, LARGE, SMALL, TYPICAL, VECTOR
from opframe.battery.trial import Fault, NotApplicable, Refused, Remark, Trial, Unchecked, Undefined
from opframe.errors import DeviceError
from opframe.runtime.devices import get_device
from opframe.runtime.registry import kernels_for
from opframe.runtime.selection import Request, candidates, select
from opframe.schema import catalog
from opframe.schema.inference import at_bounds

_MOST_SOUGHT = 400
_SOUGHT_STYLES = (TYPICAL, EQUAL, TYPICAL, VECTOR, TYPICAL, SMALL, LARGE)


class Property(NamedTuple):
    test: Callable[[Trial], Sequence[str] | None]  # it may give the names of the kernels that it ran
    every: int = 1  # it takes one case in so many
    most_work: float = float("inf")
    by_device: bool = True  # if not, it is the same for every device, and is checked on the CPU
    variants: int = 0  # for how many variants in a round of cases it compiles a rule's gradient; 0 means all


# They run in this order. Each `every` is coprime with the cycles of the styles, dtypes and orders, to meet them all.
PROPERTIES = {
    "shapes": Property(forward.shapes, by_device=False),
    "rule": Property(forward.rule, by_device=False),
    "races": Property(races.races, by_device=False),  # before those that a race would fail by chance
    "memory": Property(forward.memory),
    "kernels": Property(forward.kernels),
    "calls": Property(forward.calls),
    "orders": Property(forward.orders, most_work=50_000),
    "facts": Property(facts.facts, most_work=50_000, by_device=False),
    "layouts": Property(forward.layouts, 7, 50_000),
    "repeats": Property(forward.repeats, 7),
    "extremes": Property(forward.extremes, most_work=12_000),
    "overflow": Property(overflow.overflow, 7, 50_000),
    "refusals": Property(refusals.refusals, 13, 50_000, by_device=False),
    "gradient": Property(gradients.gradient, most_work=50_000, by_device=False, variants=2),
    "second gradient": Property(gradients.second_gradient, most_work=3000, by_device=False, variants=1),
    "linearity": Property(gradients.linearity, 7, 50_000, by_device=False, variants=2),
}


class Verdict(NamedTuple):
    kind: str  # holds, fault, unchecked, undefined, refused, not applicable; or, from the run, crash and hang
    message: str = ""
    kernels: tuple[str, ...] = ()  # those that ran


_KINDS = {
    Fault: "fault",
    Unchecked: "unchecked",
    Undefined: "undefined",
    Refused: "refused",
    NotApplicable: "not applicable",
    Remark: "holds",
}
_latest: list[Trial] = []  # the properties of one case share its data and its reference's results


def _where(error: BaseException | None) -> str:
    """The innermost line of an exception's traceback that belongs to no installed library."""
    while error is not None and error.__cause__ is not None and isinstance(error, Fault):
        error = error.__cause__
    frames = [] if error is None or isinstance(error, Fault) else traceback.extract_tb(error.__traceback__)
    library = (os.path.dirname(os.path.dirname(np.__file__)), os.path.dirname(__file__))
    frames = [frame for frame in frames if not frame.filename.startswith(library)]
    return f"\nat {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def judge(key: str, name: str, case: Case, device: str, compiles_rule: bool = True) -> Verdict:
    verdict = _verdict(key, name, case, device, compiles_rule)
    # `races` cannot follow every parallel function, so a race may also show as a wrong result.
    if (
        verdict.kind == "fault"
        and name in ("memory", "kernels", "calls")
        and device == "cpu"
        and forward.numba_threads() > 1
    ):
        with forward.threads(1):
            if _verdict(key, name, case, device, compiles_rule).kind == "holds":
                return Verdict("fault", f"probably a data race, since it holds on one thread: {verdict.message}")
    return verdict


def _verdict(key: str, name: str, case: Case, device: str, compiles_rule: bool) -> Verdict:
    schema = catalog.by_key(key)
    if not _latest or (_latest[0].schema, _latest[0].case, _latest[0].device.name) != (schema, case, device):
        _latest[:] = [Trial(schema, case, device)]
    _latest[0].compiles_rule = compiles_rule
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return Verdict("holds", kernels=tuple(PROPERTIES[name].test(_latest[0]) or ()))
    except tuple(_KINDS) as ending:
        return Verdict(_KINDS[type(ending)], f"{ending}{_where(ending)}")


def forget() -> None:
    _latest.clear()


def kernel_names(key: str, device: str) -> list[str] | DeviceError:
    try:
        get_device(device)
    except DeviceError as error:
        return error
    return list(dict.fromkeys(kernel.name for kernel in kernels_for(key, device)))


def seek(key: str, kernel: str, device: str, seed: int, most_work: int | None) -> Case | None:
    """A case for a kernel that has declined all so far."""
    schema = catalog.by_key(key)
    for case in itertools.islice(generate(schema, seed, most_work, _SOUGHT_STYLES), _MOST_SOUGHT):
        request = Request(schema, at_bounds(schema, case.typed(schema)), device)
        named = [found for found in candidates(schema, request.typed, device) if found.name == kernel]
        try:
            if not case.is_empty and select(request, named):
                return case
        except Exception:  # checking the case reports it
            return case
    return None
