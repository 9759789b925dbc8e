"""Caffe2's `NetDef` files as nets, without Caffe2."""
