"""What the commands on a model share: their options, opening the file, and values for its inputs."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import opframe as of
from opframe.cli.inputs import UNNAMED, Given, wrong_input
from opframe.cli.plugins import load_plugins
from opframe.graph.binding import bind_sizes
from opframe.graph.state import Param, Stored, sizes_array
from opframe.schema.size import names_in, substitute
from opframe.schema.tensor import Array, is_float

_UNKNOWN_SIZE = 2


Model = Annotated[
    Path,
    typer.Argument(metavar="MODEL", exists=True, dir_okay=False, help="A .safetensors, .onnx, .pb or .pbtxt file."),
]
Init = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A Caffe2 model's init net.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=SHAPE", help="An input's shape, as in data=1x3x224x224. May be repeated."),
]
DeviceName = Annotated[str, typer.Option("--device", help="cpu or cuda.")]


def open_model(model: Path, init: Path | None, given: dict[str, Given], plugin: list[Path] | None) -> of.Net:
    """The net, with its inputs at the given shapes. An unnamed array in `given` gets the name of the input left."""
    load_plugins(plugin)
    types = {name: _declared(value) for name, value in given.items() if name != UNNAMED}
    net: of.Net = of.load(model, init=init, inputs=types or None)
    if UNNAMED in given:
        if len(left := [name for name in net.inputs if name not in given]) != 1:
            raise wrong_input(f"name the .npy file, as in NAME=FILE.npy; the model's inputs are {list(net.inputs)}")
        given[left[0]] = given.pop(UNNAMED)
    return net


def _declared(value: Given) -> Given:
    return of.TensorType(value.shape, value.dtype) if isinstance(value, np.ndarray) else value


def with_known_sizes(model: Path, init: Path | None, given: dict[str, Given], plugin: list[Path] | None) -> of.Net:
    net = open_model(model, init, given, plugin)
    if not (unknown := dict.fromkeys(names_in(tuple(blob.shape for blob in net.inputs.values())), _UNKNOWN_SIZE)):
        return net
    arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    known = unknown | bind_sizes(net.inputs, {name: array.shape for name, array in arrays.items()})
    guessed: dict[str, Given] = {
        name: of.TensorType(substitute(blob.shape, known), blob.dtype) for name, blob in net.inputs.items()
    }
    try:
        return open_model(model, init, guessed | arrays, None)
    except of.ShapeError as error:
        tried = ", ".join(f"{name} = {size}" for name, size in known.items())
        raise of.ShapeError(f"{error}\n  {tried} was tried; give the shapes with --input") from None


def value_for(blob: of.Blob, given: Given | None, rng: np.random.Generator) -> Array:
    held, shape = blob._held, tuple(map(int, blob.shape))  # type: ignore[arg-type]
    if isinstance(held, Param | Stored):
        array = (held.stored if isinstance(held, Param) else held).on_host()
    elif held is not None:
        array = sizes_array(held, blob.type, blob.name)
    elif isinstance(given, np.ndarray):
        array = given
    else:
        array = rng.standard_normal(shape) if is_float(blob.dtype) else np.ones(shape, blob.dtype)
    return array
