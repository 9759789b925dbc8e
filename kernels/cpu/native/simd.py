"""Vectors and raw pointers for kernels. All LLVM vector IR is here, so kernels read as ordinary code.

A vector has the operators `+ - * / & | ^ << >>`, negation and comparisons; a scalar beside it takes its
element type, so a literal never widens float32. `lanes` must be a compile-time constant (a global or a
closure variable), and may exceed one register. A pointer can be indexed, and `pointer + n` moves it by
n elements. Nothing needs alignment except `stream`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import models, register_model

from . import host

I8, I32, I64 = (ir.IntType(bits) for bits in (8, 32, 64))
Emitter = Callable[..., Any]


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Emit:
    """What an emitter works with: Numba's context, the IR builder, and shorthands over both."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def as_type(self, value: Any, source: Any, target: Any) -> Any:
        if isinstance(target, VectorType) and not isinstance(source, VectorType):
            return broadcast(self.builder, self.context.cast(self.builder, value, source, target.dtype), target.lanes)
        return self.context.cast(self.builder, value, source, target)

    def address(self, pointer: Any, vector: VectorType) -> Any:
        return self.builder.bitcast(pointer, self.context.get_value_type(vector).as_pointer())

    def first_lanes(self, count: Any, count_type: Any, lanes: int) -> Any:
        count = self.as_type(count, count_type, VectorType(types.int32, lanes))
        return self.builder.icmp_signed("<", indices(range(lanes)), count)


def indices(values: Sequence[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, len(values)), list(values))


def broadcast(builder: ir.IRBuilder, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, indices([0] * lanes))


def mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return str(kind.intrinsic_name)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Any, fastmath: Any = ()) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, fastmath=fastmath)


def register(name: Any, typing: Callable[..., tuple[Any, Emitter] | None], *lowered_for: Any) -> None:
    class Template(AbstractTemplate):
        key = name
        prefer_literal = True

        def generic(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            typed = typing(*args)
            return signature(typed[0], *args) if typed else None

    def lowering(context: Any, builder: ir.IRBuilder, called: Any, args: Any) -> Any:
        typed = typing(*called.args)
        assert typed is not None
        result = typed[1](Emit(context, builder), *args)
        return context.get_dummy_value() if typed[0] == types.void else result

    infer_global(name, types.Function(Template))
    for pattern in lowered_for:
        lower_builtin(name, *pattern)(lowering)


def primitive(typing: Callable[..., tuple[Any, Emitter]]) -> Callable[..., Any]:
    """Like Numba's `intrinsic`: `typing(*types)` gives the result type and `emit(Emit, *values)`."""
    register(typing, typing, (types.VarArg(types.Any),))
    return typing


def _element(like: Any) -> Any:
    """The element type of a vector, a pointer, a scalar or a NumPy type such as `np.int32`."""
    return types.unliteral(getattr(like, "dtype", like))


def _vector_among(*operands: Any) -> VectorType:
    return next(operand for operand in operands if isinstance(operand, VectorType))


def _is_float(vector: VectorType) -> bool:
    return isinstance(vector.dtype, types.Float)


def _is_signed(vector: VectorType) -> bool:
    return bool(getattr(vector.dtype, "signed", False))


def _alignment(pointer: Any) -> int:
    return int(pointer.dtype.bitwidth) // 8


# Operators


def _binary(names: Sequence[Any], floating: str, signed: str, unsigned: str = "", compare: str = "") -> None:
    def typing(*operands: Any) -> tuple[Any, Emitter] | None:
        vectors = {operand for operand in operands if isinstance(operand, VectorType)}
        if len(vectors) != 1 or len(operands) != 2:
            return None
        (vector,) = vectors
        method = floating if _is_float(vector) else signed if _is_signed(vector) else unsigned or signed

        def emit(e: Emit, *values: Any) -> Any:
            both = [e.as_type(value, kind, vector) for value, kind in zip(values, operands)]
            return getattr(e.builder, method)(*([compare] if compare else []), *both)

        return (VectorType(types.boolean, vector.lanes) if compare else vector), emit

    scalar = (types.Number, types.Boolean)
    patterns = [(VectorType, VectorType), *((VectorType, s) for s in scalar), *((s, VectorType) for s in scalar)]
    for name in names:
        register(name, typing, *patterns)


_binary((operator.add, operator.iadd), "fadd", "add")
_binary((operator.sub, operator.isub), "fsub", "sub")
_binary((operator.mul, operator.imul), "fmul", "mul")
_binary((operator.truediv, operator.itruediv), "fdiv", "")
_binary((operator.and_, operator.iand), "", "and_")
_binary((operator.or_, operator.ior), "", "or_")
_binary((operator.xor, operator.ixor), "", "xor")
_binary((operator.lshift,), "", "shl")
_binary((operator.rshift,), "", "ashr", "lshr")
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _binary((getattr(operator, _name),), "fcmp_ordered", "icmp_signed", "icmp_unsigned", _symbol)
_binary((operator.ne,), "fcmp_unordered", "icmp_signed", compare="!=")


def _negate(vector: Any) -> tuple[Any, Emitter] | None:
    if not isinstance(vector, VectorType):
        return None
    return vector, lambda e, v: e.builder.fneg(v) if _is_float(vector) else e.builder.neg(v)


def _advance(*operands: Any) -> tuple[Any, Emitter] | None:
    pointer, count = operands[0], operands[-1]
    if not (isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)):
        return None
    return pointer, lambda e, p, n: e.builder.gep(p, [e.as_type(n, count, types.int64)])


