"""Formulas: pointwise rules as data, traced from plain NumPy code.

One formula is compiled by every device, joined to its neighbours by fusion, and spelled out as ops
to be differentiated. Each instruction is named after the built-in op that does the same.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from opframe.errors import SchemaError

BOOL = np.dtype(bool)

# The operands of one instruction share a dtype, but for the condition of Where. Max and Min keep a NaN.
# On integers, arithmetic wraps; Div truncates, and gives 0 for a divisor of 0; Pow gives 1 / x**-n,
# truncated, for a negative n. Round goes to even. Cast from float to integer saturates, and makes NaN 0.
FLOAT_ONLY = {"Exp", "Expm1", "Log", "Log1p", "Sqrt", "Tanh", "Erf", "Sin", "Cos", "Floor", "Round"}
COMPARISONS = {"Less", "LessOrEqual", "Equal"}
LOGIC = {"And", "Or", "Not"}


class Instruction(NamedTuple):
    op: str  # a value of _PRIMITIVES, or Erf, Cast, Operand, Constant
    operands: tuple[int, ...]  # earlier instructions
    dtype: np.dtype[Any]
    value: Any = None  # an Operand's position; a Constant's bytes, so that NaN and -0.0 compare rightly

    @property
    def constant(self) -> Any:
        return np.frombuffer(self.value, self.dtype)[0]


class Formula(NamedTuple):
    """Instructions in order, the last being the result. Equal formulas have equal reprs and hashes."""

    instructions: tuple[Instruction, ...]
    operand_dtypes: tuple[np.dtype[Any], ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.instructions[-1].dtype

    def evaluate(self, operands: Sequence[Any], apply: Callable[..., Any]) -> Any:
        """Run on values of any kind: `apply(instruction, *its operands)` does all but an Operand."""
        values: list[Any] = []
        for step in self.instructions:
            is_operand = step.op == "Operand"
            values.append(operands[step.value] if is_operand else apply(step, *(values[i] for i in step.operands)))
        return values[-1]

    def __call__(self, *operands: "Term") -> "Term":
        """Use this formula inside another that is being traced."""
        tape = operands[0].tape

        def copy(step: Instruction, *terms: Term) -> Term:
            if step.op == "Pow" and (exponent := list(tape.indices)[terms[1].index]).op == "Constant":
                power: Term = _power(terms[0], exponent.constant)
                if exponent.constant == 0.5:  # a power is inf at -inf and +0 at -0, and a root is neither
                    power = tape.apply("Where", tape.apply("Equal", terms[0], -math.inf), math.inf, power + 0)
                return power
            return tape.append(step._replace(operands=tuple(term.index for term in terms)))

        result: Term = self.evaluate(operands, copy)
        return result


class Tape:
    def __init__(self) -> None:
        self.indices: dict[Instruction, int] = {}

    def append(self, instruction: Instruction) -> "Term":
        return Term(self, self.indices.setdefault(instruction, len(self.indices)), instruction.dtype)

    def term(self, value: Any, dtype: np.dtype[Any]) -> "Term":
        if isinstance(value, Term):
            return value.astype(dtype)
        if np.ndim(value) != 0:
            raise SchemaError(f"a pointwise rule works on scalars, but uses an array of shape {np.shape(value)}")
        with np.errstate(over="ignore"):
            return self.append(Instruction("Constant", (), dtype, np.asarray(value).astype(dtype).tobytes()))

    def apply(self, op: str, *values: Any) -> "Term":
        conditions = [self.term(values[0], BOOL)] if op == "Where" else []
        values = values[len(conditions) :]
        dtype = BOOL if op in LOGIC else _common_dtype(values)
        if op in FLOAT_ONLY and dtype.kind != "f":
            dtype = np.dtype("float64")
        operands = tuple(term.index for term in (*conditions, *(self.term(value, dtype) for value in values)))
        return self.append(Instruction(op, operands, BOOL if op in COMPARISONS else dtype))

    def widest_float(self) -> np.dtype[Any]:
        floats = [step.dtype for step in self.indices if step.op == "Operand" and step.dtype.kind == "f"]
        return np.result_type(np.float32, *floats) if floats else np.dtype("float64")


def _common_dtype(values: Sequence[Any]) -> np.dtype[Any]:
    # No literal widens float32, not even a NumPy one such as np.sqrt(2).
    terms = [value for value in values if isinstance(value, Term)]
    literals = [np.asarray(value).item() for value in values if not isinstance(value, Term)]
    return np.result_type(*(term.dtype for term in terms), *literals)


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Term) and exponent in (2, 3, 4):
        return math.prod([base] * (int(exponent) - 1), start=base)
    if not isinstance(exponent, Term) and exponent == 0.5:
        return np.sqrt(base)
    return (base if isinstance(base, Term) else exponent).tape.apply("Pow", base, exponent)


_PRIMITIVES: dict[Any, str] = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.negative: "Neg",
    np.absolute: "Abs", np.maximum: "Max", np.minimum: "Min", np.exp: "Exp", np.expm1: "Expm1", np.log: "Log",
    np.log1p: "Log1p", np.sqrt: "Sqrt", np.tanh: "Tanh", np.sin: "Sin", np.cos: "Cos", np.floor: "Floor",
    np.rint: "Round", np.less: "Less", np.less_equal: "LessOrEqual", np.equal: "Equal", np.logical_and: "And",
    np.logical_or: "Or", np.logical_not: "Not", np.where: "Where",
}  # fmt: skip
_DERIVED: dict[Any, Callable[..., Any]] = {
    np.greater: lambda a, b: np.less(b, a),
    np.greater_equal: lambda a, b: np.less_equal(b, a),
    np.not_equal: lambda a, b: np.logical_not(np.equal(a, b)),
    np.isnan: lambda a: a != a,
    np.positive: lambda a: a,
    np.square: lambda a: a * a,
    np.reciprocal: lambda a: 1 / a,
    np.ceil: lambda a: -np.floor(-a),
    np.sign: lambda a: np.where(a > 0, 1, np.where(a < 0, -1, a)),
    np.clip: lambda a, low, high: np.minimum(np.maximum(a, low), high),
    np.power: _power,
}
_ON_CONDITIONS = {np.bitwise_and: "And", np.bitwise_or: "Or", np.invert: "Not"}


class Term(np.lib.mixins.NDArrayOperatorsMixin):
    """A scalar being traced. NumPy's operators and functions append to its tape."""

    def __init__(self, tape: Tape, index: int, dtype: np.dtype[Any]) -> None:
        self.tape, self.index, self.dtype = tape, index, dtype

    def astype(self, dtype: npt.DTypeLike) -> "Term":
        if np.dtype(dtype) == self.dtype:
            return self
        return self.tape.append(Instruction("Cast", (self.index,), np.dtype(dtype)))

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any, **options: Any) -> Any:
        # `x += y` passes out=, and only rebinds the name: a term never changes.
        return self._call(ufunc if method == "__call__" else getattr(ufunc, method), values)

    def __array_function__(self, function: Any, kinds: Any, values: Any, options: Any) -> Any:
        return self._call(function, (*values, *options.values()))

    def _call(self, function: Any, values: Sequence[Any]) -> Any:
        if function in _DERIVED:
            return _DERIVED[function](*values)
        if function in _ON_CONDITIONS and _common_dtype(values) == BOOL:
            return self.tape.apply(_ON_CONDITIONS[function], *values)
        if function not in _PRIMITIVES:
            known = ", ".join(sorted(known.__name__ for known in (*_PRIMITIVES, *_DERIVED)))
            raise SchemaError(f"a pointwise rule cannot use np.{function.__name__}; it can use {known}")
        chosen = values[1:] if function is np.where else values
        if not any(isinstance(v, Term) and v.dtype.kind == "f" for v in chosen) and any(
            isinstance(v, float | np.floating) for v in chosen
        ):  # a float literal beside integers or conditions takes the rule's own precision
            real = self.tape.widest_float()
            values = [*values[: len(values) - len(chosen)], *(self.tape.term(v, real) for v in chosen)]
        return self.tape.apply(_PRIMITIVES[function], *values)

    def __bool__(self) -> bool:
        raise SchemaError("a pointwise rule cannot branch on a value; use np.where(condition, a, b)")

    def __float__(self) -> float:
        raise SchemaError("a pointwise rule needs NumPy's functions, such as np.exp, and not those of math")


def erf(x: Any) -> Any:
    """The one function that NumPy lacks."""
    return x.tape.apply("Erf", x) if isinstance(x, Term) else np.vectorize(math.erf, otypes=[float])(x)


def trace(rule: Callable[..., Any], dtypes: Sequence[npt.DTypeLike], result: npt.DTypeLike | None = None) -> Formula:
    """The formula of `rule(*operands)`, without the instructions that its result does not need."""
    tape = Tape()
    operand_dtypes = tuple(np.dtype(dtype) for dtype in dtypes)
    value = rule(*(tape.append(Instruction("Operand", (), dtype, i)) for i, dtype in enumerate(operand_dtypes)))
    last = tape.term(value, value.dtype if result is None else np.dtype(result)).index
    recorded = list(tape.indices)
    needed = {last}
    for index in range(last, -1, -1):
        if index in needed:
            needed.update(recorded[index].operands)
    renumbered = {old: new for new, old in enumerate(sorted(needed))}
    kept = [recorded[i]._replace(operands=tuple(renumbered[j] for j in recorded[i].operands)) for i in renumbered]
    return Formula(tuple(kept), operand_dtypes)
