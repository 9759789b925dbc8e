"""The decorators that give a declared op its Python rules. Each rule gets the attributes that it names."""

from collections.abc import Callable
from typing import Any, TypeVar

from opframe.errors import SchemaError, ShapeError
from opframe.graph.expansion import compose
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, names_of
from opframe.graph.rewriting import placeholder
from opframe.loops.rules import indexed_loop, loop_types
from opframe.runtime import registry
from opframe.runtime.devices import DEVICES
from opframe.runtime.registry import Kernel
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed
from opframe.schema.keywords import rule_keywords

F = TypeVar("F", bound=Callable[..., Any])

# By an op's key: the rules, by slot, and the kernels that it had when it was declared again.
_inherited: dict[str, tuple[dict[str, Any], list[Kernel]]] = {}


def declare(text: str) -> list[str]:
    """Declare the ops of some YAML, which may be indented, and give their names.

    An op that is declared again keeps its rules and kernels until it gets a pointwise rule, an indexed rule or a
    composition. Then all that it had before goes, so that a notebook's cell means what it says now.
    """
    names = catalog.load_text(text)
    for schema in map(catalog.get, names):
        kernels = [kernel for device in DEVICES for kernel in registry.registered(schema.key, device)]
        _inherited[schema.key] = dict(vars(schema.rules)), kernels
    return names


def _start_afresh(schema: OpSchema) -> None:
    rules, kernels = _inherited.pop(schema.key, ({}, []))
    vars(schema.rules).update({slot: None for slot, rule in rules.items() if getattr(schema.rules, slot) is rule})
    for device in DEVICES if kernels else ():
        registry.unregister(schema.key, device, kernels)


def _registrar(op: str, slot: str, role: str, **others: Callable[..., Any] | None) -> Callable[[F], F]:
    schema = catalog.get(op)

    def register(rule: F) -> F:
        rule_keywords(rule, schema, role)
        if slot in ("pointwise", "indexed", "composition"):
            _start_afresh(schema)
        elif schema.key in _inherited:
            _inherited[schema.key][0].pop(slot, None)
        vars(schema.rules).update({slot: rule, **others})
        if slot == "composition" and not schema.rules.shape and any(y.pattern is None for y in schema.outputs):
            schema.rules.shape = _shapes_by_composing(schema.key)
        catalog.changed()
        return rule

    return register


def reference(op: str) -> Callable[[F], F]:
    """Register `f(*arrays, **attrs)`: plain NumPy that returns the outputs, channels first unless it takes `order`.

    The battery holds every kernel to it, and the op runs on it where the CPU has no kernel.
    """
    return _registrar(op, "reference", "reference")


def shape_rule(op: str) -> Callable[[F], F]:
    """Register `f(*types, **attrs)`, which gives an `of.TensorType` for each output or raises `of.ShapeError`."""
    return _registrar(op, "shape", "shape rule")


def elementwise(op: str) -> Callable[[F], F]:
    """Register a scalar rule `f(*scalars, **attrs)`, written with NumPy's operators and functions.

    It is the op's reference, its kernel on every device, its part in fused loops and, unless the schema
    gives one, its gradient. Inputs broadcast, and several outputs come as a tuple. Use `np.where` in place of `if`.
    """
    schema = catalog.get(op)
    if schema.is_variadic or any(operand.shape_only for operand in schema.inputs):
        raise SchemaError(f"{op}: a pointwise op has no variadic or shape-only input or output")
    return _registrar(op, "pointwise", "pointwise rule", indexed=None, loop=None, types=None)


def indexed(op: str) -> Callable[[F], F]:
    """Register `f(*tensors, **attrs)`, which says what each element of the outputs is. See `of.indices`.

    It is the op's kernel on every device and, where nothing else gives them, its reference, the shapes of its
    outputs and its gradients of any order. It sees channels first unless it takes `order`.
    """
    # A built-in op has its shapes declared, so building a net need not trace its rule.
    types = None if catalog.get(op).is_built_in else loop_types
    return _registrar(op, "indexed", "indexed rule", pointwise=None, loop=indexed_loop, types=types)


def composition(op: str) -> Callable[[F], F]:
    """Register `f(*blobs, **attrs)`, which decomposes the op into others where it lacks a kernel or a gradient.

    It also gives the shapes of the outputs, if neither the schema nor a shape rule does.
    """
    return _registrar(op, "composition", "composition")


def _shapes_by_composing(key: str) -> Callable[..., Any]:
    def rule(*types: Any, window: Any = None, **attrs: Any) -> Any:
        schema = catalog.by_key(key)
        net = Net(schema.name)
        try:
            outputs = compose(schema, Typed(types, attrs=attrs, window=window), *(placeholder(net, t) for t in types))
        except ShapeError as error:
            raise ShapeError(str(error).partition("\n")[0]) from None
        if any(name in net._decided for blob in outputs if isinstance(blob, Blob) for name in names_of(blob)):
            raise SchemaError(
                f"{schema.source}: {schema.name}: a size of its result depends on data, so its schema must declare "
                "it, as in `Y: T[K]` with `require: K <= N`"
            )
        return [getattr(blob, "type", blob) for blob in outputs]

    return rule


def cases(op: str) -> Callable[[F], F]:
    """Register `f(rng)`, which gives the battery one valid call, `(inputs, attrs)`, that the schema cannot generate.

    An input is an array, a shape (the battery then picks the dtype and the values) or `None`.
    """
    schema = catalog.get(op)

    def register(generate: F) -> F:
        schema.rules.cases = generate
        return generate

    return register
