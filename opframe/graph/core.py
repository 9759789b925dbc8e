"""The core of a net: its blobs and ops, and appending to them.

A net is in single-assignment form: each blob is made once and never changes. A *source* is a blob that no op makes,
which means an input, a param or a constant. The modules that bind, copy, print and save a net build on `NetCore`, and
`Net` joins them to it. The package's docstring describes the members that have a leading underscore.
"""

import contextlib
import fnmatch
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from opframe.errors import GraphError, ShapeError, suggestion
from opframe.graph.nodes import Blob, Comparison, Op, caller_location, decided_names
from opframe.graph.operands import expected_dtype
from opframe.graph.state import Named, Param, Params, Stored, host_array
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import Typed, call_error, infer
from opframe.schema.size import Dim, Size, names_in, symbol
from opframe.schema.tensor import Array, DType, Shape, TensorType, is_float, shapes_differ

# A random op's key is an int64 param. Its low bits count the runs, and the others hold the number of its stream.
_KEY_TYPE = TensorType((), "int64")
_COUNTER_BITS = 40
_STREAMS = 2**22


class NetCore:
    """Inputs, params and the ops on them. Every instance is a `Net`."""

    def __init__(self, name: str = "net") -> None:
        self.name = name
        self.metadata: dict[str, Any] = {}
        self.params = Params()

        # The graph.
        self._ops: list[Op] = []
        self._blobs: dict[str, Blob] = {}
        self._inputs: dict[str, Blob] = {}
        self._outputs: dict[str, Blob] = {}
        self._updates: dict[Blob, Blob] = {}
        self._gradients: dict[Blob, Blob] = {}
        self._checks: list[tuple[Blob, Op, int]] = []
        self.blobs: Mapping[str, Blob] = Named("blob", self._blobs)
        self.inputs: Mapping[str, Blob] = Named("input", self._inputs)
        self.outputs: Mapping[str, Blob] = Named("output", self._outputs)

        # Names. A dict of `None`s is a set from which `_all_or_nothing` can take the latest items back.
        self._name_counts: Counter[str] = Counter()  # by stem, the last number that `_fresh_name` has tried
        self._reserved: Container[str] = ()  # names of blobs that are yet to be added, which `_fresh_name` avoids
        self._size_names: set[str] = set()  # what `_fresh_size` avoids; a copy of a net inherits them
        self._used_sizes: dict[str, None] = {}  # the names that an input or a call of `_add` has mentioned
        self._decided: dict[str, None] = {}

        # How ops are added.
        self._origin: str | None = None
        self._widens = False
        self._streams: set[int] | None = None  # the random streams that are taken; found when first needed

    @property
    def ops(self) -> Sequence[Op]:
        """The ops in the order in which they were added, which is an order in which they can run."""
        return tuple(self._ops)

    def input(self, name: str, shape: Iterable[Dim | str], dtype: npt.DTypeLike = "float32") -> Blob:
        """Add a tensor that is fed at each run. A string in `shape` is a symbolic size."""
        try:
            tensor = TensorType(shape, dtype)
        except ShapeError as error:
            raise ShapeError(f"the input {name!r}: {error}") from None
        if decided := self._decided.keys() & names_in(tensor.shape):
            raise ShapeError(f"the input {name!r} cannot have the size {min(decided)}, which an op decides")
        blob = self._inputs[name] = self._new_blob(self._free(name), tensor)
        self._size_names.update(names := dict.fromkeys(names_in(tensor.shape)))
        self._used_sizes.update(names)
        return blob

    def param(self, name: str, value: npt.ArrayLike, trainable: bool = True) -> Blob:
        """Add a tensor that the net keeps between runs, and that starts as a copy of `value`."""
        array = self._own_copy(host_array(value, f"the param {name!r}"))
        tensor = TensorType(array.shape, array.dtype)
        return self._add_param(name, Param(Stored(array), tensor, bool(trainable) and is_float(array.dtype)))

    def output(self, name: str, blob: Blob) -> Blob:
        """Return `blob` from each run, under `name`."""
        self._check_own(blob, f"the output {name!r}")
        if not isinstance(name, str) or not name or name in self._outputs:
            raise GraphError(f"an output needs a name that no other output has, but is given {name!r}")
        self._outputs[name] = blob
        return blob

    def update(self, param: Blob | str, value: Blob) -> None:
        """Give `param` this value after each good run. All updates read the old values, and apply together."""
        target = self._find_param(param)
        if not isinstance(target._held, Param):
            raise GraphError(f"only a param can be updated, and {target.name!r} is not one")
        self._check_own(value, f"the update of {target.name!r}")
        if target in self._updates:
            raise GraphError(f"the param {target.name!r} already has an update")
        if shapes_differ(target.shape, value.shape) or target.dtype != value.dtype:
            raise ShapeError(f"the param {target.name!r} is {target.type}, but its update is {value.type}")
        self._updates[target] = value

    def freeze(self, *patterns: str) -> list[str]:
        """Keep optimizers away from the params whose names match, as in `freeze("encoder.*")`, and give those names."""
        names = _matching_params(self, patterns)
        for name in names:
            if self.params._cells[name].trainable and self._blobs[name] in self._updates:
                raise GraphError(f"the param {name!r} already has an update; freeze it before calling the optimizer")
        for name in names:
            self.params._cells[name].trainable = False
        return names

    def unfreeze(self, *patterns: str) -> list[str]:
        """Make the params whose names match trainable, and give those names. Those with an update stay as they are."""
        names = [name for name in _matching_params(self, patterns) if self._blobs[name] not in self._updates]
        for name in names:
            self.params._cells[name].trainable = True
        return names

    def add(
        self, op: str, inputs: Sequence[object] = (), /, *, name: str | Sequence[str] | None = None, **attrs: Any
    ) -> Any:
        """Append any op by name, and give its output, or a tuple of several. Scalars and arrays become constants.

        `name` names the output. For several outputs, it is a name for each, or a stem for them all.
        """
        return self._add(catalog.get(op).key, inputs, name=name, **attrs)

    # The internal interface: adding ops.

    def _add(
        self, op_key: str, inputs: Sequence[object] = (), /, *, name: str | Sequence[str] | None = None, **attrs: Any
    ) -> Any:
        """Do what `add` does for the op with this `OpSchema.key`, so that a bare name is always the built-in op."""
        schema = catalog.by_key(op_key)
        if not isinstance(inputs, list | tuple):
            raise GraphError(f"net.add takes the inputs of {schema.name} as a list, but is given {inputs!r:.80}")
        origin = self._origin or caller_location()
        values = [_operand(self, schema, inputs, position) for position in range(len(inputs))]
        types = [None if v is None else v.type if isinstance(v, Blob) else v[0] for v in values]
        labels = [value.name if isinstance(value, Blob) else None for value in values]
        key = schema.input_index(schema.random) if schema.random else None
        if key is not None and (key >= len(values) or values[key] is None):
            types += [None] * (key + 1 - len(types))
            types[key] = _KEY_TYPE
        else:
            key = None
        attrs |= {size: self._fresh_size(size) for size in schema.decides if attrs.get(size) is None}
        typed = infer(schema, types, attrs, labels, origin)
        used_sizes = _sizes_mentioned(schema, typed, values)
        if schema.decides and (size := _reused_size(self, schema, typed, used_sizes)) is not None:
            problem = f"needs a new name for the size that it decides, but is given {size}"
            raise call_error(schema, problem, types, attrs, labels, origin)
        names = _output_names(self, schema, len(typed.outputs), name)

        # Nothing below can fail, so a refused call leaves the net as it was.
        self._used_sizes.update(used_sizes)
        blobs = [value if value is None or isinstance(value, Blob) else self._constant(*value) for value in values]
        blobs += [None] * (len(typed.inputs) - len(blobs))
        if key is not None:
            blobs[key] = key_param = _random_key(self, names)
        outputs = self._append(schema, typed, blobs, names, origin).outputs
        if key is not None:
            self.update(key_param, self._add("Add", [key_param, 1]))
        return outputs if schema.returns_tuple else outputs[0]

    def _append(
        self, schema: OpSchema, typed: Typed, inputs: Sequence[Blob | None], names: Sequence[str], origin: str
    ) -> Op:
        """Append a call that has already been checked, with these names for its outputs."""
        outputs = tuple(self._new_blob(name, tensor) for name, tensor in zip(names, typed.outputs))
        op = Op(schema, typed, tuple(inputs), outputs, origin)
        for blob in outputs:
            blob._op = op
        self._ops.append(op)
        if schema.decides:
            self._decided.update(dict.fromkeys(decided_names(op)))
            self._size_names.update(decided_names(op))
        return op

    @contextlib.contextmanager
    def _added_at(self, origin: str) -> Iterator[None]:
        """Give the ops of the block this origin. An error in an op's gradient thus names the line of that op."""
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """If the block fails, take back what it added."""
        by_name: list[dict[Any, Any]] = [self._blobs, self._inputs, self._outputs, self.params._cells]
        tables = [*by_name, self._updates, self._gradients, self._used_sizes, self._decided]
        op_count, lengths = len(self._ops), [len(table) for table in tables]
        try:
            yield
        except BaseException:
            del self._ops[op_count:]
            self._streams = None
            for table, length in zip(tables, lengths):
                while len(table) > length:
                    if isinstance(item := table.popitem()[1], Comparison) and table is self._blobs:
                        item._take_back()
            raise

    # The internal interface: adding sources.

    def _new_blob(self, name: str, tensor: TensorType, held: Param | Stored | Shape | None = None) -> Blob:
        """Add a blob under a name that the caller knows to be free. Without `held`, the blob has only a type."""
        blob = self._blobs[name] = Blob(self, name, tensor, held)  # type: ignore[arg-type]
        return blob

    def _constant(self, tensor: TensorType, held: Stored | Shape, name: str | None = None) -> Blob:
        """Add a constant. Its value is an array, or else the symbolic sizes that are its elements."""
        return self._new_blob(self._free(name) if name else self._fresh_name("constant"), tensor, held)

    def _add_param(self, name: str, cell: Param) -> Blob:
        """Add a param whose cell exists already, and may be shared with other nets."""
        blob = self._new_blob(self._free(name), cell.type, cell)
        self.params._cells[name] = cell
        if self._streams is not None:
            self._streams |= _streams_of([cell])
        return blob

    def _as_blob(self, value: object, what: str, dtype: DType | None = None) -> Blob:
        """Check a blob, or make a constant of any other value. A number, a list or a size takes `dtype`."""
        if isinstance(value, Blob):
            return self._check_own(value, what)
        if isinstance(value, Size):
            return self._constant(TensorType((), dtype or "int64"), (value,))
        array = self._own_copy(host_array(value, what, dtype))
        return self._constant(TensorType(array.shape, array.dtype), Stored(array))

    def _own_copy(self, array: Array) -> Array:
        """Copy a user's array for the net to keep."""
        return np.array(array, "float64" if self._widens and array.dtype == "float32" else None, order="C")

    # The internal interface: finding the blobs that a user has named.

    def _check_own(self, blob: object, what: str) -> Blob:
        """Refuse anything but a blob of this net. `what` is the subject of the error's sentence."""
        if not isinstance(blob, Blob):
            raise GraphError(f"{what} must be a blob, but is {blob!r:.80}")
        if blob.net is self and blob.name not in self._blobs:
            raise GraphError(f"{what}, {blob.name!r}, was made inside a body or a failed call; a body must return it")
        if self._blobs.get(blob.name) is not blob:
            raise GraphError(f"{what}, {blob.name!r}, belongs to the net {blob.net.name!r} and not to this one")
        return blob

    def _by_name(self, wanted: Iterable[Blob | str]) -> dict[str, Blob]:
        """Find blobs, each under the name that it is asked for by. An output's name wins over a blob's."""
        named: dict[str, Blob] = {}
        for item in wanted:
            blob = _find(self, item)
            if named.setdefault(name := item if isinstance(item, str) else blob.name, blob) is not blob:
                raise GraphError(
                    f"the blob {name!r} and the output {name!r}, which is the blob {self._outputs[name].name!r}, "
                    "cannot both be given under that name; make the first an output with another name"
                )
        return named

    def _find_param(self, wanted: Blob | str) -> Blob:
        """Find a blob where a param is expected. Here a param's name wins over an output's."""
        return self._blobs[wanted] if isinstance(wanted, str) and wanted in self.params else _find(self, wanted)

    # The internal interface: names, and copies.

    def _free(self, name: object) -> str:
        """Refuse a name that a new blob cannot have."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"a blob's name must be a string that is not empty, but is {name!r}")
        if name in self._blobs:
            raise GraphError(f"the net {self.name!r} already has a blob named {name!r}")
        return name

    def _fresh_name(self, stem: str, taken: Container[str] = ()) -> str:
        """Make up a name for a blob, such as `Relu_3`."""
        while True:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
            if all(name not in names for names in (self._blobs, self._outputs, self._reserved, taken)):
                return name

    def _fresh_size(self, stem: str) -> Dim:
        """Make up a symbolic size, such as `K_2`."""
        while (name := self._fresh_name(stem.rstrip("_0123456789"), self._used_sizes)) in self._size_names:
            pass
        return symbol(name)

    def _rename(self, blob: Blob, name: str) -> None:
        """Give an op's output another name."""
        self._blobs[self._free(name)] = self._blobs.pop(blob.name)
        blob.name = name

    def _empty_like(self) -> Self:
        """Make an empty net of the same name, to copy this one into."""
        return type(self)(self.name)


