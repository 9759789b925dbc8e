"""Nets as functions of positional tensors, and their backward passes as more of the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opframe.errors import GradientError
from opframe.grad.backward import backward
from opframe.grad.makers import zeros_like
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs, decided_names
from opframe.graph.rewriting import Copier, needed_ops
from opframe.runtime.caching import PlanCache
from opframe.schema.tensor import is_inexact

_MOST_DEVICES = 16

Mask = tuple[bool, ...]


class Graph:
    """The `ops` of a net that lead from `inputs`, any of its blobs, to `outputs`.

    `names` are the symbolic sizes that a caller gives; its own ops decide any others. The `inert` outputs, by
    position, carry no gradient.
    """

    def __init__(
        self,
        net: Net,
        ops: Sequence[Op],
        inputs: Sequence[Blob],
        outputs: Sequence[Blob],
        names: Sequence[str],
        inert: Sequence[int] = (),
    ) -> None:
        self.net, self.inputs, self.outputs, self.names = net, tuple(inputs), tuple(outputs), tuple(names)
        given = set(inputs)
        left = [op for op in ops if not given.issuperset(op.outputs) and set(names).isdisjoint(decided_names(op))]
        self.ops = needed_ops(left, outputs, data_only=True)
        # An op with several outputs is not needed either if all that is read of them is given, as TopK's indices are.
        while idle := _idle_ops(self.ops, self.reads() - given):
            self.ops = needed_ops([op for op in self.ops if op not in idle], outputs, data_only=True)
        self.inert = [i for i, blob in enumerate(outputs) if i in inert or not is_inexact(blob.dtype)]
        self.runners: PlanCache[Any] = PlanCache(_MOST_DEVICES)
        self._recordings: dict[Mask, Recording] = {}

    def reads(self) -> set[Blob]:
        return {*self.outputs, *(blob for op in self.ops for blob in data_inputs(op))}

    def copied(self) -> Copier[Net]:
        """Copy the graph into a net of its own, whose inputs are this graph's."""
        copier = Copier(self.net)
        for blob in self.inputs:
            name = copier.target._fresh_name("input") if blob._op else blob.name
            copier.counterparts[blob] = copier.target.input(name, blob.shape, blob.dtype)
        given = dict(copier.counterparts)
        for op in self.ops:
            for blob in op.inputs:
                if blob is not None and blob._held is None and blob not in copier.counterparts:
                    copier.counterparts[blob] = copier.target._new_blob(blob.name, blob.type)  # a shape
            copier.copy(op)
            copier.counterparts.update(given)  # an op may make one of the inputs again, beside what is needed
        return copier

    def recording(self, wanted: Mask) -> "Recording":
        if wanted not in self._recordings:
            self._recordings[wanted] = Recording(self, wanted)
        return self._recordings[wanted]


def _idle_ops(ops: Sequence[Op], wanted: set[Blob]) -> set[Op]:
    return {op for op in ops if not op._schema.decides and wanted.isdisjoint(op.outputs)}


def _positions(blobs: Sequence[Blob]) -> dict[Blob, int]:
    """The first position of each blob."""
    positions: dict[Blob, int] = {}
    for position, blob in enumerate(blobs):
        positions.setdefault(blob, position)
    return positions


def _decided_axes(graph: Graph, blobs: Sequence[Blob]) -> dict[str, tuple[int, int]]:
    """For each size that the graph decides: the position of one of `blobs` that has it, and the axis."""
    decided = {name for op in graph.ops for name in decided_names(op)}
    axes = [(str(size), k, axis) for k, blob in enumerate(blobs) for axis, size in enumerate(blob.shape)]
    return {name: (k, axis) for name, k, axis in reversed(axes) if name in decided}


class Backward(NamedTuple):
    """A backward pass. In the list of the saved tensors and then the seeds, `graph` takes the positions `fed`.

    The graph's outputs are appended to that list, and `places` then has the position of each input's gradient.
    """

    graph: Graph
    fed: list[int]
    places: list[int | None]


