"""A product, a softmax and another product become Attention, which never holds all the scores.

The scales around the first product, the transposes that split and join the heads, and the copies that repeat shared
heads go into it too. The pattern is left alone where anything else reads a part of it, as a gradient does.
"""

import math
from typing import NamedTuple

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Build, Copier, replace_ops, users_of
from opframe.passes.editing import last_two_swapped, transposed, view_as
from opframe.passes.queries import Users, constant_value
from opframe.runtime.registry import kernels_for
from opframe.schema.attributes import Attrs

_HEADS_LAST = (0, 2, 1, 3)
_WIDEST_HEAD = 256
_MOST_SCALE = 2.0**20  # a larger one, or its inverse, could overflow in one form and not in the other


def _maker(blob: Blob, key: str) -> Op | None:
    return blob._op if blob._op and blob._op._key == key else None


def _number(blob: Blob) -> float | None:
    value = constant_value(blob)
    return value.item() if value is not None and value.size == 1 else None


def _unscaled(blob: Blob) -> tuple[Blob, float]:
    """Sees through multiplications and divisions by constants: `x * 4 / 8` gives `x` and 0.5."""
    scale = 1.0
    while (op := blob._op) and op._key in ("Mul", "Div"):
        x, factor = op.inputs[::-1] if op._key == "Mul" and _number(op.inputs[1]) is None else op.inputs
        if not (number := _number(factor)) or x.shape != blob.shape:
            break
        if not 1 / _MOST_SCALE < abs(joined := scale * number if op._key == "Mul" else scale / number) < _MOST_SCALE:
            break
        blob, scale = x, joined
    return blob, scale


class _Scores(NamedTuple):
    product: Op
    scale: float
    mask: Blob | None


def _scores_in(blob: Blob, users: Users) -> _Scores | None:
    """Matches `MatMul(q, k) * scale + mask`, if nothing else reads a part. The scale and the mask are optional."""

    def is_private(last: Blob, first: Blob) -> bool:
        while last is not first and len(users[last]) == 1:
            last = next(x for x in last._op.inputs if _number(x) is None)  # type: ignore[union-attr]
        return len(users[last]) == 1

    added = _maker(blob, "Add") if len(users[blob]) == 1 else None
    for scaled, mask in [(blob, None), *([added.inputs, added.inputs[::-1]] if added else [])]:
        plain, scale = _unscaled(scaled)
        product = _maker(plain, "MatMul")
        if product and not product.attrs["transpose_a"] and is_private(scaled, plain):
            # The mask may not add to the shape, but a size that it shares may go by another name.
            pairs = zip(plain.shape[::-1], () if mask is None else mask.shape[::-1])
            if plain.ndim == blob.ndim and not any(size == 1 != other for size, other in pairs):
                return _Scores(product, scale, mask)
    return None


def _weights_in(blob: Blob) -> tuple[Op | None, str, Blob | None]:
    """Matches a Softmax, perhaps behind a `Where` that zeroes its NaN or its fully masked rows.

    Gives that Softmax, the value for Attention's `zero_rows`, and the condition of any other rows that become 0.
    """
    guard = _maker(blob, "Where")
    if guard is None or _number(guard.inputs[1]) != 0 or guard.inputs[2].shape != blob.shape:
        return _maker(blob, "Softmax"), "none", None
    condition, _, weights = guard.inputs
    if (test := _maker(condition, "IsNaN")) and test.inputs[0] is weights:
        return _maker(weights, "Softmax"), "undefined", None
    return (_maker(weights, "Softmax"), "none", condition) if condition.shape[-1:] == (1,) else (None, "", None)


def _swapped(blob: Blob) -> Blob:
    """The blob with its last two axes swapped. It undoes such a swap between two reshapes, as PyTorch exports it."""
    swap = last_two_swapped(blob.ndim)
    inner = blob._op.inputs[0] if blob._op and blob._op._schema.view else blob
    op = _maker(inner, "Transpose")
    if inner is not blob and op and op.attrs["axes"] == (0, 2, 1) and inner.shape[1:] == blob.shape[-2:]:
        return view_as(op.inputs[0], tuple(blob.shape[axis] for axis in swap))
    return transposed(blob, swap)


