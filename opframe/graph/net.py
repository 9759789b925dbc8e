"""`Net`: the core of a net, with the methods that bind, prune, save, print and draw it."""

import os
from collections.abc import Mapping, Sequence

# Importing numpy_api registers NumPy's functions on blobs.
from opframe.graph import binding, drawing, numpy_api, printing, records, subnets  # noqa: F401
from opframe.graph.core import NetCore
from opframe.graph.nodes import Blob
from opframe.schema.tensor import Array, TensorType


class Net(NetCore):
    """Inputs, params and the ops on them. Calling `ops.X` on a net's blobs appends to it."""

    def infer_shapes(self, inputs: Mapping[str, object] | None = None) -> dict[str, TensorType]:
        """The type of every blob and output, given shapes (or types, or arrays) of inputs. No kernel runs."""
        return binding.infer_shapes(self, {} if inputs is None else inputs)

    def extract(self, outputs: Sequence[Blob | str]) -> "Net":
        """A new net of only what `outputs` need, under the same names. Its params start as copies of these."""
        return subnets.extract(self, outputs)

    def for_inference(self, outputs: Sequence[Blob | str] | None = None) -> "Net":
        """A net that shares these params, updates nothing, and runs each op's inference form."""
        return subnets.for_inference(self, list(self._outputs) if outputs is None else outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, the params and `metadata` to one safetensors file, atomically. `of.load` reads it.

        A path that ends in `.onnx` gets an ONNX model of the outputs instead, without the updates.
        """
        from opframe.graph.saving import save  # imported here, since nothing else needs safetensors

        save(self, path)

    def __reduce__(self) -> tuple[object, ...]:
        """A net is pickled, and copied, as it is saved."""
        return _unpickled, records.to_records(self), {"metadata": self.metadata}

    def to_dot(self) -> str:
        """The net as Graphviz DOT."""
        return drawing.to_dot(self)

    def to_svg(self) -> str:
        """The net drawn by Graphviz, which must be installed."""
        return drawing.to_svg(self)

    def _repr_svg_(self) -> str | None:
        return drawing.notebook_svg(self)

    def __str__(self) -> str:
        """A table of the ops, with their shapes, parameters and FLOPs."""
        return printing.table(self)

    def __repr__(self) -> str:
        return f"<Net {self.name!r}: {len(self._ops)} ops, inputs {list(self._inputs)}, outputs {list(self._outputs)}>"

    def _empty_like(self) -> "Net":
        return Net(self.name)  # a user's subclass may take other arguments


def _unpickled(graph: records.Record, tensors: dict[str, Array]) -> Net:
    return records.from_records(Net(), graph, tensors.__getitem__)
