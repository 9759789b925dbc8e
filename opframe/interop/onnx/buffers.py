"""Telling buffers from weights. ONNX stores both as initializers, and training must leave the buffers alone."""

from collections.abc import Collection, Mapping

import numpy as np

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.rewriting import users_of
from opframe.graph.state import Param
from opframe.interop.building import freeze
from opframe.schema.tensor import Array, is_float

_STATISTICS = ("running_mean", "running_var")  # PyTorch's names, which a BatchNorm written out by hand has too
_MOVES = frozenset({"Identity", "Reshape", "Transpose", "Expand", "Tile", "Slice", "Cast"})
_TO_ANGLES = _MOVES | {"Concat", "Mul", "Div", "MatMul", "Einsum"}
_MASKING = frozenset({"Mul", "Equal", "Less", "LessOrEqual", "Cast"})
_MASKED = -100  # Swin's, the mildest that is in use
_SAMPLE, _ROWS = 4096, 16  # that are looked at first, or at all, so that a large weight is not read


@np.errstate(all="ignore")  # a file may hold any values
def freeze_buffers(net: Net, said: Mapping[str, bool]) -> None:
    """`said` has whether a param is trainable, where the file says so. The graph and the values tell of the others."""
    graph = _Graph(net)
    for name, cell in net.params._cells.items():
        blob = net._blobs[name]
        if not cell.trainable or not said.get(name, True) or _is_buffer(blob, cell, graph, name in said):
            freeze(blob)


def _is_buffer(blob: Blob, cell: Param, graph: "_Graph", is_called_parameter: bool) -> bool:
    values = cell.stored.on_host() if "cpu" in cell.stored.copies else None  # else one number, yet to be spread
    # PyTorch calls a table such as Whisper's a parameter, and does not note that it needs no gradient.
    if values is not None and _is_sinusoidal(values):
        return True
    return not is_called_parameter and (
        str(blob.name).endswith(_STATISTICS)
        or graph.is_frequency(blob)
        or graph.normalises_input(blob)
        or (values is not None and _is_mask(values, graph.readers(blob, _MOVES - {"Cast"})))
    )


class _Graph:
    def __init__(self, net: Net) -> None:
        self._users = users_of(net)
        self._raw = set(net._inputs.values())  # inputs, also after they have been moved, shifted and scaled
        # The float inputs and params that a blob is computed from, but no more than two.
        self._sources: dict[Blob, Collection[Blob]] = {
            blob: (blob,)
            for blob in net._blobs.values()
            if is_float(blob.dtype) and (blob in self._raw or isinstance(blob._held, Param))
        }
        for op in net._ops:
            inputs = data_inputs(op)
            sources = list({source for blob in inputs for source in self._sources.get(blob, ())})[:2]
            self._sources.update((blob, sources) for blob in op.outputs if is_float(blob.dtype))
            is_scaling = op._key in ("Mul", "Add") and inputs[1]._held is not None and not inputs[1].ndim
            if (is_scaling or op._key in _MOVES or op._key in ("Sub", "Div")) and inputs[0] in self._raw:
                self._raw.update(op.outputs)

    def readers(self, blob: Blob, through: Collection[str]) -> list[tuple[Op | None, Blob]]:
        """The ops that read the blob, each with what it reads, past the ops of `through`. `None` is an output."""
        found, seen, waiting = [], {blob}, [blob]
        while waiting:
            for op in self._users[read := waiting.pop()]:
                if op is None or op._key not in through:
                    found.append((op, read))
                elif op.outputs[0] not in seen:
                    seen.add(op.outputs[0])
                    waiting.append(op.outputs[0])
        return found

    def is_frequency(self, blob: Blob) -> bool:
        """A vector that only makes angles. It meets nothing but positions, or else is a geometric series."""
        readers = self.readers(blob, _TO_ANGLES) if _is_vector(blob) else []
        if not readers or not all(op and op._key in ("Sin", "Cos") for op, _ in readers):
            return False
        if all(len(self._sources[angles]) == 1 for _, angles in readers):
            return True
        values = blob.net.params[blob.name].ravel()[:_SAMPLE].astype(float)
        ratios = values[1:] / values[:-1]
        return len(ratios) > 1 and ratios[0] != 1 and np.allclose(ratios, ratios[0], rtol=1e-2, atol=0)

    def normalises_input(self, blob: Blob) -> bool:
        """The mean or the deviation in `(x - mean) / deviation`."""
        readers = self.readers(blob, _MOVES) if _is_vector(blob) else []
        return bool(readers) and all(
            op and op._key in ("Sub", "Div") and op.inputs[0] in self._raw and op.inputs[0].shape == op.outputs[0].shape
            for op, _ in readers
        )


def _is_vector(blob: Blob) -> bool:
    return sum(size != 1 for size in blob.shape) <= 1


def _is_mask(values: Array, readers: list[tuple[Op | None, Blob]]) -> bool:
    """0 and a very negative number; or 0 and 1, in a matrix that is triangular or only multiplies or is compared."""
    if len(np.unique(values.flat[:_SAMPLE].astype(float))) > 2:
        return False
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if low <= _MASKED and high == 0:
        return bool(((values == low) | (values == 0)).all())
    if (matrix := values.squeeze()).ndim < 2 or high != 1 or values.all() or not ((values == 0) | (values == 1)).all():
        return False
    if all(op and op._key in _MASKING for op, _ in readers):
        return True
    below = [np.tri(matrix.shape[-2], matrix.shape[-1], k, dtype=bool) for k in (0, -1)]
    return any(((matrix == 1) == side).all() for triangle in below for side in (triangle, ~triangle))


def _is_sinusoidal(values: Array) -> bool:
    """Down each column of such a table, `x[k - 1] + x[k + 1] = c * x[k]` for one number c."""
    if (table := values.squeeze()).ndim != 2 or not table.size:
        return False
    for rows in (table, table.T):
        x = rows[2 : 2 + _ROWS, :_SAMPLE].astype(float)  # the row of a padding token may come first, and be 0
        if len(x) >= 6 and 0.9 <= abs(x).max() <= 1 and np.ptp(x, axis=0).max() > 0.5 and len(np.unique(x)) > 3:
            middle, around = x[1:-1], x[:-2] + x[2:]
            c = (middle * around).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
            if abs(around - c * middle).max() < 0.02:  # bfloat16 is that coarse
                return True
    return False
