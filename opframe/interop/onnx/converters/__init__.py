"""A converter for each ONNX op, by family. Importing this package registers them all in `conversion.CONVERTERS`.

The modules `axes`, `halves`, `interpolation` and `sizes` hold what several families share.
"""

from opframe.interop.onnx.converters import (  # noqa: F401
    arithmetic,
    control,
    indexing,
    layers,
    narrow_weights,
    noise,
    packed,
    quantized,
    recurrent,
    reductions,
    regions,
    sampling,
    sequences,
    shapes,
    signals,
    slicing,
    windows,
)
