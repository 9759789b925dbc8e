"""`of.grad`: reverse-mode differentiation that appends ops to the net."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opframe.errors import GradientError, ShapeError
from opframe.grad.makers import carries_gradient, input_gradients, is_written, zeros_like
from opframe.grad.partials import Partials
from opframe.graph.expansion import DEEPEST_COMPOSITION, compose, in_float32
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, listed
from opframe.graph.rewriting import check_stands_for, needed_ops
from opframe.graph.state import Param
from opframe.schema.tensor import is_float, shapes_differ
from opframe.schema.widening import widened_positions


def grad(outputs: Blob | Sequence[Blob], inputs: Blob | str | Iterable[Blob | str], seed: object = None) -> Any:
    """Append the ops that give the gradient of `outputs` for each of `inputs`, and give those blobs.

    An input is a blob or a name, such as a param's. `seed` is the upstream gradient: a blob or an array, or a list of
    them for a list of outputs. It may be left out for a scalar. An input on which the outputs do not vary gets zeros.
    """
    several = isinstance(outputs, list | tuple)
    ys: list[Any] = list(outputs) if several else [outputs]
    seeds: object = [None] * len(ys) if seed is None else seed if several else [seed]
    if not several and isinstance(seed, list | tuple) and len(seed) == 1 and isinstance(seed[0], Blob):
        seeds = seed
    if not ys or not isinstance(ys[0], Blob):
        raise GradientError(f"of.grad differentiates blobs of a net, but is given {outputs!r:.80}")
    if not isinstance(seeds, list | tuple) or len(seeds) != len(ys):
        raise GradientError(f"of.grad needs a list of {len(ys)} seeds, one for each output")
    xs = [ys[0].net._find_param(x) if isinstance(x, str) else x for x in listed(inputs)]
    gradients = tuple(zeros_like(x) if found is None else found for x, found in zip(xs, backward(ys, xs, seeds)))
    return gradients[0] if isinstance(inputs, Blob | str) else gradients


def backward(ys: Sequence[Blob], xs: Sequence[Blob], seeds: Sequence[object], since: int = 0) -> list[Blob | None]:
    """Append the gradients of `ys` for `xs`, and give them, with `None` for an input that no gradient reaches.

    A caller who knows that no op before `net._ops[since]` reads any of `xs` saves a walk over the whole net.
    """
    net = ys[0].net
    for blob in (*ys, *xs):
        if not is_float(net._check_own(blob, "what is differentiated").dtype):
            maker = f", an output of {blob._op.type}," if blob._op else ""
            raise GradientError(f"only float tensors have gradients, but {blob.name!r}{maker} is {blob.type}")
    with net._all_or_nothing():
        first_op, first_blob = len(net._ops), len(net._blobs)
        backward_pass = _BackwardPass(net, xs)
        for y, given in zip(ys, seeds):
            backward_pass.partials_of(y).add(_seed_for(y, given))
        backward_pass.run(needed_ops(net._ops[since:], ys))
        backward_pass.refuse_cut_off()
        gradients = [backward_pass.total(x) for x in xs]
        _drop_unused(net, first_op, first_blob, [blob for blob in gradients if blob is not None])
    net._gradients.update((g, x) for x, g in zip(xs, gradients) if g is not None and isinstance(x._held, Param))
    return gradients


def _seed_for(y: Blob, seed: object) -> Blob:
    if seed is None:
        if any(size != 1 for size in y.shape):
            raise GradientError(f"of.grad needs a seed, because {y.name!r} is {y.type} and not a scalar")
        seed = np.ones((1,) * y.ndim, y.dtype)
    seed = y.net._as_blob(seed, "the seed", y.dtype)
    if seed.dtype != y.dtype or shapes_differ(seed.shape, y.shape):
        raise ShapeError(f"the seed of {y.name!r} must be {y.type} as it is, but is {seed.type}")
    return seed


class _BackwardPass:
    """Marks the blobs that vary with the sources, and then visits their ops from the last to the first.

    At each op, the gradients of its outputs are complete, and give partial gradients for its inputs. An op that has
    no gradient of its own is decomposed, and the ops that stand for it are visited next.
    """

    def __init__(self, net: Net, sources: Sequence[Blob]) -> None:
        self.net = net
        self.varying = set(sources)
        self.partials: dict[Blob, Partials] = {}
        # A gradient cannot pass through integers. Giving 0 would hide that, unless the op says `gradient: none`.
        # This maps each blob that varies only by way of such integers to the op that made them.
        self.cut_off: dict[Blob, Op] = {}

    def partials_of(self, blob: Blob) -> Partials:
        if blob not in self.partials:
            self.partials[blob] = Partials(blob)
        return self.partials[blob]

    def total(self, blob: Blob) -> Blob | None:
        return self.partials[blob].total() if blob in self.partials else None

    def _varying_inputs(self, op: Op) -> list[int]:
        return [i for i, blob in enumerate(op.inputs) if blob in self.varying and carries_gradient(op._schema, i)]

    def _mark(self, ops: Sequence[Op], depth: int) -> list[tuple[Op, int]]:
        """Mark the outputs that vary, and list their ops, each with its depth among compositions."""
        reached = []
        for op in ops:
            self._mark_cut_off(op)
            if self._varying_inputs(op):
                self.varying.update(blob for blob in op.outputs if is_float(blob.dtype))
                reached.append((op, depth))
        return reached

    def _mark_cut_off(self, op: Op) -> None:
        schema = op._schema
        for position, blob in enumerate(op.inputs):
            if blob in self.cut_off and not is_float(blob.dtype) and carries_gradient(schema, position):
                self.cut_off.update(dict.fromkeys(op.outputs, self.cut_off[blob]))
                self.varying.update(output for output in op.outputs if is_float(output.dtype))
        wanted = {schema.input_at(position).name for position in self._varying_inputs(op)}
        # A built-in op that gives only integers has a composition so that it can run, and not for its gradient.
        is_composed = schema.rules.composition and (
            not schema.is_built_in or any(is_float(y.dtype) for y in op.outputs)
        )
        if wanted and not (is_written(schema, wanted) or schema.has_loop or is_composed):
            self.cut_off.update((blob, op) for blob in op.outputs if not is_float(blob.dtype))

    def refuse_cut_off(self) -> None:
        for blob, op in self.cut_off.items():
            if blob in self.partials:
                raise GradientError(
                    f"{op.type} gives integers and has no gradient, but {blob.name!r} is made from them and needs "
                    f"one; differentiate the float net, or give the op `gradient: none`\n  added at {op.origin}"
                )

    def run(self, ops: Sequence[Op]) -> None:
        pending = self._mark(ops, 0)
        while pending:
            op, depth = pending.pop()
            if not any(blob in self.partials for blob in op.outputs):
                continue
            with self.net._added_at(op.origin):
                upstream = [self.total(blob) for blob in op.outputs]
                positions = self._varying_inputs(op)
                has_own = is_written(op._schema, {op._schema.input_at(k).name for k in positions})
                # A gradient that a plugin has written stays in 16 bits, since the plugin may have kernels for those.
                if widened_positions(op._schema, op._typed.inputs) and (op._schema.is_built_in or not has_own):
                    pending += self._mark(self._widen(op, upstream), depth)
                elif op._schema.has_loop or has_own:
                    self._pass_back(op, upstream, positions)
                else:
                    pending += self._mark(self._decompose(op, upstream, positions, depth), depth + 1)

    def _pass_back(self, op: Op, upstream: Sequence[Blob | None], positions: Sequence[int]) -> None:
        first = len(self.net._ops)
        partials = input_gradients(op, upstream, positions)
        made = set(self.net._ops[first:])
        for position, partial in zip(positions, partials):
            if partial is not None:
                self.partials_of(op.inputs[position]).add(partial, is_new=partial._op in made)

    def _widen(self, op: Op, upstream: Sequence[Blob | None]) -> list[Op]:
        """The gradient of an op on 16-bit floats is that of the op in float32, so it is rounded only once."""
        first = len(self.net._ops)
        self._seed(op, in_float32(self.net, op, *op.inputs), upstream)
        return self.net._ops[first:]

    def _decompose(self, op: Op, upstream: Sequence[Blob | None], positions: Sequence[int], depth: int) -> list[Op]:
        """Decompose the op, and seed what stands for its outputs."""
        first = len(self.net._ops)
        if depth >= DEEPEST_COMPOSITION:
            raise GradientError(f"{op.type}: compositions nest past the limit of {DEEPEST_COMPOSITION} levels")
        if not op._schema.rules.composition:
            names = ", ".join(dict.fromkeys(op._schema.input_at(position).name for position in positions))
            raise GradientError(
                f"{op.type} has no gradient written for {names}, so differentiation stops there; "
                f"add `gradient` to its schema, or register an of.gradient\n  added at {op.origin}"
            )
        self._seed(op, compose(op._schema, op._typed, *op.inputs), upstream)
        return self.net._ops[first:]

    def _seed(self, op: Op, outputs: Sequence[Blob], upstream: Sequence[Blob | None]) -> None:
        for old, new, given in zip(op.outputs, outputs, upstream):
            check_stands_for(op, old, new)
            if given is not None:
                self.partials_of(new).add(given)


def _drop_unused(net: Net, first_op: int, first_blob: int, gradients: Sequence[Blob]) -> None:
    """Remove the new ops and blobs that no gradient needs. A gradient maker may build more than it is asked for."""
    net._ops[first_op:] = kept = needed_ops(net._ops[first_op:], gradients)
    used = {*gradients, *(blob for op in kept for blob in (*op.inputs, *op.outputs))}
    for blob in list(itertools.islice(reversed(net._blobs.values()), len(net._blobs) - first_blob)):
        if blob not in used and not isinstance(blob._held, Param):
            del net._blobs[blob.name]
