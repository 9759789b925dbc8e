"""An op's declaration as data, and the Python rules that are registered for it. docs/schemas.md has the fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

from opframe.schema.attributes import Attribute
from opframe.schema.expression import Expression
from opframe.schema.lines import Line
from opframe.schema.tensor import DType

T = TypeVar("T")
S = TypeVar("S", bound="OpSchema")

PLUGIN_PREFIX = "plugin."
MIXED = "any dtype"  # the `dtype` of a variadic operand whose tensors may each have a different one


def as_tuple(results: object) -> tuple[Any, ...]:
    """Make a tuple of what an op or a rule returned, which is one bare result, or several in a tuple or a list."""
    return tuple(results) if isinstance(results, list | tuple) else (results,)


class Dimension(NamedTuple):
    """One item of a shape pattern, such as `N`, `C // 2` or `*S`. A starred one stands for any number of axes."""

    expression: Expression
    starred: bool
    name: str | None  # set if the item is a bare name, which an input's shape then binds


@dataclass(frozen=True)
class Operand:
    """An input or an output."""

    name: str
    dtype: str  # a type variable, a dtype, or an attribute that holds one
    pattern: tuple[Dimension, ...] | None  # None allows any shape
    text: str  # the type as it was written, such as "T[N, C]"
    doc: str = ""
    optional: bool = False
    variadic: bool = False
    shape_only: bool = False
    values: Mapping[str, Expression] = field(default_factory=dict)  # bounds on the data, which each run checks
    domain: Mapping[str, Expression] = field(default_factory=dict)  # bounds on the data that the battery draws


class WindowNames(NamedTuple):
    """The `window` field: the starred names that stand for the spatial sizes of the input, kernel and output."""

    input: str
    kernel: str
    output: str
    transposed: bool = False


@dataclass
class Rules:
    """The functions that are registered for an op. The first seven come from the public decorators."""

    shape: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    gradient: Callable[..., Any] | None = None
    composition: Callable[..., Any] | None = None
    pointwise: Callable[..., Any] | None = None
    indexed: Callable[..., Any] | None = None
    cases: Callable[..., Any] | None = None
    # opframe sets the rest itself.
    formula: Callable[..., Any] | None = None  # gives a call's formula, for a pointwise op that opframe made
    loop: Callable[..., Any] | None = None  # gives a call's loop, from an indexed rule or for an op that opframe made
    backward: Callable[..., Any] | None = None  # f(op, dYs, positions) gives the gradients of just those inputs
    types: Callable[..., Any] | None = None  # f(schema, typed, declared outputs) gives the outputs' types


@dataclass(eq=False)
class OpSchema:
    name: str
    source: str  # file:line
    doc: str
    types: Mapping[str, tuple[DType, ...]]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attrs: Mapping[str, Attribute]
    binds: Mapping[str, tuple[Dimension, ...]]  # the `binds` pattern of each attribute that has one
    ordered: frozenset[str]
    window: WindowNames | None
    require: tuple[Expression, ...]
    # Each key names some inputs, and its value is their gradient line, or None if they have no gradient.
    # The whole is None if the schema has no `gradient` field.
    gradient: Mapping[tuple[str, ...], Line | None] | None
    inference: Line | None
    linear: tuple[str, ...]  # the inputs in which the op is jointly linear while the others are fixed
    flops: Expression | None
    view: bool
    collective: bool
    order_changes_meaning: bool
    any_axis_order: bool
    affine: tuple[int, int] | None  # the positions of the weights and the bias
    random: str | None
    # This holds the upper bound of each size that the op's data decide. Those of control flow have None.
    decides: Mapping[str, Expression | None] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    is_built_in: bool = False
    is_fused: ClassVar[bool] = False  # whether a pass has made it

    @property
    def key(self) -> str:
        """The op's identity: "Relu" for the built-in op, and "plugin.Relu" for a plugin that has taken its name."""
        return self.name if self.is_built_in else PLUGIN_PREFIX + self.name

    @property
    def is_pointwise(self) -> bool:
        return bool(self.rules.pointwise or self.rules.formula)

    @property
    def has_loop(self) -> bool:
        """Whether a pointwise or an indexed rule gives its kernels and gradients."""
        return self.is_pointwise or bool(self.rules.loop)

    @cached_property
    def is_variadic(self) -> bool:
        return any(operand.variadic for operand in (*self.inputs, *self.outputs))

    @cached_property
    def has_shape_only_input(self) -> bool:
        return any(operand.shape_only for operand in self.inputs)

    @property
    def returns_tuple(self) -> bool:
        return len(self.outputs) > 1 or self.outputs[0].variadic

    def input_at(self, position: int) -> Operand:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def output_at(self, position: int) -> Operand:
        return self.outputs[min(position, len(self.outputs) - 1)]

    def by_input(self, values: Sequence[T]) -> list[tuple[Operand, T]]:
        """Pair each value with the input that it is given for. A variadic input takes all the remaining values."""
        return list(zip(self.inputs + self.inputs[-1:] * (len(values) - len(self.inputs)), values))

    def by_output(self, values: Sequence[T]) -> list[tuple[Operand, T]]:
        return list(zip(self.outputs + self.outputs[-1:] * (len(values) - len(self.outputs)), values))

    def input_index(self, name: str) -> int:
        return [operand.name for operand in self.inputs].index(name)


def derived(kind: type[S], source: OpSchema, **changes: object) -> S:
    """Copy a schema, with `changes`, for an op that opframe makes.

    The copy accepts the same calls, but loses the fields that describe what the source computes.
    """
    kept: dict[str, Any] = {one.name: getattr(source, one.name) for one in fields(OpSchema)}
    kept |= dict.fromkeys(("gradient", "inference", "flops", "affine", "random"))
    kept |= {"linear": (), "view": False, "any_axis_order": False}
    kept |= changes
    return kind(**kept)
