"""`net.extract` and `net.for_inference`, which make a net from part of another."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Sequence

from opframe.errors import GraphError
from opframe.graph.control import Body, bodies_of
from opframe.graph.core import NetCore, NetT
from opframe.graph.nodes import Blob, Op, listed
from opframe.graph.rewriting import Copier, follow_line, named_inputs, needed_ops
from opframe.graph.state import Param
from opframe.schema.size import names_in


def _sources_of(net: NetCore, ops: Sequence[Op], results: Iterable[Blob]) -> list[Blob]:
    """The inputs, params and constants that `ops` read, and the inputs that only give a size its value."""
    used = {*results, *(blob for op in ops for blob in op.inputs if blob is not None)}
    held = tuple(blob._held for blob in used)
    shapes = tuple(blob.shape for blob in used)
    wanted = set(names_in((*held, *shapes, *(tuple(op.attrs.values()) for op in ops))))
    for blob in sorted(net._inputs.values(), key=lambda blob: blob not in used):
        if given := wanted.intersection(map(str, blob.shape)):
            used.add(blob)
            wanted -= given
    return [blob for blob in net._blobs.values() if blob._op is None and blob in used]


def _subnet(net: NetT, outputs: dict[str, Blob], updates: dict[Blob, Blob], share_params: bool) -> NetT:
    results = [*outputs.values(), *updates.values()]
    ops = needed_ops(net._ops, results)
    copier = Copier(net, share_params=share_params)
    for blob in _sources_of(net, ops, results):
        copier[blob]
    for op in ops:
        copier.copy(op)
    subnet = copier.target
    subnet.metadata, subnet._reserved = copy.deepcopy(net.metadata), ()
    for name, blob in outputs.items():
        subnet.output(name, copier[blob])
    for param, value in updates.items():
        subnet.update(copier[param], copier[value])
    return subnet


def extract(net: NetT, outputs: Sequence[Blob | str]) -> NetT:
    named = net._by_name(listed(outputs))
    ops = set(needed_ops(net._ops, named.values()))
    read = {blob for op in ops for blob in op.inputs}

    def belongs(param: Blob, value: Blob) -> bool:
        """Whether this update comes along. Those of running statistics and random keys do, but no optimizer's."""
        assert isinstance(param._held, Param)
        if param not in read or param._held.trainable or value._op is None:
            return False
        return value._op in ops or all(b is param or b is None or b._held is not None for b in value._op.inputs)

    updates = {param: value for param, value in net._updates.items() if belongs(param, value)}
    return _subnet(net, named, updates, share_params=False)


def for_inference(net: NetT, outputs: Sequence[Blob | str]) -> NetT:
    served = _in_inference_form(net, net._by_name(listed(outputs)))
    return _subnet(served, served._outputs, {}, share_params=True)


def _in_inference_form(net: NetT, named: dict[str, Blob]) -> NetT:
    ops = needed_ops(net._ops, named.values())
    used = {*named.values(), *(blob for op in ops for blob in op.inputs)}
    copier = Copier(net)
    for blob in net._inputs.values():
        copier[blob]

    def inference_form(op: Op, *inputs: Blob) -> object:
        assert op._schema.inference is not None
        return follow_line(op._schema.inference, op, copier.target, named_inputs(op, inputs))

    for op in ops:
        if bodies := bodies_of(op):
            served = {
                role: Body(_in_inference_form(one.net, one.net._outputs), one.names) for role, one in bodies.items()
            }
            typed = dataclasses.replace(op._typed, attrs={**op.attrs, **served})
            copier.copy(Op(op._schema, typed, op.inputs, op.outputs, op.origin))
        elif op._schema.inference is None:
            copier.copy(op)
        else:
            copier.replace(op, functools.partial(inference_form, op))
        if lost := [blob.name for blob in op.outputs if blob in used and blob not in copier.counterparts]:
            raise GraphError(f"{lost[0]!r} is needed, but {op.type} does not give it at inference")
    copier.target._outputs.update({name: copier[blob] for name, blob in named.items()})
    return copier.target
