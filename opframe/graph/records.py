"""Converting a net to the JSON records and the tensors of the saved format, and back.

Reading trusts nothing. It builds the net as a user would, so each op is checked again. docs/formats.md has the fields.
"""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np

from opframe.errors import FormatError, SchemaError, ShapeError, suggestion
from opframe.graph.binding import unbound_names
from opframe.graph.control import DEEPEST_NESTING, SCHEMAS, Body, bodies_of
from opframe.graph.core import NetCore, NetT
from opframe.graph.nodes import Blob, Op
from opframe.graph.state import Param, Stored
from opframe.loops.gradients import Derivative, gradient_schema, lineage
from opframe.schema import catalog, installed
from opframe.schema.attributes import Attribute
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.size import Size, names_in
from opframe.schema.tensor import DTYPES, Array, DType, TensorType, is_float, shapes_differ

T = TypeVar("T")
Record: TypeAlias = dict[str, object]  # a JSON object, which may hold anything until `_field` has checked it

_NOT_FINITE = ("nan", "inf", "-inf")  # JSON has no numbers for them
_ELEMENTS = Attribute("sizes", "sizes")


def to_records(net: NetCore) -> tuple[Record, dict[str, Array]]:
    """Give the record of the graph, and the tensors to which it refers by their keys."""
    tensors: dict[str, Array] = {}
    return _graph_of(net, tensors), tensors


def _graph_of(net: NetCore, tensors: dict[str, Array]) -> Record:
    params = Param.read(net.params._cells.values())

    def attribute(value: object) -> object:
        return (
            {"names": [*value.names], **_graph_of(value.net, tensors)} if isinstance(value, Body) else _to_json(value)
        )

    def stored(blob: Blob, value: Stored) -> Record:
        key = blob.name if blob.name.isprintable() and blob.name != "__metadata__" else ascii(blob.name)
        while key in tensors or (key != blob.name and key in net._blobs):
            key += "_"
        array = np.asarray(value.on_host(), order="C")
        tensors[key] = array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array
        return {"dtype": blob.dtype.name, "tensor": key}

    def record(node: Blob | Op) -> Record:
        if isinstance(node, Op):
            declared, steps = lineage(node._schema)
            derivatives = [dict(zip(step._fields, map(_to_json, step))) for step in steps]
            return {
                "kind": "op",
                "type": declared.name,
                "plugin": not declared.is_built_in,
                **({"derivatives": derivatives} if derivatives else {}),
                "inputs": [None if blob is None else blob.name for blob in node.inputs],
                "outputs": [blob.name for blob in node.outputs],
                "attrs": {name: attribute(value) for name, value in node.attrs.items() if value is not None},
                "origin": node.origin,
            }
        held = node._held
        if isinstance(held, Param):
            return {"kind": "param", "name": node.name, **stored(node, params[held]), "trainable": held.trainable}
        if isinstance(held, Stored):
            return {"kind": "constant", "name": node.name, **stored(node, held)}
        typed = {"name": node.name, "dtype": node.dtype.name, "shape": _to_json(node.shape)}
        return {"kind": "input", **typed} if held is None else {"kind": "sizes", **typed, "sizes": _to_json(held)}

    return {
        "name": str(net.name),
        "nodes": [record(node) for node in _in_order(net)],
        "outputs": {name: blob.name for name, blob in net._outputs.items()},
        "updates": {param.name: value.name for param, value in net._updates.items()},
        "gradients": {gradient.name: param.name for gradient, param in net._gradients.items()},
    }


def _in_order(net: NetCore) -> Iterator[Blob | Op]:
    """List the sources and the ops in the order of `net.blobs`, except that each op comes after its inputs."""
    seen: set[Blob] = set()
    ops = iter(net._ops)
    for blob in net._blobs.values():
        while blob._op is not None and blob not in seen:
            op = next(ops)
            yield from (source for source in dict.fromkeys(op.inputs) if source is not None and source not in seen)
            seen.update(op.inputs, op.outputs)
            yield op
        if blob not in seen:
            seen.add(blob)
            yield blob


