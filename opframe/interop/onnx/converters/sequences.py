"""Converters for sequences, which exist only at import: their lengths and the positions in them must be known."""

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Converted, NodeContext, Operand, TensorList, converts
from opframe.interop.onnx.converters.axes import resolved_axes
from opframe.interop.onnx.converters.sizes import sizes_of
from opframe.ops import built_in as ops
from opframe.ops.shorthands import reshaped
from opframe.schema.tensor import with_size

LONGEST_SEQUENCE = 100_000


def _items(node: NodeContext, sequence: Operand, *tensors: Operand | None) -> list[Blob]:
    if not isinstance(sequence, TensorList) or any(isinstance(other, TensorList) for other in tensors):
        raise FormatError(f"{node.type} takes a sequence as its first input, and tensors after that")
    return list(sequence.items)


def _position(node: NodeContext, given: Blob | None, default: int, length: int, highest: int) -> int:
    if not -length <= (position := node.scalar(given, default)) <= highest:
        raise ShapeError(f"{node.type} is given the position {position}, in a sequence of {length} tensors")
    return int(position)


@converts("Identity", sequences=True)
def identity(node: NodeContext, X: Operand) -> Operand:
    return X if isinstance(X, TensorList) else ops.Identity(X)


@converts("OptionalGetElement", "OptionalHasElement", sequences=True)
def unwrap(node: NodeContext, X: Operand | None = None) -> Operand:
    """No value is optional here, so one is missing only if the node leaves it out."""
    if node.type == "OptionalHasElement":
        return node.constant(X is not None, bool)
    if X is None:
        raise FormatError("OptionalGetElement is given nothing")
    return identity(node, X)


@converts("SequenceEmpty", "SequenceConstruct")
def construct(node: NodeContext, *tensors: Blob) -> TensorList:
    return TensorList(tensors)


@converts("SequenceLength", sequences=True)
def length_of(node: NodeContext, sequence: Operand) -> Blob:
    return node.constant(len(_items(node, sequence)))


@converts("SequenceAt", sequences=True)
def item_at(node: NodeContext, sequence: Operand, position: Blob) -> Blob:
    items = _items(node, sequence, position)
    return ops.Identity(items[_position(node, position, 0, len(items), len(items) - 1)])


@converts("SequenceInsert", sequences=True)
def insert(node: NodeContext, sequence: Operand, tensor: Blob, position: Blob | None = None) -> TensorList:
    items = _items(node, sequence, tensor, position)
    items.insert(_position(node, position, len(items), len(items), len(items)), tensor)
    return TensorList(tuple(items))


@converts("SequenceErase", sequences=True)
def erase(node: NodeContext, sequence: Operand, position: Blob | None = None) -> TensorList:
    items = _items(node, sequence, position)
    del items[_position(node, position, -1, len(items), len(items) - 1)]
    return TensorList(tuple(items))


@converts("ConcatFromSequence", sequences=True)
def join(node: NodeContext, sequence: Operand) -> Blob:
    if not (items := _items(node, sequence)):
        raise ShapeError("ConcatFromSequence is given an empty sequence")
    (axis,) = resolved_axes([node.attrs["axis"]], items[0].ndim + bool(node.attrs.get("new_axis")))
    if node.attrs.get("new_axis"):
        items = [reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items]
    return ops.Concat(*items, axis=axis)


@converts("SplitToSequence")
def split(node: NodeContext, X: Blob, lengths: Blob | None = None) -> TensorList:
    (axis,) = resolved_axes([node.attrs.get("axis", 0)], X.ndim)
    if lengths is not None and lengths.ndim:
        return TensorList(ops.Split(X, axis=axis, split=sizes_of(node, lengths)))
    (total,) = node.fixed_sizes("the axis that it splits", [X.shape[axis]])
    if (each := node.scalar(lengths, 1)) < 1 or total > each * LONGEST_SEQUENCE:
        raise ShapeError(f"SplitToSequence needs up to {LONGEST_SEQUENCE} parts, but cuts {total} into parts of {each}")
    parts = ops.Split(X, axis=axis, split=[min(each, total - at) for at in range(0, total, each)]) if total else ()
    drops = lengths is None and not node.attrs.get("keepdims", 1)
    return TensorList(tuple(reshaped(part, with_size(part.shape, axis)) if drops else part for part in parts))


@converts("SequenceMap", sequences=True)
def map_over(node: NodeContext, sequence: Operand, *others: Operand) -> Converted:
    count = len(_items(node, sequence))
    columns = [x.items if isinstance(x, TensorList) else [x] * count for x in (sequence, *others)]
    if any(len(column) != count for column in columns):
        raise ShapeError(f"SequenceMap needs sequences of one length, but has {[*map(len, columns)]}")
    results = [node.attrs["body"](operands) for operands in zip(*columns)]
    if any(isinstance(result, TensorList) for row in results for result in row):
        raise FormatError("the body of SequenceMap must give tensors")
    return tuple(TensorList(tuple(row[k] for row in results)) for k in range(len(node.outputs)))
