"""The properties of an op's results. Each is a function of a trial, which returns if the property holds."""

import contextlib
import sys
from collections.abc import Iterator

import numpy as np

from opframe.battery.guards import POISONS, forced_kernels, is_generated, launch
from opframe.battery.loops import has_written_kernel, is_indexed
from opframe.battery.oracle import Arrays, is_inexact_array
from opframe.battery.trial import (
    INTERPRETED,
    Fault,
    NotApplicable,
    Remark,
    Trial,
    Unchecked,
    blamed,
    poisoning,
    speaks_of_nan,
)
from opframe.compiler.compiled import Compiled
from opframe.compiler.prepared import Prepared, element_strides
from opframe.errors import DeviceError
from opframe.graph.expansion import OTHER_ORDER, compose, through_order
from opframe.graph.net import Net
from opframe.runtime.reference import has_reference
from opframe.runtime.selection import Request, candidates, select
from opframe.runtime.threads import get_num_threads, set_num_threads
from opframe.schema.declaration import as_tuple
from opframe.schema.inference import infer, sizes_in
from opframe.schema.size import substitute
from opframe.schema.tensor import Array, TensorType

_NO_REFERENCE = "the op has no reference; register an of.reference"


def shapes(trial: Trial) -> None:
    """The schema gives the types that the reference gives, also when the sizes are symbolic."""
    schema, typed = trial.schema, trial.typed
    if not has_reference(schema):
        raise Unchecked(_NO_REFERENCE)
    results = trial.oracle.expected
    if len(results) != len(typed.outputs):
        raise Fault(f"the reference gives {len(results)} outputs, and the schema {len(typed.outputs)}")
    decided = sizes_in(trial.declared.outputs, [np.shape(result) for result in results], schema.decides)
    types = trial.outputs_at(decided, "the reference")
    for (operand, tensor), result in zip(schema.by_output(types), results):
        if result is None or (result.shape, result.dtype) != (tensor.shape, tensor.dtype):
            given = None if result is None else f"{result.dtype}{list(result.shape)}"
            raise Fault(f"the reference gives {operand.name} as {given}, but the schema says {tensor}")
    # Sizes of 0 and 1 stay as they are, since broadcasting and empty inputs depend on them.
    sizes = {f"n{size}": size for item in trial.case.inputs if item for size in item[1] if size > 1}
    symbolic = [x and TensorType([f"n{n}" if n > 1 else n for n in x[1]], x[0]) for x in trial.case.inputs]
    try:
        outputs = infer(schema, symbolic, trial.case.attrs).outputs
    except Exception as error:
        raise Unchecked(f"symbolic sizes are not taken: {str(error).splitlines()[0]}") from None
    for name, general, tensor in zip(trial.names, outputs, types):
        if (substitute(general.shape, sizes | decided), general.dtype) != (tensor.shape, tensor.dtype):
            raise Fault(f"on symbolic sizes {name} is {general}, which at {sizes} is not {tensor}")


def rule(trial: Trial) -> None:
    """Nothing is compiled here, so what this finds is a mistake in the rule or in the reference."""
    if not (is_indexed(trial.schema) and trial.schema.rules.reference):
        raise NotApplicable("the op does not have both an indexed rule and a reference")
    trial.expect(trial.interpreter.expected, f"{INTERPRETED}, differs from its reference")


def memory(trial: Trial) -> list[str]:
    """Each kernel writes all of its outputs and nothing else, and reads only its inputs. Gives the kernels' names.

    A kernel runs twice, with other bytes in the memory round its arrays and in its outputs. Its results must agree.
    """
    ran = []
    for forced in forced_kernels(trial):
        first = launch(trial, forced, POISONS[0], checks_memory=True)
        second = launch(trial, forced, POISONS[1], checks_memory=True, at_page=trial.device.name == "cpu")
        for position, (name, one, other) in enumerate(zip(trial.names, first, second)):
            if one is not None and one.shape != other.shape:
                raise Fault(
                    f"{forced.who} reads memory that it has not written, or outside its inputs: "
                    f"with that memory filled otherwise, {name} has the shape {other.shape}, not {one.shape}"
                )
            if one is None or not one.size:
                continue
            untouched = [y.reshape(-1, 1).view(np.uint8) == poison for y, poison in zip((one, other), POISONS)]
            if (unwritten := np.all(untouched, (0, 2))).any():
                index = list(map(int, np.unravel_index(unwritten.argmax(), one.shape)))
                raise Fault(
                    f"{forced.who} left {unwritten.sum()} of {one.size} elements of {name} unwritten, first at {index}"
                )
            if difference := forced.oracle.difference(position, one, other):
                raise Fault(
                    f"{forced.who} reads memory that it has not written, or outside its inputs: "
                    f"with that memory filled otherwise, {name} {difference}"
                )
        ran.append(forced.planned.kernel.name)  # type: ignore[union-attr]
    if not ran:
        raise NotApplicable("the op has no kernel of its own")
    return ran


