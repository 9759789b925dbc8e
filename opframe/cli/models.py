"""The commands on a model file: `shapes`, `draw`, `run` and `convert`."""

import json
import re
import sys
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import opframe as of
from opframe.cli.inputs import parse_inputs, wrong_input
from opframe.cli.opening import DeviceName, Init, Model, Shapes, open_model, value_for
from opframe.cli.output import print_table, say
from opframe.cli.plugins import Plugins
from opframe.graph import printing
from opframe.runtime.devices import get_device
from opframe.schema.size import names_in
from opframe.schema.tensor import HALVES, Array


def shapes(
    model: Model,
    inputs: Shapes = None,
    init: Init = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    plugin: Plugins = None,
) -> None:
    """Print a model's shapes, parameters and FLOPs. No kernel runs."""
    net = open_model(model, init, parse_inputs(inputs), plugin)
    say(json.dumps(_summary(net), default=str) if as_json else net)


def _summary(net: of.Net) -> dict[str, object]:
    def typed(name: str, blob: of.Blob) -> dict[str, object]:
        return {"name": name, "dtype": blob.dtype.name, "shape": blob.shape}

    costs = printing.costs(net)
    return {
        "name": net.name,
        "inputs": [typed(*item) for item in net.inputs.items()],
        "ops": [
            {
                "type": op.type,
                "inputs": [None if blob is None else blob.name for blob in op.inputs],
                "outputs": [typed(blob.name, blob) for blob in op.outputs],
                "parameters": parameters,
                "flops": flops,
            }
            for op, parameters, flops in costs
        ],
        "outputs": [typed(*item) for item in net.outputs.items()],
        "params": [
            typed(name, net.blobs[name]) | {"trainable": cell.trainable} for name, cell in net.params._cells.items()
        ],
        "parameters": printing.total_parameters(net),
        "trainable": printing.total_parameters(net, only_trainable=True),
        "flops": printing.total_flops(costs),
    }


def draw(
    model: Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .svg or .dot file. Without it, DOT is printed.")
    ] = None,
    inputs: Shapes = None,
    init: Init = None,
    plugin: Plugins = None,
) -> None:
    """Draw a model as Graphviz DOT or as SVG."""
    suffix = output and _suffix(output, ".svg", ".dot")
    net = open_model(model, init, parse_inputs(inputs), plugin)
    if output is None:
        # Graphviz reads UTF-8, and takes an entity for any character that must get through another encoding.
        encoding = "utf-8" if sys.stdout.encoding.lower() == "utf-8" else "ascii"
        say(net.to_dot().rstrip().encode(encoding, "xmlcharrefreplace").decode(encoding))
    else:
        output.write_text(net.to_svg() if suffix == ".svg" else net.to_dot(), encoding="utf-8")


def run(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]FILE|NAME=SHAPE",
            help="A .npy file, a .npz of inputs, or a shape. May be repeated.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz file for the outputs, or a .npy for an only one.")
    ] = None,
    init: Init = None,
    device: DeviceName = "cpu",
    plugin: Plugins = None,
) -> None:
    """Run a model once. An input that is given as a shape is random, or all ones unless it is a float."""
    suffix = output and _suffix(output, ".npz", ".npy")
    feeds, rng = parse_inputs(inputs), np.random.default_rng(0)
    net = open_model(model, init, feeds, plugin)
    for name in [name for name, value in feeds.items() if not isinstance(value, np.ndarray)]:
        if any(names_in((blob := net.inputs[name]).shape)):
            raise wrong_input(f"a run needs numbers for the sizes of {name!r}, but is given {blob.type}")
        feeds[name] = value_for(blob, None, rng).astype(blob.dtype)
    if suffix == ".npy" and len(net.outputs) != 1:
        raise typer.BadParameter(f"the outputs {list(net.outputs)} need a .npz file", param_hint="--output")
    results = {name: get_device(device).to_host(value) for name, value in of.compile(net, device)(feeds).items()}
    if output is not None:
        _write_arrays(output, results)
    rows = [(name, of.TensorType(value.shape, value.dtype), *_statistics(value)) for name, value in results.items()]
    print_table(("output", "shape", "min", "mean", "max"), rows, numeric=("min", "mean", "max"))


def _statistics(array: Array) -> list[str]:
    array = array.astype(np.float32) if array.dtype in HALVES else array
    with np.errstate(all="ignore"):
        return [f"{reduce(array).item():.6g}" if array.size else "" for reduce in (np.min, np.mean, np.max)]


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take an output that is named "file"
        for name, stem in _member_names(arrays).items():
            with archive.open(f"{stem}.npy", "w", force_zip64=True) as member:
                np.save(member, arrays[name])
            if stem != name:
                say(f"The output {name!r} is written as {stem}", error=True)


def _member_names(names: Collection[str]) -> dict[str, str]:
    """For each name, one of its own that unpacks inside the archive's folder: `../up` becomes `..%2Fup`."""
    stems: dict[str, str] = {}
    taken = set(names)
    for name in names:
        stem = printing.printable(name)
        *folders, _ = re.split(r"[/\\]", stem)
        if any(folder in ("", ".", "..") or folder.endswith(":") for folder in folders):
            stem = stem.replace("/", "%2F").replace("\\", "%5C")
        while stem != name and stem in taken:
            stem += "_"
        taken.add(stem)
        stems[name] = stem
    return stems


def convert(
    model: Model,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The .safetensors or .onnx file to write.")],
    inputs: Shapes = None,
    init: Init = None,
    plugin: Plugins = None,
) -> None:
    """Write a model in opframe's saved format, or as ONNX."""
    _suffix(output, ".safetensors", ".onnx")
    net = open_model(model, init, parse_inputs(inputs), plugin)
    net.save(output)
    say(f"Wrote {output}: {len(net.ops):,} ops, {printing.total_parameters(net):,} parameters")


def _suffix(path: Path, *allowed: str) -> str:
    if path.suffix.lower() not in allowed:
        raise typer.BadParameter(f"the output must be a {' or '.join(allowed)} file, but is {str(path)!r}")
    return path.suffix.lower()