class Recording:
    """A forward pass that keeps what the gradients of the `wanted` inputs read, and nothing else.

    What they read from inside the net becomes a further output of `forward`, so that a second gradient
    can flow through it. `saved` are positions among that graph's inputs and outputs.

    Backward takes the forward pass's sizes, and then those that it `decided`, each an axis of one of its outputs.
    """

    def __init__(self, graph: Graph, wanted: Mask) -> None:
        self._wanted = wanted
        self._backwards: dict[Mask, Backward] = {}
        self.forward = graph
        self.decided: dict[str, tuple[int, int]] = {}
        shown = [*graph.outputs, *(blob for op in graph.ops if op._schema.decides for blob in op.outputs)]
        sized = [shown[position] for position, _ in _decided_axes(graph, shown).values()]
        try:
            read = self._read()
            while hidden := [blob for blob in dict.fromkeys([*read, *sized]) if blob not in self._tensors()]:
                outputs = [*self.forward.outputs, *hidden]
                self.forward = Graph(graph.net, graph.ops, graph.inputs, outputs, graph.names, graph.inert)
                read = self._read()
            self.decided = _decided_axes(graph, self.forward.outputs)
        except GradientError:  # not yet an error: backward may never run, or not for the output at fault
            self.forward, read = graph, list(graph.reads().intersection(graph.inputs))
        kept = set(read)
        self.saved = [position for blob, position in _positions(self._tensors()).items() if blob in kept]

    def _tensors(self) -> tuple[Blob, ...]:
        return *self.forward.inputs, *self.forward.outputs

    def _read(self) -> list[Blob]:
        forward = self.forward
        copier, _, gradients = self._derive(tuple(i not in forward.inert for i in range(len(forward.outputs))))
        computed = [*forward.inputs, *(blob for op in forward.ops for blob in op.outputs)]
        net, found = copier.target, [blob for blob in gradients if blob is not None]
        read = Graph(net, net._ops, [copier[blob] for blob in computed], found, forward.names).reads()
        return [blob for blob in dict.fromkeys(computed) if copier[blob] in read]

    def _derive(self, seeded: Mask) -> tuple[Copier[Net], list[Any], list[Blob | None]]:
        copier = self.forward.copied()
        net, seeds = copier.target, []
        for blob, given in zip(self.forward.outputs, seeded):
            # It is no input of the net, since an input cannot have a size that an op decides.
            seeds.append(net._new_blob(net._fresh_name("seed"), blob.type) if given else None)
        ys = [copier[blob] for blob, given in zip(self.forward.outputs, seeded) if given]
        reached = Graph(net, net._ops, (), ys, ()).reads()
        xs = [copier[blob] for blob, wanted in zip(self.forward.inputs, self._wanted) if wanted]
        xs = [x for x in xs if x in reached]
        found = backward(ys, xs, [seed for seed in seeds if seed is not None]) if xs else []
        # As in PyTorch, an input that is not used has no gradient, and one that has no effect gets zeros.
        gradients = {x: zeros_like(x) if gradient is None else gradient for x, gradient in zip(xs, found)}
        return copier, seeds, [gradients.get(copier[blob]) for blob in self.forward.inputs]

    def backward(self, seeded: Mask) -> Backward:
        if seeded not in self._backwards:
            inert = self.forward.inert
            copier, seeds, gradients = self._derive(tuple(given and i not in inert for i, given in enumerate(seeded)))
            net, names = copier.target, (*self.forward.names, *self.decided)
            known = [*(copier[self._tensors()[position]] for position in self.saved), *seeds]
            outputs = [blob for blob in dict.fromkeys(gradients) if blob is not None and blob not in known]
            read = Graph(net, net._ops, [blob for blob in known if blob is not None], outputs, names).reads()
            if any(copier[blob] in read and copier[blob] not in known for blob in self.forward.inputs):
                raise GradientError(
                    f"a rule in {self.forward.net.name} was redefined after its forward pass, which did not save "
                    "what the new gradient reads; run the forward pass again"
                )
            fed = [position for position, blob in enumerate(known) if blob in read]
            graph = Graph(net, net._ops, [known[position] for position in fed], outputs, names)
            positions = _positions([*known, *outputs])
            places = [None if blob is None else positions[blob] for blob in gradients]
            self._backwards[seeded] = Backward(graph, fed, places)
        return self._backwards[seeded]
