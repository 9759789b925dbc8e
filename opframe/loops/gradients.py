"""The ops that compute the gradients of a rule. Each is declared when it is first needed, and has a loop of its own."""

import dataclasses
import functools
import math
from typing import NamedTuple

from opframe.errors import SchemaError
from opframe.loops import nodes
from opframe.loops.differentiation import differentiate
from opframe.loops.loop import BoundLoop, Formula, Loop, operands_of
from opframe.loops.rules import formula_of, loop_of, loop_types
from opframe.schema import catalog
from opframe.schema.declaration import Operand, OpSchema, Rules, derived
from opframe.schema.inference import Typed, infer
from opframe.schema.tensor import DTYPE_GROUPS, HALVES, is_float

HIGHEST_ORDER = 8


class Derivative(NamedTuple):
    """Which gradient of an op is meant."""

    inputs: int  # how many inputs the forward call has
    seeded: tuple[int, ...]  # the positions of the outputs whose gradients are given
    wanted: tuple[int, ...]  # the positions of the inputs whose gradients are computed


@dataclasses.dataclass(eq=False, kw_only=True)
class GradientSchema(OpSchema):
    """The op `NameGradient`. It takes the forward op's inputs and attributes, and then the gradients of its outputs."""

    forward: OpSchema
    derivative: Derivative

    @property
    def key(self) -> str:
        return f"{self.forward.key}'{tuple(self.derivative)}"


def lineage(schema: OpSchema) -> tuple[OpSchema, list[Derivative]]:
    """The declared op from which this one is derived, and the derivatives that lead from there, first to last."""
    if not isinstance(schema, GradientSchema):
        return schema, []
    declared, steps = lineage(schema.forward)
    return declared, [*steps, schema.derivative]


def _are_positions(positions: tuple[int, ...], count: float) -> bool:
    return 0 < len(positions) == len(set(positions)) and all(0 <= position < count for position in positions)


def gradient_schema(forward: OpSchema, derivative: Derivative) -> GradientSchema:
    """Declare the op that computes this derivative. A saved net may name any derivative, so it is checked first."""
    count, seeded, wanted = derivative
    fits = count == len(forward.inputs) or (forward.inputs[-1].variadic and count > len(forward.inputs))
    outputs = math.inf if forward.outputs[-1].variadic else len(forward.outputs)
    if not (fits and _are_positions(seeded, outputs) and _are_positions(wanted, count)):
        raise SchemaError(f"{forward.name} has no gradient from the outputs {seeded} to the inputs {wanted} of {count}")
    if not forward.has_loop:
        raise SchemaError(
            f"{forward.name}: its gradient comes from its pointwise or indexed rule, which is not defined"
        )
    if len(lineage(forward)[1]) >= HIGHEST_ORDER:
        raise SchemaError(f"{forward.name}: gradients of a rule nest past the limit of {HIGHEST_ORDER} levels")
    return catalog.add_derived(_gradient_schema(forward, derivative, bool(forward.rules.loop)))


@functools.cache
def _gradient_schema(forward: OpSchema, derivative: Derivative, is_indexed: bool) -> GradientSchema:
    count, seeded, wanted = derivative
    taken, ordered = set(forward.attrs), set()

    def renamed(operand: Operand, name: str) -> Operand:
        while name in taken:
            name += "_"
        taken.add(name)
        ordered.update([name] if operand.name in forward.ordered else [])
        return dataclasses.replace(operand, name=name, variadic=False, values={})

    def gradient_of(operand: Operand, name: str, dtype: str, optional: bool) -> Operand:
        own = renamed(operand, f"d{name}")
        return dataclasses.replace(own, dtype=dtype, optional=optional, pattern=None, domain={}, shape_only=False)

    inputs = [renamed(forward.input_at(position), forward.input_at(position).name) for position in range(count)]
    seeds: list[Operand] = []
    for position in seeded:  # each has a dtype of its own, also beside the seeds of an earlier gradient
        output, dtype = forward.output_at(position), f"Seed{count + len(seeds)}"
        seeds.append(gradient_of(output, output.name, dtype, optional=False))
    outputs = [gradient_of(forward.input_at(k), inputs[k].name, inputs[k].dtype, len(wanted) > 1) for k in wanted]
    rules = Rules(loop=_gradient_loop, types=loop_types) if is_indexed else Rules(formula=_gradient_formula)
    # Even the gradient of an op that only moves data does sums, so it takes real floats only, and widens 16-bit ones.
    types = {y.dtype: tuple(filter(is_float, forward.types[y.dtype])) for y in outputs if y.dtype in forward.types}
    types |= {seed.dtype: DTYPE_GROUPS["float"] + HALVES for seed in seeds}
    return derived(
        GradientSchema,
        forward,
        name=f"{forward.name}Gradient",
        doc=f"The gradient of {forward.name}, from its rule.",
        types={**forward.types, **types},
        inputs=(*inputs, *seeds),
        outputs=tuple(outputs),
        ordered=frozenset(ordered),
        linear=tuple(seed.name for seed in seeds),
        rules=rules,
        forward=forward,
        derivative=derivative,
    )


def _gradient_loop(schema: GradientSchema, typed: Typed) -> BoundLoop:
    count, seeded, wanted = schema.derivative
    loop, sizes = loop_of(schema.forward, dataclasses.replace(typed, inputs=typed.inputs[:count]))
    if max(seeded) >= len(loop.outputs) or any(typed.inputs[position] is None for position in wanted):
        raise SchemaError(f"{schema.name} is for an input or an output that this call of {schema.forward.name} lacks")
    return BoundLoop(_differentiated(loop, schema.derivative), sizes)


@functools.lru_cache(maxsize=1024)
def _differentiated(loop: Loop, derivative: Derivative) -> Loop:
    outputs = [loop.outputs[position] for position in derivative.seeded]
    seeds = [nodes.array(derivative.inputs + k, output.shape, output.dtype) for k, output in enumerate(outputs)]
    sources = [source for position in derivative.wanted if (source := loop.inputs[position])]
    gradients = differentiate(outputs, seeds, sources)
    return Loop(tuple(gradients), (*loop.inputs, *seeds), loop.checks)


def _gradient_formula(schema: GradientSchema, typed: Typed) -> Formula:
    count, seeded, wanted = schema.derivative
    types = typed.inputs[:count]
    if None in (types[position] for position in wanted):
        raise SchemaError(f"{schema.name} is for an input that this call of {schema.forward.name} lacks")
    forward = formula_of(schema.forward, infer(schema.forward, types, typed.attrs))
    present = [position for position, tensor in enumerate(types) if tensor]
    return _differentiated_formula(forward, seeded, tuple(map(present.index, wanted)))


@functools.lru_cache(maxsize=1024)
def _differentiated_formula(forward: Formula, seeded: tuple[int, ...], wanted: tuple[int, ...]) -> Formula:
    results = [forward.results[position] for position in seeded]
    dtypes = (*forward.operand_dtypes, *(result.dtype for result in results))
    operands = operands_of(dtypes)
    gradients = differentiate(results, operands[-len(results) :], [operands[position] for position in wanted])
    return Formula(tuple(gradients), dtypes)
