"""A net whose sizes or whose path depend on its data, as ordinary plans with the dynamic ops between them.

Each op goes into the first segment in which its inputs and its sizes are known, so there are as few as can be.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opframe.compiler.dynamic import Compiler, captured_weights, runner_for
from opframe.errors import SchemaError
from opframe.graph.binding import unbound_names
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs, decided_names, names_needed_by
from opframe.graph.queries import constant_blobs, is_dynamic
from opframe.graph.rewriting import Copier, needed_ops
from opframe.graph.state import Param, Stored
from opframe.runtime.devices import Device
from opframe.runtime.schedule import Sizes
from opframe.runtime.weights import on_device
from opframe.schema.inference import sizes_in
from opframe.schema.size import substitute

Arrays = dict[Any, Any]  # by blob, and the results by their positions


class _Part(NamedTuple):
    run: Callable[[Arrays, dict[str, int]], None]  # adds what it computes to the arrays and the sizes
    reads: list[Blob]
    describe: Callable[[], str]


class Segmented:
    def __init__(self, net: Net, device: Device, strides: Mapping[str, tuple[int, ...]], compiler: Compiler) -> None:
        self.net, self.device, self._compiler = net, device, compiler
        self._constant = constant_blobs(net)
        self._results = [*net._outputs.values(), *net._updates.values()]
        self.parts = self._parts()
        read = dict.fromkeys(blob for part in self.parts for blob in part.reads)
        self.fed = [blob for blob in read if blob._op is None and blob._held is None]
        self._held = [blob for blob in read if isinstance(blob._held, Param | Stored)]
        if strided := {blob: blob for blob in self.fed if blob.name in strides}:
            self.parts.insert(0, self._segment([], strided, strides=strides))
        last_reader = {blob: part for part in self.parts for blob in part.reads if blob not in self._results}
        self._spent = [[blob for blob in set(part.reads) if last_reader.get(blob) is part] for part in self.parts]

    def _parts(self) -> list[_Part]:
        known_in: dict[object, int] = {}  # by blob, and by the name of a size
        plain, dynamic = defaultdict[int, list[Op]](list), defaultdict[int, list[Op]](list)
        for op in self.net._ops:
            number = max((known_in.get(need, 0) for need in (*data_inputs(op), *names_needed_by(op))), default=0)
            if op.outputs[0] not in self._constant:
                (dynamic if is_dynamic(op) else plain)[number].append(op)
                known_in.update(dict.fromkeys([*op.outputs, *decided_names(op)], number + is_dynamic(op)))
        # The caller owns each result, so the last segment copies those that no op makes for it alone.
        counts, last = Counter(self._results), max(known_in.values())
        copied = {k: blob for k, blob in enumerate(self._results) if blob not in known_in or counts[blob] > 1}
        parts: list[_Part] = []
        wanted = {blob for blob in self._results if blob in known_in}
        for number in range(last, -1, -1):
            between = [self._dynamic(op) for op in dynamic[number]]
            wanted.update(blob for part in between for blob in part.reads)
            outputs: Arrays = {blob: blob for op in plain[number] for blob in op.outputs if blob in wanted}
            for blob in (blob for part in between for blob in part.reads):
                if isinstance(blob._held, tuple) or (blob._op and blob in self._constant):
                    outputs[blob] = blob
            checks = self.net._checks if number == last else []
            if (outputs := outputs | (copied if number == last else {})) or checks:
                between.insert(0, self._segment(plain[number], outputs, checks))
                wanted.update(between[0].reads)
            parts[:0] = between
        return parts

    def _segment(
        self,
        ops: Sequence[Op],
        outputs: Arrays,
        checks: Sequence[tuple[Blob, Op, int]] = (),
        strides: Mapping[str, tuple[int, ...]] = {},
    ) -> _Part:
        """`outputs` has its blobs by the keys that their arrays get."""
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
        plan_at, latest = self._compiler(copier.target, strides), [f"{len(ops)} ops that have not run yet"]

        def run(arrays: Arrays, sizes: dict[str, int]) -> None:
            latest[0] = plan = plan_at({name: sizes[name] for name in names})
            arrays.update(zip(outputs, plan.run([arrays[fed[name]] for name in plan.feed_names])))

        return _Part(run, list(fed.values()), lambda: str(latest[0]))

    def _dynamic(self, op: Op) -> _Part:
        runner, names = runner_for(op, self.device, self._compiler, self._constant), decided_names(op)
        held = captured_weights(op, self._constant)
        given = [None if k in held else blob for k, blob in enumerate(op.inputs)]

        def run(arrays: Arrays, sizes: dict[str, int]) -> None:
            results = runner([arrays.get(blob) for blob in given], sizes)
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

        return _Part(run, [blob for blob in data_inputs(op) if blob in given], describe)

    def run(self, feeds: Sequence[Any], given: Sizes) -> list[Any]:
        """The plans each read the params for themselves. If some change meanwhile, it runs again with them locked."""
        cells = self.net.params._cells.values()
        params = Param.read(cells)
        arrays: Arrays = dict(zip(self.fed, feeds))
        for blob in self._held:
            arrays[blob] = on_device(params.get(blob._held, blob._held), self.device)  # type: ignore[arg-type]
        sizes = dict(given)
        for part, spent in zip(self.parts, self._spent):
            part.run(arrays, sizes)
            for blob in spent:
                del arrays[blob]
        if any(cell.stored is not stored for cell, stored in params.items()):
            with self.net.params._turn.lock:
                return self.run(feeds, given)
        return [arrays[k] if k in arrays else arrays[blob] for k, blob in enumerate(self._results)]


class SegmentedPlan:
    """What callers use of a `Plan`."""

    def __init__(self, segmented: Segmented, sizes: Sizes) -> None:
        self._segmented, self._sizes, self.device = segmented, sizes, segmented.device
        self.feed_names, self.output_names = [blob.name for blob in segmented.fed], list(segmented.net._outputs)
        self.updated: list[Param] = [blob._held for blob in segmented.net._updates]  # type: ignore[misc]

    def __str__(self) -> str:
        return "\n\n".join(part.describe() for part in self._segmented.parts)

    def is_current(self) -> bool:
        return True

    def run(self, feeds: Sequence[Any]) -> list[Any]:
        return self._segmented.run(feeds, self._sizes)
