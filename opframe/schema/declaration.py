"""An op's declaration as data, and the Python rules that are registered beside it."""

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


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op or a rule gives its only result bare, and several in a tuple or a list."""
    return tuple(results) if isinstance(results, list | tuple) else (results,)


MIXED = "any dtype"  # of a variadic operand whose tensors may each have their own


class Dimension(NamedTuple):
    """One item of a shape pattern. A starred one stands for any number of axes."""

    expression: Expression
    starred: bool
    name: str | None  # if the item is a bare name, which the shape then binds


@dataclass(frozen=True)
class Operand:
    """An input or an output."""

    name: str
    dtype: str  # a type variable, a dtype, or an attribute that holds one
    pattern: tuple[Dimension, ...] | None  # None allows any shape
    text: str
    doc: str = ""
    optional: bool = False
    variadic: bool = False
    shape_only: bool = False
    values: Mapping[str, Expression] = field(default_factory=dict)  # enforced; by min, max, above, below
    domain: Mapping[str, Expression] = field(default_factory=dict)  # where the battery draws values


class WindowNames(NamedTuple):
    input: str
    kernel: str
    output: str
    transposed: bool = False


@dataclass
class Rules:
    shape: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    gradient: Callable[..., Any] | None = None
    composition: Callable[..., Any] | None = None
    pointwise: Callable[..., Any] | None = None
    indexed: Callable[..., Any] | None = None
    cases: Callable[..., Any] | None = None
    # The rest are opframe's own, and are functions of the schema and a call.
    formula: Callable[..., Any] | None = None  # in place of `pointwise`, for an op that opframe made
    loop: Callable[..., Any] | None = None  # for an op with an indexed rule, or one that opframe made
    backward: Callable[..., Any] | None = None  # f(op, dYs, positions) gives the gradients of just those inputs
    types: Callable[..., Any] | None = None  # the outputs that the loop gives, from those that are declared


@dataclass(eq=False)
class OpSchema:
    name: str
    source: str  # file:line
    doc: str
    types: Mapping[str, tuple[DType, ...]]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attrs: Mapping[str, Attribute]
    binds: Mapping[str, tuple[Dimension, ...]]  # by attribute: the sizes that its value names
    ordered: frozenset[str]
    window: WindowNames | None
    require: tuple[Expression, ...]
    # By the inputs that a line serves; a line of None says that they have no gradient. None: not written.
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
    # The attributes that name sizes which the op's data decide, each with its upper bound. Control flow has no bound.
    decides: Mapping[str, Expression | None] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    is_built_in: bool = False
    is_fused: ClassVar[bool] = False  # whether a pass has made it

    @property
    def key(self) -> str:
        """The op's identity. A plugin may have a built-in op's name, but never its key, which is that bare name."""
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
        return list(zip(self.inputs + self.inputs[-1:] * (len(values) - len(self.inputs)), values))

    def by_output(self, values: Sequence[T]) -> list[tuple[Operand, T]]:
        return list(zip(self.outputs + self.outputs[-1:] * (len(values) - len(self.outputs)), values))

    def input_index(self, name: str) -> int:
        return [operand.name for operand in self.inputs].index(name)


def derived(kind: type[S], source: OpSchema, **changes: Any) -> S:
    """A schema that opframe makes from another. It takes calls alike, but claims nothing about what they compute."""
    kept: dict[str, Any] = {one.name: getattr(source, one.name) for one in fields(OpSchema)}
    claims: dict[str, Any] = {
        "gradient": None,
        "inference": None,
        "linear": (),
        "flops": None,
        "affine": None,
        "random": None,
    }
    return kind(**{**kept, **claims, "view": False, "any_axis_order": False, **changes})
