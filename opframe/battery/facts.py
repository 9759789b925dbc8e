"""The property that what a schema tells the passes is true, so that a net which they rewrite stays right."""

from collections.abc import Callable, Sequence

import numpy as np

from opframe.battery.oracle import Arrays, Oracle
from opframe.battery.trial import NotApplicable, Trial, blamed, poisoning
from opframe.compiler.compiled import Compiled
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.passes.queries import output_channel_axis
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import Array, channels_first_axes, channels_last_axes


def facts(trial: Trial) -> None:
    schema, ranks = trial.schema, {tensor.ndim for tensor in trial.typed.inputs if tensor}
    checks: list[tuple[str, Callable[[Trial, str], None]]] = []
    if schema.affine and trial.typed.outputs[0].dtype.kind == "f" and trial.typed.outputs[0].ndim:
        checks.append(("affine", _scaled_and_shifted))
    if schema.any_axis_order and len(ranks) == 1 and min(ranks) > 2:
        checks.append(("any_axis_order", _from_channels_last))
    if not checks:
        raise NotApplicable("no pass would rewrite the op")
    for field, check in checks:
        who = f"a net that was optimised by the op's `{field}`"
        with blamed(who), poisoning(trial.device):
            check(trial, who)


def _results(net: Net, blobs: Sequence[Blob], feeds: dict[str, Array]) -> list[Array]:
    for position, blob in enumerate(blobs):
        net.output(f"y{position}", blob)
    return list(Compiled(net, "cpu", optimize=True, check_finite=False)(feeds).values())


def _scaled_and_shifted(trial: Trial, who: str) -> None:
    """Follow the op by a scale and a shift for each channel, which the passes fold into its weights."""
    net, arrays, weights = Net(), trial.arrays, trial.schema.affine or ()
    feeds = {f"x{i}": x for i, x in enumerate(arrays) if x is not None and i not in weights}
    blobs = [
        None if x is None else net.param(f"x{i}", x) if i in weights else net.input(f"x{i}", x.shape, x.dtype)
        for i, x in enumerate(arrays)
    ]
    y = net._add(trial.schema.key, blobs, **trial.case.attrs)
    axis, rng = output_channel_axis(y._op), np.random.default_rng([trial.case.seed, 5])
    scale, shift = rng.uniform(0.5, 2, (2, y.shape[axis], *[1] * (y.ndim - axis - 1))).astype(y.dtype)

    def expected(given: Arrays) -> Arrays:
        return [trial.oracle.function(given)[0] * scale + shift]

    trial.expect(_results(net, [y * scale + shift], feeds), who, Oracle(expected, trial.oracle.inputs))


def _from_channels_last(trial: Trial, who: str) -> None:
    """Feed the op through transposes, which the passes remove by running it channels last."""
    net, feeds = Net(), {}

    def transposed_back(name: str, x: Array) -> Blob:
        feeds[name] = moved = x.transpose(channels_last_axes(x.ndim))
        return net.input(name, moved.shape, x.dtype).transpose(channels_first_axes(x.ndim))

    blobs = [None if x is None else transposed_back(f"x{i}", x) for i, x in enumerate(trial.arrays)]
    trial.expect(_results(net, as_tuple(net._add(trial.schema.key, blobs, **trial.case.attrs)), feeds), who)
