"""Each built-in op that has both: the speed of its rule's generated kernel over that of its hand-written one.

Above 1, the rule is faster. Both sides fill the same preallocated outputs, and their results are compared.
A hand-written kernel that serves only the other order pays for its transposes, as it does in an eager call.

    python benchmarks/rules_against_kernels.py [OP ...] [--threads N] [--smoke]
"""

import argparse
import collections
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from harness import machine, print_table

import opframe as of
from opframe.compiler.prepared import Prepared
from opframe.compiler.profiling import best_seconds
from opframe.runtime.registry import kernels_for
from opframe.runtime.selection import Request, select
from opframe.schema import catalog
from opframe.schema.declaration import OpSchema
from opframe.schema.inference import Typed, infer
from opframe.schema.tensor import Array, TensorType

rng = np.random.default_rng(0)


class Layer(NamedTuple):
    """One call, with channels first."""

    op: str
    inputs: Sequence[Array]
    attrs: dict[str, object]


def normal(*shape: int) -> Array:
    return rng.standard_normal(shape, np.float32)


def typed_call(op: str, inputs: Sequence[Array], attrs: dict[str, object]) -> Typed:
    return infer(catalog.get(op), [TensorType(x.shape, x.dtype) for x in inputs], attrs)


def upstream(forward: Layer) -> Array:
    return rng.standard_normal(typed_call(*forward).outputs[0].shape, np.float32)


def window_layers() -> Iterator[Layer]:
    for shape, window in [
        ((8, 64, 112, 112), {"kernel": 3, "stride": 2, "pad": 1}),
        ((8, 128, 56, 56), {"kernel": 2, "stride": 2}),
        ((8, 192, 28, 28), {"kernel": 3, "pad": 1}),
        ((2, 32, 16, 56, 56), {"kernel": 2, "stride": 2}),
    ]:
        x, attrs = normal(*shape), dict[str, object](window)
        yield (pool := Layer("MaxPool", [x], attrs))
        yield Layer("MaxPoolGradient", [dy := upstream(pool), x], attrs)
        yield Layer("AveragePool", [x], attrs)
        yield Layer("AveragePoolGradient", [dy], attrs | {"size": shape[2:]})
    for shape, window in [
        ((1, 64, 56, 56), {"kernel": 3, "pad": 1}),
        ((4, 3, 224, 224), {"kernel": 7, "stride": 2, "pad": 3}),
        ((8, 256, 14, 14), {"kernel": 3, "pad": 2, "dilation": 2}),
    ]:
        yield (unfold := Layer("Im2Col", [normal(*shape)], dict(window)))
        yield Layer("Col2Im", [upstream(unfold)], unfold.attrs | {"size": shape[2:]})


def sampling_layers() -> Iterator[Layer]:
    for shape, mode, padding in [
        ((8, 64, 56, 56), "linear", "zeros"),
        ((8, 3, 224, 224), "linear", "zeros"),
        ((8, 16, 56, 56), "linear", "reflection"),
        ((8, 16, 56, 56), "nearest", "border"),
        ((8, 16, 56, 56), "cubic", "zeros"),
        ((2, 8, 32, 32, 32), "linear", "zeros"),
    ]:
        rank = len(shape) - 2
        theta = np.eye(rank, rank + 1, dtype=np.float32) + 0.25 * normal(shape[0], rank, rank + 1)
        x, grid = normal(*shape), of.ops.AffineGrid(theta, size=shape)
        yield (sample := Layer("GridSample", [x, grid], {"mode": mode, "padding_mode": padding}))
        yield Layer("GridSampleGradient", [upstream(sample), x, grid], sample.attrs)


def movement_layers() -> Iterator[Layer]:
    """An op with no order is given an image with channels first, and one with channels last."""
    for shape, group in [((8, 116, 28, 28), 2), ((8, 240, 28, 28), 3), ((32, 464, 7, 7), 8)]:
        yield Layer("ChannelShuffle", [normal(*shape)], {"group": group})
        yield Layer("ChannelShuffleGradient", [normal(*shape)], {"group": group})
    for shape, channels, space in [((8, 64, 56, 56), 1, (2, 3)), ((8, 56, 56, 64), 3, (1, 2))]:
        x = normal(*shape)
        yield Layer("Identity", [x], {})
        yield Layer("Transpose", [x], {"axes": (0, 2, 3, 1) if channels == 1 else (0, 3, 1, 2)})
        yield Layer("Expand", [x.mean(space, keepdims=True)], {"shape": shape})
        yield Layer("Concat", [x, normal(*shape)], {"axis": channels})
        for mode in ("constant", "reflect"):
            yield Layer("Pad", [x], {"pads": [int(axis in space) for axis in range(4)] * 2, "mode": mode})
        for cut in (
            Layer("Slice", [x], {"starts": 0, "ends": 32, "axes": channels}),
            Layer("Slice", [x], {"starts": (0, 0), "ends": (56, 56), "axes": space, "steps": (2, 2)}),
        ):
            yield cut
            yield Layer("SliceGradient", [upstream(cut), x], cut.attrs)


def transformer_layers() -> Iterator[Layer]:
    """A prompt of 128 tokens, and then one token."""
    for tokens in (128, 1):
        keys, values = normal(1, 12, 128, 64), normal(1, 12, 128, 64)
        yield Layer("Attention", [normal(1, 12, tokens, 64), keys, values], {})
        codes = rng.integers(256, size=(1536, 18, 16), dtype=np.uint8)
        yield Layer("MatMulNBits", [normal(tokens, 576), codes, normal(1536, 18)], {"block_size": 32})


