"""Converters for the ops that select elements by their values."""

from typing import Any

from opframe.errors import FormatError
from opframe.graph.nodes import Blob
from opframe.interop.onnx.conversion import Node, converts
from opframe.interop.onnx.sizes import one_value, sizes_of


@converts("NonZero", "Compress", "Unique")
def selected(node: Node, *inputs: Blob) -> Any:
    return node.add(node.type, *inputs, **node.attrs)


@converts("TopK")
def top_k(node: Node, X: Blob, k: Blob | None = None) -> Any:
    """It always sorts, which `sorted = 0` allows too."""
    counts = (node.attrs["k"],) if k is None else sizes_of(node, k)
    if len(counts) != 1:
        raise FormatError(f"TopK needs one value for k, but is given {k}")
    return node.add("TopK", X, k=counts[0], **node.pick("axis", "largest"))


@converts("NonMaxSuppression")
def non_max_suppression(node: Node, boxes: Blob, scores: Blob, *settings: Blob | None) -> Any:
    given = [None if blob is None or 0 in blob.shape else one_value(node, node.setting(blob)) for blob in settings]
    return node.add("NonMaxSuppression", boxes, scores, *given, **node.attrs)
