"""Computes in 8 bits what lies between DequantizeLinear and QuantizeLinear.

    Quantize(MaxPool(Conv(Dequantize(x), Dequantize(w))))  becomes  MaxPool(QLinearConv(x, w))

Each QuantizeLinear moves up through the ops that commute with it, until every path ends in a layer that has an integer
form or in a DequantizeLinear. If some path does not, it stays where it is.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Build, Copier, replace_ops, users_of
from opframe.loops.primitives import compute
from opframe.passes.conversions import Conversion, conversion_of
from opframe.passes.editing import last_two_swapped, transposed, view_as
from opframe.passes.integer_sums import LARGEST_SUM, USUAL_DEPTH, IntegerSums, reach
from opframe.passes.premises import NeedsSizes, Premises, decide
from opframe.passes.queries import Users, constant_value
from opframe.schema.size import Dim, Size, names_in
from opframe.schema.tensor import Array, channel_axis
from opframe.schema.window import average_divisors, reached_pad_end

# Each result of these is one of their inputs' elements, picked by position or by rank.
_PICKING = {"Identity", "Transpose", "ChannelShuffle", "Concat", "Slice", "DepthToSpace", "SpaceToDepth", "MaxPool"}
_SAME_SCALE = 1e-6  # quantizers multiply two scales in either precision
# With input scales up to this, no float sum overflows. With an output scale of at least its inverse, what underflows
# is far below one step.
_WIDEST_SCALE = 2.0**40


def _dequantized(blob: Blob, axis: int | None = None) -> Conversion | None:
    """The 8-bit form of a blob, if it has one scale, or one for each index of `axis`."""
    found = conversion_of(blob._op, "DequantizeLinear")
    if found is None or found.source.dtype.itemsize != 1 or np.any(found.scale > _WIDEST_SCALE):
        return None
    return found if found.axis in (None, axis) else None


def _integer_bias(bias: Blob, x: Conversion, w: Conversion) -> Blob | None:
    found = conversion_of(bias._op, "DequantizeLinear")
    if found is None or found.source.dtype != np.int32 or found.zero_point.any():
        return None
    return found.source if np.allclose(found.scale, x.scale * w.scale, rtol=_SAME_SCALE, atol=0) else None


class _Commuting(NamedTuple):
    """An op that does the same on integers: `apply(net, *quantized sources)` appends it."""

    sources: tuple[Blob, ...]
    apply: Callable[..., Blob]


class _Hoister:
    """Moves one QuantizeLinear up. Each method gives a function that builds a blob's quantized value, or `None`."""

    def __init__(self, wanted: Conversion, users: Users, premises: Premises) -> None:
        self.wanted, self.users, self.premises = wanted, users, premises
        self.scale, self.zero_point = wanted.scale, wanted.zero_point

    def quantized(self, root: Blob) -> Build | None:
        forms: list[tuple[Blob, Build | _Commuting]] = []  # each comes before its sources
        waiting = [root]
        while waiting:
            if (form := self._form(blob := waiting.pop())) is None:
                return None
            forms.append((blob, form))
            waiting += form.sources if isinstance(form, _Commuting) else ()

        def build(copier: Copier) -> Blob:
            made: dict[Blob, Blob] = {}
            for blob, form in reversed(forms):
                if isinstance(form, _Commuting):
                    made[blob] = form.apply(copier.target, *(made[source] for source in form.sources))
                else:
                    made[blob] = form(copier)
            return made[root]

        return build

    def _form(self, blob: Blob) -> Build | _Commuting | None:
        if found := _dequantized(blob):
            return self._requantized(blob, found)
        if (op := blob._op) is None or len(self.users[blob]) > 1 or 0 in blob.shape:
            return None
        if op._schema.view or op._key in _PICKING:
            return self._picked(op)
        if op._key in ("Relu", "Clip"):
            return self._clipped(op)
        layers = {"Conv": self._conv, "FC": self._fc, "AveragePool": self._average}
        layers |= {"MatMul": self._matmul, "Add": self._biased_matmul}
        return layers[op._key](op) if op._key in layers else None

    def _of_float(self, real: Blob) -> object:
        return real.net._add("QuantizeLinear", [real, self.scale, self.zero_point])

    def _requantized(self, blob: Blob, found: Conversion) -> Build:
        if (found.scale, found.zero_point, found.source.dtype) == (self.scale, self.zero_point, self.zero_point.dtype):
            return lambda copier: copier[found.source]
        return lambda copier: self._of_float(copier[blob])

    def _picked(self, op: Op) -> _Commuting | None:
        if not op._schema.is_built_in:  # a plugin's view need not take integers
            return None
        return _Commuting(op.inputs, lambda net, *sources: net._add(op._key, sources, **op.attrs))

    def _clipped(self, op: Op) -> _Commuting | None:
        x, *given = op.inputs
        bounds = [
            np.array(end) if blob is None else constant_value(blob) for blob, end in zip(given, (-np.inf, np.inf))
        ]
        limits = []
        for bound in bounds or [np.array(0), np.array(np.inf)]:
            if bound is None or bound.ndim or np.isnan(bound):
                return None
            with np.errstate(over="ignore"):
                steps = np.rint(bound.astype(np.float32) / self.scale) + self.zero_point
                limits.append(compute("Cast", [steps], self.zero_point.dtype))
        return _Commuting((x,), lambda net, source: net._add("Clip", [source, *limits]))

    def _layer(
        self, op: str, x: Conversion, w: Conversion, left: Blob, right: Blob | Array, *bias: Blob | None, **attrs: Any
    ) -> Any:
        inputs = [left, x.scale, x.zero_point, right, w.scale, w.zero_point, self.scale, self.zero_point, *bias]
        return left.net._add(op, inputs, **attrs)

    def _operands(
        self, X: Blob, W: Blob, axis: int, b: Blob | None, depth: Dim
    ) -> tuple[Conversion, Conversion, Callable[[Copier], Blob | None]] | None:
        """The integer forms of X and W, and what builds the bias."""
        x, w = _dequantized(X), _dequantized(W, axis)
        if x is None or w is None:
            return None
        if isinstance(depth, Size):  # whether the sums can overflow depends on it
            if self.premises.class_of(USUAL_DEPTH - depth) < 2:
                raise NeedsSizes(names_in(depth), is_lasting=False)
            depth = USUAL_DEPTH
        bias = None if b is None else _integer_bias(b, x, w)
        if (bias is None) != (b is None):
            return None
        offsets = decide(IntegerSums(x, w, self.wanted, axis, depth, bias).bias_offsets, self.premises)
        if offsets is None:
            return None
        return x, w, lambda copier: copier[bias] + np.array(offsets, np.int32) if offsets else copier[bias]

    def _conv(self, op: Op) -> Build | None:
        X, W, b = op.inputs
        if (found := self._operands(X, W, 0, b, math.prod(W.shape[1:]))) is None:
            return None
        x, w, bias = found
        return lambda at: self._layer("QLinearConv", x, w, at[x.source], at[w.source], bias(at), **op.attrs)

    def _dense(self, X: Blob, W: Blob, axis: int, b: Blob | None) -> Build | None:
        """An FC becomes a 1 x 1 QLinearConv, since QLinearMatMul has no bias. `axis` is the axis of `W` for the
        outputs.
        """
        if (found := self._operands(X, W, axis, b, X.shape[-1])) is None:
            return None
        x, w, bias = found
        rows, depth, columns = X.shape[:-1], X.shape[-1], W.shape[axis]

        def build(copier: Copier) -> object:
            sizes = (1, math.prod(rows), depth), (columns, 1, depth), (*rows, columns)
            left, right = copier[x.source], transposed(copier[w.source], (axis, 1 - axis))
            y = self._layer("QLinearConv", x, w, *map(view_as, (left, right), sizes), bias(copier), order="NHWC")
            return view_as(y, sizes[2])

        return build

    def _fc(self, op: Op) -> Build | None:
        return self._dense(op.inputs[0], op.inputs[1], 0, op.inputs[2])

    def _biased_matmul(self, op: Op) -> Build | None:
        for product, bias in (op.inputs, op.inputs[::-1]):
            maker = product._op
            if not maker or maker._key != "MatMul" or len(self.users[product]) > 1 or maker.attrs["transpose_a"]:
                continue
            if maker.inputs[1].ndim == 2 and bias.shape == product.shape[-1:]:
                return self._dense(maker.inputs[0], maker.inputs[1], 1 - maker.attrs["transpose_b"], bias)
        return None

    def _matmul(self, op: Op) -> Build | None:
        (A, B), flips = op.inputs, (op.attrs["transpose_a"], op.attrs["transpose_b"])
        if B.ndim < 2:
            return None
        if (found := self._operands(A, B, B.ndim - 1 - flips[1], None, B.shape[flips[1] - 2])) is None:
            return None
        a, b, _ = found

        def build(copier: Copier) -> object:
            sources = zip((copier[a.source], copier[b.source]), flips)
            matrices = [transposed(x, last_two_swapped(x.ndim)) if flip else x for x, flip in sources]
            return self._layer("QLinearMatMul", a, b, *matrices)

        return build

    def _average(self, op: Op) -> Build | None:
        """An AveragePool becomes a depthwise convolution with ones. If its windows differ in size, their sums are
        scaled after.
        """
        if (x := _dequantized(op.inputs[0])) is None:
            return None
        w: Any = op._typed.window
        if names := set(names_in((*w.size, *op.inputs[0].shape[1:]))):
            raise NeedsSizes(names)
        if math.prod(w.kernel) * reach(x) > LARGEST_SUM:
            return None
        ends = reached_pad_end(w)
        axis = channel_axis(op.attrs["order"], x.source.ndim)
        channels: Any = x.source.shape[axis]
        attrs = {name: op.attrs[name] for name in ("stride", "dilation", "order")}
        attrs |= {"pad": (*w.pad_begin, *ends), "group": channels}
        ones = np.expand_dims(np.ones((channels, *w.kernel), np.int8), axis)
        shares = (1 / average_divisors(w, op.attrs["count_include_pad"])).astype(np.float32)

        def build(copier: Copier) -> object:
            if shares.min() == shares.max():
                weights = x._replace(scale=shares.max(), zero_point=np.zeros((), np.int8))
                return self._layer("QLinearConv", x, weights, copier[x.source], ones, **attrs)
            sums = copier.target._add("ConvInteger", [copier[x.source], ones, x.zero_point], **attrs)
            return self._of_float(
                sums.net._add("Cast", [sums], to="float32") * np.expand_dims(shares * x.scale, (0, axis))
            )

        return build


def use_integer_layers(net: Net, device: str, premises: Premises) -> Net:
    found = {op: wanted for op in net._ops if (wanted := conversion_of(op, "QuantizeLinear"))}
    if not found:
        return net
    users, builds = users_of(net), {}
    for op, wanted in found.items():
        has_integer_form = wanted.axis is None and wanted.zero_point.itemsize == 1 and wanted.scale >= 1 / _WIDEST_SCALE
        if has_integer_form and (build := _Hoister(wanted, users, premises).quantized(wanted.source)):
            builds[op] = build
    return replace_ops(net, builds)