def kernels(trial: Trial) -> None:
    """Each kernel that takes the call agrees with the reference."""
    ran = False
    for forced in forced_kernels(trial):
        who = forced.who
        if is_indexed(trial.schema):
            is_reference = trial.schema.rules.reference and forced.oracle is not trial.interpreter
            who += f" differs from {'its reference' if is_reference else INTERPRETED}"
        trial.expect(launch(trial, forced, 0, checks_memory=False), who, forced.oracle)
        ran = True
    if not ran:
        raise NotApplicable("the op has no kernel of its own")
    if not has_reference(trial.schema):
        raise Unchecked(_NO_REFERENCE)


@contextlib.contextmanager
def _calling(trial: Trial, who: str) -> Iterator[None]:
    with blamed(who):
        try:
            yield
        except DeviceError as error:
            if trial.device.name != "cpu" and str(error).startswith(f"{trial.schema.name} has no kernel"):
                raise NotApplicable(f"the op has no kernel for the device {trial.device.name}") from None
            raise


def _call(trial: Trial, who: str, arrays: Arrays | None = None) -> Arrays:
    given = trial.arrays if arrays is None else arrays
    with _calling(trial, who):
        results = trial.eager(given)
    trial.expect(results, who)
    return results


def _in_net(trial: Trial, optimize: bool, decomposed: bool = False) -> None:
    """When optimising, the inputs after the first are params, so that they are packed and folded."""
    schema, net, arrays = trial.schema, Net(trial.schema.name), trial.arrays
    who = "its composition" if decomposed else f"a net compiled with optimize={optimize}"
    blobs = [
        None if x is None else net.param(f"x{i}", x) if optimize and i else net.input(f"x{i}", x.shape, x.dtype)
        for i, x in enumerate(arrays)
    ]
    with _calling(trial, who), poisoning(trial.device):
        attrs = trial.case.attrs
        made = compose(schema, trial.declared, *blobs) if decomposed else net._add(schema.key, blobs, **attrs)
        for position, blob in enumerate(as_tuple(made)):
            net.output(f"y{position}", blob)
        run = Compiled(net, trial.device.name, optimize, check_finite=False)
        results = run({f"x{i}": x for i, x in enumerate(arrays) if f"x{i}" in net.inputs})
    trial.expect([np.asarray(trial.device.to_host(result)) for result in results.values()], who)


def on_arrays(trial: Trial) -> None:
    _call(trial, "a call on arrays")


def calls(trial: Trial) -> None:
    """The op is right as a user calls it: on arrays, in a net with and without the passes, and decomposed."""
    on_arrays(trial)
    _in_net(trial, optimize=True)
    if trial.device.name == "cpu":
        _in_net(trial, optimize=False)
    if trial.schema.rules.composition and candidates(trial.schema, trial.typed, trial.device.name):
        _in_net(trial, optimize=False, decomposed=True)
    if not has_reference(trial.schema):
        raise Unchecked(_NO_REFERENCE)


def orders(trial: Trial) -> None:
    """The same call in the other storage order gives the same results, transposed."""
    schema = trial.schema
    if not schema.ordered or schema.order_changes_meaning:
        raise NotApplicable("the order changes the op's meaning" if schema.ordered else "the op has no order")
    order = OTHER_ORDER[trial.typed.attrs["order"]]
    arrays, who = trial.arrays, f"the same call in {order}"
    with _calling(trial, who):
        results = through_order(
            schema,
            order,
            arrays,
            lambda *moved: trial.eager(moved, order=order),
            lambda x, axes: x.transpose(axes).copy(),
        )
    trial.expect(results, f"{who}, transposed back")


