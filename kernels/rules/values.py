"""LLVM scalars and vectors that know their dtype and have Python's operators.

Only instructions that LLVM 7 has are emitted, since NVVM reads nothing newer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from opframe.schema.tensor import HALVES

BOOL = np.dtype(bool)
I32 = ir.IntType(32)


def register_type(dtype: npt.DTypeLike, lanes: int = 1) -> ir.Type:
    """Return the LLVM type of a value. One lane is a scalar, a bool is an `i1`, and a 16-bit float is an `i16`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f" and dtype.itemsize > 2:
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def memory_type(dtype: npt.DTypeLike, lanes: int = 1) -> ir.Type:
    """Like `register_type`, but a bool is a byte."""
    return register_type(np.uint8 if np.dtype(dtype) == BOOL else dtype, lanes)


def _arithmetic(floating: str, signed: str, unsigned: str = "", reflected: bool = False) -> Callable[..., "IrValue"]:
    def operator(self: "IrValue", other: "IrValue | float") -> "IrValue":
        method = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)
        operands = (self.like(other).ir, self.ir) if reflected else (self.ir, self.like(other).ir)
        return IrValue(self.builder, getattr(self.builder, method)(*operands), self.dtype)

    return operator


def _comparison(symbol: str) -> Callable[..., "IrValue"]:
    def operator(self: "IrValue", other: "IrValue | float") -> "IrValue":
        method = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return IrValue(self.builder, getattr(self.builder, method)(symbol, self.ir, self.like(other).ir), BOOL)

    return operator


