"""Running If, Scan and Loop. Each body is compiled as a net of its own."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import cast

import numpy as np

from opframe.compiler.interfaces import Compiler, Runnable
from opframe.errors import ShapeError
from opframe.graph.binding import unbound_names
from opframe.graph.control import Body, bodies_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import Copier, Inliner, needed_ops
from opframe.runtime.call import DeviceArray
from opframe.runtime.devices import Device
from opframe.runtime.plan import Plan
from opframe.runtime.schedule import Sizes
from opframe.schema.size import names_in, substitute
from opframe.schema.tensor import ArrayType


def captured_weights(op: Op, constant: Container[Blob]) -> list[int]:
    """The positions of the op's inputs that are constants captured by its bodies. The op is given `None` for them."""
    if not bodies_of(op):
        return []
    first = op.attrs.get("states", 0) + op.attrs.get("sequences", 0) + {"If": 1, "Loop": 2}.get(op._key, 0)
    return [k for k in range(first, len(op.inputs)) if op.inputs[k] in constant]


class _CompiledBody:
    """A body as a net of its own.

    The params that it captures, and the ops that compute constants from them, are copied into it, so that they are
    folded and packed once and not at each step.
    """

    def __init__(self, op: Op, body: Body, compiler: Compiler, constant: Container[Blob]) -> None:
        self._body, self._values, copier = body, op.attrs["sizes"], Copier(body.net)
        inputs, outer_net = list(body.net._inputs.values()), op.outputs[0].net
        weights = {inputs[k - len(op.inputs)]: op.inputs[k] for k in captured_weights(op, constant)}
        self._op, self._shapes = op, tuple(None if blob in weights else blob.shape for blob in inputs)
        self.latest: Runnable | None = None
        outside = Inliner(outer_net, {}, copier.target)
        for outer_op in needed_ops(outer_net._ops, weights.values(), data_only=True):
            outside.copy(outer_op)
        copier.counterparts.update({inner: outside[outer] for inner, outer in weights.items()})
        for inner_op in body.net._ops:
            copier.copy(inner_op)
        net = cast(Net, copier.finish())
        self._plan, self._names = compiler(net, {}), sorted(unbound_names(net))
        self._positions = {blob.name: position for position, blob in enumerate(inputs)}
        # A state may have axes whose sizes change from step to step, and then each step needs its own plan.
        axes = [(k, axis, size) for k, blob in enumerate(inputs) for axis, size in enumerate(blob.shape)]
        self.changing = [(k, axis, str(size)) for k, axis, size in axes if not body.is_outer(size)]

    def planned(self, sizes: Sizes, operands: Sequence[DeviceArray]) -> tuple[Runnable, list[int]]:
        """The plan for these arrays of the body's inputs, and the positions of the inputs that the plan reads."""
        known = dict(zip(self._body.names, substitute(self._values, sizes)))
        known.update((name, operands[k].shape[axis]) for k, axis, name in self.changing)
        self._check(operands, known)
        self.latest = plan = self._plan({name: known[name] for name in self._names})
        return plan, [self._positions[name] for name in plan.feed_names]

    def at(self, sizes: Sizes) -> Callable[[Sequence[DeviceArray]], list[DeviceArray]]:
        """The body as a function from the arrays of its inputs to its results."""
        plan: Runnable | None = None
        fed: list[int] = []

        def run(operands: Sequence[DeviceArray]) -> list[DeviceArray]:
            nonlocal plan, fed
            if plan is None or self.changing:
                plan, fed = self.planned(sizes, operands)
            return plan.run([operands[position] for position in fed])

        return run

    def _check(self, operands: Sequence[DeviceArray], sizes: Sizes) -> None:
        """A plan trusts the shapes of its feeds, and inference has refused only sizes that it could prove to differ."""
        wanted, given = substitute(self._shapes, sizes), tuple([None if x is None else x.shape for x in operands])
        if wanted != given:
            op = self._op
            raise ShapeError(f"{op.type}'s body takes the shapes {wanted}, but has {given}\n  added at {op.origin}")


class Branching:
    """Runs If."""

    def __init__(self, op: Op, device: Device, compiler: Compiler, constant: Container[Blob]) -> None:
        self._branches = {role: _CompiledBody(op, op.attrs[role], compiler, constant) for role in ("then", "otherwise")}
        self._device = device

    def __call__(self, arrays: Sequence[DeviceArray], sizes: Sizes) -> Sequence[DeviceArray]:
        return self._branches["then" if self._device.to_host(arrays[0]) else "otherwise"].at(sizes)(arrays[1:])

    def plans(self) -> Mapping[str, object]:
        return {role: branch.latest for role, branch in self._branches.items() if branch.latest}


