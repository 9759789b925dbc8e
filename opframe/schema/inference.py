"""This module checks a call against its schema and infers its outputs, whether its sizes are symbolic or numbers.

Matching an input with its pattern *binds* the pattern's names: the shape (8, 3, 5, 5) and `T[N, C, *S]` bind N = 8,
C = 3 and S = (5, 5). The requirements and the outputs' patterns are then evaluated with those values.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from opframe.errors import SchemaError, ShapeError, suggestion
from opframe.schema import window
from opframe.schema.attributes import REQUIRED, Attrs
from opframe.schema.declaration import MIXED, Dimension, Operand, OpSchema, as_tuple
from opframe.schema.expression import Expression
from opframe.schema.keywords import call_rule, sees_channels_first
from opframe.schema.size import Dim, Size, differ, names_in, substitute, symbol, undecided_count
from opframe.schema.tensor import (
    DTYPES,
    ArrayType,
    DType,
    Shape,
    TensorType,
    as_dtype,
    broadcast_shapes,
    channels_first_axes,
    channels_last_axes,
    permuted,
    shapes_differ,
)
from opframe.schema.widening import FLOAT32, widened_positions, widened_types
from opframe.schema.window import Window


@dataclass(slots=True)
class Typed:
    """A call that has been checked against its schema, with the types of its outputs."""

    inputs: tuple[TensorType | None, ...]
    outputs: tuple[TensorType, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)  # complete, and in their stored form
    known: dict[str, Any] = field(default_factory=dict)  # what expressions can name: sizes, attributes, types
    window: Window | None = None
    is_open: bool = False  # whether its symbolic sizes left a condition undecided, so that some values may break it
    _names: frozenset[str] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def names(self) -> frozenset[str]:
        """The names in the symbolic sizes of its tensors and attributes."""
        if self._names is None:
            shapes = [tensor.shape for tensor in (*self.inputs, *self.outputs) if tensor]
            self._names = frozenset(names_in((*shapes, *self.attrs.values())))
        return self._names

    def bound(self, sizes: Mapping[str, Dim], exactly: bool = False) -> "Typed":
        """Substitute values for the symbolic sizes, without checking the call again.

        The default is the fast form for planners: its tensors are `ArrayType`s, and its `known` is empty. With
        `exactly`, the result is what `infer` would give.
        """
        kind: Any = TensorType if exactly else ArrayType
        inputs, outputs = (
            tuple([tensor and kind(substitute(tensor.shape, sizes), tensor.dtype) for tensor in tensors])
            for tensors in (self.inputs, self.outputs)
        )
        attrs, known = (
            {k: substitute(v, sizes) for k, v in table.items()} for table in (self.attrs, self.known if exactly else {})
        )
        geometry = self.window and Window(
            *(substitute(getattr(self.window, one.name), sizes) for one in fields(Window))
        )
        return Typed(inputs, outputs, attrs, known, geometry)  # type: ignore[arg-type]

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that rules and kernels may name: the attributes, with `auto_pad` resolved, and `window`."""
        if self.window is None:
            return self.attrs
        resolved: dict[str, object] = {"auto_pad": "NOTSET"} if "auto_pad" in self.attrs else {}
        if self.attrs.get("auto_pad", "NOTSET") != "NOTSET" and "ceil_mode" in self.attrs:
            resolved["ceil_mode"] = False
        return {**self.attrs, **resolved, "pad": self.window.pad_begin + self.window.pad_end, "window": self.window}


def infer(
    schema: OpSchema,
    inputs: Sequence[TensorType | None],
    attrs: Attrs,
    names: Sequence[str | None] = (),
    origin: str | None = None,
) -> Typed:
    """Check a call and infer its outputs, or raise `ShapeError` if it is wrong for every value of its symbolic sizes.

    `names` are those of the input blobs, and `origin` is the line that made the call. Both serve only the message.
    """
    try:
        return _Inference(schema, inputs, attrs).run()
    except ShapeError as error:
        raise call_error(schema, str(error), inputs, attrs, names, origin) from None


