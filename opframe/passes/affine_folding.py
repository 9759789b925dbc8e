"""Fold per-channel scales and shifts, such as SpatialBN's, into the weights and bias of the op before them."""

import functools
from typing import NamedTuple

import numpy as np

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs, typical_elements
from opframe.graph.rewriting import Copier, rewrite, users_of
from opframe.loops.loop import operands_of
from opframe.loops.rules import formula_of
from opframe.passes.editing import view_as
from opframe.passes.premises import Evaluator, Premises, decide
from opframe.passes.queries import Users, output_channel_axis
from opframe.schema.tensor import Array

# No weight, bias, scale or shift may be larger than this, before or after folding. That keeps products far from
# overflow. It also spares `x + 2**23 - 2**23`, which programs write to round a float32.
LARGEST = 2.0**22


class _Link(NamedTuple):
    """An op in the chain after a layer. It computes `x <operator> operand`."""

    op: Op
    operator: str
    operand: Blob


def _arithmetic(op: Op) -> tuple[str, Blob, Blob] | None:
    """The operator and operands of an op that is one sum, difference, product or quotient."""
    if not op._schema.is_pointwise or len(op.outputs) > 1 or any(operand.values for operand in op._schema.inputs):
        return None
    formula = formula_of(op._schema, op._typed)
    (result,), inputs = formula.results, dict(zip(operands_of(formula.operand_dtypes), data_inputs(op)))
    if result.op not in ("Add", "Sub", "Mul", "Div") or len(inputs) != 2 or set(result.args) != set(inputs):
        return None
    return result.op, inputs[result.args[0]], inputs[result.args[1]]


def _is_per_channel(operand: Blob, layer: Op) -> bool:
    rank = layer.outputs[0].ndim
    sizes = enumerate(operand.shape, rank - operand.ndim)
    return operand.ndim <= rank and all(size == 1 or axis == output_channel_axis(layer) for axis, size in sizes)


def _folded(layer: Op, operator: str, operand: Blob) -> Blob:
    """Appends the layer again, with the scale or the shift in its weights and bias."""
    assert layer._schema.affine is not None
    net, inputs, (weights, bias) = operand.net, list(layer.inputs), layer._schema.affine
    vector = net._add("Expand", [view_as(operand, (typical_elements(operand),))], shape=inputs[weights].shape[:1])
    if operator in ("Mul", "Div"):
        column = view_as(vector, (*vector.shape, *[1] * (inputs[weights].ndim - 1)))
        inputs[weights] = net._add(operator, [inputs[weights], column])
    if inputs[bias] is not None or operator in ("Add", "Sub"):
        inputs[bias] = net._add(operator, [0 if inputs[bias] is None else inputs[bias], vector])
    folded: Blob = net._add(layer._key, inputs, **layer.attrs)
    return folded


def _chain(layer: Op, constant: set[Blob], users: Users) -> list[_Link]:
    """The scales and shifts after the layer, as far as each is the only reader of the one before."""
    chain, x = [], layer.outputs[0]
    while len(users[x]) == 1 and (op := users[x][0]) and (arithmetic := _arithmetic(op)):
        operator, left, operand = arithmetic
        if operator in ("Add", "Mul") and left is not x:
            left, operand = operand, left
        if left is not x or operand not in constant or op.outputs[0].type != x.type:
            break
        if not _is_per_channel(operand, layer):
            break
        chain.append(_Link(op, operator, operand))
        x = op.outputs[0]
    return chain


def _magnitudes(weights: Array) -> Array:
    """For each channel, the smallest weight that is not 0 and the largest, in two rows. Both are 0 if all are."""
    sizes, axes = np.abs(weights), tuple(range(1, weights.ndim))
    largest, smallest = sizes.max(axes, initial=0), sizes.min(axes, initial=np.inf)
    if not smallest.all():
        smallest = np.where(sizes == 0, np.inf, sizes).min(axes)
    return np.stack([np.minimum(smallest, largest), largest])


def _is_moderate(*arrays: Array) -> bool:
    return all(np.all(np.abs(array) <= LARGEST) for array in arrays)  # a NaN fails


def _foldable(weights: Blob, bias: Blob | None, chain: list[_Link], values: Evaluator) -> int:
    """How many links of the chain can be folded without changing the result. It repeats `_folded` in NumPy."""
    shift = np.zeros(1, weights.dtype) if bias is None else values(bias)
    gain, smallest_normal = np.ones(1, weights.dtype), np.finfo(weights.dtype).tiny
    is_scaled = any(link.operator in ("Mul", "Div") for link in chain)
    magnitudes = _magnitudes(values(weights)) if is_scaled else gain
    count, flips_zero = 0, np.zeros(1, bool)
    for length, link in enumerate(chain, 1):
        operand = values(link.operand).ravel()
        if not _is_moderate(operand, magnitudes, shift):
            break
        if link.operator in ("Mul", "Div"):
            scale = np.multiply if link.operator == "Mul" else np.divide
            before = magnitudes
            magnitudes, shift, gain = (scale(array, operand) for array in (magnitudes, shift, gain))
            # A weight that underflows loses its share of a huge input, and makes NaN of an infinite one.
            if np.any((np.abs(magnitudes) < smallest_normal) & (before != 0) & (operand != 0)):
                break
            flips_zero = flips_zero | (operand <= 0)  # that can give -0, where the layer's own sum gives +0
        else:
            addend = operand if link.operator == "Add" else -operand
            shift = shift + addend
            flips_zero = flips_zero & (addend == 0) & np.signbit(addend)
        if not _is_moderate(magnitudes, shift, gain):
            break
        if not flips_zero.any():
            count = length
    return count


def fold_affine(net: Net, device: str, premises: Premises) -> Net:
    constant, users = constant_blobs(net), users_of(net)
    folds: dict[Op, tuple[Blob, _Link]] = {}  # for each op to fold, the blob that it reads and its link
    for layer in net._ops:
        if not layer._schema.affine or (x := layer.outputs[0]).dtype.kind != "f":
            continue
        weights, bias = (layer.inputs[position] for position in layer._schema.affine)
        if weights is None or not all(b is None or (b in constant and b.dtype == x.dtype) for b in (weights, bias)):
            continue
        if chain := _chain(layer, constant, users):
            for link in chain[: decide(functools.partial(_foldable, weights, bias, chain), premises) or 0]:
                folds[link.op], x = (x, link), link.op.outputs[0]

    def visit(copier: Copier, op: Op) -> bool:
        if op in folds:
            x, link = folds[op]
            layer = copier[x]._op
            assert layer is not None
            copier.replace(op, lambda *_: _folded(layer, link.operator, copier[link.operand]))
        return op in folds

    return rewrite(net, visit) if folds else net
