"""MatMul and FC, as products over named axes."""

import math
from collections.abc import Hashable

from opframe.runtime.call import Call
from opframe.runtime.registry import planner

from .indexing import Addressing, contiguous_strides
from .launch import ArraySlot, GridProgram
from .product import TiledProduct


@planner("MatMul", device="cuda", strides=True)
def plan_matmul(call: Call) -> GridProgram | None:
    (a, b), (y,), flips = call.inputs, call.outputs, (call.attrs["transpose_a"], call.attrs["transpose_b"])
    if a.ndim < 2 or b.ndim < 2:
        return None  # the op's composition makes matrices of vectors
    batch = list(range(y.ndim - 2))
    sizes: dict[Hashable, int] = dict(zip([*batch, "row", "column"], y.shape))
    result = Addressing(ArraySlot(2, y.dtype), contiguous_strides(sizes, sizes))
    sizes["k"] = a.shape[-2 if flips[0] else -1]

    def operand(slot: int, *matrix: str) -> Addressing:
        x = call.inputs[slot]
        axes = [*batch[y.ndim - x.ndim :], *(matrix[::-1] if flips[slot] else matrix)]
        return Addressing(
            ArraySlot(slot, x.dtype), {n: s for n, size, s in zip(axes, x.shape, call.strides[slot]) if size > 1}
        )

    left, right = operand(0, "row", "k"), operand(1, "k", "column")
    # A batch axis that only one operand has makes its matrix taller or wider.
    rows = [axis for axis in batch if not right.stride_along(axis)]
    columns = [axis for axis in batch if right.stride_along(axis) and not left.stride_along(axis)]
    common = [axis for axis in batch if right.stride_along(axis) and left.stride_along(axis)]
    product = TiledProduct(sizes, common, [*rows, "row"], [*columns, "column"], ["k"], left, right)
    return GridProgram(product.steps(call, result))


@planner("FC", device="cuda")
def plan_fc(call: Call) -> GridProgram:
    x, w, b = call.inputs
    sizes: dict[Hashable, int] = {"row": math.prod(x.shape[:-1]), "column": w.shape[0], "k": w.shape[1]}

    def array(slot: int, *axes: str) -> Addressing:
        return Addressing(ArraySlot(slot, x.dtype), contiguous_strides(sizes, axes))

    product = TiledProduct(sizes, [], ["row"], ["column"], ["k"], array(0, "row", "k"), array(1, "column", "k"))
    return GridProgram(product.steps(call, array(3, "row", "column"), b and array(2, "column")))
