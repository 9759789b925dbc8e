"""Tells buffers, such as masks and running statistics, from weights, so that training leaves the buffers alone.

ONNX stores both as initializers. Where a file does not say which is which, the values and their uses decide.
"""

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
_MASKED = -100  # the least negative value that models mask with, which is Swin's
_SAMPLE, _ROWS = 4096, 16  # only so many elements and rows are sampled, so that a large weight is not read in full


@np.errstate(all="ignore")  # a file may hold any values
def freeze_buffers(net: Net, declared: Mapping[str, bool]) -> None:
    """Freezes the params that are buffers. `declared` has whether a param is trainable, where the file says so."""
    graph = _Dataflow(net)
    for name, cell in net.params._cells.items():
        blob = net._blobs[name]
        if not cell.trainable or not declared.get(name, True) or _is_buffer(blob, cell, graph, name in declared):
            freeze(blob)


def _is_buffer(blob: Blob, cell: Param, graph: "_Dataflow", is_called_parameter: bool) -> bool:
    values = cell.stored.on_host() if "cpu" in cell.stored.copies else None  # else it is a fill that has not run
    # PyTorch calls a table such as Whisper's a parameter, and does not note that it needs no gradient.
    if values is not None and _is_sinusoidal(values):
        return True
    return not is_called_parameter and (
        str(blob.name).endswith(_STATISTICS)
        or graph.is_frequency(blob)
        or graph.normalises_input(blob)
        or (values is not None and _is_mask(values, graph.readers(blob, _MOVES - {"Cast"})))
    )


class _Dataflow:
    """Answers how the ops of a net use a param."""

    def __init__(self, net: Net) -> None:
        self._users = users_of(net)
        self._raw = set(net._inputs.values())  # inputs, also after they have been moved, shifted and scaled
        # For each blob, up to two of the float inputs and params that it is computed from.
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
        """Gives each op that reads the blob, with the blob that it reads, looking past the ops named in `through`.

        An output of the net has `None` for its op.
        """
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
        """Tells whether the blob is a vector that only goes into the angles of Sin and Cos, as in rotary embeddings.

        It must also meet no float input and no other param on the way, or else be a geometric series.
        """
        readers = self.readers(blob, _TO_ANGLES) if _is_vector(blob) else []
        if not readers or not all(op and op._key in ("Sin", "Cos") for op, _ in readers):
            return False
        if all(len(self._sources[angles]) == 1 for _, angles in readers):
            return True
        values = blob.net.params[blob.name].ravel()[:_SAMPLE].astype(float)
        ratios = values[1:] / values[:-1]
        return len(ratios) > 1 and ratios[0] != 1 and np.allclose(ratios, ratios[0], rtol=1e-2, atol=0)

    def normalises_input(self, blob: Blob) -> bool:
        """Tells whether the blob is only the mean or the deviation in `(x - mean) / deviation`, where x is an input."""
        readers = self.readers(blob, _MOVES) if _is_vector(blob) else []
        return bool(readers) and all(
            op and op._key in ("Sub", "Div") and op.inputs[0] in self._raw and op.inputs[0].shape == op.outputs[0].shape
            for op, _ in readers
        )


def _is_vector(blob: Blob) -> bool:
    return sum(size != 1 for size in blob.shape) <= 1


def _is_mask(values: Array, readers: list[tuple[Op | None, Blob]]) -> bool:
    """Tells whether the values are those of a mask.

    A mask holds 0 and one very negative number. Or it is a matrix of 0 and 1 that is triangular, or that is only used
    in products and comparisons.
    """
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
    """Tells whether the values are a table of sines and cosines of positions.

    Down each column of such a table, `x[k - 1] + x[k + 1] = c * x[k]` holds for one number c.
    """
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
