"""Moving sizes and attributes, one at a time, until they meet a schema's requirements.

This is a local search. For `C % group == 0` at C = 10 and group = 4, the numbers in the condition suggest moving C to
12, which leaves no distance to go.
"""

import ast
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from opframe.errors import Error
from opframe.schema.expression import Expression
from opframe.schema.size import ceil_div

MOST_MOVES = 12
_BROKEN = 1000.0  # an expression that cannot be worked out is worse than any that is only false

Values = dict[str, Any]


class Slot(NamedTuple):
    """A number that may move: a variable, or one item of a variable that is a tuple."""

    name: str
    item: int | None
    low: float
    high: float
    is_size: bool

    def get(self, values: Values) -> Any:
        return values[self.name] if self.item is None else values[self.name][self.item]

    def moved(self, values: Values, number: float) -> Values:
        old = values[self.name]
        return values | {self.name: number if self.item is None else (*old[: self.item], number, *old[self.item + 1 :])}


_expression = functools.lru_cache(maxsize=4096)(Expression)


@functools.lru_cache(maxsize=4096)
def _links(node: ast.Compare) -> list[tuple[ast.expr, ast.cmpop, ast.expr]]:
    return list(zip([node.left, *node.comparators], node.ops, node.comparators))


def _gap(relation: ast.cmpop, left: Any, right: Any) -> float:
    """0 where the relation holds, and else from 1 to 2 for each axis, growing with the distance."""
    if isinstance(left, tuple) or isinstance(right, tuple):
        count = len(left if isinstance(left, tuple) else right)
        lefts, rights = (side if isinstance(side, tuple) else (side,) * count for side in (left, right))
        if isinstance(relation, ast.NotEq):
            return float(lefts == rights)
        return sum(map(functools.partial(_gap, relation), lefts, rights)) if len(lefts) == len(rights) else _BROKEN
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        return float(isinstance(relation, ast.Eq | ast.NotEq) and (left == right) != isinstance(relation, ast.Eq))
    lower, equal = left < right, left == right
    holds = {ast.Eq: equal, ast.NotEq: not equal, ast.Lt: lower, ast.LtE: lower or equal, ast.GtE: not lower}
    return 0 if holds.get(type(relation), not (lower or equal)) else 2 - 1 / (1 + abs(left - right))


def distance(node: ast.expr, known: Mapping[str, object]) -> float:
    """How far a condition is from true. One that names something unbound does not apply."""
    try:
        if isinstance(node, ast.BoolOp):
            parts = [distance(part, known) for part in node.values]
            return sum(parts) if isinstance(node.op, ast.And) else min(parts)
        if isinstance(node, ast.Compare):
            return sum(_gap(op, _expression(a)(known), _expression(b)(known)) for a, op, b in _links(node))
        return float(not _expression(node)(known))
    except KeyError:
        return 0
    except Error:
        return _BROKEN


def _numbers_in(node: ast.expr, known: Mapping[str, object]) -> Iterator[float]:
    """The value of each part of an expression: the divisors, bounds and targets that a move should try."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Constant | ast.BinOp | ast.Call | ast.Subscript):
            try:
                value = _expression(part)(known)
            except (KeyError, Error):
                continue
            yield from (n for n in (value if isinstance(value, tuple) else [value]) if type(n) in (int, float))


def _moves(now: float, hints: set[float]) -> Sequence[float]:
    """The values to try in place of `now`, the nearest first. `hints` are the numbers in the unmet conditions."""
    if isinstance(now, float):
        found = {hint * factor for hint in (now, *hints) for factor in (0.25, 0.5, 1, 2, -1)}
        found |= {hint + step for hint in hints for step in (-0.5, 0.5)}
        return sorted(map(float, found), key=lambda number: (abs(number - now), number))
    whole = {int(hint) for hint in hints if math.isfinite(hint)}
    found = {now + step for step in range(-4, 9)} | {hint + step for hint in whole for step in (-1, 0, 1)}
    for hint in filter(lambda hint: hint > 1, whole):
        multiple = ceil_div(now, hint) * hint
        found |= {multiple, multiple + hint, now * hint, now // hint, now + hint, math.isqrt(hint)}
        found |= {hint // other for other in whole if other > 1}
    # Growing is preferred, since small values are the trivial solutions: one group, one block.
    return sorted(found, key=lambda number: (number - now if number > now else 3 * (now - number), number))


def solve(
    values: Values,
    slots: Sequence[Slot],
    conditions: Sequence[ast.expr],
    derive: Callable[[Values], Values | None],
    rng: Random,
) -> Values | None:
    """`derive(values)` gives all that the conditions may name, or `None` for values that are no use."""

    def total(trial: Values) -> float:
        known = derive(trial)
        return math.inf if known is None else sum(distance(condition, known) for condition in conditions)

    for _ in range(MOST_MOVES):
        if (known := derive(values)) is None:
            return None
        unmet = [condition for condition in conditions if distance(condition, known)]
        if not unmet:
            return values
        hints = {number for condition in unmet for number in _numbers_in(condition, known)}
        named = {name for condition in unmet for name in _moving_names(condition)}
        # A derived name, such as a window's output, may depend on any slot.
        movable = [slot for slot in slots if slot.name in named or not named <= values.keys()]
        before, best = total(values), None
        for slot in sorted(movable, key=lambda slot: rng.random() - 0.9 * slot.is_size):
            trials = [slot.moved(values, n) for n in _moves(slot.get(values), hints) if slot.low <= n <= slot.high]
            for trial in trials:
                if (after := total(trial)) < (best[0] if best else before):
                    best = after, trial
                    if after <= before - 1:
                        break
            if best and best[0] <= before - 1:
                break
        if best is None:
            return None
        values = best[1]
    return None


def _moving_names(node: ast.AST) -> Iterator[str]:
    """No move changes a length, so names that only `len` reads are left out."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "len"):
        for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from _moving_names(child)
