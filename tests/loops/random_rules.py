"""Seeded random indexed rules, which use every part of the language."""

import random

import numpy as np

import opframe as of

SCHEMA = """
RandomRule:
  types: {T: float}
  inputs:
    A: "T[N, C, H, W]"
    B: "T[N, H, W]"
    V: "T[C, 3]"
    ids: "int64[H, W]"
    counts: "int32[C, W]"
    mask: "bool[N, W]"
  outputs: {Y: T, Z: T, I: int64}
  ordered: [A]
  attrs:
    seed: {type: int}
"""
FLOATS = (0, 1, 2)  # the positions of the inputs that have gradients
WILD = [-(2**63), 2**63 - 1, 2**32, -(2**31), 2**62, -1]
_MOST_INDICES = 4  # that one value depends on, since the interpreter needs memory for all their points


def random_inputs(rng, sizes, dtype, order="NCHW", is_wild=False):
    """Wild inputs have ties, NaN, and places as far away as their dtypes allow."""
    N, C, H, W = sizes
    floats = [rng.standard_normal(shape).astype(dtype) for shape in (sizes, (N, H, W), (C, 3))]
    ids = rng.integers(-1, max(sizes) + 1, (H, W))
    if is_wild:
        ids = np.where(rng.random(ids.shape) < 0.2, rng.choice(WILD, ids.shape), ids)
        floats = [np.where(rng.random(x.shape) < 0.02, np.nan, np.rint(x * 2) / 2).astype(dtype) for x in floats]
    if order == "NHWC":
        floats[0] = np.ascontiguousarray(np.moveaxis(floats[0], 1, -1))
    return [*floats, ids, rng.integers(-2, 5, (C, W), np.int32), rng.random((N, W)) < 0.5]


def random_rule(A, B, V, ids, counts, mask, *, seed):
    writer = _Writer(seed, [A, A, B, V], [ids, counts], mask)
    scope = writer.some_indices()
    first = writer.real(scope, 3)
    if writer.chance(0.5):  # so that the outputs share their work
        index = writer.choice(scope)
        second, left = writer.reduced(first, [index]), _without(scope, [index])
    else:
        left = writer.some_indices()
        second = writer.real(left, 1)
    return writer.tensor(first, scope), writer.tensor(second, left), writer.tensor(writer.integer(scope, 2), scope)


def _without(scope, indices):
    return [index for index in scope if all(index is not other for other in indices)]


