"""The table of converters, and what a converter sees of its op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.schema.attributes import Attrs

F = TypeVar("F", bound=Callable[..., Blob | tuple[Blob, Blob]])

CONVERTERS: dict[str, tuple[Callable[..., Blob | tuple[Blob, Blob]], range]] = {}


def converts(*op_types: str, inputs: range = range(1, 2)) -> Callable[[F], F]:
    """Registers `f(op, *inputs)`, which appends ops and gives the outputs. `inputs` is how many it may take."""

    def register(convert: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, (convert, inputs)))
        return convert

    return register


@dataclass
class Operator:
    """One of Caffe2's ops as its converter sees it."""

    type: str
    args: Attrs
    net: Net
    second_output_is_read: bool

    def add(self, op: str, *inputs: object, **attrs: Any) -> Blob:
        return self.net._add(op, inputs, **attrs)

    def pick(self, *names: str) -> dict[str, object]:
        return {name: self.args[name] for name in names if name in self.args}

    @property
    def order(self) -> str:
        return str(self.args.get("order", "NCHW")).upper()
