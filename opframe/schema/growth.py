"""How a symbolic size grows: its main terms, without the rounding and the small offsets, for people to read."""

import math
from collections import Counter, defaultdict

from opframe.schema.size import TYPICAL_SIZE, Dim, _Atom, _terms

_MOST_TERMS, _LEAST_SHARE = 3, 0.1

Powers = tuple[tuple[str, int], ...]
Polynomial = dict[Powers, float]


def roughly(size: Dim) -> str:
    """`~0.25*H*W` for `((H + 1)//2) * ((W + 1)//2)`. A term stays if it matters at sizes of about a thousand."""
    terms = _smoothed(size)
    largest = sorted(terms, key=lambda powers: -abs(_value({powers: terms[powers]})))[:_MOST_TERMS]
    kept = [powers for powers in largest if abs(_value({powers: terms[powers]})) >= _LEAST_SHARE * abs(_value(terms))]
    spelt = [
        "*".join([f"{terms[powers]:.3g}", *(name if power == 1 else f"{name}^{power}" for name, power in powers)])
        for powers in kept or largest[:1]
    ]
    return "~" + " + ".join(spelt).replace("+ -", "- ").replace("e+0", "e").replace("e+", "e")


def _value(terms: Polynomial) -> float:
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
    if atom.kind == "name":
        return {((atom.text, 1),): 1}
    operands = [max(({k: v} for k, v in _smoothed(x).items()), key=lambda one: abs(_value(one))) for x in atom.operands]
    if atom.kind != "//":
        return (min if atom.kind == "min" else max)(operands, key=_value)
    ((top, a),), ((bottom, b),) = (operand.items() for operand in operands)
    return {tuple(sorted((Counter(dict(top)) - Counter(dict(bottom))).items())): a / (b or 1)}
