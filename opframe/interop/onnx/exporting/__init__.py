"""Nets as ONNX models. docs/exporting.md says what each part of a net becomes."""
