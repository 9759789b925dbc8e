"""ONNX models for tests."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def model(text, opset=18, **weights):
    """From ONNX's own text syntax, starting at the graph's inputs."""
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "my": 1]> g {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return proto
