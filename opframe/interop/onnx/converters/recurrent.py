"""Converters for RNN, GRU and LSTM. Each becomes one product for the inputs of all steps, and then a Scan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from opframe.errors import FormatError, ShapeError
from opframe.graph.nodes import Blob
from opframe.graph.tracing import append_scan
from opframe.interop.onnx.conversion import Converted, NodeContext, converts
from opframe.interop.onnx.converters.halves import rounded_once
from opframe.ops import built_in as ops
from opframe.ops.shorthands import cast, moved, reshaped, sliced, with_axes
from opframe.schema.size import Dim
from opframe.schema.tensor import shapes_differ

Activation = Callable[[Blob], Blob]

# The defaults of each activation's alpha and beta, as far as it has them.
_SETTINGS: dict[str, tuple[float, ...]] = {
    "relu": (), "tanh": (), "sigmoid": (), "softplus": (), "softsign": (), "leakyrelu": (0.01,), "elu": (1,),
    "thresholdedrelu": (1,), "affine": (1, 0), "scaledtanh": (1, 1), "hardsigmoid": (0.2, 0.5),
}  # fmt: skip
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(node: NodeContext, directions: int) -> Iterator[Activation]:
    names = node.attrs.get("activations") or _USUAL[node.type] * directions
    if len(names) < len(_USUAL[node.type]) * directions or not all(name.lower() in _SETTINGS for name in names):
        raise FormatError(f"{node.type} needs {len(_USUAL[node.type])} known activations a direction, but has {names}")
    given = [iter(node.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in map(str.lower, names):
        yield _activation(name, *(next(values, default) for values, default in zip(given, _SETTINGS[name])))


def _activation(name: str, alpha: float = 0, beta: float = 0) -> Activation:
    functions: dict[str, Activation] = {
        "relu": ops.Relu,
        "tanh": ops.Tanh,
        "sigmoid": ops.Sigmoid,
        "softplus": ops.Softplus,
        "softsign": lambda x: x / (1 + abs(x)),
        "affine": lambda x: alpha * x + beta,
        "leakyrelu": lambda x: ops.LeakyRelu(x, alpha=alpha),
        "thresholdedrelu": lambda x: ops.Where(x > alpha, x, 0),
        "scaledtanh": lambda x: alpha * ops.Tanh(beta * x),
        "hardsigmoid": lambda x: ops.HardSigmoid(x, alpha=alpha, beta=beta),
        "elu": lambda x: ops.Elu(x, alpha=alpha),
    }
    return functions[name]


@dataclass
class _Cell:
    """One direction of a layer. A step takes the products of its input, and the states, and gives the next states."""

    node: NodeContext
    R: Blob
    late_bias: Blob | None  # the part of a GRU's bias that its reset gate scales
    peepholes: Blob | None
    activations: list[Activation]

    def _gates(self, joined: Blob, count: int, axis: int = -1) -> list[Blob]:
        width = self.R.shape[1]
        return [sliced(joined, axis, k * width, (k + 1) * width) for k in range(count)]

    def _clipped(self, x: Blob) -> Blob:
        limit = self.node.attrs.get("clip")
        return x if limit is None else ops.Clip(x, -limit, limit)

    def rnn(self, x: Blob, h: Blob) -> list[Blob]:
        return [self.activations[0](self._clipped(ops.FC(h, self.R) + x))]

    def gru(self, x: Blob, h: Blob) -> list[Blob]:
        (f, g), width, (xz, xr, xh) = self.activations, self.R.shape[1], self._gates(x, 3)
        is_late = self.node.attrs.get("linear_before_reset")
        hz, hr, *hh = self._gates(ops.FC(h, self.R if is_late else sliced(self.R, 0, 0, 2 * width)), 2 + bool(is_late))
        update, reset = f(self._clipped(xz + hz)), f(self._clipped(xr + hr))
        if is_late:
            recalled = reset * (hh[0] if self.late_bias is None else hh[0] + self.late_bias)
        else:
            recalled = ops.FC(reset * h, sliced(self.R, 0, 2 * width, 3 * width))
        return [(1 - update) * g(self._clipped(xh + recalled)) + update * h]

    def lstm(self, x: Blob, h: Blob, c: Blob) -> list[Blob]:
        (f, g, last), (opening, closing, forgetting, new) = self.activations, self._gates(ops.FC(h, self.R) + x, 4)
        peeks = [None] * 3 if self.peepholes is None else self._gates(self.peepholes, 3)

        def gate(value: Blob, peek: Blob | None, cell: Blob) -> Blob:
            return f(self._clipped(value if peek is None else value + peek * cell))

        taken = gate(opening, peeks[0], c)
        kept = 1 - taken if self.node.attrs.get("input_forget") else gate(forgetting, peeks[2], c)
        c = kept * c + taken * g(self._clipped(new))
        return [gate(closing, peeks[1], c) * last(c), c]


def _check_shapes(node: NodeContext, wanted: dict[str, tuple[Blob | None, tuple[Dim, ...]]]) -> None:
    for name, (blob, shape) in wanted.items():
        if blob is not None and shapes_differ(blob.shape, shape):
            raise ShapeError(f"{node.type} needs {name} to have the shape {shape}, but is given {blob}")


def _run(
    step: Callable[..., list[Blob]], states: list[Blob], inputs: Blob, is_live: Blob | None, backwards: bool
) -> tuple[Blob, ...]:
    """Scans `step` over the inputs. It gives the last states, and then the hidden state after each step.

    Where `is_live` is false, past the end of a shorter sequence, a step keeps the states and gives zeros.
    """

    def body(*operands: Blob) -> list[Blob]:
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


def _of_direction(x: Blob, direction: int) -> Blob:
    return reshaped(sliced(x, 0, direction, direction + 1), x.shape[1:])


@converts("RNN", "GRU", "LSTM")
@rounded_once
def recurrent_layer(node: NodeContext, X: Blob, W: Blob, R: Blob, *optional: Blob | None) -> Converted:
    B, lengths, h, c, P = (*optional, *[None] * 5)[:5]
    if (directions := _BACKWARDS.get(node.attrs.get("direction", "forward"))) is None or (X.ndim, R.ndim) != (3, 3):
        raise ShapeError(f"{node.type} needs X and R of rank 3, and a known direction, but has {X}, {R}, {node.attrs}")
    if is_batch_first := node.attrs.get("layout"):
        X, (h, c) = moved(X, 0, 1), (None if x is None else moved(x, 0, 1) for x in (h, c))
    (steps, batch, features), count, width = X.shape, len(directions), R.shape[2]
    rows, state = _GATES[node.type] * width, (count, batch, width)
    weights = {"W": (W, (count, rows, features)), "R": (R, (count, rows, width)), "B": (B, (count, 2 * rows))}
    given = {"sequence_lens": (lengths, (batch,)), "initial_h": (h, state), "initial_c": (c, state)}
    _check_shapes(node, {**weights, **given, "P": (P, (count, 3 * width))})
    is_live = None
    if lengths is not None:
        is_live = with_axes(node.arange(steps), after=2) < with_axes(cast(lengths, np.int64), after=1)
    activations, results = _activations(node, count), []
    for direction, backwards in enumerate(directions):
        own_w, own_r = _of_direction(W, direction), _of_direction(R, direction)
        others = (B, P, h, c) if node.type == "LSTM" else (B, P, h)
        bias, peepholes, *starts = (None if x is None else _of_direction(x, direction) for x in others)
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
