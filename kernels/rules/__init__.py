"""Scalar rules, which every device compiles."""
