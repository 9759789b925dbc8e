"""Common subexpression elimination. It also merges small equal constants, and drops ops that change nothing."""

from collections.abc import Hashable
from typing import Any

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Copier, rewrite
from opframe.graph.state import Stored

_MOST_ELEMENTS = 16  # larger constants are not compared by value


def merge_duplicates(net: Net, device: str) -> Net:
    constants: dict[tuple[object, ...], Blob] = {}
    results: dict[Hashable, tuple[Blob, ...]] = {}

    def representative(blob: Blob | None) -> Any:
        if blob is None or not isinstance(blob._held, Stored) or (value := blob._held.on_host()).size > _MOST_ELEMENTS:
            return blob
        return constants.setdefault((blob.type, type(blob._held), value.tobytes()), blob)

    def visit(copier: Copier, op: Op) -> bool:
        inputs = [representative(copier[blob]) for blob in op.inputs]
        if op._key == "Identity" or (op._schema.view and inputs[0].type == op.outputs[0].type):
            copier.counterparts[op.outputs[0]] = inputs[0]
            return True
        read = [b.type if b is not None and operand.shape_only else b for operand, b in op._schema.by_input(inputs)]
        key = (op._schema, repr(op.attrs), *read)
        if key not in results or op._schema.collective:
            results[key] = copier.copy(op, inputs)
        copier.counterparts.update(zip(op.outputs, results[key]))
        return True

    return rewrite(net, visit)
