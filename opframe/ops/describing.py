"""A schema in words, beyond its docstring: for `opframe show`, `opframe list` and the op reference."""

from opframe.ops.functions import signature
from opframe.schema.declaration import OpSchema


def call_text(schema: OpSchema) -> str:
    """Without the keywords that every op has."""
    whole = signature(schema)
    own = whole.replace(parameters=list(whole.parameters.values())[: len(schema.inputs) + len(schema.attrs)])
    return f"{schema.name}{own}".replace(", /", "")


def gradient_kind(schema: OpSchema) -> str:
    lines = schema.gradient or {}
    if schema.rules.gradient:
        return "written"
    if _unwritten(schema):
        if schema.rules.composition or schema.rules.pointwise:
            return "derived"
        return "partly written" if any(lines.values()) else "not written"
    return "written" if any(lines.values()) else "none"


def facts(schema: OpSchema) -> dict[str, list[str]]:
    """Lines by title."""
    flags = [
        flag.replace("_", " ") for flag in ("view", "collective", "order_changes_meaning") if getattr(schema, flag)
    ]
    ordered = [operand.name for operand in (*schema.inputs, *schema.outputs) if operand.name in schema.ordered]
    sections = {
        "Gradient": _gradient_lines(schema),
        "At inference": [schema.inference.text] if schema.inference else [],
        "FLOPs": [str(schema.flops)] if schema.flops else [],
        "Properties": [
            *([f"order applies to {', '.join(ordered)}"] if ordered else []),
            *([f"linear in {', '.join(schema.linear)}"] if schema.linear else []),
            *(["pointwise, and its inputs broadcast"] if schema.rules.pointwise else []),
            *([f"random, by {schema.random}"] if schema.random else []),
            *flags,
        ],
    }
    return {title: lines for title, lines in sections.items() if lines}


def _unwritten(schema: OpSchema) -> list[str]:
    """The inputs that can be floats and have no line."""
    written = {name for names in schema.gradient or () for name in names}
    return [
        operand.name
        for operand in schema.inputs
        if operand.name not in written and not operand.shape_only
        if any(str(dtype).startswith("float") for dtype in schema.types.get(operand.dtype, [operand.dtype]))
    ]


def _gradient_lines(schema: OpSchema) -> list[str]:
    if schema.rules.gradient:
        return ["by a gradient maker"]
    if gradient_kind(schema) == "none":
        return ["none"]
    lines = [f"{', '.join(names)}: {line.text if line else 'none'}" for names, line in (schema.gradient or {}).items()]
    if rest := _unwritten(schema):
        source = "its composition" if schema.rules.composition else "its rule" if schema.rules.pointwise else None
        lines.append(f"{', '.join(rest)}: " + (f"derived from {source}" if source else "not written"))
    return lines
