"""Making blobs of a function's operands, in the dtypes that NumPy's promotion gives them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opframe.graph.nodes import Blob, blobs_in
from opframe.graph.protocols import NumpyFunction, OptionalDType, implements
from opframe.graph.state import Stored, host_array
from opframe.schema.declaration import as_tuple
from opframe.schema.size import Size
from opframe.schema.tensor import BFLOAT16, FLOAT16, HALVES, DType, TensorType, as_dtype, is_inexact

if TYPE_CHECKING:
    from opframe.graph.net import Net

BlobLike: TypeAlias = Any  # a blob, an array, a number, a symbolic size, or a list of them


def op(name: str, *inputs: BlobLike, **attrs: object) -> Blob:
    """Append a built-in op to the net of its inputs, and give its first output."""
    return op_outputs(name, *inputs, **attrs)[0]


def op_outputs(name: str, *inputs: BlobLike, **attrs: Any) -> tuple[Blob, ...]:
    return as_tuple(net_of(inputs)._add(name, inputs, **attrs))


def net_of(values: Sequence[object]) -> "Net":
    for blob in blobs_in(values):
        return blob.net
    raise TypeError("a blob can be the data, but not a size, a count or an axis; of.as_size makes a size of one")


def is_weak(value: object) -> bool:
    """Whether the value takes the dtype of the tensor beside it, as Python's numbers do in NumPy."""
    return type(value) in (int, float, complex, Size)


def _is_symbolic(value: object) -> bool:
    return any(map(_is_symbolic, value)) if isinstance(value, list | tuple) else isinstance(value, Blob | Size)


def operand(net: "Net", value: BlobLike) -> BlobLike:
    """Convert a value to a blob, an array or a weak number. A list that holds blobs or sizes is stacked."""
    if isinstance(value, Blob) or is_weak(value):
        return value
    if _is_symbolic(value):
        return np.stack([as_blob(net, item) for item in value])
    return host_array(value, "an operand")


def as_blob(net: "Net", value: BlobLike, dtype: OptionalDType = None) -> Blob:
    """Make a blob of this dtype. A Python integer that does not fit it is refused, and anything else is cast."""
    value = operand(net, value)
    if isinstance(value, Blob):
        return cast(net._check_own(value, "an operand"), value.dtype if dtype is None else dtype)
    if isinstance(value, Size):
        return net._constant(TensorType((), "int64" if dtype is None else dtype), (value,))
    with np.errstate(all="ignore"):
        array = np.array(value, None if dtype is None else as_dtype(dtype), order="C")
    return net._constant(TensorType(array.shape, array.dtype), Stored(array))


def as_blobs(*values: BlobLike) -> list[Blob]:
    """Make a blob of each value, without promoting any."""
    net = net_of(values)
    return [as_blob(net, value) for value in values]


@implements(np.astype)
def cast(x: Blob, dtype: npt.DTypeLike, *, copy: bool = True) -> Blob:
    return x if x.dtype == as_dtype(dtype) else op("Cast", x, to=as_dtype(dtype))


def floating(x: Blob) -> Blob:
    return x if is_inexact(x.dtype) else cast(x, np.float64)


def widened(x: Blob) -> Blob:
    """Cast a 16-bit float to float32, so that the result of a formula of several ops is rounded only once."""
    return cast(x, np.float32) if x.dtype in HALVES else x


def resolved(resolve: Callable[[list[Any]], Sequence[DType]], operands: Sequence[BlobLike]) -> list[DType]:
    """Call one of NumPy's promotion rules on the operands' dtypes, with `int` or `float` for each weak operand.

    NumPy does not know bfloat16. Here it promotes as float16 does, and the two together give float32.
    """
    kinds = [x.dtype if not is_weak(x) else int if isinstance(x, Size) else type(x) for x in operands]
    halves = {kind for kind in kinds if isinstance(kind, np.dtype) and kind in HALVES}
    stand_in = FLOAT16 if len(halves) == 1 else np.dtype(np.float32)
    found = resolve([stand_in if kind in halves else kind for kind in kinds])
    return [BFLOAT16 if dtype == FLOAT16 and BFLOAT16 in halves else dtype for dtype in found]


def promoted(*values: BlobLike, dtype: OptionalDType = None, net: "Net | None" = None) -> list[Blob]:
    """Make blobs that all have `dtype`, or else the dtype that `np.result_type` gives."""
    net = net or net_of(values)
    operands = [operand(net, value) for value in values]
    if dtype is None:
        (dtype,) = resolved(lambda kinds: [np.result_type(*(k() if type(k) is type else k for k in kinds))], operands)
    return [as_blob(net, value, dtype) for value in operands]


def _on_dtypes(function: NumpyFunction) -> NumpyFunction:
    """These functions read only dtypes, so an empty array can stand for each blob."""
    return lambda *args: function(*(np.empty(0, x.dtype) if isinstance(x, Blob) else x for x in args))


for _function in (np.result_type, np.common_type, np.can_cast, np.iscomplexobj, np.isrealobj):
    implements(_function)(_on_dtypes(_function))
