"""The cases of a run, which take the styles, dtypes and orders in turn."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from opframe.battery.case import Case, Input, work_of
from opframe.battery.loops import has_written_kernel, is_indexed
from opframe.battery.sketch import Sketcher
from opframe.battery.styles import LARGE, ROTATION, SMALL, Style
from opframe.battery.variants import Variant, variant_for
from opframe.errors import SchemaError, ShapeError
from opframe.schema import window
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema
from opframe.schema.expression import Expression
from opframe.schema.tensor import HALVES, DType
from opframe.schema.widening import is_widened

ATTEMPTS = 300
_CHOICES = 12  # so many of an op's own cases are drawn, and the one that best fits a style is taken
_MOST_LONG_AXES = 6
_RANKS_TRIED = 3
_ATTEMPTS_A_VARIANT = 20
_LONG_ATTEMPTS = 3  # some sizes can never be long, and searching for them would be most of a run

sketcher = functools.lru_cache(maxsize=256)(Sketcher)


def own_call(schema: OpSchema, seed: int) -> tuple[Sequence[Any], Attrs]:
    """What the op's `of.cases` function gives."""
    assert schema.rules.cases is not None
    try:
        inputs, attrs = schema.rules.cases(np.random.default_rng(seed))
        return list(inputs), dict(attrs)
    except Exception as error:
        raise SchemaError(f"{schema.name}: its of.cases function must give (inputs, attrs), but {error!r}") from error


def _case(schema: OpSchema, given: Sequence[Any], attrs: Attrs, dtypes: Mapping[str, str]) -> Case:
    pairs = schema.by_input(given)
    dtypes = {**dtypes, **{o.dtype: x.dtype.name for o, x in pairs if isinstance(x, np.ndarray | np.generic)}}
    inputs: list[Input] = [
        None if x is None else (dtypes.get(operand.dtype, operand.dtype), tuple(map(int, getattr(x, "shape", x))))
        for operand, x in pairs
    ]
    plain = {}
    for name, value in (window.merge_aliases(attrs) if schema.window else attrs).items():
        attribute = schema.attrs.get(name)
        if attribute is None:
            plain[name] = value
        elif value is not None and value is not attribute.default and attribute.convert(value) != attribute.default:
            plain[name] = attribute.convert(value)
    return Case(tuple(inputs), plain, 0)


def _from_own_cases(schema: OpSchema, style: Style, dtypes: Mapping[str, str], rng: Random) -> Case | None:
    fitting: list[tuple[float, Case]] = []
    refusal = None
    for _ in range(ATTEMPTS):
        seed = rng.randrange(2**31)
        try:
            case = _case(schema, *own_call(schema, seed), dtypes)._replace(seed=seed, data=style.data)
            work = work_of(schema, case.typed(schema))
        except ShapeError as error:  # an attribute may not suit this dtype
            refusal = error
            continue
        misfit = (work > style.most_work) * work + 0.5 * (case.is_empty != (style.name == "empty"))
        fitting.append((misfit + (0.4 / (1 + work) if style.fills else 0), case))
        if not fitting[-1][0] or len(fitting) >= _CHOICES * (1 + 3 * style.fills):
            break
    if not fitting and all(dtypes[name] == allowed[0].name for name, allowed in schema.types.items()):
        raise SchemaError(f"{schema.name}: its of.cases function gives no valid call: {refusal}")
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def draw(
    schema: OpSchema, style: Style, dtypes: Mapping[str, str], order: str, rng: Random, broken: Expression | None = None
) -> Case | None:
    """A valid call or, given a requirement, one that breaks it. `None` if the search fails."""
    if schema.rules.cases and broken is None:
        return _from_own_cases(schema, style, dtypes, rng)
    room = 1.0
    least: tuple[int, Case] | None = None  # for an op whose every call is more work than the style allows
    attempts = _LONG_ATTEMPTS if style.special_axis is not None else ATTEMPTS // 10 if broken else ATTEMPTS
    for attempt in range(attempts):
        if least and attempt > ATTEMPTS // 5:
            break
        if style.variant and not least and attempt % _ATTEMPTS_A_VARIANT == _ATTEMPTS_A_VARIANT - 1:
            style = style._replace(variant=style.variant.another())
        room = min(room, 0.01) if attempt > ATTEMPTS // 2 else room
        if (call := sketcher(schema).draw(style, order, rng, room, broken)) is None:
            continue
        try:
            case = _case(schema, *call, dtypes)._replace(seed=rng.randrange(2**31), data=style.data)
            if broken:
                return case
            work = work_of(schema, case.typed(schema))
        except ShapeError:
            continue
        if work > style.most_work:
            room *= max(style.most_work / work, 0.3)
            least = min(least or (work, case), (work, case), key=lambda pair: pair[0])
        elif not (style.fills and work < style.most_work / 4 and attempt < 8):
            return case
        else:
            room *= 2
    return least[1] if least and least[0] <= LARGE.most_work else None


