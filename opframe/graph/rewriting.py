"""Copying a net op by op, which is how it is pruned, bound to sizes and rewritten."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from opframe.errors import SchemaError, ShapeError
from opframe.graph.core import NetCore, NetT
from opframe.graph.nodes import Blob, Op, data_inputs, decided_names, names_needed_by, names_of
from opframe.graph.state import BoundSizes, Param, sizes_array
from opframe.schema import catalog
from opframe.schema.declaration import as_tuple
from opframe.schema.inference import infer
from opframe.schema.lines import Line
from opframe.schema.size import Dim, Size, substitute
from opframe.schema.tensor import TensorType, shapes_differ

if TYPE_CHECKING:  # Python's own TypeVar has a default only from 3.13
    import typing_extensions

    _Net = typing_extensions.TypeVar("_Net", bound=NetCore, default=NetCore, covariant=True)
else:
    _Net = TypeVar("_Net")


def needed_ops(ops: Sequence[Op], blobs: Iterable[Blob], data_only: bool = False) -> list[Op]:
    """Those of `ops` that the blobs depend on, in order. Whatever uses a size depends on the op that decides it.

    With `data_only`, an op is left out if only the shapes of its outputs are read.
    """
    live = set(blobs)
    deciders = {name: op.outputs[0] for op in ops if op._schema.decides for name in decided_names(op)}
    if deciders:
        live.update([deciders[name] for blob in live for name in names_of(blob) if name in deciders])
    kept = []
    for op in reversed(ops):
        if not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(data_inputs(op) if data_only else op.inputs)
            if deciders:
                live.update(deciders[name] for name in names_needed_by(op) if name in deciders)
    return kept[::-1]


def results_of(net: NetCore) -> list[Blob]:
    """The blobs that a run must compute."""
    return [*net._outputs.values(), *net._updates.values(), *(blob for blob, _, _ in net._checks)]


def users_of(net: NetCore) -> dict[Blob, list[Op | None]]:
    """For each blob, the ops that read its data, once for each read; `None` for an output, an update or a check."""
    users: dict[Blob, list[Op | None]] = {blob: [] for blob in net._blobs.values()}
    for op in net._ops:
        for blob in data_inputs(op):
            users[blob].append(op)
    for blob in results_of(net):
        users[blob].append(None)
    return users


class Copier(Generic[_Net]):
    """Builds the net `target` from the net `source`, one op at a time.

    `copier[blob]` is the *counterpart* of one of `source`'s blobs in `target`. An input, a param or a constant is
    copied when it is first asked for. With `sizes`, those names are replaced everywhere, and every op is checked again.
    """

    def __init__(self, source: _Net, sizes: Mapping[str, Dim] | None = None, share_params: bool = True) -> None:
        self.source, self.sizes, self.share_params = source, sizes, share_params
        self.target = source._empty_like()
        self.target.metadata = source.metadata
        # New ops must not take the name of a blob that is yet to be copied.
        self.target._name_counts = source._name_counts.copy()
        self.target._size_names = source._size_names.copy()
        self.target._reserved = source._blobs
        self.counterparts: dict[Blob, Blob] = {}
        self._values = {} if share_params else Param.read(source.params._cells.values())
        if share_params:
            self.target.params._turn = source.params._turn

    @overload
    def __getitem__(self, blob: Blob) -> Blob: ...
    @overload
    def __getitem__(self, blob: None) -> None: ...
    def __getitem__(self, blob: Blob | None) -> Blob | None:
        if blob is None:
            return None
        if blob not in self.counterparts:
            self.counterparts[blob] = self._copy_blob(blob)
        return self.counterparts[blob]

    def _name_for(self, blob: Blob) -> str:
        return blob.name

    def _copy_blob(self, blob: Blob) -> Blob:
        held, target = blob._held, self.target
        if isinstance(held, Param):
            return target._add_param(
                self._name_for(blob),
                held if self.share_params else Param(self._values[held], held.type, held.trainable),
            )
        held = substitute(held, self.sizes or {})
        if isinstance(held, tuple) and not any(isinstance(size, Size) for size in held):
            held = BoundSizes(sizes_array(held, blob.type, blob.name))
        if held is not None:
            return target._constant(blob.type, held, self._name_for(blob))
        if blob._op is not None:  # its op was left out, because only its shape is read
            return target._new_blob(self._name_for(blob), blob.type)
        return target.input(blob.name, substitute(blob.shape, self.sizes or {}), blob.dtype)

    def copy(self, op: Op, inputs: Sequence[Blob | None] | None = None) -> tuple[Blob, ...]:
        """Append the op as it is, to the counterparts of its inputs or to `inputs` of the same types."""
        blobs = [self[blob] for blob in op.inputs] if inputs is None else inputs
        typed = op._typed
        if self.sizes is not None:
            attrs = {name: substitute(value, self.sizes) for name, value in op.attrs.items()}
            if op.attrs.get("shape") and "allowzero" in attrs:
                attrs |= _keep_symbolic_zeros(op, blobs[0].shape, attrs["shape"])  # type: ignore[union-attr]
            types = tuple(None if blob is None else blob.type for blob in blobs)
            if types != typed.inputs or attrs != typed.attrs:
                typed = infer(op._schema, types, attrs, [None if b is None else b.name for b in blobs], op.origin)
        names = [self._name_for(blob) for blob in op.outputs]
        outputs = self.target._append(op._schema, typed, blobs, names, op.origin).outputs
        self.counterparts.update(zip(op.outputs, outputs))
        return outputs

    def replace(self, op: Op, build: Callable[..., object]) -> None:
        """Let `build(*counterparts of the inputs)` append what stands for the op, or for its first outputs."""
        first_new = len(self.target._ops)
        with self.target._added_at(op.origin):
            outputs = as_tuple(build(*(self[blob] for blob in op.inputs)))
        fresh = set(self.target._ops[first_new:])
        for old, new in zip(op.outputs, outputs):
            check_stands_for(op, old, new)
            if new._op in fresh and new.name not in self.source._blobs and old.name not in self.target._blobs:
                self.target._rename(new, old.name)
            self.counterparts[old] = new

    def finish(self) -> _Net:
        """Carry over the outputs and the updates, and the marks on those gradients that were copied."""
        self.target._outputs.update({name: self[blob] for name, blob in self.source._outputs.items()})
        for param, value in self.source._updates.items():
            self.target.update(self[param], self[value])
        self.target._checks += [(self[blob], op, position) for blob, op, position in self.source._checks]
        marked = [pair for pair in self.source._gradients.items() if pair[0] in self.counterparts]
        self.target._gradients.update({self[gradient]: self[param] for gradient, param in marked})
        self.target._reserved = ()
        return self.target


class Inliner(Copier):
    """Copies a net's ops into a net that exists already. Their blobs and the sizes that they decide get new names."""

    def __init__(self, source: NetCore, sizes: Mapping[str, Dim], target: NetCore) -> None:
        own = {name: target._fresh_size(name) for op in source._ops for name in decided_names(op)}
        super().__init__(source, {**sizes, **own})
        self.target = target

    def _name_for(self, blob: Blob) -> str:
        return self.target._fresh_name(blob._op.type if blob._op else "constant")