def generic_call(schema: OpSchema, inputs: Sequence[TensorType | None], attrs: Attrs) -> tuple[Typed, list[DType]]:
    """Rewrite the inputs of a call whose sizes are all names to fit their patterns. Give it with its outputs' dtypes.

    With `A: T[N, 3]` and `B: T[N, N]`, the shapes `(a, b)` and `(c, d)` become `(a, 3)` and `(a, a)`.
    """
    inference = _Inference(schema, inputs, attrs)
    inference.bind()
    inference.typed.inputs = tuple(
        inference.by_pattern(operand, tensor.dtype) if tensor and operand.pattern is not None else tensor
        for operand, tensor in schema.by_input(inference.typed.inputs)
    )
    return inference.typed, [inference.dtype_of(operand) for operand in schema.outputs]


def at_bounds(schema: OpSchema, typed: Typed) -> Typed:
    """Give the call as a kernel sees it: each size that the op decides is at its upper bound."""
    bounds = {name: bound(typed.known) for name, bound in schema.decides.items() if bound}
    return infer(schema, typed.inputs, {**typed.attrs, **bounds}) if bounds else typed


def sizes_in(types: Sequence[TensorType], shapes: Sequence[Shape], names: Collection[str]) -> dict[str, Any]:
    """Read the values of `names` from actual shapes. The type `[K, 3]` and the shape (5, 3) give K = 5."""
    axes = (pair for tensor, shape in zip(types, shapes) for pair in zip(tensor.shape, shape))
    return {str(dim): size for dim, size in axes if str(dim) in names}


def summary(schema: OpSchema, typed: Typed) -> str:
    inputs, outputs = (", ".join(str(t) for t in tensors if t) for tensors in (typed.inputs, typed.outputs))
    return f"{schema.name} from {inputs or 'no input'} to {outputs}"


def call_error(
    schema: OpSchema,
    problem: str,
    inputs: Sequence[object],
    attrs: Attrs,
    names: Sequence[str | None] = (),
    origin: str | None = None,
) -> ShapeError:
    """Make the error for a wrong call: the op and the problem, then its first 8 inputs, then where it was added."""
    shown = [
        f"{operand.name} = " + (f'"{name}" ' if name else "") + repr(tensor)
        for (operand, tensor), name in zip(schema.by_input(inputs[:8]), [*names, *[None] * 8])
        if tensor is not None
    ]
    if schema.ordered:
        shown.append(f"order = {'NCHW' if attrs.get('order') is None else attrs['order']}")
    opening = schema.name + (" " if problem.startswith(("needs", "takes", "is ", "does", "has ")) else ": ")
    lines = [opening + problem, *([", ".join(shown)] if shown else []), *([f"added at {origin}"] if origin else [])]
    return ShapeError("\n  ".join(lines))


def complete_attributes(schema: OpSchema, given: Attrs) -> dict[str, Any]:
    """Check the attributes that a caller gave, convert them to their stored form, and add the defaults."""
    if schema.window:
        given = window.merge_aliases(given)
    for name in given:
        if name not in schema.attrs:
            if any(name == operand.name for operand in schema.inputs):
                raise ShapeError(f"takes its input {name} by position, and not as a keyword")
            raise ShapeError(f"has no attribute {name!r}{suggestion(name, schema.attrs)}")
    attrs = {}
    for name, attribute in schema.attrs.items():
        value = given.get(name)
        if value is None and attribute.default is REQUIRED:
            raise ShapeError(f"needs the attribute {name}")
        attrs[name] = attribute.default if value is None else attribute.convert(value)
    return attrs


def complete_inputs(schema: OpSchema, given: Sequence[object]) -> tuple[Any, ...]:
    """Check the number of inputs, and add `None` for each that was left off the end."""
    if len(given) > len(schema.inputs) and not schema.inputs[-1].variadic:
        listed = ", ".join(operand.name for operand in schema.inputs)
        raise ShapeError(f"takes the inputs ({listed}), but is given {len(given)}; attributes are keywords")
    return (*given, *[None] * (len(schema.inputs) - len(given)))