def _unrepeated(blob: Blob) -> Blob:
    """Undoes `repeat_kv`: for keys or values whose heads were repeated for grouped queries, gives those before."""
    op = _maker(blob._op.inputs[0], "Expand") if blob._op and blob._op._schema.view else None
    if op is None or op.inputs[0].ndim != 5 or op.outputs[0].ndim != 5:
        return blob
    (batch, shared, one, *rest), group = op.inputs[0].shape, op.outputs[0].shape[2]
    is_repeat = one == 1 and blob.shape == (batch, shared * group, *rest)
    return view_as(op.inputs[0], (batch, shared, *rest)) if is_repeat else blob


def _as_stored(blob: Blob) -> tuple[Blob, int | None]:
    """Undoes the transpose that split the heads, so that [B, H, L, F] is read from [B, L, H * F].

    Gives that tensor and H, or else the blob itself and `None`.
    """
    (batch, heads, length, features), op = blob.shape, _maker(blob, "Transpose")
    if op is None or op.attrs["axes"] != _HEADS_LAST or not isinstance(heads, int):
        return blob, None
    return view_as(op.inputs[0], (batch, length, heads * features)), heads


def _attention(last: Op, scores: _Scores, zero_rows: str, zeroed: Blob | None, joins_heads: bool) -> Build:
    def build(copier: Copier) -> object:
        net, lead = copier.target, (1,) * (4 - last.outputs[0].ndim)
        (q, q_scale), (k, k_scale) = (_unscaled(copier[blob]) for blob in scores.product.inputs)
        k, inner_scale = _unscaled(k if scores.product.attrs["transpose_b"] else _swapped(k))
        q, k, v = (view_as(x, (*lead, *x.shape)) if lead else x for x in (q, k, copier[last.inputs[1]]))
        shared_k, shared_v = _unrepeated(k), _unrepeated(v)
        k, v = (shared_k, shared_v) if shared_k.shape[1] == shared_v.shape[1] else (k, v)
        (k, k_heads), (v, v_heads), (batch, heads, length, features) = _as_stored(k), _as_stored(v), q.shape
        q_heads = heads if joins_heads and isinstance(heads, int) and zeroed is None else None
        if q_heads:
            q = view_as(transposed(q, _HEADS_LAST), (batch, length, heads * features))
        scale = scores.scale * q_scale * k_scale * inner_scale
        counts: Attrs = {"q_num_heads": q_heads, "kv_num_heads": k_heads or v_heads}
        Y = net._add("Attention", [q, k, v, copier[scores.mask]], scale=scale, zero_rows=zero_rows, **counts)
        if q_heads:  # the transpose after it undoes this one
            Y = transposed(view_as(Y, (batch, length, heads, Y.shape[2] // heads)), _HEADS_LAST)
        Y = view_as(Y, last.outputs[0].shape) if Y.shape != last.outputs[0].shape else Y
        return Y if zeroed is None else net._add("Where", [copier[zeroed], 0, Y])

    return build


def _suits_attention(first: Op, last: Op) -> bool:
    """Attention broadcasts only its mask, and heads wider than `_WIDEST_HEAD` are quicker as two products."""
    tensors, widths = [*first.inputs, last.inputs[1]], (first.inputs[0].shape[-1], last.inputs[1].shape[-1])
    if {x.ndim for x in tensors} not in ({3}, {4}) or not all(isinstance(x, int) and x <= _WIDEST_HEAD for x in widths):
        return False
    batch = last.outputs[0].shape[:-2]
    return not any(size == 1 != whole for x in tensors for size, whole in zip(x.shape, batch))


def recognise_attention(net: Net, device: str) -> Net:
    # A device that has only the op's rule is quicker with the two products.
    if not any(op._key == "Softmax" for op in net._ops) or kernels_for("Attention", device)[0].is_generic:
        return net
    users, builds = users_of(net), {}
    for last in net._ops:
        if last._key != "MatMul" or any(last.attrs.values()) or len(users[last.inputs[0]]) > 1:
            continue
        softmax, zero_rows, zeroed = _weights_in(last.inputs[0])
        if softmax is None or softmax.attrs["axis"] != softmax.outputs[0].ndim - 1:
            continue
        if len(users[softmax.outputs[0]]) != (2 if zero_rows == "undefined" else 1):  # IsNaN is the second reader
            continue
        scores = _scores_in(softmax.inputs[0], users)
        if scores and _suits_attention(scores.product, last) and math.prod(softmax.outputs[0].shape) != 0:
            readers = [user and (user._key, user.attrs.get("axes")) for user in users[last.outputs[0]]]
            builds[last] = _attention(last, scores, zero_rows, zeroed, readers == [("Transpose", _HEADS_LAST)])
    return replace_ops(net, builds)
