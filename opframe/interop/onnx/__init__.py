"""ONNX models as nets. `Backend` is ONNX's own interface for running them."""

from opframe.errors import missing_extra

try:
    from opframe.interop.onnx.backend import Backend
except ModuleNotFoundError as error:
    raise missing_extra("reading ONNX models", "onnx") from error

__all__ = ["Backend"]
