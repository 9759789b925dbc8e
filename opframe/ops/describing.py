"""This module puts a schema into words, for an op's docstring, the commands and the op reference."""

import inspect

from opframe.schema.attributes import REQUIRED, Attribute
from opframe.schema.declaration import Operand, OpSchema

_Parameter = inspect.Parameter


def shown_default(attribute: Attribute) -> object:
    """Give an attribute's default as a caller would write it: 1 for `(1,)`, and `None` for "all" axes."""
    default = attribute.default
    if attribute.kind == "axes" and isinstance(default, str):
        return None
    return default[0] if isinstance(default, tuple) and len(default) == 1 else default


def signature(schema: OpSchema) -> inspect.Signature:
    parameters = []
    for position, operand in enumerate(schema.inputs):
        kind = _Parameter.VAR_POSITIONAL if operand.variadic else _Parameter.POSITIONAL_ONLY
        may_omit = all(later.optional for later in schema.inputs[position:]) and not operand.variadic
        parameters.append(_Parameter(operand.name, kind, default=None if may_omit else _Parameter.empty))
    for name, attribute in schema.attrs.items():
        default = _Parameter.empty if attribute.default is REQUIRED else shown_default(attribute)
        parameters.append(_Parameter(name, _Parameter.KEYWORD_ONLY, default=default))
    extras = [_Parameter(name, _Parameter.KEYWORD_ONLY, default=None) for name in ("out", "name", "stream")]
    return inspect.Signature(parameters + extras)


def describe_operand(operand: Operand) -> str:
    flags = [flag.replace("_", " ") for flag in ("optional", "variadic", "shape_only") if getattr(operand, flag)]
    bounds = [f"{end} {bound}" for end, bound in operand.values.items()]
    return ", ".join([operand.text, *flags, *bounds]) + (f". {operand.doc}" if operand.doc else "")


def describe_attribute(attribute: Attribute) -> str:
    default = attribute.default if isinstance(attribute.default, str) else shown_default(attribute)
    facts = [
        attribute.kind,
        "required" if default is REQUIRED else "optional" if default is None else f"default {default}",
    ]
    facts += [f"one of {', '.join(map(str, attribute.choices))}"] if attribute.choices else []
    facts += [f"{end} {v}" for end, v in (("min", attribute.minimum), ("max", attribute.maximum)) if v is not None]
    return ", ".join(facts) + (f". {attribute.doc}" if attribute.doc else "")


def docstring(schema: OpSchema) -> str:
    sections = {
        "Inputs": [f"{operand.name}: {describe_operand(operand)}" for operand in schema.inputs],
        "Attributes": [f"{name}: {describe_attribute(attribute)}" for name, attribute in schema.attrs.items()],
        "Outputs": [f"{operand.name}: {describe_operand(operand)}" for operand in schema.outputs],
        "Types": [f"{name}: {', '.join(dtype.name for dtype in dtypes)}" for name, dtypes in schema.types.items()],
        "Requires": list(map(str, schema.require)),
    }
    blocks = [f"{title}:\n" + "\n".join(f"    {line}" for line in lines) for title, lines in sections.items() if lines]
    shapeless = [operand.name for operand in schema.outputs if operand.pattern is None]
    if schema.rules.indexed and shapeless and not schema.rules.shape:
        blocks.append(f"Its indexed rule gives the shape of {', '.join(shapeless)}.")
    return "\n\n".join([schema.doc or schema.name, *blocks])


def call_text(schema: OpSchema) -> str:
    """Give the call as text, such as `Softmax(X, *, axis=-1)`, without the keywords that every op has."""
    whole = signature(schema)
    own = whole.replace(parameters=list(whole.parameters.values())[: len(schema.inputs) + len(schema.attrs)])
    return f"{schema.name}{own}".replace(", /", "")


def gradient_kind(schema: OpSchema) -> str:
    lines = schema.gradient or {}
    if schema.rules.gradient:
        return "written"
    if _unwritten(schema):
        if schema.rules.composition or schema.has_loop:
            return "derived"
        return "partly written" if any(lines.values()) else "not written"
    return "written" if any(lines.values()) else "none"


def facts(schema: OpSchema) -> dict[str, list[str]]:
    """Give what is known about an op beyond its signature, as lines under titles such as "Gradient"."""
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
            *(["defined by an indexed rule"] if schema.rules.indexed else []),
            *([f"random, by {schema.random}"] if schema.random else []),
            *flags,
        ],
    }
    return {title: lines for title, lines in sections.items() if lines}


def _unwritten(schema: OpSchema) -> list[str]:
    """Give the inputs that can be floats but have no gradient line."""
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
        source = "its rule" if schema.has_loop else "its composition" if schema.rules.composition else None
        lines.append(f"{', '.join(rest)}: " + (f"derived from {source}" if source else "not written"))
    return lines
