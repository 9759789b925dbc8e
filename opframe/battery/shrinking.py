"""From a failing case to a small one that still fails."""

import itertools
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from opframe.battery.case import Case, work_of
from opframe.battery.generation import draw
from opframe.battery.styles import SMALL, TINY
from opframe.errors import Error
from opframe.schema.declaration import OpSchema

_FRESH = 12


def _smaller(number: int) -> list[int]:
    return [n for n in dict.fromkeys((1, 2, number // 4, number // 2, *range(number - 4, number))) if 0 < n < number]


def _resized(case: Case, change: Callable[[int, int, int], int | None]) -> Case:
    """`change(input, axis counted from the end, size)` gives the new size, or `None` to drop the axis."""

    def shape(position: int, old: tuple[int, ...]) -> tuple[int, ...]:
        sizes = [change(position, axis, size) for axis, size in enumerate(old, -len(old))]
        return tuple(size for size in sizes if size is not None)

    return case._replace(inputs=tuple(x and (x[0], shape(i, x[1])) for i, x in enumerate(case.inputs)))


def _neighbours(schema: OpSchema, case: Case) -> Iterator[Case]:
    """Simpler calls, valid or not."""
    for name in case.attrs:
        yield case._replace(attrs={other: value for other, value in case.attrs.items() if other != name})
    for position, (operand, item) in enumerate(schema.by_input(case.inputs)):
        if item and operand.optional and operand.name != schema.random:
            yield case._replace(inputs=(*case.inputs[:position], None, *case.inputs[position + 1 :]))
    places = [(i, axis, n) for i, x in enumerate(case.inputs) if x for axis, n in enumerate(x[1], -len(x[1]))]
    for size in sorted({size for _, _, size in places}, reverse=True):
        for new in _smaller(size):  # equal sizes are likely to be one size
            yield _resized(case, lambda i, axis, n: new if n == size else n)  # noqa: B023
    for position, at, size in places:
        yield _resized(case, lambda i, axis, n: None if axis == at else n)  # noqa: B023
        for new in _smaller(size):
            yield _resized(case, lambda i, axis, n: new if (i, axis) == (position, at) else n)  # noqa: B023
    for name, value in case.attrs.items():
        items: Any = value if isinstance(value, tuple) else (value,)
        for index, number in enumerate(items):
            for new in [0, *_smaller(number)] if type(number) is int and number > 0 else ():
                changed = (*items[:index], new, *items[index + 1 :])
                yield case._replace(attrs=case.attrs | {name: changed if isinstance(value, tuple) else new})


def _work(schema: OpSchema, case: Case) -> float:
    try:
        return work_of(schema, case.typed(schema))
    except (Error, LookupError, TypeError, ValueError, AssertionError):  # a shape rule may refuse in its own way
        return float("inf")


def shrink(schema: OpSchema, case: Case, fails: Callable[[Case], bool], tries: int) -> Case:
    """Find a small case that `fails` too, in at most `tries` calls.

    Fresh small cases are tried first, since sizes that depend on each other cannot shrink one at a time.
    """
    rng = Random(case.seed)
    dtypes = {name: allowed[0].name for name, allowed in schema.types.items()}
    dtypes |= {operand.dtype: item[0] for operand, item in schema.by_input(case.inputs) if item}
    styles = [style._replace(data=case.data) for style in (TINY, TINY, SMALL)] * (_FRESH // 3)
    fresh = [draw(schema, style, dtypes, case.attrs.get("order", "NCHW"), rng) for style in styles]
    smaller = [other for other in fresh if other and not other.is_empty and _work(schema, other) < _work(schema, case)]
    for other in sorted(smaller, key=lambda other: _work(schema, other))[: tries // 2]:
        tries -= 1
        if fails(other):
            case = other
            break
    if schema.rules.cases:  # only the op's author knows which other calls are valid
        return case
    seen: list[Case] = []
    while len(seen) < tries:
        work = _work(schema, case)
        steps = (other for other in _neighbours(schema, case) if other not in seen and _work(schema, other) <= work)
        for other in itertools.islice(steps, tries - len(seen)):
            seen.append(other)
            if other != case and fails(other):
                case = other
                break
        else:
            break
    return case
