"""The core of a net: its blobs and ops in single-assignment form, and appending to them.

The modules that bind, copy, print and save a net build on this one, and `Net` builds on them.
"""

import contextlib
import fnmatch
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from opframe.errors import GraphError, ShapeError, suggestion
from opframe.graph.nodes import Blob, Op, caller_location, decided_names
from opframe.graph.operands import expected_dtype
from opframe.graph.state import Named, Param, Params, Stored, host_array
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import Typed, call_error, infer
from opframe.schema.size import Dim, Size, names_in, symbol
from opframe.schema.tensor import Array, Shape, TensorType, is_float, shapes_differ

_KEY_TYPE = TensorType((), "int64")
_STREAM_BITS = 40  # a random key counts runs in its low bits, and the rest number its stream
_STREAMS = 2**22


class NetCore:
    """Inputs, params and the ops on them. Every instance is a `Net`."""

    def __init__(self, name: str = "net") -> None:
        self.name = name
        self.metadata: dict[str, Any] = {}
        self.params = Params()
        self._ops: list[Op] = []
        self._blobs: dict[str, Blob] = {}
        self._inputs: dict[str, Blob] = {}
        self._outputs: dict[str, Blob] = {}
        self._updates: dict[Blob, Blob] = {}
        self._gradients: dict[Blob, Blob] = {}  # each gradient that of.grad gave for a param, to that param
        self._checks: list[tuple[Blob, Op, int]] = []  # in a plan: an input of an op that has been decomposed
        self.blobs: Mapping[str, Blob] = Named("blob", self._blobs)
        self.inputs: Mapping[str, Blob] = Named("input", self._inputs)
        self.outputs: Mapping[str, Blob] = Named("output", self._outputs)
        self._name_counts: Counter[str] = Counter()
        self._reserved: Container[str] = ()  # names that a fresh one must also avoid
        self._size_names: set[str] = set()  # that a fresh symbolic size must avoid
        self._decided: dict[str, None] = {}  # those that an op decides
        self._widens = False  # whether float32 values are kept as float64, for a gradient check
        self._streams: set[int] | None = None  # those that params may be counting in; found when first needed
        self._origin: str | None = None  # while set, the origin of every op that is added

    @property
    def ops(self) -> Sequence[Op]:
        """In the order in which they were added, which is an order in which they can run."""
        return tuple(self._ops)

    def input(self, name: str, shape: Iterable[Dim | str], dtype: npt.DTypeLike = "float32") -> Blob:
        """A tensor that is fed at each run. A string in `shape` is a symbolic size."""
        try:
            tensor = TensorType(shape, dtype)
        except ShapeError as error:
            raise ShapeError(f"the input {name!r}: {error}") from None
        if decided := self._decided.keys() & names_in(tensor.shape):
            raise ShapeError(f"the input {name!r} cannot have the size {min(decided)}, which an op decides")
        self._size_names.update(names_in(tensor.shape))
        blob = self._inputs[name] = self._new_blob(self._free(name), tensor)
        return blob

    def param(self, name: str, value: npt.ArrayLike, trainable: bool = True) -> Blob:
        """A tensor that the net keeps between runs, starting as a copy of `value`."""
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
        names = self._float_params(patterns)
        for name in names:
            if self.params._cells[name].trainable and self._blobs[name] in self._updates:
                raise GraphError(f"the param {name!r} already has an update; freeze it before calling the optimizer")
        for name in names:
            self.params._cells[name].trainable = False
        return names

    def unfreeze(self, *patterns: str) -> list[str]:
        """Make the params whose names match trainable, and give those names. Those with an update stay as they are."""
        names = [name for name in self._float_params(patterns) if self._blobs[name] not in self._updates]
        for name in names:
            self.params._cells[name].trainable = True
        return names

    def add(
        self, op: str, inputs: Sequence[Any] = (), /, *, name: str | Sequence[str] | None = None, **attrs: Any
    ) -> Any:
        """Append any op by name, and give its output, or a tuple of several. Scalars and arrays become constants.

        `name` names the output. With several, it is a name for each, or a stem for them all.
        """
        return self._add(catalog.get(op).key, inputs, name=name, **attrs)

    def _add(
        self, op_key: str, inputs: Sequence[Any] = (), /, *, name: str | Sequence[str] | None = None, **attrs: Any
    ) -> Any:
        """`add` by an op's key, so that a bare name is always the built-in op."""
        schema = catalog.by_key(op_key)
        if not isinstance(inputs, list | tuple):
            raise GraphError(f"net.add takes the inputs of {schema.name} as a list, but is given {inputs!r:.80}")
        origin = self._origin or caller_location()
        values = [self._operand(schema, inputs, position) for position in range(len(inputs))]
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
        for size in (size for attribute in schema.decides for size in as_tuple(typed.attrs[attribute])):
            # Lowering calls an op again at its bounds, and answers to that op's line.
            if not (self._is_new_name(size) or (isinstance(size, int) and self._origin)):
                problem = f"needs a new name for the size that it decides, but is given {size}"
                raise call_error(schema, problem, types, attrs, labels, origin)
        names = self._output_names(schema, len(typed.outputs), name)
        # Nothing below can fail, so a refused call leaves the net as it was.
        blobs = [value if value is None or isinstance(value, Blob) else self._constant(*value) for value in values]
        blobs += [None] * (len(typed.inputs) - len(blobs))
        if key is not None:
            blobs[key] = self._random_key(names[0], set(names))
        outputs = self._append(schema, typed, blobs, names, origin).outputs
        if key is not None:
            self.update(blobs[key], self._add("Add", [blobs[key], 1]))  # type: ignore[arg-type]
        return outputs if schema.returns_tuple else outputs[0]

    # What follows is for the package's own layers.

    def _empty_like(self) -> Self:
        """A net of the same name, to copy this one into."""
        return type(self)(self.name)

    def _find(self, wanted: Blob | str) -> Blob:
        """A blob, or the blob of an output's or a blob's name."""
        if isinstance(wanted, str):
            return self._outputs[wanted] if wanted in self._outputs else self.blobs[wanted]
        return self._check_own(wanted, "the blob")

    def _find_param(self, wanted: Blob | str) -> Blob:
        """Where a param is called for, its name means it even if an output has that name too."""
        return self._blobs[wanted] if isinstance(wanted, str) and wanted in self.params else self._find(wanted)

    def _float_params(self, patterns: Sequence[str]) -> list[str]:
        """The names that match any of these shell patterns. A param's whole name means itself, brackets and all."""
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise GraphError(
                f"params are picked by patterns, one by one, such as 'head.*', but not by {patterns!r:.80}"
            )
        names, found = dict.fromkeys(n for n, cell in self.params._cells.items() if is_float(cell.type.dtype)), set()
        for pattern in patterns:
            if not (matches := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
                raise GraphError(f"no float param of {self.name!r} matches {pattern!r}{suggestion(pattern, names)}")
            found.update(matches)
        return [name for name in names if name in found]

    def _by_name(self, wanted: Iterable[Blob | str]) -> dict[str, Blob]:
        """Each under the name that it is asked for by, or else under its own."""
        named: dict[str, Blob] = {}
        for item in wanted:
            blob = self._find(item)
            if named.setdefault(name := item if isinstance(item, str) else blob.name, blob) is not blob:
                raise GraphError(
                    f"the blob {name!r} and the output {name!r}, which is the blob {self._outputs[name].name!r}, "
                    "cannot both be given under that name; make the first an output with another name"
                )
        return named

    def _check_own(self, blob: Any, what: str) -> Blob:
        if not isinstance(blob, Blob):
            raise GraphError(f"{what} must be a blob, but is {blob!r:.80}")
        if blob.net is self and blob.name not in self._blobs:
            raise GraphError(f"{what}, {blob.name!r}, was made inside a body or a failed call; a body must return it")
        if self._blobs.get(blob.name) is not blob:
            raise GraphError(f"{what}, {blob.name!r}, belongs to the net {blob.net.name!r} and not to this one")
        return blob

    def _free(self, name: Any) -> str:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a blob's name must be a string that is not empty, but is {name!r}")
        if name in self._blobs:
            raise GraphError(f"the net {self.name!r} already has a blob named {name!r}")
        return name

    def _fresh_name(self, stem: str, taken: Any = ()) -> str:
        while True:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
            if all(name not in names for names in (self._blobs, self._outputs, self._reserved, taken)):
                return name

    def _fresh_size(self, stem: str) -> Dim:
        while (name := self._fresh_name(stem.rstrip("_0123456789"))) in self._size_names:
            pass
        return symbol(name)

    def _is_new_name(self, size: Dim) -> bool:
        fed = names_in(tuple(blob.shape for blob in self._inputs.values()))
        return str(size).isidentifier() and str(size) not in self._decided and str(size) not in fed

    def _output_names(self, schema: OpSchema, count: int, given: str | Sequence[str] | None) -> list[str]:
        if given is None:
            return [self._fresh_name(schema.name) for _ in range(count)]
        if isinstance(given, list | tuple):
            names = [self._free(name) for name in given]
            if len(set(names)) != count or len(names) != count:
                raise GraphError(f"{schema.name} needs {count} different names for its outputs, but is given {given}")
            return names
        suffixes = [str(i) if schema.output_at(i).variadic else schema.outputs[i].name for i in range(1, count)]
        return [self._free(given), *(self._free(f"{given}.{suffix}") for suffix in suffixes)]

    def _operand(self, schema: OpSchema, inputs: Sequence[Any], position: int) -> Any:
        """A blob, `None`, or the type and value of a constant to be."""
        value, what = inputs[position], f"{schema.name}'s input {schema.input_at(position).name}"
        if value is None or isinstance(value, Blob):
            return value if value is None else self._check_own(value, what)
        dtype = expected_dtype(schema, inputs, position)
        if isinstance(value, Size):
            return TensorType((), dtype or "int64"), (value,)
        try:
            array = host_array(value, f"its input {schema.input_at(position).name}", dtype, may_overflow=True)
        except ShapeError as error:
            raise call_error(schema, str(error), (), {}, origin=self._origin or caller_location()) from None
        # What stays float32 in a gradient check, such as random numbers, keeps its constants float32.
        narrow = any(isinstance(other, Blob) and other.dtype == array.dtype for other in inputs)
        array = np.array(array, order="C") if narrow else self._own_copy(array)
        return TensorType(array.shape, array.dtype), Stored(array)

    def _own_copy(self, array: Array) -> Array:
        return np.array(array, "float64" if self._widens and array.dtype == "float32" else None, order="C")

    def _new_blob(self, name: str, tensor: TensorType, held: Param | Stored | Shape | None = None) -> Blob:
        blob = self._blobs[name] = Blob(self, name, tensor, held)  # type: ignore[arg-type]
        return blob

    def _rename(self, blob: Blob, name: str) -> None:
        self._blobs[self._free(name)] = self._blobs.pop(blob.name)
        blob.name = name

    def _constant(self, tensor: TensorType, held: Stored | Shape, name: str | None = None) -> Blob:
        return self._new_blob(self._free(name) if name else self._fresh_name("constant"), tensor, held)

    def _add_param(self, name: str, cell: Param) -> Blob:
        blob = self._new_blob(self._free(name), cell.type, cell)
        self.params._cells[name] = cell
        if self._streams is not None:
            self._streams |= _streams_of([cell])
        return blob

    def _random_key(self, stem: str, taken: set[str]) -> Blob:
        # Each random op counts up from its own far-apart start, so no two ever draw the same numbers.
        if self._streams is None:
            self._streams = _streams_of(self.params._cells.values())
        stream = len(self.params) % _STREAMS + 1
        while stream in self._streams:  # a net made from part of another has fewer params, but keeps their keys
            stream += 1
        start = np.int64(stream << _STREAM_BITS)
        name = f"{stem}.key"
        return self.param(self._fresh_name(name, taken) if name in self._blobs or name in taken else name, start)

    def _append(
        self, schema: OpSchema, typed: Typed, inputs: Sequence[Blob | None], names: Sequence[str], origin: str
    ) -> Op:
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
        """Ops derived from another, such as its gradient, answer to the line that added it."""
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """If the block fails, take back what it added."""
        by_name: list[dict[Any, Any]] = [self._blobs, self._inputs, self._outputs, self.params._cells]
        tables = [*by_name, self._updates, self._gradients, self._decided]
        op_count, lengths = len(self._ops), [len(table) for table in tables]
        try:
            yield
        except BaseException:
            del self._ops[op_count:]
            self._streams = None
            for table, length in zip(tables, lengths):
                while len(table) > length:
                    table.popitem()
            raise


NetT = TypeVar("NetT", bound=NetCore)  # a function that gives a net gives one of the class that it takes


def _streams_of(cells: Iterable[Param]) -> set[int]:
    return {int(cell.stored.on_host()) >> _STREAM_BITS for cell in cells if cell.type == _KEY_TYPE}
