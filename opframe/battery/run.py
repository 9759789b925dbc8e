"""One op's run on one device: its cases through its properties, and what that adds up to."""

import itertools
import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from opframe.battery import properties
from opframe.battery.case import Case, work_of
from opframe.battery.generation import along_each_axis, generate, in_halves, why_none
from opframe.battery.loops import is_indexed
from opframe.battery.properties import PROPERTIES, Verdict
from opframe.battery.report import FAILED, NOT_APPLICABLE, PASSED, UNCHECKED, Outcome, snippet
from opframe.battery.shrinking import shrink
from opframe.battery.styles import PAST_16_BITS, PAST_A_BLOCK, PAST_A_BLOCK_WITH_OPTIONS
from opframe.battery.variants import (
    CASES_A_ROUND,
    VARIANTS_A_ROUND,
    Broadcasting,
    broadcasting_of,
    first_broadcastings,
    first_variants,
    variant_of,
)
from opframe.battery.worker import Died, Worker
from opframe.errors import DeviceError
from opframe.ops.describing import gradient_kind
from opframe.schema.declaration import OpSchema

SLOWEST_JOB = 1.0  # seconds of CPU; a larger case is left out, as when a reference loops in Python
_ALWAYS_AFFORDABLE = 2000  # elements
_SECONDS_PER_CASE = 0.04  # on average, for one property
_OVERHEAD = 0.03  # seconds of a job that do not grow with its case
_SHRINKS = {"fault": 80, "crash": 8}
# Once one of these has failed, the properties after it would only repeat the finding.
_FOUNDATIONS = ("shapes", "rule", "races", "memory", "kernels", "calls", "gradient")
_ON_LONG_AXES = ("shapes", "rule", "races", "memory", "kernels", "calls")
_IN_HALVES = ("shapes", "memory", "kernels", "calls", "extremes", "gradient")
_CASES_A_HALF = 15
_GROWTH = 3  # each case of a derived gradient is so much larger than the last, so that time is left for large ones
_FULL_RUN = 30  # cases; a shorter run gets only the first kind of long axis
_QUICK_JOB = 0.008  # seconds; even if its cost is quadratic, such a job takes 2 s on an axis 16 times as long