class Iterating:
    """Runs Scan and Loop."""

    def __init__(self, op: Op, device: Device, compiler: Compiler, constant: Container[Blob]) -> None:
        self._op, self._device, self._count = op, device, op.attrs["states"]
        self._body = _CompiledBody(op, op.attrs["body"], compiler, constant)

    def __call__(self, arrays: Sequence[DeviceArray], sizes: Sizes) -> Sequence[DeviceArray]:
        return (self._scan if self._op._key == "Scan" else self._loop)(list(arrays), sizes)

    def plans(self) -> Mapping[str, object]:
        return {"body": self._body.latest} if self._body.latest else {}

    def _results(self, states: list[DeviceArray], steps: list[list[DeviceArray]], sizes: Sizes) -> list[DeviceArray]:
        if not steps:  # the caller owns each result
            states = [self._device.corner(state, state.shape) for state in states]
        stacked, columns = self._op.outputs[self._count :], zip(*steps) if steps else [()] * len(self._op.outputs)
        return [*states, *(self._stacked(blob, rows, sizes) for blob, rows in zip(stacked, columns))]

    def _scan(self, operands: list[DeviceArray], sizes: Sizes) -> list[DeviceArray]:
        attrs, count, view, steps = self._op.attrs, self._count, self._device.view, []
        length, direction = substitute(attrs["length"], sizes), -1 if attrs["reverse"] else 1
        stacked = list(enumerate(operands[count : count + attrs["sequences"]], count))
        if length < 0 or any(x.shape[0] != length for _, x in stacked):
            shapes = [x.shape for _, x in stacked]
            raise ShapeError(
                f"Scan needs sequences of the length {length}, but has {shapes}\n  added at {self._op.origin}"
            )
        rows = [(k, x, row := ArrayType(x.shape[1:], x.dtype), row.nbytes) for k, x in stacked]
        if length > 1 and not self._body.changing:
            for position, sequence, row, size in rows:
                operands[position] = view(sequence, row, (length - 1) * size if direction < 0 else 0)
            plan, fed = self._body.planned(sizes, operands)
            if isinstance(plan, Plan) and plan.repetition:
                moves = {position: (direction * size, 0) for position, _, _, size in rows}
                return self._scan_natively(plan, fed, operands, moves, length, direction)
        step = self._body.at(sizes)
        for t in range(length)[::direction]:
            for position, sequence, row, size in rows:
                operands[position] = view(sequence, row, t * size)
            results = step(operands)
            operands[:count] = results[:count]
            steps.append(results[count:])
        return self._results(operands[:count], steps[::direction], sizes)

    def _scan_natively(
        self,
        plan: Plan,
        fed: list[int],
        operands: list[DeviceArray],
        moves: dict[int, tuple[int, int]],
        length: int,
        direction: int,
    ) -> list[DeviceArray]:
        """Runs all steps in one native call.

        They write straight into the stacked results, and each state alternates between two buffers.
        """
        device, outs, results, out_moves = self._device, [], [], []
        for k, tensor in enumerate(plan.result_types):
            size = tensor.nbytes
            if k < self._count:
                pair = device.empty(ArrayType((2, *tensor.shape), tensor.dtype))
                device.assign(first := device.view(pair, tensor), operands[k])
                operands[k], moves[k] = first, (0, size)
                outs.append(device.view(pair, tensor, size))
                out_moves.append((0, -size))
                results.append(device.view(pair, tensor, length % 2 * size))
            else:
                results.append(device.empty(ArrayType((length, *tensor.shape), tensor.dtype)))
                outs.append(device.view(results[-1], tensor, (length - 1) * size if direction < 0 else 0))
                out_moves.append((direction * size, 0))
        plan.repeat([operands[k] for k in fed], outs, length, [*(moves.get(k, (0, 0)) for k in fed), *out_moves])
        return results

    def _loop(self, arrays: list[DeviceArray], sizes: Sizes) -> list[DeviceArray]:
        device, states, steps = self._device, slice(1, 1 + self._count), list[list[DeviceArray]]()
        most, goes_on, operands = int(device.to_host(arrays[0])), device.to_host(arrays[1]), arrays[1:]
        step = self._body.at(sizes)
        while goes_on and len(steps) < most:
            operands[0] = device.adopt(np.array(len(steps)), "")
            results = step(operands)
            goes_on, operands[states] = device.to_host(results[0]), results[states]
            steps.append(results[states.stop :])
        return self._results(operands[states], steps, sizes)

    def _stacked(self, blob: Blob, rows: Sequence[DeviceArray], sizes: Sizes) -> DeviceArray:
        device = self._device
        if len(shapes := {row.shape for row in rows}) > 1:
            raise ShapeError(
                f"{self._op.type} stacks what each step gives, but the shapes differ: {sorted(shapes)!r:.200}"
                f"\n  added at {self._op.origin}"
            )
        unknown = dict.fromkeys(names_in(blob.shape), 0)
        row = ArrayType(shapes.pop() if shapes else substitute(blob.shape[1:], {**unknown, **sizes}), blob.dtype)
        whole, size = device.empty(ArrayType((len(rows), *row.shape), row.dtype)), row.nbytes
        for t, array in enumerate(rows if size else ()):
            device.assign(device.view(whole, row, t * size), array)
        return cast(DeviceArray, whole)