def _keep_symbolic_zeros(op: Op, source_shape: Sequence[Dim], bound: Sequence[Dim]) -> dict[str, object]:
    """The attributes that keep a Reshape's meaning once its `shape` is bound.

    A 0 that the user wrote means "as the input has", but a symbolic size that turns out to be 0 means 0. So
    `shape=(0, N)` on a `[5, N]` becomes `shape=(5, 0), allowzero=True` at N = 0.
    """
    if any(new == -1 != old for old, new in zip(op.attrs["shape"], bound)):  # only a written -1 means "the rest"
        raise ShapeError(
            f"{op.type} needs sizes of 0 or more, but shape = {op.attrs['shape']} is {tuple(bound)}"
            f"\n  added at {op.origin}"
        )
    if op.attrs["allowzero"] or not any(new == 0 != old for old, new in zip(op.attrs["shape"], bound)):
        return {}
    pairs = enumerate(zip(op.attrs["shape"], bound))
    return {"shape": tuple(source_shape[axis] if old == 0 else new for axis, (old, new) in pairs), "allowzero": True}


def check_stands_for(op: Op, old: Blob, new: object) -> None:
    """Refuse a replacement for one of the op's outputs that has another type."""
    if not isinstance(new, Blob) or new.dtype != old.dtype or shapes_differ(new.shape, old.shape):
        raise SchemaError(
            f"{op.type}: the ops that stand for it give {getattr(new, 'type', new)!r}, "
            f"where its schema says {old.type}\n  added at {op.origin}"
        )


def rewrite(net: NetT, visit: Callable[[Copier[NetT], Op], object]) -> NetT:
    """Copy the net without its dead ops. An op is copied as it is unless `visit(copier, op)` returns true."""
    copier = Copier(net)
    for op in needed_ops(net._ops, results_of(net), data_only=True):
        if not visit(copier, op):
            copier.copy(op)
    return copier.finish()


def pruned(net: NetT) -> NetT:
    """The net itself if it has no dead ops, and else a copy without them."""
    is_lean = len(needed_ops(net._ops, results_of(net), data_only=True)) == len(net._ops)
    return net if is_lean else rewrite(net, lambda copier, op: False)


Build = Callable[[Copier], object]  # appends to the copier's target what stands for an op


def replace_ops(net: NetT, builds: Mapping[Op, Build]) -> NetT:
    def visit(copier: Copier, op: Op) -> bool:
        if op in builds:
            copier.replace(op, lambda *_: builds[op](copier))
        return op in builds

    return rewrite(net, visit) if builds else net


def follow_line(line: Line, op: Op, net: NetCore, tensors: Mapping[str, Blob | None]) -> object:
    """Append the ops of a schema's `gradient` or `inference` line, such as `dY * Exp(X)`.

    An op that the line calls gets the attributes of the same names that `op` has.
    """

    def call(callee: str, inputs: list[object], attrs: dict[str, Any], is_operator: bool) -> object:
        schema = catalog.by_key(callee) if is_operator or op._schema.is_built_in else catalog.get(callee)
        shared = {name: op.attrs[name] for name in schema.attrs if name in op.attrs and name not in schema.decides}
        return net._add(schema.key, inputs, **(shared | attrs))

    sizes = op._typed.known
    if unbound := line.names - set(tensors) - set(sizes):
        raise ShapeError(f"{op.type}: its line {line.text!r} uses {min(unbound)}, which this call does not bind")
    return line(tensors, sizes, call)


def named_inputs(op: Op, inputs: Sequence[Blob | None]) -> dict[str, Blob | None]:
    return {operand.name: blob for operand, blob in op._schema.by_input(inputs)}


def placeholder(net: NetCore, tensor: TensorType | None) -> Blob | None:
    """Add an input of this type, under a name that is made up."""
    return None if tensor is None else net.input(net._fresh_name("input"), tensor.shape, tensor.dtype)
