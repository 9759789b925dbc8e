"""Scaled dot-product attention."""

import math
from typing import Any, NamedTuple

import numpy as np

from opframe.errors import ShapeError
from opframe.loops.tensors import Tensor, indices
from opframe.loops.values import Value
from opframe.ops.definitions import cases, indexed, reference, shape_rule
from opframe.ops.random_shapes import RandomCall, narrowed
from opframe.ops.shorthands import broadcast_place, where
from opframe.schema.indexing import by_heads
from opframe.schema.size import Dim, differ
from opframe.schema.tensor import Array, TensorType, broadcast_shapes, shapes_differ


def _checked_heads(name: str, tensor: TensorType, heads: int | None) -> tuple[Dim, ...]:
    if tensor.ndim not in (3, 4) or (tensor.ndim == 3 and (heads is None or differ(tensor.shape[2] % heads, 0))):
        raise ShapeError(
            f"needs {name} of rank 4, or of rank 3 with a number of heads that divides its last size, "
            f"but has {tensor.shape} and {heads} heads"
        )
    return by_heads(tensor.shape, heads)[0]


@shape_rule("Attention")
def attention_type(
    Q: TensorType,
    K: TensorType,
    V: TensorType,
    mask: TensorType | None,
    *,
    q_num_heads: int | None,
    kv_num_heads: int | None,
) -> TensorType:
    batch, heads, length, depth = _checked_heads("Q", Q, q_num_heads)
    keys, values = _checked_heads("K", K, kv_num_heads), _checked_heads("V", V, kv_num_heads)
    if shapes_differ(keys, (batch, *values[1:3], depth)) or differ(values[0], batch):
        raise ShapeError(f"needs K to be {(batch, *values[1:3], depth)} by heads, as Q and V say, but it is {keys}")
    if keys[1] == 0 or differ(heads % keys[1], 0):
        raise ShapeError(f"needs the {heads} heads of Q to be a multiple of the {keys[1]} of K")
    scores = (batch, heads, length, keys[2])
    if mask and (mask.dtype not in (bool, Q.dtype) or shapes_differ(broadcast_shapes(mask.shape, scores), scores)):
        raise ShapeError(f"needs a mask of bool or {Q.dtype} that broadcasts to {scores}, but has {mask}")
    return TensorType((batch, heads, length, values[3]) if Q.ndim == 4 else (batch, length, heads * values[3]), Q.dtype)


def _heads_first(X: Array, heads: int) -> Array:
    wide = X.astype(np.float64)
    return wide if X.ndim == 4 else wide.reshape(*X.shape[:2], heads, X.shape[2] // heads).swapaxes(1, 2)


@reference("Attention")
def attention(Q: Array, K: Array, V: Array, mask: Array | None, **attrs: Any) -> Array:
    q = _heads_first(Q, attrs["q_num_heads"])
    k, v = (_heads_first(X, attrs["kv_num_heads"]) for X in (K, V))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(max(q.shape[3], 1)) if attrs["scale"] is None else attrs["scale"])
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    if attrs["is_causal"]:
        scores = np.where(np.arange(k.shape[2]) <= np.arange(q.shape[2])[:, None] + attrs["past"], scores, -np.inf)
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(largest == -np.inf, 0, largest))
    total = weights.sum(-1, keepdims=True)
    is_zero = {"masked": total == 0, "undefined": ~(total > 0), "none": False}[attrs["zero_rows"]]
    Y = np.where(is_zero, 0, weights @ v / total).astype(Q.dtype)
    return Y if Q.ndim == 4 else Y.swapaxes(1, 2).reshape(*Q.shape[:2], q.shape[1] * v.shape[3])


class _Heads(NamedTuple):
    """This reads Q, K or V as [batch, head, position, feature], whether its rank is 3 or 4."""

    tensor: Tensor
    given: int  # the attribute that gives the number of heads, which only a tensor of rank 3 needs

    @property
    def heads(self) -> int | Value:
        return self.tensor.shape[1] if self.tensor.ndim == 4 else self.given

    @property
    def length(self) -> int | Value:
        return self.tensor.shape[-2]

    @property
    def width(self) -> Any:
        return self.tensor.shape[3] if self.tensor.ndim == 4 else self.tensor.shape[2] // self.given

    def at(self, b: Value, head: Value, position: Value, feature: Value) -> Value:
        X = self.tensor
        return X[b, head, position, feature] if X.ndim == 4 else X[b, position, head * self.width + feature]


@indexed("Attention")
def attention_rule(Q: Tensor, K: Tensor, V: Tensor, mask: Tensor | None, **attrs: Any) -> Tensor:
    q, k, v = _Heads(Q, attrs["q_num_heads"]), _Heads(K, attrs["kv_num_heads"]), _Heads(V, attrs["kv_num_heads"])
    group = q.heads // k.heads
    # Each `shared` head of K and V serves `group` heads of Q. i counts queries, j keys, and d and e features.
    b, shared, member, i, j, d, e = indices(Q.shape[0], k.heads, group, q.length, k.length, q.width, v.width)
    head = shared * group + member
    scale = 1 / np.sqrt(np.maximum(q.width, 1)) if attrs["scale"] is None else attrs["scale"]
    score = (q.at(b, head, i, d) * k.at(b, shared, j, d)).sum(d) * scale
    if mask is not None:
        bias = mask[broadcast_place((b, head, i, j), mask.shape)]
        score = score + (where(bias, 0.0, -math.inf) if mask.dtype == bool else bias)
    if attrs["is_causal"]:
        score = where(j <= i + attrs["past"], score, -math.inf)
    weight = np.exp(score - where(score.max(j) == -math.inf, 0, score.max(j)))
    total, Y = weight.sum(j), (weight * v.at(b, shared, j, e)).sum(j)
    if attrs["zero_rows"] == "none":
        Y = Y / total
    else:
        is_zero = total == 0 if attrs["zero_rows"] == "masked" else ~(total > 0)
        Y = where(is_zero, 0, Y / where(is_zero, 1, total))
    return Y.tensor(b, (shared, member), i, e) if Q.ndim == 4 else Y.tensor(b, i, (shared, member, e))


@cases("Attention")
def attention_case(rng: np.random.Generator) -> RandomCall:
    batch, shared, group = rng.choice([1, 1, 2, 3], 3).tolist()
    length, keys = rng.choice([1, 2, 5, 9, 26, 0], p=[0.2, 0.2, 0.2, 0.2, 0.15, 0.05]), rng.choice([1, 3, 10, 133])
    (depth, width), are_joined = rng.choice([1, 3, 8, 13], 2), rng.random(2) < 0.3

    def shape(heads: int, positions: int, features: int, is_joined: bool) -> list[int]:
        return [batch, positions, heads * features] if is_joined else [batch, heads, positions, features]

    masked = narrowed(rng, [batch, shared * group, length, keys])
    inputs = [shape(shared * group, length, depth, are_joined[0])]
    inputs += [shape(shared, keys, features, are_joined[1]) for features in (depth, width)]
    attrs = {"q_num_heads": shared * group, "kv_num_heads": shared, "scale": [None, 0.3][rng.integers(2)]}
    attrs |= {"is_causal": rng.random() < 0.4, "past": rng.choice([0, max(keys - length, 0)])}
    return [*inputs, [None, masked, rng.random(masked) < 0.8][rng.integers(3)]], attrs