def _spread(x: Array) -> Array:
    wide = np.full((*x.shape[:-1], 2 * x.shape[-1]), 77).astype(x.dtype)
    wide[..., ::2] = x
    return wide


def _read_only(x: Array) -> Array:
    x.flags.writeable = False
    return x


_LAYOUTS = {
    "strided": lambda x, device: device.adopt(_spread(x), "an input")[
        (*[slice(None)] * (x.ndim - 1), slice(0, None, 2))
    ],
    "reversed": lambda x, device: np.flip(np.flip(x).copy()),
    "transposed": lambda x, device: np.asfortranarray(x),
    "read-only": lambda x, device: _read_only(x),
}


def layouts(trial: Trial) -> None:
    """The op is right on inputs that are strided, reversed, transposed or read-only."""
    schema, device = trial.schema, trial.device
    for name, lay_out in list(_LAYOUTS.items())[: None if device.name == "cpu" else 1]:
        arrays = [x if x is None or not x.ndim or not x.size else lay_out(x, device) for x in trial.arrays]
        _call(trial, f"a call on {name} inputs", arrays)
        if device.name != "cpu" or schema.view:
            continue
        strides = tuple(None if x is None else element_strides(x) for x in arrays)
        request = Request(schema, trial.typed, device.name, strides=strides)
        for kernel in candidates(schema, trial.typed, device.name)[1:]:  # the call went to the first
            if is_generated(schema, kernel) and not trial.compiles_rule:
                continue
            who = f"the kernel {kernel.name}, on {name} inputs"
            with blamed(who), poisoning(device):
                if kernel.strides and select(request, [kernel]):
                    prepared = Prepared(schema, arrays, trial.case.attrs, device.name, [kernel])
                    trial.expect(as_tuple(prepared(arrays)), who)


def numba_threads() -> int:
    """How many threads a `prange` loop uses, or 0 if none has started them."""
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    return parallel.get_num_threads() if parallel and parallel._is_initialized else 0


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Set the number of threads for a block, and Numba's too if a `prange` kernel has started those."""
    import numba

    before, numbas = get_num_threads(), numba_threads()
    try:
        set_num_threads(count)
        if numbas:
            numba.set_num_threads(min(count, numbas))
        yield
    finally:
        set_num_threads(before)
        if numbas:
            numba.set_num_threads(numbas)


def repeats(trial: Trial) -> None:
    """A run on other data comes in between, to catch what a kernel keeps from run to run."""
    _call(trial, "a first run")
    if not trial.schema.rules.cases and trial.device.name == "cpu":
        _call(trial.varied(seed=trial.case.seed + 1), "a second run, on other values")
    later = _call(trial, "a later run")
    is_exact = is_indexed(trial.schema) and not has_written_kernel(trial.schema, trial.device.name)
    for count in (1, 3) if trial.device.name == "cpu" else ():
        with threads(count):
            results = _call(trial, who := f"a run on {count} thread{'s' * (count > 1)}")
        for name, one, other in zip(trial.names, results, later) if is_exact else ():
            if not np.array_equal(one, other, equal_nan=True):
                raise Fault(f"{who}: the kernel generated from its rule rounds {name} otherwise than before")


def extremes(trial: Trial) -> None:
    """NaN, infinities, huge values and the ends of the integers must be safe. What they give may be left open."""
    special = trial.varied(data="special")
    arrays = special.arrays
    with contextlib.suppress(NotApplicable):
        try:
            memory(special)
        except Fault as fault:
            if fault.__cause__ is None:  # a kernel may turn such values down with an exception
                raise
    # Where inputs multiply, infinity times a padding's 0 is NaN or nothing, as the loop happens to be written.
    defined = speaks_of_nan(trial.schema)
    if not has_reference(trial.schema) or not (trial.schema.is_pointwise or sum(map(is_inexact_array, arrays)) <= 1):
        return
    try:
        _call(special, "on NaN, infinite or huge values")
    except Fault:
        if defined:
            raise
        raise Remark("safe, but unlike the reference, which counts once the op's doc speaks of NaN") from None
