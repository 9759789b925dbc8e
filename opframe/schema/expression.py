"""The expressions of schemas and sizes, such as `C % group == 0`. They are parsed with `ast`, and never run by `eval`.

Values are numbers, sizes, strings and tuples. Arithmetic on tuples works item by item, so `(2, 3) * 2` is `(4, 6)`.
A condition on symbolic sizes has three values: True, False, and `None` for "not known until the sizes are".
"""

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opframe.errors import SchemaError, ShapeError
from opframe.schema.size import LONGEST_TEXT, Dim, Size, at_least, broadcast, differ, maximum, minimum, symbol

DEEPEST = 100
LARGEST_EXPONENT = 16
MOST_BITS = 512


def _power(base: Dim, exponent: object) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= LARGEST_EXPONENT:
        raise ShapeError(f"an exponent must be an integer from 0 to {LARGEST_EXPONENT}, but is {exponent}")
    return math.prod([base] * exponent)


_OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
FUNCTIONS = ("prod", "sum", "len", "min", "max")
_CALLEES = (*FUNCTIONS, "broadcast")  # in a gradient line, `broadcast(...)` would be the call of an op
_NODES = (
    *(ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Starred, ast.Subscript, ast.Call),
    *(ast.BinOp, *_OPERATORS, ast.UnaryOp, ast.USub, ast.Not, ast.BoolOp, ast.And, ast.Or),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def parse_tree(text: str) -> ast.expr:
    if len(text) > LONGEST_TEXT:
        raise SchemaError(f"an expression of {len(text)} characters is past the limit of {LONGEST_TEXT}")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise SchemaError(f"cannot read the expression {text[:200]!r}: {getattr(error, 'msg', error)}") from None
    level: list[ast.AST] = [tree]
    for _ in range(DEEPEST):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise SchemaError(f"the expression {text[:60]!r}... is nested past the limit of {DEEPEST} levels")


class Expression:
    """A checked expression. `names` lists the names in it, and calling it with their values evaluates it."""

    def __init__(self, source: str | ast.expr) -> None:
        self.tree = parse_tree(source) if isinstance(source, str) else source
        names: list[ast.Name] = []
        callees = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and node not in callees:
                names.append(node)
            elif isinstance(node, ast.Call):
                callees.add(node.func)
                if getattr(node.func, "id", "") not in _CALLEES or not node.args:
                    raise SchemaError(f"in {self}, the only functions are {', '.join(_CALLEES)}, with arguments")
            elif isinstance(node, ast.Div):
                raise SchemaError(f"in {self}, sizes are integers: write // for /")
            elif not isinstance(node, _NODES):
                raise SchemaError(f"{self} is too rich for an expression ({type(node).__name__}); use a shape rule")
        self.names = tuple(dict.fromkeys(node.id for node in sorted(names, key=lambda node: node.col_offset)))

    def __str__(self) -> str:
        return ast.unparse(self.tree)

    def __call__(self, known: Mapping[str, object]) -> Any:
        try:
            return _evaluate(self.tree, known)
        except (ZeroDivisionError, TypeError, IndexError, OverflowError) as error:
            raise ShapeError(f"cannot work out {self} with {self.values(known)}: {error}") from None

    def values(self, known: Mapping[str, object]) -> str:
        """Show the values of the names for an error message, as in "C = 10 and group = 3"."""
        parts = [f"{name} = {known.get(name)!r}" for name in self.names]
        return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _evaluate(node: ast.expr, known: Mapping[str, object]) -> Any:
    match node:
        case ast.Name(name):
            return known[name]
        case ast.Constant(value):
            return value
        case ast.BinOp(left, op, right):
            return item_by_item(_arithmetic(type(op)), _evaluate(left, known), _evaluate(right, known))
        case ast.UnaryOp(ast.USub(), operand):
            return item_by_item(operator.sub, 0, _evaluate(operand, known))
        case ast.UnaryOp(_, operand):
            return _negation(_evaluate(operand, known))
        case ast.Tuple(items) | ast.List(items):
            return _items(items, known)
        case ast.Subscript(sequence, index):
            return _evaluate(sequence, known)[_evaluate(index, known)]
        case ast.BoolOp(ast.And(), parts):
            return _all(_evaluate(part, known) for part in parts)
        case ast.BoolOp(_, parts):
            return _negation(_all(_negation(_evaluate(part, known)) for part in parts))
        case ast.Compare(left, ops, others):
            sides = [_evaluate(side, known) for side in (left, *others)]
            return _all(_compare(type(op), a, b) for op, a, b in zip(ops, sides, sides[1:]))
        case ast.Call(ast.Name(function), arguments):
            return _call(function, _items(arguments, known))
    raise TypeError("a star belongs inside a list of sizes")


def _arithmetic(op: type) -> Callable[[object, object], Any]:
    def apply(left: object, right: object) -> object:
        if not (isinstance(left, int | float | Size) and isinstance(right, int | float | Size)):
            raise TypeError(f"{left!r} and {right!r} are not both numbers")
        result = _OPERATORS[op](left, right)
        if isinstance(result, int) and result.bit_length() > MOST_BITS:
            raise OverflowError(f"the result is past the limit of {MOST_BITS} bits")
        return result

    return apply


def _items(nodes: Iterable[ast.expr], known: Mapping[str, object]) -> tuple[object, ...]:
    items: list[object] = []
    for node in nodes:
        items += _evaluate(node.value, known) if isinstance(node, ast.Starred) else [_evaluate(node, known)]
    return tuple(items)


def _call(function: str, arguments: tuple[Any, ...]) -> object:
    if function == "len":
        return len(*arguments)
    if len(arguments) == 1 and isinstance(arguments[0], tuple):
        arguments = arguments[0]
    if function == "prod":
        return functools.reduce(_arithmetic(ast.Mult), arguments, 1)
    if function == "sum":
        return functools.reduce(_arithmetic(ast.Add), arguments, 0)
    combine: Callable[[Dim, Dim], Dim] = minimum if function == "min" else maximum if function == "max" else broadcast
    return functools.reduce(functools.partial(item_by_item, combine), arguments)


def item_by_item(function: Callable[..., object], left: object, right: object) -> Any:
    """Apply a function to two values. If either is a tuple, apply it to each item, repeating the other if need be."""
    lengths = {len(side) for side in (left, right) if isinstance(side, tuple)}
    if not lengths:
        return function(left, right)
    if len(lengths) > 1:
        raise TypeError(f"{left} and {right} differ in length")
    sides = [side if isinstance(side, tuple) else (side,) * max(lengths) for side in (left, right)]
    return tuple(map(function, *sides))


def _truth(value: object) -> bool | None:
    """Give a value's truth, or `None` if that is not known yet, as for a symbolic size that may be 0."""
    if isinstance(value, Size):
        return differ(value, 0) or None
    return None if value is None else bool(value)


def _negation(value: object) -> bool | None:
    return None if (truth := _truth(value)) is None else not truth


def _all(truths: Iterable[object]) -> bool | None:
    result: bool | None = True
    for truth in map(_truth, truths):
        if truth is None:
            result = None
        elif not truth:
            return False
    return result


def _compare(op: type, left: Any, right: Any) -> bool | None:
    if op is ast.NotEq:
        return _negation(_compare(ast.Eq, left, right))
    if left is None or right is None:
        return left is right if op is ast.Eq else None
    if isinstance(left, tuple) or isinstance(right, tuple):
        if isinstance(left, tuple) and isinstance(right, tuple) and len(left) != len(right):
            return False
        return _all(item_by_item(functools.partial(_compare, op), left, right))
    symbolic = isinstance(left, Size) or isinstance(right, Size)
    if op is ast.Eq:
        return True if left == right else False if not symbolic or differ(left, right) else None
    if op in (ast.Lt, ast.LtE):
        left, right = right, left
    strict = op in (ast.Lt, ast.Gt)
    return at_least(left, right + strict) if symbolic else bool(left > right if strict else left >= right)


@functools.lru_cache(maxsize=4096)
def parse_size(text: str) -> Dim:
    try:
        expression = Expression(text)
    except SchemaError as error:
        raise ShapeError(f"a symbolic size is a name, or integer arithmetic on names; {error}") from None
    value = expression({name: symbol(name) for name in expression.names})
    if type(value) is not int and not isinstance(value, Size):
        raise ShapeError(f"a symbolic size is a name, or integer arithmetic on names; {text!r} is neither")
    return value