register(operator.neg, _negate, (VectorType,))
register(operator.add, _advance, (types.CPointer, types.Integer))
register(operator.iadd, _advance, (types.CPointer, types.Integer))


# Memory


@primitive
def load(pointer: Any, lanes: Any) -> tuple[Any, Emitter]:
    vector = VectorType(pointer.dtype, lanes.literal_value)
    return vector, lambda e, p, _: e.builder.load(e.address(p, vector), align=_alignment(pointer))


@primitive
def store(pointer: Any, vector: Any) -> tuple[Any, Emitter]:
    assert pointer.dtype == vector.dtype, f"cannot store {vector} through {pointer}"
    return types.void, lambda e, p, v: e.builder.store(v, e.address(p, vector), align=_alignment(pointer))


def masked_load(builder: ir.IRBuilder, address: Any, mask: Any, kind: ir.VectorType) -> Any:
    name = f"llvm.masked.load.{mangled(kind)}.p0"
    return call_llvm(builder, name, kind, address, I32(1), mask, ir.Constant(kind, None))


def masked_store(builder: ir.IRBuilder, address: Any, mask: Any, value: Any) -> None:
    call_llvm(builder, f"llvm.masked.store.{mangled(value.type)}.p0", ir.VoidType(), value, address, I32(1), mask)


@primitive
def load_first(pointer: Any, count: Any, lanes: Any) -> tuple[Any, Emitter]:
    """The first `count` elements, then zeros. Memory past them is not touched."""
    vector = VectorType(pointer.dtype, lanes.literal_value)

    def emit(e: Emit, p: Any, n: Any, _: Any) -> Any:
        mask = e.first_lanes(n, count, vector.lanes)
        return masked_load(e.builder, e.address(p, vector), mask, e.context.get_value_type(vector))

    return vector, emit


@primitive
def store_first(pointer: Any, count: Any, vector: Any) -> tuple[Any, Emitter]:
    """Store the first `count` lanes. Several times slower than `store` on AMD's AVX2 cores."""
    assert pointer.dtype == vector.dtype, f"cannot store {vector} through {pointer}"
    return types.void, lambda e, p, n, v: masked_store(
        e.builder, e.address(p, vector), e.first_lanes(n, count, vector.lanes), v
    )


