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
            forget(name)


def forget(name):
    """A plugin's op, and its kernels."""
    for device in ("cpu", "cuda"):
        registry._kernels.pop((catalog.get(name).key, device), None)
    catalog.forget(name)


@contextlib.contextmanager
def forgetting_new_ops():
    """Those that the block declares, also under a built-in op's name."""
    before = {schema.key for schema in catalog.schemas.values()}
    try:
        yield
    finally:
        for name in [name for name, schema in catalog.schemas.items() if schema.key not in before]:
            forget(name)