@dataclass
class _Tally:
    held: int = 0
    too_slow: int = 0
    has_held_on_data: bool = False  # as opposed to empty inputs
    largest_input: int = 0
    longest_axis: int = 0
    seconds: float = 0
    rates: list[float] = field(default_factory=list)  # the seconds for an element, job by job
    notes: dict[str, str] = field(default_factory=dict)  # the first message of each kind of verdict
    reached: dict[Hashable, int] = field(default_factory=dict)  # by variant and dtypes, the work of the latest job
    failure: Outcome | None = None

    def record(self, verdict: Verdict, case: Case, work: int, seconds: float | None) -> None:
        if verdict.kind == "holds":
            self.held += 1
            self.has_held_on_data |= not case.is_empty
            self.largest_input = max(self.largest_input, case.largest_input)
            self.longest_axis = max(self.longest_axis, case.longest_axis)
        if verdict.message:
            self.notes.setdefault(verdict.kind, verdict.message)
        if verdict.kind in ("holds", "unchecked") and seconds is not None:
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
        # Compiling an indexed rule is slow, so only some variants are. `compiled` has those whose generated kernel is
        # checked even where a hand-written one takes the call, and `variants` those that each property takes.
        self.compiled: set[Hashable] | None = None
        self.variants: dict[str, set[Hashable]] = {}
        self.broadcastings: dict[str, set[Broadcasting]] = {}  # likewise, of a pointwise rule

    def sample(self, seed: int, count: int, most_work: int | None) -> list[Outcome]:
        schema, device = self.schema, self.device
        names = self.worker.run(properties.kernel_names, schema.key, device)
        if isinstance(names, DeviceError):
            return [Outcome(name, device, UNCHECKED, str(names)) for name in self.tallies]
        cases = list(itertools.islice(generate(schema, seed, most_work), count))
        if not cases or (is_indexed(schema) and not schema.rules.cases and all(case.is_empty for case in cases)):
            why = f"no valid call was found from the schema; register an of.cases function{why_none(schema)}"
            return [
                Outcome(name, device, UNCHECKED, why.partition("\n")[0] if k else why)
                for k, name in enumerate(self.tallies)
            ]
        if is_indexed(schema):
            self._choose_variants(cases)
        elif schema.is_pointwise and gradient_kind(schema) == "derived":
            rounds = math.ceil(len(cases) / CASES_A_ROUND)
            counts = {name: about.variants * rounds for name, about in PROPERTIES.items() if about.variants}
            small = [case for case in cases if case.largest_input <= _ALWAYS_AFFORDABLE]
            self.broadcastings = {name: first_broadcastings(small or cases, count) for name, count in counts.items()}
        jobs = [(case, [n for n, about in PROPERTIES.items() if i % about.every == 0]) for i, case in enumerate(cases)]
        jobs += self._jobs_in_halves(cases)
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
                    self.compiled = None
                    self._try(found, list(PROPERTIES))
                if kernel not in self.kernels_run and "kernels" in self.tallies:
                    self.tallies["kernels"].notes.setdefault("unchecked", f"the kernel {kernel} took none of the calls")
        return self._outcomes()

    def _jobs_in_halves(self, cases: Sequence[Case]) -> list[tuple[Case, list[str]]]:
        """Each compiles loops of its own. All built-in ops are widened by the same code, so they get fewer."""
        if self.schema.is_built_in:
            return [(case, ["shapes", "calls"]) for case in in_halves(self.schema, cases, len(cases) // CASES_A_ROUND)]
        count = max(len(cases) // _CASES_A_HALF, 2)
        return [(case, [*_IN_HALVES]) for case in in_halves(self.schema, cases, count)]

    def _choose_variants(self, cases: Sequence[Case]) -> None:
        """A gradient takes longer to compile than its rule, so one that is derived is checked on fewer variants."""
        rounds = math.ceil(len(cases) / CASES_A_ROUND)
        self.compiled = first_variants(self.schema, cases, VARIANTS_A_ROUND * rounds)
        for name, about in PROPERTIES.items():
            if about.variants and gradient_kind(self.schema) == "derived":
                fitting = [
                    c for c in cases[:: about.every] if work_of(self.schema, c.typed(self.schema)) <= about.most_work
                ]
                self.variants[name] = first_variants(self.schema, fitting or cases, about.variants * rounds)

    def replay(self, case: Case) -> list[Outcome]:
        self._try(case, list(PROPERTIES), shrinks=False)
        return self._outcomes()

    def _device_of(self, name: str) -> str:
        return self.device if PROPERTIES[name].by_device else "cpu"

    def _judge(self, name: str, case: Case) -> Verdict:
        device = self._device_of(name)
        compiles = self.compiled is None or variant_of(self.schema, case) in self.compiled
        try:
            verdict = self.worker.run(properties.judge, self.schema.key, name, case, device, compiles)
        except Died as death:
            return Verdict(death.kind, str(death))
        return verdict

    def _try(self, case: Case, names: Sequence[str], shrinks: bool = True) -> dict[str, float]:
        """Gives the seconds that each property took, of those that ran to their end."""
        work, seconds = work_of(self.schema, case.typed(self.schema)), {}
        variant = variant_of(self.schema, case)
        kind = variant, tuple(item and item[0] for item in case.inputs)
        for name in names:
            tally = self.tallies.get(name)
            if tally is None or name not in self.open:
                continue
            is_alike = work < _GROWTH * tally.reached.get(kind, 0)
            if name in self.variants and (variant not in self.variants[name] or is_alike):
                continue
            if name in self.broadcastings and broadcasting_of(case) not in self.broadcastings[name]:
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
                # Tracing and scheduling a rule happen once, and say nothing of how long a larger case would take.
                is_first = is_indexed(self.schema) and kind not in tally.reached
                tally.reached[kind] = 0 if case.is_empty else work
                tally.record(verdict, case, work, None if is_first else seconds[name])
                self.kernels_run.update(verdict.kernels)
        return seconds

    def _can_afford(self, name: str, work: int) -> bool:
        """Whether a job of this size fits the time that is left. Only code that loops in Python is ever refused."""
        tally, is_central = self.tallies[name], name in ("shapes", "rule", "memory", "kernels", *self.variants)
        if work <= _ALWAYS_AFFORDABLE // (1 if is_central else 8) or len(tally.rates) < 3 or self.device != "cpu":
            return True
        allowed = _SECONDS_PER_CASE * (3 if is_central else 1) * max(len(tally.rates), 60)
        return tally.seconds < allowed and work * statistics.median_low(tally.rates[-3:]) < SLOWEST_JOB

    def _fail(self, name: str, case: Case, verdict: Verdict, shrinks: bool) -> None:
        tried = {variant_of(self.schema, case)}

        def fails(smaller: Case) -> bool:
            nonlocal verdict
            if self.compiled is not None and name not in ("shapes", "rule"):  # each new variant must be compiled
                if (variant := variant_of(self.schema, smaller)) not in tried and len(tried) > VARIANTS_A_ROUND:
                    return False
                tried.add(variant)
                self.compiled.add(variant)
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
    if "refused" in tally.notes and not tally.has_held_on_data:
        return UNCHECKED, tally.notes["refused"]
    if tally.held:
        slow = f"{tally.too_slow} large ones left out, as too slow" if tally.too_slow else ""
        count = f"{tally.held} case{'s' * (tally.held > 1)}"
        sizes = f"inputs up to size {tally.largest_input:,}, axes up to {tally.longest_axis:,}"
        return PASSED, "; ".join(filter(None, [count, sizes, slow, tally.notes.get("holds")]))
    if "not applicable" in tally.notes:
        return NOT_APPLICABLE, tally.notes["not applicable"]
    return UNCHECKED, tally.notes.get("undefined", "no case was suitable")
