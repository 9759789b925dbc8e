"""Making an op of a rule, for one test."""

import contextlib
import inspect

from declaring import declared

import opframe as of
from opframe import ops


@contextlib.contextmanager
def defined(rule, inputs=None, outputs="{Y: T}", more=""):
    """The op `Rule`. Unless `inputs` says otherwise, each parameter is a float tensor, but `ids` is int64."""
    names = [p.name for p in inspect.signature(rule).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    inputs = inputs or "{" + ", ".join(f"{name}: {'int64' if name == 'ids' else 'T'}" for name in names) + "}"
    with declared(f"Rule: {{types: {{T: float}}, inputs: {inputs}, outputs: {outputs}, {more}}}"):
        of.indexed("Rule")(rule)
        yield ops.Rule


def in_a_net(op, *arrays, **attrs):
    """The op's outputs from a compiled net whose sizes are all names."""
    net = of.Net()
    feeds = {f"x{k}": x for k, x in enumerate(arrays)}
    blobs = [net.input(name, [f"{name}_{axis}" for axis in range(x.ndim)], x.dtype) for name, x in feeds.items()]
    net.output("y", op(*blobs, **attrs))
    return of.compile(net)(feeds)["y"]


def gradients(op, *arrays, seed=None, **attrs):
    """Those of the float inputs, for a seed of ones unless one is given."""
    net = of.Net()
    feeds = {f"x{k}": x for k, x in enumerate(arrays)}
    blobs = [net.input(name, x.shape, x.dtype) for name, x in feeds.items()]
    y = op(*blobs, **attrs)
    loss = ops.ReduceSum(y if seed is None else y * seed, keepdims=False)
    for k, gradient in enumerate(of.grad(loss, [blob for blob in blobs if blob.dtype.kind == "f"])):
        net.output(f"g{k}", gradient)
    return list(of.compile(net)(feeds).values())
