"""Vertical fusion: a pointwise op, or a *move*, is computed inside the loop that reads it.

A move is an op that only picks elements, such as Slice, Concat, Transpose or Gather. `ReduceSum(Exp(x[:, 1:]))` becomes
one loop that stores nothing but the sums.
"""

from dataclasses import dataclass, field

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import checked_inputs, constant_blobs, typical_elements
from opframe.graph.rewriting import Copier, users_of
from opframe.loops import nodes
from opframe.loops.primitives import FLOAT_ONLY
from opframe.loops.rules import formula_of, loop_of
from opframe.passes.joining import joined_op
from opframe.passes.premises import Premises
from opframe.passes.queries import first_kernel, runs_as_loop
from opframe.runtime.selection import candidates
from opframe.schema.tensor import HALVES, is_float

MOST_OPERANDS = 15
MOST_INSTRUCTIONS = 96
CHEAP_INSTRUCTIONS = 3
MOST_JOINED_PARTS = 4  # a fused Concat reads all its parts at every point and masks all but one, so it must have few


@dataclass(eq=False)
class _Group:
    """An op that stays in the net, and then the ops that its loop computes on the way, from the last to the first."""

    members: list[Op] = field(default_factory=list)
    operands: set[Blob] = field(default_factory=set)
    instructions: int = 0


def instructions_of(op: Op) -> int:
    return len(formula_of(op._schema, op._typed).steps) if op._schema.is_pointwise else len(op.inputs)


def _only_moves(op: Op, device: str) -> bool:
    """Whether it is a built-in op whose rule picks each element from an input."""
    schema = op._schema
    if not (schema.is_built_in and schema.rules.loop) or len(op.outputs) > 1 or len(op.inputs) > MOST_JOINED_PARTS:
        return False
    if op.outputs[0].dtype.kind == "c" or not candidates(schema, op._typed, device)[0].is_built_in:
        return False
    steps = nodes.walk(loop_of(schema, op._typed).loop.outputs)
    is_copy = all(step.op in ("Build", "Array", "Read", "Where", "Constant") for step in steps if is_float(step.dtype))
    # Vectors cannot follow a last axis that is taken apart, as a shuffle of channels does.
    rows = [step.places[-1] for step in steps if step.op == "Read" and step.places]
    is_shuffle = any(len(row.free) > 1 for row in rows)
    return is_copy and not is_shuffle and not any(step.op in ("Reduce", "Scatter", "Scan") for step in steps)


def _reads_once(op: Op) -> bool:
    """Whether a loop reads each element of its inputs at most once, as a reduction does and a window does not."""
    reads = [step for step in nodes.walk(loop_of(op._schema, op._typed).loop.outputs) if step.op == "Read"]
    return len(reads) == 1 and all(place.op == "Index" for place in reads[0].places)


def _is_cheap_to_repeat(op: Op) -> bool:
    """Whether computing the op again in each of its readers moves no more memory than reading its result would."""
    if not op._schema.is_pointwise:
        return len(op.inputs) == 1
    if op.outputs[0].dtype in HALVES:  # what is stored should be the 16 bits, and not the float32 before them
        return False
    large = {blob for blob in data_inputs(op) if typical_elements(blob) == typical_elements(op.outputs[0])}
    steps = [step.op for step in formula_of(op._schema, op._typed).steps if step.op != "Constant"]
    return len(large) <= 1 and len(steps) <= CHEAP_INSTRUCTIONS and {*FLOAT_ONLY, "Pow", "Div"}.isdisjoint(steps)


def _is_repeated(blob: Blob, reader: Op) -> bool:
    """Whether the reader broadcasts it, and so would compute each element many times."""
    is_one_of_several = reader._schema.inputs[-1].variadic
    return not is_one_of_several and typical_elements(blob) < typical_elements(reader.outputs[0])


def _is_written_in_place(concat: Op, device: str) -> bool:
    """Whether the kernels before a Concat can write straight into it, which is cheaper than fusing it."""
    kernels = [first_kernel(blob._op, device) for blob in concat.inputs if blob._op]
    return len(concat.inputs) > 1 and any(kernel and kernel.takes_placement for kernel in kernels)


def _groups(net: Net, device: str) -> tuple[dict[Op, _Group], set[Op]]:
    """Walks the ops backwards. Gives the group of each op that stays a loop, and the ops that they absorb."""
    users, constant = users_of(net), constant_blobs(net)
    # An op is computed once for each of its homes. A home is a group, with the moves through which that reads the op.
    homes: dict[Op | None, set[tuple[_Group, tuple[Op, ...]]]] = {}
    repeated: set[Op] = set()  # the absorbed moves whose results are broadcast
    roots: dict[Op, _Group] = {}
    absorbed: set[Op] = set()
    for op in reversed(net._ops):
        output, is_loop = op.outputs[0], runs_as_loop(op, device)
        is_read_in_loops = len(op.outputs) == 1 and users[output] and all(user in homes for user in users[output])
        moves = bool(is_read_in_loops) and not op._schema.is_pointwise and _only_moves(op, device)
        is_pointwise = is_loop and op._schema.is_pointwise
        # A user's indexed rule stays as it is, so that it is compiled once whatever stands around it.
        if not (moves or is_pointwise or (is_loop and op._schema.is_built_in and _reads_once(op))):
            continue
        ways = {way for user in users[output] for way in homes.get(user, ())}
        is_broadcast = any(user in repeated or _is_repeated(output, user) for user in users[output] if user)
        size, copies, readers = instructions_of(op), len(ways), list(dict.fromkeys(group for group, _ in ways))
        if (
            is_read_in_loops
            and (is_pointwise or (moves and not _is_written_in_place(op, device)))
            and all(typical_elements(blob) for blob in (output, *data_inputs(op)))
            and (copies == 1 or _is_cheap_to_repeat(op))
            and (moves or not is_broadcast)
            and not any(output is user.inputs[k] for user in users[output] if user for k in checked_inputs(user))
            and all(
                # What could be folded must not join a loop that runs every time.
                (output in constant) == (group.members[0].outputs[0] in constant)
                and len(group.operands.union(data_inputs(op))) <= MOST_OPERANDS
                and group.instructions + size * copies <= MOST_INSTRUCTIONS
                for group in readers
            )
        ):
            absorbed.add(op)
            homes[op] = {(group, (*path, op)) for group, path in ways} if moves else ways
            if is_broadcast:
                repeated.add(op)
        elif is_loop:
            readers, copies = [roots.setdefault(op, _Group())], 1
            homes[op] = {(roots[op], ())}
        else:
            continue
        for group in readers:
            group.members.append(op)
            group.operands = group.operands.union(data_inputs(op)) - {output}
            group.instructions += size * copies
    return roots, absorbed


def fuse_loops(net: Net, device: str, premises: Premises) -> Net:
    roots, absorbed = _groups(net, device)
    joined = {op: joined_op(g.members[::-1], op.outputs, premises) for op, g in roots.items() if len(g.members) > 1}
    copier = Copier(net)
    for op in net._ops:
        if op in absorbed:  # the op is gone, but its inputs' values must still be checked
            copier.target._checks += [(copier[op.inputs[position]], op, position) for position in checked_inputs(op)]
        else:
            copier.copy(joined.get(op, op))
    return copier.finish()
