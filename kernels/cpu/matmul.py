"""MatMul and FC."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opframe.runtime.call import Call, Launch, size_class
from opframe.runtime.registry import planner
from opframe.schema.size import Size, names_in
from opframe.schema.tensor import DType, c_strides

from .native.tasks import Buffer, Step, task
from .native.threads import Program
from .product.description import Axis, Product
from .product.dots import dot_steps
from .product.grids import grid, offset_at
from .product.planning import first_of, product_steps

# Up to these rows, reading the weights in place beats packing them, or reading them packed.
MOST_DOT_ROWS, MOST_CONSTANT_DOT_ROWS = 16, 2
LEAST_DOT_K = 64  # every result costs a sum across lanes


Sizes = tuple[int, ...]


def _batch_strides(shape: Sizes, rank: int) -> list[int]:
    strides = [stride if size > 1 else 0 for size, stride in zip(shape[:-2], c_strides(shape))]
    return [0] * (rank - len(shape)) + strides


def matrix_product(dtype: DType, a: Sizes, b: Sizes, transpose_a: bool = False, transpose_b: bool = False) -> Product:
    """Of contiguous matrices of the shapes `a` and `b`, whose batch axes broadcast."""
    rows, k = a[:-3:-1] if transpose_a else a[-2:]
    columns = b[-2 if transpose_b else -1]
    y = (*np.broadcast_shapes(a[:-2], b[:-2]), rows, columns)
    row_step, left_step = (1, rows) if transpose_a else (k, 1)
    right_step, column_stride = (1, k) if transpose_b else (columns, 1)
    batch = [Axis(*axis) for axis in zip(y[:-2], *(_batch_strides(shape, len(y)) for shape in (a, b, y)))]
    row_axes = [Axis(rows, left=row_step, result=columns)]
    while batch and not batch[-1].right and not transpose_a:
        row_axes.insert(0, batch.pop())
    k_axis = Axis(k, left=left_step, right=right_step)
    return Product(dtype, tuple(batch), tuple(row_axes), (k_axis,), Axis(columns, right=column_stride))


def _describe(call: Call) -> Product | None:
    a, b = call.inputs
    return matrix_product(a.dtype, a.shape, b.shape, **call.attrs) if min(a.ndim, b.ndim) > 1 else None


def _for_class(call: Call, product: Product) -> Product:
    """Where only the rows of a layer vary, one blocking serves a class of sizes, and the steps take the true count."""
    if call._symbolic is None:
        return product
    left, right = (tensor.shape for tensor in call._symbolic.inputs[:2])
    if len(right) != 2 or call.attrs.get("transpose_a") or any(names_in((left[-1], right))):
        return product
    most = math.prod(
        size_class(own) if isinstance(dim, Size) else own for dim, own in zip(left[:-1], call.inputs[0].shape)
    )
    return replace(product, rows=(product.rows[-1]._replace(size=most),), true_rows=math.prod(left[:-1]))


def _plan(call: Call, product: Product, left: Buffer, right: Buffer, result: Buffer, bias: Buffer | None) -> Launch:
    product = _for_class(call, product)
    methods = [
        partial(
            product_steps, product=product, left=left, right=right, result=result, bias=bias, epilogue=call.epilogue
        )
    ]
    (k,) = product.k
    if k.left == k.right == 1 and k.size >= LEAST_DOT_K:
        dots = partial(dot_steps, product=product, left=left, right=right, result=result, bias=bias)
        few = math.prod(axis.size for axis in product.rows) <= (
            MOST_CONSTANT_DOT_ROWS if call.constant[1] else MOST_DOT_ROWS
        )
        methods.insert(0 if few else 1, dots)
    program = Program(first_of(call, methods), call.threads)
    return program if product.true_rows is None else call._serving_class(program.at)


@planner("MatMul", device="cpu", dtypes="float", epilogue=True)
def plan_matmul(call: Call) -> Launch | None:
    if (product := _describe(call)) is None:
        return None
    a, b, y = (Buffer(slot, product.dtype) for slot in range(3))
    return _plan(call, product, a, b, y, None)


@planner("FC", device="cpu", dtypes="float", epilogue=True)
def plan_fc(call: Call) -> Launch:
    features, weights, bias = call.inputs
    columns, k = weights.shape
    rows = Axis(math.prod(features.shape[:-1]), left=k, result=columns)
    product = Product(weights.dtype, (), (rows,), (Axis(k, left=1, right=1),), Axis(columns, right=k))
    x, w, b, y = (Buffer(slot, weights.dtype) for slot in range(4))
    return _plan(call, product, x, w, y, None if bias is None else b)


@task
def _multiply_integers(
    begin: int, end: int, a: Any, b: Any, y: Any, lefts: Any, rights: Any, k: Axis, columns: Axis
) -> None:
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
        math.prod(axis.size for axis in rows),
        *(Buffer(slot, product.dtype) for slot in range(3)),
        grid((axis.size, axis.left) for axis in rows),
        grid((axis.size, axis.right) for axis in rows),
        k,
        product.columns,
        flops=32 * call.outputs[0].size * k.size,
    )
    return Program([step], call.threads)
