"""Running the ops that stand between plans: those that decide a size, and control flow."""

import functools
import numbers
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

from opframe.errors import SchemaError, ShapeError
from opframe.graph.binding import unbound_names
from opframe.graph.control import Body, bodies_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, decided_names
from opframe.graph.rewriting import Copier, Inliner, needed_ops
from opframe.runtime.caching import PlanCache
from opframe.runtime.call import Launch
from opframe.runtime.devices import Device
from opframe.runtime.plan import Plan
from opframe.runtime.schedule import Sizes
from opframe.schema.declaration import as_tuple
from opframe.schema.inference import at_bounds, infer
from opframe.schema.size import names_in, substitute
from opframe.schema.tensor import ArrayType
from opframe.schema.values import value_range

# Of a net and the strides of its inputs: what gives its plan at given sizes.
Compiler = Callable[[Net, Mapping[str, tuple[int, ...]]], Callable[[Sizes], Any]]

_MOST_SHAPES = 64


class Runner(Protocol):
    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        """The op's results, from the arrays for its inputs and the sizes so far."""

    def plans(self) -> Mapping[str, object]:
        """The latest plans that it has run, each under its role."""


def runner_for(op: Op, device: Device, compiler: Compiler, constant: Container[Blob]) -> Runner:
    if op._key == "If":
        return _Branching(
            {role: _Body(op, op.attrs[role], compiler, constant) for role in ("then", "otherwise")}, device
        )
    if op._key in ("Scan", "Loop"):
        return _Iterating(op, _Body(op, op.attrs["body"], compiler, constant), device)
    return _ReadingSize(op, device) if op._key == "AsSize" else _Deciding(op, device, compiler)


class _ReadingSize:
    """AsSize computes nothing, so it needs no plan."""

    def __init__(self, op: Op, device: Device) -> None:
        self._range, self._device = value_range(op.type, op._schema.inputs[0], {}, op.origin), device

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        value = self._device.to_host(arrays[0])
        if not self._range.bounds["min"] <= (size := int(value)) <= self._range.bounds["max"]:
            self._range.check(value)
        return [self._device.empty(ArrayType((0, size), np.dtype(bool)))]

    def plans(self) -> Mapping[str, object]:
        return {}


class _Branching:
    def __init__(self, branches: Mapping[str, "_Body"], device: Device) -> None:
        self._branches, self._device = branches, device

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        return self._branches["then" if self._device.to_host(arrays[0]) else "otherwise"].at(sizes)(arrays[1:])

    def plans(self) -> Mapping[str, object]:
        return {role: branch.latest for role, branch in self._branches.items() if branch.latest}


class _Deciding:
    """The op is planned at its bounds. Its kernel fills a corner of each output, and returns the sizes of that."""

    def __init__(self, op: Op, device: Device, compiler: Compiler) -> None:
        self._op, self._device, self._compiler = op, device, compiler
        self._names = sorted(op._typed.names.difference(decided_names(op)))
        self._plans: PlanCache[tuple[Any, list[int], list[int]]] = PlanCache(_MOST_SHAPES)

    def _plan(self, sizes: Sizes) -> tuple[Any, list[int], list[int]]:
        op, net, bound = self._op, Net(self._op.type), self._op._typed.bound(sizes, exactly=True)
        labels = [None if blob is None else blob.name for blob in op.inputs]
        typed = at_bounds(op._schema, infer(op._schema, bound.inputs, bound.attrs, labels, op.origin))
        blobs = [net.input(str(k), x.shape, x.dtype) if x else None for k, x in enumerate(typed.inputs)]
        names = [f"{op.type}_{k}" for k in range(len(op.outputs))]
        net._outputs.update(zip(names, net._append(op._schema, typed, blobs, names, op.origin).outputs))
        plan = self._compiler(net, {})({})
        return plan, [*map(int, plan.feed_names)], [typed.attrs[name] for name in op._schema.decides]

    def plans(self) -> Mapping[str, object]:
        built = list(self._plans.values())
        return {"at its bounds": built[-1][0]} if built else {}

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        op, returned = self._op, list[Any]()
        key = tuple(sizes[name] for name in self._names)
        plan, fed, bounds = self._plans.get_or_build(key, lambda: self._plan(dict(zip(self._names, key))))
        feeds = [arrays[position] for position in fed]
        if not isinstance(plan, Plan):  # a composition, whose own ops have cut its results to size
            return list(plan.run(feeds))

        def watched(decides: bool, launch: Launch, *own: Any) -> None:
            result = launch(*own)
            returned.extend(as_tuple(result) if decides else ())

        deciding = [step.role == "kernel" and step.op._key == op._key for step in plan.schedule.steps]
        launches = [functools.partial(watched, flag, launch) for flag, (launch, _) in zip(deciding, plan.launches)]
        order = [(number, slots) for number, (_, slots) in enumerate(plan.launches)]
        results = plan.run(feeds, runner=self._device.sequence(order, [False] * len(order))(launches))
        if not any(deciding):  # a composition of plain ops
            return results
        are_counts = len(returned) == len(bounds) and all(isinstance(one, numbers.Integral) for one in returned)
        if not are_counts or not all(0 <= count <= bound for count, bound in zip(returned, bounds)):
            wanted = " and ".join(f"{name}, from 0 to {bound}" for name, bound in zip(op._schema.decides, bounds))
            raise SchemaError(f"{op.type}: its kernel must return {wanted}, but returned {returned!r:.200}")
        known = {**sizes, **dict(zip(decided_names(op), map(int, returned)))}
        shapes = [substitute(blob.shape, known) for blob in op.outputs]
        return [y if y.shape == shape else self._device.corner(y, shape) for y, shape in zip(results, shapes)]


