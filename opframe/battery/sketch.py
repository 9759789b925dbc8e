"""Making a call from a schema alone, which is inference run backwards: from named sizes to the inputs' shapes.

Ranks, sizes and attributes are drawn, and `solver` moves them until they meet the schema's requirements.
"""

import ast
import math
from random import Random
from typing import Any

from opframe.battery.solver import Slot, Values, solve
from opframe.battery.styles import (
    SMALL,
    Style,
    attribute_of_variant,
    bounds_of,
    draw_attribute,
    draw_sizes,
    draw_window,
)
from opframe.battery.variants import VARIANTS_A_ROUND
from opframe.errors import Error
from opframe.schema import window
from opframe.schema.attributes import LIST_KINDS, REQUIRED, Attribute
from opframe.schema.declaration import Dimension, Operand, OpSchema
from opframe.schema.expression import Expression
from opframe.schema.tensor import channels_last_axes

Shapes = list[tuple[int, ...] | None]
_LARGEST_SIZE = 1 << 20


def _pattern(operand: Operand) -> tuple[Dimension, ...]:
    """An input of any shape is one star, under its own name."""
    return (Dimension(Expression(operand.name), True, operand.name),) if operand.pattern is None else operand.pattern


def _shape(pattern: tuple[Dimension, ...], known: Values) -> tuple[int, ...]:
    values = [dimension.expression(known) for dimension in pattern]
    return tuple(size for value in values for size in (value if isinstance(value, tuple) else [value]))


def _chooser(style: Style, rng: Random, purpose: str) -> Random:
    """The generator for a choice that changes a rule's compiled code. The cases of one variant choose alike."""
    return style.variant.rng(purpose) if style.variant else rng


