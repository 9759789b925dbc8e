"""A *line* is the value of a schema's `gradient` or `inference` field: op calls and arithmetic, as in `dY * Exp(X)`."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from opframe.errors import SchemaError, ShapeError
from opframe.schema.expression import FUNCTIONS, Expression, item_by_item, parse_tree
from opframe.schema.size import Size

_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div"}
_ON_NUMBERS: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if b else float("inf") * a,
}


class Line:
    """A checked line. `callees` lists the ops that it calls, and `names` the tensors, sizes and attributes it uses."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = parse_tree(text)
        self.names: set[str] = set()
        self.callees: list[str] = []
        self._expressions: dict[ast.expr, Expression] = {}
        self._check(self.tree)

    def _check(self, node: ast.expr) -> None:
        match node:
            case ast.Call(ast.Name(callee), arguments, keywords) if callee not in FUNCTIONS:
                self.callees.append(callee)
                for argument in arguments:
                    self._check(argument)
                for keyword in keywords:
                    if keyword.arg is None:
                        raise SchemaError(f"in {self.text!r}, attributes are written name=value")
                    self._add_expression(keyword.value)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                self._check(left)
                self._check(right)
            case ast.UnaryOp(ast.USub(), operand):
                self._check(operand)
            case _:
                self._add_expression(node)

    def _add_expression(self, node: ast.expr) -> None:
        self._expressions[node] = Expression(node)
        self.names.update(self._expressions[node].names)

    def __call__(
        self,
        tensors: Mapping[str, object],
        sizes: Mapping[str, object],
        call: Callable[[str, list[Any], dict[str, Any], bool], Any],
    ) -> Any:
        """Evaluate the line, appending each op through `call(op, inputs, attrs, is_operator)`.

        `is_operator` is true for an op that was written as `+ - * /`. `sizes` also holds the attributes and the type
        variables.
        """

        def on_numbers(node: ast.expr, name: str, *both: object) -> object:
            try:
                return item_by_item(_ON_NUMBERS[name], *both)
            except TypeError:
                symbolic = any(isinstance(side, Size) for side in both)
                hint = "; apply a symbolic size to a tensor first, as in dY / N" if symbolic else ""
                raise ShapeError(
                    f"cannot work out {ast.unparse(node)} from {both[0]!r} and {both[1]!r}{hint}"
                ) from None

        def value_of(node: ast.expr) -> Any:
            match node:
                case ast.Name(name) if name in tensors:
                    return tensors[name]
                case _ if node in self._expressions:
                    return self._expressions[node](sizes)
                case ast.Call(ast.Name(callee), arguments, keywords):
                    attrs = {str(keyword.arg): self._expressions[keyword.value](sizes) for keyword in keywords}
                    return call(callee, [value_of(argument) for argument in arguments], attrs, False)
                case ast.BinOp(left, op, right):
                    name, both = _ARITHMETIC[type(op)], [value_of(left), value_of(right)]
                    return call(name, both, {}, True) if any(map(_is_tensor, both)) else on_numbers(node, name, *both)
            assert isinstance(node, ast.UnaryOp)
            operand = value_of(node.operand)
            return call("Neg", [operand], {}, True) if _is_tensor(operand) else on_numbers(node, "Mul", -1, operand)

        return value_of(self.tree)


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape")
