"""Writers for If, Loop and Scan. What a body captures, it reads from the graph around it."""

from collections.abc import Sequence

from opframe.graph.control import Body
from opframe.interop.onnx.exporting.builder import OnnxGraph, OnnxValue
from opframe.interop.onnx.exporting.sizes import SizeValues
from opframe.interop.onnx.exporting.translation import ExportCall, Results, writes
from opframe.loops.primitives import BOOL, INT64
from opframe.schema.size import at_least
from opframe.schema.tensor import Shape


def _results(call: ExportCall, body: Body, operands: Sequence[OnnxValue]) -> list[tuple[OnnxValue, Shape]]:
    """Writes the body into the builder's current graph, and gives its results with their shapes."""
    sizes = SizeValues(call.builder, call.sizes, dict(zip(body.names, call.attrs["sizes"])))
    given, results = dict(zip(body.net._inputs.values(), operands, strict=True)), list(body.net._outputs.values())
    for blob, value in given.items():
        sizes.note(value, blob.shape)
    return list(zip(call.translation.write(body.net, given, results, sizes), (blob.shape for blob in results)))


@writes("If")
def branch(call: ExportCall, condition: OnnxValue, *captured: OnnxValue) -> Results:
    builder, graphs = call.builder, {}
    for role, name in (("then", "then_branch"), ("otherwise", "else_branch")):
        with builder.inside(OnnxGraph(builder.graph)) as graphs[name]:
            graphs[name].outputs += _results(call, call.attrs[role], captured)
    return builder.node("If", [condition], [blob.dtype for blob in call.op.outputs], **graphs)


def _step_inputs(call: ExportCall, first_state: int) -> list[OnnxValue]:
    states = call.attrs["body"].takes[first_state:][: call.attrs["states"]]
    counters = [call.builder.input("step", (), INT64), call.builder.input("goes_on", (), BOOL)]
    return [*counters, *(call.builder.input("state", state.shape, state.dtype) for state in states)]


def _looped(call: ExportCall, body: OnnxGraph, inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
    results = [*call.builder.node("Loop", inputs, [blob.dtype for blob in call.op.outputs], body=body)]
    for position, blob in list(enumerate(call.op.outputs))[call.attrs["states"] :]:
        if not at_least(blob.shape[0], 1):  # without a step, a runtime cannot know the other sizes
            call.sizes.note(results[position], tuple(n if n in call.attrs["decided"] else 0 for n in blob.shape))
            results[position] = call.sizes.reshape(results[position], blob.shape)
    return results


@writes("Loop")
def loop(call: ExportCall, *inputs: OnnxValue) -> Results:
    builder, count = call.builder, 2 + call.attrs["states"]
    with builder.inside(OnnxGraph(builder.graph)) as body:
        number, _, *states = _step_inputs(call, 1)
        body.outputs += _results(call, call.attrs["body"], [number, *states, *inputs[count:]])
    return _looped(call, body, inputs[:count])


@writes("Scan")
def scan(call: ExportCall, *inputs: OnnxValue) -> Results:
    """It becomes a Loop, since ONNX's Scan needs a sequence, a step, and states that keep their sizes."""
    builder, count, is_reversed = call.builder, call.attrs["states"], call.attrs["reverse"]
    length, end = call.sizes.scalar(call.attrs["length"]), count + call.attrs["sequences"]
    last = length - 1
    with builder.inside(OnnxGraph(builder.graph)) as body:
        number, goes_on, *states = _step_inputs(call, 0)
        elements = [builder.op("Gather", x, last - number if is_reversed else number) for x in inputs[count:end]]
        body.outputs += [(goes_on, ()), *_results(call, call.attrs["body"], [*states, *elements, *inputs[end:]])]
    results = _looped(call, body, [length, builder.constant(True), *inputs[:count]])
    return [*results[:count], *(builder.flip(y) if is_reversed else y for y in results[count:])]
