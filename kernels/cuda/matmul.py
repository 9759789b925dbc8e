"""MatMul and FC."""

import math
from typing import Any

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .indexing import Access, packed
from .launch import Buffer, Program
from .product import Product


@planner("MatMul", device="cuda", strides=True)
def plan_matmul(call: Call) -> Program | None:
    (a, b), (y,), flips = call.inputs, call.outputs, (call.attrs["transpose_a"], call.attrs["transpose_b"])
    if a.ndim < 2 or b.ndim < 2:
        return None
    batch = list(range(y.ndim - 2))
    sizes: dict[Any, int] = dict(zip([*batch, "row", "column"], y.shape))
    result = Access(Buffer(2, y.dtype), packed(sizes, sizes))
    sizes["depth"] = a.shape[-2 if flips[0] else -1]

    def operand(slot: int, *matrix: str) -> Access:
        x = call.inputs[slot]
        axes = [*batch[y.ndim - x.ndim :], *(matrix[::-1] if flips[slot] else matrix)]
        return Access(
            Buffer(slot, x.dtype), {n: s for n, size, s in zip(axes, x.shape, call.strides[slot]) if size > 1}
        )

    left, right = operand(0, "row", "depth"), operand(1, "depth", "column")
    # A batch axis that only one operand has makes its matrix taller or wider.
    rows = [axis for axis in batch if not right.stride_along(axis)]
    columns = [axis for axis in batch if right.stride_along(axis) and not left.stride_along(axis)]
    common = [axis for axis in batch if right.stride_along(axis) and left.stride_along(axis)]
    product = Product(sizes, common, [*rows, "row"], [*columns, "column"], ["depth"], left, right)
    return Program(product.steps(call, result))


@planner("FC", device="cuda")
def plan_fc(call: Call) -> Program:
    x, w, b = call.inputs
    sizes: dict[Any, int] = {"row": math.prod(x.shape[:-1]), "column": w.shape[0], "depth": w.shape[1]}

    def array(slot: int, *axes: str) -> Access:
        return Access(Buffer(slot, x.dtype), packed(sizes, axes))

    product = Product(sizes, [], ["row"], ["column"], ["depth"], array(0, "row", "depth"), array(1, "column", "depth"))
    return Program(product.steps(call, array(3, "row", "column"), b and array(2, "column")))
