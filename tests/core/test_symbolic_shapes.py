"""A symbolic shape, once bound, is the shape that the numbers give: for every op, and for its gradient."""

import itertools
from random import Random

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.battery.generation import generate
from opframe.schema import catalog
from opframe.schema.declaration import as_tuple
from opframe.schema.inference import infer
from opframe.schema.size import substitute, symbol

BUILT_IN = [name for name in catalog.schemas if name in catalog.built_in]
T, K = of.Size("T"), of.Size("K")


class Disguise:
    """Writes numbers as expressions, whose sign cannot be told from the text, and keeps their names' values."""

    def __init__(self, rng):
        self.rng, self.values = rng, {}

    def name(self, value):
        self.values[name := f"n{len(self.values)}"] = value
        return symbol(name)

    def __call__(self, number):
        if isinstance(number, tuple):
            return tuple(map(self, number))
        spare = abs(number) + self.rng.randrange(3)
        if spare > 2**40 or self.rng.random() < 0.2:
            return number
        return self.rng.choice(
            [
                lambda: self.name(number) if number >= 0 else -self.name(-number),
                lambda: self.name(number + spare) - spare,
                lambda: spare - self.name(spare - number),
                lambda: self.name(number + spare) - self.name(spare),
                lambda: (self.name(2 * (number + spare) + 1) - 2 * spare) // 2,
            ]
        )()


def size_attributes(schema, attrs):
    return [name for name, value in attrs.items() if schema.attrs[name].kind in ("size", "sizes") and value is not None]


def valid_calls(schema, rng):
    """The battery's small cases, and those of their variants with sizes of 0, 1 or less that are still valid."""
    for case in itertools.islice(generate(schema, 0, most_work=2000), 12):
        for attempt in range(8):
            # One table for all inputs keeps equal sizes equal, and one for each makes them broadcast.
            table = {size: rng.choice([0, 1, size, size]) for size in range(9) if attempt}
            inputs = []
            for item in case.inputs:
                shape = item and [1 if attempt > 4 and rng.random() < 0.3 else table.get(n, n) for n in item[1]]
                inputs.append(item and of.TensorType(shape, item[0]))
            attrs = dict(case.attrs)
            for name in size_attributes(schema, attrs):
                sizes = tuple(
                    rng.randint(-5, 5) if attempt % 4 == 3 else table.get(n, n) for n in as_tuple(attrs[name])
                )
                attrs[name] = sizes if schema.attrs[name].kind == "sizes" else sizes[0]
            try:
                yield inputs, attrs, infer(schema, inputs, attrs).outputs
            except of.ShapeError:
                continue


def disguised(schema, inputs, attrs, disguise):
    types = [tensor and of.TensorType(disguise(tensor.shape), tensor.dtype) for tensor in inputs]
    sizes = {name: disguise(attrs[name]) for name in size_attributes(schema, attrs)}
    if schema.name == "Reshape":  # a written 0 or -1 is an instruction, which a symbolic size never is
        sizes["shape"] = tuple(old if old <= 0 else new for old, new in zip(attrs["shape"], sizes["shape"]))
    if schema.name in ("GatherND", "ScatterND"):  # the number of coordinates decides a rank
        types[1] = of.TensorType((*types[1].shape[:-1], inputs[1].shape[-1]), types[1].dtype)
    return types, attrs | sizes


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_bound_shape_is_the_shape_that_the_numbers_give(name):
    schema, rng, checked = catalog.get(name), Random(name), 0
    for inputs, attrs, expected in valid_calls(schema, rng):
        disguise = Disguise(rng)
        call = disguised(schema, inputs, attrs, disguise)
        shapes = [substitute(tensor.shape, disguise.values) for tensor in infer(schema, *call).outputs]
        assert shapes == [tensor.shape for tensor in expected], (call, disguise.values)
        checked += 1
    assert checked >= 12