def other_layers() -> Iterator[Layer]:
    for shape, axis in [((256, 1000), 1), ((96, 128, 128), 2), ((8, 21, 64, 64), 1), ((8, 64, 64, 21), 3)]:
        yield Layer("Softmax", [normal(*shape)], {"axis": axis})
        yield Layer("LogSoftmax", [normal(*shape)], {"axis": axis})
    for rows, classes in [(256, 1000), (4096, 10), (64, 30000)]:
        yield Layer("SoftmaxWithLoss", [normal(rows, classes), rng.integers(classes, size=rows)], {})
    for shape in [(256, 4096), (8, 512, 7, 7)]:
        yield Layer("RandomUniform", [np.array(7)], {"shape": shape})


def layers() -> Iterator[Layer]:
    for family in (window_layers, sampling_layers, movement_layers, transformer_layers, other_layers):
        yield from family()


def has_both(schema: OpSchema) -> bool:
    return bool(schema.rules.indexed) and any(not kernel.is_generic for kernel in kernels_for(schema.key, "cpu"))


def in_order(layer: Layer, order: str) -> Layer:
    schema = catalog.get(layer.op)
    inputs = [
        np.ascontiguousarray(np.moveaxis(x, 1, -1)) if order == "NHWC" and operand.name in schema.ordered else x
        for operand, x in schema.by_input(layer.inputs)
    ]
    return Layer(layer.op, inputs, layer.attrs | {"order": order}) if schema.ordered else layer


def contender(layer: Layer, outputs: Sequence[Array], is_generic: bool) -> Callable[[], object]:
    schema, typed = catalog.get(layer.op), typed_call(*layer)
    order = typed.attrs["order"] if schema.ordered else None
    offered = [k for k in kernels_for(schema.key, "cpu") if k.is_generic == is_generic and k.order in (None, order)]
    request = Request(schema, typed, "cpu")
    if not offered:
        out = tuple(outputs) if len(outputs) > 1 else outputs[0]
        return lambda: getattr(of.ops, layer.op)(*layer.inputs, **layer.attrs, out=out)
    if select(request, offered) is None:  # the hand-written kernel leaves this call to the rule
        return contender(layer, outputs, True)
    prepared = Prepared(schema, layer.inputs, layer.attrs, "cpu", offered)
    return lambda: prepared(layer.inputs, tuple(outputs))


def measure(layer: Layer, rounds: int) -> tuple[float, float]:
    """The seconds of the hand-written kernel, and of the generated one."""
    outputs = [np.empty(tensor.shape, tensor.dtype) for tensor in typed_call(*layer).outputs]
    runs = {"kernel": contender(layer, outputs, False), "rule": contender(layer, outputs, True)}
    runs["kernel"]()
    expected = [output.copy() for output in outputs]
    for output in outputs:
        output.fill(np.nan)
    runs["rule"]()
    for found, wanted in zip(outputs, expected):
        # A point that lies within a rounding error of a pixel's edge may fall on either side of it.
        excused = 1e-3 if layer.op.startswith("GridSample") else 0
        wrong = np.mean(~np.isclose(found, wanted, 1e-4, 1e-4 * np.abs(wanted).max()))
        assert wrong <= excused, f"{layer.op} {layer.attrs}: {wrong:.2%} of the rule's results differ"
    seconds = best_seconds(runs, rounds)
    return seconds["kernel"], seconds["rule"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", help="all that have both, by default")
    parser.add_argument("--threads", type=int, default=of.get_num_threads())
    parser.add_argument("--smoke", action="store_true", help="only the first layer of each op")
    options = parser.parse_args()
    of.set_num_threads(options.threads)
    names = [name for name, schema in catalog.built_in.items() if has_both(schema)]
    if unknown := set(options.ops) - set(names):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(names)}")
    ratios: dict[tuple[str, str], list[float]] = collections.defaultdict(list)

    def rows() -> Iterator[list[object]]:
        for layer in layers():
            for order in ("NCHW", "NHWC") if catalog.get(layer.op).ordered else ("",):
                if layer.op not in (options.ops or names) or (options.smoke and (layer.op, order) in ratios):
                    continue
                kernel, rule = measure(in_order(layer, order), 1 if options.smoke else 3)
                ratios[layer.op, order].append(kernel / rule)
                shape = "x".join(map(str, layer.inputs[0].shape))
                attrs = ", ".join(f"{name}={value}" for name, value in layer.attrs.items())
                yield [layer.op, order, shape, attrs, 1e6 * kernel, 1e6 * rule, kernel / rule]

    print(machine(options.threads))
    print_table(["Op", "Order", "First input", "Attributes", "Kernel, us", "Rule, us", "Rule's speed"], rows())
    if not options.smoke:
        print()
        summary = [[*key, geometric_mean(found), min(found), max(found)] for key, found in sorted(ratios.items())]
        print_table(["Op", "Order", "Geometric mean", "Lowest", "Highest"], summary)
    if missed := set(options.ops or names) - {op for op, _ in ratios}:
        raise SystemExit(f"no layer measures {', '.join(sorted(missed))}")


if __name__ == "__main__":
    main()
