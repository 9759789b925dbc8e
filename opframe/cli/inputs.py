"""The `--input` option: shapes such as `data=1x3x224x224`, and .npy and .npz files."""

import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import typer

from opframe.errors import FormatError, ShapeError
from opframe.graph.state import host_array
from opframe.schema.tensor import BFLOAT16, Array, Shape, TensorType

Given: TypeAlias = Array | Shape | TensorType  # a file's array, a shape, or a shape with a dtype

UNNAMED = ""  # the key of a .npy file that is given without a name


def parse_inputs(texts: Iterable[str] | None) -> dict[str, Given]:
    given: dict[str, Given] = {}
    for text in texts or ():
        for name, value in _parse(text).items():
            if name in given:
                raise wrong_input(f"{name!r} is given twice" if name else "several files need names, as in x=x.npy")
            given[name] = value
    return given


def wrong_input(problem: str) -> Exception:
    return typer.BadParameter(problem, param_hint="--input")


def shape_of(value: Given) -> Shape:
    return value if isinstance(value, tuple) else value.shape


def _parse(text: str) -> Mapping[str, Given]:
    if Path(text).suffix.lower() in (".npy", ".npz"):
        name, _, path = ("", "", text) if "=" not in text or Path(text).is_file() else text.partition("=")
        return _read(name, Path(path).expanduser())
    name, _, spelling = text.rpartition("=")
    if not name:
        raise wrong_input(f"write a name and a shape, as in data=1x3x224x224, or a .npy or .npz file, but not {text!r}")
    sizes, _, dtype = spelling.partition(":")
    try:
        tensor = TensorType(_sizes(sizes), dtype.strip() or "float32")
    except ShapeError as error:
        raise wrong_input(f"{text!r}: {error}") from None
    return {name: tensor if dtype else tensor.shape}


def _sizes(text: str) -> list[int | str]:
    text = text.strip(" ()[]")
    if "," in text or not text:
        parts = [part.strip() for part in text.removesuffix(",").split(",") if text]
    else:
        parts = re.split(r"\s*(?:[x×]|(?<=\d)X(?=\d))\s*", text)
        # In max_len, the x could be a letter or a sign.
        if not all(re.fullmatch(r"\d+|[A-Z][A-Z\d_]*", part) for part in parts):
            raise ShapeError("a shape is written as 1x3x224x224 or Nx3x224x224, or with commas, as batch,3,224,224")
    return [int(part) if re.fullmatch(r"\d{1,30}", part) else part for part in parts]


def _read(name: str, path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise wrong_input(f"there is no file {str(path)!r}")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (
        *(ValueError, EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError, TypeError),
        *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
    ) as error:
        # NumPy takes any file that it does not know for a pickle, and advises loading it unsafely.
        cause = "it is not a NumPy file, or it holds Python objects" if "pickle" in str(error) else error
        raise FormatError(f"cannot read {path}: {cause}") from None
    if name and name not in arrays and len(arrays) != 1:
        raise wrong_input(f"{str(path)!r} has no array {name!r}; it has {list(arrays)}")
    if name:
        arrays = {name: arrays.get(name, next(iter(arrays.values())))}
    # NumPy writes a bfloat16 as two plain bytes.
    arrays = {key: array.view(BFLOAT16) if array.dtype == "V2" else array for key, array in arrays.items()}
    return {key: host_array(array, f"{key} in {path}" if key else str(path)) for key, array in arrays.items()}
