"""Symbolic sizes, such as `2*N + (H - 1)//2`.

A size is a polynomial with integer coefficients. Its variables are *atoms*: names, and the floor quotients, minima,
maxima and broadcasts that cannot be simplified. Every size is kept in a normal form, so that `(H + 1)//2` and
`(H - 1)//2 + 1` have the same text, and two sizes are equal if their texts are.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from opframe.errors import ShapeError

MOST_TERMS = 1000
LONGEST_TEXT = 20_000
_LARGEST_SCALE = 2**128  # far below what a float holds, since bounds mix integers with infinity
_MOST_SHIFTED_FACTORS = 6  # each doubles the terms that a product is expanded into
TYPICAL_SIZE = 96  # a choice that affects only speed assumes this value for each name


class _Atom(NamedTuple):
    text: str  # identifies the atom, and so orders it
    kind: str  # name, //, min, max or broadcast
    operands: tuple["Dim", ...] = ()


_Terms: TypeAlias = dict[tuple[_Atom, ...], int]  # the coefficient of each product; 2*H*W + 3 is {(H, W): 2, (): 3}


class Size:
    """An immutable integer expression such as `Size("(H - 1)//2 + 1")`. Names stand for sizes of 0 or more.

    It has `+ - * // %`, and a result without names is an `int`. A size equals any other with the same
    normal form, and also equals that form's text: `Size("N + N") == "2*N"`.
    """

    __slots__ = ("_terms", "_text")
    _terms: _Terms
    _text: str

    def __new__(cls, text: str) -> Any:
        from opframe.schema.expression import parse_size  # which is built on this class

        return parse_size(str(text))

    def __reduce__(self) -> tuple[type["Size"], tuple[str]]:
        return Size, (self._text,)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self._text == str(other) if isinstance(other, Size | str) else NotImplemented

    def __neg__(self) -> "Dim":
        return _multiply(self, -1)

    def __add__(self, other: "Dim") -> "Dim":
        return _apply(_add, self, other)

    def __sub__(self, other: "Dim") -> "Dim":
        return _apply(_subtract, self, other)

    def __rsub__(self, other: "Dim") -> "Dim":
        return _apply(_subtract, other, self)

    def __mul__(self, other: "Dim") -> "Dim":
        return _apply(_multiply, self, other)

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _apply(_floor_divide, self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return _apply(_floor_divide, other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self - self // other * other

    def __rmod__(self, other: "Dim") -> "Dim":
        return other - other // self * self

    def __radd__(self, other: "Dim") -> "Dim":
        return self + other

    def __rmul__(self, other: "Dim") -> "Dim":
        return self * other

    def min(self, other: "Dim") -> "Dim":
        return minimum(self, other)

    def max(self, other: "Dim") -> "Dim":
        return maximum(self, other)


Dim: TypeAlias = int | Size
D = TypeVar("D", bound=Dim)


@functools.lru_cache(maxsize=4096)
def symbol(name: str) -> Dim:
    return _from_atom(_Atom(name, "name"))


def _apply(function: Callable[[Dim, Dim], Dim], left: Dim, right: Dim) -> Dim:
    if not all(isinstance(side, Size) or hasattr(side, "__index__") for side in (left, right)):
        return NotImplemented  # type: ignore[no-any-return]
    return function(left, right)


def _terms(value: Dim) -> _Terms:
    return value._terms if isinstance(value, Size) else {(): operator.index(value)}


def _from_atom(atom: _Atom) -> Dim:
    return _from_terms({(atom,): 1})


def _term_order(factors: tuple[_Atom, ...]) -> tuple[int, list[str]]:
    """Sort terms by falling degree, and then alphabetically."""
    return -len(factors), [atom.text for atom in factors]


def _from_terms(terms: _Terms) -> Dim:
    terms = {factors: terms[factors] for factors in sorted(terms, key=_term_order) if terms[factors]}
    if not any(terms):
        return terms.get((), 0)
    size = object.__new__(Size)
    size._terms, size._text = terms, _format(terms)
    if len(size._text) > LONGEST_TEXT:
        raise ShapeError(f"a symbolic size is longer than the limit of {LONGEST_TEXT} characters")
    return size


def _format(terms: _Terms) -> str:
    text = ""
    for factors, coefficient in sorted(terms.items(), key=lambda term: term[1] < 0):
        alone = len(factors) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        parts = [f"({atom.text})" if atom.kind == "//" and not alone else atom.text for atom in factors]
        term = "*".join(parts if abs(coefficient) == 1 and parts else [str(abs(coefficient)), *parts])
        text += (" - " if text else "-") + term if coefficient < 0 else (" + " if text else "") + term
    return text


@functools.lru_cache(maxsize=4096)
def _add(left: Dim, right: Dim) -> Dim:
    terms = dict(_terms(left))
    for factors, coefficient in _terms(right).items():
        terms[factors] = terms.get(factors, 0) + coefficient
    return _from_terms(terms)


def _subtract(left: Dim, right: Dim) -> Dim:
    return _add(left, -right)


@functools.lru_cache(maxsize=4096)
def _multiply(left: Dim, right: Dim) -> Dim:
    if len(_terms(left)) * len(_terms(right)) > MOST_TERMS:
        raise ShapeError(f"a symbolic size has more than the limit of {MOST_TERMS} terms")
    terms: _Terms = {}
    for first, a in _terms(left).items():
        for second, b in _terms(right).items():
            factors = tuple(sorted(first + second, key=lambda atom: atom.text))
            terms[factors] = terms.get(factors, 0) + a * b
    return _from_terms(terms)


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Size):
        exact = _exact_quotient(dividend, divisor)
        return _quotient_atom(dividend, divisor) if exact is None else exact
    divisor = operator.index(divisor)
    if divisor == 0:
        raise ShapeError(f"the size {dividend} is divided by 0")
    if not isinstance(dividend, Size):
        return dividend // divisor
    if divisor < 0:
        return _floor_divide(-dividend, -divisor)
    # What stays under the division has coefficients in [0, divisor) and a constant in (-divisor, 0].
    whole = {f: c // divisor if f else ceil_div(c, divisor) for f, c in dividend._terms.items()}
    outside = _from_terms(whole)
    inside = dividend - outside * divisor
    if not isinstance(inside, Size):
        return outside + inside // divisor
    common = math.gcd(divisor, *(c for f, c in inside._terms.items() if f))
    if common > 1:
        return outside + _from_terms({f: c // common for f, c in inside._terms.items()}) // (divisor // common)
    for factors, coefficient in inside._terms.items():  # nested quotients merge: (a//2 + b)//3 is (a + 2*b)//6
        if coefficient == 1 and len(factors) == 1 and factors[0].kind == "//":
            inner, inner_divisor = factors[0].operands
            if isinstance(inner_divisor, int):
                rest = inside - _from_atom(factors[0])
                return outside + (inner + rest * inner_divisor) // (inner_divisor * divisor)
    return outside + _quotient_atom(inside, divisor)


def _quotient_atom(dividend: Dim, divisor: Dim) -> Dim:
    texts = [text if text.isidentifier() or text.isdigit() else f"({text})" for text in map(str, (dividend, divisor))]
    atom = _Atom("//".join(texts), "//", (dividend, divisor))
    low, high = _atom_bounds(atom)
    return int(low) if low == high else _from_atom(atom)  # `min(H, 3)//4` is 0


def _exact_quotient(dividend: Dim, divisor: Size) -> Dim | None:
    """Do a polynomial long division, and give `None` if it leaves a remainder. `(H*W + W) // W` is `H + 1`."""
    leading, scale = next(iter(divisor._terms.items()))
    quotient: Dim = 0
    for _ in range(MOST_TERMS):
        if dividend == 0:
            return quotient
        factors, coefficient = next(iter(_terms(dividend).items()))
        remaining = list(factors)
        for atom in leading:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if coefficient % scale:
            return None
        term = _from_terms({tuple(remaining): coefficient // scale})
        quotient, dividend = quotient + term, dividend - term * divisor
    return None


def _lone_atom(value: Dim) -> _Atom | None:
    (factors, coefficient), *others = _terms(value).items()
    return factors[0] if len(factors) == 1 and coefficient == 1 and not others else None


def _extreme(kind: str, left: Dim, right: Dim) -> Dim:
    """Give the "min" or the "max" of two sizes, as a new atom only if nothing simpler is known to equal it."""
    if _at_least(left, right):
        return right if kind == "min" else left
    if _at_least(right, left):
        return left if kind == "min" else right
    # min(min(a, b), a) is min(a, b), and min(max(a, b), a) is a.
    for whole, part in ((left, right), (right, left)):
        atom = _lone_atom(whole)
        if atom and atom.kind in ("min", "max") and part in atom.operands:
            return whole if atom.kind == kind else part
    operands = tuple(sorted((left, right), key=str))
    return _from_atom(_Atom(f"{kind}({operands[0]}, {operands[1]})", kind, operands))


def ceil_div(dividend: D, divisor: D | int) -> D:
    """Divide, rounding up. For a symbolic size the normal form is not that of `(a + b - 1) // b`."""
    return -(-dividend // divisor)  # type: ignore[return-value]


def minimum(left: Dim, right: Dim) -> Dim:
    return _extreme("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    return _extreme("max", left, right)


def broadcast(*sizes: Dim) -> Dim:
    """Give the size that NumPy broadcasts these to on one axis. It is not their maximum: 0 and 1 give 0."""
    distinct: set[Dim] = set()
    for size in sizes:
        atom = _lone_atom(size)
        distinct.update(atom.operands if atom and atom.kind == "broadcast" else [size])
    operands = tuple(sorted(distinct - {1}, key=str))
    numbers = [size for size in operands if not isinstance(size, Size)]
    if len(numbers) > 1:
        raise ShapeError(f"the sizes {numbers[0]} and {numbers[1]} do not broadcast")
    if numbers or len(operands) < 2:
        return (*numbers, *operands, 1)[0]
    differ(*operands[:2])  # called only to count a doubt, since they may turn out not to broadcast
    return _from_atom(_Atom(f"broadcast({', '.join(map(str, operands))})", "broadcast", operands))


@functools.lru_cache(maxsize=1024)
def _bounds(value: Dim) -> tuple[float, float]:
    """Give a lower and an upper bound of a size, either of which may be infinite.

    If bounding each term alone proves nothing, a quotient `a//d` is rewritten as `(a - r)/d`, with r from 0 to d - 1.
    The names may then cancel: `H - 4*(H//4)` is `r`, and so lies between 0 and 3.
    """
    terms, scale, least, most = dict(_terms(value)), 1, 0, 0  # scale*value is the terms plus from `least` to `most`
    while (bounds := _termwise_bounds(terms)) == (-math.inf, math.inf):
        quotients = [f[0] for f in terms if len(f) == 1 and f[0].kind == "//" and isinstance(f[0].operands[1], int)]
        if not quotients or scale > _LARGEST_SCALE:
            break
        atom = max(quotients, key=lambda atom: len(atom.text))  # its dividend may hold the others
        coefficient, (dividend, divisor) = terms.pop((atom,)), cast(tuple[Dim, int], atom.operands)
        terms = {factors: c * divisor for factors, c in terms.items()}
        for factors, c in _terms(dividend).items():
            terms[factors] = terms.get(factors, 0) + c * coefficient
        terms, scale = {factors: c for factors, c in terms.items() if c}, scale * divisor
        least = least * divisor - max(coefficient, 0) * (divisor - 1)
        most = most * divisor - min(coefficient, 0) * (divisor - 1)
    low, high = bounds
    low = low if math.isinf(low) else ceil_div(int(low) + least, scale)
    return low, high if math.isinf(high) else (high + most) // scale


def _termwise_bounds(terms: _Terms) -> tuple[float, float]:
    """Bound a sum by the bounds of its terms.

    If an atom can be negative, the sum is also rewritten with that atom counted from its least value.
    With h and w of -1 or more, `h*w + h + w + 1` is then `(h + 1)*(w + 1)`, which is never negative.
    """
    ranges = {atom: _atom_bounds(atom) for factors in terms for atom in factors}
    low, high = _sum_of_ranges(terms, ranges)
    shifts = {atom: int(least) for atom, (least, _) in ranges.items() if -math.inf < least < 0}
    if not shifts or not 1 < max(map(len, terms)) <= _MOST_SHIFTED_FACTORS:
        return low, high
    shifted: _Terms = {}
    for factors, coefficient in terms.items():
        for picks in itertools.product(*([atom, shifts[atom]] if atom in shifts else [atom] for atom in factors)):
            kept = tuple(pick for pick in picks if isinstance(pick, _Atom))
            shifted[kept] = shifted.get(kept, 0) + coefficient * math.prod(x for x in picks if isinstance(x, int))
    other_low, other_high = _sum_of_ranges(shifted, ranges | {x: (0, ranges[x][1] - by) for x, by in shifts.items()})
    return max(low, other_low), min(high, other_high)


def _sum_of_ranges(terms: _Terms, ranges: Mapping[_Atom, tuple[float, float]]) -> tuple[float, float]:
    low: float = 0
    high: float = 0
    for factors, coefficient in terms.items():
        ends: list[float] = [coefficient]
        for atom in factors:
            products = [a * b if a and b else 0 for a in ends for b in ranges[atom]]
            ends = [min(products), max(products)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _atom_bounds(atom: _Atom) -> tuple[float, float]:
    if atom.kind == "name":
        return 0, math.inf
    if atom.kind == "broadcast":  # it is one of its operands
        lows, highs = zip(*map(_bounds, atom.operands))
        return min(lows), max(highs)
    (low, high), (other_low, other_high) = map(_bounds, atom.operands)
    if atom.kind != "//":
        pick = min if atom.kind == "min" else max
        return pick(low, other_low), pick(high, other_high)
    if other_low == other_high > 0:
        return (low if math.isinf(low) else low // other_low), (high if math.isinf(high) else high // other_low)
    return (0 if low >= 0 and other_low >= 0 else -math.inf), math.inf


_undecided = 0


def undecided_count() -> int:
    """Count the comparisons so far that could not be decided.

    Inference reads this before and after a call, to learn whether the call must be checked again at known sizes.
    """
    return _undecided


def at_least(left: Dim, right: Dim) -> bool | None:
    """Give True if `left >= right` for all values of the names, False if for none, and `None` if neither is proved."""
    global _undecided
    if (answer := _at_least(left, right)) is None:
        _undecided += 1
    return answer


@functools.lru_cache(maxsize=1024)
def _at_least(left: Dim, right: Dim) -> bool | None:
    difference = left - right
    if not isinstance(difference, Size):
        return difference >= 0
    low, high = _bounds(difference)
    return True if low >= 0 else False if high < 0 else None


def differ(left: Dim, right: Dim) -> bool:
    """Whether two sizes are sure to be unequal."""
    return left != right and (at_least(left, right) is False or at_least(right, left) is False)


def constant_term(value: Dim) -> int:
    """Give the term of a size that has no name: 3 in `2*N + 3`."""
    return _terms(value).get((), 0)


def names_in(value: object) -> Iterator[str]:
    """Yield the names in a size, or in a tuple of sizes. Anything else has none."""
    if isinstance(value, tuple):
        for item in value:
            yield from names_in(item)
    elif isinstance(value, Size):
        for factors in value._terms:
            for atom in factors:
                yield from [atom.text] if atom.kind == "name" else names_in(atom.operands)


_COMBINE: dict[str, Callable[..., Dim]] = {"//": _floor_divide, "min": minimum, "max": maximum, "broadcast": broadcast}


class Memo(dict[str, Any]):
    """Values of names, which `substitute` also uses as a cache: it adds each size that it works out, under its text."""


def substitute(value: object, known: Mapping[str, Dim]) -> Any:
    """Replace the known names in a size, or in a tuple of sizes. Anything else comes back as it is."""
    if type(value) is tuple:
        return tuple(
            [
                item if type(item) is int else (type(item) is Size and known.get(item._text)) or substitute(item, known)
                for item in value
            ]
        )
    if not isinstance(value, Size):
        return value
    if (named := known.get(value._text)) is not None:
        return named
    total: Dim = 0
    for factors, coefficient in value._terms.items():
        term: Dim = coefficient
        for atom in factors:
            if atom.kind == "name":
                term *= known[atom.text] if atom.text in known else _from_atom(atom)
            else:
                term *= _COMBINE[atom.kind](*substitute(atom.operands, known))
        total += term
    if type(known) is Memo:
        known[value._text] = total
    return total
