"""The decorators that register a declared op's Python functions, its *rules*. docs/schemas.md describes each."""

from collections.abc import Callable
from typing import TypeVar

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
from opframe.schema.keywords import check_function, rule_keywords
from opframe.schema.tensor import TensorType
from opframe.schema.window import Window

F = TypeVar("F", bound=Callable[..., object])

# For each op that was declared again, this holds the fields of its `Rules` and its kernels at that moment.
_inherited: dict[str, tuple[dict[str, object], list[Kernel]]] = {}


def declare(text: str) -> list[str]:
    """Declare the ops of some YAML, which may be indented, and give their names.

    An op that is declared again keeps its rules and kernels until it gets a pointwise rule, an indexed rule or a
    composition. It then loses all that it had before, so that an edited notebook cell leaves nothing stale behind.
    """
    names = catalog.load_text(text)
    for schema in map(catalog.get, names):
        kernels = [kernel for device in DEVICES for kernel in registry.registered(schema.key, device)]
        _inherited[schema.key] = dict(vars(schema.rules)), kernels
    return names


def _start_afresh(schema: OpSchema) -> None:
    """Remove the rules and kernels that an op has kept from before it was last declared."""
    rules, kernels = _inherited.pop(schema.key, ({}, []))
    vars(schema.rules).update({slot: None for slot, rule in rules.items() if getattr(schema.rules, slot) is rule})
    for device in DEVICES if kernels else ():
        registry.unregister(schema.key, device, kernels)


def _registrar(op: str, slot: str, role: str, **others: Callable[..., object] | None) -> Callable[[F], F]:
    """Make a decorator that stores a rule in the field `slot` of the op's `Rules`, and also sets `others` there."""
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

    The battery compares every kernel with it. It also runs the op on the CPU when there is no kernel.
    """
    return _registrar(op, "reference", "reference")


def shape_rule(op: str) -> Callable[[F], F]:
    """Register `f(*types, **attrs)`, which gives an `of.TensorType` for each output or raises `of.ShapeError`."""
    return _registrar(op, "shape", "shape rule")


def elementwise(op: str) -> Callable[[F], F]:
    """Register a scalar rule `f(*scalars, **attrs)`, written with NumPy's operators and functions.

    opframe derives the op's reference, its kernel on every device and, unless the schema gives one, its gradient.
    Inputs broadcast, and several outputs are returned as a tuple. Use `np.where` in place of `if`.
    """
    schema = catalog.get(op)
    if schema.is_variadic or schema.has_shape_only_input:
        raise SchemaError(f"{op}: a pointwise op has no variadic or shape-only input or output")
    return _registrar(op, "pointwise", "pointwise rule", indexed=None, loop=None, types=None)


def indexed(op: str) -> Callable[[F], F]:
    """Register `f(*tensors, **attrs)`, which says what each element of the outputs is. See `of.indices`.

    opframe derives the op's kernel on every device and, where nothing else gives them, its reference, the shapes of
    its outputs and its gradients of any order. It sees channels first unless it takes `order`.
    """
    # A built-in op has its shapes declared, so building a net need not trace its rule.
    types = None if catalog.get(op).is_built_in else loop_types
    return _registrar(op, "indexed", "indexed rule", pointwise=None, loop=indexed_loop, types=types)


def composition(op: str) -> Callable[[F], F]:
    """Register `f(*blobs, **attrs)`, which decomposes the op into others where it lacks a kernel or a gradient.

    It also gives the shapes of the outputs, if neither the schema nor a shape rule does.
    """
    return _registrar(op, "composition", "composition")


def _shapes_by_composing(key: str) -> Callable[..., object]:
    """Make a shape rule that builds the op's composition in a scratch net, and reads the types of its results."""

    def rule(*types: TensorType | None, window: Window | None = None, **attrs: object) -> list[object]:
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
    """Register `f(rng)`, which gives the battery one valid call as `(inputs, attrs)`.

    An op needs this if the battery cannot draw valid calls from its schema alone.
    An input is an array, a shape (the battery then picks the dtype and the values) or `None`.
    """
    schema = catalog.get(op)

    def register(generate: F) -> F:
        check_function(generate, schema, "generator of cases")
        schema.rules.cases = generate
        return generate

    return register
