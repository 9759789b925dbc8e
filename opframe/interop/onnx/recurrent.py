"""RNN, GRU and LSTM: one product for the inputs of all steps, and then a Scan with a product in each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.tracing import append_scan
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.halves import rounded_once
from opframe.ops import built_in as ops
from opframe.ops.shorthands import moved, reshaped, sliced, with_axes
from opframe.schema.size import Dim
from opframe.schema.tensor import shapes_differ

Activation = Callable[[Any], Any]

# Each with the defaults of its alpha and beta, as far as it has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: ops.Relu(x), ()),
    "tanh": (lambda x: ops.Tanh(x), ()),
    "sigmoid": (lambda x: ops.Sigmoid(x), ()),
    "softplus": (lambda x: ops.Softplus(x), ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda x, alpha: ops.LeakyRelu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.Where(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * ops.Tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: ops.HardSigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "elu": (lambda x, alpha: ops.Elu(x, alpha=alpha), (1,)),
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    names = node.attrs.get("activations") or _USUAL[node.type] * directions
    if len(names) < len(_USUAL[node.type]) * directions or not all(name.lower() in _ACTIVATIONS for name in names):
        raise FormatError(f"{node.type} needs {len(_USUAL[node.type])} known activations a direction, but has {names}")
    given = [iter(node.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield _with_settings(function, [next(values, default) for values, default in zip(given, defaults)])


def _with_settings(function: Callable[..., Any], settings: Sequence[float]) -> Activation:
    return lambda x: function(x, *settings)


@dataclass
class _Cell:
    """One direction of a layer. A step takes the products of its input, and the states, and gives the next states."""

    node: Node
    R: Any
    late_bias: Any  # the part of a GRU's bias that its reset gate scales
    peepholes: Any
    activations: list[Activation]

    def _gates(self, joined: Any, count: int, axis: int = -1) -> list[Any]:
        width = self.R.shape[1]
        return [sliced(joined, axis, k * width, (k + 1) * width) for k in range(count)]

    def _clipped(self, x: Any) -> Any:
        limit = self.node.attrs.get("clip")
        return x if limit is None else ops.Clip(x, -limit, limit)

    def rnn(self, x: Any, h: Any) -> list[Any]:
        return [self.activations[0](self._clipped(ops.FC(h, self.R) + x))]

    def gru(self, x: Any, h: Any) -> list[Any]:
        (f, g), width, (xz, xr, xh) = self.activations, self.R.shape[1], self._gates(x, 3)
        is_late = self.node.attrs.get("linear_before_reset")
        hz, hr, *hh = self._gates(ops.FC(h, self.R if is_late else sliced(self.R, 0, 0, 2 * width)), 2 + bool(is_late))
        update, reset = f(self._clipped(xz + hz)), f(self._clipped(xr + hr))
        if is_late:
            recalled = reset * (hh[0] if self.late_bias is None else hh[0] + self.late_bias)
        else:
            recalled = ops.FC(reset * h, sliced(self.R, 0, 2 * width, 3 * width))
        return [(1 - update) * g(self._clipped(xh + recalled)) + update * h]

    def lstm(self, x: Any, h: Any, c: Any) -> list[Any]:
        (f, g, last), (opening, closing, forgetting, new) = self.activations, self._gates(ops.FC(h, self.R) + x, 4)
        peeks = [None] * 3 if self.peepholes is None else self._gates(self.peepholes, 3)

        def gate(value: Any, peek: Any, cell: Any) -> Any:
            return f(self._clipped(value if peek is None else value + peek * cell))

        taken = gate(opening, peeks[0], c)
        kept = 1 - taken if self.node.attrs.get("input_forget") else gate(forgetting, peeks[2], c)
        c = kept * c + taken * g(self._clipped(new))
        return [gate(closing, peeks[1], c) * last(c), c]


def _check_shapes(node: Node, wanted: dict[str, tuple[Blob | None, tuple[Dim, ...]]]) -> None:
    for name, (blob, shape) in wanted.items():
        if blob is not None and shapes_differ(blob.shape, shape):
            raise ShapeError(f"{node.type} needs {name} to have the shape {shape}, but is given {blob}")


def _run(step: Callable[..., list[Any]], states: list[Any], inputs: Any, is_live: Any, backwards: bool) -> Any:
    """The last states, and the first state after each step. A step that is not live keeps them, and gives zeros."""

    def body(*operands: Any) -> list[Any]:
        old, (x, *live) = operands[: len(states)], operands[len(states) :]
        new = step(x, *old)
        if not live:
            return [*new, new[0]]
        return [*(ops.Where(live[0], *pair) for pair in zip(new, old)), ops.Where(live[0], new[0], 0)]

    sequences = [inputs] if is_live is None else [inputs, is_live]
    if inputs.shape[0] != 1:
        return append_scan(inputs.net, body, states, sequences, inputs.shape[0], backwards)
    *last, y = body(*states, *(reshaped(x, x.shape[1:]) for x in sequences))
    return *last, with_axes(y, before=1)


@converts("RNN", "GRU", "LSTM")
@rounded_once
def recurrent_layer(node: Node, X: Any, W: Any, R: Any, *optional: Any) -> Any:
    B, lengths, h, c, P = (*optional, *[None] * 5)[:5]
    if (directions := _BACKWARDS.get(node.attrs.get("direction", "forward"))) is None or (X.ndim, R.ndim) != (3, 3):
        raise ShapeError(f"{node.type} needs X and R of rank 3, and a known direction, but has {X}, {R}, {node.attrs}")
    if is_batch_first := node.attrs.get("layout"):
        X, h, c = (None if x is None else moved(x, 0, 1) for x in (X, h, c))
    (steps, batch, features), count, width = X.shape, len(directions), R.shape[2]
    rows, state = _GATES[node.type] * width, (count, batch, width)
    weights = {"W": (W, (count, rows, features)), "R": (R, (count, rows, width)), "B": (B, (count, 2 * rows))}
    given = {"sequence_lens": (lengths, (batch,)), "initial_h": (h, state), "initial_c": (c, state)}
    _check_shapes(node, {**weights, **given, "P": (P, (count, 3 * width))})
    is_live = None
    if lengths is not None:
        is_live = with_axes(node.arange(steps), after=2) < with_axes(node.cast(lengths, np.int64), after=1)
    activations, results = _activations(node, count), []
    for direction, backwards in enumerate(directions):
        own_w, own_r, bias, peepholes, *starts = (
            None if x is None else reshaped(sliced(x, 0, direction, direction + 1), x.shape[1:])
            for x in (W, R, B, P, *(h, c)[: 1 + (node.type == "LSTM")])
        )
        late_bias = None
        if bias is not None:
            early, late = sliced(bias, 0, 0, rows), sliced(bias, 0, rows, 2 * rows)
            if node.attrs.get("linear_before_reset"):
                late_bias, late = (
                    sliced(late, 0, 2 * width, rows),
                    ops.Pad(sliced(late, 0, 0, 2 * width), pads=(0, width)),
                )
            bias = early + late
        cell = _Cell(node, own_r, late_bias, peepholes, [next(activations) for _ in _USUAL[node.type]])
        states = [node.full(state[1:], 0, X.dtype) if x is None else reshaped(x, state[1:]) for x in starts]
        results.append(_run(getattr(cell, node.type.lower()), states, ops.FC(X, own_w, bias), is_live, backwards))
    *lasts, sequences = zip(*results)
    Y = ops.Concat(*(reshaped(y, (steps, 1, batch, width)) for y in sequences), axis=1)
    finals = [ops.Concat(*(with_axes(x, before=1) for x in last), axis=0) for last in lasts]
    return (moved(Y, 2, 0), *(moved(x, 1, 0) for x in finals)) if is_batch_first else (Y, *finals)
