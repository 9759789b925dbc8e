"""`precision="bfloat16"`: round the float32 operands of products and convolutions."""

import numpy as np

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Copier, rewrite
from opframe.schema.tensor import BFLOAT16

_PRODUCTS = ("MatMul", "FC", "Conv", "ConvInputGradient", "ConvWeightGradient")


def round_operands(net: Net, device: str) -> Net:
    """Each is cast there and back. A kernel that multiplies bfloat16 then absorbs the way back."""
    rounded: dict[Blob, Blob] = {}

    def visit(copier: Copier, op: Op) -> bool:
        if op._key not in _PRODUCTS or op.outputs[0].dtype != np.float32:
            return False
        add, inputs = copier.target._add, [copier[blob] for blob in op.inputs]
        with copier.target._added_at(op.origin):
            for blob in inputs[:2]:
                if blob not in rounded:
                    rounded[blob] = add("Cast", [add("Cast", [blob], to=BFLOAT16)], to=np.float32)
        copier.copy(op, [*(rounded[blob] for blob in inputs[:2]), *inputs[2:]])
        return True

    return rewrite(net, visit)
