"""An op's Python function, with the signature and docstring that its schema implies."""

import inspect
from collections.abc import Callable
from typing import Any

from opframe.errors import GraphError, SchemaError, ShapeError
from opframe.graph.nodes import Blob
from opframe.runtime import eager
from opframe.schema.attributes import REQUIRED, Attribute
from opframe.schema.declaration import Operand, OpSchema
from opframe.schema.formula import Term
from opframe.schema.inference import complete_attributes, complete_inputs
from opframe.schema.keywords import call_rule

_Parameter = inspect.Parameter


def op_function(schema: OpSchema) -> Callable[..., Any]:
    op, plans, plan_key = schema.name, eager.plans, eager.plan_key

    def function(*inputs: Any, out: Any = None, name: Any = None, stream: Any = None, **attrs: Any) -> Any:
        try:
            prepared = plans.get(plan_key(op, inputs, attrs)) if stream is None else None
        except (TypeError, ValueError):  # an attribute that cannot be hashed; inference says what is wrong with it
            prepared = None
        if prepared is not None:
            return prepared(inputs, out)
        listed = inputs[-1] if schema.inputs[-1].variadic and len(inputs) == len(schema.inputs) else None
        if isinstance(listed, list | tuple) and any(hasattr(item, "shape") for item in listed):
            raise ShapeError(f"{op} takes its tensors one by one, not in a list: write {op}(*tensors)")
        for value in inputs:
            if isinstance(value, Blob):
                if out is not None or stream is not None:
                    raise GraphError(f"{op} takes out= and stream= only on arrays; on blobs it appends to their net")
                return value.net.add(op, inputs, name=name, **attrs)
            if isinstance(value, Term):
                return _inside_rule(schema, inputs, attrs)
        return eager.run(op, inputs, attrs, out, stream)

    function.__name__ = function.__qualname__ = op
    function.__module__ = __package__
    function.__doc__ = docstring(schema)
    function.__signature__ = signature(schema)  # type: ignore[attr-defined]
    return function


def _inside_rule(schema: OpSchema, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    if schema.rules.pointwise is None:
        raise SchemaError(f"a pointwise rule can call only pointwise ops, and {schema.name} is not one")
    return call_rule(
        schema.rules.pointwise, schema, complete_inputs(schema, inputs), complete_attributes(schema, attrs)
    )


def shown_default(attribute: Attribute) -> Any:
    """As a caller would write it."""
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
    return "\n\n".join([schema.doc or schema.name, *blocks])
