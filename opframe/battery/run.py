"""One op's run on one device: its cases through its properties, and what that adds up to."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from opframe.battery import properties
from opframe.battery.case import Case, work_of
from opframe.battery.generation import along_each_axis, generate
from opframe.battery.properties import PROPERTIES, Verdict
from opframe.battery.report import FAILED, NOT_APPLICABLE, PASSED, UNCHECKED, Outcome, snippet
from opframe.battery.shrinking import shrink
from opframe.battery.styles import PAST_16_BITS, PAST_A_BLOCK, PAST_A_BLOCK_WITH_OPTIONS
from opframe.battery.worker import Died, Worker
from opframe.errors import DeviceError
from opframe.schema.declaration import OpSchema

SLOWEST_JOB = 1.0  # seconds of CPU; a larger case is left out, as when a reference loops in Python
_ALWAYS_AFFORDABLE = 2000  # elements
_SECONDS_PER_CASE = 0.04  # on average, for one property
_OVERHEAD = 0.03  # seconds of a job that do not grow with its case
_SHRINKS = {"fault": 80, "crash": 8}
# Once one of these has failed, the properties after it would only repeat the finding.
_FOUNDATIONS = ("shapes", "races", "memory", "kernels", "calls", "gradient")
_ON_LONG_AXES = ("shapes", "races", "memory", "kernels", "calls")
_FULL_RUN = 30  # cases; a shorter run gets only the first kind of long axis
_QUICK_JOB = 0.008  # seconds; even if its cost is quadratic, such a job takes 2 s on an axis 16 times as long


@dataclass
class _Tally:
    held: int = 0
    too_slow: int = 0
    largest_input: int = 0
    longest_axis: int = 0
    seconds: float = 0
    rates: list[float] = field(default_factory=list)  # the seconds for an element, job by job
    notes: dict[str, str] = field(default_factory=dict)  # the first message of each kind of verdict
    failure: Outcome | None = None

    def record(self, verdict: Verdict, case: Case, work: int, seconds: float) -> None:
        if verdict.kind == "holds":
            self.held += 1
            self.largest_input = max(self.largest_input, case.largest_input)
            self.longest_axis = max(self.longest_axis, case.longest_axis)
        if verdict.message:
            self.notes.setdefault(verdict.kind, verdict.message)
        if verdict.kind in ("holds", "unchecked"):
            self.seconds += seconds
            self.rates.append(max(seconds - _OVERHEAD, 0) / max(work, 1))


class Run:
    def __init__(
        self, schema: OpSchema, device: str, names: Sequence[str], worker: Worker, plugins: Sequence[str]
    ) -> None:
        self.schema, self.device, self.worker, self.plugins = schema, device, worker, plugins
        self.tallies = {name: _Tally() for name in names}
        self.open = list(names)
        self.kernels_run: set[str] = set()

    def sample(self, seed: int, count: int, most_work: int | None) -> list[Outcome]:
        schema, device = self.schema, self.device
        names = self.worker.run(properties.kernel_names, schema.key, device)
        if isinstance(names, DeviceError):
            return [Outcome(name, device, UNCHECKED, str(names)) for name in self.tallies]
        cases = list(itertools.islice(generate(schema, seed, most_work), count))
        if not cases:
            why = "no valid call was found from the schema; register an of.cases function"
            return [Outcome(name, device, UNCHECKED, why) for name in self.tallies]
        jobs = [(case, [n for n, about in PROPERTIES.items() if i % about.every == 0]) for i, case in enumerate(cases)]
        long = [] if most_work else along_each_axis(schema, PAST_A_BLOCK, seed)
        is_full = count >= _FULL_RUN and not most_work
        # A backward kernel with no reference of its own is checked only through the gradient.
        jobs += [(case, [*_ON_LONG_AXES, *["gradient"] * is_full]) for case in long]
        if is_full:
            jobs += [(case, [*_ON_LONG_AXES]) for case in along_each_axis(schema, PAST_A_BLOCK_WITH_OPTIONS, seed)]
        quick = []
        # The smallest come first: they fail most legibly, and tell how long the larger ones would take.
        for case, wanted in sorted(jobs, key=lambda job: work_of(schema, job[0].typed(schema))):
            seconds = self._try(case, wanted)
            if case in long:
                quick.append(max(seconds.get("shapes", math.inf), seconds.get("kernels", 0)) < _QUICK_JOB)
        for case in along_each_axis(schema, PAST_16_BITS, seed) if is_full and quick and all(quick) else ():
            self._try(case, _ON_LONG_AXES)
        for kernel in names if "memory" in self.open and not schema.view else ():
            if kernel not in self.kernels_run:
                if found := self.worker.run(properties.seek, schema.key, kernel, device, seed + 1, most_work):
                    self._try(found, list(PROPERTIES))
                if kernel not in self.kernels_run and "kernels" in self.tallies:
                    self.tallies["kernels"].notes.setdefault("unchecked", f"the kernel {kernel} took none of the calls")
        return self._outcomes()

    def replay(self, case: Case) -> list[Outcome]:
        self._try(case, list(PROPERTIES), shrinks=False)
        return self._outcomes()

    def _device_of(self, name: str) -> str:
        return self.device if PROPERTIES[name].by_device else "cpu"

    def _judge(self, name: str, case: Case) -> Verdict:
        try:
            verdict: Verdict = self.worker.run(properties.judge, self.schema.key, name, case, self._device_of(name))
        except Died as death:
            return Verdict(death.kind, str(death))
        return verdict

    def _try(self, case: Case, names: Sequence[str], shrinks: bool = True) -> dict[str, float]:
        """Gives the seconds that each property took, of those that ran to their end."""
        work, seconds = work_of(self.schema, case.typed(self.schema)), {}
        for name in names:
            tally = self.tallies.get(name)
            if tally is None or name not in self.open:
                continue
            # An op whose every call is large still has each property checked.
            if work > PROPERTIES[name].most_work and (tally.held or tally.notes):
                continue
            verdict = self._judge(name, case) if self._can_afford(name, work) else None
            # A reference is plain NumPy or Python: on a large case it is slow, rather than hung.
            if verdict is None or (name == "shapes" and verdict.kind == "hang" and work > _ALWAYS_AFFORDABLE):
                tally.too_slow += 1
                if name == "shapes":  # every property needs the reference
                    break
            elif name == "races" and verdict.kind in ("crash", "hang"):
                continue  # `memory` runs the same kernel next, and reports this if it is the kernel's doing
            elif verdict.kind in ("fault", "crash", "hang"):
                self._fail(name, case, verdict, shrinks)
            else:
                seconds[name] = self.worker.seconds
                tally.record(verdict, case, work, seconds[name])
                self.kernels_run.update(verdict.kernels)
        return seconds

    def _can_afford(self, name: str, work: int) -> bool:
        """Only code that loops in Python meets these limits."""
        tally, is_central = self.tallies[name], name in ("shapes", "memory", "kernels")
        if work <= _ALWAYS_AFFORDABLE // (1 if is_central else 8) or len(tally.rates) < 3 or self.device != "cpu":
            return True
        allowed = _SECONDS_PER_CASE * (3 if is_central else 1) * max(len(tally.rates), 60)
        return tally.seconds < allowed and work * statistics.median_low(tally.rates[-3:]) < SLOWEST_JOB

    def _fail(self, name: str, case: Case, verdict: Verdict, shrinks: bool) -> None:
        def fails(smaller: Case) -> bool:
            nonlocal verdict
            # The finding must be the same one, and not a fault that an earlier property would report.
            if name != "shapes" and self._judge("shapes", smaller).kind == "fault":
                return False
            if same := (found := self._judge(name, smaller)).kind == verdict.kind:
                verdict = found
            return same

        if shrinks and verdict.kind in _SHRINKS:
            case = shrink(self.schema, case, fails, _SHRINKS[verdict.kind])
        code = snippet(self.schema.name, case, self.device, self.plugins)
        self.tallies[name].failure = Outcome(
            name, self._device_of(name), FAILED, verdict.message, case.describe(self.schema), code
        )
        later = self.open[self.open.index(name) + 1 :]
        dropped = later if name in _FOUNDATIONS or verdict.kind != "fault" else []
        for other in dropped:
            self.tallies[other].notes["unchecked"] = f"left until `{name}` passes"
        self.open = [other for other in self.open if other != name and other not in dropped]

    def _outcomes(self) -> list[Outcome]:
        return [
            tally.failure or Outcome(name, self._device_of(name), *_summary(tally))
            for name, tally in self.tallies.items()
        ]


def _summary(tally: _Tally) -> tuple[str, str]:
    if "unchecked" in tally.notes:
        return UNCHECKED, tally.notes["unchecked"]
    if tally.held:
        slow = f"{tally.too_slow} large ones left out, as too slow" if tally.too_slow else ""
        count = f"{tally.held} case{'s' * (tally.held > 1)}"
        sizes = f"inputs up to size {tally.largest_input:,}, axes up to {tally.longest_axis:,}"
        return PASSED, "; ".join(filter(None, [count, sizes, slow, tally.notes.get("holds")]))
    if "not applicable" in tally.notes:
        return NOT_APPLICABLE, tally.notes["not applicable"]
    return UNCHECKED, tally.notes.get("undefined", "no case was suitable")