class IrValue:
    """An LLVM scalar or vector, whose operators emit instructions.

    A Python number beside a value takes that value's dtype and lanes. Comparisons with NaN are false.
    """

    def __init__(
        self, builder: ir.IRBuilder, value: ir.Value, dtype: npt.DTypeLike, number: float | None = None
    ) -> None:
        self.builder, self.ir, self.dtype = builder, value, np.dtype(dtype)
        self.number = number  # of a constant
        self.is_finite = False  # if that is known
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 1

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while its code is emitted")

    @staticmethod
    def constant(builder: ir.IRBuilder, number: Any, dtype: npt.DTypeLike, lanes: int = 1) -> "IrValue":
        scalar: Any = np.dtype(dtype).type(number)
        item = (scalar.view(np.uint16) if scalar.dtype in HALVES else scalar).item()
        element = ir.Constant(register_type(dtype), item)
        whole = element if lanes == 1 else ir.Constant(register_type(dtype, lanes), [element] * lanes)
        return IrValue(builder, whole, dtype, scalar.item())

    @staticmethod
    def from_memory(builder: ir.IRBuilder, loaded: ir.Value, dtype: npt.DTypeLike) -> "IrValue":
        """Wrap what a load of `memory_type` gave."""
        return IrValue(builder, loaded, np.uint8) > 0 if np.dtype(dtype) == BOOL else IrValue(builder, loaded, dtype)

    def to_memory(self) -> ir.Value:
        return self.convert(np.uint8).ir if self.dtype == BOOL else self.ir

    def like(self, other: "IrValue | float") -> "IrValue":
        """Make a number a constant of this dtype and these lanes. A value is returned as it is."""
        return other if isinstance(other, IrValue) else IrValue.constant(self.builder, other, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv")  # integers truncate, and may trap
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> "IrValue":
        return self.like(-0.0) - self

    def __invert__(self) -> "IrValue":
        return self ^ (True if self.dtype.kind == "b" else np.invert(np.zeros((), self.dtype)).item())

    def __abs__(self) -> "IrValue":
        if self.dtype.kind == "f":
            return (self.bits() & (self._sign_bit - 1)).view(self.dtype)
        return where(self < 0, -self, self) if self.dtype.kind == "i" else self

    @property
    def _sign_bit(self) -> int:
        return 1 << (8 * self.dtype.itemsize - 1)

    def with_sign_of(self, other: "IrValue") -> "IrValue":
        return (abs(self).bits() | (other.bits() & self._sign_bit)).view(self.dtype)

    def is_nan(self) -> "IrValue":
        return IrValue.constant(self.builder, False, BOOL, self.lanes) if self.is_finite else ~self.equals(self)

    def as_finite(self) -> "IrValue":
        """Mark the value as never NaN, so that a clamp to it stays one instruction."""
        known = IrValue(self.builder, self.ir, self.dtype)
        known.is_finite = True
        return known

    def at_least(self, bound: "IrValue | float") -> "IrValue":
        """Clamp from below. A NaN here stays and one in `bound` is ignored, so this is one instruction on x86."""
        return where(self < bound, bound, self)

    def at_most(self, bound: "IrValue | float") -> "IrValue":
        return where(self > bound, bound, self)

    def view(self, dtype: npt.DTypeLike) -> "IrValue":
        """Return the same bits as another dtype of the same width."""
        return IrValue(self.builder, self.builder.bitcast(self.ir, register_type(dtype, self.lanes)), dtype)

    def bits(self) -> "IrValue":
        return self.view(f"u{self.dtype.itemsize}")

    def convert(self, dtype: npt.DTypeLike) -> "IrValue":
        """Convert as C does. Neither side may be a 16-bit float, nor the result a bool. A float must be in range."""
        source, target = self.dtype, np.dtype(dtype)
        wider = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f":
            method = {"i": "fptosi", "u": "fptoui"}.get(target.kind, "fpext" if wider else "fptrunc")
        elif target.kind == "f":
            method = "sitofp" if source.kind == "i" else "uitofp"
        else:
            method = "trunc" if not wider else "sext" if source.kind == "i" else "zext"
        return IrValue(self.builder, getattr(self.builder, method)(self.ir, register_type(target, self.lanes)), target)

    def pick(self, lanes: Sequence[int]) -> "IrValue":
        """Return the listed lanes. Lane 0 of a scalar is itself."""
        builder, source = self.builder, self.ir
        if list(lanes) == list(range(self.lanes)):
            return self
        if len(lanes) == 1:
            return IrValue(builder, builder.extract_element(source, I32(lanes[0])), self.dtype)
        if self.lanes == 1:
            source = builder.insert_element(ir.VectorType(source.type, 1)(ir.Undefined), source, I32(0))
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return IrValue(builder, builder.shuffle_vector(source, source, order), self.dtype)

    def splat(self, lanes: int) -> "IrValue":
        if self.number is not None:
            return IrValue.constant(self.builder, self.number, self.dtype, lanes)
        return self.pick([0] * lanes).as_finite() if self.is_finite else self.pick([0] * lanes)

    def any(self) -> "IrValue":
        """Whether any lane of a condition holds."""
        packed = ir.IntType(self.lanes)
        return IrValue(
            self.builder, self.builder.icmp_unsigned("!=", self.builder.bitcast(self.ir, packed), packed(0)), BOOL
        )

    def call(self, name: str, *others: "IrValue") -> "IrValue":
        """Call the pure function `name` on this value and others of its type."""
        module = self.builder.module
        if name not in module.globals:
            declared = ir.Function(module, ir.FunctionType(self.ir.type, [self.ir.type] * (1 + len(others))), name)
            declared.attributes.add("nounwind")
            declared.attributes.add("readnone")
        arguments = [value.ir for value in (self, *others)]
        return IrValue(self.builder, self.builder.call(module.globals[name], arguments), self.dtype)

    def intrinsic(self, name: str, *others: "IrValue | float") -> "IrValue":
        suffix = f"{f'v{self.lanes}' if self.lanes > 1 else ''}f{8 * self.dtype.itemsize}"
        return self.call(f"llvm.{name}.{suffix}", *map(self.like, others))

    def fma(self, factor: "IrValue | float", addend: "IrValue | float") -> "IrValue":
        """Return `self * factor + addend`, rounded once or twice as the device prefers."""
        return self.intrinsic("fmuladd", factor, addend)


def where(condition: IrValue, chosen: IrValue | float, otherwise: IrValue | float) -> IrValue:
    """Select lane by lane. At least one of the two choices must be a `IrValue`."""
    model = chosen if isinstance(chosen, IrValue) else otherwise
    assert isinstance(model, IrValue)
    selected = condition.builder.select(condition.ir, model.like(chosen).ir, model.like(otherwise).ir)
    return IrValue(condition.builder, selected, model.dtype)
