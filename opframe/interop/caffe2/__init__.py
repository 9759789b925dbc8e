"""Reads Caffe2's `NetDef` files as nets, without Caffe2. `reading.py` is where an import starts."""