class _Inference:
    def __init__(self, schema: OpSchema, inputs: Sequence[TensorType | None], attrs: Attrs) -> None:
        self.schema = schema
        self.typed = Typed(complete_inputs(schema, inputs), attrs=complete_attributes(schema, attrs))
        self.attrs, self.known = self.typed.attrs, self.typed.known
        self.channels_last = bool(schema.ordered) and self.attrs["order"] == "NHWC"
        # Doubts about whether a window fits do not make the call open. One that does not fit has an output size below
        # 2, and a call with such a size is always inferred again with numbers.
        self.doubts_of_window = 0
        self.sources: dict[str, str] = {}  # the input or attribute that bound each name
        # An item such as `C // group` is compared with the actual size later, when its names are all bound.
        self.derived: list[tuple[str, Dimension, Dim | Shape]] = []

    def run(self) -> Typed:
        before = undecided_count()
        self.bind()
        self.typed.outputs = self._outputs()
        self.typed.is_open = undecided_count() - before != self.doubts_of_window
        self.typed.is_open |= bool(self.schema.window and self.schema.window.transposed)
        return self.typed

    def bind(self) -> None:
        """Bind every name, and check the inputs and the requirements."""
        schema, typed = self.schema, self.typed
        for operand, tensor in schema.by_input(typed.inputs):
            if tensor is None and not operand.optional:
                raise ShapeError(f"needs the input {operand.name}")
            if tensor is not None and operand.dtype != MIXED:
                self._bind_dtype(operand, tensor)
        self._resolve_axes()
        self.attrs.update({name: symbol(name) for name in schema.decides if self.attrs[name] is None})
        self.known.update(self.attrs)
        for name, pattern in schema.binds.items():
            if self.attrs[name] is not None:
                self._bind_shape(name, pattern, self.attrs[name])
        present = [(operand, tensor) for operand, tensor in schema.by_input(typed.inputs) if tensor is not None]
        # A pattern with two stars can be matched only after another input has bound one of them.
        for operand, tensor in sorted(present, key=lambda pair: sum(d.starred for d in pair[0].pattern or ()) > 1):
            if operand.pattern is not None:
                shape = self._as_declared(operand, tensor).shape
                self._bind_shape(operand.name, operand.pattern, shape)
        for operand, tensor in present:
            self.known.setdefault(operand.name, self._as_declared(operand, tensor).shape)
        if schema.window:
            self._resolve_window_attributes()
        # Requirements are checked as early as their names allow, since they explain a fault better than a size does.
        waiting = [requirement for requirement in schema.require if not self._check(requirement)]
        if schema.window:
            self._slide()
        for owner, dimension, actual in self.derived:
            self._compare_derived(owner, dimension, actual)
        for requirement in waiting:
            self._check(requirement)
        for name, bound in schema.decides.items():
            self._require_bound(bound.names if bound else ())
            if bound and isinstance(self.attrs[name], int) and self.attrs[name] != bound(self.known):
                raise ShapeError(f"decides {name} itself, but is given {name} = {self.attrs[name]}")

    def _as_declared(self, operand: Operand, tensor: TensorType) -> TensorType:
        """Give the type channels first, as the schema writes it. `_as_stored` is the inverse."""
        moved = self.channels_last and operand.name in self.schema.ordered
        return permuted(tensor, channels_first_axes(tensor.ndim)) if moved else tensor

    def _as_stored(self, operand: Operand, tensor: TensorType) -> TensorType:
        moved = self.channels_last and operand.name in self.schema.ordered
        return permuted(tensor, channels_last_axes(tensor.ndim)) if moved else tensor

    def _shown(self, owner: str, pattern: tuple[Dimension, ...]) -> str:
        if self.channels_last and owner in self.schema.ordered and len(pattern) > 2:
            pattern = (pattern[0], *pattern[2:], pattern[1])
        return ", ".join("*" * dimension.starred + str(dimension.expression) for dimension in pattern)

    def _bind_dtype(self, operand: Operand, tensor: TensorType) -> None:
        allowed = self.schema.types.get(operand.dtype) or (DTYPES[operand.dtype],)
        if tensor.dtype not in allowed:
            listed = " or ".join(dtype.name for dtype in allowed)
            raise ShapeError(f"needs {operand.name} to be {listed}, but it is {tensor.dtype.name}")
        first = self.sources.setdefault(operand.dtype, operand.name)
        if self.known.setdefault(operand.dtype, tensor.dtype) != tensor.dtype:
            raise ShapeError(
                f"needs {first} and {operand.name} to have one dtype, but they are "
                f"{self.known[operand.dtype].name} and {tensor.dtype.name}; Cast one of them"
            )

    def _resolve_axes(self) -> None:
        for name, attribute in self.schema.attrs.items():
            if attribute.kind in ("axis", "axes") and self.attrs[name] is not None:
                tensor = self.typed.inputs[self.schema.input_index(attribute.of) if attribute.of else 0]
                self.attrs[name] = attribute.resolve_axes(self.attrs[name], tensor.ndim if tensor else 0)

    def _bind_shape(self, owner: str, pattern: tuple[Dimension, ...], shape: Shape) -> None:
        stars = [d for d in pattern if d.starred]
        spare = len(shape) - (len(pattern) - len(stars))
        lengths = {}
        if len(stars) == 2:
            settled = next((d for d in stars if all(name in self.known for name in d.expression.names)), None)
            if settled is None:
                raise SchemaError(f"{self.schema.source}: {self.schema.name}: nothing binds either star of {owner}")
            if not isinstance(sizes := settled.expression(self.known), tuple):
                raise ShapeError(f"needs *{settled.expression} in {owner} to be a list of sizes, but it is {sizes}")
            lengths[settled] = len(sizes)
            spare -= lengths[settled]
        if spare < 0 or (spare > 0 and not stars):
            rank, wanted = len(shape) - spare, f"{owner} to be [{self._shown(owner, pattern)}]"
            raise ShapeError(f"needs {wanted}, of {rank}{' or more' if stars else ''} sizes, but it has {len(shape)}")
        position = 0
        for dimension in pattern:
            length = lengths.get(dimension, spare) if dimension.starred else 1
            actual = shape[position : position + length] if dimension.starred else shape[position]
            position += length
            if dimension.name is None:
                self.derived.append((owner, dimension, actual))
            else:
                self._bind(dimension.name, actual, owner)

    def _bind(self, name: str, value: Dim | Shape, owner: str) -> None:
        earlier = self.known.get(name)
        if earlier is not None and _unequal(earlier, value):
            source = self.sources.get(name, "its attribute")
            raise ShapeError(f"needs one value of {name}, but {source} gives {earlier} and {owner} gives {value}")
        if earlier is None or (isinstance(earlier, Size) and isinstance(value, int)):
            self.known[name], self.sources[name] = value, owner

    def _require_bound(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.known:
                patterns = {**{o.name: o.pattern or () for o in self.schema.inputs}, **self.schema.binds}
                givers = [owner for owner, pattern in patterns.items() if any(d.name == name for d in pattern)]
                raise ShapeError(f"needs {' or '.join(givers) or name}, to know {name}")

    def _compare_derived(self, owner: str, dimension: Dimension, actual: Dim | Shape) -> None:
        expression = dimension.expression
        self._require_bound(expression.names)
        if _unequal(expected := expression(self.known), actual):
            because = f" ({expression} with {expression.values(self.known)})" if expression.names else ""
            raise ShapeError(f"needs {owner} to have a size of {expected}{because}, but it has {actual}")

    def _check(self, requirement: Expression) -> bool:
        """Raise if the requirement is broken, and say whether it could be checked.

        It cannot while one of its names is unbound. A size of an absent input stays so, and is never checked.
        """
        if any(name not in self.known for name in requirement.names):
            return False
        if (truth := requirement(self.known)) is not None and not truth:
            raise ShapeError(f"needs {requirement}, but {requirement.values(self.known)}")
        return True

    def _resolve_window_attributes(self) -> None:
        names = self.schema.window
        assert names is not None
        self._require_bound([names.input])
        rank = len(self.known[names.input])
        if rank == 0:
            raise ShapeError("needs at least one spatial axis")
        if self.attrs["kernel"] is None:
            if names.kernel not in self.known:
                raise ShapeError("needs the attribute kernel")
            self.attrs["kernel"] = window.ATTRIBUTES["kernel"].convert(self.known[names.kernel])
        if len(self.known.get(names.kernel, [0] * rank)) != rank:
            raise ShapeError(f"needs a kernel of {rank} spatial axes, but has {self.known[names.kernel]}")
        for name in window.ATTRIBUTES:
            self.known[name] = self.attrs[name] = window.per_axis(name, self.attrs[name], rank)
        self._bind(names.kernel, self.attrs["kernel"], "kernel")

    def _slide(self) -> None:
        names = self.schema.window
        assert names is not None
        before = undecided_count()
        geometry = (window.slide_back if names.transposed else window.slide)(self.known[names.input], self.attrs)
        self.doubts_of_window = undecided_count() - before
        self._bind(names.output, geometry.size if names.transposed else geometry.output, "the window")
        self.typed.window = geometry

    def _outputs(self) -> tuple[TensorType, ...]:
        schema, rule = self.schema, self.schema.rules.shape
        if (schema.rules.types or schema.rules.composition) and widened_positions(schema, self.typed.inputs):
            return self._rounded_outputs()
        if schema.rules.types is None:
            return self._by_rule(rule) if rule else tuple(map(self._declared_output, schema.outputs))
        written = [o.pattern is not None and not o.variadic for o in schema.outputs]
        declared = (
            self._by_rule(rule)
            if rule
            else [self._declared_output(o) if w else None for o, w in zip(schema.outputs, written)]
        )
        return tuple(schema.rules.types(schema, self.typed, declared))

    def _rounded_outputs(self) -> tuple[TensorType, ...]:
        """Infer the call in float32 and give the outputs their own dtypes, since rules never see 16-bit floats."""
        wide = _Inference(self.schema, widened_types(self.schema, self.typed.inputs), self.attrs).run()
        return tuple(
            TensorType(y.shape, self.dtype_of(operand)) if y.dtype == FLOAT32 else y
            for operand, y in self.schema.by_output(wide.outputs)
        )

    def _by_rule(self, rule: Callable[..., Any]) -> tuple[TensorType, ...]:
        schema = self.schema
        inputs, transposed = self.typed.inputs, sees_channels_first(rule, schema, self.attrs)
        if transposed:
            inputs = tuple(tensor and self._as_declared(operand, tensor) for operand, tensor in schema.by_input(inputs))
        result = call_rule(rule, schema, inputs, self.typed.keywords)
        outputs = as_tuple(result)
        counted = len(outputs) == len(schema.outputs) or (schema.outputs[-1].variadic and outputs)
        if not counted or not all(isinstance(output, TensorType) for output in outputs):
            raise SchemaError(
                f"{schema.name}: its shape rule must give an of.TensorType for each output, but gave {result!r}"
            )
        return tuple(self._as_stored(*pair) for pair in schema.by_output(outputs)) if transposed else outputs

    def _declared_output(self, operand: Operand) -> TensorType:
        schema = self.schema
        dtype = self.dtype_of(operand)
        if operand.pattern is None and schema.is_pointwise:
            return TensorType(broadcast_shapes(*(tensor.shape for tensor in self.typed.inputs if tensor)), dtype)
        if operand.pattern is None or operand.variadic:
            raise SchemaError(
                f"{schema.source}: {schema.name}: nothing gives the shape of {operand.name}; "
                f"write it, as in {operand.dtype}[N, C], or register an of.shape_rule"
            )
        return self.by_pattern(operand, dtype)

    def dtype_of(self, operand: Operand) -> DType:
        if operand.dtype not in DTYPES:
            self._require_bound([operand.dtype])
        return as_dtype(self.known.get(operand.dtype, operand.dtype))

    def by_pattern(self, operand: Operand, dtype: DType) -> TensorType:
        shape: list[Dim] = []
        for dimension in operand.pattern or ():
            self._require_bound(dimension.expression.names)
            value = dimension.expression(self.known)
            shape += value if dimension.starred and isinstance(value, tuple) else [value]
        return self._as_stored(operand, TensorType(shape, dtype))


def _unequal(first: object, second: object) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return shapes_differ(first, second)
    return not (isinstance(first, int | Size) and isinstance(second, int | Size)) or differ(first, second)


def flops(schema: OpSchema, typed: Typed) -> Any:
    """Evaluate the schema's `flops`. Without that field, a pointwise op counts 1 for each element, and others 0."""
    if schema.flops is None:
        return math.prod(typed.outputs[0].shape) if schema.is_pointwise else 0
    outputs = {operand.name: tensor.shape for operand, tensor in schema.by_output(typed.outputs)}
    known = outputs | typed.known
    return schema.flops(known) if all(name in known for name in schema.flops.names) else 0
