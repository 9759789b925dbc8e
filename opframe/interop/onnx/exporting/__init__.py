"""Writes nets as ONNX models. docs/exporting.md says what each part of a net becomes.

`writing.py` is where an export starts. `translation.py` hands each op to its writer, which adds nodes through
`builder.py`, and `protos.py` turns the finished graphs into ONNX's messages.
"""
