"""This module reads a YAML file into nodes that remember their lines, so that errors can point at them.

Scalars stay text until the schema says what they are, so `1e-5` can be a float and `no` a string.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from opframe.errors import SchemaError, suggestion

LARGEST_FILE = 8 << 20
DEEPEST = 32
MOST_WRITTEN = 200_000  # values in a file, each of which takes a few microseconds to read
MOST_NODES = 1_000_000  # values in a file, with every alias expanded
_TEXT_PER_NODE = 64  # characters that count as one value, since each alias of a long text is read again

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class LocatedError(SchemaError):
    """An error that knows its line. The loader adds the names of the file and of the op."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class YamlNode:
    """A YAML value. Its methods check that it has the form wanted, and call it `what` in their errors."""

    line: int
    value: "str | list[YamlNode] | dict[str, YamlNode]"
    quoted: bool = False
    size: int = 1  # the number of values in it, with every alias expanded

    def fail(self, message: str) -> LocatedError:
        return LocatedError(self.line, message)

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    def text(self, what: str) -> str:
        if not isinstance(self.value, str):
            hint = '; inside { }, put a value with commas or brackets in "quotes"'
            raise self.fail(f"{what} must be a single value, and not a list or a mapping{hint}")
        return self.value

    def flag(self, what: str) -> bool:
        word = self.text(what).lower()
        if word not in ("true", "false", "yes", "no", "on", "off"):
            raise self.fail(f"{what} must be true or false, but is {self.value!r}")
        return word in ("true", "yes", "on")

    def items(self) -> list["YamlNode"]:
        """Give the items of a list. A single value counts as a list of one, and null as an empty list."""
        return [] if self.is_null else self.value if isinstance(self.value, list) else [self]

    def fields(self, what: str, known: tuple[str, ...] | None = None) -> dict[str, "YamlNode"]:
        if self.is_null:
            return {}
        if not isinstance(self.value, dict):
            given = ascii(self.value[:80]) if isinstance(self.value, str) else "a list"  # shows a no-break space
            raise self.fail(f"{what} must be a mapping of names to values, but is {given}")
        for name, node in self.value.items():
            if known is not None and name not in known:
                hint = '; inside { }, put text with commas in "quotes"' if node.is_null else suggestion(name, known)
                raise node.fail(f"{what} has no field {name!r}{hint}")
        return self.value


def read(path: Path) -> YamlNode:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise SchemaError(f"{path} is past the limit of {LARGEST_FILE >> 20} MB for a schema file")
        data = path.read_bytes()
    except OSError as error:
        raise SchemaError(f"cannot read {path}: {error.strerror}") from None
    return parse(data)


def parse(data: bytes) -> YamlNode:
    try:
        return _compose(yaml.parse(data, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        text = b"".join(data.splitlines()[line : line + 1])
        hint = "; this line has a tab, and YAML indents with spaces" if b"\t" in text else ""
        if text.startswith(b"```"):
            hint = "; this line is a Markdown fence, which is not part of the YAML"
        if not hint and "flow" in str(error.context):
            hint = '; inside { } or [ ], put a value with commas or brackets in "quotes"'
        raise LocatedError(line + 1, f"{error.problem} {error.context or ''}".strip() + hint) from None
    except yaml.YAMLError as error:
        raise LocatedError(1, f"not UTF-8 or UTF-16 text ({' '.join(str(error).split())})") from None


def _compose(events: Iterable[Any]) -> YamlNode:
    # PyYAML's composer recurses in C, and its constructor lets a repeated key win in silence.
    anchors: dict[str, YamlNode] = {}
    stack: list[tuple[Any, list[YamlNode]]] = [(None, [])]
    written = expanded = 0
    for event in events:
        line = event.start_mark.line + 1
        written += isinstance(event, yaml.NodeEvent)
        if written > MOST_WRITTEN:
            raise LocatedError(line, f"the file is past the limit of {MOST_WRITTEN} values")
        if isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > DEEPEST:
                raise LocatedError(line, f"nesting is past the limit of {DEEPEST} levels")
            stack.append((event, []))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            event, children = stack.pop()
            value = _mapping(children) if isinstance(event, yaml.MappingStartEvent) else children
            node = YamlNode(event.start_mark.line + 1, value, size=1 + sum(child.size for child in children))
        elif isinstance(event, yaml.ScalarEvent):
            node = YamlNode(line, event.value, quoted=bool(event.style), size=1 + len(event.value) // _TEXT_PER_NODE)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise LocatedError(line, f'*{event.anchor} names no anchor; put text that starts with * in "quotes"')
            node = anchors[str(event.anchor)]
        else:
            continue
        # A running total refuses the file before any merge has copied that much.
        expanded += 1 if isinstance(event, yaml.CollectionStartEvent) else node.size
        if expanded > MOST_NODES:
            raise LocatedError(line, f"with its aliases expanded, the file is past the limit of {MOST_NODES} values")
        if event.anchor:
            anchors[event.anchor] = node
        stack[-1][1].append(node)
    documents = [document for document in stack[0][1] if not document.is_null]
    pairs = [(YamlNode(node.line, name), node) for d in documents for name, node in d.fields("a schema file").items()]
    return YamlNode(1, _mapping([node for pair in pairs for node in pair]))


def _mapping(children: list[YamlNode]) -> dict[str, YamlNode]:
    """Make a mapping of alternating keys and values, and apply its `<<` merges.

    The keys keep the order in which they are written. One that overrides a merged key takes that key's place.
    """
    merged: dict[str, YamlNode] = {}
    own: dict[str, YamlNode] = {}
    order: list[tuple[str, bool]] = []  # each key, and whether a merge brought it
    for key, value in zip(children[::2], children[1::2]):
        name = key.text("a key")
        if name == "<<":
            for source in value.items():
                fresh = {k: node for k, node in source.fields("what << merges").items() if k not in merged}
                merged |= fresh
                order += [(k, True) for k in fresh]
        elif name in own:
            raise key.fail(f"{name!r} is named twice, here and on line {own[name].line}")
        else:
            own[name] = YamlNode(key.line, value.value, value.quoted, value.size)
            order.append((name, False))
    return {name: own.get(name) or merged[name] for name, is_merged in order if is_merged or name not in merged}
