"""Write the op reference and the type stub of `opframe.ops` from the built-in schemas."""

import argparse
import inspect
import re
import sys
from pathlib import Path

from opframe.ops.describing import call_text, describe_attribute, describe_operand, facts, signature
from opframe.schema import catalog
from opframe.schema.attributes import LIST_KINDS, Attribute
from opframe.schema.declaration import Operand, OpSchema
from opframe.schema.tensor import DTYPE_GROUPS, DType

ROOT = Path(__file__).resolve().parents[1]

GENERATED = "<!-- Generated from ops.yaml by scripts/generate_docs.py. -->"

REFERENCE_HEAD = f"""\
# Op reference

{GENERATED}

Call an op as `opframe.ops.Name(*inputs, **attributes)`. On arrays it runs at once, and also takes `out=` and, on
CUDA, `stream=`. On blobs it appends itself to their net, and also takes `name=`. Shapes are written channels first;
[schemas.md](schemas.md) explains the notation and the groups of dtypes. `opframe show Name` adds an op's kernels.
"""

STUB_HEAD = """\
# Generated from ops.yaml by scripts/generate_docs.py.
# fmt: off
# ruff: noqa: E501
# A call gives blobs if any input is a blob, so results are typed Any.

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from opframe.errors import SchemaError
from opframe.ops.control import If as If
from opframe.ops.control import Loop as Loop
from opframe.ops.control import Scan as Scan
from opframe.schema.size import Size

_Size: TypeAlias = int | str | Size
_Name: TypeAlias = str | Sequence[str] | None

class UnknownOp(SchemaError, AttributeError): ...

def __getattr__(name: str) -> Any: ...
"""

_ANNOTATIONS = {"axis": "int", "size": "_Size", "dtype": "DTypeLike"}
_WINDOW_SPELLINGS = {"kernel": "hw", "stride": "hw", "dilation": "hw", "pad": "tlbr"}


def families() -> dict[str, list[OpSchema]]:
    """The built-in schemas under the headings of ops.yaml."""
    grouped: dict[str, list[OpSchema]] = {}
    members: list[OpSchema] = []
    for line in (ROOT / "ops.yaml").read_text(encoding="utf-8").splitlines():
        if heading := re.fullmatch(r"# -+ (.+?) -+", line):
            members = grouped.setdefault(heading[1], [])
        elif (name := line.partition(":")[0]) in catalog.built_in:
            members.append(catalog.get(name))
    return grouped


def reference() -> dict[Path, str]:
    """A page for each family, and their index. A heading's first sentence is the title, and the rest its remark."""
    pages, index = {}, []
    for heading, schemas in families().items():
        title, _, remark = heading.partition(". ")
        page = f"ops/{title.lower().replace(' ', '_')}.md"
        links = ", ".join(f"[{schema.name}]({page}#{schema.name.lower()})" for schema in schemas)
        index.append(f"| {title} | {links} |")
        head = [f"# {title}\n", f"{GENERATED}\n", f"{remark} [All families](../ops.md).\n".lstrip()]
        pages[ROOT / "docs" / page] = "\n".join([*head, *map(_section, schemas)])
    return pages | {ROOT / "docs/ops.md": "\n".join([REFERENCE_HEAD, "| Family | Ops |", "| --- | --- |", *index, ""])}


def _section(schema: OpSchema) -> str:
    rows = [
        *(("input", operand.name, _operand_cell(operand)) for operand in schema.inputs),
        *(("attribute", name, describe_attribute(attribute)) for name, attribute in schema.attrs.items()),
        *(("output", operand.name, _operand_cell(operand)) for operand in schema.outputs),
        *(("type", name, _dtype_names(dtypes)) for name, dtypes in schema.types.items()),
    ]
    table = [f"| {role} | `{name}` | {text} |".replace("\n", " ") for role, name, text in rows]
    sections = {"Requires": list(map(str, schema.require)), **facts(schema)}
    notes = [f"- {title}: {'; '.join(map(_code, lines))}" for title, lines in sections.items() if lines]
    head = [f"## {schema.name}", "", f"`{call_text(schema)}`", "", schema.doc, ""]
    return "\n".join([*head, "| Role | Name | Description |", "| --- | --- | --- |", *table, "", *notes, ""])


def _code(line: str) -> str:
    return f"`{line}`" if re.search(r"[(*%<>=]", line) else line


def _operand_cell(operand: Operand) -> str:
    return describe_operand(operand).replace(operand.text, f"`{operand.text}`", 1)


def _dtype_names(dtypes: tuple[DType, ...]) -> str:
    left, names = list(dtypes), []
    for group in ("any", "number", "float", "int", "half"):
        if set(DTYPE_GROUPS[group]) <= set(left):
            names.append(group)
            left = [dtype for dtype in left if dtype not in DTYPE_GROUPS[group]]
    return ", ".join([*names, *(dtype.name for dtype in left)])


def stub() -> str:
    return STUB_HEAD + "".join(_stub_function(schema) for schemas in families().values() for schema in schemas)


def _stub_function(schema: OpSchema) -> str:
    parameters = signature(schema).parameters
    inputs = [
        f"{operand.name}: Any" + ("" if parameters[operand.name].default is inspect.Parameter.empty else " = None")
        for operand in schema.inputs
        if not operand.variadic
    ]
    star = f"*{schema.inputs[-1].name}: Any" if schema.inputs[-1].variadic else "*"
    attrs = [_stub_attribute(attribute, parameters[name].default) for name, attribute in schema.attrs.items()]
    for name, axes in _WINDOW_SPELLINGS.items() if schema.window else ():
        attrs += [f"{name}s: int | Sequence[int] = ...", *(f"{name}_{axis}: int = ..." for axis in axes)]
    common = ["out: Any = None", "name: _Name = None", "stream: Any = None"]
    listed = ", ".join([*inputs, *["/"] * bool(inputs), star, *attrs, *common])
    items = "Any, ..." if schema.outputs[-1].variadic else ", ".join(["Any"] * len(schema.outputs))
    doc = " ".join(schema.doc.replace("\\", "\\\\").replace('"', '\\"').split())
    return (
        f'\ndef {schema.name}({listed}) -> {f"tuple[{items}]" if schema.returns_tuple else "Any"}:\n    """{doc}"""\n'
    )


def _stub_attribute(attribute: Attribute, default: object) -> str:
    kind = LIST_KINDS.get(attribute.kind, attribute.kind)
    item = _ANNOTATIONS.get(kind, kind)
    if kind == "str" and attribute.choices:
        item = f"Literal[{', '.join(map(repr, attribute.choices))}] | str"
    annotation = f"{item} | Sequence[{item}]" if attribute.kind in LIST_KINDS else item
    if default is inspect.Parameter.empty:
        return f"{attribute.name}: {annotation}"
    if default is None:
        return f"{attribute.name}: {annotation} | None = None"
    return f"{attribute.name}: {annotation} = {'...' if re.search('inf|nan', repr(default)) else repr(default)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    checking = parser.parse_args().check
    stale = []
    for path, text in {**reference(), ROOT / "opframe/ops/__init__.pyi": stub()}.items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            stale.append(str(path.relative_to(ROOT)))
            if not checking:
                path.write_text(text, encoding="utf-8")
    if stale:
        print(f"{'Stale' if checking else 'Wrote'}: {', '.join(stale)}" + "; run scripts/generate_docs.py" * checking)
    return int(checking and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
