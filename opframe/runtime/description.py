"""A plan as text: what runs, what was fused into it, and the memory that it holds."""

from opframe.runtime.fused import FusedSchema
from opframe.runtime.memory import ArenaLayout
from opframe.runtime.schedule import Instruction, Schedule, Sizes


def step_label(step: Instruction) -> str:
    op = step.op
    notes = [op.attrs["order"]] if op._schema.ordered else []
    notes += ["into its Concat"] if step.is_placed else []
    notes += ["NumPy reference"] if step.by_reference else []
    notes += [step.role] if step.role != "kernel" else []
    return f"{op.type} ({', '.join(notes)})" if notes else op.type


def describe(schedule: Schedule, sizes: Sizes, device: str, layout: ArenaLayout, folded_bytes: int) -> str:
    steps = schedule.steps
    # repr keeps a name's control characters away from the terminal.
    rows = [
        (step_label(step), repr(step.op.outputs[0].name), str(step.op._typed.bound(sizes, exactly=True).outputs[0]))
        for step in steps
    ]
    widths = [min(max((len(row[column]) for row in rows), default=0), 48) for column in range(2)]
    lines = [f"{label:{widths[0]}}  {name:{widths[1]}}  {tensor}" for label, name, tensor in rows]
    fused = sum(isinstance(step.op._schema, FusedSchema) and step.role == "kernel" for step in steps)
    return "\n".join(
        [
            *lines,
            f"{len(steps)} steps on {device}, {fused} of them fused; "
            f"{len(schedule.folding)} more run only when a param changes",
            f"Arena {layout.size:,} bytes, of which at most {layout.most_alive:,} are alive at once; "
            f"folded and packed weights {folded_bytes:,} bytes",
        ]
    )
