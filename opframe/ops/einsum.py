"""Einsum, which is decomposed into transposes, sums and matrix products."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opframe.errors import ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.queries import typical_size
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.random_shapes import RandomCall
from opframe.ops.shorthands import arange, reshaped, transposed, wide_dtype
from opframe.schema.size import Dim, broadcast, differ
from opframe.schema.tensor import Array, TensorType

MOST_OPERANDS = 32
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"

Labels = list[str]  # a label for each axis: "a...b" at rank 4 gives ["a", "-2", "-1", "b"]


def _labels(term: str, rank: int) -> Labels:
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        raise ShapeError(f"needs a letter for each axis, but has {term!r} for a tensor of rank {rank}")
    return [*before, *map(str, range(-spare, 0)), *after]


def _parse(equation: str, shapes: Sequence[Sequence[Dim]]) -> tuple[list[Labels], Labels, dict[str, Dim]]:
    """Give the labels of each input, those of the result, and the size of each label."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes) or not all(re.fullmatch(_TERM, term) for term in (*terms, right)):
        raise ShapeError(
            f"needs an equation of {len(shapes)} terms of letters, as in 'ij,jk->ik', but has {equation!r}"
        )
    if len(terms) > MOST_OPERANDS:
        raise ShapeError(f"takes up to {MOST_OPERANDS} inputs, but is given {len(terms)}")
    inputs, sizes = [_labels(term, len(shape)) for term, shape in zip(terms, shapes)], dict[str, Dim]()
    for labels, shape in zip(inputs, shapes):
        for label, size in zip(labels, shape):
            other = sizes.get(label, 1)
            if differ(size, own := shape[labels.index(label)]) or all(map(differ, (size, size, other), (other, 1, 1))):
                raise ShapeError(f"needs one size for {label!r}, but has {own if own != size else other} and {size}")
            sizes[label] = broadcast(size, other)
    spare = sum(not label.isalpha() for label in sizes)
    if not arrow:
        right = "..." + "".join(sorted(label for label in sizes if label.isalpha() and left.count(label) == 1))
    result = _labels(right, len(right.replace("...", "")) + spare * ("..." in right))
    if len(set(result)) < len(result) or not sizes.keys() >= set(result):
        raise ShapeError(f"needs each letter of the result once, and in some input, but has {equation!r}")
    return inputs, result, sizes


@shape_rule("Einsum")
def einsum_type(*Xs: TensorType, equation: str) -> TensorType:
    _, result, sizes = _parse(equation, [X.shape for X in Xs])
    return TensorType([sizes[label] for label in result], Xs[0].dtype)


@reference("Einsum")
def einsum(*Xs: Array, equation: str) -> Array:
    inputs, result, sizes = _parse(equation, [X.shape for X in Xs])
    number, wide = list(sizes).index, wide_dtype(Xs[0].dtype)
    operands: Any = [part for X, labels in zip(Xs, inputs) for part in (X.astype(wide), [*map(number, labels)])]
    return np.asarray(np.einsum(*operands, [*map(number, result)])).astype(Xs[0].dtype)


class _Factor(NamedTuple):
    blob: Blob
    labels: Labels

    def arranged(self, *groups: Sequence[str]) -> Blob:
        """Transpose and reshape the blob to have one axis for each group of labels."""
        size = dict(zip(self.labels, self.blob.shape))
        ordered = transposed(self.blob, [self.labels.index(label) for group in groups for label in group])
        return reshaped(ordered, [math.prod(size[label] for label in group) for group in groups])

    def summed_to(self, kept: Iterable[str]) -> "_Factor":
        wanted = set(kept)
        if not (axes := [axis for axis, label in enumerate(self.labels) if label not in wanted]):
            return self
        return _Factor(ops.ReduceSum(self.blob, axes=axes, keepdims=False), [x for x in self.labels if x in wanted])


def _plain_factor(X: Blob, labels: Labels, sizes: Mapping[str, Dim]) -> _Factor:
    """Make a factor in which no label repeats, by taking diagonals, and no axis is left to broadcast."""
    for label in [label for label in dict.fromkeys(labels) if labels.count(label) > 1]:
        same, others = ([k for k, x in enumerate(labels) if (x == label) == is_same] for is_same in (True, False))
        size, count = X.shape[same[0]], len(same)
        flat = reshaped(transposed(X, [*others, *same]), [*(X.shape[k] for k in others), math.prod([size] * count)])
        X = ops.Gather(flat, arange(X.net, size) * sum(math.prod([size] * k) for k in range(count)), axis=-1)
        labels = [*(labels[k] for k in others), label]
    shape = tuple(sizes[label] for label in labels)
    return _Factor(X if X.shape == shape else ops.Expand(X, shape=shape), labels)


def _contracted(a: _Factor, b: _Factor, kept: set[str], sizes: Mapping[str, Dim]) -> _Factor:
    """Multiply two factors, and sum over every label that is not in `kept`."""
    a, b = a.summed_to([*kept, *b.labels]), b.summed_to([*kept, *a.labels])
    batch, depth = ([x for x in a.labels if x in b.labels and (x in kept) == is_kept] for is_kept in (True, False))
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    lead = [batch] if batch else []
    if not depth:
        product = a.arranged(*lead, rows, []) * b.arranged(*lead, [], columns)
    elif b.labels[-1] in depth:  # MatMul can read b transposed, which saves a copy
        product = ops.MatMul(a.arranged(*lead, rows, depth), b.arranged(*lead, columns, depth), transpose_b=True)
    else:
        product = a.arranged(*lead, rows, depth) @ b.arranged(*lead, depth, columns)
    labels = [*batch, *rows, *columns]
    return _Factor(reshaped(product, [sizes[label] for label in labels]), labels)


@composition("Einsum")
def einsum_ops(*Xs: Blob, equation: str) -> Blob:
    inputs, result, sizes = _parse(equation, [X.shape for X in Xs])
    factors = [_plain_factor(X, labels, sizes) for X, labels in zip(Xs, inputs)]

    def kept_by(pair: tuple[int, int]) -> set[str]:
        later = {label for k, factor in enumerate(factors) if k not in pair for label in factor.labels}
        return later.union(result).intersection([*factors[pair[0]].labels, *factors[pair[1]].labels])

    while len(factors) > 1:  # contract the pair with the smallest result first
        pairs = itertools.combinations(range(len(factors)), 2)
        first, second = min(pairs, key=lambda pair: math.prod(typical_size(sizes[label]) for label in kept_by(pair)))
        factors[first] = _contracted(factors[first], factors[second], kept_by((first, second)), sizes)
        del factors[second]
    Y = factors[0].summed_to(result).arranged(*([label] for label in result))
    return ops.Identity(Y) if any(Y is X for X in Xs) else Y


@cases("Einsum")
def einsum_case(rng: np.random.Generator) -> RandomCall:
    sizes = dict(zip("ijkl", rng.choice([1, 2, 3, 5, 17, 0], 4, p=[0.15, 0.25, 0.25, 0.2, 0.1, 0.05]).tolist()))
    terms = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 4))]
    used, batch = sorted(set("".join(terms))), [[], [2], [3, 1]][rng.integers(3)]
    dots, result = "..." * bool(batch), "".join(rng.permutation(used)[: rng.integers(len(used) + 1)]) if used else ""
    equation = ",".join(dots + term for term in terms) + (f"->{result}{dots}" if rng.random() < 0.7 else "")
    return [[*batch[rng.integers(2) :], *(sizes[x] for x in term)] for term in terms], {"equation": equation}