class _Writer(random.Random):
    """Each method gives a value that depends on no index but those of `scope`."""

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, floats, integers, mask):
        super().__init__(seed)
        self.floats, self.integers, self.mask = floats, integers, mask
        N, C, H, W = floats[0].shape
        self.sizes = [N, C, H, W, 3, 2, 7, (W + 1) // 2, H + 2]
        self.pool = list(of.indices(*self.sizes))

    def chance(self, share):
        return self.random() < share

    def some_indices(self):
        main = [index for index in self.pool[:4] if self.chance(0.75)]
        scope = (main + self.sample(self.pool[4:], self.chance(0.3) or not main))[-_MOST_INDICES:]
        return self.sample(scope, len(scope)) if self.chance(0.3) else scope

    def tensor(self, value, scope):
        is_flattened = len(scope) > 1 and self.chance(0.25)
        return value.tensor(*scope[:-2], tuple(scope[-2:])) if is_flattened else value.tensor(*scope)

    def matching(self, size, scope):
        wanted = getattr(getattr(size, "node", None), "attr", size)
        return next((index for index in scope if index.node.extent == wanted), None)

    def place(self, size, scope, depth):
        """A place on an axis, and whether it may lie outside."""
        own, kind = self.matching(size, scope), self.random()
        if own is not None and kind < 0.7:
            return (own if kind < 0.63 else size - 1 - own), False
        if not scope:
            return self.randint(0, 1), True
        index = self.choice(scope) if own is None else own
        if depth > 0 and self.chance(0.35):
            return self.integer(self.sample(scope, min(len(scope), 2)), depth - 1), True
        other, shift = self.choice(scope), self.randint(-2, 1)
        return self.choice([index + shift, 2 * index + shift, index + other - 1, index - other, index // 2, 1]), True

    def places(self, shape, scope, depth):
        found = [self.place(size, scope, depth) for size in shape]
        return tuple(place for place, _ in found), any(may_leave for _, may_leave in found)

    def read(self, tensor, scope, depth):
        at, may_leave = self.places(tensor.shape, scope, depth)
        return (tensor.padded(self.choice([0, 0, 1])) if may_leave else tensor)[at]

    def condition(self, scope, depth):
        if self.chance(0.4):
            return self.read(self.mask, scope, 0) != 0
        return self.integer(scope, depth - 1) > 1 if self.chance(0.6) else self.read(self.floats[2], scope, 0) > 0.3

    def integer(self, scope, depth):
        kind = self.choice(["read", "read", "floor"] + ["arg", "count", "remainder", "scatter"] * (depth > 0))
        if kind == "read":
            return self.read(self.choice(self.integers), scope, depth)
        if kind == "floor":
            return np.floor(self.read(self.floats[2], scope, 0) * self.choice([3, 3, 1e30]) + 0.3).astype(int)
        if kind == "remainder":
            return self.integer(scope, depth - 1) % self.choice([3, *self.sizes[1:4]])
        if kind == "scatter":
            return self.read(self.scattered(self.integer, depth), scope, 0)
        inner, (index, *_) = self.widened(scope, 1)
        if kind == "count":
            return getattr(self.condition(inner, depth), self.choice(["sum", "max"]))(index).astype("int64")
        return getattr(self.real(inner, 0), self.choice(["argmax", "argmin"]))(index)

    def widened(self, scope, count):
        """Some indices to reduce over, which may be in use already, and a scope that has them."""
        bound = self.sample(self.pool, count)
        return _without(scope, bound)[count - _MOST_INDICES :] + bound, bound

    def reduced(self, value, bound):
        kind = self.choice(["sum", "sum", "mean", "max", "min", "prod"])
        if kind == "prod":
            return (1 + np.tanh(value) / 8).prod(*bound)
        result = getattr(value, kind)(*bound)
        # An empty index would give infinity or NaN, which hides whatever else is computed.
        is_empty = sum(self.sizes[[one is index for one in self.pool].index(True)] == 0 for index in bound) > 0
        return result if kind == "sum" else np.where(is_empty, 0, result)

    def scattered(self, make, depth):
        scope = self.some_indices()
        shape = self.sample(self.sizes, self.randint(1, 3))
        at, may_leave = self.places(shape, scope, 1)
        combine = self.choice(["sum", "sum", "sum", "max", "min"])
        return of.scatter(make(scope, depth - 1), at, shape, combine, drop=may_leave)

    def scanned(self, scope, depth):
        t, reverse = self.choice(scope), self.chance(0.4)
        others = _without(scope, [t])
        x, gate = self.real(scope, depth - 1), np.tanh(self.real(scope, 0))
        start = self.real(others, 0) if self.chance(0.5) else self.choice([0, 0.5])
        kind = self.choice(["linear", "peak", "pair", "counted", "mixing" if others else "linear"])
        if kind == "linear":
            return of.scan(lambda h: gate * h + x, t, start, reverse)
        if kind == "peak":
            return of.scan(lambda h: np.maximum(0.9 * h, x), t, start, reverse)
        if kind == "pair":
            first, second = of.scan(lambda h: (gate * h[1] + x, np.tanh(h[0])), t, (start, 1), reverse)
            return self.choice([first, first - second])
        if kind == "counted":  # the state decides what is read
            table, moves = self.floats[3].padded(), self.condition(scope, 0)
            return of.scan(lambda h: (h[0] + moves, h[1] * gate + table[h[0] % 4, 1]), t, (0, start), reverse)[1]
        across, reduction = self.choice(others), self.choice(["mean", "max"])
        return of.scan(lambda h: x + gate * getattr(np.tanh(h + x), reduction)(across), t, start, reverse)

    def real(self, scope, depth):
        kinds = ["unary", "binary", "binary", "where", "reduce", "reduce", "again", "scatter", "scan", "reuse"]
        kind = self.choice(kinds) if depth and scope else "read"
        if kind == "read":
            return self.read(self.choice(self.floats), scope, 1)
        if kind == "unary":
            functions = [np.tanh, np.negative, lambda x: np.exp(-x * x), lambda x: np.sqrt(1 + x * x)]
            return self.choice(functions)(self.real(scope, depth - 1))
        if kind == "binary":
            function = self.choice([np.add, np.multiply, np.multiply, np.subtract, lambda a, b: a / (2 + b * b)])
            return function(self.real(scope, depth - 1), self.real(scope, self.randrange(depth)))
        if kind == "where":
            return np.where(self.condition(scope, 1), self.real(scope, depth - 1), self.real(scope, 0))
        if kind == "reduce":
            inner, bound = self.widened(scope, self.choice([1, 1, 2]))
            return self.reduced(self.real(inner, depth - 1) * self.real(inner, 0), bound)
        if kind == "reuse":
            value = self.real(scope, depth - 1)
            return value - 0.7 * self.reduced(value, [self.choice(scope)])
        if kind == "again":
            inner = scope if self.chance(0.6) else self.some_indices()
            tensor = self.tensor(self.real(inner, depth - 1), inner)
            return self.read(tensor, scope, 1) + 0.3 * self.read(tensor, scope, 0)
        return (
            self.read(self.scattered(self.real, depth), scope, 1) if kind == "scatter" else self.scanned(scope, depth)
        )
