"""Scalar constants, which the fusions put into a loop in place of loading them from an array."""

import math

from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.loops import nodes
from opframe.loops.nodes import Node


def literals_among(operands: list[Blob]) -> dict[Blob, Node]:
    """Those to put in, with their values. The others must still broadcast to the same shape."""
    found = {
        blob: nodes.constant(blob._held.on_host().flat[0], blob.dtype)
        for blob in operands
        if type(blob._held) is Stored and math.prod(blob.shape) == 1
    }
    ranks = [blob.ndim for blob in operands if blob not in found]
    return found if ranks and max(ranks) == max(blob.ndim for blob in operands) else {}
