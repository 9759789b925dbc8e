"""The table of converters, and what a converter sees of its op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from opframe.graph.net import Net
from opframe.graph.nodes import Blob

F = TypeVar("F", bound=Callable[..., Any])

CONVERTERS: dict[str, tuple[Callable[..., Any], range]] = {}


def converts(*op_types: str, inputs: range = range(1, 2)) -> Callable[[F], F]:
    def register(convert: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, (convert, inputs)))
        return convert

    return register


@dataclass
class Operator:
    type: str
    args: dict[str, Any]
    net: Net
    second_output_is_read: bool

    def add(self, op: str, *inputs: Any, **attrs: Any) -> Blob:
        result: Blob = self.net._add(op, inputs, **attrs)
        return result

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.args[name] for name in names if name in self.args}

    @property
    def order(self) -> str:
        return str(self.args.get("order", "NCHW")).upper()
