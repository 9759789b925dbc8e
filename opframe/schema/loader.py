"""This module turns each op of a YAML file into an `OpSchema`, and reports every fault with its line."""

import ast
import contextlib
import functools
import keyword
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from opframe.errors import Error, SchemaError, suggestion
from opframe.schema import document, window
from opframe.schema.attributes import AXES_DEFAULTS, LIST_KINDS, SCALAR_KINDS, Attribute
from opframe.schema.declaration import Dimension, Operand, OpSchema, WindowNames
from opframe.schema.document import LocatedError, YamlNode
from opframe.schema.expression import Expression, parse_tree
from opframe.schema.lines import Line
from opframe.schema.tensor import DTYPE_GROUPS, DTYPES, DType

_FLAGS = ("view", "collective", "order_changes_meaning", "any_axis_order")
_OP_FIELDS = (
    *("doc", "types", "inputs", "outputs", "ordered", "attrs", "window", "require", "gradient", "inference"),
    *("linear", "flops", "random", "affine", *_FLAGS),
)
_OUTPUT_FIELDS = ("type", "doc", "optional", "variadic")
_INPUT_FIELDS = (*_OUTPUT_FIELDS, "shape_only", "values", "domain")
_ATTRIBUTE_FIELDS = ("type", "default", "optional", "min", "max", "choices", "doc", "of", "binds")
_BOUNDS = ("min", "max", "above", "below")
_RESERVED = ("out", "name", "stream", "ctx", "window")  # keywords of op functions and kernels
_ORDER = Attribute("order", "str", "NCHW", choices=("NCHW", "NHWC"), doc="Channels first or last, at any rank.")


def read_schemas(path: Path | str, text: bytes | None = None) -> list[OpSchema]:
    """Read the ops of a file. If `text` is given, it is read instead, and `path` only names it in messages."""
    op = ""
    try:
        schemas = []
        root = document.read(Path(path)) if text is None else document.parse(text)
        for name, block in root.fields("a schema file").items():
            op = f"{name}: "
            schemas.append(_OpReader(name, block).schema(f"{path}:{block.line}"))
        if not schemas:
            raise SchemaError(f"{path} declares no op")
        return schemas
    except LocatedError as error:
        raise SchemaError(f"{path}:{error.line}: {op}{error}") from None


@contextlib.contextmanager
def _at(node: YamlNode) -> Iterator[None]:
    """Give this node's line to an error that has none yet."""
    try:
        yield
    except LocatedError:
        raise
    except Error as error:
        raise node.fail(str(error)) from None