def why_none(schema: OpSchema) -> str:
    """What was wrong with a call that the schema allows, if that can be told."""
    dtypes, rng = {name: allowed[0].name for name, allowed in schema.types.items()}, Random(0)
    for call in filter(None, (sketcher(schema).draw(SMALL, "NCHW", rng, 1.0) for _ in range(_ATTEMPTS_A_VARIANT))):
        try:
            _case(schema, *call, dtypes).typed(schema)
        except ShapeError as error:
            return f"\nOne was refused: {error}"
    return ""


def _turns(items: Sequence[str], rng: Random) -> Iterator[str]:
    """Cycle through dtypes. Floats, which most calls use, come two times in three, and the rest in a seeded order."""
    floats = [name for name in items if name in ("float32", "float64")]
    others = rng.sample([name for name in items if name not in floats], len(items) - len(floats))
    first, second = itertools.cycle(floats or others), itertools.cycle(others or floats)
    for turn in itertools.count():
        yield next(second if turn % 3 == 2 and floats and others else first)


def along_each_axis(schema: OpSchema, style: Style, seed: int) -> list[Case]:
    """One call for each of the op's sizes, in which that size alone is long."""
    if schema.rules.cases:  # only the op's author knows which other calls are valid
        return []
    dtypes = {name: "float32" if "float32" in allowed else allowed[0].name for name, allowed in schema.types.items()}
    found: list[Case] = []
    if is_indexed(schema):
        style = style._replace(variant=Variant(f"{schema.name} {seed}", int(style.usual < 1)))
    for attempt in range(_RANKS_TRIED if any(sketcher(schema).starred.values()) else 1):
        drawn: list[Case | None] = []
        for axis in range(_MOST_LONG_AXES):
            # One seed gives one rank and one set of attributes, so the axis that an attribute names has its turn.
            rng = Random(f"{schema.name} {seed} {style.usual} {attempt}")
            case = draw(schema, style._replace(special_axis=axis), dtypes, rng.choice(("NCHW", "NHWC")), rng)
            if case is None or case not in drawn:
                drawn.append(case)
        found = max(found, [case for case in drawn if case and case.longest_axis > style.special[0] // 2], key=len)
        if len(found) > 1:  # a star may have drawn one axis, or none
            break
    return found


def in_halves(schema: OpSchema, cases: Sequence[Case], count: int) -> list[Case]:
    """Some of the float32 cases again, in each 16-bit float in turn. `generate` leaves out those that are widened."""

    def narrowed(case: Case, half: DType) -> Case:
        variables = [name for name, allowed in schema.types.items() if half in allowed and is_widened(schema, name)]
        inputs = [
            (half.name, item[1]) if item and item[0] == "float32" and operand.dtype in variables else item
            for operand, item in schema.by_input(case.inputs)
        ]
        return case._replace(inputs=tuple(inputs))

    found: list[Case] = []
    for case in cases:
        # The name decides which comes first, so that ops with one such case cover both between them.
        for turn in range(len(HALVES)) if len(found) < count and not case.is_empty else ():
            if (other := narrowed(case, HALVES[(len(schema.name) + len(found) + turn) % len(HALVES)])) != case:
                with contextlib.suppress(ShapeError):  # an attribute may not suit this dtype
                    other.typed(schema)
                    found.append(other)
                    break
    return found


def generate(
    schema: OpSchema, seed: int, most_work: int | None = None, styles: Sequence[Style] = ROTATION
) -> Iterator[Case]:
    """Cases without end, unless the schema yields none. A longer run starts with the cases of a shorter one."""
    rng = Random(f"{schema.name} {seed}")
    turns = {
        name: _turns([dtype.name for dtype in dtypes if not (dtype in HALVES and is_widened(schema, name))], rng)
        for name, dtypes in schema.types.items()
    }
    orders: dict[str | None, Iterator[str]] = {}
    misses = 0
    # A kernel that was written by hand needs many attributes, so only some of its cases share the rule's variants.
    period = 0 if not is_indexed(schema) else 4 if has_written_kernel(schema, "cpu") else 1
    for index, style in enumerate(itertools.cycle(styles)):
        if style is LARGE and index // len(ROTATION) % 2:
            style = ROTATION[1]
        if most_work is not None:
            few = tuple(size for size in style.special if size < 40) or (33,) * bool(style.special)
            style = style._replace(
                sizes=tuple(min(n, 4) for n in style.sizes[:3]), special=few, most_work=most_work, fills=False
            )
        dtypes = {name: next(turn) for name, turn in turns.items()}
        if style.fills:  # tuned kernels are for floats
            dtypes |= {n: "float32" for n, d in dtypes.items() if d != "float64" and "float32" in schema.types[n]}
        if period and index % period == 0:
            # Each dtype is compiled too, so the many that are not floats get one variant.
            is_usual = all("float" in dtype for name, dtype in dtypes.items() if "float32" in schema.types[name])
            style = style._replace(variant=variant_for(schema, seed, index * is_usual))
        key = style.name if style.fills else next(iter(dtypes.values()), None)
        order = next(orders.setdefault(key, itertools.cycle(rng.sample(("NCHW", "NHWC"), 2))))
        if (case := draw(schema, style, dtypes, order, rng)) is not None:
            misses = 0
            yield case
        elif (misses := misses + 1) >= len(ROTATION) // 2:
            return
