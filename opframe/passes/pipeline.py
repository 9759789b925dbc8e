"""The order of the passes."""

from opframe.graph.net import Net
from opframe.passes.duplicates import merge_duplicates
from opframe.passes.pointwise_fusion import fuse_pointwise
from opframe.runtime.lowering import expand_compositions


def optimise(net: Net, device: str) -> Net:
    net = expand_compositions(net, device)
    net = merge_duplicates(net)
    return fuse_pointwise(net, device)
