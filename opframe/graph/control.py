"""The schemas of If, Scan and Loop, and the types of their results.

These ops hold nets as attributes, which are their *bodies*. A body is closed: each blob that it uses of the net around
it is *captured*, and comes after the inputs in this table, both for the op and for the body.

    Op    Inputs                    The body takes                   The body gives               Outputs
    If    condition                                                  results                      results
    Scan  states, sequences         states, a row of each sequence   states, rows                 states, stacked rows
    Loop  count, condition, states  the step's number, states        condition, states, rows      states, stacked rows
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opframe.errors import ShapeError
from opframe.graph.core import NetCore
from opframe.graph.nodes import Op
from opframe.schema import catalog
from opframe.schema.attributes import Attribute, Attrs
from opframe.schema.declaration import MIXED, Operand, OpSchema, Rules
from opframe.schema.size import Dim, differ, names_in, substitute
from opframe.schema.tensor import TensorType

DEEPEST_NESTING = 24
CONDITION, COUNT = TensorType((), "bool"), TensorType((), "int64")


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """A net inside an op.

    `names` are its *outer* sizes, to which the op's attribute `sizes` gives values. Any other symbolic size is the
    body's own: an op in it decides that size, or it is an axis of a state that changes from step to step.
    """

    net: NetCore
    names: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<a net of {len(self.net._ops)} ops>"

    @property
    def takes(self) -> list[TensorType]:
        return [blob.type for blob in self.net._inputs.values()]

    @property
    def gives(self) -> list[TensorType]:
        return [blob.type for blob in self.net._outputs.values()]

    @property
    def depth(self) -> int:
        return 1 + max((inner.depth for op in self.net._ops for inner in bodies_of(op).values()), default=0)

    def is_outer(self, size: Dim) -> bool:
        return set(names_in(size)).issubset(self.names)


def bodies_of(op: Op) -> dict[str, Body]:
    return {role: value for role, value in op.attrs.items() if isinstance(value, Body)} if op._schema.decides else {}


def output_types(op: str, inputs: Sequence[TensorType], attrs: Attrs, decided: Callable[[], Dim]) -> list[TensorType]:
    """Check a call, and give the types of its outputs. `decided()` names the next size that only a run can tell.

    If the branches of an If give `[N, 3]` and `[N, 5]`, its output is `[N, K]`, where `K` comes from `decided()`.
    """
    body, other = (attrs["then"], attrs["otherwise"]) if op == "If" else (attrs["body"],) * 2
    if len(attrs["sizes"]) != len(body.names) or body.names != other.names:
        raise ShapeError(f"needs a value for each of the sizes {body.names}, but has {attrs['sizes']}")
    sizes = dict(zip(body.names, attrs["sizes"]))

    def joined(first: TensorType, second: TensorType, leading: Sequence[Dim] = ()) -> TensorType:
        axes = zip(first.shape, second.shape)
        shape = [substitute(a, sizes) if a == b and body.is_outer(a) else decided() for a, b in axes]
        return TensorType([*leading, *shape], first.dtype)

    def require(what: str, wanted: Sequence[TensorType], given: Sequence[TensorType], by_size: bool = True) -> None:
        def fits(one: TensorType, other: TensorType) -> bool:
            axes = zip(substitute(one.shape, sizes), other.shape) if by_size else ()
            return (one.dtype, one.ndim) == (other.dtype, other.ndim) and not any(differ(*pair) for pair in axes)

        if len(wanted) != len(given) or not all(map(fits, wanted, given)):
            raise ShapeError(f"needs {what}, but they are {list(wanted)} and {list(given)}")

    if op == "If":
        for branch in (body, other):
            require("inputs that fit its branches", [CONDITION, *branch.takes], inputs)
        require("results of the same dtypes and ranks from both branches", body.gives, other.gives, by_size=False)
        return [*map(joined, body.gives, other.gives)]
    count, first = attrs["states"], int(op == "Loop")
    if op == "Loop":
        length = decided()
        require("inputs that fit its body", [*body.takes[:1], CONDITION, *body.takes[1:]], inputs)
        require("a count and a condition", [COUNT, CONDITION], [inputs[0], *body.gives[:1]])
    else:
        length, stacked = attrs["length"], range(count, count + attrs["sequences"])
        takes = [TensorType((length, *x.shape), x.dtype) if k in stacked else x for k, x in enumerate(body.takes)]
        if len(takes) < stacked.stop:
            raise ShapeError(f"has {stacked.stop} states and sequences, but its body takes {len(takes)} tensors")
        require(f"sequences of the length {length}, and inputs that fit its body", takes, inputs)
    before, after = body.takes[first : first + count], body.gives[first : first + count]
    require("each state to keep its dtype and rank", before, after, by_size=False)
    if len(before) < count or any(
        old != new and body.is_outer(old) for x, y in zip(before, after) for old, new in zip(x.shape, y.shape)
    ):
        raise ShapeError(f"needs {count} states that keep their sizes, but they go from {before} to {after}")
    return [*map(joined, before, after), *(joined(y, y, [length]) for y in body.gives[first + count :])]


def _schema(name: str, doc: str, *attributes: Attribute) -> OpSchema:
    def shape_rule(*inputs: TensorType, **attrs: Any) -> list[TensorType]:
        names: Iterator[Dim] = iter(attrs["decided"])

        def decided() -> Dim:
            if (size := next(names, None)) is None:
                raise ShapeError(f"needs more names for the sizes that it decides than {attrs['decided']}")
            return size

        outputs = output_types(name, inputs, attrs, decided)
        if (spare := next(names, None)) is not None:
            raise ShapeError(f"has the name {spare} to spare among the sizes that it decides")
        return outputs

    attributes += (Attribute("sizes", "sizes"), Attribute("decided", "sizes"))
    inputs, outputs = ((Operand(side, MIXED, None, MIXED, variadic=True),) for side in "XY")
    flags: Any = dict.fromkeys(("view", "collective", "order_changes_meaning", "any_axis_order"), False)
    absent: Any = dict.fromkeys(("window", "gradient", "inference", "flops", "affine", "random"))
    attrs = {attribute.name: attribute for attribute in attributes}
    schema = OpSchema(
        name, __name__, doc, {}, inputs, outputs, attrs, {}, frozenset(), require=(), linear=(), **flags, **absent
    )
    schema.decides, schema.rules, schema.is_built_in = {"decided": None}, Rules(shape=shape_rule), True
    return catalog.add_derived(schema)


_BODY, _STATES = Attribute("body", "net"), Attribute("states", "int", minimum=0)
SCHEMAS = {
    schema.name: schema
    for schema in (
        _schema("If", "Run one of two nets.", Attribute("then", "net"), Attribute("otherwise", "net")),
        _schema("Loop", "Run a net for as long as a condition holds.", _BODY, _STATES),
        _schema(
            "Scan",
            "Run a net at each place along the first axis.",
            *(_BODY, _STATES, Attribute("sequences", "int", minimum=0)),
            *(Attribute("length", "size", minimum=0), Attribute("reverse", "bool")),
        ),
    )
}