class Sketcher:
    """Draws calls of one op. `values` always maps each named size and each attribute to a number or a tuple."""

    def __init__(self, schema: OpSchema) -> None:
        self.schema = schema
        self.patterns = [_pattern(operand) for operand in schema.inputs]
        given = [dimension for pattern in (*self.patterns, *schema.binds.values()) for dimension in pattern]
        taken = {*schema.attrs, *(schema.window[1:3] if schema.window else ())}
        self.starred = {d.name: d.starred for d in given if d.name and d.name not in taken}
        self.free = [operand.name for operand in schema.inputs if operand.pattern is None]
        self.kernel_has_input = bool(schema.window) and any(d.name == schema.window.kernel for d in given)  # type: ignore[union-attr]
        sizes = [d.expression for d in (*given, *(d for operand in schema.outputs for d in operand.pattern or ()))]
        drawn = [size.tree for size in sizes if schema.decides.keys().isdisjoint(size.names)]
        self.derived_sizes = [tree for tree in drawn if not isinstance(tree, ast.Constant)]
        nodes = [node for expression in (*sizes, *schema.require) for node in ast.walk(expression.tree)]
        indexed = [node for node in nodes if isinstance(node, ast.Subscript)]
        parts = {node.value for node in indexed}
        self.used_whole = {node.id for node in nodes if isinstance(node, ast.Name) and node not in parts}
        self.reach = {getattr(n.value, "id", ""): 0 for n in indexed}  # how many items a list is indexed to
        for node in indexed:
            name, index = getattr(node.value, "id", ""), getattr(node.slice, "value", 0)
            self.reach[name] = max(self.reach[name], index + 1 if isinstance(index, int) else 1)
        self.at_least = {
            least: [ast.Compare(size, [ast.GtE()], [ast.Constant(least)]) for size in self.derived_sizes]
            for least in (0, 1)
        }

    def draw(
        self, style: Style, order: str, rng: Random, room: float, broken: Expression | None = None
    ) -> tuple[Shapes, dict[str, Any]] | None:
        """A call that is likely to be valid or, given a requirement, to break that one alone."""
        schema = self.schema
        chooser = _chooser(style, rng, "rank")
        rank = chooser.choice((1, 2, 2, 2, 2, 3, 1 if schema.window else 0))
        if self.starred and all(self.starred.values()):  # with no axes besides the stars, they take more
            rank = chooser.choice((0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5))
        if style.variant and style.variant.number < VARIANTS_A_ROUND:
            rank = 1 + style.variant.number
        rank = rank if room > 0.01 or rng.random() < 0.7 else rng.randint(0, 6)
        values = self._sizes(style, rank, rng, room)
        values |= self._attributes(style, rank, values, rng)
        if schema.window:
            self._add_window(style, values, rng)
        if style.name == "equal":
            self._equalise(values, rng.choice(style.special), rng, with_attributes=not style.variant)
        conditions = [ast.UnaryOp(ast.Not(), r.tree) if r is broken else r.tree for r in schema.require]
        conditions += self.at_least[0 if style.name == "empty" else 1]
        solved = solve(values, self._slots(style, values), conditions, self._known, rng)
        try:
            return None if solved is None else self._call(solved, style, order, rng)
        except (KeyError, Error):
            return None

    def _sizes(self, style: Style, rank: int, rng: Random, room: float) -> Values:
        shared = {name: self.free[0] for name in self.free[1:]}  # so that they broadcast
        slid = self.schema.window.input if self.schema.window else None
        chooser = _chooser(style, rng, "stars")
        lengths = {
            name: 1 if not starred else rank if name == slid or chooser.random() < 0.8 else chooser.randint(0, 3)
            for name, starred in self.starred.items()
            if name not in shared
        }
        sizes = draw_sizes(style, sum(lengths.values()), rng, room)
        values: Values = {}
        for name, length in lengths.items():
            taken, sizes = sizes[:length], sizes[length:]
            values[name] = tuple(taken) if self.starred[name] else taken[0]
        return values | {name: values[first] for name, first in shared.items()}

    def _attributes(self, style: Style, rank: int, sizes: Values, rng: Random) -> Values:
        schema, values = self.schema, {}
        for name, attribute in schema.attrs.items():
            if name in schema.binds or name in schema.decides or (schema.window and name in window.ATTRIBUTES):
                continue
            inexact = style.data == "ties" and attribute.kind in ("float", "floats")
            usual = 0.3 if attribute.default is None else 0.7 if name == "auto_pad" else style.usual
            is_shared = style.variant and attribute.kind not in ("size", "sizes")
            if not is_shared and attribute.default is not REQUIRED and rng.random() < usual and not inexact:
                values[name] = attribute.default
                continue
            pattern = self.patterns[schema.input_index(attribute.of) if attribute.of else 0]
            axes = sum(len(sizes.get(d.name or "", [0] * rank)) if d.starred else 1 for d in pattern)
            length = self._length(attribute, rank, axes, _chooser(style, rng, f"length of {name}"))
            values[name] = (
                attribute_of_variant(attribute, style, axes, length)
                if is_shared
                else draw_attribute(attribute, style, rng, axes, length)
            )
        return values

    def _length(self, attribute: Attribute, rank: int, axes: int, rng: Random) -> int:
        """The length of a list attribute. If no expression depends on it, it is that of the default."""
        usual = len(attribute.default) if isinstance(attribute.default, tuple) else self.reach.get(attribute.name)
        if attribute.name in self.used_whole or not usual:
            return rng.choice((rank, rank, axes, 2 * rank, usual or 2, rng.randint(1, 4), rng.choice((2 * axes, 6))))
        return rank if self.schema.window and usual == 1 else usual

    def _add_window(self, style: Style, values: Values, rng: Random) -> None:
        assert self.schema.window is not None
        name = self.schema.window.input
        values.setdefault(name, (3,))
        rank = len(values[name])
        usual = SMALL._replace(usual=float(style.variant.number == 0)) if style.variant else style
        values |= draw_window(usual, rank, _chooser(style, rng, "window"))
        if values.get("auto_pad", "NOTSET") != "NOTSET":
            values["pad"] = (0,) * 2 * rank
        if not self.schema.window.transposed:
            spans = [(k - 1) * d + 1 for k, d in zip(values["kernel"], values["dilation"])]
            least = [span - sum(values["pad"][axis::rank]) for axis, span in enumerate(spans)]
            values[name] = tuple(n if n >= fit else fit + max(n - 1, 0) for n, fit in zip(values[name], least))
        elif isinstance(extra := values.get("output_padding"), tuple) and len(extra) == rank:
            values["output_padding"] = tuple(e % max(s) for e, *s in zip(extra, values["stride"], values["dilation"]))

    def _equalise(self, values: Values, size: int, rng: Random, with_attributes: bool) -> None:
        names = [name for name, starred in self.starred.items() if not starred][1:]
        counts = [a for a in self.schema.attrs.values() if a.kind == "int" and a.name in self.used_whole]
        names += [
            a.name for a in counts if with_attributes and not a.choices and bounds_of(a)[0] <= size <= bounds_of(a)[1]
        ]
        values.update((name, size) for name in names if rng.random() < 0.9)

    def _slots(self, style: Style, values: Values) -> list[Slot]:
        limits: dict[str, tuple[float, float]] = dict.fromkeys(self.starred, (style.name != "empty", _LARGEST_SIZE))
        for name, attribute in self.schema.attrs.items():
            if LIST_KINDS.get(attribute.kind, attribute.kind) in ("int", "size", "float") and not attribute.choices:
                limits[name] = bounds_of(attribute)
        return [
            Slot(name, item, low, high, name in self.starred)
            for name, (low, high) in limits.items()
            if (value := values.get(name)) is not None
            for item in (range(len(value)) if isinstance(value, tuple) else [None])
        ]

    def _known(self, values: Values) -> Values | None:
        schema, known = self.schema, dict(values)
        try:
            if names := schema.window:
                geometry = (window.slide_back if names.transposed else window.slide)(values[names.input], values)
                known[names.kernel] = values["kernel"]
                known[names.output] = geometry.size if names.transposed else geometry.output
            known.update((name, _shape(pattern, known)) for name, pattern in schema.binds.items())
            axes = [a for a in schema.attrs.values() if a.kind in ("axis", "axes") and values[a.name] is not None]
            for attribute in axes:
                pattern = self.patterns[schema.input_index(attribute.of) if attribute.of else 0]
                known[attribute.name] = attribute.resolve_axes(values[attribute.name], len(_shape(pattern, known)))
            for operand, pattern in zip(schema.inputs, self.patterns):
                if operand.name in self.used_whole or operand.name in self.reach:
                    known[operand.name] = _shape(pattern, known)
        except (KeyError, Error):
            return None
        return known

    def _call(self, values: Values, style: Style, order: str, rng: Random) -> tuple[Shapes, dict[str, Any]]:
        schema, known = self.schema, self._known(values) or {}
        broadcasts = len(self.free) > 1 or schema.inputs[-1].variadic
        broadcasts = broadcasts and bool(schema.is_pointwise or schema.rules.shape)
        shapes: Shapes = []
        chooser = _chooser(style, rng, "inputs")
        absence = {0: 1.0, 1: 0.0}.get(style.variant.number, 0.4) if style.variant else 0.4
        for operand, pattern in zip(schema.inputs, self.patterns):
            for _ in range(chooser.choice((1, 2, 3, 3, 5)) if operand.variadic else 1):
                shape = _shape(pattern, known)
                if broadcasts and operand.pattern is None and rng.random() < 0.45:
                    shape = tuple(rng.choice((1, n)) for n in shape[rng.choice((0, rng.randint(0, len(shape)))) :])
                if order == "NHWC" and operand.name in schema.ordered:
                    shape = tuple(shape[axis] for axis in channels_last_axes(len(shape)))
                absent = operand.optional and operand.name != schema.random and chooser.random() < absence
                shapes.append(None if absent and not operand.variadic else shape)
        attrs = {name: values[name] for name in schema.attrs if name in values}
        for name in schema.binds:
            attrs[name] = known[name] if schema.attrs[name].default is not None or rng.random() < 0.6 else None
        if self.kernel_has_input and chooser.random() < 0.7:
            del attrs["kernel"]
        if schema.ordered:
            attrs["order"] = order
        if any(size < 0 or not math.isfinite(size) for shape in shapes for size in shape or ()):
            raise Error("a size is negative")
        return shapes, attrs
