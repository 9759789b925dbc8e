"""The properties of an op's gradients. They run on the CPU, and in float64 where the op has it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opframe.battery.oracle import RELATIVE, Arrays, Float64Oracle, Oracle, is_float, precision, widened
from opframe.battery.trial import Fault, NotApplicable, Trial, Unchecked, Undefined, blamed, poisoning
from opframe.compiler.compiled import Compiled
from opframe.errors import GradientError, ShapeError
from opframe.grad.backward import grad
from opframe.grad.checker import WrongGradient, compare_gradients
from opframe.grad.differences import Differences
from opframe.grad.makers import carries_gradient
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.runtime.reference import has_reference
from opframe.runtime.selection import array_type
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import HALVES, Array, Shape
from opframe.schema.widening import is_widened

_MOST_SINGLY = 4  # elements that are moved one by one; a larger input is moved along a few random directions
_SINGLE_PRECISION = 2e-4

Function = Callable[..., list[Blob]]  # from blobs to float blobs


def _in_floats(trial: Trial, dtype: str = "float64") -> Trial:
    """The case on smooth data, with every type variable that can be `dtype` set to it."""
    schema, case = trial.schema, trial.case

    def chosen(variable: str, own: str) -> str:
        if np.dtype(dtype) in schema.types.get(variable, ()):
            return dtype
        return "float32" if np.dtype(own) in HALVES and is_widened(schema, variable) else own

    inputs = [item and (chosen(operand.dtype, item[0]), item[1]) for operand, item in schema.by_input(case.inputs)]
    casts = [name for name, value in case.attrs.items() if schema.attrs[name].kind == "dtype" and "float" in value]
    attrs = case.attrs | dict.fromkeys(casts, dtype)
    try:
        smooth = case._replace(inputs=tuple(inputs), attrs=attrs, data=case.data.replace("ties", "normal"))
        result = Trial(schema, smooth, "cpu")
    except ShapeError:
        raise NotApplicable("the op has no float inputs") from None
    if not all(np.isfinite(y).all() for y in result.oracle.expected if is_float(y)):
        raise Undefined("the op's results are never finite")
    return result


def _function(trial: Trial, every_output: bool = False) -> Function:
    """The op as a function of blobs. Some cases keep only one output, so that the others get no upstream gradient."""
    floats = [position for position, tensor in enumerate(trial.typed.outputs) if is_float(tensor)]
    if not floats:
        raise NotApplicable("the op has no float outputs")
    if trial.case.seed % 2 and not every_output:
        floats = [floats[trial.case.seed // 2 % len(floats)]]

    def function(*blobs: Blob | None) -> list[Blob]:
        net = next(blob for blob in blobs if blob is not None).net
        outputs = as_tuple(net._add(trial.schema.key, blobs, **trial.case.attrs))
        return [_padded(outputs[position], trial.typed.outputs[position].shape) for position in floats]

    return function


def _padded(y: Any, shape: Shape) -> Any:
    """Pad a blob or an array with zeros up to the bound of a decided size, so that differences of it can be taken."""
    if y.shape == shape:
        return y
    ends = [bound - size for bound, size in zip(shape, y.shape)]
    if isinstance(y, np.ndarray):
        return np.pad(y, [(0, end) for end in ends])
    return y.net._add("Pad", [y], pads=[0] * y.ndim + ends)


def _blobs(arrays: Arrays) -> tuple[Net, list[Any]]:
    net = Net("battery")
    return net, [None if x is None else net.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]


def _written(function: Function, arrays: Arrays, positions: Sequence[int]) -> list[int]:
    """Those of `positions` whose gradient can be built."""
    net, blobs = _blobs(arrays)
    outputs = function(*blobs)
    seeds = [net.input(f"dy{i}", y.shape, y.dtype) for i, y in enumerate(outputs)]
    found = []
    for position in positions:
        try:
            grad(outputs, [blobs[position]], seed=seeds)
            found.append(position)
        except GradientError as error:
            if "has no gradient written" not in str(error):
                raise
    return found


def _varying(trial: Trial) -> list[int]:
    found = [i for i, tensor in enumerate(trial.typed.inputs) if is_float(tensor) and carries_gradient(trial.schema, i)]
    if not found:
        raise NotApplicable("no input carries a gradient")
    return found


def _upstream(function: Function, arrays: Arrays, seed: int) -> list[Array]:
    rng = np.random.default_rng([seed, 3])
    return [np.asarray(rng.standard_normal(array_type(y).shape), y.dtype) for y in function(*_blobs(arrays)[1])]


def _backward(function: Function, count: int, positions: Sequence[int]) -> Function:
    """From the `count` inputs and then the upstream gradients, to the gradients at `positions`."""
    return lambda *blobs: list(grad(function(*blobs[:count]), [blobs[i] for i in positions], seed=list(blobs[count:])))


def _runner(function: Function, arrays: Arrays, optimize: bool = False) -> Callable[[Arrays], Arrays]:
    net, blobs = _blobs(arrays)
    for position, blob in enumerate(function(*blobs)):
        net.output(f"y{position}", blob)
    run = Compiled(net, "cpu", optimize, check_finite=False)
    return lambda given: list(run({f"x{i}": x for i, x in enumerate(given) if x is not None}).values())


def _by_differences(trial: Trial, function: Function, arrays: Arrays, positions: list[int], names: list[str]) -> None:
    try:
        compare_gradients(function, arrays, positions, trial.case.seed, _MOST_SINGLY)
    except WrongGradient as wrong:
        raise Fault(f"for {names[wrong.position]}, {wrong.finding}") from None


def _against_reference(trial: Trial, positions: list[int], names: list[str]) -> None:
    """Check an op that lacks float64 against differences of its reference, which is given float64 all the same."""
    if not has_reference(trial.schema):
        raise Unchecked("finite differences need float64, or a reference")
    function, arrays = _function(trial, every_output=True), trial.arrays
    upstream = _upstream(function, arrays, trial.case.seed)
    analytic = _runner(_backward(function, len(arrays), positions), arrays + upstream)(arrays + upstream)
    wide = widened(arrays)
    if any(is_float(y) and y.size and y.dtype != np.float64 for y in trial.reference(wide)):
        raise Unchecked("finite differences need float64, or a reference that keeps it when it is given float64")
    for position, gradient in zip(positions, analytic):

        def weighted(flat: Array, position: int = position) -> Array:
            results = trial.reference([*wide[:position], flat.reshape(wide[position].shape), *wide[position + 1 :]])
            pairs = zip(filter(is_float, results), upstream)
            return np.concatenate([(_padded(y, dy.shape) * dy).ravel() for y, dy in pairs])

        differences = Differences(weighted, wide[position], gradient.astype(np.float64), 0, _SINGLE_PRECISION)
        for mismatch in itertools.islice(differences.mismatches(np.random.default_rng(trial.case.seed)), 4):
            if mismatch.is_smooth:
                raise Fault(f"for {names[position]}, {mismatch.describe(gradient.shape)}")


def _is_double(trial: Trial) -> bool:
    return all(t.dtype == np.float64 for t in (*trial.typed.inputs, *trial.typed.outputs) if is_float(t))  # type: ignore[union-attr]


def _in_lower_precision(trial: Trial, dtype: str, positions: list[int], names: list[str]) -> None:
    """Check the gradient as training runs it, optimised and in `dtype`, against the float64 one that has passed."""
    single = _in_floats(trial, dtype)
    function, arrays = _function(single), single.arrays
    given = arrays + _upstream(function, arrays, trial.case.seed)
    exact = _runner(_backward(_function(trial), len(arrays), positions), widened(given))
    results = _runner(_backward(function, len(arrays), positions), given, optimize=True)(given)
    oracle = Float64Oracle(exact, given, [result.dtype for result in results], single.last_places)
    for index, (position, result) in enumerate(zip(positions, results)):
        if difference := oracle.difference(index, result):
            raise Fault(f"in {dtype} and optimised, the gradient for {names[position]} {difference}")


def gradient(original: Trial) -> None:
    trial = _in_floats(original)
    function, arrays, varying = _function(trial), trial.arrays, _varying(trial)
    names = [operand.name for operand, _ in trial.schema.by_input(arrays)]
    with blamed("the gradient"), poisoning(trial.device):
        positions = _written(function, arrays, varying)
        if positions and _is_double(trial):
            _by_differences(trial, function, arrays, positions, names)
            dtype, *others = {x[0] for i in positions if (x := original.case.inputs[i])}
            if not others and dtype in ("float32", "float16", "bfloat16"):
                _in_lower_precision(trial, dtype, positions, names)
        elif positions:
            _against_reference(trial, positions, names)
    if missing := [names[position] for position in varying if position not in positions]:
        raise Unchecked(f"no gradient is written for {', '.join(dict.fromkeys(missing))}")


def second_gradient(original: Trial) -> None:
    trial = _in_floats(original)
    function, arrays = _function(trial), trial.arrays
    with blamed("the second gradient"), poisoning(trial.device):
        if not (first := _written(function, arrays, _varying(trial))) or not _is_double(trial):
            raise NotApplicable("the op has no first gradient in float64")
        given = arrays + _upstream(function, arrays, trial.case.seed)
        backward = _backward(function, len(arrays), first)
        if not (second := _written(backward, given, [*first, *range(len(arrays), len(given))])):
            raise NotApplicable("the op stops at its first gradient")
        names = [operand.name for operand, _ in trial.schema.by_input(arrays)]
        _by_differences(trial, backward, given, second, names + ["the upstream gradient"] * len(given))


def linearity(original: Trial) -> None:
    """An op that is declared linear is so, and its gradient is its adjoint: <f(x), y> = <x, f'(y)>."""
    if not original.schema.linear:
        raise NotApplicable("the op is not declared linear")
    trial = _in_floats(original)
    schema, arrays, function = trial.schema, trial.arrays, _function(trial, every_output=True)
    linear = [i for i, (o, x) in enumerate(schema.by_input(arrays)) if o.name in schema.linear and is_float(x)]
    if not linear or any(schema.input_at(position).values for position in linear):
        raise NotApplicable("the op is linear in no float input of any value")
    rng = np.random.default_rng([trial.case.seed, 4])
    others = [np.asarray(rng.standard_normal(x.shape), x.dtype) if i in linear else x for i, x in enumerate(arrays)]
    mixed = [np.asarray(a - 2 * b) if i in linear else a for i, (a, b) in enumerate(zip(arrays, others))]
    with blamed("the op"), poisoning(trial.device):
        run = _runner(function, arrays)
        results, oracle = run(arrays), Oracle(run, mixed)
        for position, (one, other) in enumerate(zip(results, run(others))):
            if difference := oracle.difference(position, np.asarray(one - 2 * other)):
                raise Fault(f"the op is declared linear, but f(a) - 2 f(b), against f(a - 2 b), {difference}")
        if _written(function, arrays, [i for i in linear if carries_gradient(schema, i)]) != linear:
            return
        upstream = _upstream(function, arrays, trial.case.seed)
        pulled = _runner(_backward(function, len(arrays), linear), arrays + upstream)(arrays + upstream)
    sides = [
        np.concatenate([(a.astype(np.float64) * b).ravel() for a, b in pairs])
        for pairs in (zip(results, upstream), zip([arrays[i] for i in linear], pulled))
    ]
    relative = RELATIVE[min(map(precision, (*results, *pulled)))]
    left, right = (float(side.sum()) for side in sides)
    if not abs(left - right) <= relative * (1 + sum(float(np.linalg.norm(side)) for side in sides)):
        raise Fault(f"the gradient is not the op's adjoint: <f(x), y> = {left:.9g}, but <x, f'(y)> = {right:.9g}")
