"""The gradients of If and Scan, which are an If and a Scan again. Each runs its body forward once more."""

import functools
from collections.abc import Sequence

from opframe.errors import GradientError
from opframe.grad.backward import backward
from opframe.grad.makers import reshaped, zeros_like
from opframe.graph.control import Body
from opframe.graph.nodes import Blob, Op
from opframe.graph.tracing import append_if, append_scan, inlined
from opframe.schema.tensor import is_float

Seeds = Sequence[Blob | None]


def _shaped_like(blob: Blob, other: Blob) -> Blob:
    """Give a blob the other's names for its sizes. Each copy of a body has new names for the sizes that it decides."""
    return reshaped(blob, other.shape)


def _through(op: Op, body: Body, operands: Sequence[Blob], wanted: Sequence[int], seeds: Seeds) -> list[Blob]:
    """Append one run of the body and its backward ops, and give the gradients of the operands at `wanted`."""
    since = len(op.outputs[0].net._ops)
    # One operand may have been computed from another, and the gradient must stop at each.
    leaves = [x.net._add("Identity", [x]) if k in wanted else x for k, x in enumerate(operands)]
    seeded = [(y, _shaped_like(dy, y)) for y, dy in zip(inlined(op, body, leaves), seeds) if dy is not None]
    found = backward([y for y, _ in seeded], [leaves[k] for k in wanted], [dy for _, dy in seeded], since)
    return [zeros_like(leaves[k]) if dx is None else _shaped_like(dx, leaves[k]) for k, dx in zip(wanted, found)]


def if_gradients(op: Op, upstream: Seeds, positions: Sequence[int]) -> Sequence[Blob]:
    condition, *operands = op.inputs
    then, otherwise = (
        functools.partial(_through, op, op.attrs[role], operands, [k - 1 for k in positions], upstream)
        for role in ("then", "otherwise")
    )
    return append_if(condition, then, otherwise)


def scan_gradients(op: Op, upstream: Seeds, positions: Sequence[int]) -> Sequence[Blob | None]:
    """Append two Scans, of which the first runs the body again and stacks the states that each step starts from.

    The second runs the other way, and differentiates one step at a time. Its states are the gradients of the float
    states, and the running sums of the gradients of the captured blobs. It stacks the gradients of the sequences.
    """
    net, body, count = op.outputs[0].net, op.attrs["body"], op.attrs["states"]
    length, reverse, stepped = op.attrs["length"], op.attrs["reverse"], count + op.attrs["sequences"]
    if not all(body.is_outer(size) for state in body.takes[:count] for size in state.shape):
        raise GradientError(f"a loop whose state changes its shape has no gradient\n  added at {op.origin}")
    captured = op.inputs[stepped:]
    # These are positions among the op's inputs: of the float states, and of the wanted captured blobs and sequences.
    floats = [k for k in range(count) if is_float(op.inputs[k].dtype)]
    summed, stacked = [k for k in positions if k >= stepped], [k for k in positions if count <= k < stepped]
    seeded = {k: dy for k, dy in enumerate(upstream) if k >= count and dy is not None}

    def forward(*operands: Blob) -> list[Blob]:
        states = inlined(op, body, [*operands, *captured])[:count]
        return [*map(_shaped_like, states, operands), *operands[:count]]

    def step_back(*given: Blob) -> list[Blob]:
        items = iter(given)
        seeds = {k: next(items) for k in floats}
        sums, operands = [next(items) for _ in summed], [next(items) for _ in range(stepped)]
        seeds |= zip(seeded, items)
        wanted = [*floats, *summed, *stacked]
        found = _through(op, body, [*operands, *captured], wanted, [*map(seeds.get, range(len(upstream)))])
        for k, total in enumerate(sums, len(floats)):
            found[k] = total + found[k]
        return found

    history = append_scan(net, forward, op.inputs[:count], op.inputs[count:stepped], length, reverse) if count else ()
    starts = [
        zeros_like(op.inputs[k]) if (dy := upstream[k]) is None else _shaped_like(dy, op.inputs[k]) for k in floats
    ]
    starts += [zeros_like(op.inputs[k]) for k in summed]
    sequences = [*history[count:], *op.inputs[count:stepped], *seeded.values()]
    found = dict(zip([*floats, *summed, *stacked], append_scan(net, step_back, starts, sequences, length, not reverse)))
    return [found[position] for position in positions]


def loop_gradients(op: Op, upstream: Seeds, positions: Sequence[int]) -> Sequence[Blob]:
    raise GradientError(
        "a Loop with a condition has no gradient; give it only a count, and keep a finished state with ops.Where"
        f"\n  added at {op.origin}"
    )
