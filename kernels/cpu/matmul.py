"""The planners of MatMul and FC, which describe a call as a `Product` and choose how to compute it."""

import math
from dataclasses import replace

import numpy as np

from opframe.runtime.call import Access, Call, Launch, size_class
from opframe.runtime.registry import planner, takes_accesses
from opframe.schema.inference import Typed
from opframe.schema.size import Size, names_in
from opframe.schema.tensor import DType, c_strides

from .native.tasks import Buffer, Step, task
from .native.threads import Program
from .native.values import Pointer
from .product.bfloat16 import has_only_left_narrow, in_words, reads_in_words
from .product.description import Axis, Product, along, count
from .product.dots import dot_steps
from .product.grids import grid, offset_at
from .product.planning import first_of, product_steps

# Up to so many rows, dot products beat packing the right operand. A constant one is packed already, and wins sooner.
MOST_DOT_ROWS, MOST_CONSTANT_DOT_ROWS = 16, 2
LEAST_DOT_K = 64  # each dot product ends in a sum across lanes, which a shorter K does not pay for

Sizes = tuple[int, ...]


def _batch_strides(shape: Sizes, strides: Sizes, rank: int) -> list[int]:
    return [0] * (rank - len(shape)) + [stride if size > 1 else 0 for size, stride in zip(shape[:-2], strides)]


def _matrices(shape: Sizes, access: Access, is_transposed: bool = False) -> tuple[Sizes, Sizes]:
    """Returns the sizes and the strides of an array as a batch of matrices: [..., rows, columns]."""
    sizes, strides, _ = access.view(shape)
    order = [*range(len(sizes) - 2), *((-1, -2) if is_transposed else (-2, -1))]
    return tuple(sizes[axis] for axis in order), tuple(strides[axis] for axis in order)


def _strided_product(dtype: DType, *operands: tuple[Sizes, Sizes]) -> Product:
    (a, of_a), (_, of_b), (y, of_y) = operands
    batch = [Axis(*axis) for axis in zip(y[:-2], *(_batch_strides(*operand, len(y)) for operand in operands))]
    rows = [Axis(y[-2], left=of_a[-2], result=of_y[-2])]
    # A batch axis that the right operand is broadcast along only gives the same product more rows.
    while batch and not batch[-1].right and of_a[-1] == 1 and of_y == c_strides(y):
        rows.insert(0, batch.pop())
    k, columns = Axis(a[-1], left=of_a[-1], right=of_b[-2]), Axis(y[-1], right=of_b[-1])
    return Product(dtype, tuple(batch), tuple(rows), (k,), columns)


def matrix_product(dtype: DType, a: Sizes, b: Sizes) -> Product:
    """Describes the product of contiguous arrays of the shapes `a` and `b`, whose batch axes broadcast."""
    y = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    return _strided_product(dtype, *(_matrices(shape, Access()) for shape in (a, b, y)))


def _describe(call: Call) -> Product | None:
    tensors, flips = (*call.inputs, *call.outputs), (call.attrs["transpose_a"], call.attrs["transpose_b"], False)
    if min(tensor.ndim for tensor in tensors) < 2:
        return None
    operands = [_matrices(tensor.shape, call._access(slot), flips[slot]) for slot, tensor in enumerate(tensors)]
    return _strided_product(tensors[2].dtype, *operands)


def _takes_transpose(typed: Typed, slot: int, access: Access) -> bool:
    """A Transpose is absorbed if the rows or the columns of a matrix stay adjacent; in the result, the columns."""
    if access.axes is None or min(tensor.ndim for tensor in typed.inputs if tensor) < 2:
        return False
    return len(access.axes) - 1 in access.axes[-1 if slot == 2 else -2 :]


def _for_class(call: Call, product: Product) -> Product:
    """Where only the rows of a layer vary, one blocking serves a class of sizes, and the steps take the true count."""
    if call._symbolic is None or any(access.axes for access in call._accesses):
        return product
    left, right = (tensor.shape for tensor in call._symbolic.inputs[:2])
    if len(right) != 2 or call.attrs.get("transpose_a") or any(names_in((left[-1], right))):
        return product
    most = math.prod(
        size_class(own) if isinstance(dim, Size) else own for dim, own in zip(left[:-1], call.inputs[0].shape)
    )
    return replace(product, rows=(product.rows[-1]._replace(size=most),), true_rows=math.prod(left[:-1]))


def _plan(call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer, bias: Buffer | None) -> Launch:
    product = _for_class(call, in_words(call, product))
    methods = [lambda call: product_steps(call, product, left, right, result, bias, call.epilogue)]
    (k,) = product.k
    if k.left == k.right == 1 and k.size >= LEAST_DOT_K and not call._accesses:
        has_few_rows = count(product.rows) <= (MOST_CONSTANT_DOT_ROWS if call.constant[1] else MOST_DOT_ROWS)
        methods.insert(0 if has_few_rows else 1, lambda call: dot_steps(call, product, left, right, result, bias))
    program = Program(first_of(call, methods), call.threads)
    return program if product.true_rows is None else call._serving_class(program.at)


@planner("MatMul", device="cpu", dtypes="float", epilogue=True)
@takes_accesses(_takes_transpose)
def plan_matmul(call: Call) -> Launch | None:
    if (product := _describe(call)) is None:
        return None
    a, b, y = (Buffer(slot, product.dtype) for slot in range(3))
    return _plan(call, product, a, b, y, None)


@planner("FC", device="cpu", dtypes="float", epilogue=True)
@takes_accesses(reads_in_words)
def plan_fc(call: Call) -> Launch | None:
    if has_only_left_narrow(call):
        return None
    (features, weights, bias), dtype = call.inputs, call.outputs[0].dtype
    columns, k = weights.shape
    rows = Axis(math.prod(features.shape[:-1]), left=k, result=columns)
    product = Product(dtype, batch=(), rows=(rows,), k=(Axis(k, left=1, right=1),), columns=Axis(columns, right=k))
    x, w, b, y = (Buffer(slot, dtype) for slot in range(4))
    return _plan(call, product, x, w, y, None if bias is None else b)


@task
def _multiply_integers(
    begin: int, end: int, a: Pointer, b: Pointer, y: Pointer, lefts: Pointer, rights: Pointer, k: Axis, columns: Axis
) -> None:
    """An item is a row of the result. `lefts` and `rights` are grids of where its operands start."""
    for row in range(begin, end):
        left, right, result = a + offset_at(lefts, row), b + offset_at(rights, row), y + row * columns.size
        for column in range(columns.size):
            result[column] = 0
        for i in range(k.size):
            for column in range(columns.size):
                result[column] += left[i * k.left] * right[i * k.right + column * columns.right]


@planner("MatMul", device="cpu", dtypes=("int32", "int64"))
def plan_integer_matmul(call: Call) -> Program | None:
    if (product := _describe(call)) is None:
        return None
    rows, (k,) = (*product.batch, *product.rows), product.k
    step = Step(
        _multiply_integers,
        count(rows),
        *(Buffer(slot, product.dtype) for slot in range(3)),
        grid(along(rows, "left")),
        grid(along(rows, "right")),
        k,
        product.columns,
        flops=32 * call.outputs[0].size * k.size,
    )
    return Program([step], call.threads)
