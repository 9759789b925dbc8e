"""This module reads the signature of a rule or a kernel, which is given only the attributes that it names."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opframe.errors import SchemaError, suggestion
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema

_Parameter = inspect.Parameter


def check_function(function: object, schema: OpSchema, role: str) -> None:
    if not callable(function) or type(function).__hash__ is None:  # caches have the function as their key
        raise SchemaError(f"{schema.name}: a {role} must be a function, but is {function!r:.80}")


def keywords_of(
    function: Callable[..., object], schema: OpSchema, role: str, arrays: int | None, extra: Sequence[str] = ()
) -> tuple[str, ...]:
    """Give the keywords to pass to `function`, and refuse a signature that does not fit the op.

    `arrays` is the number of positional arguments, or `None` for any number. `extra` lists keywords that are on offer
    besides the attributes, such as `ctx`. `role` is what an error calls the function.
    """
    check_function(function, schema, role)
    return _read_keywords(function, schema, role, arrays, extra)


@functools.lru_cache(maxsize=4096)
def _read_keywords(
    function: Callable[..., object], schema: OpSchema, role: str, arrays: int | None, extra: Sequence[str]
) -> tuple[str, ...]:
    offered = [*schema.attrs, *(["window"] if schema.window else []), *extra]
    try:
        parameters = list(inspect.signature(getattr(function, "py_func", function)).parameters.values())
    except ValueError:
        raise SchemaError(f"{schema.name}: its {role}, {function!r:.80}, has no signature; wrap it in a def") from None
    kinds = {parameter.kind for parameter in parameters}
    positional = [p for p in parameters if p.kind in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)]
    named = [p for p in parameters if p.kind is _Parameter.KEYWORD_ONLY]
    if arrays is not None and _Parameter.VAR_POSITIONAL not in kinds:
        if len(positional) < arrays or any(p.name in offered for p in positional[:arrays]):
            operands = [*schema.inputs, *schema.outputs][:arrays]
            raise SchemaError(
                f"{schema.name}: its {role} is called with ({', '.join(operand.name for operand in operands)}), "
                f"but takes ({', '.join(p.name for p in positional)})"
            )
        named = positional[arrays:] + named
    for parameter in named:
        if parameter.name not in offered and parameter.default is _Parameter.empty:
            hint = suggestion(parameter.name, offered)
            raise SchemaError(f"{schema.name}: its {role} takes {parameter.name!r}, which is not an attribute{hint}")
    wanted = [parameter.name for parameter in named if parameter.name in offered]
    return tuple(dict.fromkeys([*wanted, *(schema.attrs if _Parameter.VAR_KEYWORD in kinds else ())]))


def rule_keywords(function: Callable[..., object], schema: OpSchema, role: str = "rule") -> tuple[str, ...]:
    """Give the keywords of a function whose positional arguments are the op's inputs."""
    return keywords_of(function, schema, role, None if schema.inputs[-1].variadic else len(schema.inputs))


def call_rule(function: Callable[..., Any], schema: OpSchema, inputs: Sequence[object], offered: Attrs) -> Any:
    return function(*inputs, **{name: offered[name] for name in rule_keywords(function, schema)})


def sees_channels_first(function: Callable[..., object], schema: OpSchema, attrs: Attrs) -> bool:
    """Whether an NHWC call must be transposed for this rule, because it does not take `order`."""
    return attrs.get("order") == "NHWC" and bool(schema.ordered) and "order" not in rule_keywords(function, schema)
