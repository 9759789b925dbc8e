"""`opframe gradcheck`: a model's gradients against finite differences.

A real model has too many weights to move one by one. Each tensor moves along one random direction of its
own, in which every element takes part, and `of.gradcheck` checks the gradient for how far each has moved.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import typer

import opframe as of
from opframe.cli.inputs import parse_inputs
from opframe.cli.opening import DeviceName, Init, Model, value_for, with_known_sizes
from opframe.cli.output import say
from opframe.cli.plugins import Plugins
from opframe.grad.differences import MOST_SINGLY, scale_of
from opframe.graph.control import Body, bodies_of
from opframe.graph.core import NetCore
from opframe.graph.printing import costs, total_flops
from opframe.graph.state import Param, Stored
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import Array, is_float

_NARROW = ("float16", "bfloat16", "float32")
_MOST_FLOPS_SINGLY = 2e10  # of one forward run for each tensor


def gradcheck(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=SHAPE|FILE", help="A shape, or a .npy or .npz file. May be repeated."),
    ] = None,
    init: Init = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the inputs and the directions.")] = 0,
    device: DeviceName = "cpu",
    plugin: Plugins = None,
) -> None:
    """Check a model's gradients against finite differences.

    An input that no file gives is random, or all ones unless it is a float.
    """
    given = parse_inputs(inputs)
    net = with_known_sizes(model, init, given, plugin)
    if not (outputs := [name for name, blob in net.outputs.items() if is_float(blob.dtype)]):
        raise of.GradientError(f"the model has no float output; its outputs are {list(net.outputs)}")
    net = net.extract(outputs)
    rng = np.random.default_rng(seed)
    values = {blob: value_for(blob, given.get(blob.name), rng) for blob in net.blobs.values() if blob._op is None}
    moving = [blob for blob, value in values.items() if _is_variable(blob) and value.size]
    if not moving:
        raise of.GradientError("the model has no float input and no trainable param")
    for name, blob in net.inputs.items():
        say(f"{name} = {blob.type}")
    # Past MOST_SINGLY elements, of.gradcheck moves them all at once, and singles one out only where that disagrees.
    costly = len(moving) * total_flops(costs(net)) > _MOST_FLOPS_SINGLY  # type: ignore[operator]
    distances = np.zeros(max(len(moving), MOST_SINGLY + 1) if costly else len(moving))
    report = of.gradcheck(lambda t: _replay(net, values, moving, t, rng), distances, seed=seed, device=device)
    elements = sum(values[blob].size for blob in moving)
    kinks = f"; stepped around {len(report.kinks)} kinks or ties" if report.kinks else ""
    say(f"The gradients of {len(moving)} tensors ({elements:,} elements) match finite differences{kinks}")


def _is_variable(blob: of.Blob) -> bool:
    return blob._held.trainable if isinstance(blob._held, Param) else blob._held is None and is_float(blob.dtype)


def _replay(
    net: of.Net,
    values: Mapping[of.Blob, Array],
    moving: Sequence[of.Blob],
    distances: of.Blob,
    rng: np.random.Generator,
) -> list[of.Blob]:
    """Append the net in float64 to that of `distances`."""
    target = distances.net
    target._widens = False  # all is widened here
    copies: dict[Any, Any] = {None: None}
    for blob, value in values.items():
        wide = np.asarray(value, np.float64 if is_float(value.dtype) else None, order="C")
        copies[blob] = target._constant(of.TensorType(wide.shape, wide.dtype), Stored(wide))
    for index, blob in enumerate(moving):
        shape = values[blob].shape
        direction = scale_of(values[blob]) * rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
        with target._added_at(f"the check of {blob.name!r}"):
            copies[blob] += target._add("Gather", [distances, index]) * np.asarray(direction)
    return _widened_ops(net, copies, target)


def _widened_ops(net: NetCore, copies: dict[Any, Any], target: NetCore) -> list[of.Blob]:
    """`copies` has the counterparts of the net's inputs, params and constants."""
    for op in net.ops:
        dtypes = [name for name, attribute in op._schema.attrs.items() if attribute.kind == "dtype"]
        changed: dict[str, Any] = {name: "float64" for name in dtypes if op.attrs[name] in _NARROW}
        changed |= {role: _widened_body(body) for role, body in bodies_of(op).items()}
        with target._added_at(op.origin):
            results = target._add(op._key, [copies[blob] for blob in op.inputs], **{**op.attrs, **changed})
            for blob, result in zip(op.outputs, as_tuple(results)):
                narrow = result.dtype.name in _NARROW  # from an op with a fixed dtype
                copies[blob] = target._add("Cast", [result], to="float64") if narrow else result
    return [copies[blob] for blob in net.outputs.values()]


def _widened_body(body: Body) -> Body:
    target = of.Net(body.net.name)
    copies: dict[Any, Any] = {None: None}
    for blob in (*body.net.inputs.values(), *(x for x in body.net.blobs.values() if x._held is not None)):
        tensor, held = of.TensorType(blob.shape, np.float64 if is_float(blob.dtype) else blob.dtype), blob._held
        if held is None:
            copies[blob] = target.input(blob.name, tensor.shape, tensor.dtype)
        else:
            wide: Any = Stored(held.on_host().astype(tensor.dtype)) if isinstance(held, Stored) else held
            copies[blob] = target._constant(tensor, wide)
    target._outputs.update(zip(body.net.outputs, _widened_ops(body.net, copies, target)))
    return Body(target, body.names)