def captured_weights(op: Op, constant: Container[Blob]) -> list[int]:
    """The positions of the inputs that the op's bodies hold themselves. It is given `None` for them."""
    if not bodies_of(op):
        return []
    first = op.attrs.get("states", 0) + op.attrs.get("sequences", 0) + {"If": 1, "Loop": 2}.get(op._key, 0)
    return [k for k in range(first, len(op.inputs)) if op.inputs[k] in constant]


class _Body:
    """A body takes as its own the weights that it captures, and the ops that derive constants from weights.

    They are then folded and packed once.
    """

    def __init__(self, op: Op, body: Body, compiler: Compiler, constant: Container[Blob]) -> None:
        self._body, self._values, copier = body, op.attrs["sizes"], Copier(body.net)
        inputs, outer_net = list(body.net._inputs.values()), op.outputs[0].net
        weights = {inputs[k - len(op.inputs)]: op.inputs[k] for k in captured_weights(op, constant)}
        self._op, self._shapes = op, tuple(None if blob in weights else blob.shape for blob in inputs)
        self.latest: Any = None
        outside = Inliner(outer_net, {}, copier.target)
        for outer_op in needed_ops(outer_net._ops, weights.values(), data_only=True):
            outside.copy(outer_op)
        copier.counterparts.update({inner: outside[outer] for inner, outer in weights.items()})
        for inner_op in body.net._ops:
            copier.copy(inner_op)
        net = cast(Net, copier.finish())
        self._plan, self._names = compiler(net, {}), sorted(unbound_names(net))
        self._positions = {blob.name: position for position, blob in enumerate(inputs)}
        # The axes of states whose sizes change from step to step.
        axes = [(k, axis, size) for k, blob in enumerate(inputs) for axis, size in enumerate(blob.shape)]
        self.changing = [(k, axis, str(size)) for k, axis, size in axes if not body.is_outer(size)]

    def planned(self, sizes: Sizes, operands: Sequence[Any]) -> tuple[Any, list[int]]:
        """The plan for arrays like those of all the body's inputs, and the positions of the ones that it is fed."""
        known = dict(zip(self._body.names, substitute(self._values, sizes)))
        known.update((name, operands[k].shape[axis]) for k, axis, name in self.changing)
        self._check(operands, known)
        self.latest = plan = self._plan({name: known[name] for name in self._names})
        return plan, [self._positions[name] for name in plan.feed_names]

    def at(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Any]]:
        """A function of the arrays for all the body's inputs."""
        plan: Any = None
        fed: list[int] = []

        def run(operands: Sequence[Any]) -> list[Any]:
            nonlocal plan, fed
            if plan is None or self.changing:
                plan, fed = self.planned(sizes, operands)
            results: list[Any] = plan.run([operands[position] for position in fed])
            return results

        return run

    def _check(self, operands: Sequence[Any], sizes: Sizes) -> None:
        """Inference refuses only sizes that are proved to differ, and a plan trusts the shapes of its feeds."""
        wanted, given = substitute(self._shapes, sizes), tuple([None if x is None else x.shape for x in operands])
        if wanted != given:
            op = self._op
            raise ShapeError(f"{op.type}'s body takes the shapes {wanted}, but has {given}\n  added at {op.origin}")


class _Iterating:
    def __init__(self, op: Op, body: _Body, device: Device) -> None:
        self._op, self._body, self._device, self._count = op, body, device, op.attrs["states"]

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        return (self._scan if self._op._key == "Scan" else self._loop)(list(arrays), sizes)

    def plans(self) -> Mapping[str, object]:
        return {"body": self._body.latest} if self._body.latest else {}

    def _results(self, states: list[Any], steps: list[list[Any]], sizes: Sizes) -> list[Any]:
        if not steps:  # the caller owns each result
            states = [self._device.corner(state, state.shape) for state in states]
        stacked, columns = self._op.outputs[self._count :], zip(*steps) if steps else [()] * len(self._op.outputs)
        return [*states, *(self._stacked(blob, rows, sizes) for blob, rows in zip(stacked, columns))]

    def _scan(self, operands: list[Any], sizes: Sizes) -> list[Any]:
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
        operands: list[Any],
        moves: dict[int, tuple[int, int]],
        length: int,
        direction: int,
    ) -> list[Any]:
        """The steps write straight into the stacked results, and each state goes to and fro between two buffers."""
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

    def _loop(self, arrays: list[Any], sizes: Sizes) -> list[Any]:
        device, states, steps = self._device, slice(1, 1 + self._count), list[list[Any]]()
        most, goes_on, operands = int(device.to_host(arrays[0])), device.to_host(arrays[1]), arrays[1:]
        step = self._body.at(sizes)
        while goes_on and len(steps) < most:
            operands[0] = device.adopt(np.array(len(steps)), "")
            results = step(operands)
            goes_on, operands[states] = device.to_host(results[0]), results[states]
            steps.append(results[states.stop :])
        return self._results(operands[states], steps, sizes)

    def _stacked(self, blob: Blob, rows: Sequence[Any], sizes: Sizes) -> Any:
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
        return whole
