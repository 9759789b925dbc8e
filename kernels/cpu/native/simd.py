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
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global, signature
from numba.extending import models, register_model

from . import host

I8, I32, I64 = (ir.IntType(bits) for bits in (8, 32, 64))
Emitter = Callable[..., ir.Value]
Definition = tuple[types.Type, Emitter]  # of a primitive: the type of its result, and the function that emits its IR


class VectorType(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Emit:
    """What an emitter works with: Numba's context, the IR builder, and shorthands over both."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def as_type(self, value: ir.Value, source: types.Type, target: types.Type) -> ir.Value:
        """Cast a value, and broadcast it if it is a scalar and the target is a vector."""
        if isinstance(target, VectorType) and not isinstance(source, VectorType):
            return broadcast(self.builder, self.context.cast(self.builder, value, source, target.dtype), target.lanes)
        return self.context.cast(self.builder, value, source, target)

    def address(self, pointer: ir.Value, vector: VectorType) -> ir.Value:
        return self.builder.bitcast(pointer, self.context.get_value_type(vector).as_pointer())

    def first_lanes(self, count: ir.Value, count_type: types.Type, lanes: int) -> ir.Value:
        """A mask that is true in the first `count` lanes."""
        count = self.as_type(count, count_type, VectorType(types.int32, lanes))
        return self.builder.icmp_signed("<", indices(range(lanes)), count)


def indices(values: Sequence[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, len(values)), list(values))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, indices([0] * lanes))


def mangled(kind: ir.Type) -> str:
    """A type as it is written in the name of an LLVM intrinsic, such as "v8f32"."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return str(kind.intrinsic_name)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def register(name: object, typing: Callable[..., Definition | None], *lowered_for: tuple[object, ...]) -> None:
    """Teach Numba a function or an operator. `lowered_for` lists the patterns of argument types that it applies to."""

    class Template(AbstractTemplate):
        key = name
        prefer_literal = True

        def generic(self, args: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
            typed = typing(*args)
            return signature(typed[0], *args) if typed else None

    def lowering(context: BaseContext, builder: ir.IRBuilder, called: Signature, args: Sequence[ir.Value]) -> ir.Value:
        typed = typing(*called.args)
        assert typed is not None
        result = typed[1](Emit(context, builder), *args)
        return context.get_dummy_value() if typed[0] == types.void else result

    infer_global(name, types.Function(Template))
    for pattern in lowered_for:
        lower_builtin(name, *pattern)(lowering)


def primitive(typing: Callable[..., Definition]) -> Callable[..., Any]:
    """Define a function that tasks can call by writing its LLVM IR, as with Numba's `intrinsic`.

    The decorated function is called with the Numba types of the arguments. It returns the type of the result and an
    emitter, which is called with an `Emit` and the arguments' IR values, and returns the result's.
    """
    register(typing, typing, (types.VarArg(types.Any),))
    return typing


def _element(like: types.Type) -> types.Type:
    """The element type of a vector, a pointer, a scalar or a NumPy type such as `np.int32`."""
    return types.unliteral(getattr(like, "dtype", like))


def _vector_among(*operands: types.Type) -> VectorType:
    return next(operand for operand in operands if isinstance(operand, VectorType))


def _is_float(vector: VectorType) -> bool:
    return isinstance(vector.dtype, types.Float)


def _is_signed(vector: VectorType) -> bool:
    return bool(getattr(vector.dtype, "signed", False))


def _alignment(pointer: types.CPointer) -> int:
    return int(pointer.dtype.bitwidth) // 8


# Operators


def _binary(names: Sequence[object], floating: str, signed: str, unsigned: str = "", compare: str = "") -> None:
    """Define an operator on vectors by the methods of the IR builder that serve each class of element."""

    def typing(*operands: types.Type) -> Definition | None:
        vectors = {operand for operand in operands if isinstance(operand, VectorType)}
        if len(vectors) != 1 or len(operands) != 2:
            return None
        (vector,) = vectors
        method = floating if _is_float(vector) else signed if _is_signed(vector) else unsigned or signed

        def emit(e: Emit, *values: ir.Value) -> ir.Value:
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


def _negate(vector: types.Type) -> Definition | None:
    if not isinstance(vector, VectorType):
        return None
    return vector, lambda e, v: e.builder.fneg(v) if _is_float(vector) else e.builder.neg(v)


def _advance(*operands: types.Type) -> Definition | None:
    pointer, count = operands[0], operands[-1]
    if not (isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)):
        return None
    return pointer, lambda e, p, n: e.builder.gep(p, [e.as_type(n, count, types.int64)])


register(operator.neg, _negate, (VectorType,))
register(operator.add, _advance, (types.CPointer, types.Integer))
register(operator.iadd, _advance, (types.CPointer, types.Integer))


# Memory


@primitive
def load(pointer: types.CPointer, lanes: types.IntegerLiteral) -> Definition:
    vector = VectorType(pointer.dtype, lanes.literal_value)
    return vector, lambda e, p, _: e.builder.load(e.address(p, vector), align=_alignment(pointer))


@primitive
def store(pointer: types.CPointer, vector: VectorType) -> Definition:
    assert pointer.dtype == vector.dtype, f"cannot store {vector} through {pointer}"
    return types.void, lambda e, p, v: e.builder.store(v, e.address(p, vector), align=_alignment(pointer))


def masked_load(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, kind: ir.VectorType) -> ir.Value:
    name = f"llvm.masked.load.{mangled(kind)}.p0"
    return call_llvm(builder, name, kind, address, I32(1), mask, ir.Constant(kind, None))


def masked_store(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, value: ir.Value) -> None:
    call_llvm(builder, f"llvm.masked.store.{mangled(value.type)}.p0", ir.VoidType(), value, address, I32(1), mask)


@primitive
def load_first(pointer: types.CPointer, count: types.Integer, lanes: types.IntegerLiteral) -> Definition:
    """Load the first `count` elements, and fill the other lanes with zeros. Memory past them is not touched."""
    vector = VectorType(pointer.dtype, lanes.literal_value)

    def emit(e: Emit, p: ir.Value, n: ir.Value, _: ir.Value) -> ir.Value:
        mask = e.first_lanes(n, count, vector.lanes)
        return masked_load(e.builder, e.address(p, vector), mask, e.context.get_value_type(vector))

    return vector, emit


@primitive
def store_first(pointer: types.CPointer, count: types.Integer, vector: VectorType) -> Definition:
    """Store the first `count` lanes. This is several times slower than `store` on AMD's AVX2 cores."""
    assert pointer.dtype == vector.dtype, f"cannot store {vector} through {pointer}"
    return types.void, lambda e, p, n, v: masked_store(
        e.builder, e.address(p, vector), e.first_lanes(n, count, vector.lanes), v
    )


@primitive
def stream(pointer: types.CPointer, vector: VectorType) -> Definition:
    """A store that bypasses the caches. It needs the vector's own alignment, and a `fence` afterwards."""

    def emit(e: Emit, p: ir.Value, v: ir.Value) -> None:
        stored = e.builder.store(v, e.address(p, vector), align=min(_alignment(pointer) * vector.lanes, 64))
        stored.set_metadata("nontemporal", e.builder.module.add_metadata([I32(1)]))

    return types.void, emit


@primitive
def fence() -> Definition:
    def emit(e: Emit) -> None:
        if host.IS_X86:
            call_llvm(e.builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            e.builder.fence("release")

    return types.void, emit


@primitive
def prefetch(pointer: types.CPointer) -> Definition:
    """Ask for the cache line at the pointer. Any address is safe, as a prefetch never faults."""
    return types.void, lambda e, p: call_llvm(
        e.builder, "llvm.prefetch.p0", ir.VoidType(), e.builder.bitcast(p, I8.as_pointer()), I32(0), I32(3), I32(1)
    )


@primitive
def local(like: types.Type, count: types.IntegerLiteral) -> Definition:
    """An array on the stack of `count` values of `like`'s type. Indexed in unrolled loops, it stays in registers."""
    kind = types.unliteral(like.dtype if isinstance(like, types.NumberClass) else like)

    def emit(e: Emit, *_: ir.Value) -> ir.Value:
        with e.builder.goto_entry_block():
            return e.builder.alloca(e.context.get_data_type(kind), size=count.literal_value)

    return types.CPointer(kind), emit


@primitive
def address_of(pointer: types.CPointer) -> Definition:
    """The pointer as an integer: 0 for an absent array."""
    return types.int64, lambda e, p: e.builder.ptrtoint(p, I64)


@primitive
def pointer_to(address: types.Type, like: types.Type) -> Definition:
    """An integer or a pointer as a pointer to `like`'s element type."""
    result = types.CPointer(_element(like))
    method = "inttoptr" if isinstance(address, types.Integer) else "bitcast"
    return result, lambda e, a, _: getattr(e.builder, method)(a, e.context.get_value_type(result))


@primitive
def opaque(word: types.Type) -> Definition:
    """The same integer or pointer, with its origin hidden from LLVM, so that a loop over it is not unrolled."""
    return word, lambda e, w: e.builder.asm(ir.FunctionType(w.type, [w.type]), "", "=r,0", [w], side_effect=False)


@primitive
def call_native(address: types.Type, *arguments: types.Type) -> Definition:
    """Call the C function at an integer address, with pointers and int64s."""

    def emit(e: Emit, target: ir.Value, *values: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        e.builder.call(e.builder.inttoptr(target, kind.as_pointer()), values)

    return types.void, emit


# Lanes


@primitive
def splat(scalar: types.Type, lanes: types.IntegerLiteral) -> Definition:
    vector = VectorType(types.unliteral(scalar), lanes.literal_value)
    return vector, lambda e, s, _: e.as_type(s, scalar, vector)


@primitive
def zeros(like: types.Type, lanes: types.IntegerLiteral) -> Definition:
    vector = VectorType(_element(like), lanes.literal_value)
    return vector, lambda e, *_: ir.Constant(e.context.get_value_type(vector), None)


@primitive
def iota(lanes: types.IntegerLiteral) -> Definition:
    """The int32 vector 0, 1, 2 and so on."""
    return VectorType(types.int32, lanes.literal_value), lambda e, _: indices(range(lanes.literal_value))


@primitive
def lane(vector: VectorType, index: types.Integer) -> Definition:
    return vector.dtype, lambda e, v, i: e.builder.extract_element(v, i)


def shuffler(order: Sequence[int]) -> Callable[..., Any]:
    """Make a primitive `shuffle(a, b)`, which picks the lanes `order` from those of `a` followed by those of `b`."""
    picked = tuple(order)

    @primitive
    def shuffle(first: types.Type, second: types.Type) -> Definition:
        return VectorType(first.dtype, len(picked)), lambda e, a, b: e.builder.shuffle_vector(a, b, indices(picked))

    return shuffle


@primitive
def select(mask: VectorType, chosen: types.Type, otherwise: types.Type) -> Definition:
    vector = _vector_among(chosen, otherwise)
    return vector, lambda e, m, a, b: e.builder.select(m, e.as_type(a, chosen, vector), e.as_type(b, otherwise, vector))


@primitive
def convert(vector: VectorType, like: types.Type) -> Definition:
    """Each lane as `like`'s element type. A float is truncated, and must fit an integer result."""
    result = VectorType(_element(like), vector.lanes)

    def emit(e: Emit, v: ir.Value, _: ir.Value) -> ir.Value:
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
def reinterpret(vector: VectorType, like: types.Type) -> Definition:
    """The same bits as lanes of `like`'s element type."""
    element = _element(like)
    result = VectorType(element, vector.lanes * vector.dtype.bitwidth // element.bitwidth)
    return result, lambda e, v, _: e.builder.bitcast(v, e.context.get_value_type(result))


# Arithmetic


@primitive
def fma(*operands: types.Type) -> Definition:
    """`a * b + c`, in one instruction where the host has it."""
    vector = _vector_among(*operands)

    def emit(e: Emit, *values: ir.Value) -> ir.Value:
        a, b, c = (e.as_type(value, kind, vector) for value, kind in zip(values, operands))
        if not _is_float(vector):
            return e.builder.add(e.builder.mul(a, b), c)
        return call_llvm(e.builder, f"llvm.fmuladd.{mangled(a.type)}", a.type, a, b, c)

    return vector, emit


def _extreme(symbol: str, first: types.Type, second: types.Type) -> Definition:
    vector = _vector_among(first, second)
    method = "fcmp_ordered" if _is_float(vector) else "icmp_signed" if _is_signed(vector) else "icmp_unsigned"

    def emit(e: Emit, a: ir.Value, b: ir.Value) -> ir.Value:
        a, b = e.as_type(a, first, vector), e.as_type(b, second, vector)
        return e.builder.select(getattr(e.builder, method)(symbol, b, a), b, a)

    return vector, emit


@primitive
def at_least(value: types.Type, bound: types.Type) -> Definition:
    """The maximum of each lane. A NaN in `value` stays, and one in `bound` is ignored."""
    return _extreme(">", value, bound)


@primitive
def at_most(value: types.Type, bound: types.Type) -> Definition:
    """The minimum of each lane. A NaN in `value` stays, and one in `bound` is ignored."""
    return _extreme("<", value, bound)


def _lanewise(name: str) -> Callable[..., Any]:
    @primitive
    def function(vector: VectorType) -> Definition:
        return vector, lambda e, v: call_llvm(e.builder, f"llvm.{name}.{mangled(v.type)}", v.type, v)

    return function


floor, absolute, round_even = map(_lanewise, ("floor", "fabs", "roundeven"))


@primitive
def sum_lanes(vector: VectorType) -> Definition:
    def emit(e: Emit, v: ir.Value) -> ir.Value:
        add = e.builder.fadd if _is_float(vector) else e.builder.add
        while (half := v.type.count // 2) > 0:
            v = add(*(e.builder.shuffle_vector(v, v, indices(range(at, at + half))) for at in (0, half)))
        return e.builder.extract_element(v, I32(0))

    return vector.dtype, emit


@primitive
def any_lane(mask: VectorType) -> Definition:
    bits = ir.IntType(mask.lanes)
    return types.boolean, lambda e, m: e.builder.icmp_unsigned("!=", e.builder.bitcast(m, bits), bits(0))
