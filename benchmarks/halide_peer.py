"""An op's rule as a Halide pipeline with its sizes fixed, scheduled by one of Halide's autoschedulers."""

import functools
import operator
from pathlib import Path

import halide as hl
import numpy as np

from opframe.loops import nodes
from opframe.loops.primitives import identity_of
from opframe.loops.rules import loop_of
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.size import substitute
from opframe.schema.tensor import TensorType

AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016")
_PRIMITIVES = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv, "Neg": operator.neg,
    "Max": hl.max, "Min": hl.min, "Less": operator.lt, "FloorDiv": operator.floordiv, "Mod": operator.mod,
    "And": operator.and_, "Where": hl.select, "Exp": hl.fast_exp, "Sqrt": hl.sqrt, "Floor": hl.floor, "Pow": hl.pow,
    "Inside": lambda place, size: (place >= 0) & (place < size),
}  # fmt: skip


def _type(dtype):
    """Halide's indices have 32 bits."""
    return {"f": hl.Float(32), "i": hl.Int(32), "b": hl.Bool()}[dtype.kind]


def _expression(value):
    return value if isinstance(value, hl.Expr) else hl.Expr(value)


class _Translation:
    """Each tensor, reduction and scan becomes a Func. Halide lists the fastest axis first."""

    def __init__(self, sizes, buffers):
        self.sizes, self.buffers, self.funcs = sizes, buffers, {}
        self.variable = functools.cache(lambda index: hl.Var())

    def size(self, dim):
        return substitute(dim, self.sizes)

    def domain(self, indices):
        indices = indices[::-1]
        domain = hl.RDom([(0, self.size(index.extent)) for index in indices])
        return {index: domain[k] for k, index in enumerate(indices)}

    def expression(self, root, at):
        done = dict(at)
        for step in nodes.walk(
            [root], lambda step: step in at or step.op in ("Reduce", "Scan") or nodes.is_tensor(step)
        ):
            if step not in done and not nodes.is_tensor(step):
                done[step] = self._step(step, done)
        return done[root]

    def _step(self, step, done):
        if step.op in ("Constant", "Size"):
            number = step.number.item() if step.op == "Constant" else self.size(step.attr)
            return hl.f32(number) if step.dtype.kind == "f" else hl.cast(_type(step.dtype), hl.Expr(number))
        if step.op in ("Reduce", "Scan"):
            return self.func(step)[self.arguments([done[index] for index in nodes.in_order(step.free)])]
        if step.op == "Read":
            places, inside = self.places(step, step.args[0], done)
            return hl.select(inside, self.func(step.args[0])[places], hl.cast(_type(step.dtype), hl.Expr(0)))
        operands = [done[arg] for arg in step.args]
        return hl.cast(_type(step.dtype), *operands) if step.op == "Cast" else _PRIMITIVES[step.op](*operands)

    @staticmethod
    def arguments(places):
        return tuple(places[::-1])

    def places(self, access, tensor, done):
        places, inside = [], hl.cast(hl.Bool(), hl.Expr(1))
        for place, guard, dim in zip(access.places, access.attr, tensor.shape):
            at, last = _expression(done[place]), self.size(dim) - 1
            places.append(hl.clamp(at, 0, last) if guard else at)
            inside = inside & (at >= 0) & (at <= last) if guard else inside
        return self.arguments(places), inside

    def func(self, step):
        if step.op == "Array":
            return self.buffers[step.attr[0]]
        if step not in self.funcs:
            self.funcs[step] = hl.Func()
            getattr(self, f"_{step.op.lower()}")(step, self.funcs[step])
        return self.funcs[step]

    def _build(self, built, func):
        """Its flattened axes stay apart, which is the same memory."""
        at = {index: self.variable(index) for index in built.bound}
        func[self.arguments(list(at.values()))] = self.expression(built.args[0], at)

    def _start(self, func, variables, dtype, combine):
        start = identity_of(combine, dtype)
        func[self.arguments(variables)] = hl.f32(start) if dtype.kind == "f" else hl.cast(_type(dtype), hl.Expr(start))

    def _reduce(self, reduced, func):
        at = {index: self.variable(index) for index in nodes.in_order(reduced.free)}
        self._start(func, list(at.values()), reduced.dtype, reduced.attr.combine)
        value, own = (
            self.expression(reduced.args[0], at | self.domain(reduced.bound)),
            self.arguments(list(at.values())),
        )
        func[own] = _PRIMITIVES[reduced.attr.combine](_expression(func[own]), value)

    def _scatter(self, scatter, func):
        (term,), combine = scatter.args, scatter.attr[1]
        variables = [self.variable(place) if place.op == "Index" else hl.Var() for place in term.places]
        self._start(func, variables, scatter.dtype, combine)
        direct = {place: self.variable(place) for place in term.places if place.op == "Index"}
        at = direct | self.domain([index for index in term.bound if index not in direct])
        places, inside = self.places(term, scatter, {place: self.expression(place, at) for place in term.places})
        places = tuple(direct.get(place, clamped) for place, clamped in zip(term.places[::-1], places))
        old, value = _expression(func[places]), self.expression(term.args[0], at)
        func[places] = hl.select(
            inside, old | value if scatter.dtype == bool else _PRIMITIVES[combine](old, value), old
        )

    def _scan(self, scan, func):
        (recurrence,) = scan.args
        t, ((state,), (start,), (step,)) = recurrence.args[0], recurrence.scan_parts()
        at = {index: self.variable(index) for index in nodes.in_order(scan.free)}
        func[self.arguments(list(at.values()))] = self.expression(start, at)
        at |= self.domain([t])
        earlier = func[self.arguments([place - 1 if index is t else place for index, place in at.items()])]
        func[self.arguments(list(at.values()))] = self.expression(step, at | {state: _expression(earlier)})


def compiled(op, arrays, attrs, autoscheduler, threads):
    """A function that gives the op's result on these arrays. Integers are narrowed beforehand, which is not timed."""
    schema = catalog.get(op)
    typed = infer(schema, [TensorType(x.shape, x.dtype) for x in arrays], attrs)
    loop, sizes = loop_of(schema, typed)
    buffers = [hl.Buffer(x.astype(np.int32) if x.dtype.kind == "i" else x) for x in arrays]
    translation, output = _Translation(sizes, buffers), nodes.whole(loop.outputs[0])
    func, shape = translation.func(output), [translation.size(index.extent) for index in output.bound]
    func.set_estimates([(0, size) for size in shape[::-1]])
    for variable, size in zip(func.args(), shape[::-1]):
        func.bound(variable, 0, size)
    hl.load_plugin(str(next(Path(hl.__file__).parent.glob(f"lib*/libautoschedule_{autoscheduler.lower()}.so"))))
    pipeline, target = hl.Pipeline(func), hl.get_host_target()
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, {"parallelism": str(threads)}))
    run = pipeline.compile_to_callable([], target)

    def call():
        result = np.empty(shape, np.float32)
        run(hl.Buffer(result))
        return result.reshape(typed.outputs[0].shape)

    return call