def _to_json(value: object) -> object:
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, Size):
        # Parsing it now refuses to write what could not be read.
        if not set(names_in(Size(str(value)))) <= set(names_in(value)):
            raise FormatError(f"the size {value} has a name that is not an identifier")
        return str(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def from_records(net: NetT, graph: object, take: Callable[[str], Array], depth: int = 0) -> NetT:
    """Fill an empty net. `take(key)` gives a tensor of the file, which the net then owns."""
    net.name = _field(graph, "name", str)
    nodes = _field(graph, "nodes", list)

    def read_body(record: object) -> Body:
        names = _field(record, "names", list)
        if depth >= DEEPEST_NESTING:
            raise FormatError(f"bodies are nested past the limit of {DEEPEST_NESTING} levels")
        if not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise FormatError(f"a body has size names that are not text, or are not identifiers: {names!r:.200}")
        return _checked(Body(from_records(net._empty_like(), record, take, depth + 1), tuple(names)))

    schemas = _schemas_of(nodes)
    for node in nodes:
        if node["kind"] == "op":
            _add_op(net, node, schemas[node["type"], node["plugin"]], read_body)
        else:
            _add_source(net, node, take)
    for name, blob in _field(graph, "outputs", dict).items():
        net.output(name, _blob(net, blob))
    for param, value in _field(graph, "updates", dict).items():
        net.update(_blob(net, param), _blob(net, value))
    for gradient, param in _field(graph, "gradients", dict).items():
        source, blob = _blob(net, param), _blob(net, gradient)
        if param not in net.params or blob.dtype != source.dtype or shapes_differ(blob.shape, source.shape):
            raise FormatError(f"{blob!r:.200} cannot be the gradient of a param {source!r:.200}")
        net._gradients[blob] = source
    return net


def _checked(body: Body) -> Body:
    """Refuse a body that has params, or two values for one size. Its op's shape rule checks its types."""
    net, names = body.net, body.names
    if net.params or net._updates:
        raise FormatError(f"the body {net.name!r:.80} has params of its own, where it must take them as inputs")
    if len(set(names)) < len(names) or not net._decided.keys().isdisjoint(names):
        raise FormatError(f"the body {net.name!r:.80} gives a size two values, among {names!r:.200}")
    return body


def _check_sizes_have_values(op: Op) -> None:
    """Refuse an op if a run could not work out some size in its bodies.

    Such a size must be given by the op, be decided inside the body, or be an axis of one of the states.
    """
    if any(isinstance(size, int) for name in op._schema.decides for size in as_tuple(op.attrs[name])):
        raise FormatError(f"{op.type} needs a name for each size that it decides, but has a number")
    first = int(op.type == "Loop")
    for role, body in bodies_of(op).items():
        states = body.takes[first : first + op.attrs.get("states", 0)]
        own = {str(size) for state in states for size in state.shape if str(size).isidentifier()}
        others = [size for tensor in body.takes for size in tensor.shape if not body.is_outer(size)]
        unknown = {*map(str, others), *unbound_names(body.net)}.difference(body.names, own)
        if unknown:
            raise FormatError(f"nothing gives a value to the size {min(unknown):.80} in {op.type}'s {role}")


def _schemas_of(nodes: list[object]) -> dict[tuple[str, bool], OpSchema]:
    """Find each op's schema by its `type` and `plugin`. A plugin's op and a built-in never stand in for each other."""
    ops = [node for node in nodes if _field(node, "kind", str) == "op"]
    used = sorted({(_field(op, "type", str), _field(op, "plugin", bool)) for op in ops})
    found = {
        (name, is_plugin): schema
        for name, is_plugin in used
        if (schema := catalog.find_plugin(name) if is_plugin else catalog.built_in.get(name) or SCHEMAS.get(name))
    }
    if missing := ", ".join(name or "''" for name, is_plugin in used if is_plugin and (name, True) not in found):
        advice = "Import the plugin that defines them first, or give it with --plugin"
        problem = f"it uses plugin ops that are not declared: {missing:.2000}. {advice}"
        raise FormatError("\n  ".join([problem, *installed.failures]))
    if missing := ", ".join(name or "''" for name, is_plugin in used if (name, is_plugin) not in found):
        raise FormatError(f"it uses built-in ops that this opframe lacks: {missing:.2000}; upgrade opframe")
    return found


def _field(record: object, name: str, kind: type[T]) -> T:
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise FormatError(f"{name!r} must be a {kind.__name__} in {record!r:.200}")
    return value


def _blob(net: NetCore, name: object) -> Blob:
    if not isinstance(name, str) or name not in net._blobs:
        raise FormatError(f"the blob {name!r:.80} is used before anything makes it")
    return net._blobs[name]


def _add_source(net: NetCore, node: Record, take: Callable[[str], Array]) -> None:
    kind = node["kind"]
    name = net._free(_field(node, "name", str))
    if (dtype := DTYPES.get(_field(node, "dtype", str))) is None:
        raise FormatError(f"{name!r:.80} has the dtype {node['dtype']!r:.80}, which is not supported")
    if kind == "input":
        net.input(name, _field(node, "shape", list), dtype)
    elif kind == "sizes":
        tensor, sizes = TensorType(_field(node, "shape", list), dtype), _ELEMENTS.convert(_field(node, "sizes", list))
        if any(names_in(tensor.shape)) or math.prod(tensor.shape) != len(sizes):
            raise FormatError(f"the constant {name!r:.80} is {tensor}, but has {len(sizes)} elements")
        net._constant(tensor, sizes, name)
    elif kind in ("param", "constant"):
        array = _as_declared(take(_field(node, "tensor", str)), dtype, name)
        tensor = TensorType(array.shape, dtype)
        if kind == "constant":
            net._constant(tensor, Stored(array), name)
        else:
            net._add_param(name, Param(Stored(array), tensor, _field(node, "trainable", bool) and is_float(dtype)))
    else:
        raise FormatError(f"a node has the kind {kind!r:.80}, which is not known")


def _as_declared(array: Array, dtype: DType, name: str) -> Array:
    """Check a tensor of the file against its node's dtype. A complex one is stored as pairs of real numbers."""
    if dtype.kind == "c" and array.shape[-1:] == (2,) and array.dtype == np.finfo(dtype).dtype:
        array = array.view(dtype)[..., 0]
    if array.dtype != dtype:
        raise FormatError(f"{name!r:.80} is {dtype.name}, but its tensor is {array.dtype.name}{list(array.shape)}")
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise FormatError(f"{name!r:.80} is bool, but holds a byte that is neither 0 nor 1")
    return np.require(array, requirements=["C", "A"])


def _gradient_of(schema: OpSchema, step: object, most_inputs: int) -> OpSchema:
    count, seeded, wanted = _field(step, "inputs", int), _field(step, "seeded", list), _field(step, "wanted", list)
    are_numbers = all(type(number) is int for number in (count, *seeded, *wanted))
    if not are_numbers or count + len(seeded) > most_inputs:
        raise FormatError(f"{step!r:.200} does not describe a gradient of {schema.name}")
    try:
        return gradient_schema(schema, Derivative(count, tuple(seeded), tuple(wanted)))
    except SchemaError as error:
        raise FormatError(f"{error!s:.2000}") from None


def _add_op(net: NetCore, node: Record, schema: OpSchema, read_body: Callable[[object], Body]) -> None:
    for step in _field(node, "derivatives", list) if "derivatives" in node else ():
        schema = _gradient_of(schema, step, len(_field(node, "inputs", list)))
    attrs: dict[str, object] = {}
    for name, value in _field(node, "attrs", dict).items():
        if name not in schema.attrs:
            raise ShapeError(f"{schema.name} has no attribute {name!r:.80}{suggestion(name, schema.attrs)}")
        kind = schema.attrs[name].kind
        attrs[name] = read_body(value) if kind == "net" else _with_floats(value) if "float" in kind else value
    inputs = [None if name is None else _blob(net, name) for name in _field(node, "inputs", list)]
    with net._added_at(_field(node, "origin", str)):
        net._add(schema.key, inputs, name=_field(node, "outputs", list), **attrs)
    _check_sizes_have_values(net._ops[-1])


def _with_floats(value: object) -> object:
    if isinstance(value, list):
        return [float(item) if item in _NOT_FINITE else item for item in value]
    return float(str(value)) if value in _NOT_FINITE else value
