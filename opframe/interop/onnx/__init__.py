"""Reading and writing ONNX models. Only `Backend`, ONNX's own interface for running a model, is public.

`reading.py` is where an import starts. `graphs.py` walks the nodes and hands each to one of `converters/`, and
`folding.py` computes small tensors on the way. `exporting/` writes a net as a model.
"""

from opframe.errors import missing_extra

try:
    from opframe.interop.onnx.backend import Backend
except ModuleNotFoundError as error:
    raise missing_extra("reading ONNX models", "onnx") from error

__all__ = ["Backend"]