NetT = TypeVar("NetT", bound=NetCore)  # lets a function give a net of the class that it takes

# An input of a call that is being checked. A constant is only a type and a value until the call is accepted.
_Pending = Blob | None | tuple[TensorType, Stored | Shape]


def _find(net: NetCore, wanted: Blob | str) -> Blob:
    if isinstance(wanted, str):
        return net._outputs[wanted] if wanted in net._outputs else net.blobs[wanted]
    return net._check_own(wanted, "the blob")


def _matching_params(net: NetCore, patterns: Sequence[str]) -> list[str]:
    """The names of the float params that match any of these shell patterns.

    A pattern that is a param's whole name means that param, even if it has brackets.
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise GraphError(f"params are picked by patterns, one by one, such as 'head.*', but not by {patterns!r:.80}")
    names = dict.fromkeys(name for name, cell in net.params._cells.items() if is_float(cell.type.dtype))
    found = set()
    for pattern in patterns:
        if not (matches := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
            raise GraphError(f"no float param of {net.name!r} matches {pattern!r}{suggestion(pattern, names)}")
        found.update(matches)
    return [name for name in names if name in found]


def _operand(net: NetCore, schema: OpSchema, inputs: Sequence[object], position: int) -> _Pending:
    value, name = inputs[position], schema.input_at(position).name
    if value is None or isinstance(value, Blob):
        return None if value is None else net._check_own(value, f"{schema.name}'s input {name}")
    dtype = expected_dtype(schema, inputs, position)
    if isinstance(value, Size):
        return TensorType((), dtype or "int64"), (value,)
    try:
        array = host_array(value, f"its input {name}", dtype, may_overflow=True)
    except ShapeError as error:
        raise call_error(schema, str(error), (), {}, origin=net._origin or caller_location()) from None
    # Some blobs stay float32 in a gradient check, as random numbers do, and a constant beside one must match it.
    is_matched = any(isinstance(other, Blob) and other.dtype == array.dtype for other in inputs)
    array = np.array(array, order="C") if is_matched else net._own_copy(array)
    return TensorType(array.shape, array.dtype), Stored(array)


def _sizes_mentioned(schema: OpSchema, typed: Typed, inputs: Sequence[_Pending]) -> dict[str, None]:
    """The names of the sizes that a call reads through its attributes and through constants that hold sizes."""
    attrs = [value for name, value in typed.attrs.items() if name not in schema.decides]
    held = [x._held if isinstance(x, Blob) else x[1] for x in inputs if x is not None]
    return dict.fromkeys(names_in(tuple([x for x in (*attrs, *held) if isinstance(x, tuple | Size)])))


def _reused_size(net: NetCore, schema: OpSchema, typed: Typed, mentioned: Container[str]) -> Dim | None:
    """The first size that the call decides and that is no new name. Such a size would be read before it is known."""
    new: set[str] = set()
    for size in (size for attribute in schema.decides for size in as_tuple(typed.attrs[attribute])):
        # Lowering, which sets an origin, adds the op again with each size at its upper bound.
        if isinstance(size, int) and net._origin:
            continue
        name = str(size)
        if not name.isidentifier() or any(name in names for names in (net._decided, net._used_sizes, mentioned, new)):
            return size  # type: ignore[no-any-return]
        new.add(name)
    return None


def _output_names(net: NetCore, schema: OpSchema, count: int, given: str | Sequence[str] | None) -> list[str]:
    if given is None:
        return [net._fresh_name(schema.name) for _ in range(count)]
    if isinstance(given, list | tuple):
        names = [net._free(name) for name in given]
        if len(set(names)) != count or len(names) != count:
            raise GraphError(f"{schema.name} needs {count} different names for its outputs, but is given {given}")
        return names
    suffixes = [str(i) if schema.output_at(i).variadic else schema.outputs[i].name for i in range(1, count)]
    return [net._free(given), *(net._free(f"{given}.{suffix}") for suffix in suffixes)]


def _random_key(net: NetCore, output_names: Sequence[str]) -> Blob:
    """Add the key of a random op. It counts in a stream of its own, so no two ops ever draw the same numbers."""
    if net._streams is None:
        net._streams = _streams_of(net.params._cells.values())
    stream = len(net.params) % _STREAMS + 1
    while stream in net._streams:  # a net made from part of another has fewer params, but keeps their keys
        stream += 1
    name = f"{output_names[0]}.key"
    if name in net._blobs or name in output_names:
        name = net._fresh_name(name, output_names)
    return net.param(name, np.int64(stream << _COUNTER_BITS))


def _streams_of(cells: Iterable[Param]) -> set[int]:
    return {int(cell.stored.on_host()) >> _COUNTER_BITS for cell in cells if cell.type == _KEY_TYPE}
