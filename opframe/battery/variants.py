"""Keeping a run short when each kind of call must be compiled.

An indexed rule is compiled for each *variant* of its op: the ranks of the inputs, which of them are absent, and the
attributes that are not sizes. So its cases share a few variants, and differ in their sizes, dtypes and values.
"""

from collections.abc import Hashable, Iterable
from random import Random
from typing import NamedTuple

from opframe.battery.case import Case
from opframe.schema.declaration import OpSchema

CASES_A_ROUND, VARIANTS_A_ROUND = 60, 3


class Variant(NamedTuple):
    """Stands for the same choices whenever it is drawn. Number 0 has the defaults, and no optional input."""

    seed: str
    number: int

    def rng(self, purpose: str) -> Random:
        return Random(f"{self.seed} {self.number} {purpose}")

    def another(self) -> "Variant":
        """For when no valid call has these choices."""
        return Variant(self.seed, self.number + 1000)


def variant_for(schema: OpSchema, seed: int, index: int) -> Variant:
    """That of the case at `index`. The first is number 1, and every fifth case skips one, to mix with the styles."""
    turn = (1 + index + index // 5) % VARIANTS_A_ROUND
    return Variant(f"{schema.name} {seed}", index // CASES_A_ROUND * VARIANTS_A_ROUND + turn)


def variant_of(schema: OpSchema, case: Case) -> Hashable:
    """Equal for cases that share their compiled code, once they have the same dtypes."""
    attrs = sorted((name, value) for name, value in case.attrs.items() if "size" not in schema.attrs[name].kind)
    return tuple(item and len(item[1]) for item in case.inputs), repr(attrs)


def first_variants(schema: OpSchema, cases: Iterable[Case], count: int) -> set[Hashable]:
    return set(list(dict.fromkeys(variant_of(schema, case) for case in cases if not case.is_empty))[:count])
