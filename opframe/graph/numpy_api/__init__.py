"""NumPy's functions on blobs, each written with the built-in ops. Importing this package registers them.

A function here may raise ValueError or TypeError, as NumPy does. `Blob._call` makes that a ShapeError that names the
function, and takes back the ops that were appended.
"""

from opframe.graph.numpy_api import creation, indexing, joining, products, reductions, shapes, ufuncs

__all__ = ["creation", "indexing", "joining", "products", "reductions", "shapes", "ufuncs"]
