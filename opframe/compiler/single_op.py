"""One op as a net, which is how an op is planned on its own."""

from opframe.graph.net import Net
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed


def net_of_one_op(schema: OpSchema, typed: Typed, origin: str) -> Net:
    """The inputs are named by their positions, so `int(name)` leads from a plan's feed back to the op's input."""
    net = Net(schema.name)
    blobs = [net.input(str(k), x.shape, x.dtype) if x else None for k, x in enumerate(typed.inputs)]
    names = [net._fresh_name(schema.name) for _ in typed.outputs]
    net._outputs.update(zip(names, net._append(schema, typed, blobs, names, origin).outputs))
    return net
