"""Declaring an op for one test."""

import contextlib
import tempfile
import textwrap
from pathlib import Path

import opframe as of
from opframe.runtime import registry
from opframe.schema import catalog


@contextlib.contextmanager
def declared(text):
    """The ops of a YAML text (or bytes), forgotten afterwards so that other tests do not meet them."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "my ops é.yaml")
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        names = of.load_ops(path)
    try:
        yield names
    finally:
        for name in names:
            for device in ("cpu", "cuda"):
                registry._kernels.pop((catalog.get(name).key, device), None)
            catalog.forget(name)