def _identifier(name: str, node: YamlNode, what: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise node.fail(f"{what} must be a name that Python allows, with no leading _, but is {name!r}")
    return name


def _one_of(node: YamlNode, what: str, known: Collection[str]) -> str:
    if (name := node.text(what)) not in known:
        raise node.fail(f"{what} names {name!r}, which is not known{suggestion(name, known)}")
    return name


@functools.lru_cache(maxsize=256)
def _pattern(text: str) -> tuple[Dimension, ...]:
    if not isinstance(tree := parse_tree(text), ast.List):
        raise SchemaError(f"a shape is written as in T[N, C, *S], but this has {text!r}")
    dimensions = []
    for item in tree.elts:
        inner = item.value if isinstance(item, ast.Starred) else item
        name = inner.id if isinstance(inner, ast.Name) else None
        dimensions.append(Dimension(Expression(inner), inner is not item, name))
    return tuple(dimensions)


def _parse_pattern(text: str, node: YamlNode) -> tuple[Dimension, ...]:
    with _at(node):
        return _pattern(text)


def _number(node: YamlNode, what: str) -> float:
    text = node.text(what)
    for convert in (int, float):
        with contextlib.suppress(ValueError):
            return convert(text.lower().replace(".inf", "inf").replace(".nan", "nan"))
    raise node.fail(f"{what} must be a number, but is {text!r}")


def _attribute_value(kind: str, node: YamlNode, what: str) -> object:
    if kind in LIST_KINDS:
        return [_attribute_value(LIST_KINDS[kind], item, what) for item in node.items()]
    if kind == "bool":
        return node.flag(what)
    return node.text(what) if kind in ("str", "dtype") else _number(node, what)


class _OpReader:
    """Reads the fields of one op. `bound` holds the names of sizes and attributes that its expressions may use."""

    def __init__(self, name: str, node: YamlNode) -> None:
        self.name = _identifier(name, node, "an op's name")
        self.node = node
        self.fields = node.fields("an op", _OP_FIELDS)
        self.binds: dict[str, tuple[Dimension, ...]] = {}
        self.types = {name: self._dtypes(node) for name, node in self["types"].fields("types").items()}
        self.window = self._window()
        self.attrs = self._attributes()
        self.inputs = self._operands("inputs", _INPUT_FIELDS)
        self.outputs = self._operands("outputs", _OUTPUT_FIELDS)
        # These are dicts so that a lookup stays fast in an op with very many operands.
        self.input_names = {operand.name: position for position, operand in enumerate(self.inputs)}
        self.tensor_names = dict.fromkeys(operand.name for operand in (*self.inputs, *self.outputs))
        patterns = [*self.binds.values(), *(operand.pattern or () for operand in self.inputs)]
        self.bound = {d.name for pattern in patterns for d in pattern if d.name} | set(self.attrs)
        if self.window and not any(d.starred and d.name == self.window.input for p in patterns for d in p):
            raise self["window"].fail(
                f"the window's input is {self.window.input}, but nothing binds *{self.window.input}"
            )
        self.bound |= {self.window.kernel, self.window.output} if self.window else set()
        self.decides: dict[str, Expression] = {}
        self.requirements = [item for item in self["require"].items() if not self._declares_size(item)]
        self.bound |= set(self.decides)

    def _declares_size(self, requirement: YamlNode) -> bool:
        """Say whether this requirement declares a size that the op decides, and record that size if so.

        `K <= R` declares K if nothing else binds K and an output may have it. K also becomes an attribute, through
        which a caller can name the new size.
        """
        with _at(requirement):
            tree = parse_tree(requirement.text("a requirement"))
        match tree:
            case ast.Compare(ast.Name(name), [ast.LtE()], [limit]) if name not in {*self.bound, *self.tensor_names}:
                if not any(y.pattern is None or any(d.name == name for d in y.pattern) for y in self.outputs):
                    return False
                if name in self.decides:
                    raise requirement.fail(f"{name} has two bounds; write one, with min")
                with _at(requirement):
                    self.decides[_identifier(name, requirement, "a size")] = bound = Expression(limit)
                self._check_names(bound.names, requirement, f"the bound of {name}, {bound},", self.input_names)
                doc = f"A name for the size that the op's data decide, which is at most {bound}."
                self.attrs[name] = Attribute(name, "size", None, doc=doc)
                return True
        return False

    def __getitem__(self, field: str) -> YamlNode:
        """Give a field of the op. One that is not written is null."""
        return self.fields.get(field) or YamlNode(self.node.line, "")

    def schema(self, source: str) -> OpSchema:
        self._check_operands()
        return OpSchema(
            name=self.name,
            source=source,
            doc=self["doc"].text("doc").strip(),
            types=self.types,
            inputs=self.inputs,
            outputs=self.outputs,
            attrs=self.attrs,
            binds=self.binds,
            ordered=frozenset(_one_of(item, "ordered", self.tensor_names) for item in self["ordered"].items()),
            window=self.window,
            require=tuple(self._expression(item, "a requirement", self.input_names) for item in self.requirements),
            decides=self.decides,
            gradient=self._gradient(),
            inference=None if self["inference"].is_null else self._line(self["inference"], self.input_names),
            linear=self._linear(),
            affine=self._affine(),
            flops=None if self["flops"].is_null else self._expression(self["flops"], "flops", self.tensor_names),
            random=None if self["random"].is_null else _one_of(self["random"], "random", self.input_names),
            **{flag: flag in self.fields and self[flag].flag(flag) for flag in _FLAGS},  # type: ignore[arg-type]
        )

    def _dtypes(self, node: YamlNode) -> tuple[DType, ...]:
        names = [_one_of(item, "a type", [*DTYPE_GROUPS, *DTYPES]) for item in node.items()]
        if not names:
            raise node.fail("a type variable needs at least one dtype")
        return tuple(dict.fromkeys(d for name in names for d in DTYPE_GROUPS.get(name) or [DTYPES[name]]))

    def _window(self) -> WindowNames | None:
        if not (fields := self["window"].fields("window", WindowNames._fields)):
            return None
        if missing := [name for name in WindowNames._fields[:3] if name not in fields]:
            raise self["window"].fail(f"window needs input, kernel and output, but lacks {missing[0]}")
        first, kernel, last = (fields[name].text(name) for name in WindowNames._fields[:3])
        return WindowNames(first, kernel, last, "transposed" in fields and fields["transposed"].flag("transposed"))

    def _attributes(self) -> dict[str, Attribute]:
        added = dict(window.ATTRIBUTES) if self.window else {}
        last = {"order": _ORDER} if self["ordered"].items() else {}
        declared = {}
        for name, node in self["attrs"].fields("attrs").items():
            if name in (*_RESERVED, *added, *last) or (self.window and name in window.ALIASES):
                raise node.fail(f"an attribute cannot be called {name!r}: opframe gives that keyword a meaning")
            with _at(node):
                declared[name] = self._attribute(_identifier(name, node, "an attribute's name"), node)
        return added | declared | last

    def _attribute(self, name: str, node: YamlNode) -> Attribute:
        what = f"the attribute {name}"
        fields = {"type": node} if isinstance(node.value, str) else node.fields(what, _ATTRIBUTE_FIELDS)
        if "type" not in fields:
            raise node.fail(f"{what} needs a type")
        kind = _one_of(fields["type"], f"the type of {name}", [*SCALAR_KINDS, *LIST_KINDS, "string"])
        kind = "str" if kind == "string" else kind
        limits = [_number(fields[end], f"{end} of {name}") if end in fields else None for end in ("min", "max")]
        if kind in ("str", "dtype", "bool") and limits != [None, None]:
            raise node.fail(f"{what} is a {kind}, which has no min or max")
        attribute = Attribute(name, kind, minimum=limits[0], maximum=limits[1])
        if "doc" in fields:
            attribute = replace(attribute, doc=fields["doc"].text("doc").strip())
        if "of" in fields:
            attribute = replace(attribute, of=_one_of(fields["of"], "of", self["inputs"].fields("inputs")))
        if "choices" in fields:
            item = Attribute(name, LIST_KINDS.get(kind, kind))
            choices = [item.convert(_attribute_value(item.kind, c, "a choice")) for c in fields["choices"].items()]
            attribute = replace(attribute, choices=tuple(choices))
        if "binds" in fields:
            if kind not in ("ints", "sizes"):
                raise node.fail(f"{what} binds sizes, so its type must be ints or sizes")
            self.binds[name] = _parse_pattern(f"[{fields['binds'].text('binds')}]", fields["binds"])
        default = fields.get("default")
        if default is None or default.is_null:
            optional = default is not None or ("optional" in fields and fields["optional"].flag("optional"))
            return replace(attribute, default=None) if optional else attribute
        if kind == "axes" and default.value in AXES_DEFAULTS:
            return replace(attribute, default=default.value)
        return replace(attribute, default=attribute.convert(_attribute_value(kind, default, f"the default of {name}")))

    def _operands(self, side: str, known: tuple[str, ...]) -> tuple[Operand, ...]:
        operands = []
        dtype_attrs = [a.name for a in self.attrs.values() if a.kind == "dtype" and side == "outputs"]
        dtypes = dict.fromkeys([*self.types, *dtype_attrs, *DTYPES])
        for name, node in self[side].fields(side).items():
            what = f"the {side[:-1]} {name}"
            fields = node.fields(what, known) if isinstance(node.value, dict) else {"type": node}
            if "type" not in fields or fields["type"].is_null:
                raise node.fail(f"{what} needs a type, such as T[N, C]")
            text = fields["type"].text(f"the type of {name}").strip()
            dtype, bracket, shape = text.partition("[")
            options: dict[str, Any] = {
                f: fields[f].flag(f) for f in ("optional", "variadic", "shape_only") if f in fields
            }
            for field in {"values", "domain"} & set(fields):
                with _at(fields[field]):
                    options[field] = {k: Expression(v.text(k)) for k, v in fields[field].fields(field, _BOUNDS).items()}
            operands.append(
                Operand(
                    _identifier(name, node, f"the name of an {side[:-1]}"),
                    _one_of(YamlNode(node.line, dtype.strip()), f"the type of {name}", dtypes),
                    _parse_pattern(bracket + shape, fields["type"]) if bracket else None,
                    text,
                    fields["doc"].text("doc").strip() if "doc" in fields else "",
                    **options,
                )
            )
        return tuple(operands)

    def _check_operands(self) -> None:
        if not self.inputs or not self.outputs:
            raise self.node.fail("an op needs at least one input and one output")
        taken = set(self.attrs) | set(_RESERVED)
        input_types = {operand.dtype for operand in self.inputs}
        for side, operands in (("inputs", self.inputs), ("outputs", self.outputs)):
            for operand in operands:
                node = self[side].fields(side)[operand.name]
                # Outputs are never keywords of an op function, so one may be called `out`.
                if operand.name in taken and (side == "inputs" or operand.name not in _RESERVED):
                    raise node.fail(f"{operand.name!r} is named twice, or is a keyword of every op")
                taken.add(operand.name)
                if operand.variadic and operand is not operands[-1]:
                    raise node.fail(f"only the last of the {side} can be variadic")
                if operand.dtype in self.types and operand.dtype not in input_types:
                    raise node.fail(f"{operand.name} has the type {operand.dtype}, which no input binds")
                expressions = [d.expression for d in operand.pattern or ()]
                for expression in (*expressions, *operand.values.values(), *operand.domain.values()):
                    self._check_names(expression.names, node, f"{operand.name}: {operand.text}", self.input_names)
                if side == "inputs" and sum(d.starred for d in operand.pattern or ()) > 2:
                    raise node.fail(f"{operand.name} has more than two starred sizes, which is ambiguous")

    def _check_names(self, names: Iterable[str], node: YamlNode, what: str, *also: Collection[str]) -> None:
        if unknown := sorted(name for name in names if not any(name in known for known in (self.bound, *also))):
            hint = suggestion(unknown[0], sorted(self.bound.union(*also)))
            raise node.fail(f"{what} uses {unknown[0]}, which no input or attribute binds{hint}")

    def _expression(self, node: YamlNode, what: str, tensors: Collection[str]) -> Expression:
        with _at(node):
            expression = Expression(node.text(what))
        self._check_names(expression.names, node, f"{what}, {expression},", tensors)
        return expression

    def _line(self, node: YamlNode, tensors: Collection[str]) -> Line:
        with _at(node):
            line = Line(node.text("a line of op calls"))
        self._check_names(line.names, node, line.text, tensors, self.types)
        return line

    def _gradient(self) -> dict[tuple[str, ...], Line | None] | None:
        node = self["gradient"]
        if node.is_null:
            return None
        if str(node.value).lower() == "none":
            return {(name,): None for name in self.input_names}
        tensors = {*self.tensor_names, *(f"d{operand.name}" for operand in self.outputs)}
        given: set[str] = set()
        lines: dict[tuple[str, ...], Line | None] = {}
        for key, line in node.fields("gradient, unless it is `none`,").items():
            names = tuple(_one_of(YamlNode(line.line, n.strip()), "gradient", self.input_names) for n in key.split(","))
            for name in names:
                if name in given:
                    raise line.fail(f"the gradient of {name} is given twice")
                given.add(name)
            lines[names] = None if str(line.value).lower() == "none" else self._line(line, tensors)
        return lines

    def _affine(self) -> tuple[int, int] | None:
        if not (fields := self["affine"].fields("affine", ("weights", "bias"))):
            return None
        if len(fields) < 2 or len(self.outputs) > 1:
            raise self["affine"].fail("affine names the weights and the bias of an op with one output")
        weights, bias = (_one_of(fields[role], role, self.input_names) for role in ("weights", "bias"))
        return self.input_names[weights], self.input_names[bias]

    def _linear(self) -> tuple[str, ...]:
        node = self["linear"]
        if isinstance(node.value, list):
            return tuple(_one_of(item, "linear", self.input_names) for item in node.items())
        whole = not node.is_null and node.flag("linear, unless it is a list of inputs,")
        return tuple(operand.name for operand in self.inputs if whole and not operand.shape_only)