@primitive
def stream(pointer: Any, vector: Any) -> tuple[Any, Emitter]:
    """A store that bypasses the caches. It needs the vector's own alignment, and a `fence` afterwards."""

    def emit(e: Emit, p: Any, v: Any) -> None:
        stored = e.builder.store(v, e.address(p, vector), align=min(_alignment(pointer) * vector.lanes, 64))
        stored.set_metadata("nontemporal", e.builder.module.add_metadata([I32(1)]))

    return types.void, emit


@primitive
def fence() -> tuple[Any, Emitter]:
    def emit(e: Emit) -> None:
        if host.IS_X86:
            call_llvm(e.builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            e.builder.fence("release")

    return types.void, emit


@primitive
def prefetch(pointer: Any) -> tuple[Any, Emitter]:
    """A hint, which never faults."""
    return types.void, lambda e, p: call_llvm(
        e.builder, "llvm.prefetch.p0", ir.VoidType(), e.builder.bitcast(p, I8.as_pointer()), I32(0), I32(3), I32(1)
    )


@primitive
def local(like: Any, count: Any) -> tuple[Any, Emitter]:
    """Stack room for `count` values of `like`'s type. Loops of constant length keep them in registers."""
    kind = types.unliteral(like.dtype if isinstance(like, types.NumberClass) else like)

    def emit(e: Emit, *_: Any) -> Any:
        with e.builder.goto_entry_block():
            return e.builder.alloca(e.context.get_data_type(kind), size=count.literal_value)

    return types.CPointer(kind), emit


@primitive
def address_of(pointer: Any) -> tuple[Any, Emitter]:
    """The pointer as an integer: 0 for an absent array."""
    return types.int64, lambda e, p: e.builder.ptrtoint(p, I64)


@primitive
def pointer_to(address: Any, like: Any) -> tuple[Any, Emitter]:
    """An integer or a pointer as a pointer to `like`'s element type."""
    result = types.CPointer(_element(like))
    method = "inttoptr" if isinstance(address, types.Integer) else "bitcast"
    return result, lambda e, a, _: getattr(e.builder, method)(a, e.context.get_value_type(result))


@primitive
def opaque(word: Any) -> tuple[Any, Emitter]:
    """The same integer or pointer, hidden from LLVM, which would unroll the inner loop and spill its rows."""
    return word, lambda e, w: e.builder.asm(ir.FunctionType(w.type, [w.type]), "", "=r,0", [w], side_effect=False)


@primitive
def call_native(address: Any, *arguments: Any) -> tuple[Any, Emitter]:
    """Call the C function at an integer address, with pointers and int64s."""

    def emit(e: Emit, target: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        e.builder.call(e.builder.inttoptr(target, kind.as_pointer()), values)

    return types.void, emit


# Lanes


@primitive
def splat(scalar: Any, lanes: Any) -> tuple[Any, Emitter]:
    vector = VectorType(types.unliteral(scalar), lanes.literal_value)
    return vector, lambda e, s, _: e.as_type(s, scalar, vector)


@primitive
def zeros(like: Any, lanes: Any) -> tuple[Any, Emitter]:
    vector = VectorType(_element(like), lanes.literal_value)
    return vector, lambda e, *_: ir.Constant(e.context.get_value_type(vector), None)


@primitive
def iota(lanes: Any) -> tuple[Any, Emitter]:
    """0, 1, 2, ... as int32."""
    return VectorType(types.int32, lanes.literal_value), lambda e, _: indices(range(lanes.literal_value))


@primitive
def lane(vector: Any, index: Any) -> tuple[Any, Emitter]:
    return vector.dtype, lambda e, v, i: e.builder.extract_element(v, i)


def shuffler(order: Sequence[int]) -> Callable[..., Any]:
    """`shuffle(a, b)`, which picks the lanes `order` from the lanes of `a` followed by those of `b`."""
    picked = tuple(order)

    @primitive
    def shuffle(first: Any, second: Any) -> tuple[Any, Emitter]:
        return VectorType(first.dtype, len(picked)), lambda e, a, b: e.builder.shuffle_vector(a, b, indices(picked))

    return shuffle


@primitive
def select(mask: Any, chosen: Any, otherwise: Any) -> tuple[Any, Emitter]:
    vector = _vector_among(chosen, otherwise)
    return vector, lambda e, m, a, b: e.builder.select(m, e.as_type(a, chosen, vector), e.as_type(b, otherwise, vector))


@primitive
def convert(vector: Any, like: Any) -> tuple[Any, Emitter]:
    """Each lane as `like`'s element type. A float is truncated, and must fit an integer result."""
    result = VectorType(_element(like), vector.lanes)

    def emit(e: Emit, v: Any, _: Any) -> Any:
        wider = result.dtype.bitwidth > getattr(vector.dtype, "bitwidth", 1)
        if _is_float(vector) and _is_float(result):
            method = "fpext" if wider else "fptrunc"
        elif _is_float(vector):
            method = "fptosi" if _is_signed(result) else "fptoui"
        elif _is_float(result):
            method = "sitofp" if _is_signed(vector) else "uitofp"
        else:
            method = "trunc" if not wider else "sext" if _is_signed(vector) else "zext"
        return getattr(e.builder, method)(v, e.context.get_value_type(result))

    return result, emit


@primitive
def reinterpret(vector: Any, like: Any) -> tuple[Any, Emitter]:
    """The same bits as lanes of `like`'s element type."""
    element = _element(like)
    result = VectorType(element, vector.lanes * vector.dtype.bitwidth // element.bitwidth)
    return result, lambda e, v, _: e.builder.bitcast(v, e.context.get_value_type(result))


# Arithmetic


@primitive
def fma(*operands: Any) -> tuple[Any, Emitter]:
    """`a * b + c`, in one instruction where the host has it."""
    vector = _vector_among(*operands)

    def emit(e: Emit, *values: Any) -> Any:
        a, b, c = (e.as_type(value, kind, vector) for value, kind in zip(values, operands))
        if not _is_float(vector):
            return e.builder.add(e.builder.mul(a, b), c)
        return call_llvm(e.builder, f"llvm.fmuladd.{mangled(a.type)}", a.type, a, b, c)

    return vector, emit


def _extreme(symbol: str, first: Any, second: Any) -> tuple[Any, Emitter]:
    vector = _vector_among(first, second)
    method = "fcmp_ordered" if _is_float(vector) else "icmp_signed" if _is_signed(vector) else "icmp_unsigned"

    def emit(e: Emit, a: Any, b: Any) -> Any:
        a, b = e.as_type(a, first, vector), e.as_type(b, second, vector)
        return e.builder.select(getattr(e.builder, method)(symbol, b, a), b, a)

    return vector, emit


@primitive
def at_least(value: Any, bound: Any) -> tuple[Any, Emitter]:
    """The larger one. A NaN in `value` stays, and one in `bound` is ignored."""
    return _extreme(">", value, bound)


@primitive
def at_most(value: Any, bound: Any) -> tuple[Any, Emitter]:
    """The smaller one. A NaN in `value` stays, and one in `bound` is ignored."""
    return _extreme("<", value, bound)


def _lanewise(name: str) -> Callable[..., Any]:
    @primitive
    def function(vector: Any) -> tuple[Any, Emitter]:
        return vector, lambda e, v: call_llvm(e.builder, f"llvm.{name}.{mangled(v.type)}", v.type, v)

    return function


floor, absolute, round_even = map(_lanewise, ("floor", "fabs", "roundeven"))


@primitive
def sum_lanes(vector: Any) -> tuple[Any, Emitter]:
    def emit(e: Emit, v: Any) -> Any:
        add = e.builder.fadd if _is_float(vector) else e.builder.add
        while (half := v.type.count // 2) > 0:
            v = add(*(e.builder.shuffle_vector(v, v, indices(range(at, at + half))) for at in (0, half)))
        return e.builder.extract_element(v, I32(0))

    return vector.dtype, emit


@primitive
def any_lane(mask: Any) -> tuple[Any, Emitter]:
    bits = ir.IntType(mask.lanes)
    return types.boolean, lambda e, m: e.builder.icmp_unsigned("!=", e.builder.bitcast(m, bits), bits(0))
