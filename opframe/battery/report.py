"""What a run found, and how it prints."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from opframe.battery.case import Case
from opframe.errors import Error
from opframe.graph.printing import printable

PASSED, FAILED, UNCHECKED, NOT_APPLICABLE = "passed", "FAILED", "not checked", "does not apply"


@dataclass(frozen=True)
class Outcome:
    property: str
    device: str
    status: str
    detail: str
    call: str = ""  # of a failure, as is the snippet
    snippet: str = ""

    def __str__(self) -> str:
        label = self.property if self.device == "cpu" else f"{self.property} ({self.device})"
        first, *rest = map(printable, self.detail.split("\n"))
        lines = [f"  {label:<17}{self.status:<16}{first}", *(f"      {line}" for line in rest)]
        if self.snippet:  # flush left, so that it can be pasted
            lines += [textwrap.indent(f"in {self.call}\nTo reproduce it:", " " * 6), "", self.snippet, ""]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    op: str
    seed: int
    outcomes: tuple[Outcome, ...]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == FAILED]

    @property
    def unchecked(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == UNCHECKED]

    def fails(self, strict: bool) -> bool:
        return bool(self.failures or (strict and self.unchecked))

    def __str__(self) -> str:
        statuses = [outcome.status for outcome in self.outcomes]
        counts = [f"{statuses.count(status)} {status}" for status in (FAILED, PASSED, UNCHECKED) if status in statuses]
        shown = [str(outcome) for outcome in self.outcomes if outcome.status != NOT_APPLICABLE]
        return "\n".join([f"{self.op}: {', '.join(counts)} (seed {self.seed})", *shown])

    __repr__ = __str__


class CheckError(Error):
    """An op failed its battery."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def snippet(op: str, case: Case, device: str, plugins: Sequence[str]) -> str:
    literal = repr(case._asdict())
    lines = ["import opframe as of"]
    lines += ["from math import inf, nan"] if re.search(r"\b(inf|nan)\b", literal) else []
    lines += ["import runpy", *(f"runpy.run_path({path!r})" for path in plugins)] if plugins else []
    return "\n".join([*lines, f"of.check({op!r}, device={device!r}, case={literal})"])
