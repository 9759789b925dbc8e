"""This module shortens a symbolic size for printing: it keeps the main terms, and drops rounding and small offsets."""

import math
from collections import Counter, defaultdict

from opframe.schema.size import TYPICAL_SIZE, Dim, _Atom, _terms

_MOST_TERMS = 3
_LEAST_SHARE = 0.1  # a term is dropped if it is a smaller share of the whole than this

Powers = tuple[tuple[str, int], ...]  # H * W**2 is (("H", 1), ("W", 2))
Polynomial = dict[Powers, float]  # the coefficient of each term


def roughly(size: Dim) -> str:
    """Give `~0.25*H*W` for `((H + 1)//2) * ((W + 1)//2)`. A term stays if it matters at sizes of about a thousand."""
    terms = _smoothed(size)
    largest = sorted(terms, key=lambda powers: -abs(_value({powers: terms[powers]})))[:_MOST_TERMS]
    kept = [powers for powers in largest if abs(_value({powers: terms[powers]})) >= _LEAST_SHARE * abs(_value(terms))]
    texts = [
        "*".join([f"{terms[powers]:.3g}", *(name if power == 1 else f"{name}^{power}" for name, power in powers)])
        for powers in kept or largest[:1]
    ]
    return "~" + " + ".join(texts).replace("+ -", "- ").replace("e+0", "e").replace("e+", "e")


def _value(terms: Polynomial) -> float:
    """Evaluate the terms with every name at about a thousand."""
    return sum(
        factor * math.prod(10.0 * TYPICAL_SIZE for _, power in powers for _ in range(power))
        for powers, factor in terms.items()
    )


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for left, a in first.items():
        for right, b in second.items():
            product[tuple(sorted((Counter(dict(left)) + Counter(dict(right))).items()))] += a * b
    return product


def _smoothed(size: Dim) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for atoms, coefficient in _terms(size).items():
        term: Polynomial = {(): coefficient}
        for atom in atoms:
            term = _product(term, _main_term(atom))
        for powers, factor in term.items():
            total[powers] += factor
    return total


def _main_term(atom: _Atom) -> Polynomial:
    """Approximate an atom by one term, using only the largest term of each of its operands."""
    if atom.kind == "name":
        return {((atom.text, 1),): 1}
    operands = [max(({k: v} for k, v in _smoothed(x).items()), key=lambda one: abs(_value(one))) for x in atom.operands]
    if atom.kind != "//":
        return (min if atom.kind == "min" else max)(operands, key=_value)
    ((top, a),), ((bottom, b),) = (operand.items() for operand in operands)
    return {tuple(sorted((Counter(dict(top)) - Counter(dict(bottom))).items())): a / (b or 1)}
