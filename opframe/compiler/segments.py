"""Running a net with *dynamic* ops: control flow, and ops whose data decide a size.

No one plan can run such a net, so it is cut into *segments* of ordinary ops, with the dynamic ops between them. In
`Relu, NonZero, Gather`, the Gather cannot be planned until NonZero has run, and so is in a second segment. Each op goes
into the first segment in which its inputs and its sizes are known, which gives the fewest segments.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opframe.compiler.control_flow import Branching, Iterating, captured_weights
from opframe.compiler.deciding import SizeDecider, SizeReader
from opframe.compiler.interfaces import Compiler, Runner
from opframe.errors import SchemaError
from opframe.graph.binding import unbound_names
from opframe.graph.control import bodies_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs, decided_names, names_needed_by
from opframe.graph.queries import constant_blobs, is_dynamic
from opframe.graph.rewriting import Copier, needed_ops
from opframe.graph.state import Param, Stored
from opframe.runtime.call import DeviceArray
from opframe.runtime.devices import Device
from opframe.runtime.schedule import Sizes
from opframe.runtime.weights import on_device
from opframe.schema.inference import sizes_in
from opframe.schema.size import substitute

Key = Blob | int  # a run keeps an array under its blob, and the copy of a result under that result's position
Arrays = dict[Key, DeviceArray]


class _Piece(NamedTuple):
    """A segment or a dynamic op."""

    run: Callable[[Arrays, dict[str, int]], None]  # adds what it computes to the arrays and the sizes
    reads: list[Blob]
    describe: Callable[[], str]


class Segmented:
    def __init__(self, net: Net, device: Device, strides: Mapping[str, tuple[int, ...]], compiler: Compiler) -> None:
        self.net, self.device, self._compiler = net, device, compiler
        self._constant = constant_blobs(net)
        self._results = [*net._outputs.values(), *net._updates.values()]
        self.pieces = self._pieces()
        read = dict.fromkeys(blob for piece in self.pieces for blob in piece.reads)
        self.fed = [blob for blob in read if blob._op is None and blob._held is None]
        self._held = [blob for blob in read if isinstance(blob._held, Param | Stored)]
        strided: dict[Key, Blob] = {blob: blob for blob in self.fed if blob.name in strides}
        if strided:
            self.pieces.insert(0, self._segment([], strided, strides=strides))
        last_reader = {blob: piece for piece in self.pieces for blob in piece.reads if blob not in self._results}
        self._spent = [[blob for blob in set(piece.reads) if last_reader.get(blob) is piece] for piece in self.pieces]

    def _pieces(self) -> list[_Piece]:
        known_in: dict[object, int] = {}  # the first segment that has each blob, and each decided size
        plain, dynamic = defaultdict[int, list[Op]](list), defaultdict[int, list[Op]](list)
        for op in self.net._ops:
            number = max((known_in.get(need, 0) for need in (*data_inputs(op), *names_needed_by(op))), default=0)
            if op.outputs[0] not in self._constant:
                (dynamic if is_dynamic(op) else plain)[number].append(op)
                known_in.update(dict.fromkeys([*op.outputs, *decided_names(op)], number + is_dynamic(op)))
        # The caller owns each result, so the last segment copies those that no op makes for it alone.
        counts, last = Counter(self._results), max(known_in.values())
        copied = {k: blob for k, blob in enumerate(self._results) if blob not in known_in or counts[blob] > 1}
        pieces: list[_Piece] = []
        wanted = {blob for blob in self._results if blob in known_in}
        for number in range(last, -1, -1):
            between = [self._dynamic(op) for op in dynamic[number]]
            wanted.update(blob for piece in between for blob in piece.reads)
            outputs: dict[Key, Blob] = {blob: blob for op in plain[number] for blob in op.outputs if blob in wanted}
            for blob in (blob for piece in between for blob in piece.reads):
                if isinstance(blob._held, tuple) or (blob._op and blob in self._constant):
                    outputs[blob] = blob
            checks = self.net._checks if number == last else []
            if (outputs := outputs | (copied if number == last else {})) or checks:
                between.insert(0, self._segment(plain[number], outputs, checks))
                wanted.update(between[0].reads)
            pieces[:0] = between
        return pieces

    def _segment(
        self,
        ops: Sequence[Op],
        outputs: Mapping[Key, Blob],
        checks: Sequence[tuple[Blob, Op, int]] = (),
        strides: Mapping[str, tuple[int, ...]] = {},
    ) -> _Piece:
        """A piece that runs `ops`, and keeps the array of each blob of `outputs` under its key there."""
        net, copier, made = self.net, Copier(self.net), {blob for op in ops for blob in op.outputs}
        read = [*(blob for op in ops for blob in data_inputs(op)), *outputs.values(), *(blob for blob, _, _ in checks)]
        folded = [blob for blob in read if blob._op and blob in self._constant]
        # A param that the net updates is no constant, and would be packed again after each run.
        own = {blob for blob in read if blob in made or blob in self._constant or isinstance(blob._held, tuple)}
        fed = {blob.name: blob for blob in read if blob not in own}
        copier.counterparts.update({x: copier.target.input(x.name, x.shape, x.dtype) for x in fed.values()})
        for op in (*(needed_ops(net._ops, folded, data_only=True) if folded else ()), *ops):
            copier.copy(op)
        copier.target._outputs.update({str(k): copier[blob] for k, blob in enumerate(outputs.values())})
        copier.target._checks += [(copier[blob], op, position) for blob, op, position in checks]
        names = sorted(unbound_names(copier.target).union(*(op._typed.names for _, op, _ in checks)))
        plan_at = self._compiler(copier.target, strides)
        latest: object = f"{len(ops)} ops that have not run yet"

        def run(arrays: Arrays, sizes: dict[str, int]) -> None:
            nonlocal latest
            latest = plan = plan_at({name: sizes[name] for name in names})
            arrays.update(zip(outputs, plan.run([arrays[fed[name]] for name in plan.feed_names])))

        return _Piece(run, list(fed.values()), lambda: str(latest))

    def _runner(self, op: Op) -> Runner:
        if bodies_of(op):
            return (Branching if op._key == "If" else Iterating)(op, self.device, self._compiler, self._constant)
        return SizeReader(op, self.device) if op._key == "AsSize" else SizeDecider(op, self.device, self._compiler)

    def _dynamic(self, op: Op) -> _Piece:
        runner, names = self._runner(op), decided_names(op)
        held = captured_weights(op, self._constant)
        given = [None if k in held else blob for k, blob in enumerate(op.inputs)]

        def run(arrays: Arrays, sizes: dict[str, int]) -> None:
            results = runner([arrays.get(blob) for blob in given], sizes)  # type: ignore[arg-type, misc]
            arrays.update(zip(op.outputs, results))
            if names:
                shapes = [result.shape for result in results]
                sizes.update(sizes_in(op._typed.outputs, shapes, names))
                sizes.update({name: 0 for name in names if name not in sizes and op._key == "Loop"})
                if [substitute(blob.shape, sizes) for blob in op.outputs] != shapes:
                    raise SchemaError(f"{op.type} gives the shapes {shapes}, where its schema says {op._typed.outputs}")

        def describe() -> str:
            inner = [f"  {role}:\n{textwrap.indent(str(plan), '    ')}" for role, plan in runner.plans().items()]
            return "\n".join([f"{op.type}  {op.outputs[0].name!r}  {op.outputs[0].type}", *inner])

        return _Piece(run, [blob for blob in data_inputs(op) if blob in given], describe)

    def run(self, feeds: Sequence[DeviceArray], given: Sizes) -> list[DeviceArray]:
        """Each segment reads the params for itself, so an update from another thread could fall between two of them.

        If one did, the run is repeated with updates locked out.
        """
        cells = self.net.params._cells.values()
        params = Param.read(cells)
        arrays: Arrays = dict(zip(self.fed, feeds))
        for blob in self._held:
            arrays[blob] = on_device(params.get(blob._held, blob._held), self.device)  # type: ignore[arg-type]
        sizes = dict(given)
        for piece, spent in zip(self.pieces, self._spent):
            piece.run(arrays, sizes)
            for blob in spent:
                del arrays[blob]
        if any(cell.stored is not stored for cell, stored in params.items()):
            with self.net.params._turn.lock:
                return self.run(feeds, given)
        return [arrays[k] if k in arrays else arrays[blob] for k, blob in enumerate(self._results)]


class SegmentedPlan:
    """A segmented net at given sizes, with the members of a `Plan` that callers use."""

    def __init__(self, segmented: Segmented, sizes: Sizes) -> None:
        self._segmented, self._sizes, self.device = segmented, sizes, segmented.device
        self.feed_names, self.output_names = [blob.name for blob in segmented.fed], list(segmented.net._outputs)
        self.updated: list[Param] = [blob._held for blob in segmented.net._updates]  # type: ignore[misc]

    def __str__(self) -> str:
        return "\n\n".join(piece.describe() for piece in self._segmented.pieces)

    def is_current(self) -> bool:
        return True

    def run(self, feeds: Sequence[DeviceArray]) -> list[DeviceArray]:
        return self._segmented.run(feeds, self._sizes)
