"""Binding a net's symbolic sizes to the shapes of its inputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from opframe.errors import GraphError, ShapeError, suggestion
from opframe.graph.core import NetCore, NetT
from opframe.graph.nodes import Blob, Op, decided_names
from opframe.graph.rewriting import Copier
from opframe.schema.size import Dim, Size, at_least, differ, names_in, substitute, symbol
from opframe.schema.tensor import DType, Shape, TensorType


def check_input_names(inputs: Collection[str], given: Iterable[str]) -> None:
    for name in given:
        if name not in inputs:
            raise GraphError(f"the net has no input {name!r}{suggestion(name, inputs)}")


def bind_sizes(inputs: Mapping[str, Blob], shapes: Mapping[str, Shape]) -> dict[str, Dim]:
    """Solve for the names in the inputs' types, or refuse shapes that do not fit them.

    An input of the shape `(N, 2*H + 1)` that is given `(8, 7)` has `N = 8` and `H = 3`. A size with two unknown names,
    or one that is not linear in its name, gives no value.
    """
    sizes: dict[str, Dim] = {}
    sources: dict[str, str] = {}  # the input that gave each name its value

    def mismatch(name: str) -> ShapeError:
        used = [n for n in dict.fromkeys(names_in(inputs[name].shape)) if n in sizes]
        because = "".join(f", and {sources[n]!r} gives {n} = {sizes[n]}" for n in used)
        return ShapeError(f"the input {name!r} is {inputs[name].type}{because}, but its shape is {shapes[name]}")

    for name, shape in shapes.items():
        if len(shape) != inputs[name].ndim:
            raise mismatch(name)
    # A decoder's caches all have one type and one shape, so only the first of those needs a look.
    distinct: dict[tuple[Shape, Shape], str] = {}
    for name, shape in shapes.items():
        distinct.setdefault((inputs[name].shape, tuple(shape)), name)
    axes = [(name, *pair) for both, name in distinct.items() for pair in zip(*both)]
    # Bare names first: a size such as 2*H can then be checked, or solved if nothing else gives H.
    for name, declared, actual in sorted(axes, key=lambda axis: not str(axis[1]).isidentifier()):
        if len(unknown := set(names_in(declared)) - set(sizes)) == 1:
            free = unknown.pop()
            offset = substitute(declared, {**sizes, free: 0}) if _is_linear(declared, free) else None
            if offset is not None and (slope := substitute(declared, {**sizes, free: 1}) - offset) != 0:
                sizes[free], sources[free] = (actual - offset) // slope, name
    for name, declared, actual in axes:
        expected = substitute(declared, sizes)
        if differ(expected, actual) or any(at_least(sizes.get(n, 0), 0) is False for n in names_in(declared)):
            raise mismatch(name)
    return sizes


def _is_linear(size: Dim, name: str) -> bool:
    rest = substitute(size, {name: 0}) if "//" not in str(size) else None
    return rest is not None and size == rest + (substitute(size, {name: 1}) - rest) * symbol(name)


def bound_copier(net: NetT, shapes: Mapping[str, Shape], ops: Sequence[Op]) -> Copier[NetT]:
    """Copy `ops` with the inputs at `shapes`, which checks each op again."""
    copier = Copier(net, bind_sizes(net._inputs, shapes))
    for name, shape in shapes.items():
        copier.counterparts[net._inputs[name]] = copier.target.input(name, shape, net._inputs[name].dtype)
    for op in ops:
        copier.copy(op)
    return copier


def given_type(name: str, value: object, dtype: DType) -> TensorType:
    """The type of an input that is given as a shape, a type or an array."""
    try:
        return TensorType(getattr(value, "shape", value), getattr(value, "dtype", dtype))  # type: ignore[arg-type]
    except ShapeError as error:
        raise ShapeError(f"the input {name!r}: {error}") from None


def _given_shapes(net: NetCore, given: Mapping[str, object]) -> dict[str, Shape]:
    if not isinstance(given, Mapping):
        raise GraphError(f"shapes are given as a dict by name, with keys from {list(net._inputs)}")
    check_input_names(net._inputs, given)
    shapes = {}
    for name, value in given.items():
        declared = net._inputs[name]
        tensor = given_type(name, value, declared.dtype)
        if tensor.dtype != declared.dtype:
            raise ShapeError(f"the input {name!r} is {declared.type}, but is given as {tensor}")
        shapes[name] = tensor.shape
    return shapes


def with_input_shapes(net: NetT, given: Mapping[str, object]) -> NetT:
    """Copy the whole net, with these shapes for some of its inputs."""
    copier = bound_copier(net, _given_shapes(net, given), net._ops)
    for blob in net._blobs.values():
        copier[blob]
    bound = copier.finish()
    bound._inputs.update({name: bound._inputs.pop(name) for name in net._inputs})  # in their first order
    return bound


def infer_shapes(net: NetCore, given: Mapping[str, object]) -> dict[str, TensorType]:
    copier = bound_copier(net, _given_shapes(net, given), net._ops)
    return {name: copier[blob].type for name, blob in (*net._blobs.items(), *net._outputs.items())}


def unbound_names(net: NetCore) -> set[str]:
    """The names of the sizes that must be given values from outside, since no op of the net decides them."""
    values = [blob.shape for blob in net._blobs.values()] + [blob._held for blob in net._blobs.values()]
    attrs = [value for op in net._ops for value in op.attrs.values() if isinstance(value, tuple | Size)]
    return set(names_in((*values, *attrs))).difference(*map(decided_names, net._ops))
