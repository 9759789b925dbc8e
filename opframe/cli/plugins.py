"""The `--plugin` option, which every command takes."""

import hashlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from opframe.errors import Error, SchemaError
from opframe.schema import catalog

Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", exists=True, dir_okay=False, help="A Python file that defines ops or kernels. May be repeated."
    ),
]


def load_plugins(paths: Iterable[Path] | None) -> None:
    files = dict.fromkeys(Path(path).resolve() for path in paths or ())
    if files:
        catalog.load_installed_plugins()  # first, so that a file may build on their ops
    for file in files:
        _import(file)


def _import(file: Path) -> None:
    if file.suffix.lower() != ".py":
        raise SchemaError(f"{file} is not a Python file; a plugin is the .py file that calls of.load_ops")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the modules beside it
    name = _module_name(file)
    spec = importlib.util.spec_from_file_location(
        name, file, loader=importlib.machinery.SourceFileLoader(name, str(file))
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}:{lines[-1]}" if lines else file
        if isinstance(error, Error):
            raise type(error)(f"{error}\n  while loading {place}") from error
        raise SchemaError(f"the plugin {place} failed to load: {type(error).__name__}: {error}") from error


def _module_name(file: Path) -> str:
    """The file's stem, which Numba's cache records and imports again, unless another module has that name."""
    if file.stem.isidentifier():
        loaded = sys.modules.get(file.stem)
        found = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(file.stem)
        if found and found.origin and Path(found.origin).resolve() == file:
            return file.stem
    return f"plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