def with_gradients(name, types, attrs, names=()):
    """The op and its gradients, as a net with an input for each name, which gives that name its value."""
    net = of.Net()
    for size in names:
        net.input(size, (size,))
    inputs = [tensor and net.input(f"x{i}", tensor.shape, tensor.dtype) for i, tensor in enumerate(types)]
    results = net.add(name, inputs, **attrs)
    ys = [y for y in (results if isinstance(results, tuple) else [results]) if y.dtype.name in ("float32", "float64")]
    xs = [x for x in inputs if x is not None and x.dtype.name in ("float32", "float64")]
    return net, list(zip(xs, of.grad(ys, xs, seed=ys))) if ys else []


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_symbolic_gradient_binds_wherever_its_op_does(name):
    schema, rng = catalog.get(name), Random(name)
    for inputs, attrs, _ in itertools.islice(valid_calls(schema, rng), 0, None, 3):
        try:
            with_gradients(name, inputs, attrs)
        except of.GradientError as error:
            assert "has no gradient written" in str(error)
            continue
        disguise = Disguise(rng)
        net, pairs = with_gradients(name, *disguised(schema, inputs, attrs, disguise), disguise.values)
        bound = net.infer_shapes({size: (value,) for size, value in disguise.values.items()})
        for blob in net.blobs.values():
            assert substitute(blob.shape, disguise.values) == bound[blob.name].shape, (blob, disguise.values)
        assert all(bound[x.name] == bound[dx.name] for x, dx in pairs)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_counts_rightly_whatever_the_signs_of_its_bounds(step):
    bounds = [0, 2, -2, 2**63 - 1, -(2**63), K, -K, K - 3, 1 - T, T - 1, T - 3, T - K, T + 1]
    for start, end in itertools.product(bounds, repeat=2):
        (count,) = ops.Slice(of.Net().input("x", (T,)), starts=start, ends=end, steps=step).shape
        for known in ({"T": t, "K": k} for t in (0, 1, 2, 5) for k in (0, 1, 4, 7)):
            first, last = substitute((start, end), known)
            first = max(first, -known["T"]) if known["T"] else first  # ONNX clamps a backward slice's start
            assert substitute(count, known) == len(range(known["T"])[first:last:step]), (start, end, known)


def test_a_mean_over_a_slice_that_starts_from_the_end():
    net = of.Net()
    y = ops.Slice(net.input("x", (T,)), starts=1 - T, ends=99)
    net.output("mean", ops.ReduceSum(y) / y.shape[0])
    assert of.compile(net)({"x": [6] * 5})["mean"] == 6


def test_slices_of_slices_keep_short_sizes():
    x = of.Net().input("x", (T,))
    assert ops.Slice(x, starts=1, ends=T).shape == ops.Slice(x, starts=0, ends=T - 1).shape == ("max(0, T - 1)",)
    for _ in range(12):
        x = ops.Slice(x, starts=1, ends=x.shape[0] - 1)
    assert substitute(x.shape, {"T": 30}) == (6,)


def test_sizes_of_0_and_1_broadcast_to_0(tmp_path):
    net = of.Net()
    a, b = net.input("a", ("A", 2)), net.input("b", ("B", 2))
    assert (a * b).shape == (b + a * b - a).shape == ("broadcast(A, B)", 2)
    for name, gradient in zip(("da", "db"), of.grad(ops.ReduceSum(a * b), [a, b])):
        net.output(name, gradient)
    net.save(tmp_path / "net.safetensors")
    results = of.compile(of.load(tmp_path / "net.safetensors"))({"a": np.ones((0, 2), "float32"), "b": [[1, 2]]})
    assert results["da"].shape == (0, 2) and results["db"].tolist() == [[0, 0]]


def test_a_requirement_does_not_take_a_symbolic_size_for_true():
    with declared("Even: {inputs: {X: 'float32[N]'}, outputs: {Y: 'float32[N]'}, require: [not N % 2]}"):
        net = of.Net()
        y = ops.Even(net.input("x", ("N",)))
        assert net.infer_shapes({"x": (4,)})[y.name].shape == (4,)
        with pytest.raises(of.ShapeError, match="N = 3"):
            net.infer_shapes({"x": (3,)})
