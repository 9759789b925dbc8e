"""Keeping a run short when each kind of call must be compiled.

An indexed rule is compiled for each *variant* of its op: the ranks of the inputs, which of them are absent, and the
attributes that are not sizes. So its cases share a few variants, and differ in their sizes, dtypes and values.
A pointwise rule's gradient is compiled for each way in which its inputs broadcast.
"""

import itertools
from collections.abc import Hashable, Iterable
from random import Random
from typing import NamedTuple

from opframe.battery.case import Case
from opframe.schema.declaration import OpSchema

CASES_A_ROUND, VARIANTS_A_ROUND = 60, 3

Broadcasting = tuple[tuple[bool, ...], ...]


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
    """The variant of the case at `index`. Every fifth case skips one, so that each style meets each variant."""
    turn = (1 + index + index // 5) % VARIANTS_A_ROUND
    return Variant(f"{schema.name} {seed}", index // CASES_A_ROUND * VARIANTS_A_ROUND + turn)


def variant_of(schema: OpSchema, case: Case) -> Hashable:
    """Equal for cases that share their compiled code, once they have the same dtypes."""
    attrs = sorted((name, value) for name, value in case.attrs.items() if "size" not in schema.attrs[name].kind)
    return tuple(item and len(item[1]) for item in case.inputs), repr(attrs)


def broadcasting_of(case: Case) -> Broadcasting:
    """For each run of like axes, which inputs are repeated along it. For shapes (2, 3, 4) and (4,), two runs."""
    axes = itertools.zip_longest(*(reversed(item[1]) for item in case.inputs if item), fillvalue=1)
    repeated = (tuple(size == 1 for size in sizes) for sizes in axes if set(sizes) != {1})
    return tuple(run for run, _ in itertools.groupby(repeated))


def first_broadcastings(cases: Iterable[Case], count: int) -> set[Broadcasting]:
    """The first `count` ways in which the cases broadcast, and that of inputs which all have one shape."""
    found = dict.fromkeys(broadcasting_of(case) for case in cases if not case.is_empty)
    plain = {way for way in found if not any(map(any, way))}
    return plain.union([way for way in found if way not in plain][:count])


def first_variants(schema: OpSchema, cases: Iterable[Case], count: int) -> set[Hashable]:
    return set(list(dict.fromkeys(variant_of(schema, case) for case in cases if not case.is_empty))[:count])
